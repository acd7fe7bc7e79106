"""Draw some of the numbers that a stateless uniform draw gives, without drawing the rest.

TensorFlow's kernels fill a tensor in order, with four elements from each value of Philox's counter.
"""

from __future__ import annotations

import tensorflow as tf

from gradcheckpoint.edit.pieces.sizes import is_int, maximum, scalar, vector
from gradcheckpoint.ops.axes import Dim
from gradcheckpoint.tf import pins

_PHILOX = 1
_PER_COUNT = 4


def stretches(
    key: tf.Tensor, counter: tf.Tensor, dtype: str, count: Dim, first: Dim, stride: Dim, length: Dim
) -> tf.Tensor:
    """Return ``count`` stretches of ``length`` numbers. They start at ``first``, and ``stride`` elements apart."""
    words = tf.bitcast(counter, tf.int64)

    def stretch(number: Dim) -> tf.Tensor:
        start = scalar(first + number * stride)
        low = words[0] + start // _PER_COUNT
        high = words[1] + tf.cast((words[0] < 0) & (low >= 0), tf.int64)  # Unsigned, the low word has overflowed.
        advanced, shape = tf.bitcast(tf.stack([low, high]), tf.uint64), vector([length + _PER_COUNT - 1])
        drawn = tf.raw_ops.StatelessRandomUniformV2(shape=shape, key=key, counter=advanced, alg=_PHILOX, dtype=dtype)
        pins.pin(drawn.op)
        return tf.slice(drawn, vector([start % _PER_COUNT]), vector([length]))

    if is_int(count, 1):
        return stretch(0)
    # A loop without iterations would not know the shape of its result.
    return tf.map_fn(stretch, tf.range(scalar(maximum(count, 1))), fn_output_signature=dtype)[:count]
