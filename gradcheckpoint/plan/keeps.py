"""Decide what may never be recomputed, and record why."""

from __future__ import annotations

from collections.abc import Iterable

from gradcheckpoint.graph import facts
from gradcheckpoint.graph.facts import COPYABLE, Kind
from gradcheckpoint.graph.view import Node, Tensor, View, readers_of

DRAWN = "holds a random draw that cannot be replayed"
EXCLUDED = "made under exclude_scope()"
ASKED = "listed in keep="
_MOST_KEPT = 0.9999  # nearer to 1, the sum with a uniform draw might round to 2

_REASONS = {
    Kind.CHOICE: "a discrete choice, which rounding could change",
    Kind.DRAW: DRAWN,
    Kind.FEED: "may be fed",
    Kind.LOOP: "made by a loop",
}


def find_keeps(view: View, asked: Iterable[Tensor], differentiated: Iterable[Tensor]) -> None:
    """Set ``kept`` on the forward nodes that cannot be copied and on the buffers that must not be."""
    exact: set[Tensor] = set()  # buffers that every computation gives bit for bit
    for node in view.nodes:
        if not node.forward:
            continue
        is_exact = all(buffer in exact or not buffer.is_float for buffer in node.reads)
        if node.kind is Kind.DRAW or facts.is_exact(node.kind, is_exact):
            exact.update(node.makes)
        node.kept = _reason(node, is_exact)
        if node.scope == "":
            keep(node.outputs, EXCLUDED)
        if node.type == "CropAndResize":
            keep(node.inputs[1:2], "rounding could move a box over the edge of the image")
    keep(asked, ASKED)
    keep(differentiated, "a gradient is taken with respect to it")
    keep([*view.losses, *view.fetches], "is fetched")
    _keep_smallest_after_draws(view)


def keep(tensors: Iterable[Tensor], reason: str) -> None:
    """Keep ``tensors``, and the buffers that they point into."""
    for tensor in tensors:
        for kept in (tensor, *tensor.buffers):
            kept.kept = kept.kept or reason


def why_kept(buffer: Tensor) -> str | None:
    """Return why a buffer is never recomputed, or None if it may be."""
    return buffer.kept or buffer.node.kept or (None if buffer.node.forward else "part of the backward pass")


def jumps(node: Node) -> bool:
    """Return whether a rounding error in a float input can change the node's result by more than rounding."""
    takes_float, gives_float = (any(tensor.is_float for tensor in side[:1]) for side in (node.inputs, node.outputs))
    return facts.jumps(node.type, takes_float, gives_float)


def is_mask(tensor: Tensor) -> bool:
    """Return whether ``tensor`` holds only zeros and ones, as RETURNN's ``floor(keep_prob + uniform)`` does."""
    if tensor.node.type != "Floor" or tensor.dtype != "float32":
        return tensor.dtype == "bool"
    total = tensor.node.inputs[0].node
    terms = {term.node.type: term for term in total.inputs} if total.type in ("Add", "AddV2") else {}
    if terms.keys() != {"Const", "RandomUniform"} or terms["Const"].shape:
        return False
    values = terms["Const"].node.op.get_attr("value").float_val
    return len(values) == 1 and 0 <= values[0] <= _MOST_KEPT


def _reason(node: Node, inputs_are_exact: bool) -> str | None:
    if jumps(node) and not inputs_are_exact:
        return _REASONS[Kind.CHOICE]
    if not facts.repeats_on(node.type, node.device):
        return "only a CPU is sure to write to a repeated index in the same order again"
    if node.kind in COPYABLE:
        return None
    if node.kind in _REASONS:
        return _REASONS[node.kind]
    return (
        f"{node.type} has state or a side effect" if node.effect else f"{node.type} is not known to be safe to repeat"
    )


def _keep_smallest_after_draws(view: View) -> None:
    """Follow each draw for as long as it has one reader that adds nothing large, as from dropout's draw to its mask."""
    draws = [node for node in view.nodes if node.kind is Kind.DRAW and node.forward and node.makes]
    readers = readers_of(node for node in view.nodes if node.kind is not Kind.SHAPE) if draws else {}
    for node in draws:
        chain = [node.makes[0]]
        while len(readers.get(chain[-1], ())) == 1:
            (reader,) = readers[chain[-1]]
            is_pointwise = reader.kind in (Kind.ELEMENTWISE, Kind.STEP)
            if not (is_pointwise and reader.forward and reader.makes and reader.reads == (chain[-1],)):
                break
            chain.append(reader.makes[0])
        smallest = min(reversed(chain), key=lambda tensor: (tensor.nbytes, not is_mask(tensor)))
        for tensor in chain[: chain.index(smallest) + 1]:
            tensor.node.kept = DRAWN
