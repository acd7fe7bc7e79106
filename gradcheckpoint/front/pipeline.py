"""The stages of a rewrite, in order: read, analyze, plan the loops, run the passes, search, add gates, and report.

None of them changes the ``tf.Graph``, or anything that an earlier stage has returned. ``Analysis.apply`` is the edit.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from gradcheckpoint.analysis.buffers import notable_size
from gradcheckpoint.analysis.keeps import keep_loose_draws
from gradcheckpoint.analysis.loop_inputs import keep_loop_inputs
from gradcheckpoint.analysis.loop_variables import Watched, watched_inputs, with_outer_watches
from gradcheckpoint.analysis.phases import find_forward
from gradcheckpoint.analysis.scoped import all_but_kept, find_scoped
from gradcheckpoint.analysis.tables import Wishes, with_tables
from gradcheckpoint.analysis.variable_buffers import with_variable_buffers
from gradcheckpoint.analysis.variables import Surroundings, with_watches
from gradcheckpoint.analysis.view import View
from gradcheckpoint.errors import BudgetError, GradientError
from gradcheckpoint.front import microbatches
from gradcheckpoint.front.budgets import Budget, budget_of, check_sizes, doubts, resident_of, too_little_room
from gradcheckpoint.front.request import Analysis, Request
from gradcheckpoint.ir.graph import Graph, Node
from gradcheckpoint.ir.loops import Loop, all_loops, loops_in
from gradcheckpoint.machine.allocator import Resident
from gradcheckpoint.machine.model import Machine
from gradcheckpoint.passes.bundles import unbundle_gradients
from gradcheckpoint.passes.comparisons import keep_compared, retake_maxima
from gradcheckpoint.passes.constants import free_constants
from gradcheckpoint.passes.early_shapes import read_shapes_early
from gradcheckpoint.passes.fences import fence_products
from gradcheckpoint.passes.snapshots import take_snapshots
from gradcheckpoint.plan import search
from gradcheckpoint.plan.loops.memory import with_bodies
from gradcheckpoint.plan.loops.planner import LoopPlan, LoopPlanner
from gradcheckpoint.plan.loops.restack import Effort
from gradcheckpoint.plan.moves.move import Problem
from gradcheckpoint.plan.order import as_it_is
from gradcheckpoint.plan.rehearsal import Rehearsals
from gradcheckpoint.plan.steps import Plan, spell_out
from gradcheckpoint.plan.timeline import Schedule, Timeline
from gradcheckpoint.progress import progress
from gradcheckpoint.read.compiled_calls import workspaces
from gradcheckpoint.read.machine import machine_for
from gradcheckpoint.read.reader import read
from gradcheckpoint.read.resident import borrowing_variables
from gradcheckpoint.report import advice
from gradcheckpoint.report.build import build_report
from gradcheckpoint.report.floor import budget_error, with_floor
from gradcheckpoint.report.loops import with_loops
from gradcheckpoint.report.regions import other_readers, unsplit, with_regions
from gradcheckpoint.tf import names, pins, private, walk

PASSES = (unbundle_gradients, retake_maxima, keep_compared, free_constants, read_shapes_early, fence_products)


def analyze_request(request: Request) -> Analysis:
    """Plan a rewrite, and leave the graph as it is."""
    with progress("planning") as tick:
        # A closed request comes at the end of a body's own trace, before its loop exists.
        around = [] if request.closed else microbatches.finished_loops(request.graph)
        planner, inside = _planner_for(request, tick)
        best = planner.best()
    if inside is None:
        return replace(best, around=around)
    report = replace(best.report, notes=(*best.report.notes, inside.note()))
    return replace(best, report=report, around=[*inside.around(), *around])


@dataclass(frozen=True)
class Outlook:
    """What is known of a step before any plan is made."""

    machine: Machine
    shapes: Mapping[str, tuple[int, ...]]  # of the inputs, by name
    plain_peak: int
    budget: Budget | None
    warnings: Sequence[str]


def outlook_of(request: Request) -> Outlook:
    """Read and analyze the step, but make no plan."""
    planner, _ = _planner_for(request, lambda: None)
    shapes = {tensor.name: tensor.shape for node in planner.view.nodes if not node.inputs for tensor in node.outputs}
    return Outlook(planner.view.machine, shapes, planner.before.peak, planner.budget, planner.warnings)


def spare_bytes(request: Request) -> tuple[int, list[str]]:
    """Return about how far the request's budget is above the least one, and the warnings that it might not hold.

    The figure is negative exactly if the budget cannot be met.
    """
    with progress("planning") as tick:
        planner, _ = _planner_for(request, tick)
        budget = planner.budget
        assert budget is not None
        try:
            best = planner.best()
        except BudgetError as error:
            return min(budget.nbytes - error.minimum, -1), []
        try:
            least = replace(planner, budget=replace(budget, nbytes=0)).best().after.peak
        except BudgetError as error:
            least = error.minimum
    risks = doubts(planner.request, planner.view, budget) + too_little_room(budget, best.report.peak_after, best.room)
    return max(budget.nbytes - least, 0), risks


def _planner_for(request: Request, tick: Callable[[], object]) -> tuple[_Planner, microbatches.Inside | None]:
    machine = machine_for(request.options.device)
    graph = _read(request, machine)
    inside = None if request.closed else microbatches.find_inside(graph)
    if inside is not None:  # the step lies in the body of a loop, which is a graph of its own
        check_sizes(graph, request.options)
        request = inside.request(replace(request, options=replace(request.options, chunk=False)))
        graph = _read(request, machine)
    tick()
    return _Planner.of(request, _analyze(request, graph, machine), tick), inside


def plain_peak(request: Request) -> int:
    """Return the predicted peak of the step as it is, which takes far less time than a plan."""
    request = replace(request, options=replace(request.options, scopes=(), keep=()))
    machine = machine_for(request.options.device)
    return as_it_is(_analyze(request, _read(request, machine), machine)).peak


def _read(request: Request, machine: Machine) -> Graph:
    shapes = names.sized_tensors(request.graph, request.options.shapes)
    return read(request.losses, request.targets, machine, shapes, request.listed, request.closed)


def _analyze(request: Request, graph: Graph, machine: Machine) -> View:
    view = View(graph, replace(machine, compiles=graph.asks_for_xla), find_forward(graph))
    if len(view.forward) == len(graph.nodes):
        raise GradientError(
            f"the targets need nothing but the loss {request.losses[0].name}, so there is no backward pass to rewrite. "
            "Pass the gradients or the train op as targets"
        )
    check_sizes(graph, request.options)
    if request.options.memory is not None and not graph.asks_for_xla:
        view = replace(view, workspaces=workspaces(graph, machine))
    wishes = _wishes(request, graph)
    view = with_tables(with_bodies(with_variable_buffers(view), wishes), wishes)
    advice.check_patterns(request.graph, view, wishes.patterns)
    view = replace(view, kept=keep_loop_inputs(view))
    return replace(view, kept=keep_loose_draws(view, wishes.is_loose_draw))


def _wishes(request: Request, graph: Graph) -> Wishes:
    asked, listed = graph.tensors_for(request.listed), set(map(id, request.listed))
    bodies = (loop.body for loop in all_loops(graph) if listed)
    in_loops = [t for body in bodies for node in body.nodes for t in node.outputs if id(t.real) in listed]
    sessions = cache(partial(private.open_sessions, request.graph))
    return Wishes(
        patterns=request.options.scopes,
        asked=[*asked, *in_loops],
        fed=() if request.only_keep else set(asked),
        differentiated=graph.tensors_for(request.differentiated),
        is_loose_draw=lambda node: not request.graph.building_function and pins.has_loose_draw(node.op, sessions),
    )


@dataclass(frozen=True)
class _Planner:
    """Makes plans for one analyzed step. They differ in how much the loops recompute."""

    request: Request
    view: View
    around: Surroundings
    unpaired: Collection[Node]  # the reference variables of which neither an update nor the gradient is known
    before: Timeline
    problem: Problem
    budget: Budget | None
    rehearsals: Rehearsals

    @staticmethod
    def of(request: Request, view: View, tick: Callable[[], object]) -> _Planner:
        around = Surroundings(walk.writers, walk.descendants, request.gradients)
        view, unpaired = with_watches(view, around)
        view, memory = with_outer_watches(view, around), request.options.memory
        find = cache(all_but_kept if request.only_keep else find_scoped)
        before, notable = as_it_is(view), notable_size(view)
        budget = budget_of(request, view, before.peak)
        is_total = budget is not None and budget.resident is not None
        borrowing = borrowing_variables(view.graph, view.machine) if is_total else {}
        rehearsals = Rehearsals(notable, None if budget is None else budget.nbytes, borrowing)
        # A step that is one of several stages leaves later readers of its tensors, which it does not see.
        may_split = request.options.chunk and request.whole_peak is None
        is_nested = memory is not None and memory.goal == "min"
        problem = Problem(notable, find, is_nested, tick, rehearsals.room, is_total, may_split)
        return _Planner(request, view, around, dict.fromkeys(unpaired), before, problem, budget, rehearsals)

    @property
    def _limit(self) -> int | None:
        return None if self.budget is None else max(self.budget.nbytes, 0)

    @cached_property
    def _resident(self) -> Resident:
        return (self.budget and self.budget.resident) or resident_of(self.request, self.view)

    @cached_property
    def _watched(self) -> dict[Loop, Watched]:
        return watched_inputs(self.view, self.around)

    @cached_property
    def warnings(self) -> list[str]:
        """The warnings that hold for every plan."""
        request, options = self.request, self.request.options
        if request.warnings is not None:
            return list(request.warnings)
        idle = advice.idle_scopes(request.graph, self.view, options.scopes, not (options.memory or request.only_keep))
        return idle + doubts(request, self.view, self.budget)

    def best(self) -> Analysis:
        """Return the plan that recomputes least, of those that meet ``memory=``."""
        found = None
        with contextlib.suppress(*[BudgetError] if self.view.bodies else []):
            found = self._plan(Effort.ALL, self._limit)
        # If the loops stopped at the budget but the step needs more room than it seemed, they go on.
        if found is None or (self.view.bodies and self._excess(found[0])):
            with contextlib.suppress(*[BudgetError] if found else []):
                further = self._plan(Effort.ALL, None)
                found = min(found or further, further, key=lambda each: self._excess(each[0]))
        assert found is not None
        best, effort = found
        # A budget may be cheaper to meet outside the loops.
        for less in list(Effort)[: effort if self._limit is not None else 0]:
            with contextlib.suppress(BudgetError):
                other = self._plan(less, self._limit, stacks_must_fit=True)[0]
                best = min(other, best, key=lambda analysis: (self._excess(analysis), analysis.report.extra_compute))
        return best

    def _excess(self, analysis: Analysis) -> int:
        return 0 if self._limit is None else max(analysis.room - self._limit, 0)

    def _plan(self, most: Effort, enough: int | None, stacks_must_fit: bool = False) -> tuple[Analysis, Effort]:
        """Return the plan in which loops recompute up to ``most`` or until the step fits in ``enough`` bytes."""
        memory, budget, problem, before = self.request.options.memory, self._limit, self.problem, self.before
        view, loops, effort = self._plan_loops(most, enough, stacks_must_fit)
        after, plan, warnings = as_it_is(view) if view.bodies else before, None, []
        unplanned = max(before.peak, after.peak)  # A scope in a loop may raise the peak.
        room = self._room_without_plan(view, after)
        wants_more = memory is not None and (budget is None or budget < max(unplanned, room))
        must_inline = not all(loop.is_placed for loop in loops)
        if wants_more or (budget is None and problem.scoped(view).recomputed):
            view = take_snapshots(view, self.unpaired)
            for run_pass in PASSES:
                view = run_pass(view)
            problem.tick()
            chosen = self._search(view, room if problem.must_hold else unplanned)
            needed = problem.room(chosen).needed
            is_better = chosen.peak < after.peak or (budget is not None and needed <= budget < room)
            if must_inline or self._follows_a_scope(chosen) or (wants_more and is_better):
                view, after, plan, room = chosen.view, chosen, self.rehearsals.gated(chosen), needed
                warnings = [] if wants_more else advice.bypassed_checkpoints(after)
        elif must_inline:
            plan = spell_out(Timeline(Schedule.of(view, view.nodes)))
        return self._report(view, after, plan, loops, warnings, room), effort

    def _room_without_plan(self, view: View, after: Timeline) -> int:
        """Return the room that the step needs as it is, if that decides anything. It always meets "100%"."""
        memory = self.request.options.memory
        if self.budget is None or memory is None or (memory.share or 0) >= 1:
            return after.peak
        is_clearly_over = self.budget.nbytes < after.peak and not self.problem.must_hold
        return after.peak if is_clearly_over else self.rehearsals.room_without_gates(view, after)

    def _plan_loops(self, most: Effort, enough: int | None, must_fit: bool) -> tuple[View, list[LoopPlan], Effort]:
        view, graph, memory = self.view, self.request.graph, self.request.options.memory
        if not view.bodies:
            return view, [], Effort.SCOPES
        # A session that has run a functional loop would not learn of the variables that are added to it.
        at_risk = not graph.building_function and any(loop.function and loop.forward for loop in loops_in(view.graph))
        in_session = [loop for loop in view.bodies if loop.function] if at_risk and private.open_sessions(graph) else []
        planner = LoopPlanner(view, self._watched, in_session)
        if memory is not None and (enough is None or enough < self.before.peak):
            planner.shrink(most, enough)
        if must_fit and planner.stacked_bytes() > (enough or 0):
            raise BudgetError("the stacks alone exceed the budget")
        return *planner.finish(memory is not None), planner.effort

    def _search(self, view: View, unplanned: int) -> Timeline:
        if self.request.options.memory is None:
            return search.follow_scopes(view, self.problem)
        if self.budget is None:
            return search.least_memory(view, self.problem)
        if self.request.options.memory.is_unchecked:
            # XLA's fusions already save much of what the cheapest copies would, so the cheapest plan seldom fits.
            small = search.least_memory(view, self.problem)
            if small.peak <= self.budget.nbytes:
                return small
        try:
            return search.least_compute(view, self.problem, self._limit or 0, unplanned)
        except search.NoFitError as error:
            whole = unsplit(error.least) if self.problem.may_split else ()
            raise budget_error(error.least, self.budget.nbytes, error.minimum, self.budget.resident, whole) from None

    def _follows_a_scope(self, chosen: Timeline) -> bool:
        """Without a budget, scopes are always followed. Any other plan must beat the plain graph."""
        recomputed = () if self.budget else self.problem.scoped(chosen.view).recomputed
        return any(buffer in recomputed for run in chosen.copies() for buffer in run.use.makes)

    def _report(
        self, view: View, after: Timeline, plan: Plan | None, loops: Sequence[LoopPlan], warnings: list[str], room: int
    ) -> Analysis:
        request, options, before = self.request, self.request.options, self.before
        # The plain peak leaves out the allocator's rounding. So does that of a plan which need not be below it.
        is_rounded = after in self.rehearsals and self._limit is not None and self._limit < before.peak
        peak = self.problem.room(after).rounded if is_rounded else after.peak
        warnings = (
            self.warnings + warnings + too_little_room(self.budget, peak, peak if view.machine.compiles else room)
        )
        readers = [] if request.is_complete else other_readers(after)
        warnings += readers if self.budget else []
        notes = [*warnings, *(self.budget.notes() if self.budget else readers)]
        report = build_report(
            view, before, after, self.problem.scoped(view).checkpoints, options.memory is not None, notes
        )
        by_device = {name: peak if nbytes == after.peak else nbytes for name, nbytes in report.peaks_by_device.items()}
        report = replace(report, peak_after=peak, peaks_by_device=by_device)
        if options.memory is not None:
            report = with_regions(report, after, self.problem.may_split and self.budget is None)
            report = with_floor(report, after, self._resident, options.memory.goal == "min")
        if view.bodies:
            cost = after.extra_cost + sum(loop.cost for loop in loops)
            report = with_loops(report, view, loops, cost / (before.schedule.forward_cost or 1.0))
        return Analysis(request.graph, view, before, after, report, plan, warnings, loops, room=room)
