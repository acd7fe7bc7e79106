"""First plans for the search: cut the forward pass into segments, nested to a given depth.

What crosses a cut is a checkpoint, and the rest of a segment is recomputed when the backward pass reaches it. A
*frontier* may hold any number of tensors, so skips and dense connections need no special case.

With ``room`` bytes and ``depth`` levels of recomputation, the first segment is the longest that ``depth - 1`` levels
can reverse in that room. It ends at the cut that frees the most for each byte that it keeps, and what follows has less
room by those bytes. On a uniform chain this is Revolve's binomial schedule, whose memory is the least possible for that
depth. On other graphs it is a heuristic over an estimate of memory, which ``refine.py`` then corrects by simulation.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from gradcheckpoint.ir.graph import Tensor
from gradcheckpoint.plan.timeline import Timeline


@dataclass(frozen=True)
class _Segment:
    """Forward positions ``start`` to ``stop``, and the segments within it that are recomputed once more."""

    start: int
    stop: int
    inner: tuple[_Segment, ...] = ()


class Segmenter:
    """Cuts the forward ops of one device. Positions count those ops."""

    def __init__(self, base: Timeline, device: int, scoped: Collection[Tensor]) -> None:
        """``base`` recomputes only the ``scoped`` buffers, as the user asked."""
        turn = base.schedule.turn
        runs = [run for run in base.runs if run.time < turn and base.device(run.node) == device]
        position = {run: number for number, run in enumerate(runs)}
        self._count = count = len(runs)
        self._buffers: list[Tensor] = []
        self._first_use: dict[Tensor, float] = {}
        rows = []
        held_for_copies = np.zeros(count + 1)
        for born, run in enumerate(runs):
            for value in run.makes:
                buffer = value.buffer
                early = [reader for reader in value.readers if reader.time < turn]
                late = value.readers[len(early) :]
                if buffer not in base.schedule.recomputable or any(reader not in position for reader in early):
                    if not late and any(reader.node not in base.view.kept for reader in early):
                        held_for_copies[born] += value.size
                elif buffer in scoped:
                    uses = [r.time for other in base.values[buffer][1:] for r in other.readers]
                    self._first_use[buffer] = -(-min(uses) // 1) if uses else np.inf
                else:
                    last_read = position[early[-1]] if early else born
                    self._buffers.append(buffer)
                    needed = -(-late[0].time // 1) if late else np.inf
                    rows.append((born, last_read, value.size, value.size if late else 0, needed))
        table = np.array(rows, dtype=np.float64).reshape(-1, 5)
        self._born, self._last_read = table[:, 0].astype(int), table[:, 1].astype(int)
        self._size = table[:, 2]
        self._first_born = np.searchsorted(self._born, np.arange(count + 2))
        # The bytes that the plain graph holds for the backward pass, made before each position.
        self._stash = np.concatenate([[0], np.cumsum(np.bincount(self._born, table[:, 3], count))])

        # The time at which the backward pass first needs something that lies wholly before each position.
        reached = np.full(count + 1, float(len(base.schedule.order)))
        np.minimum.at(reached, self._last_read + 1, table[:, 4])
        self._reached = np.minimum.accumulate(reached)

        memory = base.memory[device]
        bounds = np.searchsorted(base.times, self._reached - 1, side="right")
        bounds[0], bounds[-1] = len(memory), min(bounds[-1], base.slot(turn))
        high = [memory[a:b].max() if a < b else 0 for a, b in zip(bounds[1:].tolist(), bounds[:-1].tolist())]
        self._high = np.maximum.accumulate(np.array(high) + np.cumsum(held_for_copies)[:-1])

    @property
    def length(self) -> int:
        """How many of the largest tensors the stash would make: a measure of the graph's depth."""
        return int(self._stash[-1] / max(np.percentile(self._size, 75), 1)) if len(self._size) else 0

    def least_room(self, depth: int) -> int:
        """Return the least room, to within a per cent, in which ``depth`` levels reach the end."""
        low, high = 0, int(self._high[-1]) + 1 if self._count else 0
        while high - low > max(high // 128, 1):
            middle = (low + high) // 2
            if self._reach(0, middle, depth).stop == self._count:
                high = middle
            else:
                low = middle
        return high

    def plan(self, room: int, depth: int) -> dict[Tensor, float] | None:
        """Return a timeline's ``held_from`` for the segments that fit in ``room``, or None if they do not."""
        whole = self._reach(0, room, depth)
        if whole.stop < self._count:
            return None
        held_from = np.full(len(self._buffers), -1.0)
        pending = [(whole, self._count, np.arange(len(self._buffers)))]
        while pending:
            parent, end, members = pending.pop()
            for segment in parent.inner:
                stop = min(segment.stop, end)
                if stop == end:  # its parent was cut short here, so this is the part that is not recomputed again
                    pending.append((segment, end, members))
                    break
                first, last = np.searchsorted(self._born[members], [segment.start, stop])
                interior = members[first:last][self._last_read[members[first:last]] < stop]
                held_from[interior] = self._reached[stop]
                pending.append((segment, stop, interior))
        dropped = {buffer: time for buffer, time in zip(self._buffers, held_from.tolist()) if time >= 0}
        return {**dropped, **self._first_use}

    def _reach(self, start: int, room: float, depth: int) -> _Segment:
        """Return the longest segment from ``start`` that can be reversed in ``room``. Recurses over ``depth`` only."""
        inner: list[_Segment] = []
        at = furthest = start
        while True:
            direct = int(np.searchsorted(self._high, room + self._stash[at], side="right"))
            if depth == 0 or direct >= self._count:
                return _Segment(start, max(direct, at), tuple(inner))
            segment = self._reach(at, room, depth - 1)
            if segment.stop == self._count:
                return _Segment(start, self._count, (*inner, segment))
            cut, kept = self._best_cut(at, segment.stop)
            furthest = max(at, segment.stop)
            if cut == at:
                return _Segment(start, furthest, (*inner, segment))
            inner.append(_Segment(at, cut, segment.inner))
            at, room = cut, room - kept

    def _best_cut(self, start: int, stop: int) -> tuple[int, float]:
        """Return the cut up to ``stop`` that frees the most for each byte kept, and the bytes kept."""
        span = stop - start
        if span <= 0:
            return start, 0.0
        rows = slice(self._first_born[start], self._first_born[stop])
        size = self._size[rows]
        opened = np.bincount(self._born[rows] - start, size, span + 1)
        closed = np.bincount(np.minimum(self._last_read[rows] - start, span), size, span + 1)
        frontier = np.cumsum(opened - closed)[:span]
        freed = self._stash[start + 1 : stop + 1] - self._stash[start] - frontier
        worth = freed / (frontier + size.max(initial=1.0) / 64)
        best = span - 1 - int(np.argmax(worth[::-1]))
        return (start + best + 1, frontier[best]) if freed[best] > 0 else (start, 0.0)
