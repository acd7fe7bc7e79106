"""A plan is made for the side of each cond that allocates more. Check what it takes if the other sides run."""

from __future__ import annotations

import numpy as np

from gradcheckpoint.plan.timeline import Timeline


def excess_on_other_sides(timeline: Timeline) -> int:
    """Return by how many bytes the peak may then rise. Nothing is recomputed on those sides."""
    view = timeline.view
    if not view.conditions:
        return 0
    planned, others = (np.zeros((len(timeline.memory), timeline.memory.shape[1] + 1), np.int64) for _ in range(2))

    def add(side: np.ndarray, device: int, first: int, end: float, nbytes: int) -> None:
        side[device, first] += nbytes
        side[device, timeline.slot(end) + 1] -= nbytes

    for slot, run in enumerate(timeline.runs):
        device, is_in_branch = timeline.device(run.node), view.needs[run.node] & view.conditions
        for value in run.makes if run.alive else ():
            end = max([value.end, *(reader.time for reader in value.readers)])
            if is_in_branch and value.size:
                add(planned, device, slot, value.end, value.size)
            elif is_in_branch:
                add(others, device, slot, end, view.nbytes(value.buffer))
            elif end > value.end:  # The other side reads it for longer.
                add(others, device, timeline.slot(value.end) + 1, end, value.size)
    more = np.cumsum(others - planned, axis=1)[:, :-1]
    return max(int((timeline.memory + more).max()) - timeline.peak, 0)
