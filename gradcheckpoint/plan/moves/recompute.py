"""Drop tensors after the forward pass, and compute them again for the backward pass.

Segment plans of several depths and sizes are the starts, and each is refined by simulation.
"""

from __future__ import annotations

from math import ceil, inf, log2

from gradcheckpoint.plan.moves.move import Move, Problem
from gradcheckpoint.plan.refine import prune, shave
from gradcheckpoint.plan.segments import Segmenter
from gradcheckpoint.plan.timeline import Schedule, Timeline

_SMALL = 1500  # runs; up to here the search affords more starts
_SAME_PEAK = 1.02  # peaks within this ratio count as equal, and the cheaper plan wins


def as_scoped(schedule: Schedule, problem: Problem) -> Timeline:
    """Return the plan that recomputes just what the scopes ask for."""
    return Timeline(schedule, dict.fromkeys(problem.scoped(schedule.view).recomputed, 0.0))


class Recompute(Move[Timeline]):
    """The move that ends every plan. What the scopes ask for is recomputed in all of its plans."""

    def __init__(self, schedule: Schedule, problem: Problem) -> None:
        super().__init__(schedule, problem)
        self._scoped = scoped = problem.scoped(schedule.view).recomputed
        base = as_scoped(schedule, problem)
        self._segmenters = [Segmenter(base, device, scoped) for device in schedule.devices.values()]
        self.peak, self._base_cost = base.peak, base.cost
        self._is_small = len(base.runs) <= _SMALL
        self._changes = 100 + len(base.runs) // 16
        self._rooms: dict[int, list[int]] = {}
        self._deepest = max(2, ceil(log2(2 + max(segmenter.length for segmenter in self._segmenters))))

    def floor(self) -> int:
        """Return a quick estimate of the smallest plan's peak."""
        return max(self._least_rooms(self._best_depth() if self.problem.nested else 1))

    def saving(self) -> int:
        return self.peak - self.floor()

    def cost(self) -> float:
        repeated = sum(loop.repeated_cost for loop in self.schedule.pieces)
        return self.schedule.forward_cost * (self._deepest if self.problem.nested else 1) - repeated

    def make(self, limit: int | None) -> Timeline | None:
        return self._least_memory() if limit is None else self._least_compute(limit)

    def _least_memory(self) -> Timeline:
        """Return the smallest plan for one more forward pass or, if it may be nested, for log2(depth) more."""
        depths = [1, self._best_depth()] if self.problem.nested else [1]
        most_cost = max(self._base_cost, self.cost())
        plans = []
        for depth in dict.fromkeys(depths):
            for slack in (1.0, 1.15, 1.4) if self._is_small else (1.0,):
                plan = self._segments([int(room * slack) for room in self._least_rooms(depth)], depth)
                if plan is not None:
                    plans.append(self._tighten(plan, most_cost))
        if self._is_small or not plans:
            plans.append(self._tighten(self._base(), most_cost))
        plans = [plan for plan in plans if plan.cost <= most_cost * (1 + 1e-9)] or [self._base()]
        least = min(plan.peak for plan in plans)
        return min((plan for plan in plans if plan.peak <= least * _SAME_PEAK), key=lambda plan: plan.cost)

    def _least_compute(self, limit: int) -> Timeline | None:
        """Return the cheapest plan found whose peak is within ``limit``, or None."""
        if self.peak <= limit:
            return self._base()
        plans = [self._fit(self._base(), limit)] if self._is_small else []
        for depth in range(1, self._deepest + 1):
            least = self._least_rooms(depth)
            if depth > 1 and least == self._least_rooms(depth - 1):
                break
            # Tight segments leave room to hold whatever is dearest to recompute; loose ones recompute least.
            shares = (0.0, 0.3, 0.6, 1.0) if self._is_small else (0.0,) if depth == 1 else (1.0,)
            if max(least) <= 1.5 * limit or depth == self._deepest:
                for rooms in dict.fromkeys(tuple(r + int(s * max(limit - r, 0)) for r in least) for s in shares):
                    plans.append(self._fit(self._segments(list(rooms), depth), limit))
            if any(plans) and (max(least) <= limit or not self._is_small):
                break
        return min(filter(None, plans), key=lambda plan: plan.cost, default=None)

    def _base(self) -> Timeline:
        return as_scoped(self.schedule, self.problem)

    def _least_rooms(self, depth: int) -> list[int]:
        if depth not in self._rooms:
            self._rooms[depth] = [segmenter.least_room(depth) for segmenter in self._segmenters]
        return self._rooms[depth]

    def _best_depth(self) -> int:
        """Return the last depth that needs clearly less room than the best one before it."""
        best = 1
        for depth in range(2, self._deepest + 1):
            if max(self._least_rooms(depth)) * _SAME_PEAK < max(self._least_rooms(best)):
                best = depth
            elif depth > 2 * best:
                break
        return best

    def _segments(self, rooms: list[int], depth: int) -> Timeline | None:
        self.problem.tick()
        held_from = dict.fromkeys(self._scoped, 0.0)
        # A device that has room to spare uses as much as the fullest one must.
        for segmenter, room in zip(self._segmenters, rooms):
            plan = segmenter.plan(max(rooms), depth) or segmenter.plan(room, depth)
            if plan is None:
                return None
            held_from.update(plan)
        return Timeline(self.schedule, held_from)

    def _tighten(self, plan: Timeline, most_cost: float) -> Timeline:
        for _ in range(4 if self._is_small else 1):
            self.problem.tick()
            before = plan.peak, plan.cost
            shave(plan, 0, most_cost, self._changes, self.problem.notable)
            prune(plan, plan.peak, self._scoped)
            if (plan.peak, plan.cost) == before:
                break
        return plan

    def _fit(self, plan: Timeline | None, limit: int) -> Timeline | None:
        if plan is None:
            return None
        shave(plan, limit, inf, self._changes, self.problem.notable)
        if plan.peak > limit:
            return None
        prune(plan, limit, self._scoped)
        return plan
