"""Add what loops recompute to a report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gradcheckpoint.analysis.scoped import scope_label
from gradcheckpoint.analysis.view import View
from gradcheckpoint.ir.loops import loops_in
from gradcheckpoint.plan.loops.planner import LoopPlan
from gradcheckpoint.report.data import Entry, Report


def with_loops(report: Report, view: View, plans: Sequence[LoopPlan], extra_compute: float) -> Report:
    """Return ``report`` with the stacks that ``plans`` drop, each as one tensor with a row for each iteration."""
    recomputed = list(report.recomputed)
    for plan in (plan for outermost in plans for plan in outermost.nest()):
        for value, nbytes in plan.saved:
            scope = next(filter(None, (plan.body.scopes[buffer.node] for buffer in plan.body.behind[value])), None)
            reason = f"in scope {scope_label(scope)}" if scope else "dropped to save memory"
            where = f"{reason}, in each iteration of {plan.loop.node.name}"
            recomputed.append(Entry(plan.loop.name_of(value), (*plan.trips, *value.shape), nbytes, where))
    outputs = (t for loop in loops_in(view.graph) for t in (*loop.node.outputs, *view.loops.added[loop.node]))
    empty = {tensor.name for tensor in outputs if not view.nbytes(tensor)}
    return replace(
        report,
        extra_compute=extra_compute,
        recomputed=tuple(sorted(recomputed, key=lambda entry: -entry.bytes)),
        kept=tuple(entry for entry in report.kept if entry.bytes or entry.name not in empty),
    )
