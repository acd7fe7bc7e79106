"""Runs a step on a device that has no more room than its budget, so that holes in the allocator count too.

The process must have ``ENVIRONMENT`` set, and call ``take_one_region`` before it makes any tensor.
"""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Iterator

import tensorflow as tf
from tensorflow.python.eager import context

from gradcheckpoint import measure

_LIMIT = 8 * 2**30  # Ballast is never written to, so it takes only addresses.
_LEAST_PIECE = 2**12
ENVIRONMENT = {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_CPU_BFC_MEM_LIMIT_IN_MB": str(_LIMIT // 2**20)}


def allocate(size: int) -> tf.Tensor:
    """Return a tensor of ``size`` bytes that is never written to."""
    with context.eager_mode(), tf.device("CPU:0"):
        return tf.raw_ops.Empty(shape=tf.constant([size // 4]), dtype=tf.float32)


def free_bytes() -> int:
    return _LIMIT - tf.config.experimental.get_memory_info("CPU:0")["current"]


@functools.cache
def take_one_region() -> None:
    """Make the allocator take all its memory now. It would otherwise grow by regions, which no tensor can span."""
    allocate(_LIMIT - 2 * 2**20)  # The shape of this tensor has taken the first region.


@contextlib.contextmanager
def leaving(room: int) -> Iterator[None]:
    """Fill all but ``room`` bytes with ballast, in pieces, as the allocator does not split a block that nearly fits."""
    gc.collect()
    ballast = []
    while (spare := free_bytes() - room) > _LEAST_PIECE:
        ballast.append(allocate(min(spare // 2, free_bytes() // 4)))
    try:
        yield
    finally:
        ballast.clear()


def run_within(step: measure.Step, budget: int, repeats: int = 3) -> None:
    """Run a step that has run before under a cap. Over it, TensorFlow raises ``ResourceExhaustedError`` or crashes."""
    with leaving(budget):
        for _ in range(repeats):
            step()
