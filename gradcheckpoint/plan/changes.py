"""Changes to a timeline, which keep its memory up to date and can be undone."""

from __future__ import annotations

from bisect import insort
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.plan.timeline import Run, Timeline, Value


def _stop_reading(value: Value, run: Run) -> None:
    value.readers.remove(run)


def _resume_reading(value: Value, run: Run) -> None:
    insort(value.readers, run)


class Change:
    """A change to a timeline that is made, judged by the memory that results, and then kept or undone."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._ends: dict[Value, float | None] = {}  # before the change; None for a new value
        self._overheads: dict[Run, int] = {}
        self._undo: list[Callable[[], object]] = []
        self.cost = 0.0

    def copy(self, nodes: Sequence[Node], sources: dict[Tensor, Value], before: Run) -> list[Run]:
        """Add copies of ``nodes`` just before the run ``before``. They read ``sources``, and add their values to it."""
        timeline = self._timeline
        slot, gap = timeline.slot(before.time), timeline.gap_before(before)
        times = (before.time - gap * (1 - n / (len(nodes) + 1)) for n in range(1, len(nodes) + 1))
        runs = [Run(timeline.view, node, time, [], True) for node, time in zip(nodes, times)]
        # What is in memory between two runs is what the later one starts with.
        between = timeline.memory[:, slot : slot + 1].copy()
        between[timeline.device(before.node)] -= before.overhead() + sum(value.size for value in before.makes)
        memory = timeline.memory
        timeline.memory = np.hstack([memory[:, :slot], *[between] * len(runs), memory[:, slot:]])
        timeline.runs[slot:slot], timeline.times[slot:slot] = runs, [run.time for run in runs]

        def remove_slots() -> None:
            timeline.memory = memory
            del timeline.runs[slot : slot + len(runs)], timeline.times[slot : slot + len(runs)]

        self._undo.append(remove_slots)
        for run in runs:
            self._overheads[run] = 0
            self._set_alive(run, True)
            for buffer in run.use.reads:
                value = sources[buffer]
                self._touch(value)
                run.reads.append(value)
                insort(value.readers, run)
                self._undo.append(partial(_stop_reading, value, run))
            for value in run.makes:
                self._ends[value] = None
                sources.setdefault(value.buffer, value)
        return runs

    def reroute(self, readers: Sequence[Run], old: Value, new: Value) -> None:
        """Let ``readers`` read ``new`` in place of ``old``, and remove the copies that nothing reads any more."""
        for reader in readers:
            self._overheads.setdefault(reader, reader.overhead())
        self._touch(old)
        self._touch(new)
        was = old.readers, new.readers
        moved = set(readers)

        def swap(source: Value, target: Value, lists: tuple[list[Run], list[Run]]) -> None:
            old.readers, new.readers = lists
            for reader in moved:
                reader.reads[reader.reads.index(source)] = target

        swap(old, new, ([run for run in old.readers if run not in moved], sorted([*new.readers, *readers])))
        self._undo.append(lambda: swap(new, old, was))
        unread = [old.run]
        while unread:
            run = unread.pop()
            if run.is_copy and run.alive and not any(value.readers for value in run.makes):
                self._overheads.setdefault(run, run.overhead())
                for value in (*run.makes, *run.reads):
                    self._touch(value)
                self._set_alive(run, False)
                for value in run.reads:
                    value.readers.remove(run)
                    self._undo.append(partial(_resume_reading, value, run))
                    unread.append(value.run)

    def _touch(self, value: Value) -> None:
        """Note the state that changing the readers of ``value`` may alter."""
        self._ends.setdefault(value, value.end)
        for reader in value.readers:  # whichever is the last may work in place
            if reader.use.reuses and reader not in self._overheads:
                self._overheads[reader] = reader.overhead()

    def _set_alive(self, run: Run, alive: bool, undoable: bool = True) -> None:
        run.alive = alive
        self.cost += run.use.cost if alive else -run.use.cost
        for value in run.makes:
            computations = self._timeline.values[value.buffer]
            if alive:
                computations.insert(sum(other.run.time < run.time for other in computations), value)
            else:
                computations.remove(value)
        if undoable:
            self._undo.append(lambda: self._set_alive(run, not alive, False))

    def settle(self, limit: float, must_lower: tuple[int, float] | None = None) -> bool:
        """Keep the change if it takes no memory past ``limit`` and lowers that on a device at a time; else undo it."""
        timeline = self._timeline
        changes = self._changes()
        kept = True
        if changes:
            first, last = min(change[1] for change in changes), max(change[2] for change in changes)
            before = timeline.memory[:, first:last]
            after = before.copy()
            for device, start, stop, nbytes in changes:
                after[device, start - first : stop - first] += nbytes
            kept = after.max() <= limit or not ((after > limit) & (after > before)).any()
        if must_lower is not None:
            device, slot = must_lower[0], timeline.slot(must_lower[1])
            kept = kept and sum(c[3] for c in changes if c[0] == device and c[1] <= slot < c[2]) < 0
        if not kept:
            for undo in reversed(self._undo):
                undo()
            return False
        if changes:
            before[:] = after
        timeline.cost += self.cost
        return True

    def _changes(self) -> list[tuple[int, int, int, int]]:
        """Return the change in memory as (device, first slot, slot after the last, bytes)."""
        timeline, slot = self._timeline, self._timeline.slot
        changes = []
        for value, old_end in self._ends.items():
            new_end = value.end if value.run.alive else None
            if old_end != new_end and value.size:
                start = slot(value.run.time)
                old, new = (start if end is None else slot(end) + 1 for end in (old_end, new_end))
                nbytes = value.size if new > old else -value.size
                changes.append((timeline.device(value.buffer.node), min(old, new), max(old, new), nbytes))
        for run, old in self._overheads.items():
            new = run.overhead() if run.alive else 0
            if new != old:
                start = slot(run.time)
                changes.append((timeline.device(run.node), start, start + 1, new - old))
        return changes
