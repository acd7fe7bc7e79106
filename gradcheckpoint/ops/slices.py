"""Read the masks of a ``StridedSlice`` or of its gradient, for their axis rules."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from gradcheckpoint.ops.axes import Call, Dim, Label, Size, Step

_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


class Strided(NamedTuple):
    """The axes of a slice. Those of the tensor that is sliced are labelled with their numbers."""

    labels: list[Label]
    untouched: list[Label]  # the axes that the slice takes whole
    sizes: dict[Label, Size]  # of the others


def strided(call: Call, rank: int) -> Strided | None:
    """Return the axes of a slice of a tensor with ``rank`` axes, or None if its strides may vary."""
    strides = call.fixed(3)
    if strides is None:
        return None
    masks = [call.attribute(name) for name in _MASKS]
    entries = [[bool(mask >> entry & 1) for mask in masks] for entry in range(len(strides))]
    named = sum(not (is_ellipsis or is_new) for _, _, is_ellipsis, is_new, _ in entries)
    found, axis = Strided([], [], {}), 0

    def take_whole(count: int) -> None:
        found.labels.extend(range(axis, axis + count))
        found.untouched.extend(range(axis, axis + count))

    for entry, (from_start, to_end, is_ellipsis, is_new, is_dropped) in enumerate(entries):
        if is_ellipsis:
            take_whole(rank - named)
        elif is_new or not is_dropped:
            if is_new or not (from_start and to_end and strides[entry] == 1):
                found.labels.append(("sliced", entry))
                length = partial(_length, axis, entry, strides[entry], from_start, to_end)
                found.sizes["sliced", entry] = (lambda step: 1) if is_new else length
            else:
                take_whole(1)
        axis += rank - named if is_ellipsis else not is_new
    take_whole(rank - axis)
    return found


def _length(axis: int, entry: int, stride: int, from_start: bool, to_end: bool, step: Step) -> Dim:
    dim = step.dims(0)[axis]
    low, high = (0, dim) if stride > 0 else (-1, dim - 1)

    def bound(slot: int) -> Dim:
        given = step.values(slot)[entry]
        is_negative = -step.maximum(step.minimum(given, 0), -1)
        return step.minimum(step.maximum(given + is_negative * dim, low), high)

    first, last = (low, high) if stride > 0 else (high, low)
    span = (last if to_end else bound(2)) - (first if from_start else bound(1))
    return step.maximum(-(-span // stride), 0)
