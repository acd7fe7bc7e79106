"""Make a report from the simulated timelines."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from gradcheckpoint.analysis.scoped import scope_label
from gradcheckpoint.analysis.view import View
from gradcheckpoint.errors import BudgetError
from gradcheckpoint.ir.graph import ASSUMED_SIZE, Tensor
from gradcheckpoint.ops.reasons import Reason, Why
from gradcheckpoint.plan.timeline import Timeline
from gradcheckpoint.report.data import Entry, Report
from gradcheckpoint.report.profile import build_profile, is_held
from gradcheckpoint.report.reasons import in_words
from gradcheckpoint.sizes import format_bytes


def build_report(
    view: View,
    before: Timeline,
    after: Timeline,
    checkpoints: Mapping[Tensor, str],
    is_planned: bool,
    notes: Sequence[str],
) -> Report:
    """Describe the plan ``after``. ``is_planned`` says whether ``memory=`` had a say in it."""
    recomputed, kept, reason_kept = [], [], partial(_reason_kept, view, checkpoints, is_planned)
    for buffer, (original, *copies) in after.values.items():
        times = sum(bool(copy.readers) for copy in copies)
        if times:
            scope = view.scopes[buffer.node]
            reason = f"in scope {scope_label(scope)}" if scope else "dropped to save memory"
            recomputed.append((buffer, reason + (f", {times} times" if times > 1 else "")))
        if is_held(after.view, original):
            kept.append((buffer, reason_kept(buffer)))
    assumed = f"an input; unknown sizes are taken as {ASSUMED_SIZE}, unless shapes= gives them"
    unknown = [(t, assumed) for t in view.graph.assumed]
    unknown += [(t, "its size cannot be inferred") for t in view.graph.unknown]
    plain = build_profile(before, lambda buffer: "the backward pass reads it")
    planned = plain if after is before else build_profile(after, reason_kept)
    return Report(
        peak_before=before.peak,
        peak_after=after.peak,
        peaks_by_device={name: int(after.memory[row].max()) for name, row in after.schedule.devices.items()},
        extra_compute=after.extra_compute,
        recomputed=_entries(view, recomputed),
        kept=_entries(view, kept),
        before=plain,
        after=planned,
        unknown_sizes=_entries(view, unknown),
        notes=tuple(notes),
    )


def budget_error(least: Timeline, budget: int, minimum: int) -> BudgetError:
    """Say that no plan fits in ``budget``, and what is alive at the peak of ``least``, which would meet ``minimum``."""
    device, slot = least.peak_place()
    values = [value for value in least.alive_at(least.time_of(slot)) if least.device(value.buffer.node) == device]
    lines = []
    for value in sorted(values, key=lambda value: -value.size)[:8]:
        why = Why(Reason.FETCHED) if value.fetched else least.view.why_kept(value.buffer)
        reason = in_words(why) if why else "is in use or a checkpoint"
        lines.append(f"\n  {format_bytes(value.size):>10}  {value.buffer.name}: {reason}")
    return BudgetError(
        f"no plan fits in {format_bytes(budget)}: the least budget that can be met is {format_bytes(minimum)} "
        f"(memory={minimum}). Ask for that, or use a smaller batch. The largest of the {len(values)} tensors that are "
        f"alive at that plan's peak:{''.join(lines)}",
        minimum,
    )


def _reason_kept(view: View, checkpoints: Mapping[Tensor, str], is_planned: bool, buffer: Tensor) -> str:
    """Return why the forward pass's own computation of ``buffer`` is held for the backward pass."""
    why = view.why_kept(buffer)
    if why is None and buffer in checkpoints:
        why = Why(Reason.CHECKPOINT, (scope_label(checkpoints[buffer]),))
    return in_words(why or Why(Reason.CHECKPOINT_OR_CHEAPER if is_planned else Reason.OUTSIDE_SCOPES))


def _entries(view: View, pairs: Iterable[tuple[Tensor, str]]) -> tuple[Entry, ...]:
    entries = [Entry(tensor.name, tensor.shape, view.nbytes(tensor), reason) for tensor, reason in pairs]
    return tuple(sorted(entries, key=lambda entry: -entry.bytes))
