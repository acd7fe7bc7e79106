"""Changes to the view that make recomputation safe or let it pay. None changes a value."""

from __future__ import annotations

from collections.abc import Collection
from math import prod

from gradcheckpoint.graph.facts import COMPARES, SUMS, Kind
from gradcheckpoint.graph.view import Node, Tensor, View, readers_of, spec, synthetic
from gradcheckpoint.plan import buffers
from gradcheckpoint.plan.keeps import keep, why_kept


class _Changes:
    """Collects new nodes, and puts each after the node that it follows."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._after: dict[Node, list[Node]] = {}

    def add(self, node: Node, after: Node) -> Tensor:
        for tensor in node.inputs:
            node.needs |= tensor.needs
        for tensor in node.outputs:
            tensor.needs = node.needs
        buffers.describe(node)
        self._after.setdefault(after, []).append(node)
        return node.outputs[0]

    def shape_of(self, tensor: Tensor, after: Node) -> Tensor:
        node = synthetic("Shape", "shape", [tensor], tensor.node, [spec(after, "int32", 4, (len(tensor.shape),))])
        node.forward = after.forward
        return self.add(node, after)

    def commit(self) -> None:
        if self._after:
            self._view.nodes = [new for node in self._view.nodes for new in (node, *self._after.get(node, ()))]
            buffers.find_buffers(self._view)


def _reroute(readers: Collection[Node], old: Tensor, new: Tensor) -> None:
    for reader in readers:
        reader.inputs = [new if tensor is old else tensor for tensor in reader.inputs]


def _reads_forward(tensor: Tensor) -> bool:
    return any(buffer.node.forward for buffer in tensor.buffers)


def tie_comparisons(view: View) -> None:
    """Make gradients that compare values compare one computation of them.

    A copy may round differently from its original, as Grappler fuses them differently. The gradient of ``y = max(x)``
    looks for ``y`` in ``x``, and finds nothing if only one is a copy. So the backward pass takes the maximum again.
    """
    changes = _Changes(view)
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
        _reroute(readers[result], result, changes.add(again, node))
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
    changes = _Changes(view)
    readers = readers_of(node for node in view.nodes if not node.forward)
    goals = set(view.goals)
    for node in view.nodes:
        if node.forward or node in goals or not node.inputs:
            continue
        source = node.inputs[0]
        is_pinned = _is_pinned_zeros(node)
        if not is_pinned and (node.constant or not _reads_forward(source)):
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
            _reroute(readers.get(old, ()), old, new)
    changes.commit()
    drop_unread(view)


def _is_pinned_zeros(node: Node) -> bool:
    """The gradient of a v1 cond ties its zeros to a forward tensor by a control edge, which no copy can take over."""
    if node.type != "Fill" or not node.outputs[0].is_float:
        return False
    value = node.inputs[1].node
    if value.kind is not Kind.CONSTANT or not any(_reads_forward(t) for c in value.controls for t in c.outputs):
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
    changes = _Changes(view)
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
                _reroute([node], source, taken[source])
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


def fence_products(view: View) -> None:
    """Stop Grappler from regrouping a backward ``gradient * y * scalar`` as ``gradient * (y * scalar)``.

    The inner product would run in the forward pass, and be held. ``MulNoNan`` gives the same values for a scalar that
    is not 0, and is not regrouped.
    """
    products = [node for node in view.nodes if node.type == "Mul" and not node.forward and node.makes]
    with_forward = {node for node in products if any(map(_reads_forward, node.inputs))}
    beside_one = {buffer.node for node in with_forward for buffer in node.reads}
    readers = readers_of(view.nodes) if with_forward else {}
    changes, goals = _Changes(view), set(view.goals)
    for node in products:
        result = node.outputs[0]
        is_next_to_one = node in beside_one or any(buffer.node in with_forward for buffer in node.reads)
        if is_next_to_one and node not in goals and result.dtype in ("float16", "float32", "float64"):
            for other, factor in (node.inputs, node.inputs[::-1]):
                if factor.node.constant and factor.static and not factor.shape:
                    fenced = synthetic("MulNoNan", "fenced", [other, factor], node, [result])
                    fenced.controls, fenced.needs = node.controls, node.needs
                    _reroute(readers.get(result, ()), result, changes.add(fenced, node))
                    break
    changes.commit()
    drop_unread(view)


def packable_masks(view: View, notable: int) -> list[Tensor]:
    """Return the masks that have to be kept and are large enough to be worth packing."""
    return [
        tensor
        for node in view.nodes
        if node.forward and node.kept and node.kind is Kind.STEP and node.scope != ""
        for tensor in node.makes
        if tensor.dtype == "bool" and not tensor.kept and tensor.size >= max(notable // 4, 1024)
    ]


def pack_masks(view: View, masks: list[Tensor]) -> None:
    """Keep each mask as one bit an element. Every reader gets it unpacked, which the planner is free to repeat."""
    changes = _Changes(view)
    readers = readers_of(node for node in view.nodes if node.kind is not Kind.SHAPE)
    for mask in masks:
        maker = mask.node
        bits = spec(maker, "uint8", 1, (-(-prod(mask.shape) // 8),), mask.static)
        pack = synthetic("PackBits", "pack", [mask], maker, [bits])
        pack.kept = maker.kept
        inputs = [changes.add(pack, maker), changes.shape_of(mask, maker)]
        unpack = synthetic("UnpackBits", "unpack", inputs, maker, [mask])
        _reroute(readers.get(mask, ()), mask, changes.add(unpack, maker))
    changes.commit()


def split_sums(view: View, order: list[Node], notable: int) -> list[Node]:
    """Turn each wide backward ``AddN`` into a running sum, so that a term is freed as soon as it is made."""
    sums = [
        node
        for node in order
        if node.type in SUMS and not node.forward and len(node.reads) > 2
        if node.makes and node.makes[0].nbytes >= notable and node.makes[0].is_float
    ]
    if not sums:
        return order
    view.nodes = order
    changes = _Changes(view)
    position = {node: index for index, node in enumerate(order)}
    readers = readers_of(order)
    goals = set(view.goals)
    for node in sums:
        total, *terms, last = sorted(node.inputs, key=lambda tensor: position[tensor.node])
        for term in terms:
            partial = synthetic("AddV2", "partial", [total, term], node, node.outputs)
            # A forward term is there long before it is wanted.
            position[partial] = max(
                position[node] - 1 if term.node.forward else position[term.node], position[total.node]
            )
            total = changes.add(partial, order[position[partial]])
        before = order[position[node] - 1]
        if node in goals or node.controls or node.type != "AddN":
            # A target keeps its op, and an op keeps its number of inputs.
            zeros = synthetic("Zeros", "zeros", [changes.shape_of(last, before)], node, node.outputs)
            node.inputs = [total, last, *[changes.add(zeros, before)] * len(terms)]
        else:
            final = synthetic("AddV2", "total", [total, last], node, node.outputs)
            _reroute(readers.get(node.outputs[0], ()), node.outputs[0], changes.add(final, before))
            position[final] = position[before]
    changes.commit()
    drop_unread(view)
    return view.nodes


def drop_unread(view: View) -> None:
    """Remove the nodes that no loss or target needs any more."""
    needed = {*view.goals, *(loss.node for loss in view.losses)}
    for node in reversed(view.nodes):
        if node in needed:
            needed.update(node.predecessors())
    view.nodes = [node for node in view.nodes if node in needed]
