"""Let the planner delay a large tensor that is made from constants alone, such as the gradient of a mean.

The gradient of ``Square`` makes a constant wait for that tensor. An op that is waited for cannot be moved behind a
gate, so it would run at the start of the step, and hold its memory through the forward pass.
"""

from __future__ import annotations

from gradcheckpoint.analysis.view import View
from gradcheckpoint.ir.graph import Node
from gradcheckpoint.ops.facts import PURE, Kind
from gradcheckpoint.passes.draft import Draft, without_unread


def free_constants(view: View) -> View:
    """Replace each backward constant that waits only for such tensors. That wait orders nothing."""
    draft, readers = Draft(view), view.graph.readers(view.nodes)
    sourceless: set[Node] = set()
    for node in view.nodes:
        earlier = (*[tensor.node for tensor in draft.inputs(node)], *node.controls)
        if not sourceless.issuperset(earlier) or not (node.kind is Kind.CONSTANT or node.kind in PURE):
            continue
        sourceless.add(node)
        is_backward_constant = node.kind is Kind.CONSTANT and not (node in view.forward or view.needs[node])
        if is_backward_constant and any(view.uses[other].makes for other in node.controls):
            free = draft.add(node.type, "free", [], node, op=node.op)
            draft.reroute(readers.get(node.outputs[0], ()), node.outputs[0], free.outputs[0])
    return without_unread(draft.finish())
