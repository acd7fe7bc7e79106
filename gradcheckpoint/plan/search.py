"""The search: it compares the moves, and returns the timeline that ``memory=`` asks for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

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


def follow_scopes(view: View, problem: Problem) -> Timeline:
    """Return the plan that recomputes what the scopes ask for, and makes only the free moves."""
    return as_scoped(_with_free_moves(Schedule.of(view, lean_order(view)), problem), problem)


def least_memory(view: View, problem: Problem) -> Timeline:
    """Return the smallest plan for the compute that ``problem`` allows."""
    whole = Recompute(_with_free_moves(Schedule.of(view, lean_order(view)), problem), problem)
    best, finder = _with_paying_moves(whole), Finder(whole.schedule, thrifty=not problem.nested)
    for split, lowest in list(_lower_splits(whole.schedule, best, finder))[-1:]:
        room = 0 if problem.nested else int(_PIECE_SHARE * lowest.floor())
        larger = split.make(room) if split.rows(room) != split.rows(None) else None
        plan = _smallest(lowest if larger is None else _ready(larger, problem))
        # The floors are estimates, so the plans are compared unless the gain is clear.
        return plan if plan.peak < _WORTH_PIECES * best.floor() else min(_smallest(best), plan, key=lambda p: p.peak)
    return _smallest(best)


def least_compute(view: View, problem: Problem, budget: int, unplanned: int) -> Timeline:
    """Return the cheapest plan that fits in ``budget`` bytes, or raise ``NoFitError``.

    ``unplanned`` is the least budget that the step meets without a plan, so none from there on is refused.
    """

    def attempt(schedule: Schedule | None) -> None:
        if schedule is not None:
            outcomes.append(_within_scopes(_with_free_moves(schedule, problem), problem, budget, unplanned))
            outcomes.sort(key=lambda outcome: _rank(outcome, problem, budget))

    def is_good() -> bool:
        best = outcomes[0]
        return isinstance(best, Timeline) and problem.room(best).needed <= budget and best.extra_compute <= 1

    outcomes: list[Timeline | NoFitError] = []
    whole = _with_free_moves(Schedule.of(view, lean_order(view)), problem)
    attempt(whole)
    finder = Finder(whole, thrifty=False)
    if problem.may_split and isinstance(outcomes[0], Timeline) and is_good():
        split = Split(whole, problem, finder, finder.next_regions(budget))
        if split.regions and split.cost() < _WORTH_PIECES * outcomes[0].cost:
            attempt(split.make(int(_PIECE_SHARE * budget)))
    elif problem.may_split:
        smallest = None
        unscoped = replace(problem, nested=True, scoped=_no_scopes)
        for split, smallest in _lower_splits(whole, _ready(whole, unscoped), finder):
            if not is_good() and smallest.floor() < _WORTH_PIECES * budget:
                attempt(split.make((budget - smallest.floor()) // 4))
        if smallest is not None and not is_good():
            attempt(smallest.schedule)
    if isinstance(outcomes[0], NoFitError):
        raise outcomes[0]
    return outcomes[0]


def _rank(outcome: Timeline | NoFitError, problem: Problem, budget: int) -> tuple[int, float]:
    """A plan that holds comes first, then one that may not, and last a refusal."""
    if isinstance(outcome, NoFitError):
        return 2, outcome.minimum
    needed = problem.room(outcome).needed
    return (0, outcome.extra_cost) if needed <= budget else (1, needed)


def _lower_splits(whole: Schedule, unsplit: Recompute, finder: Finder) -> Iterator[tuple[Split, Recompute]]:
    """Split ever smaller tensors too, and yield each split that lowers the floor, in its smallest pieces."""
    problem, floor, regions = unsplit.problem, unsplit.floor(), list[Priced]()
    for _ in range(_MOST_SIZES if problem.may_split else 0):
        if not (more := finder.next_regions(floor)):
            return
        problem.tick()
        regions = [*regions, *more]
        split = Split(whole, problem, finder, regions)
        if (schedule := split.make(None)) and (trial := _ready(schedule, problem)).floor() < _WORTH_PIECES * floor:
            floor = trial.floor()
            yield split, trial


def _ready(schedule: Schedule, problem: Problem) -> Recompute:
    return _with_paying_moves(Recompute(_with_free_moves(schedule, problem), problem))


def _with_paying_moves(recompute: Recompute) -> Recompute:
    return _with_better_moves(recompute, recompute.floor(), recompute.cost()) or recompute


def _no_scopes(view: View) -> Scoped:
    return Scoped({}, {})


def _within_scopes(schedule: Schedule, problem: Problem, budget: int, unplanned: int) -> Timeline | NoFitError:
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
