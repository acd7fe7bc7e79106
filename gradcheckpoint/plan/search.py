"""The search: it compares the moves, and returns the timeline that ``memory=`` asks for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from gradcheckpoint.analysis.scoped import Scoped
from gradcheckpoint.analysis.view import View
from gradcheckpoint.machine.allocator import Allocations
from gradcheckpoint.plan.moves.masks import PackMasks
from gradcheckpoint.plan.moves.move import Move, Problem
from gradcheckpoint.plan.moves.recompute import Recompute, as_scoped
from gradcheckpoint.plan.moves.sums import ForwardSums, RunningSums
from gradcheckpoint.plan.order import lean_order
from gradcheckpoint.plan.timeline import Schedule, Timeline

# The moves that change the graph, in the order in which they are written. ``Recompute`` comes after them.
MOVES: Sequence[Callable[[Schedule, Problem], Move[Schedule]]] = (PackMasks, ForwardSums, RunningSums)
_WORTH_A_MOVE = 0.03  # the share of the peak that a move must save, unless it is free
# The most that the peak of each new plan for a budget may be, as a share of the one before. The last plan is the least.
_STEPS = (0.96, 0.92, 0.85, 0.75, 0.75)
_AS_NEAR = 1.03  # rooms within this ratio count as equal


class NoFitError(Exception):
    """No plan fits in the budget. ``least`` is the smallest plan, and ``minimum`` the budget that it would meet."""

    def __init__(self, least: Timeline, minimum: int) -> None:
        super().__init__(least, minimum)
        self.least, self.minimum = least, minimum


def follow_scopes(view: View, problem: Problem) -> Timeline:
    """Return the plan that recomputes what the scopes ask for, and makes only the free moves."""
    return as_scoped(_with_free_moves(view, problem), problem)


def least_memory(view: View, problem: Problem) -> Timeline:
    """Return the smallest plan for the compute that ``problem`` allows."""
    recompute = Recompute(_with_free_moves(view, problem), problem)
    return _smallest(_with_better_moves(recompute, recompute.peak - recompute.saving(), recompute.cost()) or recompute)


def least_compute(view: View, problem: Problem, budget: int, unplanned: int) -> Timeline:
    """Return the cheapest plan that fits in ``budget`` bytes, or raise ``NoFitError``.

    ``unplanned`` is the least budget that the step meets without a plan, so none from there on is refused.
    The scopes are followed only if the search finds no plan without them, as they may show it a smaller one.
    """
    try:
        return _cheapest(view, replace(problem, scoped=lambda view: Scoped({}, {})), budget, unplanned)
    except NoFitError as error:
        if not problem.scoped(view).recomputed:
            raise
        try:
            return _cheapest(view, problem, budget, unplanned)
        except NoFitError as scoped_error:
            raise min(error, scoped_error, key=lambda each: each.minimum) from None


def _cheapest(view: View, problem: Problem, budget: int, unplanned: int) -> Timeline:
    """Plan for a lower peak for as long as the plan needs more room than the budget."""
    recompute = Recompute(_with_free_moves(view, problem), problem)
    allocations = _allocations(recompute.schedule.view)
    limit, tried = allocations.limit(budget), list[Timeline]()
    for step in _STEPS:
        recompute, plan = _within(recompute, limit)
        if plan is None:
            break
        room = problem.room(plan)
        if room.needed <= budget:
            return plan
        tried += [plan] * (room.rounded <= budget)
        limit = int(plan.peak * min(budget / room.needed, step))
    least = _smallest(Recompute(recompute.schedule, replace(problem, nested=True)))
    room = problem.room(least)
    minimum = max(allocations.least_budget(least.peak), room.needed if problem.must_hold else room.rounded)
    if budget < min(minimum, unplanned) and (problem.must_hold or not tried):
        raise NoFitError(least, min(minimum, unplanned))
    # A plan that does not hold is the last resort. Of those that come about as near, the cheapest is taken.
    needed = {plan: problem.room(plan).needed for plan in tried + [least] * (room.rounded <= budget or not tried)}
    nearest = min(needed.values())
    return next(plan for plan in needed if needed[plan] <= (budget if nearest <= budget else nearest * _AS_NEAR))


def _within(recompute: Recompute, limit: int) -> tuple[Recompute, Timeline | None]:
    """Return the cheapest plan whose peak is within ``limit``, if there is one, and the move that has made it."""
    plan = recompute.make(limit)
    if plan is None or plan.extra_compute > 1:  # another move may cost less than computing an op for a third time
        better = _with_better_moves(recompute, limit if plan else 0, plan.cost if plan else float("inf"))
        if better is not None:
            return better, better.make(limit)
    return recompute, plan


def _smallest(recompute: Recompute) -> Timeline:
    return recompute.make(None) or as_scoped(recompute.schedule, recompute.problem)


def _with_free_moves(view: View, problem: Problem) -> Schedule:
    return _with_moves(Schedule.of(view, lean_order(view)), problem, lambda move: not move.cost())


def _with_moves(schedule: Schedule, problem: Problem, is_chosen: Callable[[Move], bool]) -> Schedule:
    for make_move in MOVES:
        move = make_move(schedule, problem)
        schedule = (move.make(None) if move.saving() and is_chosen(move) else None) or schedule
    return schedule


def _with_better_moves(recompute: Recompute, peak: int, most_cost: float) -> Recompute | None:
    """Start again with the moves that lower ``peak`` notably for less than ``most_cost``, if there are any."""
    schedule, problem = recompute.schedule, recompute.problem

    def pays(move: Move) -> bool:
        return move.saving() > _WORTH_A_MOVE * peak and 0 < move.cost() < most_cost

    if not any(pays(make_move(schedule, problem)) for make_move in MOVES):
        return None
    return Recompute(_with_moves(schedule, problem, lambda move: not move.cost() or pays(move)), problem)


def _allocations(view: View) -> Allocations:
    uses = [view.uses[node] for node in view.nodes]
    largest = max((view.sizes[buffer] for use in uses for buffer in use.makes), default=0)
    return Allocations(largest, max(use.scratch for use in uses))
