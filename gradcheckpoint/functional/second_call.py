"""The gradient of a function that reads ``is_recomputing``: trace it again, behind a gate, and differentiate that.

The second trace reads the same Python objects as the first. Its ops are then moved to *leaves*, one for each source:
the source held back until the upstream gradient is there. That gates closed-over tensors and variables as well as
arguments, and a gradient with respect to a leaf counts only the paths through this call.
"""

from __future__ import annotations

import collections
import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from gradcheckpoint.errors import CheckpointWarning
from gradcheckpoint.functional import backward, context, effects, gates, variables
from gradcheckpoint.functional.call import tensors_in
from gradcheckpoint.functional.draws import Draws
from gradcheckpoint.functional.first_call import FirstCall, Source
from gradcheckpoint.functional.outline import Outline
from gradcheckpoint.functional.region import uses_a_table
from gradcheckpoint.functional.trace import Trace, aliases
from gradcheckpoint.ops.facts import WHILES, is_draw
from gradcheckpoint.tf import marks, pins, private, private_backward, private_tape, walk
from gradcheckpoint.tf.link import link

_CONTEXT_COLLECTIONS = (tf.compat.v1.GraphKeys.COND_CONTEXT, tf.compat.v1.GraphKeys.WHILE_CONTEXT)


def link_results(first: FirstCall) -> list[tf.Tensor]:
    """Return aliases of the results, whose gradients are those of a second call."""
    region, linked = first.region, first.linked
    count = len(region.results)
    for number in linked:
        private_tape.record_captures(first.sources[number].aliases)

    def gradients(upstream: list[Any], watched: list[bool] | None) -> list[Any]:
        cause = None if region.call.needs_second_call else _why_not_again(first)
        if region.call.needs_second_call:
            _refuse_races(first)
        if cause is not None:
            message = f"{region.call.name} is not called again with is_recomputing=True, as {cause}. Its ops are copied"
            warnings.warn(message, CheckpointWarning, stacklevel=1)
            return [*backward.open_region(region, upstream), *[None] * len(linked)]
        backward.arrive(region.call, upstream)
        wanted = [number for index, number in enumerate(linked) if watched is None or watched[count + index]]
        found = _gradients(first, upstream, wanted, by_tape=watched is not None)
        return [*[None] * count, *(found.get(number) for number in linked)]

    # A result that is a variable's value is a source too, and needs a place of its own among the link's inputs.
    sources = [first.sources[number].tensor for number in linked]
    sources = [tf.identity(x) if any(x is result for result in region.results) else x for x in sources]
    befores = [s.before for s in first.sources if s.before is not None and s.before.graph is region.trace.graph]
    with tf.control_dependencies(befores):
        return link(region.results, [*region.results, *sources], gradients)


def _why_not_again(first: FirstCall) -> str | None:
    """Return why a second call could give other values than the first, if it could."""
    region, trace = first.region, first.region.trace
    if region.stopped_a_tape:
        return "it stops a tape"
    for op in trace.ancestors(region.results):
        if uses_a_table(op):
            return f"{marks.describe(op)} reads a table, which may change"
        stateful = effects.unrepeatable(op)
        is_seed = any(op is seed.op for seeds in region.draw_seeds.values() for seed in seeds)
        if stateful is not None and is_draw(stateful) and not is_seed:
            return f"{marks.describe(op)} would draw other numbers"
    is_compiled = region.is_compiled or private_tape.compiles_with_xla(tf.compat.v1.get_default_graph())
    read = {id(tensor) for tensor in trace.inputs(trace.ancestors(region.results))}
    for source in first.sources:
        if source.before is not None and not variables.Scratch(is_compiled).is_possible:
            return "it uses a variable under jit_compile, and the gradient is taken outside the compiled function"
        handle = source.aliases[0]
        variable = handle if source.is_value or source.before is not None else variables.reference_behind(handle)
        may_race = not private_tape.orders_side_effects(trace.graph) and not region.call.is_alone
        if may_race and variable is not None and id(handle) in read and backward.request().writers(variable):
            return "it uses a variable that the forward pass updates, in an order that is not fixed"
    return None


def _refuse_races(first: FirstCall) -> None:
    """Raise if an update could come between a call in a Switch/Merge loop and the read of a variable for it."""
    for source in first.sources:
        if source.before is None:
            continue
        for writer in backward.request().writers(source.aliases[0]):
            is_before = writer in walk.ancestors([source.before.op])
            is_after = writer in walk.descendants(end.op for end in first.region.trace.ends)
            # In a loop, an update must come after one iteration's call and before the next one's.
            if not (all if private_backward.loops_around(writer) else any)([is_before, is_after]):
                raise first.region.call.refusal(
                    f"it lies in a Switch/Merge loop, and {marks.describe(writer)} may update its variable at any time",
                    "Have the update wait for the results of the scan, or the carry of the scan wait for the update.",
                )


def _gradients(first: FirstCall, upstream: list[Any], wanted: list[int], *, by_tape: bool) -> dict[int, Any]:
    """The gradients of the sources numbered in ``wanted``, given those of the results."""
    graph, device = tf.compat.v1.get_default_graph(), first.region.seed.device
    # tf.gradients would put every op on the device of the results, though the function may use several.
    with tf.name_scope("recompute"), graph.colocate_with(None, ignore_existing=True), tf.device(device):
        second = _SecondCall(first, upstream)
        with private_tape.reachable(graph, [source.tensor for source in first.sources]):
            return second.gradients(wanted, by_tape)


class _SecondCall:
    def __init__(self, first: FirstCall, upstream: list[Any]) -> None:
        self._first, self._region = first, first.region
        self._used = [index for index, gradient in enumerate(upstream) if gradient is not None]
        self._upstream = [gates.fenced(upstream[index]) for index in self._used]
        self._gate = gates.signals(self._upstream)
        # What each source is called here. In the gradient of a loop or a cond, that is another tensor.
        self._local = [self._stand_in(source.tensor) for source in first.sources]
        self._numbers = {
            (id(alias), source.is_value): number
            for number, source in enumerate(first.sources)
            for alias in [*source.aliases, self._local[number], *self._popped_outside_branches(source)]
        }
        graph = tf.compat.v1.get_default_graph()
        self._is_compiled = first.region.is_compiled or private_tape.compiles_with_xla(graph)
        self._never = gates.never(self._upstream) if self._is_compiled else None
        self._scratch = variables.Scratch(self._is_compiled)
        self._leaves = self._make_leaves()
        self._seeds = {
            key: collections.deque(self._held(seed, True) for seed in seeds)
            for key, seeds in first.region.draw_seeds.items()
        }
        self._trace = Trace()

    def gradients(self, wanted: list[int], by_tape: bool) -> dict[int, Any]:
        first, region, trace = self._first, self._region, self._trace
        # A tape and tf.gradients do not see all of each other's work on control flow, so use the one that is asking.
        tape = tf.GradientTape(watch_accessed_variables=False)
        watched = {number: _origin(first.sources[number]) for number in wanted} if by_tape else {}
        with tape if by_tape else contextlib.nullcontext():
            for number, tensor in watched.items():
                tape.watch(tensor)
                private_tape.record_captures(first.sources[number].aliases)
            with self._as_first_time(), context.entered(region.seed, True), Draws(self._next_seed).swapping():
                with trace.following(), variables.taking_snapshots(trace, {}):
                    tensors = tensors_in(region.call.run())
        trace.collect()
        if len(tensors) <= region.positions[-1]:
            raise region.call.mismatch("it returned fewer tensors")
        results = [tensors[position] for position in region.positions]
        self._check(results)
        self._gate_roots()
        self._move_to_leaves()
        if private_tape.orders_side_effects(region.trace.graph):
            variables.order(list(trace.ops))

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
        backward.note_second_call()
        return self._together({number: gradient for number, gradient in found.items() if gradient is not None})

    def _next_seed(self, draw: tf.Operation, is_given: bool) -> tf.Tensor | None:
        seeds = self._seeds.get((draw.type, is_given))
        return seeds.popleft() if seeds else None

    def _check(self, results: list[tf.Tensor]) -> None:
        """Raise if the second trace would repeat a side effect, and warn if it computes something else."""
        call, trace = self._region.call, self._trace
        needed = set(trace.ancestors(results, control=True))
        for op in trace.ops:
            # A session runs only what the results need. A function runs its side effects anyway.
            if op in needed or (trace.graph.building_function and not is_draw(op.type)):
                stateful = effects.unrepeatable(op)
                if stateful is not None:
                    raise effects.refusal(call, stateful, f"in {marks.describe(op)}")
        if any(self._seeds.values()):
            raise call.mismatch("it made fewer random ops")
        if self._region.was_asked:
            first = self._first
            theirs = {id(local): source.aliases[0] for local, source in zip(self._local, first.sources)}
            outline = Outline(trace, results, first.outline, lambda tensor: theirs.get(id(tensor), tensor))
            difference = outline.expressions.difference(first.outline.numbers, outline.numbers)
            if difference is not None:
                call.warn_of(difference)

    def _held(self, value: tf.Tensor, is_no_shape: bool) -> tf.Tensor:
        if self._never is not None and (is_no_shape or gates.can_wait_for_data(value)):
            value = gates.unless(self._never, value)
        return gates.held_back(self._gate, value)

    @staticmethod
    def _stand_in(tensor: tf.Tensor) -> tf.Tensor:
        op = tf.identity(tensor).op
        private_tape.mark_read_only(op)
        return op.inputs[0]

    def _popped_outside_branches(self, source: Source) -> list[tf.Tensor]:
        """A closure names a tensor as it was before a branch, and a Switch/Merge loop stacks that one apart."""
        if self._region.trace.loop is None:
            return []
        pairs = zip(source.aliases, source.aliases[1:])
        return [self._stand_in(outer) for inner, outer in pairs if inner.op.type == "Switch"]

    def _make_leaves(self) -> list[tf.Tensor]:
        leaves = []
        for source, local in zip(self._first.sources, self._local):
            if private_tape.is_reference(local):  # Its readers need the reference itself.
                leaves.append(local)
            elif source.before is None:
                leaves.append(self._held(local, source.is_value or source.tensor is self._region.seed))
            else:
                leaves.append(self._scratch.variable(local, self._held(source.before, True)))
        return leaves

    @contextlib.contextmanager
    def _as_first_time(self) -> Iterator[None]:
        """Open the scopes that were open around the first call, and keep the second call out of the collections.

        A TensorArray tells one call of ``tf.gradients`` from another by the last part of an op's name that starts with
        "gradients". So neither the second call nor its gradient may add such a part to the name of a backward op.
        """
        first, graph = self._first.scopes, self._trace.graph
        lengths = {key: len(graph.get_collection_ref(key)) for key in graph.get_all_collection_keys()}
        counts = private_tape.variable_scope_counts()
        counts_now = dict(counts)
        try:
            with tf.compat.v1.variable_scope(
                first.variable_scope, reuse=tf.compat.v1.AUTO_REUSE, auxiliary_name_scope=False
            ):
                counts.clear()
                counts.update(first.variable_scope_counts)
                with tf.variable_creator_scope(self._region.call.forbid_variables):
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
        keys = [(id(alias), is_value) for alias in aliases(tensor)]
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
        """Hold back the ops that read only constants or references, such as a draw from a fixed seed.

        In the gradient of a Switch/Merge branch, so are loops. If the branch was not taken, one would count on from
        its constants without its data, and never end.
        """
        may_be_dead = self._region.trace.context is not None and not self._is_compiled
        for op in filter(self._trace.is_unconditional, self._trace.ops):
            is_root = op.inputs and all(x.op.type == "Const" or private_tape.is_reference(x) for x in op.inputs)
            if may_be_dead and op.type in WHILES:
                for slot, tensor in enumerate(op.inputs):
                    if tensor.dtype.is_integer:
                        private.set_input(op, slot, gates.after(self._gate, tensor))
            elif is_root:
                private.add_controls(op, self._gate)

    def _together(self, found: dict[int, Any]) -> dict[int, Any]:
        """Release the gradients together. Those of the weights would lag behind, and hold the recomputed tensors."""
        sources = self._first.sources
        awaited = [number for number in found if sources[number].is_trained]
        if self._region.call.is_alone or not awaited or len(found) == 1:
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
