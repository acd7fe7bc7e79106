"""Ordering: without it TensorFlow merges the second call with the first, or runs it at once, and saves nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from gradcheckpoint.functional.link import link
from gradcheckpoint.graph import private_tape


def signals(values: Sequence[Any]) -> list[tf.Operation]:
    """Ops, in the current branch or loop, that run once ``values`` are there."""
    return [tf.identity(_dense_part(value), name="ready").op for value in values]


def after(ops: Sequence[tf.Operation], value: Any) -> Any:
    """``value``, a tensor or a sparse gradient, once ``ops`` have run."""
    with tf.control_dependencies(ops):
        gated = tf.identity(_dense_part(value), name="gate")
    private_tape.mark_read_only(gated.op)
    return _with_dense_part(value, gated)


def barrier(values: Sequence[Any]) -> list[Any]:
    """``values``, none before all are there. XLA ignores control edges, but respects this."""
    tensors = [tf.convert_to_tensor(_dense_part(value)) for value in values]
    with private_tape.stop_recording():
        held = private_tape.optimization_barrier(tensors)
    for tensor, result in zip(tensors, held):
        result.set_shape(tensor.shape)
    # The op has no gradient of its own.
    held = link(held, tensors, lambda gradients, watched: gradients)
    return [_with_dense_part(value, result) for value, result in zip(values, held)]


def fits_barrier(value: Any) -> bool:
    """XLA must know small integer tensors, which may be shapes, when it compiles, and a barrier would hide them."""
    if value.dtype in (tf.resource, tf.variant, tf.string):
        return False
    return not value.dtype.is_integer or (value.shape.rank or 0) > 1


def _dense_part(value: Any) -> tf.Tensor:
    return value.values if isinstance(value, tf.IndexedSlices) else value


def _with_dense_part(value: Any, part: tf.Tensor) -> Any:
    return tf.IndexedSlices(part, value.indices, value.dense_shape) if isinstance(value, tf.IndexedSlices) else part
