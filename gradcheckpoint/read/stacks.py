"""Show, in the graph, the memory that hides behind handles: the stacks between a loop and its gradient, and arrays."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gradcheckpoint.ir.build import fill
from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ir.loops import Held, Loop, Slot, Stack, held_by, unwrapped, with_more
from gradcheckpoint.read.arrays import READS, WRITES, Array, Arrays
from gradcheckpoint.tf import anatomy


class Linker:
    """Finds the stacks among the nodes of a graph and of its loops' bodies, which must be shown to it in order."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        # By each tensor that is the list, or by its StackV2 op and the number of v1 loops around the loop.
        self._stacks: dict[Any, tuple[Loop, Stack]] = {}
        self._passed: dict[Tensor, Tensor] = {}  # an output of a While: the input that it is

    def enter(self, slot: Slot) -> None:
        """Follow a list into a body."""
        if unwrapped(slot.start) in self._stacks:
            self._stacks[slot.inside] = self._stacks[unwrapped(slot.start)]

    def hold_contents(self, node: Node, is_outermost: bool) -> None:
        """Let an op that fills an array allocate its contents, and one that reads a v1 array free them."""
        if node.type == "TensorListPopBack" and unwrapped(node.inputs[0]) in self._stacks:
            item = unwrapped(self._stacks[unwrapped(node.inputs[0])][1].value)
            if item in self._stacks:  # the list of an inner loop
                self._stacks[node.outputs[1]] = self._stacks[item]
        array = self._arrays.get(node.outputs[0]) if node.type.startswith("TensorList") else None
        if array and WRITES.get(node.type, (0, False))[1] and array.item:
            fill(node.outputs[0], shape=array.shape, itemsize=array.item.itemsize)
        elif node.type.startswith("TensorArray") and node.placed and is_outermost and node.inputs[0] in self._arrays:
            array = self._arrays[node.inputs[0]]
            if node.type in READS and array.held:
                add_inputs(node, [array.held])
            elif node.type == "TensorArrayScatterV3":
                array.held = add_held(node, f"the items of {node.name}", array.shape, array.nbytes)

    def find_forward(self, loop: Loop, depth: int) -> None:
        """Set ``loop.forward`` if the loop pops the stacks of an earlier one, and make it their reader."""
        if loop.function is None:
            ops = [op for op in loop.node.members if op.type == "StackPopV2"]
            pops: dict[Any, Any] = {(anatomy.handle_path(op)[0], depth): op for op in ops}
        else:
            pops = {unwrapped(slot.start): _only_use(slot, "TensorListPopBack") for slot in loop.slots}
        for key, pop in pops.items():
            if key in self._stacks and pop is not None:
                forward, stack = self._stacks[key]
                fill(loop, forward=forward)
                fill(stack, pops={**stack.pops, loop: pop}, fixed=stack.fixed or not self._is_plain(loop, stack))
                if forward.outer is loop.outer:
                    add_inputs(loop.node, [stack.held])

    def _is_plain(self, backward: Loop, stack: Stack) -> bool:
        """Return whether nothing would notice if ``backward`` left the stack alone, as a second gradient would."""
        if backward.function is None:
            return stack.push is not None and not stack.push.outputs[0].consumers()
        found = (self._stacks.get(unwrapped(slot.start)) for slot in backward.slots)
        slots = [index for index, pair in enumerate(found) if pair and pair[1] is stack]
        emptied = backward.node.op.outputs[slots[0]]
        return len(slots) == 1 and not anatomy.uses(emptied)

    def add(self, loop: Loop, depth: int) -> None:
        """Find what ``loop`` stacks, and the arrays that it fills and reads."""
        node = loop.node
        nested = [inner for other in loop.nest() for inner in other.body.nodes]
        uses = [(other.type, self._arrays[other.inputs[0]]) for other in nested if self._is_array_op(other)]
        written = dict.fromkeys(array for type_, array in uses if type_ in WRITES and type_ != "StackPushV2")
        for array in written:
            array.length = array.length or loop.trips
        if loop.function is not None:
            self._add_lists(loop, written)
        elif node.outputs:  # a loop that is still being built has none
            self._add_stacks(loop, depth)
            if loop.outer is None:
                add_inputs(node, (array.held for type_, array in uses if type_ in READS and array.held))
                for number, array in enumerate(written):
                    if any(type_ == "TensorArrayWriteV3" and other is array for type_, other in uses):
                        array.held = add_held(node, f"array {number} of {node.name}", array.shape, array.nbytes)
        if node.outputs:
            add_inputs(node, [self._passed[t] for t in map(unwrapped, node.inputs) if t in self._passed])
            fill(loop, working=add_held(node, f"the iterations of {node.name} that are under way"))

    def _is_array_op(self, node: Node) -> bool:
        return (node.type in WRITES or node.type in READS) and node.inputs[0] in self._arrays

    def _add_stacks(self, loop: Loop, depth: int) -> None:
        found = [(n.op, n.inputs[1], n.op) for n in loop.body.nodes if n.type == "StackPushV2"]
        for inner in (node.loop for node in loop.body.nodes if node.members):
            # The gradient of an inner loop lies in that of the outer one, so its stacks grow on.
            found += [(stack.origin, stack.held, None) for stack in inner.stacks if not stack.pops]
        for origin, value, push in found:
            stack = Stack(value, add_held(loop.node, value.name), push, origin=origin, fixed=push is None)
            fill(loop, stacks=(*loop.stacks, stack))
            self._stacks[anatomy.handle_path(origin)[0], depth] = loop, stack

    def _add_lists(self, loop: Loop, written: dict[Array, None]) -> None:
        for index, slot in enumerate(loop.slots):
            result, array = slot.result, self._arrays.get(slot.start)
            assert result is not None
            if slot.following is None:
                fill(result, itemsize=0)
                self._passed[result] = slot.start
            if not isinstance(result, Held):
                continue
            fill(result, label=f"{loop.node.name}:{index}")
            push, maker = _only_use(slot, "TensorListPushBack"), unwrapped(slot.start).node
            if push is not None and maker.type == "EmptyTensorList":
                value = loop.body.by_op[push].inputs[1]
                while unwrapped(value) in self._passed:
                    value = self._passed[unwrapped(value)]
                fill(result, label=loop.name_of(value))
                stack = Stack(value, result, push, index, is_shaped=anatomy.declares_item_shape(maker.op))
                self._stacks[result] = fill(loop, stacks=(*loop.stacks, stack)), stack
            elif array in written and array is not None and slot.following is not None:
                fill(result, shape=array.shape, held_bytes=array.nbytes)


def add_held(node: Node, label: str, shape: tuple[int, ...] = (), nbytes: int = 0) -> Held:
    """Give ``node`` an output that its op lacks."""
    held = held_by(node, len(node.outputs), label, shape, nbytes)
    fill(node, outputs=(*node.outputs, held))
    return held


def add_inputs(node: Node, tensors: Iterable[Tensor]) -> None:
    """Let ``node`` hold ``tensors`` until it has run. They come after its ports, so the editor passes them over."""
    ports = node.ports or tuple((node.op, slot) for slot in range(len(node.inputs)))
    fill(node, ports=ports, inputs=with_more(node.inputs, tensors))


def _only_use(slot: Slot, type_: str) -> Any:
    """Return the op of this type, if it is all that happens to a list in each iteration."""
    if slot.following is None or slot.inside.dtype != "variant":
        return None
    following = unwrapped(slot.following)
    op = following.node.op
    if following.node.type != type_ or following.index or unwrapped(following.node.inputs[0]) is not slot.inside:
        return None
    return op if anatomy.uses(slot.inside.real) == anatomy.uses(following.real) == 1 else None
