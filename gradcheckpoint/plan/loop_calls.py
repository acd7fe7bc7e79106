"""A cond or a call in a loop's body stays one op. Decide whether a backward loop may run it again, whole."""

from __future__ import annotations

import re
from collections.abc import Sequence

from gradcheckpoint.graph.facts import COMPARES, PURE, Kind
from gradcheckpoint.graph.loops import Loop
from gradcheckpoint.graph.view import Node, Tensor, View
from gradcheckpoint.plan import buffers, keeps, scoped

_PLUMBING = frozenset({"Decrement", "IsZero", "NoOp", "OptionalFromValue", "OptionalGetValue", "OptionalNone"})
_READS = (Kind.READ, Kind.LOOKUP)
_EXACT = frozenset({Kind.ALIAS, Kind.CONSTANT, Kind.ELEMENTWISE, Kind.NOISE, Kind.STEP})


def classify_calls(loop: Loop, patterns: Sequence[re.Pattern[str]]) -> None:
    """Put each cond and call in the first scope that lies in it, and let it be copied if all its parts can be."""
    for node, parts in loop.calls.items():
        for part in parts:
            part.forward = True
            buffers.describe(part)
        scoped.apply_patterns(View(parts, [], [], []), patterns)
        if node.scope is None:
            node.scope = next(filter(None, (part.scope for part in parts)), None)
        obstacle = _obstacle(parts)
        if obstacle is not None:
            node.kept = f"made by {node.name}, which is recomputed whole or not at all, and {obstacle}"
        elif not node.effect:
            node.kind, node.kept = Kind.LIGHT, None


def _obstacle(parts: Sequence[Node]) -> str | None:
    inside = set(parts)
    inexact: set[Tensor] = {t for part in parts for t in part.inputs if t.node not in inside and t.buffers}
    for part in parts:
        is_exact = not any(tensor in inexact and tensor.is_float for tensor in part.inputs)
        if not is_exact or part.kind not in _EXACT:
            inexact.update(part.outputs)
        truncates = part.type == "Cast" and not part.outputs[0].is_float
        if (
            part.type in COMPARES
            or part.kind is Kind.CHOICE
            or (not is_exact and (truncates or part.kind is Kind.STEP))
        ):
            return f"{part.name} makes a choice that rounding could change"
        if part.kind is Kind.DRAW:
            return f"{part.name} {keeps.DRAWN}"
        if not (part.kind in PURE or part.kind in (Kind.CONSTANT, *_READS) or part.type in _PLUMBING):
            return f"{part.name} is not known to be safe to repeat"
        if part.scope == "":
            return f"{part.name} is {keeps.EXCLUDED}"
    return next((f"{part.name} reads a variable" for part in parts if part.kind in _READS), None)
