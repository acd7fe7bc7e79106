"""Describe what a plan runs in pieces, and why it leaves the tensor at its floor whole."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from gradcheckpoint.ir.graph import Tensor
from gradcheckpoint.ir.pieces import Pieces
from gradcheckpoint.ops.facts import Kind, kind_of
from gradcheckpoint.ops.reasons import Reason, Why
from gradcheckpoint.plan.regions.finder import Finder
from gradcheckpoint.plan.timeline import Timeline
from gradcheckpoint.report.data import Entry, Region, Report
from gradcheckpoint.report.reasons import in_words
from gradcheckpoint.report.text import counted


def with_regions(report: Report, plan: Timeline, is_least: bool) -> Report:
    """Add the regions of ``plan``. If it ``is_least``, also say why its largest tensor is not split."""
    loops = _by_region(plan)
    regions = sorted(map(_region, loops), key=lambda region: -region.bytes)
    repeated = [entry for each in loops for entry in _repeated(plan, each)]
    return replace(
        report,
        regions=tuple(regions),
        recomputed=tuple(sorted((*report.recomputed, *repeated), key=lambda entry: -entry.bytes)),
        unsplit=unsplit(plan) if is_least else (),
    )


def other_readers(plan: Timeline) -> list[str]:
    """Name the ops outside the step, such as metrics, that would have a split tensor made whole after all."""
    return [note for loops in _by_region(plan) for note in _other_reader(plan, loops)]


def _by_region(plan: Timeline) -> list[list[Pieces]]:
    loops: dict[Tensor, list[Pieces]] = {}
    for loop in plan.schedule.pieces:
        loops.setdefault(loop.seed, []).append(loop)
    return list(loops.values())


def unsplit(plan: Timeline) -> tuple[Entry, ...]:
    """Return the largest tensor at the peak with why it is whole, if it is large enough for that to matter."""
    finder, view = Finder(plan.schedule, thrifty=False), plan.view
    alive = (value.buffer for value in plan.alive_at(plan.time_of(plan.peak_place()[1])) if value.size)
    tensor = max(alive, key=lambda tensor: tensor.nbytes, default=None)
    if tensor is None or tensor in plan.schedule.fetched or not finder.is_worth_splitting(tensor, plan.peak):
        return ()
    if tensor.node.type in ("Pieces", "StandIn") or view.nbytes(tensor) != tensor.nbytes:
        return ()
    found = finder.around(tensor)
    why = found if isinstance(found, Why) else found.region.hindrance or Why(Reason.NO_LOWER)
    return (Entry(tensor.name, tensor.shape, tensor.nbytes, in_words(why)),)


def _region(loops: list[Pieces]) -> Region:
    first, ops = loops[0], len({member.node for loop in loops for member in loop.sweep.members})
    reason = (
        f"split along axis {first.axis} into {first.count} pieces, with {counted(ops, 'op')} in "
        f"{counted(len(loops), 'loop')}"
    )
    return Region(first.seed.name, first.seed.shape, first.seed.nbytes, reason, first.axis, first.count, ops)


def _repeated(plan: Timeline, loops: list[Pieces]) -> list[Entry]:
    runs = Counter(member.node for loop in loops for member in loop.sweep.members)
    tensors = (tensor for node, count in runs.items() if count > 1 for tensor in plan.view.uses[node].makes)
    return [Entry(tensor.name, tensor.shape, tensor.nbytes, "computed again, piece by piece") for tensor in tensors]


def _other_reader(plan: Timeline, loops: list[Pieces]) -> list[str]:
    view, seed = plan.view, loops[0].seed
    nodes = (m.node for loop in loops for m in loop.sweep.members if m.node.placed and m.node in view.forward)
    large = (tensor for node in nodes for tensor in node.outputs if tensor.nbytes >= seed.nbytes)
    for tensor in () if view.graph.closed else large:
        for op in tensor.real.consumers():
            if op not in view.graph.by_op and _may_be_fetched(op):
                return [
                    f"{op.name} reads {tensor.name}, and is no part of the targets. A step that fetches it too makes "
                    "that tensor whole, and needs more memory than planned. If you fetch it, add it to the targets"
                ]
    return []


def _may_be_fetched(op: Any) -> bool:
    """Return whether a step might run this reader for a tensor's values."""
    # tf.custom_gradient, which tf.nn.silu uses, leaves an Identity that it does not return beside its IdentityN.
    is_left_over = op.type == "Identity" and any(other.type == "IdentityN" for other in op.inputs[0].consumers())
    return not is_left_over and "gradients" not in op.name and kind_of(op.type) is not Kind.SHAPE
