"""A report as one HTML page that needs no network."""

from __future__ import annotations

import json
from importlib import resources
from string import Template
from typing import Any

from plotly.offline import get_plotlyjs

from gradcheckpoint.report.data import Profile, Report
from gradcheckpoint.report.text import remarks


def render(report: Report) -> str:
    """Return the page. All of the user's text is in one JSON block, and the script shows it only as text."""
    strings: dict[str, int] = {}

    def number(text: str) -> int:
        return strings.setdefault(text, len(strings))

    def packed(profile: Profile) -> dict[str, Any]:
        """Names and reasons repeat, so each is stored once. That keeps a page of 100,000 ops quick to open."""
        tensors = [
            (number(t.name), number(str(list(t.shape))), t.bytes, number(t.reason), number(t.device), t.first, t.last)
            for t in profile.tensors
        ]
        return {"ops": [number(op) for op in profile.ops], "memory": list(profile.memory.items()), "tensors": tensors}

    fates = (("recomputed", report.recomputed), ("kept", report.kept), ("size assumed", report.unknown_sizes))
    listed = {entry.name for _, entries in fates[:2] for entry in entries}
    passing = [tensor for tensor in report.after.tensors if not tensor.is_copy and tensor.name not in listed]
    data = {
        "peaks": [report.peak_before, report.peak_after],
        "extraCompute": report.extra_compute,
        "notes": remarks(report),
        "curve": [(point.peak, point.extra_compute, point.memory) for point in report.curve],
        "profiles": [packed(report.before), packed(report.after)],
        "rows": [
            (number(entry.name), number(str(list(entry.shape))), entry.bytes, number(fate), number(entry.reason))
            for fate, entries in (("split", report.regions), *fates, ("temporary", passing))
            for entry in entries
        ],
        "strings": list(strings),
    }
    folder = resources.files("gradcheckpoint.report")
    return Template((folder / "page.html").read_text("utf-8")).substitute(
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        plotly=get_plotlyjs(),
        script=(folder / "page.js").read_text("utf-8"),
    )
