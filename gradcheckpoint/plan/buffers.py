"""Work out which tensors a step allocates, which only point into others, and what each op costs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from math import prod

from gradcheckpoint.errors import ConfigError
from gradcheckpoint.graph import costs
from gradcheckpoint.graph.facts import ALIAS_IF_SAME_SIZE, OVERWRITES, PURE, SWITCHES, Kind
from gradcheckpoint.graph.view import Node, Tensor, View
from gradcheckpoint.plan.needs import predicate_of

_FOLDED_BYTES = 10 * 2**20  # TensorFlow folds a constant expression up to this size, and keeps it between steps
_MOST_BYTES = 2**62  # the simulator counts in 64 bits
_RESIDENT = frozenset({Kind.CONSTANT, Kind.VARIABLE, Kind.READ, Kind.FEED})
_FILLS = frozenset({"Fill", "ZerosLike", "OnesLike", "Zeros"})


def find_buffers(view: View) -> None:
    """Set the fields of nodes and tensors that the simulator reads."""
    for node in view.nodes:
        describe(node)
    made = [tensor for node in view.nodes for tensor in node.makes]
    if sum(tensor.size for tensor in made) > _MOST_BYTES:
        largest = max(made, key=lambda tensor: tensor.size)
        raise ConfigError(f"the step is too large to plan: {largest.name} has the shape {largest.shape}. Check shapes=")
    _ignore_lighter_branches(view)


def describe(node: Node) -> None:
    """Set the simulator's fields of one node, from those of its inputs."""
    inputs, outputs = node.inputs, node.outputs
    node.constant = _is_constant(node)
    node.alias = not node.constant and _is_alias(node)
    node.reads = node.idle = node.makes = node.reuses = ()
    if node.alias:
        shared = inputs if node.type in ("Merge", "IdentityN") else inputs[:1]
        # A copy of the alias needs its other inputs as well, such as the predicate of a Switch.
        extra = _buffers(inputs[len(shared) :])
        for tensor in outputs:
            tensor.buffers = _buffers(shared) + extra
        if node.type == "IdentityN" and not node.forward:
            for tensor, source in zip(outputs, inputs):
                tensor.buffers = source.buffers
        return
    for tensor in outputs:
        tensor.buffers = ()
    if node.constant or node.kind is Kind.SHAPE or (node.kind in _RESIDENT and not _buffers(inputs)):
        return
    node.reads = _buffers(inputs)
    if not (node.effect and node.type.startswith(("Assign", "Apply", "SparseApply", "Scatter"))):
        node.makes = tuple(tensor for tensor in outputs if not _is_trifle(tensor))
    for tensor in node.makes:
        tensor.buffers, tensor.size = (tensor,), tensor.nbytes
    if node.reads or node.makes:
        node.cost, node.scratch = costs.cost(node), costs.scratch(node)
    if node.makes and (node.kind in (Kind.ELEMENTWISE, Kind.STEP) or node.type in OVERWRITES):
        result = node.makes[0]
        candidates = inputs[:1] if node.type in OVERWRITES else inputs
        fitting = (t for t in candidates if t.dtype == result.dtype and t.nbytes == result.nbytes)
        node.reuses = tuple(buffer for buffer in _buffers(fitting) if buffer.nbytes == result.nbytes)


def notable_size(nodes: Iterable[Node]) -> int:
    """Return the size below which a buffer is not worth a gate or a search: a fraction of the typical one."""
    sizes = sorted(tensor.nbytes for node in nodes if node.forward for tensor in node.makes)
    remaining = sum(sizes) / 4
    for size in sizes:
        remaining -= size
        if remaining <= 0:
            return max(size // 16, 1)
    return 1


def _buffers(tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
    return tuple(dict.fromkeys([buffer for tensor in tensors for buffer in tensor.buffers]))


def _is_trifle(tensor: Tensor) -> bool:
    """Scalars, shapes and handles are too small to follow. They are always read from the original."""
    if tensor.node.type.endswith("BatchNormV3") and tensor.index == 5:
        tensor.shape = ()  # a workspace of unknown shape, empty on a CPU; it goes with the run that made it
        return False
    if tensor.dtype == "resource" or (tensor.static and not tensor.shape and tensor.dtype != "variant"):
        return True
    if tensor.dtype.startswith(("int", "uint")) and tensor.itemsize > 1:
        return len(tensor.shape) <= 2 and prod(tensor.shape) <= 8
    return tensor.dtype == "bool" and not tensor.shape


def _is_constant(node: Node) -> bool:
    if node.kind is Kind.CONSTANT:
        return True
    if node.kind is Kind.SHAPE or node.type in ("ZerosLike", "OnesLike"):
        return all(tensor.static for tensor in node.inputs)
    if node.kind not in PURE or node.kind is Kind.NOISE or not all(tensor.node.constant for tensor in node.inputs):
        return False
    return node.kind is Kind.ALIAS or node.type in _FILLS or all(t.nbytes < _FOLDED_BYTES for t in node.outputs)


def _is_alias(node: Node) -> bool:
    if node.kind is Kind.ALIAS:
        return True
    if node.type == "Transpose":  # it moves no data if the axes longer than 1 stay in order
        before, after = ([size for size in t.shape if size != 1] for t in (node.inputs[0], node.outputs[0]))
        return before == after and (len(set(before)) == len(before) or costs.is_in_order(node.inputs[1]))
    if node.type == "Cast":
        return node.inputs[0].dtype == node.outputs[0].dtype
    return (
        node.type in ALIAS_IF_SAME_SIZE
        and node.inputs[0].nbytes == node.outputs[0].nbytes
        and (len(node.inputs[0].shape) > 0 or node.inputs[0].static)
    )


def _ignore_lighter_branches(view: View) -> None:
    """Of the two sides of each predicate only one runs. Count the one that allocates more."""
    sides: dict[Tensor, tuple[int, int]] = {}
    for node in view.nodes:
        if node.type in SWITCHES:
            if_false, if_true = (tensor.needs & ~node.needs for tensor in node.outputs)
            if if_false and if_true and if_false.bit_length() + 1 == if_true.bit_length():
                sides[predicate_of(node)] = 1 << if_false.bit_length() - 1, 1 << if_true.bit_length() - 1
    if not sides:
        return
    conditions = sum({side for pair in sides.values() for side in pair})
    allocated: Counter[int] = Counter()
    for node in view.nodes:
        if node.makes and node.needs & conditions:
            allocated[node.needs & conditions] += sum(tensor.nbytes for tensor in node.makes)
    weight: Counter[int] = Counter()
    for needs, nbytes in allocated.items():
        while needs:
            weight[needs & -needs] += nbytes
            needs &= needs - 1
    skipped = sum({min(pair, key=weight.__getitem__) for pair in sides.values()})
    in_use: dict[Tensor, tuple[Tensor, ...]] = {}  # for an alias, its buffers if the lighter branches do not run
    for node in view.nodes:
        sources = [b for t in node.inputs if not t.needs & skipped for b in in_use.get(t, t.buffers)]
        if node.alias:
            in_use.update({t: tuple(b for b in t.buffers if b in sources) for t in node.outputs})
        elif node.needs & skipped:
            node.cost, node.scratch, node.idle, node.reuses = 0, 0, node.reads, ()
            for tensor in node.makes:
                tensor.size = 0
        else:
            node.idle = tuple(buffer for buffer in node.reads if buffer not in sources)
