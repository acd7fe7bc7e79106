"""Draw some of the numbers that a stateless uniform draw gives, without drawing the rest.

TensorFlow's kernels fill a tensor in order, with four elements from each value of Philox's counter.
"""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from gradcheckpoint.edit.pieces.arithmetic import Host, is_int, maximum, scalar, vector
from gradcheckpoint.ops.axes import Dim
from gradcheckpoint.tf import pins

_PHILOX = 1
_PER_COUNT = 4


class Stretches(NamedTuple):
    """``count`` stretches of ``length`` elements. They start at ``first``, and ``stride`` elements apart."""

    count: Dim
    first: Dim
    stride: Dim
    length: Dim


def drawn(stretches: Stretches, key: tf.Tensor, counter: tf.Tensor, dtype: str, host: Host) -> tf.Tensor:
    """Return the numbers that the draw with this key and counter has in ``stretches``."""
    words = tf.bitcast(counter, tf.int64)
    low, high = words[0], words[1]  # A GPU would unstack them on its host.

    def stretch(number: Dim) -> tf.Tensor:
        with host():
            start = scalar(stretches.first + number * stretches.stride)
            counts, skipped = start // _PER_COUNT, vector([start % _PER_COUNT])
            shape, wanted = vector([stretches.length + _PER_COUNT - 1]), vector([stretches.length])
        carry = tf.cast((low < 0) & (low + counts >= 0), tf.int64)  # Read as unsigned, the low word has overflowed.
        advanced = tf.bitcast(tf.stack([low + counts, high + carry]), tf.uint64)
        numbers = tf.raw_ops.StatelessRandomUniformV2(shape=shape, key=key, counter=advanced, alg=_PHILOX, dtype=dtype)
        pins.pin(numbers.op)
        return tf.slice(numbers, skipped, wanted)

    if is_int(stretches.count, 1):
        return stretch(0)
    with host():  # A loop without iterations would not know the shape of its result.
        trips, kept = tf.cast(maximum(stretches.count, 1), tf.int32), vector([stretches.count, stretches.length])
    _, parts = tf.while_loop(
        lambda trip, _: trip < trips,
        lambda trip, parts: (trip + 1, parts.write(trip, stretch(_wide(trip, host)))),
        (0, tf.TensorArray(dtype, trips)),
    )
    return tf.slice(parts.stack(), vector([0, 0]), kept)


def _wide(number: tf.Tensor, host: Host) -> tf.Tensor:
    with host():
        return tf.cast(number, tf.int64)
