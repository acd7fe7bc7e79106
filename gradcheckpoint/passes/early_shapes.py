"""Stop backward ops that want only a shape from holding, or recomputing, the tensor that has it."""

from __future__ import annotations

from gradcheckpoint.analysis.view import View
from gradcheckpoint.ir.graph import Node
from gradcheckpoint.ops.facts import Kind
from gradcheckpoint.passes.draft import Draft, without_unread


def read_shapes_early(view: View) -> View:
    """Replace each such op with one that is free to run in the forward pass, or that needs only the shape."""
    draft, goals = Draft(view), set(view.graph.goals)
    backward = [node for node in view.nodes if node not in view.forward]
    readers = view.graph.readers(backward)
    for node in backward:
        if not (node.type in ("Fill", "ZerosLike") or node.kind is Kind.SHAPE) or node in goals:
            continue
        source, is_pinned = draft.inputs(node)[0], _is_pinned_zeros(view, draft, node)
        if not is_pinned and (view.uses[node].constant or not view.reads_forward(source)):
            continue
        if view.needs[node] & view.conditions & ~draft.needs[source]:
            continue
        if is_pinned:
            early = draft.add("Zeros", "free", [source], node)
        elif node.type == "ZerosLike" and source.is_float:
            early = draft.add("Zeros", "early", [draft.shape_of(source, node)], node)
        elif node.kind is Kind.SHAPE and node.controls:
            early = draft.add(node.type, "early", draft.inputs(node), node, op=node.op)
        else:
            continue
        for old, new in zip(node.outputs, early.outputs):
            draft.reroute(readers.get(old, ()), old, new)
    return without_unread(draft.finish())


def _is_pinned_zeros(view: View, draft: Draft, node: Node) -> bool:
    """The gradient of a v1 cond ties its zeros to a forward tensor by a control edge, which no copy can take over."""
    if node.type != "Fill" or not node.outputs[0].is_float:
        return False
    value = draft.inputs(node)[1].node
    if value.kind is not Kind.CONSTANT or not any(view.reads_forward(t) for c in value.controls for t in c.outputs):
        return False
    proto = value.op.get_attr("value")
    fields = ("tensor_content", "float_val", "double_val", "half_val", "scomplex_val", "dcomplex_val")
    return not any(any(getattr(proto, name)) for name in fields)
