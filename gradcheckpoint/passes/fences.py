"""Keep Grappler from regrouping ``(gradient * y) * constant``. See ``analysis/regrouping.py`` for the harm of that."""

from __future__ import annotations

from gradcheckpoint.analysis.view import View
from gradcheckpoint.passes.draft import Draft, without_unread


def fence_products(view: View) -> View:
    """Make each backward product with a scalar a ``MulNoNan``: the same unless the scalar is 0, and not regrouped."""
    uses, draft, goals = view.uses, Draft(view), set(view.graph.goals)
    products = [node for node in view.nodes if node.type == "Mul" and node not in view.forward and uses[node].makes]
    with_forward = {node for node in products if any(map(view.reads_forward, view.inputs[node]))}
    before_those = {buffer.node for node in with_forward for buffer in uses[node].reads}
    readers = view.graph.readers(view.nodes) if with_forward else {}
    for node in products:
        result = node.outputs[0]
        is_at_risk = node in before_those or any(buffer.node in with_forward for buffer in uses[node].reads)
        if is_at_risk and node not in goals and result.dtype in ("float16", "float32", "float64"):
            for other, factor in (draft.inputs(node), draft.inputs(node)[::-1]):
                if uses[factor.node].constant and factor.static and not factor.shape:
                    needs, controls = view.needs[node], node.controls
                    fenced = draft.add("MulNoNan", "fenced", [other, factor], node, needs=needs, controls=controls)
                    draft.reroute(readers.get(result, ()), result, fenced.outputs[0])
                    break
    return without_unread(draft.finish())
