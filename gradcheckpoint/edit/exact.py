"""Pin the ops whose copies must agree with them bit for bit. A copy takes the pin over with the other attributes."""

from __future__ import annotations

from collections.abc import Iterable

from gradcheckpoint.edit.journal import Journal
from gradcheckpoint.graph import pins
from gradcheckpoint.graph.view import Node
from gradcheckpoint.plan.keeps import jumps


def pin_originals(copied: Iterable[Node], around: Iterable[Node], journal: Journal) -> None:
    """Among the nodes to be copied, pin the draws, the ops that rounding can flip, and the ops that feed those.

    ``around`` are all nodes of their graph, any of which may be fused anew once a gradient reads a copy.
    """
    nodes = dict.fromkeys(node for node in copied if node.op is not None and not node.constant)
    jumping = [node for node in nodes if jumps(node) and node.inputs[0].is_float]
    exact = pins.feeding(jumping, lambda node: [t.node for t in node.inputs if t.is_float and t.node in nodes])
    for node in exact:
        pins.pin(node.op, journal.set_attr)
    pins.pin_repeated((node.op for node in nodes if node not in exact), journal.set_attr)
    for node in around if nodes else ():
        if node.op is not None:
            pins.pin_before_tanh(node.op, journal.set_attr)
