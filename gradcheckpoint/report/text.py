"""A report as text."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING

from gradcheckpoint.report.grouping import by_name_scope, total
from gradcheckpoint.sizes import format_bytes

if TYPE_CHECKING:
    from gradcheckpoint.report.data import Entry, Profile, Report

_ROWS = 8
_GROUPS = 6
_GROUP_ROWS = 3
_FLOOR_ROWS = 3


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def headline(report: Report) -> str:
    """Return the peaks and the extra compute in one line."""
    share = f" ({report.peak_after / report.peak_before:.0%})" if report.peak_before else ""
    return (
        f"predicted peak {format_bytes(report.peak_before)} -> {format_bytes(report.peak_after)}{share}, "
        f"for {report.extra_compute:.2f} more forward passes"
    )


def render(report: Report) -> str:
    """Return the headline, and the largest tensors of each sort."""
    lines = _top(report)
    for title, entries in _sorts(report):
        lines += [_tally(title, entries), *_rows(entries, _ROWS, "  ")]
    lines += [*floor_rows(report.floor), *(f"  {line}" for line in report.floor_lines)]
    lines += map(unsplit_in_words, report.unsplit)
    return "\n".join(lines + [f"note: {note}" for note in report.notes])


def render_peaks(report: Report) -> str:
    """Return the headline, and what is alive at each peak by name scope."""
    lines = _top(report) + [_tally(title, entries) for title, entries in _sorts(report)]
    if report.before == report.after:
        lines += _at_peak("the peak", report.after)
    else:
        lines += _at_peak("the peak before", report.before) + _at_peak("the peak after", report.after)
    if report.regions:
        lines += ["", "what runs in pieces", *_rows(report.regions, _ROWS, "")]
    lines += [""] * bool(report.floor) + floor_rows(report.floor) + [*map(unsplit_in_words, report.unsplit)]
    if report.unknown_sizes:
        lines += ["", "sizes that were assumed", *_rows(report.unknown_sizes, _ROWS, "")]
    return "\n".join(lines + [""] * bool(report.notes) + [f"note: {note}" for note in report.notes])


def remarks(report: Report) -> list[str]:
    """Return the notes, and a sentence on each of the largest parts of the floor."""
    parts = (f"{format_bytes(e.bytes)} of {e.name} are on the device at the peak. {e.reason}." for e in report.floor)
    return [*report.notes, *islice(parts, _FLOOR_ROWS), *map(unsplit_in_words, report.unsplit)]


def unsplit_in_words(entry: Entry) -> str:
    return f"{entry.name} {list(entry.shape)} takes {format_bytes(entry.bytes)}, and is not split: {entry.reason}."


def floor_rows(floor: Sequence[Entry]) -> list[str]:
    """Return a heading and a row for each of the largest parts of a floor, or nothing if it has none."""
    rows = [f"  {format_bytes(entry.bytes):>10}  {entry.name}. {entry.reason}." for entry in floor[:_FLOOR_ROWS]]
    return ["what takes the most at the peak, and what would lower it:", *rows] if rows else []


def _top(report: Report) -> list[str]:
    devices = report.peaks_by_device if len(report.peaks_by_device) > 1 else {}
    return [headline(report), *(f"  {device}: {format_bytes(peak)}" for device, peak in devices.items())]


def _sorts(report: Report) -> list[tuple[str, Sequence[Entry]]]:
    sorts = (
        ("split", report.regions),
        ("recomputed", report.recomputed),
        ("kept", report.kept),
        ("of unknown size", report.unknown_sizes),
    )
    return [(title, entries) for title, entries in sorts if entries]


def _tally(title: str, entries: Sequence[Entry]) -> str:
    return f"{counted(len(entries), 'tensor')} {title}, {format_bytes(total(entries))}"


def _at_peak(title: str, profile: Profile) -> list[str]:
    lines = ["", f"alive at {title}, while {profile.ops[profile.peak_at]} runs"]
    groups = by_name_scope(profile.at_peak)
    rows = max(_GROUP_ROWS, _ROWS // max(len(groups), 1))
    for scope, entries in groups[:_GROUPS]:
        lines.append(f"{format_bytes(total(entries)):>10}  {scope}, {counted(len(entries), 'tensor')}")
        lines += _rows(entries, rows, "    ")
    if rest := groups[_GROUPS:]:
        size = format_bytes(sum(total(entries) for _, entries in rest))
        lines.append(f"{size:>10}  in {counted(len(rest), 'more name scope')}")
    return lines


def _rows(entries: Sequence[Entry], most: int, indent: str) -> list[str]:
    rows = [f"{indent}{format_bytes(e.bytes):>10}  {e.name} {list(e.shape)}: {e.reason}" for e in entries[:most]]
    if len(entries) > most:
        rows.append(f"{indent}{format_bytes(total(entries[most:])):>10}  in {len(entries) - most} more")
    return rows
