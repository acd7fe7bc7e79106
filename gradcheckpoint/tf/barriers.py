"""Make ops wait for others where a control edge will not do: under XLA, and after a branch that may not be taken."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

import tensorflow as tf


def after_either_branch(ops: Sequence[tf.Operation], name: str | None = None) -> tf.Operation:
    """Return an op that runs once each of ``ops`` has run, or is known to lie in a branch that is not taken.

    A ``ControlTrigger`` does that. But when TensorFlow folds a constant that waits for one, it has the constant wait
    for the trigger's inputs instead, and the constant is then skipped with them. No folding looks past a ``Merge``.
    """
    with tf.control_dependencies(ops):
        trigger = tf.raw_ops.ControlTrigger(name=name)
    with tf.name_scope(f"{trigger.name}/"), tf.control_dependencies([trigger]):
        return tf.raw_ops.Merge(inputs=[tf.constant(0.0)])[0].op


def never_true(value: tf.Tensor) -> tf.Tensor:
    """Return a false scalar that XLA cannot know before the floats ``value`` are there."""
    if value.shape.rank is None:
        value = tf.reshape(value, [-1])
    return tf.reduce_any(tf.math.real(value[(slice(1),) * value.shape.rank]) > inf)  # a slice, as it may be empty


def unless(never: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """Return ``value`` bit for bit, once ``never`` is known. On TensorFlow 2.13, XLA's own barrier saves nothing."""
    return tf.raw_ops.SelectV2(condition=never, t=tf.zeros([], value.dtype), e=value)
