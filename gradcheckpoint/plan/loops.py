"""Decide which loops recompute how much, and show the result in the view, for the planner to work around."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gradcheckpoint.graph.facts import COMPARES, Kind
from gradcheckpoint.graph.loops import CARRIED, INVARIANT, Held, Loop, Stack, add_held, add_inputs, all_loops, loops_in
from gradcheckpoint.graph.view import Tensor, View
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
    parallel: int  # the most iterations of a backward loop that may be under way
    saved: list[tuple[Tensor, int]]  # the tensors that are no longer stacked, with the bytes that each took
    cost: float

    def bypassed(self) -> list[Any]:
        """Return the tensors outside the loop that copies go around, so that a feed would not reach them."""
        slices = self.loop.slices
        return [
            t.real for restack in self.restacks for node in restack.copies if node in slices for t in slices[node][1]
        ]


class LoopPlanner:
    """Plans the loops of one view. The view shows the choices made so far."""

    def __init__(
        self,
        view: View,
        conditions: Mapping[Loop, int],
        watched: Mapping[Loop, dict[Tensor, str | None]],
        may_widen: bool,
    ) -> None:
        """``may_widen`` says whether a functional loop can be given more variables."""
        self._view = view
        self._restackers: dict[Loop, list[Restacker]] = {}
        self._plain: dict[Stack, int] = {}
        self._working: dict[Loop, int] = {}
        self._efforts: dict[Loop, Effort] = {}
        self._known: dict[tuple[Loop, Effort], list[Restack]] = {}
        self._plans: dict[Loop, LoopPlan] = {}
        self._may_widen = may_widen
        for loop in loops_in(view):
            gradients = loop.gradients()
            if gradients and all(other.node.placed for other in (loop, *gradients)) and loop.forward is None:
                may_add = may_widen or loop.function is None
                self._restackers[loop] = [Restacker(loop, g, conditions[loop], watched[g], may_add) for g in gradients]
        self._renew_held()
        for loop in self._restackers:
            self._set(loop, Effort.SCOPES)

    @property
    def effort(self) -> Effort:
        """The most that any loop recomputes."""
        return max((self._efforts[loop] for loop in self._plans), default=Effort.SCOPES)

    def stacked_bytes(self) -> int:
        """Return the most that the loops on one device stack."""
        totals: dict[str, int] = {}
        for loop in self._restackers:
            totals[loop.node.device] = totals.get(loop.node.device, 0) + stacked_bytes(loop)
        return max(totals.values(), default=0)

    def shrink(self, most: Effort, budget: int | None) -> None:
        """Recompute more, the cheapest bytes first, until the step fits in ``budget`` or ``most`` is reached."""
        for effort in (Effort.LIGHT, Effort.ALL)[:most]:
            gains: list[tuple[float, int, Loop]] = []
            for loop in self._restackers:
                before, nbytes = self._efforts[loop], self._bytes(loop)
                self._set(loop, effort)
                if self._bytes(loop) < nbytes:
                    gains.append((self._plans[loop].cost / (nbytes - self._bytes(loop)), len(gains), loop))
                self._set(loop, before)
            for _, _, loop in sorted(gains):
                if budget is not None and self._peak() <= _AIM * budget:
                    return
                self._set(loop, effort)

    def finish(self, is_planned: bool) -> list[LoopPlan]:
        """Return the plans, give each stack its reason, and keep what the backward loops read from outside."""
        for loop in loops_in(self._view):
            for stack in loop.stacks:
                stack.held.kept = f"stacked by {loop.node.name}: {self._reason(loop, stack, is_planned)}"
        for plan in self._plans.values():
            for restack in plan.restacks:
                node = restack.backward.node
                # A comparison may turn out differently on a recomputed input.
                is_exact = any(copy.kind is Kind.STEP or copy.type in COMPARES for copy in restack.copies)
                slots = [s for s in restack.invariants if is_exact or restack.backward.slot_for(s) is None]
                add_inputs(node, (slot.start for slot in slots))
                keeps.keep((slot.start for slot in slots), f"read by the copies in {node.name}")
            # What is recomputed here counts against the one more forward pass that the search may spend.
            plan.loop.cost = max(plan.loop.cost - plan.cost, 0.0)
        buffers.find_buffers(self._view)
        return list(self._plans.values())

    def _renew_held(self) -> None:
        """The plain timeline goes on showing the tensors as they were."""
        new: dict[Tensor, Held] = {}

        def renewed(held: Held) -> Held:
            new[held] = held.node.outputs[held.index] = twin = replace(held)
            return twin

        for loop in self._restackers:
            for stack in loop.stacks:
                stack.held = renewed(stack.held)
                self._plain[stack] = -1 if stack.dropped else stack.held.held_bytes
            for backward in loop.gradients():
                assert backward.working is not None
                backward.working = renewed(backward.working)
                self._working[backward] = backward.working.held_bytes
        for node in self._view.nodes if new else ():
            node.inputs = [new.get(tensor, tensor) for tensor in node.inputs]

    def _bytes(self, loop: Loop) -> int:
        return stacked_bytes(loop) + max(g.working.held_bytes if g.working else 0 for g in loop.gradients())

    def _peak(self) -> int:
        buffers.find_buffers(self._view)
        return Timeline(Schedule.of(order.eager_order(self._view), self._view.fetches)).peak

    def _set(self, loop: Loop, effort: Effort) -> None:
        if (loop, effort) not in self._known:
            self._known[loop, effort] = [p for restacker in self._restackers[loop] if (p := restacker.plan(effort))]
        self._efforts[loop], restacks = effort, self._known[loop, effort]
        added = {stack.value: stack for stack in loop.stacks if stack not in self._plain}
        for restack in restacks:
            for value in restack.added:
                if value not in added:
                    added[value] = Stack(value, add_held(loop.node, loop.name_of(value)))
                    loop.stacks.append(added[value])
                add_inputs(restack.backward.node, [added[value].held])
        wanted = {value for restack in restacks for value in restack.added}
        for stack in loop.stacks:
            if stack in self._plain:
                times = sum(stack in restack.dropped for restack in restacks)
                stack.dropped = self._plain[stack] < 0 or 0 < times == len(stack.pops)
            else:
                stack.dropped = stack.value not in wanted
        size_stacks(loop)

        copies = {restack.backward: _copied_bytes(restack) for restack in restacks}
        iteration = max((nbytes + self._working[backward] for backward, nbytes in copies.items()), default=0)
        parallel = max(1, int(_UNDER_WAY * stacked_bytes(loop) / max(iteration, 1)))
        for backward in loop.gradients():
            assert backward.working is not None
            backward.working.held_bytes = self._working[backward] + copies.get(backward, 0)
        self._plans.pop(loop, None)
        if restacks:
            saved = [(s.value, self._plain[s]) for s in loop.stacks if s.dropped and self._plain.get(s, 0) > 0]
            cost = loop.trips * sum(node.cost for restack in restacks for node in restack.copies)
            self._plans[loop] = LoopPlan(loop, restacks, parallel, saved, cost)

    def _reason(self, loop: Loop, stack: Stack, is_planned: bool) -> str:
        if loop not in self._restackers:
            return "a loop inside a cond or a call, or in a gradient, is left as it is"
        if stack.push is None and stack in self._plain:
            return "an inner loop is left as it is"
        buffer = max(stack.value.buffers, key=lambda buffer: buffer.size, default=stack.value)
        if twins(loop).get(buffer, buffer).node.type == CARRIED:
            return "the state that it carries"
        if buffer.node.kind is Kind.LOOP:
            return "an inner loop is left as it is"
        if buffer.node.type.startswith(("TensorArrayRead", "TensorListGetItem")):
            return "an item of its input"
        checkpoints = self._restackers[loop][0].scoped.checkpoints
        if keeps.why_kept(buffer) or buffer in checkpoints:
            return keeps.why_kept(buffer) or f"a checkpoint, read by scope {scope_name(checkpoints[buffer])}"
        if not (buffer.node.scope or is_planned):
            return "made outside every scope"
        if loop.function is not None and not self._may_widen:
            return "a session is open, so the loop cannot be given a stack for what this is made from"
        return "cheaper to hold than to recompute" if is_planned else "no larger than what it is made from"


def _copied_bytes(restack: Restack) -> int:
    """Return what the copies of one iteration take. One that only leads to another is taken to work in place."""
    read = {buffer for stack in restack.dropped for buffer in stack.value.buffers}
    return sum(buffer.size for node in restack.copies for buffer in node.makes if buffer in read or not node.reuses)


def keep_loop_inputs(view: View) -> None:
    """Keep the inputs of loops that a backward loop cannot take from a copy."""
    for loop in loops_in(view):
        node = loop.node
        if node.placed and loop.function is not None:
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
