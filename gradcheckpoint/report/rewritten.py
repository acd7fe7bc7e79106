"""The report of a graph that was rewritten before it was saved."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from gradcheckpoint.plan.timeline import Timeline
from gradcheckpoint.report.data import Entry, Report
from gradcheckpoint.report.text import counted


def report_of_rewritten(plain: Report, saved: Report, timeline: Timeline, originals: Mapping[str, str]) -> Report:
    """Join the reports of a graph without its copies and as it is. ``originals`` maps copies to what they recompute."""
    # A copy in the forward pass has only taken its original's place.
    copies = [run for run in timeline.runs if run.node.name in originals and run.node not in timeline.view.forward]
    recomputed = {
        name: Entry(name, tensor.shape, tensor.nbytes, "the saved graph has a copy of it")
        for run in copies
        for tensor in run.use.makes
        for name in [f"{originals[run.node.name]}:{tensor.index}"]
    }
    copied = {tensor.name for run in copies for tensor in run.use.makes}
    reason = "a copy, for the backward pass"
    after = dataclasses.replace(
        saved.after,
        tensors=tuple(
            dataclasses.replace(t, reason=reason, is_copy=True) if t.name in copied else t for t in saved.after.tensors
        ),
        at_peak=tuple(dataclasses.replace(e, reason=reason) if e.name in copied else e for e in saved.after.at_peak),
    )
    note = (
        f"this graph is rewritten already, with {counted(len(originals), 'copied op')}. "
        '"After" is the graph as it was saved, and "before" the same without its copies'
    )
    return dataclasses.replace(
        saved,
        peak_before=plain.peak_before,
        before=plain.before,
        after=after,
        extra_compute=sum(run.use.cost for run in copies) / (timeline.schedule.forward_cost or 1.0),
        recomputed=tuple(sorted(recomputed.values(), key=lambda entry: -entry.bytes)),
        kept=tuple(dataclasses.replace(entry, reason="the backward pass reads it") for entry in saved.kept),
        notes=(note,),
    )
