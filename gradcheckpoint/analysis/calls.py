"""A cond or a call in a loop's body stays one op. Decide whether a backward loop may run it again, whole."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gradcheckpoint.analysis.keeps import Keeps, as_op
from gradcheckpoint.analysis.view import Table, View
from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ops import rules
from gradcheckpoint.ops.facts import COMPARES, Kind
from gradcheckpoint.ops.reasons import Reason, Why

_PLUMBING = frozenset({"Decrement", "IsZero", "NoOp", "OptionalFromValue", "OptionalGetValue", "OptionalNone"})
_READS = (Kind.READ, Kind.LOOKUP)


def with_calls(body: View, calls: Mapping[Node, Sequence[Node]]) -> View:
    """Put each cond and call in the first scope that lies in it, and let it be copied if all its parts can be."""
    scopes, kept, pure = Table(None, body.scopes), Keeps(body), set()
    for node, parts in calls.items():
        if scopes[node] is None:
            scopes[node] = next(filter(None, (scopes[part] for part in parts)), None)
        if obstacle := _obstacle(body, parts):
            kept[node] = Why(Reason.IN_CALL, (node.name, obstacle[0].name), obstacle[1])
        elif not node.effect:
            pure.add(node)
            kept.pop(node, None)
    return replace(body, scopes=scopes, kept=kept, pure_calls=frozenset(pure))


def _obstacle(body: View, parts: Sequence[Node]) -> tuple[Node, Why] | None:
    """Return the first part that may not be copied, and why."""
    inside = set(parts)
    inexact: set[Tensor] = {t for part in parts for t in part.inputs if t.node not in inside and body.behind[t]}
    for part in parts:
        is_exact = not any(tensor in inexact and tensor.is_float for tensor in part.inputs)
        if not (part.kind is Kind.CONSTANT or rules.is_exact(part.kind, is_exact)):
            inexact.update(part.outputs)
        if part.type in COMPARES:
            return part, Why(Reason.CHOICE)
        is_harmless = part.kind in (Kind.CONSTANT, *_READS) or part.type in _PLUMBING
        if not is_harmless and (why := rules.obstacle(as_op(part), is_exact)):
            return part, why
        if body.scopes[part] == "":
            return part, Why(Reason.EXCLUDED)
    return next(((part, Why(Reason.READS_VARIABLE)) for part in parts if part.kind in _READS), None)
