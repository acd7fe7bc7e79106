"""Peak memory of a Keras training step: plain, with keras.remat, and with gradcheckpoint's recompute.

    KERAS_BACKEND=jax python tools/benchmark_keras_recompute.py

TensorFlow's figure is its allocator's. PyTorch's is the running sum of its allocator's events. JAX's CPU allocator
keeps no statistics, so its figure is the temporary memory that XLA assigns to the compiled step.
"""

from __future__ import annotations

import argparse
import itertools
from typing import Any

from gradcheckpoint import measure

measure.enable_statistics()

import keras  # noqa: E402
import numpy as np  # noqa: E402

from gradcheckpoint.hosts.keras import recompute  # noqa: E402

KINDS = ("plain", "keras.remat", "ours")


class Block(keras.Layer):
    def __init__(self, width: int, remat: bool) -> None:
        super().__init__()
        self.dense, self.norm = keras.layers.Dense(width), keras.layers.BatchNormalization()
        self.dropout = keras.layers.Dropout(0.1)
        self.remat = remat

    def build(self, shape: tuple[int, ...]) -> None:
        self.dense.build(shape)
        self.norm.build(shape)

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def call(self, x: Any, training: bool = False) -> Any:
        def body(x: Any) -> Any:
            return self.dropout(keras.ops.tanh(self.norm(self.dense(x), training=training)), training=training)

        return (keras.remat(body) if self.remat else body)(x)


def build(kind: str, blocks: int, width: int, jit_compile: bool = False) -> keras.Model:
    keras.utils.set_random_seed(0)
    layers = [Block(width, remat=kind == "keras.remat") for _ in range(blocks)]
    model = keras.Sequential([keras.Input([width]), *(map(recompute, layers) if kind == "ours" else layers)])
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=jit_compile or keras.backend.backend() == "jax")
    return model


def batch_for(model: keras.Model, batch: int) -> Any:
    values = np.random.default_rng(0).standard_normal((batch, model.input_shape[-1]), "float32")
    return keras.ops.convert_to_tensor(values)


def peak(model: keras.Model, batch: int) -> int:
    x = batch_for(model, batch)
    return {"tensorflow": _tensorflow_peak, "jax": _jax_peak, "torch": _torch_peak}[keras.backend.backend()](model, x)


def _tensorflow_peak(model: keras.Model, x: Any) -> int:
    import tensorflow as tf

    step = tf.function(model.train_step, jit_compile=model.jit_compile)
    return measure.peak_bytes(lambda: step((x, x)))


def _jax_peak(model: keras.Model, x: Any) -> int:
    import jax

    model.test_on_batch(x[:1], x[:1])  # Builds the metrics.
    model.optimizer.build(model.trainable_variables)
    groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    state = tuple([variable.value for variable in group] for group in groups)
    return jax.jit(model.train_step).lower(state, (x, x)).compile().memory_analysis().temp_size_in_bytes


def _torch_peak(model: keras.Model, x: Any) -> int:
    from torch import profiler

    model.train_on_batch(x, x)
    with profiler.profile(activities=[profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        model.train_on_batch(x, x)
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--blocks", type=int, default=20)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--batch", type=int, default=2048)
    parser.add_argument("--jit-compile", action="store_true")
    options = parser.parse_args()

    print(f"{keras.backend.backend():<12} {'peak, MiB':>10} {'share':>6}  largest difference from plain after a step")
    expected = None
    for kind in KINDS:
        try:
            model = build(kind, options.blocks, options.width, options.jit_compile)
            x = batch_for(model, options.batch)
            model.train_on_batch(x, x)
            weights = model.get_weights()
            size = peak(model, options.batch)
        except Exception as error:
            if kind != "keras.remat":
                raise
            print(f"{kind:<12} raises {type(error).__name__}")
            continue
        expected = expected or (size, weights)
        difference = max(np.abs(a - b).max() for a, b in zip(weights, expected[1]))
        print(f"{kind:<12} {size / 2**20:>10.1f} {size / expected[0]:>6.2f}  {difference:.1e}")


if __name__ == "__main__":
    main()
