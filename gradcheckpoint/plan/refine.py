"""Improve a plan on its simulated timeline. Work is capped by a count of changes and not by time, so plans repeat.

``shave`` lowers the peak by dropping a value that is idle there and recomputing it for its next reader. ``prune``
spends spare memory on removing the copies that cost the most for each byte.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator
from math import inf
from typing import Any

import numpy as np

from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.plan.changes import Change
from gradcheckpoint.plan.timeline import Run, Timeline, Value

_LONGEST_RECIPE = 24  # ops that one shave may add
_LEAST_GAP = 1e-7  # between two times, below which a float cannot place more copies
_CANDIDATES = 48  # idle values that one shave considers


def prune(timeline: Timeline, limit: float, scoped: Collection[Tensor]) -> None:
    """Remove copies, by holding an earlier computation for longer, while memory stays within ``limit``."""
    pending = timeline.copies()
    for _ in range(3):
        saving: dict[Run, float] = {}
        heap = []
        for run in pending:
            alone = (v.run for v in run.reads if len(v.readers) == 1 and v.run in saving)
            saving[run] = run.use.cost + sum(saving[other] for other in alone)
            heap.append((-_worth(run, saving[run]), -timeline.values[run.makes[0].buffer][0].run.time, run.time, run))
        heapq.heapify(heap)
        removed = False
        while heap:
            worth, born, time, run = heapq.heappop(heap)
            if not run.alive:
                continue
            pairs = _earlier_computations(timeline, run, scoped)
            if not pairs:
                continue
            cost, freed = _removed_with(run)
            if heap and _worth(run, cost) < -0.8 * worth and -heap[0][0] > _worth(run, cost):
                heapq.heappush(heap, (-_worth(run, cost), born, time, run))
            elif _may_fit(timeline, run, pairs, limit + freed):
                change = Change(timeline)
                for value, earlier in pairs:
                    change.reroute(value.readers, value, earlier)
                removed |= change.settle(limit)
        pending = timeline.copies()
        if not removed:
            break


def _worth(run: Run, saving: float) -> float:
    # Rounded, so that equal layers tie and the copy whose value would be held for the least time goes first.
    return float(f"{saving / (1 + sum(value.size for value in run.makes)):.1e}")


def _earlier_computations(timeline: Timeline, run: Run, scoped: Collection[Tensor]) -> list[tuple[Value, Value]]:
    pairs = []
    for value in run.makes:
        if value.readers:
            computations = timeline.values[value.buffer]
            earlier = computations[computations.index(value) - 1]
            if value.buffer in scoped and not earlier.run.is_copy:
                return []
            pairs.append((value, earlier))
    return pairs


def _removed_with(run: Run) -> tuple[float, int]:
    """Return the cost of ``run`` and the copies that only it needs, and the bytes that only they hold."""
    cost, freed = 0.0, 0
    doomed = {run}
    stack = [run]
    while stack:
        current = stack.pop()
        cost += current.use.cost
        for value in current.reads:
            source = value.run
            if source in doomed or value.readers[-1] not in doomed:
                continue
            if source.is_copy and all(reader in doomed for made in source.makes for reader in made.readers):
                doomed.add(source)
                stack.append(source)
            freed += value.size if source not in doomed else 0
    return cost, freed


def _may_fit(timeline: Timeline, run: Run, pairs: list[tuple[Value, Value]], limit: float) -> bool:
    """A quick test that rejects most hopeless changes. It leaves out the burst of copies that the change would thin."""
    value, earlier = max(pairs, key=lambda pair: pair[0].size)
    start, stop = timeline.slot(earlier.end) + 1, timeline.slot(run.time // 1) + 1
    return start >= stop or timeline.memory[timeline.device(run.node), start:stop].max() + value.size <= limit


def shave(timeline: Timeline, limit: float, most_cost: float, changes: int, notable: int) -> None:
    """Lower the peak towards ``limit``, in at most ``changes`` changes, while the copies cost at most ``most_cost``."""
    index = _Index(timeline, notable)
    for _ in range(changes):
        device, slot = timeline.peak_place()
        peak, time = int(timeline.memory[device, slot]), timeline.time_of(slot)
        if peak <= limit:
            return
        options: list[tuple[Any, ...]] = []
        for value in index.idle_at(device, time):
            readers = [reader for reader in value.readers if reader.time > time]
            recipe, sources, gain = _recipe(timeline, value, time, readers[0].time)
            cost = sum(timeline.view.uses[node].cost for node in recipe)
            if value.run.is_copy and len(readers) == len(value.readers):
                cost -= value.run.use.cost  # the copy only moves
            if gain > 0 and timeline.cost + cost <= most_cost and timeline.gap_before(readers[0]) > _LEAST_GAP:
                price = cost / min(gain, peak - limit)
                options.append((price, -readers[0].time, len(options), value, readers, recipe, sources))
        for *_, value, readers, recipe, sources in sorted(options)[:8]:
            change = Change(timeline)
            runs = change.copy(recipe, sources, readers[0])
            change.reroute(readers, value, sources[value.buffer])
            if change.settle(peak - 1, must_lower=(device, time)):
                index.add([value, *(touched for run in runs for touched in (*run.makes, *run.reads))])
                break
        else:
            return


def _recipe(
    timeline: Timeline, value: Value, peak_time: float, wanted: float
) -> tuple[list[Node], dict[Tensor, Value], int]:
    """Return the ops that recompute ``value`` at ``wanted``, their sources, and the bytes saved at the peak."""
    gain, uses, recomputable = value.size, timeline.view.uses, timeline.schedule.recomputable
    recipe = {value.buffer.node: None}
    sources: dict[Tensor, Value] = {}
    stack = list(value.run.use.reads)
    while stack and len(recipe) <= _LONGEST_RECIPE:
        buffer = stack.pop()
        if buffer in sources or (buffer.node in recipe and buffer in recomputable):
            continue
        for latest in reversed(timeline.values[buffer]):
            if latest.run.time < wanted:
                break
        is_there = latest.end >= peak_time
        # Holding a far smaller input, such as a mask or a layer's statistics, beats recomputing it.
        if is_there or buffer not in recomputable or 3 * latest.size <= value.size:
            sources[buffer] = latest
            gain -= 0 if is_there else latest.size
        else:
            recipe[buffer.node] = None
            stack += uses[buffer.node].reads
    if stack or gain <= 0:
        return [], {}, 0
    return sorted(recipe, key=lambda node: timeline.values[uses[node].makes[0]][0].run.time), sources, gain


class _Index:
    """Finds the values that are in memory at a time without a pass over all runs in Python."""

    def __init__(self, timeline: Timeline, notable: int) -> None:
        self._timeline, self._notable = timeline, notable
        self._values: list[Value] = []
        self._rows = np.zeros((0, 4))
        self.add([value for run in timeline.runs if run.alive for value in run.makes])

    def add(self, values: list[Value]) -> None:
        """Note new values, or new ends of old ones. Rows that are out of date are filtered out when they are read."""
        turn, device = self._timeline.schedule.turn, self._timeline.device
        recomputable = self._timeline.schedule.recomputable
        values = [v for v in values if v.size >= self._notable and v.end >= turn and v.buffer in recomputable]
        rows = [(value.run.time, value.end, value.size, device(value.buffer.node)) for value in values]
        self._values += values
        self._rows = np.concatenate([self._rows, np.array(rows).reshape(-1, 4)])

    def idle_at(self, device: int, time: float) -> Iterator[Value]:
        """Yield values that could be dropped at ``time``: the largest, and of those the youngest."""
        start, end, size, devices = self._rows.T
        found = np.flatnonzero((start < time) & (end > time) & (devices == device))
        found = found[np.lexsort((-start[found], -size[found]))][:_CANDIDATES]
        turn, tied = self._timeline.schedule.turn, self._timeline.view.tied
        for value in dict.fromkeys(self._values[row] for row in found.tolist()):
            if not value.run.alive or not time < value.end < inf:
                continue
            if any(reader.time == time or time < reader.time < turn for reader in value.readers):
                continue
            if not (value.buffer in tied and any(turn <= r.time < time and not r.is_copy for r in value.readers)):
                yield value
