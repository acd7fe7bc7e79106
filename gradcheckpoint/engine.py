"""The stages of a rewrite, in order: read, prepare, plan, report, edit."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import tensorflow as tf

from gradcheckpoint import microbatches
from gradcheckpoint.edit import custom_gradients
from gradcheckpoint.edit.apply import apply_plan
from gradcheckpoint.edit.loop_copies import LoopJournal
from gradcheckpoint.edit.loops import apply_loop_plans, attaching_functions, publish_body, tie_constants
from gradcheckpoint.errors import BudgetError, ConfigError, GradientError
from gradcheckpoint.graph import fed_items, hooks, loop_variables, names, pins, private
from gradcheckpoint.graph.loops import Iteration, Loop, all_loops, loops_in
from gradcheckpoint.graph.read import read
from gradcheckpoint.graph.variables import watch_variables
from gradcheckpoint.graph.view import Tensor, View
from gradcheckpoint.options import Options
from gradcheckpoint.plan import buffers, constants, keeps, needs, order, prepare, scoped, split
from gradcheckpoint.plan.choose import choose
from gradcheckpoint.plan.gates import add_gates
from gradcheckpoint.plan.loop_memory import classify_bodies
from gradcheckpoint.plan.loops import LoopPlan, LoopPlanner, keep_loop_inputs
from gradcheckpoint.plan.restack import Effort
from gradcheckpoint.plan.steps import Plan, spell_out
from gradcheckpoint.plan.timeline import Schedule, Timeline
from gradcheckpoint.progress import progress
from gradcheckpoint.report import Report, advice
from gradcheckpoint.report.build import build_report
from gradcheckpoint.report.loops import with_loops


@dataclass(frozen=True)
class Request:
    """One step to rewrite. ``targets`` are tensors and ops."""

    losses: Sequence[tf.Tensor]
    targets: Sequence[Any]
    options: Options
    differentiated: Sequence[tf.Tensor] = ()  # the tensors that the targets are gradients with respect to
    gradients: Mapping[tf.Operation, Sequence[tf.Operation]] | None = None  # variable: the ops that give its gradient
    only_keep: bool = False  # recompute all but ``options.keep``, whatever the scopes
    closed: bool = False  # the graph is a finished function, which always runs whole


@dataclass(frozen=True)
class Analysis:
    """A plan for a request, not yet applied. ``plan`` is None if nothing outside loops is to change."""

    graph: tf.Graph
    view: View
    before: Timeline
    after: Timeline
    scoped: scoped.Scoped
    report: Report
    plan: Plan | None = None
    conditions: int = 0
    warnings: Sequence[str] = field(default_factory=list)
    loops: Sequence[LoopPlan] = ()
    around: Sequence[tuple[Any, tf.Operation]] = ()  # if ``graph`` is a finished body: it and its loop, and so outwards

    @property
    def changes(self) -> bool:
        """Whether ``apply`` edits the graph."""
        return self.plan is not None or bool(self.loops)

    def apply(self) -> list[tf.Tensor]:
        """Edit the graph, and return the tensors that can no longer be fed."""
        if not self.changes:
            return []
        if any(graph.finalized for graph in (self.graph, *(op.graph for _, op in self.around))):
            raise ConfigError("the graph is finalized, so it cannot be rewritten; rewrite it before graph.finalize()")
        hooks.check_edits()
        journal, version = LoopJournal(), self.graph.version
        with attaching_functions(self.graph), journal:
            apply_loop_plans(self.graph, [plan for plan in self.loops if plan.is_placed], journal, lambda node: node.op)
            inlined = partial(apply_loop_plans, self.graph, [p for p in self.loops if not p.is_placed], journal)
            unfeedable = apply_plan(self.graph, self.view, self.plan, self.conditions, inlined) if self.plan else []
            if isinstance(self.view, Iteration):
                tie_constants(self.view.loop, version)
            for body, op in self.around:
                publish_body(body, op, journal)
        custom_gradients.rebind(self.graph)
        for plan in self.loops:
            unfeedable += plan.bypassed()
        for tensor in unfeedable:
            self.graph.prevent_feeding(tensor)
        return [] if self.around else unfeedable


def analyze_request(request: Request) -> Analysis:
    """Plan a rewrite, and leave the graph as it is."""
    with progress("planning") as tick:
        # A closed request comes at the end of a body's own trace, before its loop exists.
        around = [] if request.closed else microbatches.finished_loops(request.losses[0].graph)
        view = _read(request)
        inside = None if request.closed else microbatches.find_inside(view)
        if inside is not None:
            _check_sizes(view, request.options)
            options = request.options
            if inside.loop.function is not None:
                around.insert(0, (inside.loop.function, inside.loop.node.op))
                options = replace(options, shapes=inside.shapes(), keep=())
            request = Request(inside.losses, inside.targets, options, only_keep=request.only_keep)
            view = _read(request)
        try:
            best, effort = _analyze_view(request, view, Effort.ALL, tick)
        except BudgetError:
            if not loops_in(view):
                raise
            best = None
        if best is None:  # the loops stopped at the budget, but what lies outside them needs more room than it seemed
            best, effort = _analyze_view(request, _read(request), Effort.ALL, tick, exhausts=True)
        # A budget may be cheaper to meet outside the loops.
        has_budget = request.options.memory is not None and request.options.memory.goal is None
        for less in list(Effort)[: effort * has_budget]:
            with contextlib.suppress(BudgetError):
                other = _analyze_view(request, _read(request), less, tick, must_fit=True)[0]
                best = min(other, best, key=lambda analysis: analysis.report.extra_compute)
    if inside is not None:
        note = f"the loss and its gradients are computed inside {inside.loop.node.name}; figures are for one iteration"
        best = replace(best, report=replace(best.report, notes=(*best.report.notes, note)))
    return replace(best, around=around)


def plain_peak(request: Request) -> int:
    """Return the predicted peak of the step as it is, which takes far less time than a plan."""
    view = _read(request)
    _classify(view, request)
    return _as_it_is(view).peak


def _as_it_is(view: View) -> Timeline:
    return Timeline(Schedule.of(order.eager_order(view), view.fetches))


def _read(request: Request) -> View:
    shapes = names.sized_tensors(request.losses[0].graph, request.options.shapes)
    return read(request.losses, request.targets, shapes, request.closed)


def _analyze_view(
    request: Request,
    view: View,
    most: Effort,
    tick: Callable[[], object],
    must_fit: bool = False,
    exhausts: bool = False,
) -> tuple[Analysis, Effort]:
    """Return the analysis in which loops recompute at most ``most``, and how much they do.

    They stop when a budget seems met, unless ``exhausts`` is true.
    """
    graph, options = request.losses[0].graph, request.options
    tick()
    conditions, in_loops = _classify(view, request)
    notable = buffers.notable_size(view.nodes)
    before = _as_it_is(view)
    is_scoped = options.memory is None and not request.only_keep
    warnings = advice.idle_scopes(graph, _with_bodies(view), options.scopes, is_scoped)

    def find_scoped() -> scoped.Scoped:
        return scoped.all_but_kept(view) if request.only_keep else scoped.find_scoped(view)

    unpaired = watch_variables(view, request.gradients)
    if isinstance(view, Iteration):
        loop_variables.watch_iteration(view, request.gradients)
    budget = options.memory.budget(before.peak) if options.memory else None
    wants_more = options.memory is not None and (budget is None or budget < before.peak)
    after, plan, loops, effort = before, None, [], Effort.SCOPES
    if in_loops:
        planner = _loop_planner(request, view, in_loops)
        if wants_more or exhausts:
            planner.shrink(most, None if exhausts else budget)
        if must_fit and planner.stacked_bytes() > (budget or 0):
            raise BudgetError("the stacks alone exceed the budget")
        loops, effort = planner.finish(options.memory is not None), planner.effort
        after = _as_it_is(view)
        wants_more = wants_more or (budget is not None and budget < after.peak)  # a scope in a loop may raise the peak
    must_inline = not all(loop.is_placed for loop in loops)
    if wants_more or find_scoped().recomputed:
        prepare.snapshot(view, dict.fromkeys(unpaired))
        prepare.tie_comparisons(view)
        constants.free_constants(view)
        prepare.read_shapes_early(view, conditions)
        tick()
        chosen = choose(view, find_scoped, options.memory, budget, max(before.peak, after.peak), notable, tick)
        if must_inline or _is_worthwhile(chosen, after, wants_more, find_scoped()):
            after, plan = chosen, spell_out(view, chosen)
            add_gates(view, plan, notable)
            warnings += [] if wants_more else advice.bypassed_checkpoints(after)
    elif must_inline:
        plan = spell_out(view, Timeline(Schedule.of(view.nodes, view.fetches)))
    found = find_scoped()
    report = build_report(view, before, after, found, options.memory is not None, warnings)
    if in_loops:
        cost = max(after.cost, 0.0) + sum(loop.cost for loop in loops)
        report = with_loops(report, view, loops, cost / (before.schedule.forward_cost or 1.0))
    return Analysis(graph, view, before, after, found, report, plan, conditions, warnings, loops), effort


def _classify(view: View, request: Request) -> tuple[int, dict[Loop, int]]:
    """Fill in what the planner knows about each node. Return the needs that are conditions, and those of each loop."""
    graph, options = request.losses[0].graph, request.options
    listed = [names.tensor_of(graph, item, "keep") for item in options.keep]
    asked = _in_view(view, listed)
    split.split(view)
    if all(node.forward for node in view.nodes):
        raise GradientError(
            f"the targets need nothing but the loss {request.losses[0].name}, so there is no backward pass to rewrite. "
            "Pass the gradients or the train op as targets"
        )
    _check_sizes(view, options)
    fed_items.show_as_slices(view, asked)
    in_loops = classify_bodies(view, options.scopes, set(map(id, listed)))
    advice.check_patterns(graph, _with_bodies(view), options.scopes)
    scoped.apply_patterns(view, options.scopes)
    conditions = needs.find_needs(view, () if request.only_keep else set(asked))
    buffers.find_buffers(view)
    keeps.find_keeps(view, asked, _in_view(view, request.differentiated))
    keep_loop_inputs(view)
    _keep_loose_draws(graph, view)
    return conditions, in_loops


def _keep_loose_draws(graph: tf.Graph, view: View) -> None:
    """A session that has run does not see a new pin, so under XLA it might draw other numbers than the copy does."""
    if graph.building_function:
        return
    sessions = cache(partial(private.open_sessions, graph))
    for node in _with_bodies(view).nodes:
        if node.placed and node.forward and not node.kept and pins.has_loose_draw(node.op, sessions):
            node.kept = "a session is open, so this draw cannot be kept out of XLA's clusters, which draw other numbers"


def _check_sizes(view: View, options: Options) -> None:
    if options.memory is not None and options.memory.nbytes is not None and view.assumed:
        listed = ", ".join(f"{t.name} {t.real.shape if t.real is not None else ''}" for t in view.assumed[:20])
        raise ConfigError(f"a budget in bytes needs the size of every input. Give shapes= for {listed}")


def _with_bodies(view: View) -> View:
    """Return a view for advice on scopes, which has the ops of forward loops too."""
    groups = (
        nodes for loop in all_loops(view) if not loop.forward for nodes in (loop.body.nodes, *loop.calls.values())
    )
    inside = [node for nodes in groups for node in nodes]
    return replace(view, nodes=view.nodes + inside) if inside else view


def _loop_planner(request: Request, view: View, conditions: dict[Loop, int]) -> LoopPlanner:
    # A session that has run a functional loop would not learn of the variables that are added to it.
    graph = request.losses[0].graph
    is_at_risk = not graph.building_function and any(loop.function and loop.forward for loop in loops_in(view))
    fixed_stacks = {}
    if is_at_risk and private.open_sessions(graph):
        fixed_stacks = {loop: "a session is open" for loop in all_loops(view) if loop.function is not None}
    return LoopPlanner(view, conditions, loop_variables.watched_inputs(view, request.gradients), fixed_stacks)


def _is_worthwhile(chosen: Timeline, before: Timeline, is_planned: bool, found: scoped.Scoped) -> bool:
    """Scopes are always followed. The planner's own result must beat the plain graph."""
    if any(buffer in found.recomputed for run in chosen.copies() for buffer in run.node.makes):
        return True
    return is_planned and chosen.peak < before.peak


def _in_view(view: View, tensors: Sequence[tf.Tensor]) -> list[Tensor]:
    found = []
    for real in tensors:
        if real.op in view.inlined:
            found.append(view.inlined[real.op][0][real.value_index])
        elif real.op in view.by_op:
            found += [
                tensor for tensor in view.by_op[real.op].outputs if tensor.real is real and tensor.name == real.name
            ]
    return found
