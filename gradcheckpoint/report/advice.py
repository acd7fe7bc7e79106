"""Warnings about scopes that do not do what their author meant."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain

import tensorflow as tf

from gradcheckpoint.analysis.scoped import match_scope, scope_name
from gradcheckpoint.analysis.view import View
from gradcheckpoint.errors import ConfigError
from gradcheckpoint.ops.reasons import Reason, Why
from gradcheckpoint.plan.timeline import Run, Timeline
from gradcheckpoint.tf import marks


def check_patterns(graph: tf.Graph, view: View, patterns: Sequence[re.Pattern[str]]) -> None:
    """Raise ``ConfigError`` for a pattern that matches no op."""
    for pattern in patterns:
        names = chain(view.nodes, (node for node, _ in view.forward_nodes()))
        if any(match_scope(node.name, [pattern]) for node in names):
            continue
        if not any(match_scope(op.name, [pattern]) for op in graph.get_operations()):
            common = Counter(node.name.rpartition("/")[0] or node.name for node, _ in view.forward_nodes())
            examples = ", ".join(repr(name) for name, _ in common.most_common(3))
            raise ConfigError(
                f"scopes={pattern.pattern!r} matches the start of no op's name. Names here start with {examples}"
            )


def idle_scopes(graph: tf.Graph, view: View, patterns: Sequence[re.Pattern[str]], required: bool) -> list[str]:
    """Return a warning for the scopes that the loss does not need, and for there being none if one is ``required``."""
    on_path = {scope for _, scope in view.forward_nodes() if scope}
    off_path: dict[str, None] = {}
    for op in graph.get_operations():
        if op in view.graph.by_op or not op.inputs:
            continue
        # With several losses in a graph, each has scopes of its own. Only a scope next to this loss is suspect.
        sources = (view.graph.by_op.get(tensor.op) for tensor in op.inputs)
        if not on_path or any(
            node and node in view.forward and any(view.behind[t] for t in node.outputs) for node in sources
        ):
            mark = marks.read(op, marks.SCOPE) or match_scope(op.name, patterns)
            if mark and mark not in on_path:
                off_path[scope_name(mark)] = None
    if off_path:
        names = ", ".join(list(off_path)[:5]) + (f" and {len(off_path) - 5} more" if len(off_path) > 5 else "")
        subject = "a scope without a name" if names == "scope" else f"scope {names}"
        return [f"{subject} is not on the gradient's path, so it saves nothing"]
    if required and not on_path:
        return ['no scope lies on the gradient\'s path, so nothing is recomputed. Add scopes, or pass memory="auto"']
    return []


def bypassed_checkpoints(plan: Timeline) -> list[str]:
    """Return a warning if one burst of copies runs past many checkpoints, as when an LSTM's ``c`` is not one."""
    bursts: dict[float, list[Run]] = {}
    for run in plan.copies():
        bursts.setdefault(run.time // 1, []).append(run)
    burst = max(bursts.values(), key=len, default=[])
    spans = [plan.values[value.buffer][0] for run in burst for value in run.makes if value.buffer.is_float]
    if not spans:
        return []
    sources = {value.buffer for run in burst for value in run.reads if not value.run.is_copy}
    first = min(value.run.time for value in spans)
    asked = Why(Reason.ASKED), Why(Reason.EXCLUDED)
    chosen = [b for b in sources if plan.view.kept.get(b) in asked and plan.values[b][0].run.time > first]
    if len(chosen) < 3 or 2 * len(burst) < len(plan.copies()):
        return []
    checkpoint = sorted(chosen, key=lambda buffer: plan.values[buffer][0].run.time)[len(chosen) // 2]
    time = plan.values[checkpoint][0].run.time
    crossing = [value for value in spans if value.run.time < time < value.end]
    if not crossing:
        return []
    culprit = max(crossing, key=lambda value: (value.size, value.run.time)).buffer
    return [
        f"{culprit.name} carries state past the checkpoint {checkpoint.name}, so {len(chosen)} segments are recomputed "
        "at once and their tensors are still kept together. Make it a checkpoint too, or give each segment a scope"
    ]
