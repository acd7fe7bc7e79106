"""Choose what a loop stacks, when its gradient may recompute the rest of each iteration."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from enum import IntEnum
from math import inf

from gradcheckpoint.graph.facts import COMPARES, PURE, SWITCHES, Kind
from gradcheckpoint.graph.loops import CARRIED, CHANGED, INVARIANT, Loop, Slot, Stack, references, unwrapped
from gradcheckpoint.graph.view import Node, Tensor
from gradcheckpoint.plan import keeps, scoped
from gradcheckpoint.plan.cut import cheapest_cover
from gradcheckpoint.plan.loop_memory import twins

_VIEWS = ("BroadcastTo", "GatherV2", "Tile")


class Effort(IntEnum):
    """What may be recomputed. Each level includes those before it."""

    SCOPES = 0
    LIGHT = 1  # all but matrix products and convolutions
    ALL = 2


@dataclass(frozen=True)
class Restack:
    """How one backward loop gets the forward values that it needs."""

    backward: Loop
    dropped: list[Stack]  # it no longer pops these
    added: dict[Tensor, Stack]  # these get a stack, each beside one that is pushed in the same iterations
    invariants: list[Slot]  # these it reads from outside
    copies: list[Node]  # in order
    pivots: dict[Node, list[Tensor]]  # for a copy in a cond, what tells it that its branch is taken
    model: Stack  # one that is pushed and popped in every iteration
    reads_references: bool


class Restacker:
    """Plans for one loop and one gradient of it. It records in ``kept`` why a tensor is not recomputed."""

    def __init__(
        self,
        loop: Loop,
        backward: Loop,
        conditions: int,
        watched: dict[Tensor, str | None],
        *,
        may_add: bool,
        is_nested: bool,
        is_compiled: bool,
    ) -> None:
        """``watched`` has the inputs that point into reference variables, with a reason if copies may not read it.

        A nested backward loop cannot reach the inputs of its forward loop, so they are stacked, which copies nothing.
        """
        self._is_nested = is_nested
        self._loop, self._backward, self._conditions = loop, backward, conditions
        self._watched, self._may_add = watched, may_add
        self._sizes = _possible_sizes(loop) if is_compiled else set()
        self._stacks = {stack.value: stack for stack in loop.stacks if backward in stack.pops}
        if is_compiled and is_nested:
            # The loop around stacks each list. XLA aborts on an empty one unless the shape of its items is declared.
            for stack in self._stacks.values():
                stack.fixed |= not stack.is_shaped
        self._wanted = [value for value, stack in self._stacks.items() if value.buffers and not stack.fixed]
        self._models: dict[int, Stack] = {}  # by the branches in which each is pushed
        for value, stack in self._stacks.items():
            if stack.push is not None and (loop.function is None or not value.needs & conditions):
                self._models.setdefault(loop.body.by_op[stack.push].needs & conditions, stack)
        self._retaken: set[Tensor] = set()  # maxima that are taken again
        self.scoped = scoped.find_scoped(loop.body)
        self._volatile = references(loop.body.nodes, {tensor: tensor for tensor, why in watched.items() if why})
        self._keep_unrepeatable()
        self._keep_compared()

    def plan(self, effort: Effort) -> Restack | None:
        """Return the plan that stacks least, or None if that is the plain one."""
        model = self._models.get(0)
        while model is not None:
            free = {b for value, stack in self._stacks.items() if stack.fixed for b in value.buffers}
            # What is stacked anyway, if only as the next iteration's state, need not be recomputed.
            free.update(buffer for tensor in self._cover(effort, free) for buffer in tensor.buffers)
            free.update(buffer for pair in twins(self._loop).items() if not free.isdisjoint(pair) for buffer in pair)
            plan = self._spell_out(self._cover(effort, free), effort, model)
            if self._compares_alike(plan):
                return plan if plan.dropped else None
        return None

    def _keep_unrepeatable(self) -> None:
        for node in self._loop.body.nodes:
            waited = data = 0
            if node.kind is Kind.CONSTANT:  # a backward loop cannot read the original, so it needs a copy
                node.kept = None
            elif node.kind not in PURE:
                node.kept = node.kept or "reads a variable, which the loop may change"
            for tensor in node.inputs:
                data |= tensor.needs
                if tensor in self._volatile:
                    reason = self._watched.get(self._volatile[tensor])
                    node.kept = node.kept or reason or CHANGED
            for other in node.controls:
                waited |= other.needs
                if other.needs & self._conditions and other.type != "Identity":
                    node.kept = node.kept or "waits for an op in a branch"
            if waited & ~data & ~self._conditions:
                node.kept = node.kept or "waits for a side effect"

    def _keep_compared(self) -> None:
        """A copy may round differently, so a gradient that tests two values for equality gets the originals."""
        popped = {stack.pops[self._backward]: value for value, stack in self._stacks.items()}
        for node in self._loop.body.nodes:
            if any(part.type in COMPARES for part in self._loop.parts_of(node)):
                keeps.keep((t for t in node.inputs if t.is_float), f"{node.name} may take its maximum or minimum")
        for node in self._backward.body.nodes:
            if any(map(_tests_equality, self._backward.parts_of(node))):
                sources = (popped.get(_behind_views(tensor).node.op) for tensor in node.inputs if tensor.is_float)
                keeps.keep(filter(None, sources), "the gradient may test it for equality")
            if _tests_equality(node):
                pair = [popped.get(_behind_views(tensor).node.op) for tensor in node.inputs]
                values = [value for value in pair if value is not None]
                if len(values) == 2 and not any(_is_extreme_of(*order) for order in (values, values[::-1])):
                    keeps.keep(values, "the gradient tests it for equality")

    def _compares_alike(self, plan: Restack) -> bool:
        """The gradient of ``max(x)`` looks for it in ``x``, and finds nothing if only one of the two is a copy.

        Where a plan has that fault, the next one takes the maximum again, or failing that keeps both.
        """
        copied = {t for node in plan.copies for t in node.outputs} - {*plan.added, *self._stacks}
        copied.update(stack.value for stack in plan.dropped)
        inexact: set[Tensor] = set()
        for node in plan.copies:
            passes_on = node.alias or node.type in COMPARES
            if not passes_on or any(tensor in inexact and tensor.is_float for tensor in node.inputs):
                inexact.update(tensor for tensor in node.outputs if tensor in copied and not node.constant)
        for value, stack in self._stacks.items():
            result = unwrapped(value)
            if result.node.type not in COMPARES or not result.is_float:
                continue
            source = result.node.inputs[0]
            read = [tensor for tensor in self._stacks if not set(source.buffers).isdisjoint(tensor.buffers)]
            if all((tensor in inexact) == (value in inexact) for tensor in read):
                continue
            if result in self._retaken or result.kept or stack.fixed or not self._can_retake(value):
                keeps.keep([*read, value], "the gradient compares it with its maximum or minimum")
                self._retaken -= {result, value}
            else:
                self._retaken |= {result, value}
                self._wanted = list(dict.fromkeys([*self._wanted, value]))
            return False
        return True

    def _can_retake(self, value: Tensor) -> bool:
        """Return whether the way from a stacked ``x`` to its stacked maximum can be copied."""
        while not value.node.kept and not value.needs & self._conditions:
            if value.node.type in COMPARES:
                return value.node.inputs[0] in self._stacks and all(t.node.constant for t in value.node.inputs[1:])
            value = value.node.inputs[0]
        return False

    def _sources(self, tensor: Tensor, effort: Effort) -> list[Tensor] | None:
        """Return what a copy of ``tensor`` needs, or None if it is not to be copied."""
        node = tensor.node
        if node.kept or node in self._loop.plumbing or (tensor.kept and not node.constant):
            return None
        if not (node.alias or node.constant or tensor in self._retaken):
            is_heavy = any(part.kind is Kind.HEAVY for part in self._loop.ops_of(node))
            is_allowed = effort is Effort.ALL or (effort is Effort.LIGHT and not is_heavy)
            if tensor not in node.makes or not (is_allowed or tensor in self.scoped.recomputed):
                return None
        return [*node.inputs, *self._pivots(node)]

    def _pivots(self, node: Node) -> list[Tensor]:
        return [other.outputs[0] for other in node.controls if other.needs & self._conditions]

    def _cover(self, effort: Effort, free: Collection[Tensor]) -> set[Tensor]:
        def price(tensor: Tensor) -> float:
            node = tensor.node
            if tensor in self._retaken:
                return inf
            if tensor not in self._stacks:
                if tensor in self._volatile:
                    return inf
                if node.type == INVARIANT and not self._is_nested:
                    return 0 if self._may_add or self._is_passed(tensor) else inf
                if (node.kind is Kind.CONSTANT and not node.kept) or not self._can_stack(tensor):
                    return inf
            elif tensor not in wanted:
                return 0
            # Bytes decide. Among equals, fewer new stacks win.
            nbytes = sum(buffer.size for buffer in tensor.buffers if buffer not in free)
            return weight * nbytes + (tensor not in self._stacks)

        wanted, weight = set(self._wanted), len(self._loop.body.nodes) + 1
        return cheapest_cover(self._wanted, lambda tensor: self._sources(tensor, effort), price)

    def _can_stack(self, tensor: Tensor) -> bool:
        has_model = tensor.needs & self._conditions in self._models
        if not (self._may_add and has_model) or tensor.dtype in ("resource", "variant") or tensor in self._sizes:
            return False
        node = tensor.node
        if self._loop.function is None and (node in self._loop.plumbing or node.type == CARRIED):
            return node.op.type in SWITCHES and tensor.index == 1
        return True

    def _is_passed(self, invariant: Tensor) -> bool:
        slot = next(slot for slot in self._loop.slots if slot.inside is invariant)
        return self._backward.slot_for(slot) is not None

    def _spell_out(self, cover: set[Tensor], effort: Effort, model: Stack) -> Restack:
        dropped = [self._stacks[value] for value in self._wanted if value not in cover]
        copied: set[Node] = set()
        used: set[Tensor] = set()
        pending = [stack.value for stack in dropped]
        while pending:
            tensor = pending.pop()
            if tensor in cover:
                used.add(tensor)
            elif tensor.node not in copied:
                copied.add(tensor.node)
                pending += self._sources(tensor, effort) or ()
        nodes = self._loop.body.nodes
        used.difference_update(self._stacks)
        slots = [] if self._is_nested else self._loop.slots
        invariants = [slot for slot in slots if slot.inside in used and slot.inside.node.type == INVARIANT]
        used.difference_update(slot.inside for slot in invariants)
        return Restack(
            self._backward,
            dropped,
            {t: self._models[t.needs & self._conditions] for node in nodes for t in node.outputs if t in used},
            invariants,
            [node for node in nodes if node in copied],
            {node: self._pivots(node) for node in copied},
            model,
            bool(self._watched),
        )


def _possible_sizes(loop: Loop) -> set[Tensor]:
    """Return what XLA may have to know when it compiles a copy, and could not if it came from a stack."""
    found: set[Tensor] = set()
    for node in loop.body.nodes:
        is_known = node.kind in PURE and all(tensor in found or tensor.node.constant for tensor in node.inputs)
        if node.kind is Kind.SHAPE or node.type == INVARIANT or (is_known and node.type != CARRIED):
            found.update(t for t in node.outputs if not t.shape or (len(t.shape) == 1 and not t.is_float))
    return found


def _tests_equality(node: Node) -> bool:
    return node.type in ("Equal", "NotEqual") and node.inputs[0].is_float


def _behind_views(tensor: Tensor) -> Tensor:
    while tensor.node.alias or tensor.node.type in _VIEWS:
        tensor = tensor.node.inputs[0]
    return tensor


def _is_extreme_of(result: Tensor, source: Tensor) -> bool:
    node = unwrapped(result).node
    return node.type in COMPARES and unwrapped(node.inputs[0]) is unwrapped(source)
