"""Items that a loop reads from a fed sequence. A backward loop can slice them out again, so they need no stack."""

from __future__ import annotations

from collections.abc import Collection

from gradcheckpoint.ir.build import fill
from gradcheckpoint.ir.graph import Graph, Node, Tensor, data_ancestors
from gradcheckpoint.ir.loops import INVARIANT, Loop, Slot, loops_in
from gradcheckpoint.ops.facts import Kind
from gradcheckpoint.tf import private

_ARRAY_INPUT = {"TensorArrayReadV3": 2, "TensorListGetItem": 0}  # for a v1 array its flow, which follows its writer


def show_as_slices(graph: Graph, kept: Collection[Tensor]) -> None:
    """Show each such read as a pure ``GatherV2`` on the fed tensor, which becomes an input of the body."""
    for loop in loops_in(graph):
        starts = {slot.inside: slot.start for slot in loop.slots if slot.inside.node.type == INVARIANT}
        for node in loop.body.nodes if loop.gradients() else ():
            if node.type in _ARRAY_INPUT and not node.controls and node.inputs[0] in starts:
                array = starts.get(node.inputs[_ARRAY_INPUT[node.type]])
                found = array and _fed_behind(array.node, starts[node.inputs[0]])
                if found and not any(tensor in kept for tensor in found[2]):
                    _show_as_slice(loop, node, *found)


def _fed_behind(writer: Node, handle: Tensor) -> tuple[Tensor, int, list[Tensor]] | None:
    """Return the fed tensor whose slices ``writer`` puts in an array, their axis, and what a slice goes around."""
    if writer.type == "TensorListFromTensor":
        sequence, constants = writer.inputs[0], []
    elif writer.type == "TensorArrayScatterV3" and writer.inputs[0] is handle and _counts_up(writer.inputs[1].node):
        sequence, constants = writer.inputs[2], list(writer.inputs[1].node.inputs[::2])
    else:
        return None
    axis, passed = 0, []
    if sequence.node.type == "Transpose":
        order = private.static_value(sequence.node.op.inputs[1])
        if order is None or min(order) < 0 or list(order[1:]) != sorted(order[1:]):
            return None
        constants = [*constants, sequence.node.inputs[1]]
        axis, passed, sequence = int(order[0]), [sequence], sequence.node.inputs[0]
    # A slice takes these values as fixed, so it also goes around all that they are computed from.
    passed += sorted(data_ancestors(constants, stop_at=Kind.SHAPE), key=lambda tensor: tensor.name)
    is_resident = sequence.node.kind in (Kind.FEED, Kind.CONSTANT) and not sequence.node.inputs
    return (sequence, axis, passed) if is_resident and sequence.node.placed else None


def _counts_up(node: Node) -> bool:
    return node.type == "Range" and [private.static_value(node.op.inputs[i]) for i in (0, 2)] == [0, 1]


def _show_as_slice(loop: Loop, node: Node, sequence: Tensor, axis: int, passed: list[Tensor]) -> None:
    way_in = Node(f"{node.name}/sequence", INVARIANT, Kind.READ, (), device=node.device)
    inside = Tensor(way_in, 0, sequence.dtype, sequence.itemsize, sequence.shape, sequence.static)
    fill(loop.body, nodes=(fill(way_in, outputs=(inside,)), *loop.body.nodes))
    fill(loop, slots=(*loop.slots, Slot(sequence, inside)), slices={**loop.slices, node: (axis, passed)})
    fill(node, type="GatherV2", kind=Kind.LIGHT, inputs=(inside, node.inputs[1]))
