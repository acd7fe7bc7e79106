"""Keep the inputs of loops that a backward loop cannot take from a copy."""

from __future__ import annotations

from gradcheckpoint.analysis.keeps import Keeps
from gradcheckpoint.analysis.view import View
from gradcheckpoint.ir.graph import Tensor
from gradcheckpoint.ir.loops import INVARIANT, loops_in
from gradcheckpoint.ops.facts import COMPARES
from gradcheckpoint.ops.reasons import Reason


def keep_loop_inputs(view: View) -> Keeps:
    """Return ``view.kept``, with what a forward loop hands on to its gradient or takes a maximum of."""
    kept = Keeps(view)
    for loop in loops_in(view.graph):
        node, inputs = loop.node, view.inputs[loop.node]
        if loop.function is not None:
            kept.keep(inputs[len(node.op.inputs) :], Reason.HANDED_ON, node.name)
        # The gradient of a maximum that is taken in the body compares it with its source.
        compared: set[Tensor] = set()
        for inner in loop.nest():
            body = view.bodies[inner]
            for other in reversed(body.nodes):
                if other.type in COMPARES or (body.uses[other].alias and not compared.isdisjoint(other.outputs)):
                    compared.update(body.inputs[other])
            compared.update(s.start for s in inner.slots if s.inside in compared and s.inside.node.type == INVARIANT)
        if loop.forward is None:
            kept.keep((tensor for tensor in inputs if tensor in compared), Reason.TAKES_EXTREME, node.name)
    return kept
