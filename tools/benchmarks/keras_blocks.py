"""The peak of a Keras training step on any backend: plain, with ``keras.remat``, ``recompute`` or ``enable``.

TensorFlow's figure is its allocator's. PyTorch's is the running sum of its allocator's events. JAX's CPU allocator
keeps no statistics, so its figure is the temporary memory that XLA assigns to the compiled step.
"""

from __future__ import annotations

import itertools
from typing import Any

import keras
import numpy as np

from gradcheckpoint import measure
from gradcheckpoint.hosts import keras as host
from tools.benchmarks import ruler
from tools.benchmarks.ruler import Row, Settings

BATCH, WIDTH = 2048, 128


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
    model = keras.Sequential([keras.Input([width]), *(map(host.recompute, layers) if kind == "recompute" else layers)])
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=jit_compile or keras.backend.backend() == "jax")
    if kind == "auto":
        host.enable(model, memory=kind)  # This loads TensorFlow, which the other kinds do without.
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


def compare(variant: str, settings: Settings, blocks: int) -> list[Row]:
    """Return a row for each kind, with the largest difference of its weights from the plain ones after one step."""
    # XLA takes a step's memory in one piece, and may be handed a larger one that is free. So the least comes first.
    kinds = [*["auto"] * (keras.backend.backend() == "tensorflow"), "recompute", "keras.remat", "plain"]
    rows, weights = [], {}
    for kind in kinds:
        try:
            model = build(kind, blocks, WIDTH, jit_compile=variant == "xla")
            x = batch_for(model, BATCH)
            model.train_on_batch(x, x)
            weights[kind] = model.get_weights()
            rows.append({"mode": kind, "peak_bytes": peak(model, BATCH)})
        except Exception as error:
            if kind != "keras.remat":
                raise
            rows.append({"mode": kind, "raises": ruler.describe(error)})
    for row in (row for row in rows if "peak_bytes" in row):
        row["peak_share"] = row["peak_bytes"] / rows[-1]["peak_bytes"]
        error = ruler.gradient_error(weights[row["mode"]], weights["plain"])
        row["difference" if row["mode"] == "keras.remat" else "gradient_error"] = error
    return rows[::-1]
