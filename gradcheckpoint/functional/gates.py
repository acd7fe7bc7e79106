"""Ordering: without it TensorFlow merges the second call with the first, or runs it at once, and saves nothing."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from gradcheckpoint.edit.synthetic import fence
from gradcheckpoint.graph import private_tape


def fenced(value: Any) -> Any:
    """``value``, from an op that can be waited for. It shares the buffer.

    Grappler regroups ``(a * b) * constant``, after which a wait for ``a * b`` need not be one for ``a`` or ``b``. By
    then it has dropped the edges that this wait made redundant, such as one from a variable's read to its update.
    """
    part = _dense_part(value)
    if not (part.dtype.is_floating or part.dtype.is_complex):
        return value
    return _with_dense_part(value, fence(part))


def signals(values: Sequence[Any]) -> list[tf.Operation]:
    """Ops, in the current branch or loop, that run once ``values`` are there."""
    return [tf.identity(_dense_part(value), name="ready").op for value in values]


def after(ops: Sequence[tf.Operation], value: Any) -> Any:
    """``value``, a tensor or a sparse gradient, once ``ops`` have run."""
    with tf.control_dependencies(ops):
        gated = tf.identity(_dense_part(value), name="gate")
    private_tape.mark_read_only(gated.op)
    return _with_dense_part(value, gated)


def never(values: Sequence[Any]) -> tf.Tensor:
    """A false scalar that XLA cannot know before ``values`` are there: nothing, not even NaN, exceeds infinity."""
    parts = [_dense_part(value) for value in values if value.dtype.is_floating or value.dtype.is_complex]
    firsts = [tf.math.real(tf.reshape(part, [-1])[:1]) for part in parts]  # A slice, as the tensor may be empty.
    return functools.reduce(tf.logical_or, [tf.reduce_any(first > math.inf) for first in firsts], tf.constant(False))


def unless(condition: tf.Tensor, value: Any) -> Any:
    """``value`` bit for bit, given ``never(...)``.

    XLA ignores control edges, and on TensorFlow 2.13 an optimization barrier saves nothing, but it waits for data.
    """
    part = _dense_part(value)
    return _with_dense_part(value, tf.where(condition, tf.zeros([], part.dtype), part))


def can_wait_for_data(value: Any) -> bool:
    """XLA must know what a shape follows from when it compiles, and a gate would hide a scalar or a list of sizes."""
    if value.dtype in (tf.resource, tf.variant, tf.string) or value.shape.rank == 0:
        return False
    return not value.dtype.is_integer or (value.shape.rank or 0) > 1


def _dense_part(value: Any) -> tf.Tensor:
    return value.values if isinstance(value, tf.IndexedSlices) else value


def _with_dense_part(value: Any, part: tf.Tensor) -> Any:
    return tf.IndexedSlices(part, value.indices, value.dense_shape) if isinstance(value, tf.IndexedSlices) else part
