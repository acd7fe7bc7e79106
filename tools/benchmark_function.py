"""Measure ``gradcheckpoint.function`` and ``hosts.keras.enable``, beside plain TensorFlow and ``keras.remat``.

    python tools/benchmark_function.py
    python tools/benchmark_function.py --models chain transformer --xla on --memory min

Each row runs in a process of its own: XLA takes a step's memory in one piece, and the allocator would hand it a larger
piece that an earlier row left.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
from tabulate import tabulate

import gradcheckpoint
from gradcheckpoint import measure

RANDOM = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return (RANDOM.standard_normal(shape) * scale).astype(np.float32)


def kernel(tf, *shape):
    return tf.Variable(normal(*shape, scale=np.prod(shape[:-1]) ** -0.5))


def chain(tf):
    """48 x tanh(h @ W), h is 8192 x 128."""
    weights = [kernel(tf, 128, 128) for _ in range(48)]

    def forward(h):
        for weight in weights:
            h = tf.tanh(h @ weight)
        return h

    return forward, normal(8192, 128)


def transformer(tf):
    """8 pre-norm layers, batch 8, length 256, width 128, 4 heads."""
    shapes = [(128, 128)] * 4 + [(128, 512), (512, 128)]
    layers = [[kernel(tf, *shape) for shape in shapes] for _ in range(8)]

    def norm(h):
        mean, variance = tf.nn.moments(h, [-1], keepdims=True)
        return (h - mean) * tf.math.rsqrt(variance + 1e-5)

    def forward(h):
        for *projections, out, up, down in layers:
            normed = norm(h)
            q, k, v = (tf.transpose(tf.reshape(normed @ w, [8, 256, 4, 32]), [0, 2, 1, 3]) for w in projections)
            mixed = tf.nn.softmax(tf.matmul(q, k, transpose_b=True) * 32**-0.5) @ v
            h += tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [8, 256, 128]) @ out
            h += tf.nn.gelu(norm(h) @ up, approximate=True) @ down
        return h

    return forward, normal(8, 256, 128)


def resnet(tf):
    """16 units of 2 x (ReLU, 3x3 conv), 16 x 48 x 48 x 16."""
    units = [[kernel(tf, 3, 3, 16, 16) for _ in range(2)] for _ in range(16)]

    def forward(h):
        for unit in units:
            branch = h
            for weight in unit:
                branch = tf.nn.conv2d(tf.nn.relu(branch), weight, 1, "SAME")
            h += 0.2 * branch
        return h

    return forward, normal(16, 48, 48, 16)


def tape_steps(tf, build, modes, xla):
    forward, data = build(tf)
    batch = tf.constant(data)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(forward(x)))
        return tape.gradient(loss, tape.watched_variables())

    def compiled(mode):
        if mode == "plain":
            return tf.function(step, jit_compile=xla)
        return gradcheckpoint.function(step, memory=mode, jit_compile=xla)

    return [lambda function=function: function(batch)[0].numpy() for function in map(compiled, modes)]


def keras_step(tf, mode, xla, replicas):
    """20 blocks of Dense, BatchNormalization, tanh and Dropout, batch 4096, width 128, Adam."""
    import keras

    from gradcheckpoint.hosts.keras import enable

    class Block(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.dense, self.norm = keras.layers.Dense(128), keras.layers.BatchNormalization()
            self.dropout = keras.layers.Dropout(0.1)

        def build(self, shape):
            self.dense.build(shape)
            self.norm.build(shape)

        def body(self, h):
            return self.dropout(keras.activations.tanh(self.norm(self.dense(h), training=True)), training=True)

        def compute_output_shape(self, shape):
            return shape

        def call(self, h):
            return keras.remat(self.body)(h) if mode == "keras.remat" else self.body(h)

    devices = [device.name for device in tf.config.list_logical_devices("CPU")]
    strategy = tf.distribute.MirroredStrategy(devices) if replicas > 1 else tf.distribute.get_strategy()
    with strategy.scope():
        model = keras.Sequential([keras.Input((128,)), *(Block() for _ in range(20))])
        model.compile("adam", "mse", jit_compile=xla)
    if mode not in ("plain", "keras.remat"):
        enable(model, memory=mode)
    data = tf.data.Dataset.from_tensors((normal(4096, 128), normal(4096, 128)))
    return lambda: model.fit(data, shuffle=False, verbose=0)


TAPE_MODELS = {"chain": chain, "transformer": transformer, "resnet": resnet}
KERAS_REPLICAS = {"keras": 1, "mirrored": 2}


def measure_row(model, mode, xla, timing):
    import tensorflow as tf

    modes = [mode, "plain"] if timing and mode != "plain" else [mode]
    if model in TAPE_MODELS:
        steps = tape_steps(tf, TAPE_MODELS[model], modes, xla)
    else:
        replicas = KERAS_REPLICAS[model]
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * replicas)
        steps = [keras_step(tf, one, xla, replicas) for one in modes]
    peak = measure.peak_bytes(steps[0], device="CPU:0" if model == "mirrored" else None)
    seconds = measure.step_seconds(steps, repeats=3) if len(steps) > 1 else None
    return {"peak": peak, "time": seconds and seconds[0] / seconds[1]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    models = [*TAPE_MODELS, *KERAS_REPLICAS]
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--memory", nargs="+", default=["auto"], help="values of memory=")
    parser.add_argument("--xla", nargs="+", choices=["off", "on"], default=["off", "on"])
    parser.add_argument("--no-timing", action="store_true")
    parser.add_argument("--row", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.row:
        print(json.dumps(measure_row(*json.loads(arguments.row))))
        return
    rows = []
    for model in arguments.models:
        for xla in arguments.xla:
            if model == "mirrored" and xla == "on":  # XLA cannot compile a step that spans devices
                continue
            for mode in ["plain", *arguments.memory, *(["keras.remat"] if model == "keras" else [])]:
                row = json.dumps([model, mode, xla == "on", not arguments.no_timing])
                output = subprocess.check_output([sys.executable, __file__, "--row", row], text=True)
                result = json.loads(output.splitlines()[-1])
                print(f"{model}, XLA {xla}, {mode}: {result['peak'] / 2**20:.0f} MiB", file=sys.stderr)
                if mode == "plain":
                    plain = result["peak"]
                rows.append([model, xla, mode, result["peak"] / 2**20, result["peak"] / plain, result["time"]])
    headers = ["model", "XLA", "mode", "peak, MiB", "of plain", "step time, of plain"]
    print(tabulate(rows, headers, tablefmt="github", floatfmt=("", "", "", ".0f", ".2f", ".2f")))


if __name__ == "__main__":
    main()
