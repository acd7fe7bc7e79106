"""Share the members of a region out among loops.

A loop takes all its inputs before it gives any result. So where a path leaves the region and comes back, as the one
from attention's result to its gradient does, a later loop takes over, and computes again what it needs of the earlier.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ir.pieces import Member, Place, Sweep, Touching
from gradcheckpoint.ir.traversal import reach
from gradcheckpoint.ops.facts import Kind
from gradcheckpoint.ops.reasons import Reason, Why
from gradcheckpoint.plan.regions.grow import Growth

_Turn = tuple[bool, int]  # whether a loop is in the backward pass, and how many loops of its pass must come before it


class RefusedError(Exception):
    """A region cannot be written as loops."""

    def __init__(self, reason: Reason, *names: str) -> None:
        super().__init__(reason, names)
        self.why = Why(reason, names)


@dataclass(frozen=True, eq=False)
class Region:
    """A region as loops, in order."""

    seed: Tensor
    axis: int
    members: Mapping[Node, Member]
    owned: Collection[Node]
    sweeps: Sequence[Sweep]
    needs: Mapping[Sweep, int]
    awaited: Mapping[Node, Sweep]  # for each owned op that others wait for, the loop that they wait for in its place
    measuring: Collection[Node]  # the ops outside that read a shape, and must no longer wait for its tensor
    hindrance: Why | None  # what has a large tensor made whole all the same


def may_be_one_loop(growth: Growth) -> bool:
    """Return whether the backward members need no real work of the backward pass, as those of a loss head do not."""
    view, members = growth.terrain.view, growth.members
    pending = [node for node in members if node not in view.forward]
    seen = set(pending)
    for node in pending:
        for other in view.graph.predecessors[node]:
            if other not in seen and other not in view.forward:
                if other.effect or other.kind in (Kind.HEAVY, Kind.LOOP):
                    return False
                seen.add(other)
                pending.append(other)
    return True


class Sweeper:
    """Makes the ``Region`` of a growth. If ``is_joint``, the forward and the backward members share their loops."""

    def __init__(self, growth: Growth, is_joint: bool) -> None:
        self._growth, self._terrain, self._view = growth, growth.terrain, growth.terrain.view
        self._members, self._owned = growth.members, growth.owned
        self._measuring: dict[Node, None] = {}
        self.turns: dict[Node, _Turn] = {}
        for is_backward in (False,) if is_joint else (False, True):
            nodes = [node for node in self._members if is_joint or (node not in self._view.forward) == is_backward]
            self.turns.update((node, (is_backward, level)) for node, level in self._levels(nodes).items())

    def _outer_inputs(self, member: Member) -> Iterable[tuple[int, Tensor]]:
        """Yield the inputs of a member, with their slots, but for the constants that its loop makes."""
        for slot, tensor in enumerate(member.site.inputs):
            if slot not in member.site.fixed and not self._terrain.is_small_constant(tensor):
                yield slot, tensor

    def _levels(self, nodes: Sequence[Node]) -> dict[Node, int]:
        """Return, for each of these members, how often a path to it leaves the others and comes back."""
        terrain, view = self._terrain, self._view
        heap = sorted((terrain.position[node], node) for node in nodes)
        last, seen, levels = heap[-1][0] if heap else 0, set(nodes), dict[Node, int]()

        def after(other: Node, is_direct: bool = False) -> int:
            return levels[other] + (other in self._owned and not is_direct) if other in levels else 0

        while heap:
            node = heapq.heappop(heap)[1]
            if (member := self._members.get(node)) is not None:
                found = [after(t.node, self._growth.is_inner(member, slot)) for slot, t in self._outer_inputs(member)]
                found += [after(other, other in self._members) for other in terrain.waits_of(node)]
            elif terrain.only_measures(node) and all(t.static or t.node in self._members for t in view.inputs[node]):
                self._measuring[node] = None
                found = [after(tensor.node, True) for tensor in view.inputs[node] if not tensor.static]
            else:
                found = [
                    after(t.node, terrain.only_measures(node) and t.node in self._members) for t in view.inputs[node]
                ]
                found += map(after, view.controls[node])
            levels[node] = max(found, default=0)
            for other in terrain.successors(node):
                if other not in seen and terrain.position[other] <= last:
                    seen.add(other)
                    heapq.heappush(heap, (terrain.position[other], other))
        return {node: levels[node] for node in nodes}

    def region(self) -> Region:
        """Return the loops, or raise ``RefusedError``."""
        view, growth = self._view, self._growth
        results = self._results()
        groups: dict[tuple[_Turn, int], list[Tensor]] = {}
        for tensor in results:
            key = self.turns[tensor.node], view.needs[tensor.node] & ~self._terrain.harmless
            groups.setdefault(key, []).append(tensor)
        sweeps = [self._sweep(groups[key], key[0], results) for key in sorted(groups)]
        if not sweeps:
            raise RefusedError(Reason.NO_LOWER)
        self._check_repeats(sweeps)
        needs = {sweep: reduce(or_, (view.needs[tensor.node] for tensor in sweep.results)) for sweep in sweeps}
        for sweep in sweeps:
            given = [view.needs[t] for member in sweep.members for t in member.site.inputs if t.node not in self._owned]
            given += [*(view.needs[tensor] for tensor in sweep.reads), *(view.needs[node] for node in sweep.waits)]
            if needs[sweep] & self._terrain.effects & ~reduce(or_, given, 0):
                raise RefusedError(Reason.CHANGES_FETCH)
        readers = (reader for node in self._members for t in node.outputs for reader in self._terrain.readers(t))
        measuring = {**self._measuring, **dict.fromkeys(filter(self._terrain.only_measures, readers))}
        awaited = self._awaited(sweeps, needs)
        parts = self._members, self._owned, sweeps, needs, awaited, measuring
        return Region(growth.seed, growth.axis, *parts, growth.hindrance)

    def _results(self) -> dict[Tensor, None]:
        """Return the owned tensors that must be there whole."""
        terrain, results = self._terrain, dict[Tensor, None]()
        for node in sorted(self._owned, key=terrain.position.__getitem__):
            for tensor in node.outputs:
                if node in self._view.graph.ends or any(self._reads_whole(r, tensor) for r in terrain.readers(tensor)):
                    results[tensor] = None
        return results

    def _reads_whole(self, reader: Node, tensor: Tensor) -> bool:
        member = self._members.get(reader)
        if member is None:
            return not self._terrain.only_measures(reader)
        if not self._terrain.may_repeat(tensor.node) and self.turns[reader] != self.turns[tensor.node]:
            return True
        return any(t is tensor and not self._growth.is_inner(member, s) for s, t in enumerate(member.site.inputs))

    def _sweep(self, own: Sequence[Tensor], turn: _Turn, results: Collection[Tensor]) -> Sweep:
        terrain, cuts = self._terrain, self._terrain.cuts

        def is_computed(member: Member, slot: int, tensor: Tensor) -> bool:
            return self._growth.is_inner(member, slot) and not (tensor in results and self.turns[tensor.node] < turn)

        def makers(node: Node) -> list[Node]:
            member = self._members[node]
            return [tensor.node for slot, tensor in self._outer_inputs(member) if is_computed(member, slot, tensor)]

        nodes = sorted(reach([tensor.node for tensor in own], makers), key=terrain.position.__getitem__)
        members = [self._members[node] for node in nodes]
        inputs = [(m, slot, t) for m in members for slot, t in enumerate(m.site.inputs) if not m.site.is_inlined(slot)]
        constants = {tensor: None for _, _, tensor in inputs if terrain.is_small_constant(tensor)}
        reads = {t: None for m, slot, t in inputs if t not in constants and not is_computed(m, slot, t)}
        for tensor in reads:
            if cuts.is_loose(tensor.node) and tensor.node not in self._owned:
                raise RefusedError(Reason.NO_AXIS_RULE, tensor.node.name, tensor.node.type)
        waits = {other: None for node in nodes for other in terrain.waits_of(node) if other not in self._members}
        is_forward = any(tensor.node in self._view.forward for tensor in own)
        return Sweep(members, [*reads], own, [*constants], [*waits], self._anchors(members), is_forward)

    def _anchors(self, members: Sequence[Member]) -> list[Place]:
        """Return, for each connected part of a loop, the place whose size is the number of rows in any step."""
        shape, touching = self._terrain.cuts.shape, Touching(members)
        plain = [(t, cut) for t, cut in touching if shape(t)[cut.axis] == self._growth.rows and not cut.selection]
        anchors, reached = [], set[Place]()
        # Of two axes that are equally long in the plan, that of the tensor with fewer axes may be a merged one.
        for place in sorted(plain, key=lambda place: -len(shape(place[0]))):
            if place not in reached:
                anchors.append(place)
                reached.update(touching.reached_from([place]))
        if len(reached) < len(touching):
            raise RefusedError(Reason.NO_LOWER)
        return anchors

    def _check_repeats(self, sweeps: Sequence[Sweep]) -> None:
        """Two loops may round differently, so no choice is made twice, and gradients compare within one loop."""
        forward, terrain = self._view.forward, self._terrain
        runs = Counter(member.node for sweep in sweeps for member in sweep.members)
        backward = [sweep for sweep in sweeps if any(member.node not in forward for member in sweep.members)]
        seen_by_gradients = Counter(member.node for sweep in backward for member in sweep.members)
        results = (tensor for sweep in sweeps if sweep not in backward for tensor in sweep.results)
        given_out = {buffer.node for tensor in results for buffer in self._view.behind[tensor]}
        for node, count in runs.items():
            is_compared_apart = terrain.is_tied(node) and seen_by_gradients[node] + (node in given_out) > 1
            if is_compared_apart or (count > 1 and not terrain.may_repeat(node)):
                raise RefusedError(Reason.ROUNDS_APART, node.name)

    def _awaited(self, sweeps: Sequence[Sweep], needs: Mapping[Sweep, int]) -> dict[Node, Sweep]:
        view, terrain, awaited = self._view, self._terrain, {}
        first = {member.node: sweep for sweep in reversed(sweeps) for member in sweep.members}
        for node in self._owned:
            if terrain.waiters(node) and node not in view.graph.ends:
                awaited[node] = sweep = first.get(node, sweeps[-1])
                for waiter in filter(self._stays, terrain.waiters(node)):
                    gained, lost = needs[sweep] & ~view.needs[waiter], view.needs[node] & ~needs[sweep]
                    if waiter.members or gained & ~terrain.harmless or lost & terrain.effects:
                        raise RefusedError(Reason.CHANGES_FETCH)
        return awaited

    def _stays(self, waiter: Node) -> bool:
        """Return whether anything outside the loops may still need ``waiter``."""
        terrain, ends = self._terrain, self._view.graph.ends

        def is_passed(node: Node) -> bool:
            is_trifle = node.kind is Kind.CONSTANT and terrain.is_small_constant(node.outputs[0])
            return is_trifle or node.type == "NoOp" or (node in self._members and node not in self._owned)

        found = reach([waiter], lambda node: terrain.successors(node) if is_passed(node) else ())
        return any(n in ends or not (is_passed(n) or n in self._owned or terrain.only_measures(n)) for n in found)
