"""The search: it compares the moves, and returns the timeline that ``memory=`` asks for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Union

from gradcheckpoint.analysis.scoped import Scoped
from gradcheckpoint.analysis.view import View
from gradcheckpoint.machine.allocator import Allocations
from gradcheckpoint.plan.moves.masks import PackMasks
from gradcheckpoint.plan.moves.move import Move, Problem
from gradcheckpoint.plan.moves.recompute import Recompute, as_scoped
from gradcheckpoint.plan.moves.split import Split
from gradcheckpoint.plan.moves.sums import ForwardSums, RunningSums
from gradcheckpoint.plan.order import lean_order
from gradcheckpoint.plan.regions.finder import Finder
from gradcheckpoint.plan.regions.price import Priced
from gradcheckpoint.plan.timeline import Schedule, Timeline

# The moves that change the graph, in the order in which they are written. ``Recompute`` comes after them.
# ``Split`` comes before them, and is judged by the floor that is left once they have all been made.
MOVES: Sequence[Callable[[Schedule, Problem], Move[Schedule]]] = (PackMasks, ForwardSums, RunningSums)
_WORTH_A_MOVE = 0.03  # the share of the peak that a move must save, unless it is free
# The most that the peak of each new plan for a budget may be, as a share of the one before. The last plan is the least.
_STEPS = (0.96, 0.92, 0.85, 0.75, 0.75)
_AS_NEAR = 1.03  # rooms within this ratio count as equal
_WORTH_PIECES = 0.85  # Pieces must bring the floor, or under a budget the cost, below this share of what it was.
_PIECE_SHARE = 1 / 8  # of the peak. Smaller pieces would save little, and take longer.
_MOST_SIZES = 4  # of tensor that are split, one after another


class NoFitError(Exception):
    """No plan fits in the budget. ``least`` is the smallest plan, and ``minimum`` the budget that it would meet."""

    def __init__(self, least: Timeline, minimum: int) -> None:
        super().__init__(least, minimum)
        self.least, self.minimum = least, minimum


_Outcome = Union[Timeline, NoFitError]


def follow_scopes(view: View, problem: Problem) -> Timeline:
    """Return the plan that recomputes what the scopes ask for, and makes only the free moves."""
    return as_scoped(_with_free_moves(Schedule.of(view, lean_order(view)), problem), problem)


def least_memory(view: View, problem: Problem) -> Timeline:
    """Return the smallest plan for the compute that ``problem`` allows."""
    whole = _with_free_moves(Schedule.of(view, lean_order(view)), problem)
    best = _smallest(_with_paying_moves(Recompute(whole, problem)))
    splits = _Splits(whole, problem, thrifty=not problem.nested)
    while found := splits.next_below(best.peak):
        split, smallest = found
        room = 0 if problem.nested else int(_PIECE_SHARE * smallest.floor())
        larger = split.make(room) if split.rows(room) != split.rows(None) else None
        plan = _smallest(smallest if larger is None else _ready(larger, problem))
        best = plan if plan.peak < _WORTH_PIECES * best.peak else best
    return best


def least_compute(view: View, problem: Problem, budget: int, unplanned: int) -> Timeline:
    """Return the cheapest plan that fits in ``budget`` bytes, or raise ``NoFitError``.

    ``unplanned`` is the least budget that the step meets without a plan, so none from there on is refused.
    """

    def or_with(best: _Outcome, schedule: Schedule | None) -> _Outcome:
        if schedule is None:
            return best
        other = _within_scopes(_with_free_moves(schedule, problem), problem, budget, unplanned)
        return min(best, other, key=lambda outcome: _rank(outcome, problem, budget))

    def is_good(outcome: _Outcome) -> bool:
        return isinstance(outcome, Timeline) and problem.room(outcome).needed <= budget and outcome.extra_compute <= 1

    whole = _with_free_moves(Schedule.of(view, lean_order(view)), problem)
    best = _within_scopes(whole, problem, budget, unplanned)
    splits = _Splits(whole, replace(problem, nested=True, scoped=_no_scopes), thrifty=False)
    if isinstance(best, Timeline) and is_good(best):
        # Pieces may still be quicker than copies, as a loss head in pieces computes nothing twice.
        if best.cost > 0 and (split := splits.widened(budget)) and split.cost() < _WORTH_PIECES * best.cost:
            best = or_with(best, split.make(int(_PIECE_SHARE * budget)))
    else:
        floor, least = (best.least if isinstance(best, NoFitError) else best).peak, None
        while not is_good(best) and (found := splits.next_below(floor)):
            split, smallest = found
            floor, least = smallest.floor(), smallest.schedule
            if floor < _WORTH_PIECES * budget:
                best = or_with(best, split.make((budget - floor) // 4))
        best = best if is_good(best) else or_with(best, least)
    if isinstance(best, NoFitError):
        raise best
    return best


class _Splits:
    """Makes ever wider splits of one schedule. Each has the regions of the one before, and those of smaller tensors."""

    def __init__(self, whole: Schedule, problem: Problem, thrifty: bool) -> None:
        self._whole, self._problem, self._finder = whole, problem, Finder(whole, thrifty)
        self._regions: list[Priced] = []
        self._left = _MOST_SIZES if problem.may_split else 0

    def widened(self, peak: int) -> Split | None:
        """Return the next split, or None if no tensor is left that matters beside ``peak``."""
        self._left -= 1
        if self._left < 0 or not (more := self._finder.next_regions(peak)):
            return None
        self._problem.tick()
        self._regions = [*self._regions, *more]
        return Split(self._whole, self._problem, self._finder, self._regions)

    def next_below(self, peak: int) -> tuple[Split, Recompute] | None:
        """Return the next split whose floor is clearly below ``peak``, with the last move for its smallest pieces."""
        while split := self.widened(peak):
            smallest = (schedule := split.make(None)) and _ready(schedule, self._problem)
            if smallest and smallest.floor() < _WORTH_PIECES * peak:
                return split, smallest
        return None


def _rank(outcome: _Outcome, problem: Problem, budget: int) -> tuple[int, float]:
    """A plan that holds comes first, then one that may not, and last a refusal."""
    if isinstance(outcome, NoFitError):
        return 2, outcome.minimum
    needed = problem.room(outcome).needed
    return (0, outcome.extra_cost) if needed <= budget else (1, needed)


def _ready(schedule: Schedule, problem: Problem) -> Recompute:
    return _with_paying_moves(Recompute(_with_free_moves(schedule, problem), problem))


def _with_paying_moves(recompute: Recompute) -> Recompute:
    return _with_better_moves(recompute, recompute.floor(), recompute.cost()) or recompute


def _no_scopes(view: View) -> Scoped:
    return Scoped({}, {})


def _within_scopes(schedule: Schedule, problem: Problem, budget: int, unplanned: int) -> _Outcome:
    """The scopes are followed only if the search finds no plan without them, as they may show it a smaller one."""
    errors = []
    for scoped in (_no_scopes, problem.scoped):
        try:
            return _cheapest(schedule, replace(problem, scoped=scoped), budget, unplanned)
        except NoFitError as error:
            errors.append(error)
        if not problem.scoped(schedule.view).recomputed:
            break
    return min(errors, key=lambda error: error.minimum)


def _cheapest(schedule: Schedule, problem: Problem, budget: int, unplanned: int) -> Timeline:
    """Plan for a lower peak for as long as the plan needs more room than the budget."""
    recompute = Recompute(schedule, problem)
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


def _with_free_moves(schedule: Schedule, problem: Problem) -> Schedule:
    return _with_moves(schedule, problem, lambda move: not move.cost())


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
