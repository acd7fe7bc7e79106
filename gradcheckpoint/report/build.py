"""Make a report from the simulated timelines."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gradcheckpoint.graph.shapes import ASSUMED_SIZE
from gradcheckpoint.graph.view import Tensor, View
from gradcheckpoint.plan.keeps import why_kept
from gradcheckpoint.plan.scoped import Scoped
from gradcheckpoint.plan.timeline import Timeline
from gradcheckpoint.report.advice import scope_label
from gradcheckpoint.report.data import Entry, Report
from gradcheckpoint.report.profile import build_profile, is_held


def build_report(
    view: View, before: Timeline, after: Timeline, scoped: Scoped, is_planned: bool, notes: Sequence[str]
) -> Report:
    """Describe the plan ``after``. ``is_planned`` says whether ``memory=`` had a say in it."""
    recomputed, kept = [], []
    for buffer, (original, *copies) in after.values.items():
        times = sum(bool(copy.readers) for copy in copies)
        if times:
            reason = f"in scope {scope_label(buffer.node.scope)}" if buffer.node.scope else "dropped to save memory"
            recomputed.append((buffer, reason + (f", {times} times" if times > 1 else "")))
        if is_held(original):
            kept.append((buffer, reason_kept(buffer, scoped, is_planned)))
    assumed = f"an input; unknown sizes are taken as {ASSUMED_SIZE}, unless shapes= gives them"
    unknown = [(t, assumed) for t in view.assumed] + [(t, "its size cannot be inferred") for t in view.unknown]
    plain = build_profile(before, lambda buffer: "the backward pass reads it")
    planned = plain if after is before else build_profile(after, lambda buffer: reason_kept(buffer, scoped, is_planned))
    return Report(
        peak_before=before.peak,
        peak_after=after.peak,
        peaks_by_device={name: int(after.memory[row].max()) for name, row in after.schedule.devices.items()},
        extra_compute=after.extra_compute,
        recomputed=_entries(recomputed),
        kept=_entries(kept),
        before=plain,
        after=planned,
        unknown_sizes=_entries(unknown),
        notes=tuple(notes),
    )


def reason_kept(buffer: Tensor, scoped: Scoped, is_planned: bool) -> str:
    """Return why the forward pass's own computation of ``buffer`` is held for the backward pass."""
    reason = why_kept(buffer)
    if reason is None and buffer in scoped.checkpoints:
        reason = f"a checkpoint, read by scope {scope_label(scoped.checkpoints[buffer])}"
    return reason or (
        "a checkpoint, or cheaper to hold than to recompute" if is_planned else "made outside every scope"
    )


def _entries(pairs: Iterable[tuple[Tensor, str]]) -> tuple[Entry, ...]:
    entries = [Entry(tensor.name, tensor.shape, tensor.nbytes, reason) for tensor, reason in pairs]
    return tuple(sorted(entries, key=lambda entry: -entry.bytes))
