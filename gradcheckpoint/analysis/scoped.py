"""Plans from scopes: which buffers the user's marks, patterns or checkpoints ask to recompute."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gradcheckpoint.analysis.view import Table, View
from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ops.facts import Kind

_REPLICA = re.compile(r"(?<![^/])replica_\d+/")  # tf.distribute puts it in the names of all replicas but the first
_LONGEST_NOISE = 32  # ops; a longer elementwise chain on one variable is the model itself


@dataclass(frozen=True)
class Scoped:
    """What the scopes decide. ``recomputed`` is an ordered set."""

    recomputed: dict[Tensor, None]
    checkpoints: dict[Tensor, str]  # each buffer that is made in one scope, with a later scope that reads it


def scope_name(mark: str) -> str:
    """Return the name of a scope as the user gave it."""
    return mark.rpartition("#")[0] or mark


def scope_label(mark: str) -> str:
    """Return a scope's name or, if it has none, its number."""
    name = scope_name(mark)
    return mark[len(name) :] if name == "scope" and mark != name else name


def match_scope(name: str, patterns: Sequence[re.Pattern[str]]) -> str | None:
    """Return the scope that the patterns give an op of this name. A nested match belongs to the outer one."""
    for replica, text in (("", name), ("".join(_REPLICA.findall(name)), _REPLICA.sub("", name))):
        matches = [match[0] for match in (pattern.match(text) for pattern in patterns) if match and match[0]]
        if matches:
            return replica + min(matches, key=len)
    return None


def find_scopes(view: View, patterns: Sequence[re.Pattern[str]], parts: Sequence[Node] = ()) -> Table[Node, str | None]:
    """Return each node's scope: its mark from ``scope()``, or else the match of a pattern with its name."""
    scopes: Table[Node, str | None] = Table(None)
    for node in (*view.nodes, *parts):
        if node.mark is not None:
            scopes[node] = node.mark
        elif patterns and node in view.forward:
            scopes[node] = match_scope(node.name, patterns)
    return scopes


def find_scoped(view: View) -> Scoped:
    """Recompute all that is made in a scope, but for what another scope reads."""
    scopes, uses = view.scopes, view.uses
    inside = [(node, scope) for node in view.nodes if (scope := scopes[node])]
    noise = _weight_noise(view) if inside else ()
    checkpoints = {}
    for node, scope in inside:
        for buffer in uses[node].reads if node in view.forward else ():
            if scopes[buffer.node] and scopes[buffer.node] != scope and buffer not in noise:
                checkpoints[buffer] = scope
    made = (buffer for node, _ in inside for buffer in uses[node].makes if buffer not in checkpoints)
    return Scoped({buffer: None for buffer in made if not view.why_kept(buffer)}, checkpoints)


def all_but_kept(view: View) -> Scoped:
    """Recompute all that may be recomputed."""
    made = (buffer for node in view.nodes for buffer in view.uses[node].makes)
    return Scoped({buffer: None for buffer in made if not view.why_kept(buffer)}, {})


def _is_handle(feed: Node) -> bool:
    """A function's variables are among its placeholders."""
    return feed.outputs[0].dtype == "resource"


def _weight_noise(view: View) -> Collection[Tensor]:
    """Return the tensors that are elementwise functions of one variable, random draws and scalars."""
    found: dict[Tensor, tuple[Node | None, int]] = {}  # its variable, and the length of the chain
    for node in view.nodes:
        if node not in view.forward:
            continue
        use, inputs = view.uses[node], view.inputs[node]
        if node.kind in (Kind.DRAW, Kind.NOISE):
            found.update(dict.fromkeys(node.outputs, (None, 0)))
        elif node.kind in (Kind.VARIABLE, Kind.CONSTANT) or (node.kind is Kind.FEED and _is_handle(node)):
            is_scalar = node.kind is Kind.CONSTANT and not node.outputs[0].shape
            found.update(dict.fromkeys(node.outputs, (None if is_scalar else node, 0)))
        elif use.alias or use.constant or node.kind in (Kind.READ, Kind.ELEMENTWISE, Kind.STEP):
            sources = inputs[:1] if use.alias and node.type != "Merge" else inputs
            sources = [tensor for tensor in sources if tensor.shape or tensor.dtype == "resource"]
            if all(tensor in found for tensor in sources):
                variables = {found[tensor][0] for tensor in sources} - {None}
                length = max((found[tensor][1] for tensor in sources), default=0) + bool(use.makes)
                if len(variables) <= 1 and length <= _LONGEST_NOISE:
                    found.update(dict.fromkeys(node.outputs, (next(iter(variables), None), length)))
    return found
