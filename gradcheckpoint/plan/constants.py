"""Let the planner delay a large tensor that is made from constants alone, such as the gradient of a mean.

The gradient of ``Square`` makes a constant wait for that tensor. An op that is waited for cannot be moved behind a
gate, so it would run at the start of the step, and hold its memory through the forward pass.
"""

from __future__ import annotations

from gradcheckpoint.graph.facts import PURE, Kind
from gradcheckpoint.graph.view import Node, View, readers_of, synthetic
from gradcheckpoint.plan.changes import Changes, drop_unread, reroute


def free_constants(view: View) -> None:
    """Replace each backward constant that waits only for such tensors. That wait orders nothing."""
    changes = Changes(view)
    readers = readers_of(view.nodes)
    sourceless: set[Node] = set()
    for node in view.nodes:
        if not (node.kind is Kind.CONSTANT or node.kind in PURE) or not sourceless.issuperset(node.predecessors()):
            continue
        sourceless.add(node)
        if node.kind is Kind.CONSTANT and not (node.forward or node.needs) and any(c.makes for c in node.controls):
            free = synthetic(node.type, "free", [], node, node.outputs)
            free.op = node.op
            reroute(readers.get(node.outputs[0], ()), node.outputs[0], changes.add(free, node))
    changes.commit()
    drop_unread(view)
