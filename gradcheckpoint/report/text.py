"""A report as text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gradcheckpoint.sizes import format_bytes

if TYPE_CHECKING:
    from gradcheckpoint.report.data import Entry, Report

_ROWS = 8


def headline(report: Report) -> str:
    """Return the peaks and the extra compute in one line."""
    share = f" ({report.peak_after / report.peak_before:.0%})" if report.peak_before else ""
    return (
        f"predicted peak {format_bytes(report.peak_before)} -> {format_bytes(report.peak_after)}{share}, "
        f"for {report.extra_compute:.2f} more forward passes"
    )


def render(report: Report) -> str:
    """Return the headline, and the largest tensors of each sort."""
    lines = [headline(report)]
    if len(report.peaks_by_device) > 1:
        lines += [f"  {device}: {format_bytes(peak)}" for device, peak in report.peaks_by_device.items()]
    for title, entries in (
        ("recomputed", report.recomputed),
        ("kept", report.kept),
        ("of unknown size", report.unknown_sizes),
    ):
        if entries:
            total = format_bytes(sum(entry.bytes for entry in entries))
            lines += [f"{len(entries)} tensor{'s' * (len(entries) != 1)} {title}, {total}", *_rows(entries)]
    return "\n".join(lines + [f"note: {note}" for note in report.notes])


def _rows(entries: Sequence[Entry]) -> list[str]:
    rows = [f"  {format_bytes(e.bytes):>10}  {e.name} {list(e.shape)}: {e.reason}" for e in entries[:_ROWS]]
    if len(entries) > _ROWS:
        rows.append(f"  {format_bytes(sum(e.bytes for e in entries[_ROWS:])):>10}  in {len(entries) - _ROWS} more")
    return rows
