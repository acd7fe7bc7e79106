"""Trains a model of the zoo plain and under ``enable``, as ``gradcheckpoint compare`` does a saved model."""

from __future__ import annotations

from tools.benchmarks.ruler import Row, Settings
from tools.benchmarks.zoo_models import MODELS, Case


def seeded(name: str, small: bool) -> Case:
    """Return a model of the zoo whose random weights are the same in each run."""
    import keras

    keras.utils.set_random_seed(0)
    return MODELS[name](small)


def measure(case: Case, runtime: str, settings: Settings) -> list[Row]:
    from gradcheckpoint.hosts.keras.comparison import compare

    options, timed = {**case.settings, "jit_compile": runtime == "xla"}, bool(settings.timed_repeats)
    mode = (settings.modes or ["auto"])[0]  # A model that has been enabled has no plain step any more.
    result = compare(case.model, case.x, case.y, options, memory=mode, steps=settings.repeats, timed=timed)
    row = {
        "mode": mode,
        "size": case.size,
        "plain_bytes": result.plain.peak_bytes,
        "peak_bytes": result.checkpointed.peak_bytes,
        "peak_share": result.checkpointed.peak_bytes / result.plain.peak_bytes,
        "difference": result.max_gradient_error,
        "one_ulp": result.rounding_error,
        "agrees": result.agrees,
        # Keras turns XLA off, with only a warning, for a model that has a layer which does not support it.
        "xla": bool(case.model.jit_compile),
    }
    return [{**row, "time_ratio": result.checkpointed.step_seconds / result.plain.step_seconds} if timed else row]
