"""Keep Grappler from regrouping ``(gradient * y) * constant``. See ``analysis/regrouping.py`` for the harm of that."""

from __future__ import annotations

from gradcheckpoint.analysis.regrouping import CONSTANT_FROM
from gradcheckpoint.analysis.view import View
from gradcheckpoint.passes.draft import Draft, without_unread


def fence_products(view: View) -> View:
    """Replace each backward product with a scalar, and each quotient by one, by the same op between two fences."""
    uses, draft, goals = view.uses, Draft(view), set(view.graph.goals)
    products = [n for n in view.nodes if n.type in CONSTANT_FROM and n not in view.forward and uses[n].makes]
    with_forward = {node for node in products if any(map(view.reads_forward, view.inputs[node]))}
    before_those = {buffer.node for node in with_forward for buffer in uses[node].reads}
    readers = view.graph.readers(view.nodes) if with_forward else {}
    for node in products:
        result, operands = node.outputs[0], draft.inputs(node)
        is_at_risk = node in before_those or any(buffer.node in with_forward for buffer in uses[node].reads)
        for slot in range(CONSTANT_FROM[node.type], 2) if is_at_risk and node not in goals else ():
            factor, other = operands[slot], operands[1 - slot]
            if uses[factor.node].constant and factor.static and not factor.shape:
                needs, controls = view.needs[node], node.controls
                fenced = draft.add(node.type, "fenced", [other, factor], node, needs=needs, controls=controls)
                draft.reroute(readers.get(result, ()), result, fenced.outputs[0])
                break
    return without_unread(draft.finish())
