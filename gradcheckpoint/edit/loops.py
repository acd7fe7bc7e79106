"""Make a backward loop recompute values, and its forward loop stop stacking them.

Only ops that ``tf.gradients`` made or changed are edited. A session that has run since then misses the edits to the
backward loop along with those to the forward loop. One that misses only the latter stacks more than is needed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from gradcheckpoint.edit.journal import Journal
from gradcheckpoint.graph import anatomy, marks, private, private_loops, walk
from gradcheckpoint.graph.facts import ENTERS, NEXT_ITERATIONS
from gradcheckpoint.graph.loops import Loop, Slot
from gradcheckpoint.graph.view import Tensor
from gradcheckpoint.plan.loops import LoopPlan
from gradcheckpoint.plan.restack import Restack


class LoopJournal(Journal):
    """A journal that also takes the edits that loops need."""

    def set_attr(self, op: tf.Operation, name: str, value: Any) -> None:
        old = private.AttrValue()
        old.CopyFrom(op.node_def.attr[name])
        self._undo.append(lambda: private_loops.set_attr(op, name, old))
        private_loops.set_attr(op, name, value)

    def remove_control(self, op: tf.Operation, control: tf.Operation) -> None:
        old = op.control_inputs
        self._undo.append(lambda: private.set_controls(op, old))
        private.set_controls(op, [other for other in old if other is not control])


def apply_loop_plans(graph: tf.Graph, plans: Sequence[LoopPlan], journal: LoopJournal) -> None:
    """Edit the loops of ``graph``."""
    with private.bare(graph):
        for plan in plans:
            if plan.loop.function is not None:
                _edit_functions(plan, journal)
                continue
            for restack in plan.restacks:
                _edit_frames(plan, restack, journal)
                walk.in_order(restack.backward.node.members)  # raises if there is a cycle


def _clone(
    model: tf.Operation, name: str, inputs: Sequence[tf.Tensor], controls: Sequence[tf.Operation], **attributes: Any
) -> tf.Operation:
    """Make an op like ``model`` in the default graph, with some attributes changed, or removed by None."""
    graph = tf.compat.v1.get_default_graph()
    node_def = private.NodeDef()
    node_def.CopyFrom(model.node_def)
    node_def.name = graph.unique_name(name)
    del node_def.input[:]
    for key, value in {marks.SCOPE: None, "_output_shapes": None, **attributes}.items():
        node_def.attr.pop(key, None)
        if value is not None:
            node_def.attr[key].CopyFrom(value)
    op = private.create_op(graph, node_def, inputs, controls)
    private.inherit(op, model)
    return op


def _recompute(
    loop: Loop, restack: Restack, have: dict[Tensor, tf.Tensor], pivot: Sequence[tf.Operation], journal: Journal
) -> list[tf.Operation]:
    """Make the copies, and let them stand in for the dropped pops. ``have`` holds the new stacks and inputs."""
    backward = restack.backward
    for stack in loop.stacks:
        if backward in stack.pops and stack not in restack.dropped:
            have[stack.value] = stack.pops[backward].outputs[-1]
    invariants = {slot.inside for slot in restack.invariants}
    copies = []
    for node in restack.copies:
        controls = [have[tensor].op for tensor in restack.pivots[node]]
        if invariants.issuperset(node.inputs):  # it would run once more than the body does
            controls += pivot
        inputs, name = [have[tensor] for tensor in node.inputs], f"{node.name}/copy"
        mark = private.AttrValue(s=marks.encode(node.name).encode())
        if node in loop.slices:
            with private_loops.beside(pivot[0] if pivot else inputs[0].op), tf.device(node.op.device):
                with tf.control_dependencies(pivot):
                    axis = tf.constant(loop.slices[node][0], name=f"{name}/axis")
                op = tf.raw_ops.GatherV2(params=inputs[0], indices=inputs[1], axis=axis, name=name).op
            private_loops.set_attr(op, marks.COPY_OF, mark)
        else:
            op = _clone(node.op, name, inputs, controls, **{marks.COPY_OF: mark, "_class": None})
            private.join_context(op, private.context_of(pivot[0]) if pivot else None)
        copies.append(op)
        for tensor, output in zip(node.outputs, copies[-1].outputs):
            output.set_shape(tensor.real.shape)
            have.setdefault(tensor, output)
    for stack in restack.dropped:
        popped = stack.pops[backward].outputs[-1]
        for reader in popped.consumers():
            for slot, tensor in enumerate(reader.inputs):
                if tensor is popped:
                    journal.set_input(reader, slot, have[stack.value])
    return copies


def _stop_waiting(op: tf.Operation, control: tf.Operation, journal: LoopJournal) -> None:
    journal.remove_control(op, control)
    if op.type == "ControlTrigger" and not op.control_inputs:  # with no inputs, it lies outside the loop's frame
        for reader in private.control_readers(op):
            journal.remove_control(reader, op)


def _edit_frames(plan: LoopPlan, restack: Restack, journal: LoopJournal) -> None:
    backward = restack.backward
    push, pop = restack.model.push, restack.model.pops[backward]
    enter = [op for op in anatomy.handle_path(pop) if op.type in ENTERS][-1]
    plumbing = [node.op for node in backward.body.nodes if node in backward.plumbing]
    counter = next(op for op in plumbing if op.type == "Switch")
    with private_loops.beside(pop):
        pivot = tf.raw_ops.Identity(input=counter.outputs[1], name=f"{counter.name}/pivot").op
    have = {value: _add_stack(value.real, push, pop, journal) for value in restack.added}
    for slot in restack.invariants:
        inside, present = slot.inside.real, backward.slot_for(slot)
        outside = slot.start.real if inside is None else inside.op.inputs[0]
        if present is None:
            dtype = private.AttrValue(type=outside.dtype.as_datatype_enum)
            made = _clone(enter, f"{slot.inside.node.name}/copy", [outside], enter.control_inputs, T=dtype, _class=None)
        have[slot.inside] = made.outputs[0] if present is None else present.inside.real
    copies = _recompute(plan.loop, restack, have, [pivot], journal)
    for stack in restack.dropped:
        old = stack.pops[backward]
        for reader in private.control_readers(old):
            if reader.type == "ControlTrigger":  # it only keeps the pops in order
                _stop_waiting(reader, old, journal)
            else:
                journal.replace_control(reader, old, have[stack.value].op)
        for reader in private.control_readers(stack.push):
            _stop_waiting(reader, stack.push, journal)
    if restack.reads_references:  # every update comes after the loop, which must not end before its copies
        with private_loops.beside(pop), tf.control_dependencies(copies):
            guard = tf.raw_ops.ControlTrigger(name=f"{pop.name}/guard")
        for op in plumbing:
            if op.type in NEXT_ITERATIONS:
                journal.add_controls(op, [guard])
    # Pops wait for no gradient, so they and the copies run as far ahead as the loop lets them.
    if plan.parallel < enter.get_attr("parallel_iterations"):
        frame = enter.get_attr("frame_name")
        for op in enter.graph.get_operations():
            if op.type in ENTERS and op.get_attr("frame_name") == frame:
                journal.set_attr(op, "parallel_iterations", private.AttrValue(i=plan.parallel))


def _add_stack(value: tf.Tensor, push: tf.Operation, pop: tf.Operation, journal: Journal) -> tf.Tensor:
    """Stack ``value`` beside the stack of ``push`` and ``pop``, in the same order. Return it as it is popped."""
    dtype = private.AttrValue(type=value.dtype.as_datatype_enum)
    name = f"{value.op.name}/stack"
    model = anatomy.handle_path(push)[0]
    stack = _clone(model, name, model.inputs, model.control_inputs, elem_type=dtype)
    for end, inputs, attributes in ((push, [value], {"T": dtype}), (pop, [], {"elem_type": dtype})):
        path = anatomy.handle_path(end)
        handle = stack.outputs[0]
        for op, reader in zip(path[1:], [*path[2:], end]):
            twin = _clone(op, name, [handle, *op.inputs[1:]], op.control_inputs)
            handle = twin.outputs[reader.inputs[0].value_index]
        made = _clone(end, name, [handle, *inputs], end.control_inputs, **attributes)
        for reader in private.control_readers(end):
            if reader.type == "ControlTrigger" or reader.type in NEXT_ITERATIONS:
                journal.add_controls(reader, [made])
    made.outputs[0].set_shape(value.shape)
    return made.outputs[0]


def _edit_functions(plan: LoopPlan, journal: LoopJournal) -> None:
    """A function is frozen, so each loop gets a new one. The graphs that the plan was read from serve as drafts."""
    loop, forward = plan.loop, plan.loop.node.op
    graph, draft = forward.graph, loop.function
    added = list(dict.fromkeys(value for restack in plan.restacks for value in restack.added))
    limit = forward.inputs[plan.restacks[0].model.index]
    limit = anatomy.before_identities(limit).op.inputs[1]
    with private_loops.beside(forward), graph.name_scope(f"{forward.name}/stack"), graph.device(forward.device):
        empty = [private_loops.empty_list(value.real.shape, value.real.dtype, limit) for value in added]
    lists = dict(zip(added, _widen(loop, empty)))
    with draft.as_default():
        for value, index in lists.items():
            with draft.device(value.real.device):
                draft.outputs[index] = private_loops.push(draft.inputs[index], value.real)
    for restack in plan.restacks:
        _edit_backward_function(plan, restack, lists, journal)
    unused = []
    for stack in loop.stacks:
        if stack.dropped and stack.pops and stack.index is not None:
            result = forward.outputs[stack.index]
            if len(anatomy.real_readers(result)) == len(stack.pops) and not anatomy.times_returned(result):
                unused += _bypass(stack.push, draft, stack.index)
    journal.set_attr(forward, "body", private_loops.register(draft, graph, unused))


def _edit_backward_function(
    plan: LoopPlan, restack: Restack, lists: Mapping[Tensor, int], journal: LoopJournal
) -> None:
    backward, forward = restack.backward, plan.loop.node.op
    op, draft = backward.node.op, backward.function
    missing: list[Slot] = [slot for slot in restack.invariants if backward.slot_for(slot) is None]
    starts = [forward.outputs[lists[value]] for value in restack.added]
    starts += [(slot.result or slot.start).real for slot in missing]
    slots = _widen(backward, starts)
    have = {slot.inside: present.inside.real for slot in restack.invariants if (present := backward.slot_for(slot))}
    have.update((slot.inside, draft.inputs[index]) for slot, index in zip(missing, slots[len(restack.added) :]))
    with draft.as_default():
        for value, index in zip(restack.added, slots):
            with draft.device(value.real.device):
                draft.outputs[index], have[value] = private_loops.pop(draft.inputs[index], value.real.dtype)
            have[value].set_shape(value.real.shape)
        # A gradient function may have made its pop wait for a gradient, which may now wait for a copy.
        for pop in (stack.pops[backward] for stack in plan.loop.stacks if backward in stack.pops):
            for waiting in (pop, pop.inputs[1].op):
                private.set_controls(waiting, [])
        _recompute(plan.loop, restack, have, (), Journal())
    unused = []
    for stack in restack.dropped:
        pop = stack.pops[backward]
        for reader in private.control_readers(pop):
            Journal().replace_control(reader, pop, have[stack.value].op)
        draft.outputs = [have[stack.value] if t is pop.outputs[1] else t for t in draft.outputs]
        start = anatomy.before_identities(pop.inputs[0])
        unused += _bypass(pop, draft, next(index for index, t in enumerate(draft.inputs) if t is start))
    journal.set_attr(op, "body", private_loops.register(draft, op.graph, unused))
    if plan.parallel < op.get_attr("parallel_iterations"):
        journal.set_attr(op, "parallel_iterations", private.AttrValue(i=plan.parallel))


def _bypass(op: tf.Operation, draft: Any, index: int) -> list[tf.Operation]:
    """Hand a list on as it comes. Return the ops that are left without use."""
    draft.outputs[index] = draft.inputs[index]
    return list(walk.descendants([op]))


def _widen(loop: Loop, starts: Sequence[tf.Tensor]) -> range:
    """Give a loop variables that it only hands on, which changes no result. Return their indices."""
    op, draft = loop.node.op, loop.function
    indices = range(len(op.inputs), len(op.inputs) + len(starts))
    if starts:
        cond = private_loops.function_of(op, "cond")
        for function in (draft, cond):
            with function.as_default():
                for start in starts:
                    function.inputs.append(tf.compat.v1.placeholder(start.dtype, start.shape, name="added"))
                    private_loops.copy_handle_data(start, function.inputs[-1])
        draft.outputs += draft.inputs[indices[0] :]
        private_loops.widen(op, private_loops.register(draft, op.graph), private_loops.register(cond, op.graph), starts)
    return indices


def tie_constants(loop: Loop, first: int) -> None:
    """Put the constants made since op number ``first`` in the loop's frame. A GraphDef has no context to do so."""
    nodes = loop.body.nodes
    pivot = next(
        n.op for n in nodes if n.op.type == "Identity" and n.inputs[0].node in loop.plumbing and n.inputs[0].index
    )
    for op in pivot.graph.get_operations():
        if private.creation_index(op) > first and not op.inputs and not op.control_inputs:
            private.add_controls(op, [pivot])


def publish_body(body: Any, op: tf.Operation, journal: LoopJournal) -> None:
    """Make the functional loop ``op`` run ``body`` as it is now."""
    journal.set_attr(op, "body", private_loops.register(body, op.graph))
    private_loops.set_traced_body(op, body)
