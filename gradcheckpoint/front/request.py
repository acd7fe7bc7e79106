"""What a rewrite is asked for, and what the pipeline answers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import tensorflow as tf

from gradcheckpoint.analysis.view import View
from gradcheckpoint.edit import custom_gradients
from gradcheckpoint.edit.apply import apply_plan
from gradcheckpoint.edit.journal import Journal
from gradcheckpoint.edit.loops import apply_loop_plans, attaching_functions, publish_body, tie_constants
from gradcheckpoint.errors import ConfigError
from gradcheckpoint.front.options import Options
from gradcheckpoint.ir.loops import Iteration
from gradcheckpoint.plan.loops.planner import LoopPlan
from gradcheckpoint.plan.steps import Plan
from gradcheckpoint.plan.timeline import Timeline
from gradcheckpoint.report import Report
from gradcheckpoint.tf import hooks, names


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
    is_complete: bool = False  # the host fetches nothing with a step but the targets
    whole_peak: int | None = None  # for one stage of a step: the plain peak of all stages, which a share is of
    warnings: Sequence[str] | None = None  # if the options are not the user's own, the warnings that those gave

    @property
    def graph(self) -> tf.Graph:
        return self.losses[0].graph

    @cached_property
    def listed(self) -> list[tf.Tensor]:
        """The tensors that ``keep=`` names."""
        return [names.tensor_of(self.graph, item, "keep") for item in self.options.keep]


@dataclass(frozen=True)
class Analysis:
    """A plan for a request, not yet applied. ``plan`` is None if nothing outside loops is to change."""

    graph: tf.Graph
    view: View
    before: Timeline
    after: Timeline
    report: Report
    plan: Plan | None = None
    warnings: Sequence[str] = ()
    loops: Sequence[LoopPlan] = ()
    around: Sequence[tuple[Any, tf.Operation]] = ()  # if ``graph`` is a finished body: it and its loop, and so outwards
    room: int = 0  # under a budget, the bytes that the step needs with the allocator's holes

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
        journal, version = Journal(), self.graph.version
        with attaching_functions(self.graph), journal:
            apply_loop_plans(self.graph, [plan for plan in self.loops if plan.is_placed], journal, lambda node: node.op)
            inlined = partial(apply_loop_plans, self.graph, [p for p in self.loops if not p.is_placed], journal)
            unfeedable = apply_plan(self.graph, self.plan, inlined) if self.plan else []
            if isinstance(self.view.graph, Iteration):
                tie_constants(self.view.graph.loop, version)
            for body, op in self.around:
                publish_body(body, op, journal)
        custom_gradients.rebind(self.graph)
        for plan in self.loops:
            unfeedable += plan.bypassed()
        for tensor in unfeedable:
            self.graph.prevent_feeding(tensor)
        return [] if self.around else unfeedable
