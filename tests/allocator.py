"""Peaks for tests, which must be marked ``allocator`` so that they run in a fresh process.

The allocator hands out the smallest free block that fits, and counts all of it if that is less than twice the size
asked for. Even a fresh process has such holes, as the allocator's first regions are small, and which tensor lands in
one varies from run to run.
"""

import contextlib
import gc

import tensorflow as tf
from tensorflow.python.eager import context

from gradcheckpoint import measure

GRAIN = 256  # the allocator rounds every size up to a multiple of this


def allocate(size):
    """Return a tensor of ``size`` bytes, which is never written to, and the bytes that the allocator counts for it."""
    with context.eager_mode(), tf.device("CPU:0"):
        shape = tf.constant([size // 4])
        before = tf.config.experimental.get_memory_info("CPU:0")["current"]
        tensor = tf.raw_ops.Empty(shape=shape, dtype=tf.float32)
        return tensor, tf.config.experimental.get_memory_info("CPU:0")["current"] - before


@contextlib.contextmanager
def without_holes():
    """Plug the free blocks of up to 128 MiB, so that what is allocated here is cut to size from a larger one."""
    plugs, size = [], 15 * GRAIN  # an uncommon size, as a hole that fits exactly hides the next larger ones
    gc.disable()  # a collection would open new holes, and lower a peak that is being measured
    try:
        while size < 2**27:
            probe, counted = allocate(size)
            if counted > size:
                plugs.append(probe)
            else:
                size = size * 5 // 4 // GRAIN * GRAIN
            del probe
        # Leave holes for small tensors. One that is cut from a free block of 2 MiB leaves a hole for a tensor of 1 MiB.
        plugs += [allocate(2**13)[0] for _ in range(256)][1::2]
        yield
    finally:
        gc.enable()


def peak_of(step, repeats=1):
    with without_holes():
        return measure.peak_bytes(step, device="CPU:0", repeats=repeats)
