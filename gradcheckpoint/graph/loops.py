"""What the view knows of a loop: its body as a view of its own, how often it runs, and what it stacks.

The gradient of a loop is a second loop, which runs the iterations backwards. Each forward value that it reads is pushed
on a *stack* in every iteration, and popped again. Imports no TensorFlow.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradcheckpoint.graph.facts import SLICES, Kind
from gradcheckpoint.graph.view import Node, Tensor, View

# The types of the nodes through which values come into a body.
CARRIED, INVARIANT = "Carried", "Invariant"
CHANGED = "reads a reference variable that the loop may change"


@dataclass(eq=False, repr=False)
class Held(Tensor):
    """Memory behind a handle: a stack, or the contents of a TensorArray. The graph may have no tensor for it."""

    label: str = ""
    held_bytes: int = 0

    @property
    def name(self) -> str:
        return self.label

    @property
    def nbytes(self) -> int:
        return self.held_bytes


@dataclass(eq=False, repr=False)
class Slot:
    """One way into a body. ``start`` and ``result`` lie outside the loop, and the others inside."""

    start: Tensor
    inside: Tensor
    following: Tensor | None = None  # its value in the next iteration; None if that is always the same
    result: Tensor | None = None


@dataclass(eq=False, repr=False)
class Stack:
    """The values that one tensor of a body took. ``pops`` has the op with which each backward loop reads them."""

    value: Tensor
    held: Held
    push: Any = None  # None if the plan adds the stack, or if an inner loop fills it
    index: int | None = None  # of its slot, in a functional loop
    origin: Any = None  # in a v1 loop, the op that pushes on it, at whatever depth
    pops: dict[Loop, Any] = field(default_factory=dict)
    fixed: bool = False  # something but those loops reads it
    is_shaped: bool = True  # if not, only what is pushed tells the shape of its items
    dropped: bool = False


@dataclass(eq=False, repr=False)
class Loop:
    """A v1 frame or a functional ``While``."""

    node: Node
    body: View
    slots: list[Slot]
    function: Any = None  # the graph that a functional loop's body was read from
    outer: Node | None = None  # the loop in whose body it lies
    plumbing: set[Node] = field(default_factory=set)  # a v1 loop's Merge, Switch and such ops
    trips: int = 0
    stacks: list[Stack] = field(default_factory=list)
    forward: Loop | None = None  # the loop that this one is the gradient of
    slices: dict[Node, tuple[int, list[Tensor]]] = field(default_factory=dict)  # see fed_items.py
    calls: dict[Node, list[Node]] = field(default_factory=dict)  # each cond or call in the body, with its parts
    working: Held | None = None  # what its iterations need for themselves
    cost: float = 0.0

    def name_of(self, tensor: Tensor) -> str:
        """Return a name for a tensor of the body. Names in a function say nothing of where it is called."""
        return tensor.name if self.function is None else qualified(tensor.name, self.node.name)

    def slot_for(self, invariant: Slot) -> Slot | None:
        """Return the slot in which this backward loop gets an input of its forward loop, if it has one."""
        for slot in self.slots:
            is_result = unwrapped(slot.start) is invariant.result
            if slot.inside.node.type == INVARIANT and (slot.start is invariant.start or is_result):
                return slot
        return None

    def gradients(self) -> list[Loop]:
        """Return the loops that pop this one's stacks."""
        return list(dict.fromkeys(loop for stack in self.stacks for loop in stack.pops))

    def parts_of(self, node: Node) -> list[Node]:
        """Return the nodes inside a loop, a cond or a call of the body, at every depth."""
        parts = list(self.calls.get(node, ()))
        for loop in [loop for part in (node, *parts) if part.loop for loop in part.loop.nest()]:
            parts += [*loop.body.nodes, *(part for call in loop.calls.values() for part in call)]
        return parts

    def ops_of(self, node: Node) -> Sequence[Node]:
        """Return the nodes that one run of a node of the body consists of: itself, unless it is a cond or a call."""
        return self.calls.get(node, (node,))

    def cost_of(self, node: Node) -> float:
        """Return the time that one run of a node of the body takes."""
        return sum(part.cost for part in self.ops_of(node))

    def nest(self) -> list[Loop]:
        """Return this loop and those inside it, each after those nested in it."""
        return [*all_loops(self.body), self]


@dataclass(eq=False, repr=False)
class Iteration(View):
    """The view of a loss and targets that lie inside the body of a v1 loop."""

    loop: Loop = None  # type: ignore[assignment]
    variables: dict[Tensor, Any] = field(default_factory=dict)  # input: the op of the reference variable behind it


def iteration(body: View, around: Sequence[tuple[Sequence[Node], Loop]]) -> Iteration:
    """Return what the goals of ``body`` need. ``around`` has each loop on the way in, with the nodes beside it."""
    known: dict[Tensor, Tensor] = {}
    for nodes, loop in around:
        references(nodes, known)
        known.update({slot.inside: known[slot.start] for slot in loop.slots if slot.start in known})
    needed = {*body.goals, *(loss.node for loss in body.losses)}
    for node in reversed(body.nodes):
        if node in needed:
            needed.update(node.predecessors())
    variables = {slot.inside: known[slot.inside].node.op for slot in loop.slots if slot.inside in known}
    view = Iteration(**vars(body), loop=loop, variables=variables)
    view.nodes = [node for node in body.nodes if node in needed]
    view.by_op = {op: node for op, node in body.by_op.items() if node in needed}
    return view


def qualified(name: str, loop: str) -> str:
    return name if name.startswith(f"{loop}/") else f"{loop}/{name}"


def loops_in(view: View) -> list[Loop]:
    """Return the loops of ``view``, but not those nested in them."""
    return [node.loop for node in view.nodes if node.loop is not None]


def all_loops(view: View) -> list[Loop]:
    """Return the loops of ``view`` at every depth, each after those nested in it."""
    found = loops_in(view)
    for loop in found:
        found += loops_in(loop.body)
    return found[::-1]


def add_held(node: Node, label: str, shape: tuple[int, ...] = (), nbytes: int = 0) -> Held:
    """Give ``node`` an output that the graph lacks. Waiting for it means waiting for the node's first output."""
    real = node.outputs[0].real if node.outputs else None
    held = Held(node, len(node.outputs), "variant", 0, shape, real=real, label=label, held_bytes=nbytes)
    node.outputs.append(held)
    return held


def add_inputs(node: Node, tensors: Iterable[Tensor]) -> None:
    """Let ``node`` hold ``tensors`` until it has run. They come after its ports, so the editor passes them over."""
    if not node.ports:
        node.ports = [(node.op, slot) for slot in range(len(node.inputs))]
    node.inputs += [tensor for tensor in dict.fromkeys(tensors) if tensor not in node.inputs]


def unwrapped(tensor: Tensor) -> Tensor:
    """Return ``tensor`` as it was before any ``Identity`` or ``Switch``."""
    while tensor.node.type in ("Identity", "Switch"):
        tensor = tensor.node.inputs[0]
    return tensor


def shared_input(node: Node) -> Sequence[Tensor]:
    """Return the inputs whose buffer the result may be. Grappler turns ``v * 1`` and its like into ``v``."""
    if node.type in SLICES:
        return node.inputs
    if node.kind is Kind.ALIAS:
        return node.inputs if node.type in ("Merge", "IdentityN") else node.inputs[:1]
    if node.kind not in (Kind.ELEMENTWISE, Kind.LIGHT) and node.type != "PlaceholderWithDefault":
        return ()
    others = [tensor for tensor in node.inputs if not (tensor.node.constant or tensor.node.kind is Kind.CONSTANT)]
    return others if len(others) == 1 and others[0].nbytes == node.outputs[0].nbytes else ()


def references(nodes: Iterable[Node], known: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """Add to ``known`` each tensor that may point into a reference variable, with the reference it comes from."""
    for node in nodes:
        source = next((known[tensor] for tensor in shared_input(node) if tensor in known), None)
        for tensor in node.outputs:
            if source or (tensor.real is not None and tensor.real.dtype != tensor.real.dtype.base_dtype):
                known.setdefault(tensor, source or tensor)
    return known


def count_trips(slots: Sequence[Slot], test: Tensor, value: Callable[[Tensor], int | None]) -> int | None:
    """Return the most iterations that the counters in the condition ``test`` allow, if any is known."""
    counters = {slot.inside: slot for slot in slots if slot.following is not None}
    bounds = []
    terms = [test]
    while terms:
        node = unwrapped(terms.pop()).node
        if node.type in ("LogicalAnd", "Squeeze"):
            terms += node.inputs
        elif node.type in ("Less", "LessEqual", "Greater", "GreaterEqual"):
            rising = 1 if node.type.startswith("Less") else -1
            for (counter, limit), sign in ((node.inputs, rising), (node.inputs[::-1], -rising)):
                slot = counters.get(unwrapped(counter))
                first, step, last = (value(slot.start), _step(slot, value), value(limit)) if slot else (None,) * 3
                if first is not None and last is not None and step is not None and step * sign > 0:
                    distance = (last - first) * sign + node.type.endswith("Equal")
                    bounds.append(max(0, -(-distance // abs(step))))
    return min(bounds, default=None)


def _step(slot: Slot, value: Callable[[Tensor], int | None]) -> int | None:
    node = unwrapped(slot.following or slot.inside).node
    if node.type in ("Add", "AddV2", "Sub"):
        for counter, other in (node.inputs, node.inputs[::-1])[: 1 if node.type == "Sub" else 2]:
            step = value(other)
            if unwrapped(counter) is slot.inside and step is not None:
                return -step if node.type == "Sub" else step
    return None
