"""How a step is measured. Every result is a row: a flat dict, ready for JSON. Imports no TensorFlow."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import multiprocessing
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from gradcheckpoint import BudgetError, measure

Row = dict[str, Any]
MIB = 2**20


@dataclasses.dataclass(frozen=True)
class Settings:
    """What the command line says about all suites."""

    modes: Sequence[str] | None = None  # in place of each suite's own
    repeats: int = 3
    timed_repeats: int = 5
    small: bool = False


@dataclasses.dataclass(frozen=True)
class Step:
    run: measure.Step
    gradients: Callable[[], list[Any]]  # runs the model once, and returns its gradients
    facts: Row = dataclasses.field(default_factory=dict)


def compare(
    steps: Mapping[str, Callable[[], contextlib.AbstractContextManager[Step]]],
    settings: Settings,
    twin_of: Callable[[str], list[np.ndarray] | None] | None = None,
) -> list[Row]:
    """Open and measure the step of each mode in turn, then time them all in turns. One mode must be ``plain``.

    Gradients are compared with the plain ones, or with those that ``twin_of`` gives for the mode if it is passed.
    """
    rows, runs, gradients = {}, {}, {}
    with contextlib.ExitStack() as opened:
        for mode, open_step in steps.items():
            try:
                step = opened.enter_context(open_step())
                gradients[mode] = [dense(gradient) for gradient in step.gradients()]
            except Exception as error:
                if not (mode.startswith("tf.") or isinstance(error, BudgetError)):
                    raise
                rows[mode] = {"mode": mode, "raises": describe(error)}
                continue
            rows[mode] = {
                "mode": mode,
                **step.facts,
                "peak_bytes": measure.peak_bytes(step.run, repeats=settings.repeats),
            }
            runs[mode] = step.run
        if settings.timed_repeats:
            seconds = dict(zip(runs, measure.step_seconds([*runs.values()], repeats=settings.timed_repeats)))
            for mode in runs:
                rows[mode].update(step_seconds=seconds[mode], time_ratio=seconds[mode] / seconds["plain"])
    for mode in runs:
        rows[mode]["peak_share"] = rows[mode]["peak_bytes"] / rows["plain"]["peak_bytes"]
        reference = None if mode == "plain" else twin_of(mode) if twin_of else gradients["plain"]
        if reference is not None:
            rows[mode]["gradient_error"] = gradient_error(gradients[mode], reference)
    return [*rows.values()]


def dense(gradient: Any) -> np.ndarray:
    if not hasattr(gradient, "indices"):
        return np.array(gradient)  # a copy, which lets go of the allocator's buffer
    result = np.zeros(gradient.dense_shape, np.float32)
    np.add.at(result, np.asarray(gradient.indices), np.asarray(gradient.values))
    return result


def gradient_error(gradients: Sequence[np.ndarray], reference: Sequence[np.ndarray]) -> float:
    """The largest difference, relative to the largest entry of ``reference``. NaN if there is one anywhere."""
    difference = np.max([np.abs(ours - theirs).max() for ours, theirs in zip(gradients, reference)])
    return float(difference / np.max([np.abs(theirs).max() for theirs in reference]))


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"


def in_new_process(environment: Mapping[str, str], function: Callable[..., Any], *arguments: Any) -> Any:
    """TensorFlow reads its settings once, and a peak depends on the holes that earlier steps left in the allocator."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (environment,)) as process:
        return process.submit(function, *arguments).result()


def _start(environment: Mapping[str, str]) -> None:
    os.environ.update({"TF_CPP_MIN_LOG_LEVEL": "2", "KERAS_BACKEND": "tensorflow", **environment})
    measure.enable_statistics()
    gc.set_threshold(100_000)  # Python's collector would take a good part of the time for tracing.
