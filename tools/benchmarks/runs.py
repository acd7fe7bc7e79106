"""Builds a model's training step in each runtime and mode, for the ruler to measure."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import gradcheckpoint
from gradcheckpoint import measure
from tools.benchmarks import ruler
from tools.benchmarks.models import Block, Model, Variables
from tools.benchmarks.ruler import Row, Settings, Step

RUNTIMES = ("session", "function", "xla", "eager")


def _unwrapped(function: Callable) -> Callable:
    return function


def _scoped(function: Callable) -> Callable:
    def call(*args: Any) -> Any:
        with gradcheckpoint.scope():
            return function(*args)

    return call


_BLOCKS: dict[str, Block] = {
    "plain": _unwrapped,
    "scopes": _scoped,
    "recompute_grad": lambda function: gradcheckpoint.recompute_grad(function),
    "tf.recompute_grad": lambda function: tf.recompute_grad(lambda *args: function(*args)),  # it needs a __name__
}


def block_and_options(model: Model, mode: str) -> tuple[Block, dict[str, Any] | None]:
    """Return what wraps each unit of the model, and the options of the rewrite, or None if there is none."""
    if mode in _BLOCKS:
        return _BLOCKS[mode], {} if mode == "scopes" else None
    return _scoped if model.always_scoped else _unwrapped, {"memory": mode}


@dataclasses.dataclass(frozen=True)
class Built:
    graph: tf.Graph
    targets: Any
    #: Fetched after ``targets`` if those update the model, or else in their place.
    gradients: list[Any]
    feeds: dict[tf.Tensor, np.ndarray]
    facts: Row


def _input_specs(model: Model) -> dict[str, tf.TensorSpec]:
    return {
        name: tf.TensorSpec(x.shape if model.knows_batch else [None, *x.shape[1:]][: x.ndim], x.dtype)
        for name, x in model.feeds.items()
    }


def _timed(function: Callable[[], Any]) -> tuple[Any, float]:
    gc.collect()  # so that neither side of a comparison pays for the other's garbage
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def _targets(model: Model, gradients: list[Any], optimizer: Any, variables: list[tf.Variable]) -> Any:
    if model.step == "adam":
        return optimizer.apply_gradients(zip(gradients, variables))
    return [tf.reduce_sum(gradient) for gradient in gradients] if model.step == "sums" else gradients


def _first_moments(optimizer: Any, variables: list[tf.Variable]) -> list[tf.Variable]:
    """After one step, these are the gradients that Adam was really given, times a constant."""
    return [optimizer.get_slot(variable, "m") for variable in variables]


def build(model: Model, block: Block, options: dict[str, Any] | None) -> Built:
    """The model's step in a graph of its own, rewritten with ``options`` unless they are None."""
    with tf.Graph().as_default() as graph:
        tf.compat.v1.set_random_seed(1)
        make, optimizer = Variables(), tf.compat.v1.train.AdamOptimizer(1e-4)
        inputs = {name: tf.compat.v1.placeholder(s.dtype, s.shape, name) for name, s in _input_specs(model).items()}
        loss = model.build(make)(block, **inputs)
        gradients, seconds = _timed(lambda: tf.gradients(loss, make.trainable))
        targets = _targets(model, gradients, optimizer, make.trainable)
        facts = {"ops": len(graph.get_operations()), "gradients_seconds": seconds}
        if options is not None:
            shapes = {name: x.shape for name, x in model.feeds.items() if x.ndim} or None
            rewrite = gradcheckpoint.rewrite  # looked up first, as that imports the engine
            report, facts["rewrite_seconds"] = _timed(lambda: rewrite(loss, targets, shapes=shapes, **options))
            facts.update(predicted_bytes=int(report.peak_after), predicted_plain_bytes=int(report.peak_before))
            recomputed = sorted((entry.name, entry.reason) for entry in report.recomputed)
            facts.update(extra_compute=float(report.extra_compute), plan=f"{zlib.crc32(repr(recomputed).encode()):08x}")
        if model.step == "adam":
            gradients = _first_moments(optimizer, make.trainable)
    return Built(graph, targets, gradients, {inputs[name]: x for name, x in model.feeds.items()}, facts)


@contextlib.contextmanager
def _session_step(model: Model, block: Block, options: dict[str, Any] | None = None) -> Iterator[Step]:
    built = build(model, block, options)
    with built.graph.as_default():
        initializer = tf.compat.v1.global_variables_initializer()
    with contextlib.closing(tf.compat.v1.Session(graph=built.graph)) as session:
        session.run(initializer)
        run = functools.partial(session.run, built.targets, built.feeds)

        def gradients() -> list[Any]:
            if model.step == "adam":
                run()
            return session.run(built.gradients, built.feeds)

        yield Step(run, gradients, built.facts)


def _tape_step(model: Model, runtime: str, block: Block, options: dict[str, Any] | None) -> Step:
    make, optimizer = Variables(), tf.compat.v1.train.AdamOptimizer(1e-4)
    forward = model.build(make)
    inputs = {name: tf.constant(x) for name, x in model.feeds.items()}

    def differentiate(inputs: dict[str, tf.Tensor]) -> list[Any]:
        with tf.GradientTape() as tape:
            loss = forward(block, **inputs)
        return tape.gradient(loss, make.trainable)

    def train(inputs: dict[str, tf.Tensor]) -> Any:
        targets = _targets(model, differentiate(inputs), optimizer, make.trainable)
        return None if model.step == "adam" else targets

    def traced(function: Callable) -> Callable:
        arguments = {"input_signature": [_input_specs(model)], "autograph": False, "jit_compile": runtime == "xla"}
        if runtime == "eager":
            return function
        if options is None:
            return tf.function(function, **arguments)
        return gradcheckpoint.function(function, **options, **arguments)

    step = traced(train)

    def run() -> Any:
        result = step(inputs)
        tf.test.experimental.sync_devices()
        return result

    def gradients() -> list[Any]:
        result = traced(differentiate)(inputs) if model.step == "sums" else run()
        return _first_moments(optimizer, make.trainable) if model.step == "adam" else result

    return Step(run, gradients)


def open_step(model: Model, runtime: str, mode: str) -> contextlib.AbstractContextManager[Step]:
    block, options = block_and_options(model, mode)
    if runtime == "session":
        return _session_step(model, block, options)
    return contextlib.nullcontext(_tape_step(model, runtime, block, options))


def compare(modes: Sequence[str], model: Model, runtime: str, settings: Settings) -> list[Row]:
    """Return a row for plain and for each mode. Eager mode has no graph, and so has no mode that rewrites one."""
    modes = settings.modes or model.modes or modes
    modes = [mode for mode in modes if runtime != "eager" or block_and_options(model, mode)[1] is None]

    @functools.cache
    def gradients_under(block: Block) -> list[np.ndarray]:
        with _session_step(model, block) as twin:
            return [ruler.dense(gradient) for gradient in twin.gradients()]

    def twin_of(mode: str) -> list[np.ndarray] | None:
        # A scope changes which numbers a random op draws, so the twin has the same scopes. A wrapper has no twin.
        block = block_and_options(model, mode)[0]
        return gradients_under(block) if runtime == "session" and block in (_scoped, _unwrapped) else None

    modes = list(dict.fromkeys(["plain", *modes]))
    # XLA takes a step's memory in one piece, and may be handed a larger one that is free. So the least comes first.
    steps = {m: functools.partial(open_step, model, runtime, m) for m in (modes[::-1] if runtime == "xla" else modes)}
    rows = ruler.compare(steps, settings, twin_of if model.draws_randomly else None)
    return sorted(rows, key=lambda row: modes.index(row["mode"]))


def compare_pair(models: Mapping[str, Model], runtime: str, settings: Settings) -> list[Row]:
    """Return a row for each of several models that compute the same."""
    steps = {mode: functools.partial(open_step, model, runtime, "plain") for mode, model in models.items()}
    return ruler.compare(steps, settings)


def compare_with_peer(models: Mapping[str, Model], runtime: str, settings: Settings) -> list[Row]:
    """Return a row for each of several models that compute the same, and one for each mode of the plain one."""
    steps = {name: functools.partial(open_step, model, runtime, "plain") for name, model in models.items()}
    for mode in settings.modes or ["auto"]:
        steps[mode] = functools.partial(open_step, models["plain"], runtime, mode)
    return ruler.compare(steps, settings)


def alone(model: Model, runtime: str, settings: Settings) -> list[Row]:
    """Return the peak under "auto", for a model whose plain step may be too large to run."""
    with open_step(model, runtime, "auto") as step:
        return [{"mode": "auto", **step.facts, "peak_bytes": measure.peak_bytes(step.run, repeats=settings.repeats)}]


def plan_only(modes: Sequence[str], model: Model, runtime: str, settings: Settings) -> list[Row]:
    """Return, for each mode, the plan's predictions and a checksum of it, and the time that the rewrite took."""
    rows = []
    for mode in settings.modes or model.modes or modes:
        try:
            rows.append({"mode": mode, **build(model, *block_and_options(model, mode)).facts})
        except gradcheckpoint.BudgetError as error:
            rows.append({"mode": mode, "raises": ruler.describe(error)})
    return rows
