"""Changes to the view that make recomputation safe or let it pay. None changes a value."""

from __future__ import annotations

from collections.abc import Collection

from gradcheckpoint.graph.facts import COMPARES, Kind
from gradcheckpoint.graph.view import Node, Tensor, View, readers_of, synthetic
from gradcheckpoint.plan.changes import Changes, drop_unread, reads_forward, reroute
from gradcheckpoint.plan.keeps import keep, why_kept


def tie_comparisons(view: View) -> None:
    """Make gradients that compare values compare one computation of them.

    A copy may round differently from its original, as Grappler fuses them differently. The gradient of ``y = max(x)``
    looks for ``y`` in ``x``, and finds nothing if only one is a copy. So the backward pass takes the maximum again.
    """
    changes = Changes(view)
    readers = readers_of(node for node in view.nodes if not node.forward and node.kind is not Kind.SHAPE)
    for node in view.nodes:
        if not (node.forward and node.type in COMPARES and node.outputs[0].is_float):
            continue
        source, result = node.inputs[0], node.outputs[0]
        if result not in readers or all(why_kept(buffer) for buffer in source.buffers):
            continue
        if result.kept:
            keep([source], "its maximum or minimum is kept, and the gradient compares the two")
            continue
        again = synthetic(node.type, "again", list(node.inputs), node, node.outputs)
        again.op, again.forward = node.op, False
        reroute(readers[result], result, changes.add(again, node))
        for buffer in source.buffers:
            buffer.tied = True
    changes.commit()

    # Hand-written gradients may compare any two forward values.
    for node in view.nodes:
        if not node.forward and node.type in ("Equal", "NotEqual") and node.inputs[0].is_float:
            sources = [_behind_views(tensor) for tensor in node.inputs]
            if all(tensor.node.forward and not tensor.node.constant for tensor in sources):
                keep(sources, "the gradient tests it for equality")


def _behind_views(tensor: Tensor) -> Tensor:
    while not tensor.node.forward and (tensor.node.alias or tensor.node.type in ("BroadcastTo", "GatherV2", "Tile")):
        tensor = tensor.node.inputs[0]
    return tensor


def read_shapes_early(view: View, conditions: int) -> None:
    """Stop backward ops that want only a shape from holding, or recomputing, the tensor that has it."""
    changes = Changes(view)
    readers = readers_of(node for node in view.nodes if not node.forward)
    goals = set(view.goals)
    for node in view.nodes:
        if node.forward or node in goals or not node.inputs:
            continue
        source = node.inputs[0]
        is_pinned = _is_pinned_zeros(node)
        if not is_pinned and (node.constant or not reads_forward(source)):
            continue
        if node.needs & conditions & ~source.needs:
            continue
        if is_pinned:
            early = synthetic("Zeros", "free", [source], node, node.outputs)
        elif node.type == "ZerosLike" and source.is_float:
            early = synthetic("Zeros", "early", [changes.shape_of(source, node)], node, node.outputs)
        elif node.kind is Kind.SHAPE and node.controls:
            early = synthetic(node.type, "early", list(node.inputs), node, node.outputs)
            early.op = node.op
        else:
            continue
        changes.add(early, node)
        for old, new in zip(node.outputs, early.outputs):
            reroute(readers.get(old, ()), old, new)
    changes.commit()
    drop_unread(view)


def _is_pinned_zeros(node: Node) -> bool:
    """The gradient of a v1 cond ties its zeros to a forward tensor by a control edge, which no copy can take over."""
    if node.type != "Fill" or not node.outputs[0].is_float:
        return False
    value = node.inputs[1].node
    if value.kind is not Kind.CONSTANT or not any(reads_forward(t) for c in value.controls for t in c.outputs):
        return False
    proto = value.op.get_attr("value")
    return not any(
        (
            *proto.tensor_content,
            *proto.float_val,
            *proto.double_val,
            *proto.half_val,
            *proto.scomplex_val,
            *proto.dcomplex_val,
        )
    )


def snapshot(view: View, variables: Collection[Node]) -> None:
    """Let the forward pass read a copy of each of these reference variables, whose updates cannot be ordered."""
    changes = Changes(view)
    taken: dict[Tensor, Tensor] = {}
    for node in view.nodes:
        if node.kept is None and any(variable in variables for variable in node.watches):
            for source in list(node.inputs):
                if not _is_variable(source):
                    continue
                if source not in taken:
                    copy = synthetic("DeepCopy", "snapshot", [source], source.node, [source])
                    copy.kept, copy.watches = "a reference variable's value, before any update", node.watches
                    taken[source] = changes.add(copy, source.node)
                reroute([node], source, taken[source])
    for variable in variables:
        view.waiters[variable] = list(dict.fromkeys(t.node.op for t in view.fetches if t.node.placed))
    for node in view.nodes:
        node.watches = tuple(variable for variable in node.watches if variable not in variables)
    changes.commit()


def _is_variable(tensor: Tensor) -> bool:
    """Return whether ``tensor`` is a reference variable, or may be one behind aliases."""
    stack = [tensor]
    while stack:
        node = stack.pop().node
        if node.kind is Kind.VARIABLE or (node.effect and not node.makes):
            return tensor.dtype != "resource"
        if node.alias:
            stack += node.inputs if node.type in ("Merge", "IdentityN") else node.inputs[:1]
    return False
