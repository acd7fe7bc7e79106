"""Ordering: without it TensorFlow merges a copy with its original, or runs it at once, and saves nothing."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from gradcheckpoint.edit.synthetic import fence
from gradcheckpoint.tf import barriers, pins, private, private_backward, private_tape


class Gate:
    """Opens when the gradients of a region's results are there. For XLA it is made of data, not of control edges."""

    def __init__(self, upstream: Sequence[Any], is_compiled: bool) -> None:
        self.is_compiled = is_compiled
        with tf.name_scope("recompute"):
            arrived = [None if gradient is None else fenced(gradient) for gradient in upstream]
            self._arrived = [gradient for gradient in arrived if gradient is not None]
            self.ready = signals(self._arrived)
            self.passed = [None if gradient is None else after([], gradient) for gradient in arrived]
            with private_tape.stop_recording():
                self._never = tf.identity(never(self._arrived)) if is_compiled else None
        self.device = self.ready[0].device

    def hold(self, op_type: str, inputs: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], bool]:
        """Return the inputs for an op of this type that is to wait for the gate, and whether any of them does."""
        held = []
        for slot, tensor in enumerate(inputs):
            if self._never is not None:
                is_seed = pins.is_seeded(op_type) and slot == int(op_type != "StatelessRandomGetKeyCounter")
                can_wait = is_seed or can_wait_for_data(tensor)
                held.append(unless(self._never, tensor) if can_wait else tensor)
            else:
                can_wait = tensor.dtype.is_floating and tensor.op.type != "Const"
                held.append(held_back(self.ready, tensor) if can_wait else tensor)
        return held, any(new is not old for new, old in zip(held, inputs))

    def wait_for(self, values: Sequence[tf.Tensor], may_be_dead: bool) -> None:
        """Keep the gate shut until ``values`` are there too. They must not depend on it."""
        if not values:
            return
        with private_tape.stop_recording():
            if self._never is not None:
                private.set_input(self._never.op, 0, tf.logical_or(self._never.op.inputs[0], never(values)))
            else:
                hold(self.ready, _arrival(values, may_be_dead))

    def pass_on_after(self, ops: Sequence[tf.Operation], may_be_dead: bool) -> None:
        """Let the gradients go on to the region's results only when ``ops`` have run."""
        if ops:
            passed = (_dense_part(gradient).op for gradient in self.passed if gradient is not None)
            hold(passed, _arrival([op.outputs[0] for op in ops], may_be_dead))


def together(gradients: Sequence[Any], values: Sequence[tf.Tensor], gate: Gate, may_be_dead: bool) -> list[Any]:
    """Return the gradients that a function gives, once ``values`` are there."""
    graph = tf.compat.v1.get_default_graph()
    if not values or (gate.is_compiled and private_backward.is_loop_gradient(graph)):  # XLA ends each iteration.
        return list(gradients)
    with private_tape.stop_recording():
        wait = never(values) if gate.is_compiled else _arrival(values, may_be_dead)
    waiting = functools.partial(unless if gate.is_compiled else after, wait)
    return [g if g is None or not g.dtype.is_floating or not can_wait_for_data(g) else waiting(g) for g in gradients]


def through_inputs(inputs: Sequence[tf.Tensor], until: Sequence[tf.Operation]) -> list[tf.Tensor]:
    """Return inputs that make a functional loop wait. A session refuses one with control inputs and a gradient."""
    return [x if x.dtype == tf.resource or private_tape.is_reference(x) else after(until, x) for x in inputs]


def hold(ops: Iterable[tf.Operation], until: Sequence[tf.Operation]) -> None:
    for op in ops:
        private.add_controls(op, until)


def _arrival(values: Sequence[tf.Tensor], may_be_dead: bool) -> list[tf.Operation]:
    """Return ops that run once ``values`` are there, or are known to lie in a branch that is not taken."""
    arrived = signals([fenced(value) for value in values])
    return [barriers.after_either_branch(arrived)] if may_be_dead else arrived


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


def held_back(ops: Sequence[tf.Operation], source: tf.Tensor) -> tf.Tensor:
    """A tensor for recomputed ops to read once ``ops`` have run.

    Grappler removes a bare gate. A sum of two aliases of a branch's input is then ``x + x`` straight from a Switch. It
    makes ``2 * x`` of that with the 2 tied to the false side, and a function returns empty tensors with no error.
    """
    return after(ops, source if private_tape.is_reference(source) else fenced(source))


def never(values: Sequence[Any]) -> tf.Tensor:
    """A false scalar that XLA cannot know before ``values``, which are tensors or sparse gradients, are there."""
    parts = [_dense_part(value) for value in values if value.dtype.is_floating or value.dtype.is_complex]
    return functools.reduce(tf.logical_or, map(barriers.never_true, parts), tf.constant(False))


def unless(condition: tf.Tensor, value: Any) -> Any:
    """``value``, a tensor or a sparse gradient, once ``condition`` from ``never`` is known."""
    return _with_dense_part(value, barriers.unless(condition, _dense_part(value)))


def can_wait_for_data(value: Any) -> bool:
    """XLA must know what a shape follows from when it compiles, and a gate would hide a scalar or a list of sizes."""
    if value.dtype in (tf.resource, tf.variant, tf.string) or value.shape.rank == 0:
        return False
    return not value.dtype.is_integer or (value.shape.rank or 0) > 1


def _dense_part(value: Any) -> tf.Tensor:
    return value.values if isinstance(value, tf.IndexedSlices) else value


def _with_dense_part(value: Any, part: tf.Tensor) -> Any:
    return tf.IndexedSlices(part, value.indices, value.dense_shape) if isinstance(value, tf.IndexedSlices) else part
