"""The ruler: a step's peak memory, as TensorFlow's allocator counts it, and its time.

A *step* is a function of no arguments that runs one training step: a ``Session.run``, a ``tf.function`` or eager code.
This module loads TensorFlow only when it measures memory.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence

from gradcheckpoint.errors import CheckpointError

Step = Callable[[], object]

_STATISTICS_SWITCH = "TF_CPU_ALLOCATOR_USE_BFC"


def enable_statistics() -> None:
    """Make TensorFlow pick a CPU allocator that keeps statistics. Call this before TensorFlow loads."""
    os.environ[_STATISTICS_SWITCH] = "true"


def default_device() -> str:
    """The device on which TensorFlow places ops by default."""
    import tensorflow as tf

    return "GPU:0" if tf.config.get_visible_devices("GPU") else "CPU:0"


def peak_bytes(step: Step, *, device: str | None = None, repeats: int = 3) -> int:
    """The most bytes that ``step`` allocates above what is resident before it, over ``repeats`` runs.

    ``step`` runs once more beforehand, so that optimizer slots and TensorFlow's caches count as resident. The highest
    run counts because the executor's order, and with it the peak, varies from run to run.
    """
    import tensorflow as tf

    _check_repeats(repeats)
    device = device or default_device()
    _reset_statistics(device)  # to fail before the first step, which may be long
    step()
    peak = 0
    for _ in range(repeats):
        _reset_statistics(device)
        resident = tf.config.experimental.get_memory_info(device)["current"]
        step()
        peak = max(peak, tf.config.experimental.get_memory_info(device)["peak"] - resident)
    return peak


def step_seconds(steps: Sequence[Step], *, repeats: int = 5) -> list[float]:
    """The least time of each of ``steps`` over ``repeats`` runs, after one run to warm up.

    The steps run in turns, so that a busy spell on the machine slows them all and leaves their ratio alone. A step must
    wait for its result: on a GPU, a ``tf.function`` returns before its kernels finish.
    """
    _check_repeats(repeats)
    for step in steps:
        step()
    least = [math.inf] * len(steps)
    for _ in range(repeats):
        for index, step in enumerate(steps):
            start = time.perf_counter()
            step()
            least[index] = min(least[index], time.perf_counter() - start)
    return least


def _check_repeats(repeats: int) -> None:
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, not {repeats}")


def _reset_statistics(device: str) -> None:
    import tensorflow as tf

    try:
        tf.config.experimental.reset_memory_stats(device)
    except ValueError as error:
        if "Cannot reset" not in str(error):  # a wrong device name, which TensorFlow explains well enough
            raise
        raise CheckpointError(
            f"The allocator of {device} keeps no statistics, so memory cannot be measured. Before importing "
            f"TensorFlow, call gradcheckpoint.measure.enable_statistics() or set {_STATISTICS_SWITCH}=true."
        ) from error
