"""The cheapest set of tensors from which others can be recomputed, as a minimum cut."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from math import inf
from typing import Any, TypeVar

T = TypeVar("T", bound=Hashable)

_WANTED = ("wanted", False)


def cheapest_cover(
    wanted: Iterable[T], sources: Callable[[T], Iterable[T] | None], price: Callable[[T], float]
) -> set[T]:
    """Return the items of least total price that separate ``wanted`` from what cannot be recomputed.

    ``sources`` gives what an item is computed from, or None if it cannot be. Each wanted item must have a finite price.
    Of several such sets, the result is the one nearest to ``wanted``, which recomputes least.
    """
    # Flow runs from the wanted items back to their sources. Each item is an edge from (item, False) to (item, True).
    room: dict[Any, dict[Any, float]] = {_WANTED: {}}
    ends = set()

    def connect(start: Any, end: Any, capacity: float) -> None:
        room.setdefault(start, {})[end] = capacity
        room.setdefault(end, {}).setdefault(start, 0)

    pending: list[tuple[Any, T]] = [(_WANTED, item) for item in wanted]
    while pending:
        reader, item = pending.pop()
        if (item, True) not in room:
            connect((item, False), (item, True), price(item))
            inputs = sources(item)
            if inputs is None:
                ends.add((item, True))
            pending += [((item, True), source) for source in inputs or ()]
        connect(reader, (item, False), inf)

    while True:
        came_from: dict[Any, Any] = {_WANTED: None}
        queue = deque([_WANTED])
        while queue and queue[0] not in ends:
            point = queue.popleft()
            for other, capacity in room[point].items():
                if capacity > 0 and other not in came_from:
                    came_from[other] = point
                    queue.append(other)
        if not queue:
            return {item for item, _ in came_from.keys() - {_WANTED} if (item, True) not in came_from}
        path, point = [], queue[0]
        while point != _WANTED:
            path.append((came_from[point], point))
            point = came_from[point]
        flow = min(room[start][end] for start, end in path)
        for start, end in path:
            room[start][end] -= flow
            room[end][start] += flow
