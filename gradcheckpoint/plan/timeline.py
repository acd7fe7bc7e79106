"""The simulator: a sequence of runs of ops, and the memory in use during each.

Each run makes *values*, which are computations of buffers. A value lives from its run to its last reader, so memory is
a cumulative sum.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil, inf

import numpy as np

from gradcheckpoint.analysis.view import View
from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ir.pieces import Pieces

_MOST_COPIES = 64  # The most copies of one op. Plans nest far less deeply, so this only bounds work on odd graphs.


class Run:
    """One execution of a node. ``time`` is a whole number for an original, and a fraction for a copy."""

    __slots__ = ("alive", "is_copy", "makes", "node", "reads", "time", "use")

    def __init__(self, view: View, node: Node, time: float, reads: list[Value], is_copy: bool) -> None:
        self.node, self.time, self.reads, self.is_copy = node, time, reads, is_copy
        self.use = use = view.uses[node]
        self.makes = [Value(buffer, view.sizes[buffer], self) for buffer in use.makes]
        self.alive = True

    def __lt__(self, other: Run) -> bool:
        return self.time < other.time

    def overhead(self) -> int:
        """Return the bytes that the run uses beyond its inputs and outputs: less than none if it works in place."""
        use = self.use
        for value in self.reads if use.reuses else ():
            buffer = value.buffer
            if (
                buffer in use.reuses
                and value.size
                and value.end == self.time
                and buffer.node.device == self.node.device
            ):
                return use.scratch - self.makes[0].size
        return use.scratch


class Value:
    """One computation of a buffer. ``readers`` is in order of time."""

    __slots__ = ("buffer", "fetched", "readers", "run", "size")

    def __init__(self, buffer: Tensor, size: int, run: Run) -> None:
        self.buffer, self.size, self.run = buffer, size, run
        self.readers: list[Run] = []
        self.fetched = False

    @property
    def end(self) -> float:
        if self.fetched:
            return inf
        if self.readers and not self.readers[-1].use.idle:  # the usual case, and the search's most frequent question
            return self.readers[-1].time
        for reader in reversed(self.readers):
            if self.buffer not in reader.use.idle:
                return reader.time
        return self.run.time


@dataclass(frozen=True)
class Schedule:
    """The original nodes in order, with what every plan for them shares."""

    view: View
    order: Sequence[Node]
    fetched: frozenset[Tensor]
    devices: Mapping[str, int]
    turn: int  # the time of the first op after the forward pass
    forward_cost: float  # as it is without pieces
    pieces: Sequence[Pieces]

    @staticmethod
    def of(view: View, order: Sequence[Node]) -> Schedule:
        names = sorted({node.device for node in order if view.uses[node].makes}) or [order[0].device]
        pieces = [node.detail for node in order if node.type == "Pieces"]
        return Schedule(
            view,
            order,
            frozenset(buffer for tensor in view.graph.fetches for buffer in view.behind[tensor]),
            {name: number for number, name in enumerate(names)},
            1 + max((time for time, node in enumerate(order) if node in view.forward), default=-1),
            sum(view.uses[node].cost for node in order if node in view.forward and node.type != "Pieces")
            + sum(loop.forward_cost for loop in pieces),
            pieces,
        )

    @cached_property
    def recomputable(self) -> frozenset[Tensor]:
        """The buffers that a plan may drop and compute again."""
        view = self.view
        return frozenset(b for node in view.forward for b in view.uses[node].makes if not view.why_kept(b))


class Timeline:
    """A plan for a schedule, with the memory that it takes."""

    def __init__(self, schedule: Schedule, held_from: Mapping[Tensor, float] | None = None) -> None:
        """Follow ``schedule``, recomputing what is missing when it is read.

        A buffer in ``held_from`` is dropped after the forward pass, and so is each copy of it that is made before that
        time. The first copy made at or after it stays until its last reader.
        """
        self.schedule, self.view = schedule, schedule.view
        self.runs: list[Run] = []  # in order of time; removed runs stay, no longer alive
        self.values: dict[Tensor, list[Value]] = {}  # each buffer's computations, in order of time
        self.cost = 0.0
        held_from, uses = held_from or {}, self.view.uses
        held: dict[Tensor, Value] = {}
        for time, node in enumerate(schedule.order):
            if time == schedule.turn:
                for buffer in held_from:
                    held.pop(buffer, None)
            use = uses[node]
            if not (use.reads or use.makes):
                continue
            reads = [held[buffer] for buffer in use.reads if buffer in held]
            if len(reads) < len(use.reads):
                reads = self._recompute(use.reads, time, held, held_from)
            for value in self._append(node, time, reads, False).makes:
                held[value.buffer] = value
                value.fetched = value.buffer in schedule.fetched
        self.times = [run.time for run in self.runs]
        self.memory = self._simulate()

    def _append(self, node: Node, time: float, reads: list[Value], is_copy: bool) -> Run:
        run = Run(self.view, node, time, reads, is_copy)
        self.runs.append(run)
        for value in reads:
            value.readers.append(run)
        for value in run.makes:
            self.values.setdefault(value.buffer, []).append(value)
        return run

    def _recompute(
        self, wanted: Sequence[Tensor], time: int, held: dict[Tensor, Value], held_from: Mapping[Tensor, float]
    ) -> list[Value]:
        missing: dict[Node, float] = {}
        stack, uses, tied = list(wanted), self.view.uses, self.view.tied
        while stack:
            buffer = stack.pop()
            if buffer not in held and buffer.node not in missing:
                missing[buffer.node] = self.values[buffer][0].run.time
                stack += uses[buffer.node].reads
        fresh: dict[Tensor, Value] = {}
        for number, node in enumerate(sorted(missing, key=missing.__getitem__), 1):
            reads = [held.get(buffer) or fresh[buffer] for buffer in uses[node].reads]
            self.cost += uses[node].cost
            for value in self._append(node, time - 1 + number / (len(missing) + 1), reads, True).makes:
                buffer = value.buffer
                if buffer not in held:
                    stays = time >= held_from[buffer] or len(self.values[buffer]) > _MOST_COPIES
                    (held if stays or (buffer in tied and buffer in wanted) else fresh)[buffer] = value
        return [held.get(buffer) or fresh[buffer] for buffer in wanted]

    def _simulate(self) -> np.ndarray:
        devices, count = self.schedule.devices, len(self.runs)
        change = [[0] * (count + 2) for _ in devices]
        slot = {time: number for number, time in enumerate(self.times)}
        slot[inf] = count
        for number, run in enumerate(self.runs):
            if run.makes or run.use.scratch:
                row = change[devices.get(run.node.device, 0)]
                overhead = run.overhead()
                row[number] += overhead
                row[number + 1] -= overhead
                for value in run.makes:
                    row[number] += value.size
                    row[slot[value.end] + 1] -= value.size
        # One slot more than there are runs: the end of the step, when only the fetches are left.
        return np.cumsum(np.array(change, dtype=np.int64), axis=1)[:, :-1]

    @property
    def peak(self) -> int:
        """The most memory in use at any time, on the fullest device."""
        return int(self.memory.max())

    def peak_place(self) -> tuple[int, int]:
        """Return the device and the slot of the peak."""
        return divmod(int(self.memory.argmax()), self.memory.shape[1])

    @property
    def extra_cost(self) -> float:
        """The cost of the copies, and what working in pieces adds."""
        return max(self.cost, 0.0) + sum(loop.repeated_cost + loop.overhead for loop in self.schedule.pieces)

    @property
    def extra_compute(self) -> float:
        """The same, in forward passes."""
        return self.extra_cost / (self.schedule.forward_cost or 1.0)

    def device(self, node: Node) -> int:
        return self.schedule.devices.get(node.device, 0)

    def slot(self, time: float) -> int:
        return bisect_left(self.times, time)

    def gap_before(self, run: Run) -> float:
        """Return the span of time before ``run`` in which new copies can be put."""
        return run.time - max(self.times[self.slot(run.time) - 1], ceil(run.time) - 1)

    def copies(self) -> list[Run]:
        return [run for run in self.runs if run.is_copy and run.alive]

    def alive_at(self, time: float) -> list[Value]:
        """Return the values that are in memory at ``time``."""
        runs = self.runs[: self.slot(time) + 1]
        return [value for run in runs if run.alive for value in run.makes if run.time <= time <= value.end]

    def time_of(self, slot: int) -> float:
        return self.times[slot] if slot < len(self.times) else len(self.schedule.order)
