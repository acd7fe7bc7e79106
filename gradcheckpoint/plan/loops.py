"""Decide which loops recompute how much, and show the result in the view, for the planner to work around.

Each loop is planned by itself, at any depth. What a nested loop stacks is in turn stacked by the loops around it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from gradcheckpoint.graph.facts import COMPARES, Kind
from gradcheckpoint.graph.loops import (
    CARRIED,
    INVARIANT,
    Held,
    Loop,
    Stack,
    add_held,
    add_inputs,
    all_loops,
    loops_in,
    unwrapped,
)
from gradcheckpoint.graph.view import Branch, Tensor, View
from gradcheckpoint.plan import buffers, keeps, order
from gradcheckpoint.plan.loop_memory import size_stacks, stacked_bytes, twins
from gradcheckpoint.plan.restack import Effort, Restack, Restacker
from gradcheckpoint.plan.scoped import scope_name
from gradcheckpoint.plan.timeline import Schedule, Timeline

_AIM = 0.9  # of a budget: within this, a step fits whatever margin the search leaves
_UNDER_WAY = 0.03  # of what a loop stacks: the memory that iterations may take by running side by side


@dataclass(frozen=True)
class LoopPlan:
    """The change to one forward loop and its gradients."""

    loop: Loop
    restacks: list[Restack]
    inner: list[LoopPlan]  # for the loops in its body
    trips: tuple[int, ...]  # of the loops around it, and its own
    parallel: int  # the most iterations of a backward loop that may be under way
    saved: list[tuple[Tensor, int]]  # the tensors that are no longer stacked, with the bytes that each took
    cost: float  # that of the inner plans included

    def nest(self) -> list[LoopPlan]:
        """Return this plan and the inner ones at every depth, each before those inside it."""
        found = [self]
        for plan in found:
            found += plan.inner
        return found

    @property
    def is_placed(self) -> bool:
        """Whether the graph has the loop and its gradients. If not, they lie in conds or calls yet to be inlined."""
        return all(loop.node.placed for loop in (self.loop, *self.loop.gradients()))

    def bypassed(self) -> list[Any]:
        """Return the tensors outside the loop that copies go around, so that a feed would not reach them."""
        slices = self.loop.slices
        passed = (t for restack in self.restacks for node in restack.copies if node in slices for t in slices[node][1])
        return [tensor.real for tensor in passed if tensor.node.placed]


class LoopPlanner:
    """Plans the loops of one view. The view shows the choices made so far."""

    def __init__(
        self,
        view: View,
        conditions: Mapping[Loop, int],
        watched: Mapping[Loop, dict[Tensor, str | None]],
        fixed_stacks: Mapping[Loop, str],
    ) -> None:
        """``fixed_stacks`` has the loops that cannot be given more stacks, each with the reason."""
        self._view = view
        self._fixed_stacks = fixed_stacks
        self._paths = _paths(view)
        self._outermost = [loop for loop, path in self._paths.items() if len(path) == 1]
        self._restackers = {
            loop: [
                Restacker(
                    loop,
                    backward,
                    conditions[loop],
                    watched[backward],
                    may_add=loop not in fixed_stacks,
                    is_nested=len(path) > 1,
                    is_compiled=view.compiled,
                )
                for backward in loop.gradients()
            ]
            for loop, path in self._paths.items()
        }
        self._plain = {s: -1 if s.dropped else s.held.held_bytes for loop in self._paths for s in loop.stacks}
        self._working: dict[Loop, int] = {}
        self._efforts: dict[Loop, Effort] = {}
        self._known: dict[tuple[Loop, Effort], list[Restack]] = {}
        self._restacks: dict[Loop, list[Restack]] = {loop: [] for loop in self._paths}
        self._renew_held()
        for loop in self._paths:
            self._set(loop, Effort.SCOPES)

    @property
    def effort(self) -> Effort:
        """The most that any loop recomputes."""
        return max((self._efforts[loop] for loop in self._paths if self._restacks[loop]), default=Effort.SCOPES)

    def stacked_bytes(self) -> int:
        """Return the most that the loops on one device stack."""
        totals: dict[str, int] = {}
        for loop in self._outermost:
            totals[loop.node.device] = totals.get(loop.node.device, 0) + stacked_bytes(loop)
        return max(totals.values(), default=0)

    def shrink(self, most: Effort, budget: int | None) -> None:
        """Recompute more, the cheapest bytes first, until the step fits in ``budget`` or ``most`` is reached."""
        for effort in (Effort.LIGHT, Effort.ALL)[:most]:
            gains: list[tuple[float, int, Loop]] = []
            for loop, (outermost, *_) in self._paths.items():
                before, nbytes = self._efforts[loop], self._bytes(outermost)
                self._set(loop, effort)
                if self._bytes(outermost) < nbytes:
                    gains.append((self._cost(loop) / (nbytes - self._bytes(outermost)), len(gains), loop))
                self._set(loop, before)
            loops, efforts = [loop for _, _, loop in sorted(gains)], dict(self._efforts)
            low, high = 0, len(loops) + 1  # bounds on the fewest loops that suffice; one more than there are if none do
            while budget is not None and low < high:
                middle = (low + high) // 2
                self._set_all({**efforts, **dict.fromkeys(loops[:middle], effort)})
                low, high = (low, middle) if self._peak() <= _AIM * budget else (middle + 1, high)
            self._set_all({**efforts, **dict.fromkeys(loops[:high], effort)})
            if high <= len(loops):
                return

    def finish(self, is_planned: bool) -> list[LoopPlan]:
        """Return the plans, give each stack its reason, and keep what the backward loops read from outside."""
        reasons: dict[Tensor, str] = {}
        made: dict[Loop, LoopPlan] = {}
        for loop in all_loops(self._view):
            for stack in loop.stacks:
                inner = next((reasons[buffer] for buffer in stack.value.buffers if buffer in reasons), None)
                reasons[stack.held] = inner or f"stacked by {loop.node.name}: {self._reason(loop, stack, is_planned)}"
                stack.held.kept = reasons[stack.held]
            inner_plans = [made[other] for other in loops_in(loop.body) if other in made]
            if inner_plans or self._restacks.get(loop):
                made[loop] = self._plan(loop, inner_plans)
        plans = [made[loop] for loop in self._outermost if loop in made]
        for plan in plans:
            for restack in plan.restacks:
                node = restack.backward.node
                # A comparison may turn out differently on a recomputed input.
                parts = (part for copy in restack.copies for part in plan.loop.ops_of(copy))
                is_exact = any(part.kind is Kind.STEP or part.type in COMPARES for part in parts)
                slots = [s for s in restack.invariants if is_exact or restack.backward.slot_for(s) is None]
                add_inputs(node, (slot.start for slot in slots))
                keeps.keep((slot.start for slot in slots), f"read by the copies in {node.name}")
            # What is recomputed here counts against the one more forward pass that the search may spend.
            plan.loop.cost = max(plan.loop.cost - plan.cost, 0.0)
        buffers.find_buffers(self._view)
        return plans

    def _plan(self, loop: Loop, inner: list[LoopPlan]) -> LoopPlan:
        path, restacks = self._paths[loop], self._restacks[loop]
        trips = tuple(other.trips for other in path)
        iteration = max((self._working.get(r.backward, 0) + _copied_bytes(r) for r in restacks), default=0)
        parallel = 1 if inner else max(1, int(_UNDER_WAY * stacked_bytes(path[0]) / max(iteration, 1)))
        saved = [(s.value, prod(trips[:-1]) * self._plain.get(s, 0)) for s in loop.stacks if s.dropped]
        cost = self._cost(loop) + sum(plan.cost for plan in inner)
        return LoopPlan(loop, restacks, inner, trips, parallel, [pair for pair in saved if pair[1] > 0], cost)

    def _renew_held(self) -> None:
        """The plain timeline goes on showing the tensors as they were."""
        new: dict[Tensor, Held] = {}

        def renewed(held: Held) -> Held:
            new[held] = held.node.outputs[held.index] = twin = replace(held)
            return twin

        for loop in self._outermost:
            for stack in loop.stacks:
                stack.held = renewed(stack.held)
            for backward in loop.gradients():
                assert backward.working is not None
                backward.working = renewed(backward.working)
        for loop in self._paths:
            self._working.update((g, g.working.held_bytes) for g in loop.gradients() if g.working)
        for node in self._view.nodes if new else ():
            node.inputs = [new.get(tensor, tensor) for tensor in node.inputs]

    def _bytes(self, loop: Loop) -> int:
        return stacked_bytes(loop) + max(g.working.held_bytes if g.working else 0 for g in loop.gradients())

    def _cost(self, loop: Loop) -> float:
        times = prod(other.trips for other in self._paths[loop])
        return times * sum(loop.cost_of(node) for restack in self._restacks[loop] for node in restack.copies)

    def _peak(self) -> int:
        buffers.find_buffers(self._view)
        return Timeline(Schedule.of(order.eager_order(self._view), self._view.fetches)).peak

    def _set_all(self, efforts: Mapping[Loop, Effort]) -> None:
        for loop, effort in efforts.items():
            if self._efforts[loop] is not effort:
                self._set(loop, effort)

    def _set(self, loop: Loop, effort: Effort) -> None:
        if (loop, effort) not in self._known:
            self._known[loop, effort] = [p for restacker in self._restackers[loop] if (p := restacker.plan(effort))]
        self._efforts[loop], self._restacks[loop] = effort, self._known[loop, effort]
        path = self._paths[loop]
        for other in reversed(path):
            if other is not loop:
                buffers.find_buffers(other.body)
            self._show_stacks(other)
        inside = [restack for inner in all_loops(path[0].body) for restack in self._restacks.get(inner, ())]
        for backward in path[0].gradients():
            assert backward.working is not None
            own = sum(_copied_bytes(restack) for restack in self._restacks[path[0]] if restack.backward is backward)
            backward.working.held_bytes = self._working[backward] + own + sum(map(_copied_bytes, inside))

    def _show_stacks(self, loop: Loop) -> None:
        restacks = self._restacks[loop]
        wanted = [(value, [restack.backward]) for restack in restacks for value in restack.added]
        for inner in loops_in(loop.body):
            starts = {slot.inside: slot.start for slot in inner.slots if slot.inside.node.type == INVARIANT}
            for stack in inner.stacks if inner in self._paths else ():
                if stack not in self._plain and not stack.dropped:
                    wanted.append((starts.get(stack.value, stack.held), loop.gradients()))
        added = {stack.value: stack for stack in loop.stacks if stack not in self._plain}
        for stack in loop.stacks:
            times = sum(stack in restack.dropped for restack in restacks)
            stack.dropped = self._plain.get(stack, -1) < 0 or 0 < times == len(stack.pops)
        for value, readers in wanted:
            if value not in added:
                added[value] = Stack(value, add_held(loop.node, loop.name_of(value)))
                loop.stacks.append(added[value])
            added[value].dropped = False
            for backward in readers if loop in self._outermost else ():
                add_inputs(backward.node, [added[value].held])
        size_stacks(loop)

    def _reason(self, loop: Loop, stack: Stack, is_planned: bool) -> str:
        if loop not in self._restackers:
            if loop.forward is None and not loop.gradients():
                return "its gradient lies in a call or a cond that cannot be inlined, such as one that gives a target"
            return "a loop in a gradient, or one whose gradient lies in another loop or branch, is left as it is"
        buffer = max(stack.value.buffers, key=lambda buffer: buffer.size, default=stack.value)
        if twins(loop).get(buffer, buffer).node.type == CARRIED:
            return "the state that it carries"
        if buffer.node.type.startswith(("TensorArrayRead", "TensorListGetItem")):
            return "an item of its input"
        checkpoints = self._restackers[loop][0].scoped.checkpoints
        if keeps.why_kept(buffer) or buffer in checkpoints:
            return keeps.why_kept(buffer) or f"a checkpoint, read by scope {scope_name(checkpoints[buffer])}"
        if not (buffer.node.scope or is_planned):
            return "made outside every scope"
        if loop in self._fixed_stacks:
            return f"{self._fixed_stacks[loop]}, so the loop cannot be given a stack for what this is made from"
        return "cheaper to hold than to recompute" if is_planned else "no larger than what it is made from"


def _paths(view: View) -> dict[Loop, tuple[Loop, ...]]:
    """Return the loops that can be edited, each with the loops around it, from the outermost to itself.

    The gradients of such a loop lie beside it, or else in the gradients of the loop around it.
    """
    paths: dict[Loop, tuple[Loop, ...]] = {}
    pending: list[tuple[tuple[Loop, ...], list[Loop], list[Loop]]] = [((), loops_in(view), loops_in(view))]
    for around, loops, mirror in pending:
        for loop in loops:
            gradients = loop.gradients()
            if not gradients or loop.forward is not None or any(other not in mirror for other in gradients):
                continue
            if any(_sides(other.node.branch) != _sides(loop.node.branch) for other in gradients):
                continue
            if not around or (loop.function is None) == (around[0].function is None):
                paths[loop] = (*around, loop)
                inside = [inner for other in gradients for inner in loops_in(other.body)]
                pending.append((paths[loop], loops_in(loop.body), inside))
    return paths


def _sides(branch: Branch | None) -> set[tuple[Tensor, bool]]:
    """Return the conditions under which a branch of an inlined cond runs."""
    sides = set()
    while branch is not None:
        sides.add((unwrapped(branch.predicate), branch.taken))
        branch = branch.outer
    return sides


def _copied_bytes(restack: Restack) -> int:
    """Return what the copies of one iteration take. One that only leads to another is taken to work in place."""
    read = {buffer for stack in restack.dropped for buffer in stack.value.buffers}
    return sum(buffer.size for node in restack.copies for buffer in node.makes if buffer in read or not node.reuses)


def keep_loop_inputs(view: View) -> None:
    """Keep the inputs of loops that a backward loop cannot take from a copy."""
    for loop in loops_in(view):
        node = loop.node
        if loop.function is not None:
            keeps.keep(node.inputs[len(node.op.inputs) :], f"handed on to {node.name} by its forward loop")
        # The gradient of a maximum that is taken in the body compares it with its source.
        compared: set[Tensor] = set()
        for inner in (*all_loops(loop.body), loop):
            for other in reversed(inner.body.nodes):
                if other.type in COMPARES or (other.alias and not compared.isdisjoint(other.outputs)):
                    compared.update(other.inputs)
            compared.update(s.start for s in inner.slots if s.inside in compared and s.inside.node.type == INVARIANT)
        if loop.forward is None:
            keeps.keep((t for t in node.inputs if t in compared), f"{node.name} takes its maximum or minimum")
