"""Trains under a strategy, plain and rewritten, and prints what it found as JSON. Devices are set once a process.

python distributed_runs.py mirrored
python distributed_runs.py worker INDEX PORT PORT
"""

import json
import os
import sys

os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"

import numpy as np
import tensorflow as tf
from function_steps import kernels, layers
from support import copies, data, mean_square

import gradcheckpoint
from gradcheckpoint import measure

ROWS, WIDTH, DEPTH = 4096, 32, 24
v1 = tf.compat.v1


def forward(h, weights, scoped=False):
    """The mean over all replicas in the middle is a collective, with a collective in its gradient."""
    for start in range(0, DEPTH, 4):
        with gradcheckpoint.scope() if scoped else tf.name_scope(f"block_{start}"):
            h = layers(h, weights[start : start + 2])
            if start == DEPTH // 2:
                h -= tf.distribute.get_replica_context().all_reduce("MEAN", tf.reduce_mean(h, 0))
            h = layers(h, weights[start + 2 : start + 4])
    return mean_square(h)


def batches(strategy):
    def batch(context):
        return tf.constant(data(ROWS, WIDTH, seed=context.replica_id_in_sync_group))

    return strategy.experimental_distribute_values_from_function(batch)


def outcome(step, weights, **more):
    peak = measure.peak_bytes(step, device="CPU:0", repeats=2)
    return {"peak": peak, "weights": np.array(weights())[:, :2].tolist(), **more}


def train_function(strategy, options, outside=True):
    with strategy.scope():
        weights = kernels(DEPTH, WIDTH)
        optimizer = v1.train.GradientDescentOptimizer(0.5)

    def step(x):
        with tf.GradientTape() as tape:
            loss = forward(x, weights, scoped=options == {})
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return loss

    def compiled(function):
        if options is None:
            return tf.function(function, autograph=False)
        return gradcheckpoint.function(function, autograph=False, **options)

    x = batches(strategy)
    function = compiled((lambda x: strategy.run(step, (x,))) if outside else step)
    run = (lambda: function(x)) if outside else (lambda: strategy.run(function, (x,)))
    result = outcome(run, lambda: [weight.numpy() for weight in weights])
    if options is not None:
        result["devices"] = function.report.peaks_by_device
    if options is not None and outside:
        result["copied"] = sorted({op.type for op in copies(function.get_concrete_function(x).graph)})
    return result


def train_session(options):
    with tf.Graph().as_default():
        strategy = v1.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        with strategy.scope():
            weights = kernels(DEPTH, WIDTH)
            optimizer = v1.train.GradientDescentOptimizer(0.5)

            def step():
                replica = int(tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group))
                x = v1.placeholder_with_default(data(ROWS, WIDTH, seed=replica), [ROWS, WIDTH])
                loss = mean_square(layers(x, weights))
                take = (
                    tf.gradients if options != "gradients" else lambda *a: gradcheckpoint.gradients(*a, memory="auto")
                )
                return loss, optimizer.apply_gradients(zip(take(loss, weights), weights))

            losses, train = map(strategy.experimental_local_results, strategy.extended.call_for_each_replica(step))
        if options == "rewrite":
            gradcheckpoint.rewrite(losses, train, memory="auto")
        reads = [strategy.extended.read_var(weight) for weight in weights]
        with v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
            session.run(v1.global_variables_initializer())
            return outcome(lambda: session.run(train), lambda: session.run(reads))


def train_keras(strategy, options):
    import keras

    from gradcheckpoint.hosts.keras import enable

    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = keras.Sequential([keras.Input((WIDTH,))])
        for _ in range(DEPTH):
            model.add(keras.layers.Dense(WIDTH, "tanh", use_bias=False))
        model.compile(keras.optimizers.SGD(0.5), "mse")
    if options is not None:
        enable(model, **options)
    dataset = tf.data.Dataset.from_tensors((data(2 * ROWS, WIDTH), data(2 * ROWS, WIDTH, seed=1)))
    return outcome(lambda: model.fit(dataset, shuffle=False, verbose=0), model.get_weights)


def train_head(strategy, options):
    with strategy.scope():
        head, optimizer = tf.Variable(data(WIDTH, 1024) / 8), v1.train.GradientDescentOptimizer(0.5)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(ROWS) % 1024, x @ head))
        optimizer.apply_gradients([(tape.gradient(loss, head), head)])

    function = tf.function if options is None else gradcheckpoint.function(**options)
    function, x = function(lambda x: strategy.run(step, (x,))), batches(strategy)
    return outcome(lambda: function(x), head.numpy)


def mirrored():
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    return {
        "function": {
            "plain": train_function(strategy, None),
            "scopes": train_function(strategy, {}),
            "pattern": train_function(strategy, {"scopes": r"block_\d+"}),
            "budget": train_function(strategy, {"memory": "6MiB"}),
            "replica's step": train_function(strategy, {"memory": "auto"}, outside=False),
        },
        "session": {name: train_session(name) for name in ("plain", "gradients", "rewrite")},
        "pieces": {"plain": train_head(strategy, None), "auto": train_head(strategy, {"memory": "auto"})},
        "keras": {"plain": train_keras(strategy, None), "auto": train_keras(strategy, {"memory": "auto"})},
    }


def worker(index, *ports):
    cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": int(index)}})
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    # Workers may plan differently, as when their batches differ.
    memory = ("auto", "min")[int(index)]
    return {"workers": {"plain": train_function(strategy, None), "ours": train_function(strategy, {"memory": memory})}}


if __name__ == "__main__":
    print(json.dumps({"mirrored": mirrored, "worker": worker}[sys.argv[1]](*sys.argv[2:])))
