"""The stages of a rewrite, in order: read, prepare, plan, report, edit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from gradcheckpoint.edit.apply import apply_plan
from gradcheckpoint.errors import ConfigError, GradientError
from gradcheckpoint.graph import names
from gradcheckpoint.graph.read import read
from gradcheckpoint.graph.variables import watch_variables
from gradcheckpoint.graph.view import Tensor, View
from gradcheckpoint.options import Options
from gradcheckpoint.plan import buffers, keeps, needs, order, prepare, scoped, split
from gradcheckpoint.plan.choose import choose
from gradcheckpoint.plan.gates import add_gates
from gradcheckpoint.plan.steps import Plan, spell_out
from gradcheckpoint.plan.timeline import Schedule, Timeline
from gradcheckpoint.progress import progress
from gradcheckpoint.report import Report, advice
from gradcheckpoint.report.build import build_report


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
    """A plan for a request, not yet applied. ``plan`` is None if nothing is to change."""

    graph: tf.Graph
    view: View
    before: Timeline
    after: Timeline
    scoped: scoped.Scoped
    report: Report
    plan: Plan | None = None
    conditions: int = 0
    warnings: Sequence[str] = field(default_factory=list)

    def apply(self) -> list[tf.Tensor]:
        """Edit the graph, and return the tensors that can no longer be fed."""
        if self.plan is None:
            return []
        if self.graph.finalized:
            raise ConfigError("the graph is finalized, so it cannot be rewritten; rewrite it before graph.finalize()")
        return apply_plan(self.graph, self.view, self.plan, self.conditions)


def analyze_request(request: Request) -> Analysis:
    """Plan a rewrite, and leave the graph as it is."""
    graph, options = request.losses[0].graph, request.options
    with progress("planning") as tick:
        view = read(request.losses, request.targets, names.sized_tensors(graph, options.shapes), request.closed)
        tick()
        asked = _in_view(view, [names.tensor_of(graph, item, "keep") for item in options.keep])
        conditions = _classify(view, request, asked)
        notable = buffers.notable_size(view.nodes)
        before = Timeline(Schedule.of(order.eager_order(view), view.fetches))
        warnings = advice.idle_scopes(graph, view, options.scopes, options.memory is None and not request.only_keep)

        def find_scoped() -> scoped.Scoped:
            return scoped.all_but_kept(view) if request.only_keep else scoped.find_scoped(view)

        unpaired = watch_variables(view, request.gradients)
        budget = options.memory.budget(before.peak) if options.memory else None
        wants_more = options.memory is not None and (budget is None or budget < before.peak)
        after, plan = before, None
        if wants_more or find_scoped().recomputed:
            prepare.snapshot(view, dict.fromkeys(unpaired))
            prepare.tie_comparisons(view)
            prepare.read_shapes_early(view, conditions)
            tick()
            chosen = choose(view, find_scoped, options.memory, before.peak, notable, tick)
            if _is_worthwhile(chosen, before, wants_more, find_scoped()):
                after, plan = chosen, spell_out(view, chosen)
                add_gates(view, plan, notable)
                warnings += [] if wants_more else advice.bypassed_checkpoints(after)
        found = find_scoped()
        report = build_report(view, before, after, found, options.memory is not None, warnings)
    return Analysis(graph, view, before, after, found, report, plan, conditions, warnings)


def _classify(view: View, request: Request, asked: list[Tensor]) -> int:
    """Fill in what the planner knows about each node, and return the needs that are conditions."""
    options = request.options
    split.split(view)
    if all(node.forward for node in view.nodes):
        raise GradientError(
            f"the targets need nothing but the loss {request.losses[0].name}, so there is no backward pass to rewrite. "
            "Pass the gradients or the train op as targets"
        )
    if options.memory is not None and options.memory.nbytes is not None and view.assumed:
        listed = ", ".join(f"{t.name} {t.real.shape if t.real is not None else ''}" for t in view.assumed[:20])
        raise ConfigError(f"a budget in bytes needs the size of every input. Give shapes= for {listed}")
    advice.check_patterns(request.losses[0].graph, view, options.scopes)
    scoped.apply_patterns(view, options.scopes)
    conditions = needs.find_needs(view, () if request.only_keep else set(asked))
    buffers.find_buffers(view)
    keeps.find_keeps(view, asked, _in_view(view, request.differentiated))
    return conditions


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
            found += [tensor for tensor in view.by_op[real.op].outputs if tensor.real is real]
    return found
