"""Variables that a function updates: its second trace starts from their old values, and leaves no mark on them."""

from __future__ import annotations

from contextlib import AbstractContextManager

import tensorflow as tf

from gradcheckpoint.functional.call import Call
from gradcheckpoint.functional.link import link
from gradcheckpoint.functional.trace import Trace, writers
from gradcheckpoint.graph import private, private_tape


class Scratch:
    """Throwaway variables. XLA cannot make any, so there the real ones are borrowed and then put back."""

    def __init__(self, call: Call, is_compiled: bool) -> None:
        self._call, self._is_compiled = call, is_compiled
        self._borrowed: list[tuple[tf.Tensor, tf.Tensor, tf.Tensor]] = []

    def variable(self, handle: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        """A handle to use in place of ``handle``, that starts from ``value``."""
        if not self._is_compiled:
            return _starting_from(
                private_tape.anonymous_variable(tf.TensorSpec(value.shape, value.dtype)), value, handle
            )
        if not private_tape.orders_side_effects(handle.graph):
            raise self._call.refusal(
                "it updates a variable under jit_compile, and the gradient is taken outside the compiled function",
                "Take the gradient inside the same tf.function.",
            )
        current = tf.raw_ops.ReadVariableOp(resource=handle, dtype=value.dtype)
        alias = _starting_from(handle, value, handle)
        self._borrowed.append((handle, alias, current))
        return alias

    def finish(self) -> None:
        """Call this once every op that uses a scratch variable exists."""
        for handle, alias, value in self._borrowed:
            with tf.control_dependencies(alias.consumers()):
                tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def _starting_from(scratch: tf.Tensor, value: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    start = tf.raw_ops.AssignVariableOp(resource=scratch, value=value)
    with tf.control_dependencies([start]), beside(start.inputs[0]):
        return link([scratch], [real], lambda gradients, watched: gradients)[0]


def beside(handle: tf.Tensor) -> AbstractContextManager[None]:
    """Place ops with a variable. TensorFlow does so for each op that takes its handle, but not for an ``IdentityN``."""
    return handle.graph.colocate_with(handle.op, ignore_existing=True)


def order(trace: Trace) -> None:
    """Run the ops on each updated variable as they were made. Not every graph of a gradient does so by itself."""
    handles = {id(tensor): tensor for op in trace.ops for tensor in op.inputs if tensor.dtype == tf.resource}
    for handle in handles.values():
        if writers(handle, trace.ops.__contains__):
            users = sorted({op for op in handle.consumers() if op in trace.ops}, key=private_tape.serial)
            for earlier, later in zip(users, users[1:]):
                private.add_controls(later, [earlier])
