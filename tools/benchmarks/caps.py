"""Trains a model under budgets, each on a device that has no more room than that."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping

import tensorflow as tf

import gradcheckpoint
from gradcheckpoint import measure
from tools.benchmarks import hard_cap, ruler, runs
from tools.benchmarks.models import Model
from tools.benchmarks.ruler import Row, Settings
from tools.benchmarks.zoo_models import Case

# A step, its budget in bytes, and what gives its predicted peak once it has run.
_Planned = tuple[measure.Step, int, Callable[[], int]]
_WAYS = {"halfway": 0.5, "a tenth": 0.1}  # of the way from the least peak to the plain one


def _rows(
    mode: str, open_step: Callable[[], contextlib.AbstractContextManager[_Planned]], settings: Settings
) -> Iterator[Row]:
    """Yield the figures, and again once the step has run under the cap. Running out of memory can end the process."""
    try:
        with warnings.catch_warnings(record=True) as caught, open_step() as (step, budget, predicted):
            peak = measure.peak_bytes(step, repeats=1)  # Under the cap, a tensor may be handed all that is left.
            warned = [str(w.message) for w in caught if issubclass(w.category, gradcheckpoint.CheckpointWarning)]
            row = {"mode": mode, "budget_bytes": budget, "predicted_bytes": predicted(), "peak_bytes": peak}
            yield {**row, "warned": warned, "fits": False}
            with contextlib.suppress(tf.errors.ResourceExhaustedError):
                hard_cap.run_within(step, budget, settings.repeats)
                yield {**row, "warned": warned, "fits": True}
    except gradcheckpoint.BudgetError as error:
        yield {"mode": mode, "raises": ruler.describe(error)}


def of_shares(model: Model, variant: str, settings: Settings) -> Iterator[Row]:
    """Yield the rows for each share of the plain peak, in a ``Session``."""

    @contextlib.contextmanager
    def open_step(mode: str) -> Iterator[_Planned]:
        with runs.open_step(model, "session", mode) as step:
            budget = int(step.facts["predicted_plain_bytes"] * float(mode[:-1]) / 100)
            yield step.run, budget, lambda: step.facts["predicted_bytes"]

    for mode in settings.modes or ["50%", "30%"]:
        yield from _rows(mode, functools.partial(open_step, mode), settings)


def of_wide(models: Mapping[str, Model], variant: str, settings: Settings) -> Iterator[Row]:
    """Do as ``of_shares``, at shares that only pieces can meet."""
    return of_shares(models["plain"], variant, dataclasses.replace(settings, modes=settings.modes or ["30%", "10%"]))


def of_zoo(case: Case, variant: str, settings: Settings) -> Iterator[Row]:
    """Yield the rows for each of two budgets between the least peak of a Keras model and its plain one."""
    import keras

    from gradcheckpoint.hosts.keras import enable
    from gradcheckpoint.hosts.keras.comparison import as_tensor

    model = case.model
    model.compile(keras.optimizers.SGD(0.0), jit_compile=variant == "xla", **case.settings)
    model.optimizer.build(model.trainable_variables)
    x, y = tf.nest.map_structure(as_tensor, (case.x, case.y))
    # The method of a KerasHub task would first preprocess the batch, which is already what the layers take.
    step = functools.partial(keras.Model.train_on_batch, model, x, y)
    reports = enable(model, memory="min")
    tf.function(model.train_step, jit_compile=variant == "xla").get_concrete_function((x, y))
    least, plain = reports[-1].peak_after, reports[-1].peak_before

    @contextlib.contextmanager
    def open_step(share: float) -> Iterator[_Planned]:
        budget = int(least + share * (plain - least))
        reports = enable(model, memory=budget)
        yield step, budget, lambda: reports[-1].peak_after

    for way, share in _WAYS.items():
        yield from _rows(way, functools.partial(open_step, share), settings)
