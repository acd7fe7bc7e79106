"""The backward half of ``recompute_grad`` in a graph: trace the function again, behind a gate, and differentiate it.

The second trace reads the same Python objects as the first. Its ops are then moved to *leaves*, one for each source:
the source held back until the upstream gradient is there. That gates closed-over tensors and variables as well as
arguments, and a gradient with respect to a leaf counts only the paths through this call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from gradcheckpoint.functional import checks, context, gates, updates
from gradcheckpoint.functional.call import tensors_in
from gradcheckpoint.functional.draws import Draws
from gradcheckpoint.functional.first_call import FirstCall, Source
from gradcheckpoint.functional.trace import Trace
from gradcheckpoint.graph import pins, private, private_tape

_CONTEXT_COLLECTIONS = (tf.compat.v1.GraphKeys.COND_CONTEXT, tf.compat.v1.GraphKeys.WHILE_CONTEXT)


def gradients(first: FirstCall, upstream: list[Any], wanted: list[int], *, by_tape: bool) -> dict[int, Any]:
    """The gradients of the sources numbered in ``wanted``, given those of the results."""
    graph = tf.compat.v1.get_default_graph()
    # tf.gradients would put every op on the device of the results, though the function may use several.
    with tf.name_scope("recompute"), graph.colocate_with(None, ignore_existing=True), tf.device(first.seed.device):
        second = _SecondCall(first, upstream)
        with private_tape.reachable(graph, [source.tensor for source in first.sources]):
            return second.gradients(wanted, by_tape)


class _SecondCall:
    def __init__(self, first: FirstCall, upstream: list[Any]) -> None:
        self._first = first
        self._used = [index for index, gradient in enumerate(upstream) if gradient is not None]
        self._upstream = [gates.fenced(upstream[index]) for index in self._used]
        self._gate = gates.signals(self._upstream)
        # What each source is called here. In the gradient of a loop or a cond, that is another tensor.
        self._local = [self._stand_in(source.tensor) for source in first.sources]
        self._numbers = {
            (id(alias), source.is_value): number
            for number, source in enumerate(first.sources)
            for alias in [*source.aliases, self._local[number]]
        }
        self._is_compiled = first.is_compiled or private_tape.compiles_with_xla(tf.compat.v1.get_default_graph())
        self._scratch = updates.Scratch(first.call, self._is_compiled)
        self._leaves = self._make_leaves()
        self._trace = Trace()

    def gradients(self, wanted: list[int], by_tape: bool) -> dict[int, Any]:
        first, trace = self._first, self._trace
        # A tape and tf.gradients do not see all of each other's work on control flow, so use the one that is asking.
        tape = tf.GradientTape(watch_accessed_variables=False)
        watched = {number: _origin(first.sources[number]) for number in wanted} if by_tape else {}
        draws = Draws(first.draw_seed)
        with tape if by_tape else contextlib.nullcontext():
            for number, tensor in watched.items():
                tape.watch(tensor)
                private_tape.record_captures(first.sources[number].aliases)
            with self._as_first_time(), context.entered(first.seed, True) as inside, draws.swapping():
                tensors = tensors_in(first.call.run())
        trace.collect()
        if len(tensors) <= first.positions[-1]:
            raise first.call.mismatch("it returned fewer tensors")
        results = [tensors[position] for position in first.positions]

        checks.check_effects(first, trace, results)
        if +draws.counts != first.draw_counts:
            raise first.call.mismatch("it made other random ops; an initializer must be a function, not a tensor")
        if not context.was_asked(inside):
            checks.check_same(first, trace, results, self._number)
        self._gate_roots()
        self._move_to_leaves()
        if first.is_ordered:
            updates.order(trace)

        # A result that is a variable's value, as it stands, has no reader to move.
        results = [results[index] if by_tape else self._leaf_or_self(results[index]) for index in self._used]
        if by_tape:
            # One variable can be two sources, its value and its handle. The tape gives one gradient for both.
            numbers = {id(tensor): number for number, tensor in watched.items()}.values()
            found = dict(zip(numbers, tape.gradient(results, [watched[number] for number in numbers], self._upstream)))
        else:
            leaves = [self._leaves[number] for number in wanted]
            stops = [leaf for leaf in self._leaves if not private_tape.is_reference(leaf)]
            with private_tape.as_ordinary_loop(trace.graph):
                listed = tf.gradients(results, leaves, self._upstream, name="backward", stop_gradients=stops)
            found = dict(zip(wanted, listed))
        trace.collect()
        self._move_to_leaves()  # Tapes and custom gradients remember the tensors from before the move.
        pins.pin_repeated(trace.ops)  # only now, as a gradient gives a cond, a loop or a call new functions
        self._scratch.finish()
        private_tape.adopt_outer_captures(trace.graph)
        return self._together({number: gradient for number, gradient in found.items() if gradient is not None})

    @staticmethod
    def _stand_in(tensor: tf.Tensor) -> tf.Tensor:
        op = tf.identity(tensor).op
        private_tape.mark_read_only(op)
        return op.inputs[0]

    def _make_leaves(self) -> list[tf.Tensor]:
        first = self._first
        values = [
            local if source.before is None else source.before for source, local in zip(first.sources, self._local)
        ]
        if self._is_compiled:
            never = gates.never(self._upstream)
            values = [
                gates.unless(never, value)
                if gates.can_wait_for_data(value) or _is_random_state(first, source)
                else value
                for source, value in zip(first.sources, values)
            ]

        leaves = []
        for source, local, value in zip(first.sources, self._local, values):
            if private_tape.is_reference(local):  # Its readers need the reference itself.
                leaves.append(local)
            elif source.before is None:
                leaves.append(gates.after(self._gate, value))
            else:
                leaves.append(self._scratch.variable(local, gates.after(self._gate, value)))
        return leaves

    @contextlib.contextmanager
    def _as_first_time(self) -> Iterator[None]:
        """Open the scopes that were open around the first call, and keep the second call out of the collections.

        A TensorArray tells one call of ``tf.gradients`` from another by the last part of an op's name that starts with
        "gradients". So neither the second call nor its gradient may add such a part to the name of a backward op.
        """
        first, graph = self._first, self._trace.graph
        lengths = {key: len(graph.get_collection_ref(key)) for key in graph.get_all_collection_keys()}
        counts = private_tape.variable_scope_counts()
        counts_now = dict(counts)
        try:
            with tf.compat.v1.variable_scope(
                first.variable_scope, reuse=tf.compat.v1.AUTO_REUSE, auxiliary_name_scope=False
            ):
                counts.clear()
                counts.update(first.variable_scope_counts)
                with tf.variable_creator_scope(first.call.forbid_variables):
                    with graph.gradient_override_map(first.gradient_overrides):
                        with graph.name_scope(None), graph.name_scope("recompute"):
                            yield
        finally:
            private_tape.variable_scope_counts().clear()
            private_tape.variable_scope_counts().update(counts_now)
            for key in graph.get_all_collection_keys():
                if key not in _CONTEXT_COLLECTIONS:
                    del graph.get_collection_ref(key)[lengths.get(key, 0) :]

    def _number(self, tensor: tf.Tensor) -> int | None:
        """Which source ``tensor`` is, if any: one from outside the second trace, or a read of a variable inside it."""
        trace = self._trace
        is_value = trace.holds(tensor)
        if is_value:
            if tensor.op.type != "ReadVariableOp" or not trace.is_unconditional(tensor.op):
                return None
            tensor = tensor.op.inputs[0]
        elif (id(tensor), True) in self._numbers and tensor.dtype != tf.resource:
            return self._numbers[id(tensor), True]
        keys = [(id(alias), is_value) for alias in trace.aliases(tensor)]
        return next((self._numbers[key] for key in keys if key in self._numbers), None)

    def _leaf_or_self(self, tensor: tf.Tensor) -> tf.Tensor:
        number = self._number(tensor)
        return tensor if number is None else self._leaves[number]

    def _move_to_leaves(self) -> None:
        for op in self._trace.ops:
            if op.type == "ReadVariableOp" and self._number(op.outputs[0]) is not None:
                continue
            for index, tensor in enumerate(op.inputs):
                leaf = self._leaf_or_self(tensor)
                if leaf is not tensor and not private_tape.is_reference(leaf):
                    private.set_input(op, index, leaf)

    def _gate_roots(self) -> None:
        """Hold back the ops that read only constants or references, such as a draw from a fixed seed."""
        for op in self._trace.ops:
            is_root = op.inputs and all(x.op.type == "Const" or private_tape.is_reference(x) for x in op.inputs)
            if is_root and self._trace.is_unconditional(op):
                private.add_controls(op, self._gate)

    def _together(self, found: dict[int, Any]) -> dict[int, Any]:
        """Release the gradients together. Those of the weights would lag behind, and hold the recomputed tensors."""
        sources = self._first.sources
        awaited = [number for number in found if sources[number].is_trained]
        if not self._first.call.waits or not awaited or len(found) == 1:
            return found
        if self._is_compiled:
            never = gates.never([found[number] for number in awaited])
            return {n: gates.unless(never, g) if gates.can_wait_for_data(g) else g for n, g in found.items()}
        found = {number: gates.fenced(gradient) for number, gradient in found.items()}
        done = gates.signals([found[number] for number in awaited])
        return {number: gates.after(done, gradient) for number, gradient in found.items()}


def _origin(source: Source) -> tf.Tensor:
    """What a tape must watch. It records the call of a ``tf.function`` as reading this, and not its capture."""
    return private_tape.captures_in(source.aliases)[-1]


def _is_random_state(first: FirstCall, source: Source) -> bool:
    """Whether a source that may be a small integer tensor is sure to be no shape."""
    return (
        source.is_value or source.before is not None or source.tensor is first.seed or source.tensor is first.draw_seed
    )
