"""Work out which tensors a step allocates, which only point into others, and what each op costs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from math import prod
from operator import attrgetter

import numpy as np

from gradcheckpoint.analysis.needs import predicate_of
from gradcheckpoint.analysis.view import Table, Use, View
from gradcheckpoint.errors import ConfigError
from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ir.pieces import Pieces
from gradcheckpoint.ir.sharing import aliased
from gradcheckpoint.machine import costs
from gradcheckpoint.ops.facts import ALIAS_IF_SAME_SIZE, OVERWRITES, PURE, SWITCHES, Kind

_MOST_BYTES = 2**62  # the simulator counts in 64 bits
_RESIDENT = frozenset({Kind.CONSTANT, Kind.VARIABLE, Kind.READ, Kind.FEED})
_FILLS = frozenset({"Fill", "ZerosLike", "OnesLike", "Zeros"})
_NBYTES: Callable[[Tensor], int] = attrgetter("nbytes")
_FOLDED, _ALIAS, _FREE = Use(constant=True), Use(alias=True), Use()


def with_buffers(view: View, parts: Sequence[Node] = ()) -> View:
    """Return ``view`` with the tables that the simulator reads. ``parts`` lie in the calls of a loop's body."""
    found = _Buffers(view)
    for node in view.nodes:
        found.uses[node] = found.use_of(node)
    if sum(found.sizes.values()) > _MOST_BYTES:
        largest = max(found.sizes, key=found.sizes.__getitem__)
        raise ConfigError(f"the step is too large to plan: {largest.name} has the shape {largest.shape}. Check shapes=")
    found.ignore_lighter_branches()
    for node in parts:
        found.uses[node] = found.use_of(node)
    return replace(view, uses=found.uses, behind=found.behind, sizes=found.sizes)


def with_changed_buffers(view: View, changed: Container[Node]) -> View:
    """Do as ``with_buffers``, for a view whose tables hold for all but the nodes that are new or have other inputs."""
    if view.conditions:  # a change to one side of a cond may make it the heavier side
        return with_buffers(view)
    found, stale = _Buffers(view), set[Tensor]()
    found.uses.update(view.uses)
    found.behind.update(view.behind)
    found.sizes.update(view.sizes)
    for node in view.nodes:
        if node in changed or not stale.isdisjoint(view.inputs[node]):
            found.behind.update(dict.fromkeys(node.outputs, ()))
            found.uses[node] = use = found.use_of(node)
            if use.alias or use.constant != view.uses[node].constant:
                stale.update(node.outputs)
    return replace(view, uses=found.uses, behind=found.behind, sizes=found.sizes)


def notable_size(view: View) -> int:
    """Return the size below which a buffer is not worth a gate or a search: a fraction of the typical one."""
    sizes = sorted(view.nbytes(t) for node in view.nodes if node in view.forward for t in view.uses[node].makes)
    remaining = sum(sizes) / 4
    for size in sizes:
        remaining -= size
        if remaining <= 0:
            return max(size // 16, 1)
    return 1


class _Buffers:
    """Fills the tables. It must be shown the nodes in order."""

    def __init__(self, view: View) -> None:
        self._view, self._inputs = view, view.inputs
        self.uses: Table[Node, Use] = Table(_FREE)
        self.behind: Table[Tensor, tuple[Tensor, ...]] = Table(())
        self.sizes: Table[Tensor, int] = Table(0)

    def use_of(self, node: Node) -> Use:
        view, inputs = self._view, self._inputs[node]
        if self._is_constant(node, inputs):
            return _FOLDED
        if _is_alias(node):
            self._point_into(node, inputs)
            return _ALIAS
        reads = self._buffers(inputs)
        is_resident = node.kind in _RESIDENT and not (reads or node in view.overwritten or node in view.copying)
        if node.kind is Kind.SHAPE or is_resident:
            return _FREE
        makes: tuple[Tensor, ...] = ()
        if not (node.effect and node.type.startswith(("Assign", "Apply", "SparseApply", "Scatter"))):
            makes = (*[t for t in node.outputs if not _is_trifle(t)], *view.loops.added.get(node, ()))
        if not (reads or makes):
            return _FREE
        nbytes = view.nbytes if view.loops.nbytes else _NBYTES
        for tensor in makes:
            self.behind[tensor], self.sizes[tensor] = (tensor,), nbytes(tensor)
        reuses: tuple[Tensor, ...] = ()
        if makes and (node.kind in (Kind.ELEMENTWISE, Kind.STEP) or node.type in OVERWRITES):
            dtype, size = makes[0].dtype, makes[0].nbytes
            candidates = inputs[:1] if node.type in OVERWRITES else inputs
            fitting = self._buffers([t for t in candidates if t.dtype == dtype and nbytes(t) == size])
            reuses = tuple(
                [buffer for buffer in fitting if nbytes(buffer) == size and buffer.node not in view.overwritten]
            )
        if node.loop is not None:
            return Use(False, False, reads, makes, reuses, view.loops.costs[node])
        if isinstance(node.detail, Pieces):
            return Use(False, False, reads, makes, (), node.detail.cost, node.detail.scratch)
        moved = sum(map(nbytes, (*node.outputs, *inputs) if costs.reads_whole_inputs(node) else node.outputs))
        is_copying_update = node.effect and node in view.copying
        scratch = max(map(nbytes, inputs)) if is_copying_update else costs.scratch(node, view.machine)
        return Use(False, False, reads, makes, reuses, costs.cost(node, moved), view.workspaces.get(node, scratch))

    def _buffers(self, tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
        return tuple({buffer: None for tensor in tensors for buffer in self.behind.get(tensor, ())})

    def _point_into(self, alias: Node, inputs: Sequence[Tensor]) -> None:
        if alias.type == "IdentityN" and alias not in self._view.forward:
            self.behind.update(zip(alias.outputs, (self.behind[source] for source in inputs)))
            return
        shared = aliased(alias, inputs)
        # A copy of the alias needs its other inputs as well, such as the predicate of a Switch.
        buffers = self._buffers(shared) + self._buffers(inputs[len(shared) :])
        for tensor in alias.outputs:
            self.behind[tensor] = buffers

    def _is_constant(self, node: Node, inputs: Sequence[Tensor]) -> bool:
        if node.kind is Kind.CONSTANT:
            return True
        if node.kind is Kind.SHAPE or node.type in ("ZerosLike", "OnesLike"):
            return all(tensor.static for tensor in inputs)
        for tensor in inputs:
            if not self.uses[tensor.node].constant:
                return False
        if node.kind is Kind.NOISE or node.kind not in PURE or node.type == "Pieces":
            return False
        most = self._view.machine.folded_bytes
        return node.kind is Kind.ALIAS or node.type in _FILLS or all(t.nbytes < most for t in node.outputs)

    def ignore_lighter_branches(self) -> None:
        """Of the two sides of each predicate only one runs. Count the side that allocates more."""
        view, needs = self._view, self._view.needs
        skipped = self._lighter_sides()
        in_use: dict[Tensor, tuple[Tensor, ...]] = {}  # for an alias, its buffers if the lighter sides do not run
        for node in view.nodes if skipped else ():
            use = self.uses[node]
            sources = [b for t in view.inputs[node] if not needs[t] & skipped for b in in_use.get(t, self.behind[t])]
            if use.alias:
                in_use.update({t: tuple(b for b in self.behind[t] if b in sources) for t in node.outputs})
            elif needs[node] & skipped:
                self.uses[node] = use._replace(cost=0, scratch=0, idle=use.reads, reuses=())
                self.sizes.update(dict.fromkeys(use.makes, 0))
            elif idle := tuple(buffer for buffer in use.reads if buffer not in sources):
                self.uses[node] = use._replace(idle=idle)

    def _lighter_sides(self) -> int:
        """Return the conditions, as bits of ``needs``, of the sides that allocate less than their opposites."""
        view, needs = self._view, self._view.needs
        sides: dict[Tensor, tuple[int, int]] = {}
        for node in view.nodes if view.conditions else ():
            if node.type in SWITCHES:
                if_false, if_true = (needs[tensor] & ~needs[node] for tensor in node.outputs)
                if if_false and if_true and if_false.bit_length() + 1 == if_true.bit_length():
                    sides[predicate_of(node)] = 1 << if_false.bit_length() - 1, 1 << if_true.bit_length() - 1
        conditions = sum({side for pair in sides.values() for side in pair})
        allocated: Counter[int] = Counter()
        for node in view.nodes if sides else ():
            if needs[node] & conditions:
                allocated[needs[node] & conditions] += sum(map(view.nbytes, self.uses[node].makes))
        weight: Counter[int] = Counter()
        for bits, nbytes in allocated.items():
            while bits:
                weight[bits & -bits] += nbytes
                bits &= bits - 1
        return sum({min(pair, key=weight.__getitem__) for pair in sides.values()})


def _is_trifle(tensor: Tensor) -> bool:
    """Scalars, shapes and handles are too small to follow. They are always read from the original."""
    if tensor.index == 5 and tensor.node.type.endswith("BatchNormV3"):
        return False  # its workspace counts as empty, but goes with the run that made it
    if tensor.dtype == "resource" or (tensor.static and not tensor.shape and tensor.dtype != "variant"):
        return True
    if tensor.dtype.startswith(("int", "uint")) and tensor.itemsize > 1:
        return len(tensor.shape) <= 2 and prod(tensor.shape) <= 8
    return tensor.dtype == "bool" and not tensor.shape


def _is_alias(node: Node) -> bool:
    if node.kind is Kind.ALIAS:
        return True
    if node.type == "Transpose":  # it moves no data if the axes longer than 1 stay in order
        before, after = ([size for size in t.shape if size != 1] for t in (node.inputs[0], node.outputs[0]))
        return before == after and (len(set(before)) == len(before) or _is_in_order(node.inputs[1]))
    if node.type == "Cast":
        return node.inputs[0].dtype == node.outputs[0].dtype
    return (
        node.type in ALIAS_IF_SAME_SIZE
        and node.inputs[0].nbytes == node.outputs[0].nbytes
        and (len(node.inputs[0].shape) > 0 or node.inputs[0].static)
    )


def _is_in_order(axes: Tensor) -> bool:
    """Return whether ``axes`` is known to be 0, 1, 2..., as in the transposes that ``tf.tensordot`` makes."""
    if axes.node.type == "InvertPermutation":
        axes = axes.node.inputs[0]
    parts = axes.node.inputs[:-1] if axes.node.type == "ConcatV2" else [axes]
    if not all(part.node.kind is Kind.CONSTANT for part in parts):
        return False
    values = []
    for proto in (part.node.op.get_attr("value") for part in parts):
        values += [*np.frombuffer(proto.tensor_content, axes.dtype), *proto.int_val, *proto.int64_val]
    return values == list(range(axes.shape[0]))
