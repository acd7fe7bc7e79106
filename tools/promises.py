"""The promises that the rewrite of a random graph must keep.

``check(recipe)`` builds the graph once with plain gradients, the twin, and once more for each mode. All of them run the
same fetches in the same order, so that seeded draws line up.
"""

from __future__ import annotations

import contextlib
import dataclasses
import warnings

import numpy as np
import tensorflow as tf

import gradcheckpoint
from tools.random_graphs import ROWS, WIDTH, Model, Recipe, flatten

v1 = tf.compat.v1
MODES = ("scopes", "auto", "min", "budget")
BUDGET_SHARE = 70


class UnsupportedError(Exception):
    """TensorFlow itself cannot differentiate or run the graph."""


@contextlib.contextmanager
def _graph(recipe: Recipe):
    def set_functional(on):
        (v1.enable_control_flow_v2 if on else v1.disable_control_flow_v2)()

    before = v1.control_flow_v2_enabled()
    set_functional(recipe.flavour == "functional")
    try:
        with tf.Graph().as_default(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            v1.set_random_seed(7)
            yield
    finally:
        set_functional(before)


def _within_reach(rewrite, options: dict, limits: list):
    """Return ``rewrite(options)``. A budget that cannot be met gives way, on the same graph, to the least that can."""
    try:
        return rewrite(options)
    except gradcheckpoint.BudgetError as error:
        limits.append(error.minimum)
        return rewrite({**options, "memory": error.minimum})


def _differentiate(model: Model, options: dict | None, limits: list) -> tuple[list, list, list]:
    """Return the gradients, the train op if there is one, and the reports. Without options all is plain."""
    entry, weights = model.recipe.entry, model.weights
    optimizer = v1.train.MomentumOptimizer(0.1, 0.5)
    if entry in ("rewrite", "rewrite_twice", "train"):
        loss = model.loss()
        grads = tf.gradients(loss, weights, gate_gradients=entry == "train")
        train = [optimizer.apply_gradients(zip(grads, weights))] if entry == "train" else []
        if options is None:
            return grads, train, []
        report = _within_reach(lambda chosen: gradcheckpoint.rewrite(loss, train or grads, **chosen), options, limits)
        if entry == "rewrite_twice":
            gradcheckpoint.rewrite(loss, grads, **{**options, "memory": "auto"})
        return grads, train, [report]

    def step():
        loss = model.loss()
        if entry == "second_order":
            loss += tf.reduce_sum(tf.square(tf.gradients(loss, model.kernels[0])[0]))
        return tf.gradients(loss, weights)

    with contextlib.nullcontext([]) if options is None else gradcheckpoint.installed(**options) as reports:
        if entry == "minimize":
            pairs = optimizer.compute_gradients(model.loss(), weights, colocate_gradients_with_ops=True)
            return [gradient for gradient, _ in pairs], [optimizer.apply_gradients(pairs)], reports
        if entry != "later_update":
            is_traced = entry == "function" and model.recipe.flavour != "reference"
            return (tf.function(step, autograph=False) if is_traced else step)(), [], reports
        loss = model.loss()
        grads = tf.gradients(loss, weights, gate_gradients=True)
    # These come after the rewrite, and wait for no more than the plain gradients need.
    with tf.control_dependencies([loss]):
        updates = [value.assign_add(tf.ones(value.shape)) for value in model.frozen]
    return grads, [tf.group(optimizer.apply_gradients(zip(grads, weights)), *updates)], reports


def _feeds_needed(target) -> set[str]:
    ops = [target if isinstance(target, tf.Operation) else target.op]
    seen = set(ops)
    for op in ops:
        fresh = {*(tensor.op for tensor in op.inputs), *op.control_inputs} - seen
        seen |= fresh
        ops += fresh
    return {op.name for op in ops if op.type == "Placeholder"}


def _dense(value) -> np.ndarray:
    if not hasattr(value, "indices"):
        return np.asarray(value, np.float64)
    result = np.zeros(value.dense_shape)
    np.add.at(result, value.indices, value.values)
    return result


@dataclasses.dataclass
class Outcome:
    """All that a user could see of a graph, keyed by what was fetched."""

    types: list
    needs: list
    values: dict
    effects: dict
    reports: list
    limits: list  # the budgets that took the place of one that could not be met
    known: dict  # the values and effects of each graph that has been run


def observe(recipe: Recipe, options: dict | None, known: dict) -> Outcome:
    """Build the graph, and run all gradients or the train op, and then one gradient alone.

    Two modes may give the very same graph. It is run only once.
    """
    config = v1.ConfigProto(device_count={"CPU": 2}, allow_soft_placement=True, operation_timeout_in_ms=30_000)
    with _graph(recipe):
        model, limits = Model(recipe), []
        grads, train, reports = _differentiate(model, options, limits)
        present = [gradient for gradient in grads if gradient is not None]
        needs = [_feeds_needed(target) for target in present + train]
        key = v1.get_default_graph().as_graph_def().SerializeToString(deterministic=True)
        outcome = Outcome([type(g) for g in grads], needs, *known.setdefault(key, ({}, {})), reports, limits, known)
        if len(outcome.values) == 2:
            return outcome
        initializer = v1.global_variables_initializer()
        with v1.Session(config=config) as session:
            for name, fetches in {"the step": train or present, "one gradient": present[-1:]}.items():
                model.python_calls.clear()
                session.run(initializer)
                results = [value for feed in model.feeds() for value in session.run(fetches, feed)]
                counts, variables = session.run([model.counters, [*model.weights, *model.states, *model.frozen]])
                outcome.values[name] = [_dense(value) for value in results + variables if value is not None]
                outcome.effects[name] = counts, len(model.python_calls)
    return outcome


def _observe_mode(recipe: Recipe, mode: str, twin: Outcome) -> Outcome:
    options: dict = {"memory": mode} if mode in ("auto", "min") else {}
    if mode == "scopes" and any(step[0] == "named" for step in recipe.steps):
        options["scopes"] = r"block(_\d+)?/"
    if mode != "budget":
        try:
            return observe(recipe, options, twin.known)
        except gradcheckpoint.ConfigError as error:
            if "scopes" not in options or "match" not in str(error):
                raise
            return observe(recipe, {}, twin.known)  # the block made no op of its own
    if recipe.unknown_rows and recipe.entry != "function":
        options["shapes"] = {"x": (ROWS, WIDTH), "extra": (ROWS, WIDTH), "ids": (ROWS,)}
    try:
        outcome = observe(recipe, {**options, "memory": f"{BUDGET_SHARE}%"}, twin.known)
    except gradcheckpoint.BudgetError as error:
        if recipe.entry in ("rewrite", "rewrite_twice", "train"):
            raise
        if recipe.entry in ("second_order", "function"):  # two rewrites, or sizes that cannot be named
            return observe(recipe, {"memory": "200%"}, twin.known)
        outcome = observe(recipe, {**options, "memory": error.minimum}, twin.known)
        outcome.limits.append(error.minimum)
    for report in outcome.reports:
        limit = outcome.limits[-1] if outcome.limits else report.peak_before * BUDGET_SHARE / 100
        assert report.peak_after <= limit, f"the predicted peak {report.peak_after} exceeds the budget {limit}"
    return outcome


def twin_of(recipe: Recipe) -> Outcome:
    try:
        twin = observe(recipe, None, {})
    except Exception as error:
        raise UnsupportedError(f"{type(error).__name__}: {error}") from error
    if not all(np.isfinite(value).all() for values in twin.values.values() for value in values):
        raise UnsupportedError("the plain gradients are not finite")
    return twin


def check_mode(recipe: Recipe, mode: str, twin: Outcome) -> bool:
    """Raise if the rewrite breaks a promise. Return whether it recomputes anything."""
    ours = _observe_mode(recipe, mode, twin)
    assert ours.types == twin.types, f"gradients of types {ours.types}, not {twin.types}"
    for mine, plain in zip(ours.needs, twin.needs):
        assert mine <= plain, f"a fetch needs the new feeds {mine - plain}"
    assert ours.effects == twin.effects, f"side effects ran {ours.effects} times, not {twin.effects}"
    tolerance = 2e-2 if "half" in flatten(recipe.steps) else 5e-4
    for name, values in twin.values.items():
        for index, (mine, plain) in enumerate(zip(ours.values[name], values)):
            error = np.abs(mine - plain).max()
            assert error <= tolerance * (np.abs(plain).max() + 1e-3), f"value {index} of {name} is off by {error:.3g}"
    return any(report.recomputed for report in ours.reports)


def check(recipe: Recipe) -> int:
    """Check every mode, and return how many of them recompute anything."""
    twin = twin_of(recipe)
    return sum(check_mode(recipe, mode, twin) for mode in MODES)
