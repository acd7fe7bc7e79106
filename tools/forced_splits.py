"""Makes the planner split small graphs, along any axis that it takes for right, so that the values can be checked."""

from __future__ import annotations

import contextlib
import math
import zlib
from collections.abc import Iterator
from unittest import mock

from gradcheckpoint.edit.pieces import loop
from gradcheckpoint.front import pipeline
from gradcheckpoint.plan import search
from gradcheckpoint.plan.regions.finder import Finder
from gradcheckpoint.plan.regions.price import Priced

_LEAST_BYTES = 256


def _any_region(finder: Finder, seed):
    options = [option for _, option in finder.options(seed) if isinstance(option, Priced)]
    options = [each for each in options if any(member.sides() for member in each.region.members.values())] or options
    pick = zlib.crc32(f"{seed.name} {len(finder._schedule.order)}".encode())  # Many graphs have the same names.
    return options[pick % len(options)] if options else _AROUND(finder, seed)


def _any_rows(priced: Priced, room: int, most_overhead: float) -> int:
    seed = priced.region.seed
    return math.ceil(seed.shape[priced.region.axis] / (2 + zlib.crc32(seed.name.encode()) % 6))


_AROUND = Finder.around


@contextlib.contextmanager
def forcing() -> Iterator[list[str]]:
    """Yield a list that gains the name of each loop over pieces that is built meanwhile."""
    built, in_pieces, follows = [], loop.in_pieces, pipeline._Planner._follows_a_scope

    def noting(node, *arguments):
        built.append(node.name)
        return in_pieces(node, *arguments)

    def is_taken(planner, plan):
        return (bool(plan.schedule.pieces) and planner.budget is None) or follows(planner, plan)

    replacements = [
        (Finder, "around", _any_region),
        (Finder, "is_worth_splitting", lambda finder, tensor, peak: tensor.nbytes >= _LEAST_BYTES),
        (Priced, "rows", _any_rows),
        (search, "_WORTH_PIECES", math.inf),
        (search, "_MOST_SIZES", 2),
        (pipeline._Planner, "_follows_a_scope", is_taken),
        (loop, "in_pieces", noting),
    ]
    with contextlib.ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        yield built
