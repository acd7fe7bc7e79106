"""The promises for a random step under a tape: in ``gradcheckpoint.function``, compiled or not, or in eager mode."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable

import numpy as np
import tensorflow as tf

import gradcheckpoint
from tools import promises, runtimes
from tools.random_graphs import TRACED_TAPES, Model, Recipe, flatten


@dataclasses.dataclass
class Outcome:
    kinds: list[str]  # the type of each gradient
    values: list[np.ndarray]
    effects: tuple


def _step(model: Model) -> Callable:
    entry = model.recipe.entry

    def forward(*inputs):
        model.take(*inputs)
        return model.loss()

    def penalized(*inputs):
        with tf.GradientTape() as tape:
            loss = forward(*inputs)
        return loss + tf.reduce_sum(tf.square(tape.gradient(loss, model.kernels[0])))

    loss_of = penalized if entry.endswith("twice") else forward
    if entry == "tape_outside":
        loss_of = tf.function(forward, input_signature=model.signature, autograph=False)

    def step(x, extra, ids, flag):
        with tf.GradientTape() as tape:
            loss = loss_of(x, extra, ids, flag)
        gradients = tape.gradient(loss, model.weights)
        if entry.startswith("eager") and "scan" in flatten(model.recipe.steps):
            # A scan is traced, so it gives dense gradients, and zeros for a branch that is not taken.
            gradients = [w * 0 if g is None else tf.convert_to_tensor(g) for w, g in zip(model.weights, gradients)]
        if not entry.endswith("update"):
            return [loss, *gradients]
        for weight, gradient in zip(model.weights, gradients):
            if gradient is not None:
                weight.assign_sub(0.1 * tf.convert_to_tensor(gradient))
        for value in model.frozen:
            value.assign_add(tf.ones(value.shape))
        return [loss]

    return step


def _traced(model: Model, function: Callable) -> Callable:
    if model.recipe.entry not in TRACED_TAPES:
        return _step(model)
    is_compiled = model.recipe.entry.startswith("compiled")
    return function(_step(model), input_signature=model.signature, autograph=False, jit_compile=is_compiled)


def _run(model: Model, step: Callable) -> Outcome:
    tf.random.set_seed(7)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = [result for feed in model.feeds() for result in step(*map(tf.constant, feed.values()))]
    variables = [*model.weights, *model.states, *model.frozen]
    values = [promises.dense(tf.convert_to_tensor(value)) for value in (*results, *variables) if value is not None]
    effects = [int(counter) for counter in model.counters], len(model.python_calls)
    return Outcome([type(result).__name__ for result in results], values, effects)


def twin_of(recipe: Recipe) -> Outcome:
    try:
        with runtimes.tensor_shapes(recipe.v1_shapes), promises.plain_model(recipe) as model:
            twin = _run(model, _traced(model, tf.function))
    except Exception as error:
        raise promises.UnsupportedError(f"{type(error).__name__}: {error}") from error
    if not all(np.isfinite(value).all() for value in twin.values):
        raise promises.UnsupportedError("the plain gradients are not finite")
    return twin


def check_mode(recipe: Recipe, mode: str, twin: Outcome, loaded: bool = False) -> bool:
    """Raise if the step breaks a promise. Return whether the engine recomputes anything."""
    model = Model(recipe)
    step = _traced(model, functools.partial(gradcheckpoint.function, memory=promises.MEMORY[mode]))
    try:
        with runtimes.tensor_shapes(recipe.v1_shapes):
            ours = _run(model, step)
    except gradcheckpoint.BudgetError:
        return False
    report = getattr(step, "report", None)
    if mode == "budget":
        assert report.peak_after <= report.peak_before * promises.BUDGET_SHARE / 100, "the budget is exceeded"
    assert ours.kinds == twin.kinds, f"results of the types {ours.kinds}, not {twin.kinds}"
    assert ours.effects == twin.effects, f"side effects ran {ours.effects} times, not {twin.effects}"
    promises.check_values(recipe, "the step", ours.values, twin.values)
    return bool(report and report.recomputed)


def trials(recipe: Recipe) -> list[tuple[str, bool]]:
    return promises.two_trials(recipe)[: 2 if recipe.entry in TRACED_TAPES else 1]
