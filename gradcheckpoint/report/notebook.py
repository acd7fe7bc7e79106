"""A report as a notebook shows it: small, and with no script, so that it survives saving and sharing."""

from __future__ import annotations

from html import escape
from typing import TYPE_CHECKING

from gradcheckpoint.report import text
from gradcheckpoint.report.grouping import by_name_scope, total
from gradcheckpoint.sizes import format_bytes

if TYPE_CHECKING:
    from gradcheckpoint.report.data import Profile, Report

_GROUPS = 10
_ROWS = 5
_BAR = "display:inline-block;height:1em;vertical-align:middle"


def render(report: Report) -> str:
    """Return an HTML fragment with the two peaks, and what is alive at each."""
    highest = max(report.peak_before, report.peak_after, 1)
    parts = [f"<p><b>{escape(text.headline(report))}</b></p>"]
    for label, peak, colour in (("before", report.peak_before, "#8a94a3"), ("after", report.peak_after, "#2a78d6")):
        bar = f"{_BAR};background:{colour};width:{60 * peak / highest:.1f}%"
        parts.append(f'<div><span style="{bar}"></span> {format_bytes(peak)} {label}</div>')
    parts += [f"<p>Note: {escape(note)}</p>" for note in text.remarks(report)]
    parts += [f"<p>{escape(f'{r.name} {list(r.shape)}: {r.reason}')}</p>" for r in report.regions[:_ROWS]]
    parts += [_at_peak("before", report.before, ""), _at_peak("after", report.after, " open")]
    return f"<div>{''.join(parts)}</div>"


def _at_peak(label: str, profile: Profile, state: str) -> str:
    groups = by_name_scope(profile.at_peak)
    rows = []
    for scope, entries in groups[:_GROUPS]:
        rows.append(_row("th", format_bytes(total(entries)), scope, "", text.counted(len(entries), "tensor")))
        rows += [_row("td", format_bytes(e.bytes), e.name, str(list(e.shape)), e.reason) for e in entries[:_ROWS]]
    if rest := [entry for _, entries in groups[_GROUPS:] for entry in entries]:
        rows.append(_row("th", format_bytes(total(rest)), text.counted(len(groups) - _GROUPS, "more scope"), "", ""))
    return f"<details{state}><summary>Alive at the peak {label}</summary><table>{''.join(rows)}</table></details>"


def _row(tag: str, *cells: str) -> str:
    return "<tr>" + "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"
