"""The curve of budget against compute: the same step, planned for several budgets."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from gradcheckpoint.cli.step import Step
from gradcheckpoint.errors import BudgetError
from gradcheckpoint.report.data import CurvePoint, Report

# Each point is a search of its own, so a larger graph gets fewer: (most ops, goals, budgets).
_EFFORT = ((15_000, ("min", "auto"), 4), (50_000, ("min", "auto"), 1), (float("inf"), ("auto",), 0))


def find_curve(step: Step, plain_peak: int, ops: int, known: Mapping[object, Report]) -> tuple[CurvePoint, ...]:
    """Return the plans that no other beats in both memory and compute, by rising peak.

    ``known`` has the reports that were made already, by their value of ``memory``.
    """

    def planned(memory: str) -> CurvePoint:
        report = known.get(memory) or step.analyze(memory).report
        return CurvePoint(memory, report.peak_after, report.extra_compute)

    goals, budgets = next((goals, budgets) for most, goals, budgets in _EFFORT if ops <= most)
    points = [CurvePoint("100%", plain_peak, 0.0), *map(planned, goals)]
    least = max(point.peak for point in points[1:]) / plain_peak if plain_peak else 1.0
    shares = {round(100 * least ** (number / (budgets + 1))) for number in range(1, budgets + 1)}
    for share in sorted(shares - {0, 100}):
        with contextlib.suppress(BudgetError):  # within the margin of the least peak
            points.append(planned(f"{share}%"))
    front: list[CurvePoint] = []
    for point in sorted(points, key=lambda point: (point.peak, point.extra_compute)):
        if not front or point.extra_compute < front[-1].extra_compute:
            front.append(point)
    return tuple(front if points[0] in front else [*front, points[0]])
