"""The copies of one region's ops in one backward pass. Each is made when a gradient first reads its original."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from gradcheckpoint.edit import synthetic
from gradcheckpoint.functional import effects, gates, kept, variables
from gradcheckpoint.functional.region import Region
from gradcheckpoint.functional.step_constants import SMALL
from gradcheckpoint.ir import traversal
from gradcheckpoint.ops.facts import CALLERS, SWITCHES, WHILES
from gradcheckpoint.tf import clone, marks, pins, private, private_backward, private_loops, private_tape, walk
from gradcheckpoint.tf.link import is_link


class Copies:
    def __init__(
        self, region: Region, upstream: list[Any], request: kept.Request, around: Callable[[tf.Tensor], tf.Tensor]
    ) -> None:
        """``around`` gives what to read in place of a tensor that is not copied here. An outer region may copy it."""
        self.region, self._around = region, around
        self.graph = tf.compat.v1.get_default_graph()
        self.context = private_tape.current_context(self.graph)
        self.loop = private_tape.enclosing_loop(self.graph)
        self.is_beside = self.graph is region.trace.graph and self.loop is region.trace.loop
        self.gate = gates.Gate(upstream, region.is_compiled or private_tape.compiles_with_xla(self.graph))
        self.scratch = variables.Scratch(self.gate.is_compiled)
        self.selection = kept.Selection(region, request, self.is_beside, self.scratch.is_possible)
        self._made: dict[tf.Operation, tf.Operation] = {}
        self._held: set[tf.Operation] = set()  # the copies whose results cannot be there before the gate opens
        self._widths = {op: len(op.outputs) for op in self.selection.causes}
        self._reference_readers: list[tf.Operation] = []
        self._snapshots: dict[int, tf.Tensor] = {}

    def placed(self) -> contextlib.AbstractContextManager[None]:
        return private_backward.within(self.graph, self.context)

    def copies(self, tensor: tf.Tensor) -> bool:
        return tensor.op in self.selection.copied and tensor.dtype != tf.resource

    def value(self, tensor: tf.Tensor) -> tf.Tensor:
        """Return what the backward pass reads in place of a tensor of the forward pass."""
        tensor = self._past_links(tensor)
        if not self.copies(tensor):
            return self._source(tensor)
        if tensor.op not in self._made:
            with self.placed(), private_tape.stop_recording():
                for op in traversal.sort([tensor.op], self._lacking, marks.describe):
                    self._made[op] = self._copy(op)
        copy = self._made[tensor.op]
        if tensor.value_index >= len(copy.outputs):
            with self.placed(), private_tape.stop_recording():
                self._import_functions(tensor.op)
                private_backward.catch_up(copy, tensor.op, [*map(self.value, tensor.op.inputs[len(copy.inputs) :])])
        return copy.outputs[tensor.value_index]

    def snapshot(self, tensor: tf.Tensor) -> tf.Tensor:
        """Return the value that a variable has during the forward pass, given a handle or an alias of a reference."""
        tensor = walk.before(tensor, SWITCHES)
        if id(tensor) not in self._snapshots:
            with private_backward.within(self.graph, None), self.graph.colocate_with(tensor.op):
                value = variables.read(tensor) if tensor.dtype == tf.resource else synthetic.deep_copy(tensor)
            gates.hold({result.op for result in self.region.trace.ends}, [value.op])
            self._snapshots[id(tensor)] = value
        return self._snapshots[id(tensor)]

    def finish(self, has_branches: bool) -> None:
        """Call this when the backward pass is complete."""
        for op, copy in self._made.items():
            if op.type in CALLERS:  # The gradient has given them new functions, which lack the pins.
                pins.pin_repeated([op, copy], private_backward.set_attr_keeping_trace)
                private_loops.attach_functions(copy)
        for op, width in self._widths.items():
            if len(op.outputs) > width:
                self.region.call.warn_kept(marks.describe(op), self.selection.causes[op])
        with self.placed():
            self.gate.pass_on_after(self._reference_readers, has_branches)

    def _past_links(self, tensor: tf.Tensor) -> tf.Tensor:
        while self.copies(tensor) and is_link(tensor.op):
            tensor = tensor.op.inputs[tensor.value_index]
        return tensor

    def _lacking(self, op: tf.Operation) -> list[tf.Operation]:
        inputs = map(self._past_links, op.inputs)
        return [tensor.op for tensor in inputs if self.copies(tensor) and tensor.op not in self._made]

    def _source(self, tensor: tf.Tensor) -> tf.Tensor:
        op = tensor.op
        if op.type == "EmptyTensorList" and not self.is_beside:  # the stack that a gradient has added to a loop
            return self._clone(op, [self.value(x) for x in op.inputs], []).outputs[0]
        if op.type == "Const" and op.graph is not self.graph and tensor.shape.num_elements() <= SMALL:
            if op not in self._made:  # XLA may need its value.
                self._made[op] = self._clone(op, [], [])
            return self._made[op].outputs[0]
        return self._around(tensor)

    def _copy(self, op: tf.Operation) -> tf.Operation:
        inputs = [self._input(op, slot) for slot in range(len(op.inputs))]
        controls = list(self.region.copyable[op]) if self.is_beside else []
        is_held = any(tensor.op in self._held and not tensor.dtype.is_integer for tensor in inputs)
        if op.type in CALLERS or not is_held:  # Each input of a function starts its own part of it.
            with tf.device(op.device):
                inputs, is_held = self.gate.hold(op.type, inputs)
            controls += [] if is_held and op.type not in CALLERS else self.gate.ready
        if op.type in CALLERS:
            self._import_functions(op)
            if self.is_beside and variables.snapshots_of(op):  # Only the original updates the real variables.
                controls.append(op)
        if op.type in WHILES:
            inputs, controls = gates.through_inputs(inputs, controls), []
        copy = self._clone(op, inputs, controls)
        self.scratch.finish()
        if is_held or not self.gate.is_compiled:
            self._held.add(copy)
        if any(variables.reference_behind(tensor) is not None for tensor in inputs):
            self._reference_readers.append(copy)
        for tensor in op.outputs:  # A copy would not see the fed value.
            op.graph.prevent_feeding(tensor)
        return copy

    def _input(self, op: tf.Operation, slot: int) -> tf.Tensor:
        tensor = op.inputs[slot]
        if tensor.dtype == tf.resource and variables.may_have_changed(op, slot, self.graph):
            before = variables.snapshots_of(op)[slot]
            if before.graph is op.graph and private_tape.orders_side_effects(op.graph):
                private.add_controls(op, [before.op])
            with tf.device(before.device or tensor.device):
                return self.scratch.variable(tensor, gates.after(self.gate.ready, self._around(before)))
        variable = variables.reference_behind(tensor)
        if variable is not None and not self.selection.waits_for_gradient(op, variable):
            return self._into_branches(self.snapshot(tensor), tensor)
        return self.value(tensor)

    def _into_branches(self, snapshot: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
        """Take ``snapshot`` through the Switch ops that ``tensor`` has passed.

        Their gradients give a variable zeros where a branch is not taken, when a copy is differentiated in its turn.
        """
        passed = []
        while tensor.op.type in SWITCHES:
            passed.append(tensor)
            tensor = tensor.op.inputs[0]
        for inner in reversed(passed):
            with private_backward.within(self.graph, None):
                sides = tf.raw_ops.Switch(data=snapshot, pred=inner.op.inputs[1])
            snapshot = sides[inner.value_index]
            private.join_context(snapshot.op, private.context_of(inner.op))
        return snapshot

    def _import_functions(self, op: tf.Operation) -> None:
        private_backward.import_functions(list(effects.called_functions(op.node_def)), op.graph, self.graph)

    def _clone(self, op: tf.Operation, inputs: list[tf.Tensor], controls: list[tf.Operation]) -> tf.Operation:
        mark: dict[str, Any] = {marks.COPY_OF: clone.mark(op.name) if op.graph is self.graph else None}
        contexts = []

        def create(*arguments: Any) -> tf.Operation:
            made = private_backward.create_in_context(*arguments)
            contexts.append(private.context_of(made))
            return made

        copy = clone.clone(op, op.name, inputs, controls, graph=self.graph, create=create, **mark)
        if not self.is_beside or self.region.trace.is_unconditional(op):
            private.join_context(copy, contexts[0])
        return copy
