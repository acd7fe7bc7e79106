"""Builds a model's training step in each mode and measures it. Every result is a row: a flat dict, ready for JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import gradcheckpoint
from gradcheckpoint import measure
from tools.benchmark_models import Block, Model, Variables, chain, transformer

Row = dict[str, Any]


def _unwrapped(function: Callable) -> Callable:
    return function


def _scoped(function: Callable) -> Callable:
    def call(*args: Any) -> Any:
        with gradcheckpoint.scope():
            return function(*args)

    return call


def _recomputed(function: Callable) -> Callable:
    return tf.recompute_grad(lambda *args: function(*args))  # it needs a __name__, which a partial lacks


@dataclasses.dataclass(frozen=True)
class Step:
    run: measure.Step
    #: Runs the model once and returns its gradients.
    gradients: Callable[[], list[Any]]
    facts: Row


@dataclasses.dataclass(frozen=True)
class Built:
    graph: tf.Graph
    targets: Any
    #: Fetched after ``targets`` if those update the model, or else in their place.
    gradients: list[Any]
    feeds: dict[tf.Tensor, np.ndarray]
    facts: Row


def _input_specs(model: Model) -> dict[str, tf.TensorSpec]:
    return {name: tf.TensorSpec([None, *x.shape[1:]][: x.ndim], x.dtype) for name, x in model.feeds.items()}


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
            facts.update(extra_compute=float(report.extra_compute))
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


def _function_step(model: Model, block: Block) -> Step:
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

    traced = functools.partial(tf.function, input_signature=[_input_specs(model)], autograph=False)
    step = traced(train)

    def run() -> Any:
        result = step(inputs)
        tf.test.experimental.sync_devices()
        return result

    def gradients() -> list[Any]:
        result = traced(differentiate)(inputs) if model.step == "sums" else run()
        return _first_moments(optimizer, make.trainable) if model.step == "adam" else result

    return Step(run, gradients, {})


def _open_step(model: Model, mode: str) -> contextlib.AbstractContextManager[Step]:
    if mode == "plain":
        return _session_step(model, _unwrapped)
    if mode == "recompute_grad":
        return _session_step(model, _recomputed)
    if mode == "recompute_grad-function":
        return contextlib.nullcontext(_function_step(model, _recomputed))
    if mode == "scopes":
        return _session_step(model, _scoped, {})
    return _session_step(model, _scoped if model.always_scoped else _unwrapped, {"memory": mode})


def _dense(gradient: Any) -> np.ndarray:
    if not hasattr(gradient, "indices"):
        return np.array(gradient)  # a copy, which lets go of the allocator's buffer
    dense = np.zeros(gradient.dense_shape, np.float32)
    np.add.at(dense, np.asarray(gradient.indices), np.asarray(gradient.values))
    return dense


def gradient_error(gradients: Sequence[np.ndarray], reference: Sequence[np.ndarray]) -> float:
    """The largest difference, relative to the largest entry of ``reference``. NaN if there is one anywhere."""
    difference = np.max([np.abs(ours - theirs).max() for ours, theirs in zip(gradients, reference)])
    return float(difference / np.max([np.abs(theirs).max() for theirs in reference]))


def compare_modes(name: str, model: Model, modes: Sequence[str], repeats: int, timed_repeats: int) -> list[Row]:
    """One row for plain, and one for each of ``modes``.

    A mode's first gradients are fetched alone and compared with those of a twin graph that was never rewritten. A scope
    changes which numbers a random op draws, so there the twin has the same scopes.
    """

    @functools.cache
    def scoped_reference() -> list[np.ndarray]:
        with _session_step(model, _scoped) as twin:
            return [_dense(gradient) for gradient in twin.gradients()]

    rows, measured = [], []
    with contextlib.ExitStack() as sessions:
        for mode in dict.fromkeys(["plain", *modes]):
            row: Row = {"suite": "models", "model": name, "mode": mode}
            rows.append(row)
            foreign = mode.startswith("recompute_grad")
            try:
                step = sessions.enter_context(_open_step(model, mode))
                gradients = [_dense(gradient) for gradient in step.gradients()]
            except Exception as error:
                if not (foreign or isinstance(error, gradcheckpoint.BudgetError)):
                    raise
                row["raises"] = f"{type(error).__name__}: {str(error).strip().splitlines()[0][:200]}"
                continue
            row.update(step.facts, peak_bytes=measure.peak_bytes(step.run, repeats=repeats))
            measured.append((row, step.run))
            if mode == "plain":
                plain = gradients
            elif model.draws_randomly and (mode == "scopes" or model.always_scoped) and not foreign:
                row["gradient_error"] = gradient_error(gradients, scoped_reference())
            elif not (model.draws_randomly and foreign):  # tf.recompute_grad draws anew, so it has no twin
                row["gradient_error"] = gradient_error(gradients, plain)
            row["peak_share"] = row["peak_bytes"] / rows[0]["peak_bytes"]
        if timed_repeats:
            seconds = measure.step_seconds([run for _, run in measured], repeats=timed_repeats)
            for (row, _), least in zip(measured, seconds):
                row.update(step_seconds=least, time_ratio=least / seconds[0])
    return rows


def least_memory_by_depth(depth: int, repeats: int) -> Row:
    """``memory="min"`` on a chain so narrow that the weights' gradients, which must grow with depth, hardly count."""
    rows, width = 16384, 16
    model = Model(functools.partial(chain, depth=depth, rows=rows, width=width, per_block=1))
    _, row = compare_modes("chain", model, ["min"], repeats, timed_repeats=0)
    return {**row, "suite": "depth", "depth": depth, "activations": row["peak_bytes"] / (rows * width * 4)}


def deep_scope_time(ops: int) -> Row:
    """The time to rewrite one scope whose longest path has ``ops`` ops."""
    depth = ops // 2  # a layer is a MatMul and a Tanh
    model = Model(functools.partial(chain, depth=depth, rows=256, width=16, per_block=depth))
    return {"suite": "build", "model": f"one scope, {ops:,} deep", "mode": "scopes", **build(model, _scoped, {}).facts}


def planning_time(ops: int, mode: str) -> Row:
    """The time to plan and rewrite a transformer whose graph, gradients included, has about ``ops`` ops."""

    def of_depth(depth: int) -> Model:
        return Model(functools.partial(transformer, depth=depth))

    one, two = (build(of_depth(depth), _unwrapped, None).facts["ops"] for depth in (1, 2))
    depth = max(1, round((ops - one) / (two - one)) + 1)
    facts = build(of_depth(depth), _unwrapped, {"memory": mode}).facts
    return {"suite": "build", "model": f"transformer, {depth} layers", "mode": mode, **facts}
