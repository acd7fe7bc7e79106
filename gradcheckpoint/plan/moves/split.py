"""Run the ops around the largest tensors in pieces, so that those tensors are never there whole."""

from __future__ import annotations

from collections.abc import Sequence

from gradcheckpoint.errors import CycleError
from gradcheckpoint.plan.moves.move import Move, Problem
from gradcheckpoint.plan.order import lean_order
from gradcheckpoint.plan.regions.finder import Finder
from gradcheckpoint.plan.regions.price import Priced
from gradcheckpoint.plan.regions.write import write_regions
from gradcheckpoint.plan.timeline import Schedule


class Split(Move[Schedule]):
    """Writes each of some regions as loops over its pieces. To the rest of the search, such a loop is one op."""

    def __init__(self, schedule: Schedule, problem: Problem, finder: Finder, regions: Sequence[Priced]) -> None:
        super().__init__(schedule, problem)
        self._finder, self.regions = finder, regions

    def rows(self, limit: int | None) -> dict[Priced, int]:
        """Return the rows in a piece of each region, if a piece may work in ``limit`` bytes."""
        return {region: region.rows(limit or 0, self._finder.most_overhead) for region in self.regions}

    def saving(self) -> int:
        return max(region.floor() - region.memory(rows, with_sums=False) for region, rows in self.rows(None).items())

    def cost(self) -> float:
        return sum(region.cost(rows) for region, rows in self.rows(None).items())

    def make(self, limit: int | None) -> Schedule | None:
        """Take the fewest pieces that each work in ``limit`` bytes. None asks for the smallest that are quick."""
        rows = list(self.rows(limit).items())
        while rows:
            try:
                view = write_regions(self.schedule.view, dict(rows), may_recompute=not self._finder.thrifty)
            except CycleError:  # The loops of two regions each need a result of the other.
                del rows[len(rows) // 2 :]
            else:
                return Schedule.of(view, lean_order(view))
        return None
