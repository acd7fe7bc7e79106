"""Rehearse a gated plan, to find the room that it needs with the allocator's holes.

A timeline has one order, and counts only bytes. The executor takes any order that the edges allow, and the holes differ
with the order. So the plan is played several times, with threads that take their turns by chance, against a model of
the allocator. That also shows an op which could not be gated, and runs ahead. The chances are seeded, so plans repeat.

The plays follow each other in one memory, because a step can move variables. An assignment hands its tensor's block to
the variable, so a weight may end up where its gradient lay, and split the free memory of the next step.
"""

from __future__ import annotations

import heapq
import random
import statistics
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from gradcheckpoint.analysis.regrouping import regrouped_products
from gradcheckpoint.analysis.view import View
from gradcheckpoint.ir.graph import Node
from gradcheckpoint.ir.loops import Held, unwrapped
from gradcheckpoint.machine import allocator, costs
from gradcheckpoint.machine.allocator import Event, Room
from gradcheckpoint.ops.facts import DENSE_UPDATES, SPARSE_ACCESSES
from gradcheckpoint.plan.gates import gated_plan
from gradcheckpoint.plan.sides import excess_on_other_sides
from gradcheckpoint.plan.steps import Plan, Step, spell_out
from gradcheckpoint.plan.timeline import Schedule, Timeline, Value

_MOST_PLAYS, _LEAST_PLAYS = 12, 3
_WORK = 60_000  # the steps of all plays together, as far as the limits above allow
_PIECES = 32  # A loop's stack is many small tensors, which need not lie side by side.
_MOST_MOVING = 0.25  # the chance that an op which could work in place takes a new buffer
_SPREAD = 2.5  # the standard deviations by which a step may need more than the mean of the plays
# A few plays miss the rare step in which one more large tensor finds no hole. That step may lie so many standard
# deviations above their mean, but not by more than this share of it.
_RARE_SPREAD, _MOST_RARE = 6, 0.15
# Where a step assigns to variables, each step finds other holes, and a training run will meet worse ones than a few
# plays do. One misplaced variable can cost the room of the largest tensor. There is a margin for so many of those.
_MISPLACED = 2
# The tensors of a piece are played as one block. This share of it is added for the holes between them.
_WITHIN_PIECES = 0.5
_WANDERING = 0.02  # the share of its peak that a step must assign to get the most plays
_LEAST_PEAK = 4 * 2**20  # A smaller step lives in the holes between its variables, which are not known.
_AMPLE = 4  # no step is taken to need so many times its peak
_UNSEEN = 1.01  # for shapes, scalars and other tensors that are too small to follow


class Rehearsals:
    """Gates and rehearses the timelines of one step, each at most once."""

    def __init__(self, notable: int, budget: int | None, borrowing: Mapping[Node, int]) -> None:
        self._notable, self._budget, self._borrowing = notable, budget, borrowing
        self._plans: dict[Timeline, Plan] = {}
        self._rooms: dict[Timeline, Room] = {}
        self._rooms_without_gates: dict[Timeline, int] = {}

    def __contains__(self, timeline: Timeline) -> bool:
        return timeline in self._rooms

    def gated(self, timeline: Timeline) -> Plan:
        if timeline not in self._plans:
            self._plans[timeline] = gated_plan(timeline, self._notable)
        return self._plans[timeline]

    def room(self, timeline: Timeline) -> Room:
        """Return the bytes that a plan needs, or its peak if a rehearsal could not matter."""
        if not self._matters(timeline):
            return Room(timeline.peak, timeline.peak)
        if timeline not in self._rooms:
            room = room_needed(self.gated(timeline), self._borrowing)
            rounded, needed = (max(nbytes, timeline.peak) for nbytes in room)
            self._rooms[timeline] = Room(rounded, needed + excess_on_other_sides(timeline))
        return self._rooms[timeline]

    def room_without_gates(self, view: View, as_it_is: Timeline) -> int:
        """Return the bytes that the step of ``view`` needs as it is."""
        if not self._matters(as_it_is):
            return as_it_is.peak
        if as_it_is not in self._rooms_without_gates:
            written = Timeline(Schedule.of(replace(view, sizes=as_it_is.view.sizes), view.nodes))
            self._rooms_without_gates[as_it_is] = room_needed(spell_out(written), self._borrowing).needed
        # The plays do not regroup products. Nor does the timeline show that another thread may still read a factor.
        regrouped = max((inner.outputs[0].nbytes for inner, _, _ in regrouped_products(view)), default=0)
        return max(self._rooms_without_gates[as_it_is], as_it_is.peak + regrouped)

    def _matters(self, timeline: Timeline) -> bool:
        if self._budget is None or timeline.view.machine.compiles:  # XLA places its buffers when it compiles
            return False
        return timeline.peak >= max(_LEAST_PEAK, self._budget // _AMPLE)


def room_needed(plan: Plan, borrowing: Mapping[Node, int]) -> Room:
    """Return the usual peak of ``plan`` on its fullest device, and the bytes in which it runs in nearly every order.

    ``borrowing`` has the bytes of the variables that get a block of their own only in the first step.
    """
    stage, rng = _Stage(plan, borrowing), random.Random(0)
    regions = [*map(allocator.Region, stage.variables())]
    wanders = stage.assigned_bytes > _WANDERING * max(step.slack for step in plan.steps)
    rounded, extents, peaks = [], [], []
    for _ in range(_MOST_PLAYS if wanders else min(max(_WORK // len(plan.steps), _LEAST_PLAYS), _MOST_PLAYS)):
        devices = stage.play(rng)
        rooms = [Room(0, 0), *map(allocator.Region.room_for, regions, devices)]
        rounded.append(max(room.rounded for room in rooms))
        extents.append(max(room.needed for room in rooms))
        if not plan.view.machine.has_gpu:  # On a GPU, TensorFlow takes all the memory at once.
            peaks += [allocator.peak_in_growing_regions(events, extents[-1], rng) for events in devices]
    usual = extents[wanders:]  # The first step finds the variables side by side.
    mean, deviation = statistics.fmean(usual), statistics.pstdev(usual)
    extent = max(*extents, mean + _SPREAD * deviation)
    rare = mean + min(_RARE_SPREAD * deviation, _MOST_RARE * mean)
    misplaced = min(_MISPLACED * stage.largest_block, stage.assigned_bytes)
    # Initializers leave holes between the variables, of about their size. A tensor may waste much of such a hole.
    between = min(stage.largest_block, stage.largest_variable)
    needed = max([*peaks, rare, extent + max(misplaced, between)])
    needed += _WITHIN_PIECES * max((step.use.scratch for step in plan.steps if step.node.type == "Pieces"), default=0)
    return Room(statistics.median_high(rounded), int(_UNSEEN * needed))


class _Part(NamedTuple):
    """What one step does to memory. Values are given by their numbers."""

    reads: list[int]
    makes: list[int]
    reuses: list[int]
    scratch: list[int]
    cost: float
    has_slack: bool  # whether a new buffer for its result would stay below the plan's peak
    updates: list[int]  # the variables that it may be the first to write to
    assigns: tuple[int, int] | None  # a value, and the variable that takes over its block


class _Stage:
    """A plan as lists of numbers, which are quick to play."""

    def __init__(self, plan: Plan, borrowing: Mapping[Node, int]) -> None:
        steps, machine = plan.steps, plan.view.machine
        # A GPU's kernels are launched, and their outputs allocated, one after another.
        self._threads = 1 if machine.has_gpu else min(machine.threads, costs.MOST_THREADS)
        self._successors: list[list[int]] = [[] for _ in steps]
        self._waiting = [0] * len(steps)
        numbers = {step: number for number, step in enumerate(steps)}
        originals = {step.node: step for step in steps if step.is_moved or not step.is_copy}
        for number, step in enumerate(steps):
            for other in {*step.sources, *step.gates, *step.guards, *map(originals.__getitem__, step.controls)}:
                self._successors[numbers[other]].append(number)
                self._waiting[number] += 1
        self._devices: dict[str, int] = {}
        self._blocks: list[tuple[int, int, int]] = []  # for each value: its device, its pieces, and the bytes of one
        self._readers: list[int] = []
        self._values: dict[Value, int] = {}
        self._view, self._borrowing = plan.view, borrowing
        self._variables: dict[Node, int] = {}  # the number of each one that a step can move
        self._unwritten: set[int] = set()
        self._parts = [*map(self._part, steps)]
        self.assigned_bytes = sum(self._blocks[part.assigns[1]][2] for part in self._parts if part and part.assigns)
        self.largest_block = max((nbytes for _, _, nbytes in self._blocks), default=0)
        read = (step.node.outputs[0] for step in steps if step.node.type in ("ReadVariableOp", "VariableV2"))
        self.largest_variable = max((tensor.nbytes for tensor in read), default=0)

    def _block(self, device: str, nbytes: int, pieces: int = 1, readers: int = 0) -> int:
        self._blocks.append((self._devices.setdefault(device, len(self._devices)), pieces, -(-nbytes // pieces)))
        self._readers.append(readers)
        return len(self._blocks) - 1

    def _part(self, step: Step) -> _Part | None:
        run, device, values = step.run, step.node.device, self._values
        if run is None:
            return None
        use = run.use
        reads = [value for value in run.reads if value in values and value.buffer not in use.idle]
        for value in reads:
            self._readers[values[value]] += 1
        makes = [value for value in run.makes if value.size]
        for value in makes:
            pieces = _PIECES if isinstance(value.buffer, Held) else 1
            values[value] = self._block(device, value.size, pieces, readers=value.fetched)
        result = self._blocks[values[makes[0]]] if makes else None
        reuses = [values[v] for v in reads if v.buffer in use.reuses and self._blocks[values[v]] == result]
        scratch = [self._block(device, use.scratch)] if use.scratch else []
        has_slack = bool(makes) and step.slack >= makes[0].size
        numbers = [values[v] for v in reads]
        moves = self._moves(step.node, numbers, scratch)
        return _Part(numbers, [values[v] for v in makes], reuses, scratch, use.cost, has_slack, *moves)

    def _moves(self, node: Node, reads: list[int], scratch: list[int]) -> tuple[list[int], tuple[int, int] | None]:
        if not (node.effect and node.type.startswith((*DENSE_UPDATES, *SPARSE_ACCESSES))):
            return [], None
        handles = [unwrapped(tensor).node for tensor in node.inputs if tensor.dtype == "resource"]
        updates = [self._variable(h, node, self._borrowing[h]) for h in handles if self._borrowing.get(h)]
        self._unwritten.update(updates)
        given = scratch if node in self._view.copying else reads if node.type == "AssignVariableOp" else []
        if len(given) != 1 or self._blocks[given[0]][:2] != (self._devices.get(node.device), 1):
            return updates, None
        return updates, (given[0], self._variable(handles[0], node, self._blocks[given[0]][2]))

    def _variable(self, handle: Node, update: Node, nbytes: int) -> int:
        if handle not in self._variables:
            self._variables[handle] = self._block(update.device, nbytes)
        return self._variables[handle]

    def variables(self) -> list[list[Event]]:
        """Return, for each device, the variables that the steps move and that have a block before the first."""
        events: list[list[Event]] = [[] for _ in self._devices]
        for variable in self._variables.values():
            device, _, nbytes = self._blocks[variable]
            events[device] += [(~variable, nbytes)] * (variable not in self._unwritten)
        return events

    def play(self, rng: random.Random) -> list[list[Event]]:
        """Return what one step asks of each device's allocator."""
        events: list[list[Event]] = [[] for _ in self._devices]
        readers, owner = self._readers.copy(), list(range(len(self._blocks)))  # the value whose block each one has
        # Grappler fuses and regroups ops, and so changes which of them work in place, and where their results lie.
        moving = rng.uniform(0, _MOST_MOVING)

        def note(value: int, is_made: bool) -> None:
            device, pieces, nbytes = self._blocks[value]
            events[device] += [(owner[value] * _PIECES + piece, nbytes * is_made) for piece in range(pieces)]

        for part, starts in self._turns(rng):
            if starts:
                for variable in filter(self._unwritten.__contains__, part.updates):
                    device, _, nbytes = self._blocks[variable]
                    events[device].append((~variable, nbytes))
                    self._unwritten.remove(variable)
                reused = next((value for value in part.reuses if readers[value] == 1), None)
                if part.has_slack and rng.random() < moving:
                    reused = None
                if reused is not None:
                    owner[part.makes[0]], readers[reused] = owner[reused], -1
                for value in (*part.makes[reused is not None :], *part.scratch):
                    note(value, True)
                continue
            if part.assigns is not None:
                value, variable = part.assigns
                events[self._blocks[value][0]].append((owner[value] * _PIECES, ~variable))
            for value in part.reads:
                readers[value] -= 1
            for value in (*part.scratch, *part.reads, *part.makes):
                if not readers[value]:
                    note(value, False)
        for value in self._values.values():
            if readers[value] > 0:  # it was fetched
                note(value, False)
        return events

    def _turns(self, rng: random.Random) -> Iterator[tuple[_Part, bool]]:
        """Yield each part when it starts and when it ends. As in TensorFlow, a thread goes on with what it enabled."""
        waiting, parts = self._waiting.copy(), self._parts
        ready: deque[int] = deque()
        running: list[tuple[float, int]] = []
        now, enabled = 0.0, [number for number, count in enumerate(waiting) if not count]

        def finish(number: int) -> None:
            for successor in self._successors[number]:
                waiting[successor] -= 1
                if not waiting[successor]:
                    enabled.append(successor)

        while True:
            fresh = []
            while enabled:
                number = enabled.pop()
                if parts[number] is None:
                    finish(number)
                else:
                    fresh.append(number)
            rng.shuffle(fresh)
            ready += fresh
            goes_on = bool(fresh)
            while ready and len(running) < self._threads:
                number = ready.pop() if goes_on or rng.random() < 0.5 else ready.popleft()
                part, goes_on = parts[number], False
                assert part is not None
                heapq.heappush(running, (now + part.cost * 2 ** rng.uniform(-1, 1), number))
                yield part, True
            if not running:
                return
            now, number = heapq.heappop(running)
            yield parts[number], False  # type: ignore[misc]
            finish(number)
