"""Apply the axis rules to the nodes of a view: how each can be split, if it can."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from gradcheckpoint.analysis.view import View
from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ir.pieces import Cut, Dims, Member, Place, Selection, Site
from gradcheckpoint.ir.traversal import reach
from gradcheckpoint.ops.axes import Axes, Call, Label, Total
from gradcheckpoint.ops.axis_rules import axes_of
from gradcheckpoint.ops.facts import LONGEST_OPERAND, PURE, SWITCHES, Kind

_REDUCTIONS = frozenset({"All", "Any", "EuclideanNorm", "Max", "Mean", "Min", "Prod", "Sum"})
_SHAPED = {"Reshape": 1, "BroadcastTo": 1, "Fill": 0, "Zeros": 0}  # the slot of the input that gives the rank


class Cuts:
    """Answers for the nodes of one view, and remembers what it has found."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._wheres: dict[tuple[Tensor, tuple[int, ...]], Tensor] = {}
        self._sites: dict[Node, Site | None] = {}
        self._fixed: dict[Tensor, bool] = {}
        self._steady: dict[Tensor, bool] = {}

    def site(self, node: Node) -> Site | None:
        """Return ``node`` with its rule, or None if it has none or if the shapes of its outputs could not be found."""
        if node not in self._sites:
            self._sites[node] = self._find_site(node)
        return self._sites[node]

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        """Return the planned shape of ``tensor`` as a region has it, in which some reductions keep their axes."""
        site = self.site(tensor.node) if self.is_loose(tensor.node) else None
        if site is None:
            return tensor.shape
        return tuple(size if axis in site.axes.outputs[0] else 1 for axis, size in enumerate(site.inputs[0].shape))

    def is_loose(self, node: Node) -> bool:
        """Return whether ``node`` is a reduction whose axes may vary, as those in the gradient of a broadcast do."""
        return node.type in _REDUCTIONS and not self._is_fixed(self._view.inputs[node][1])

    def has_steady_rank(self, tensor: Tensor) -> bool:
        """Return whether ``tensor`` has the planned number of axes in every step."""
        if tensor not in self._steady:
            self._steady[tensor] = all(map(self._follows_its_inputs, reach([tensor], self._rank_sources)))
        return self._steady[tensor]

    def join(self, tensor: Tensor, cut: Cut, rows: int, node: Node) -> Member | None:
        """Return how ``node``, which reads or makes ``tensor``, is split if that has ``cut``. None if it cannot be."""
        site = self.site(node)
        if site is None or tensor not in site.dims:
            return None
        axes, is_output = site.axes, tensor.node is node
        if axes.is_reshape:
            rows = cut.selection.where.shape[0] if cut.selection else rows
            return self._join_reshape(site, is_output, cut, rows) if is_output or tensor is site.inputs[0] else None
        labels = axes.outputs[tensor.index] if is_output else axes.inputs[site.inputs.index(tensor)]
        if labels is None or labels[cut.axis] not in axes.free:
            return None
        label, size = labels[cut.axis], self.shape(tensor)[cut.axis]
        if (picking := self._join_selection(site, (tensor, cut), label)) is not None:
            return picking
        if cut.selection and (label in axes.indexed or _needs_a_stretch(node)):
            return None
        cuts: list[Cut | None] = []
        for index, (other, own) in enumerate(zip((*site.inputs, *node.outputs), (*axes.inputs, *axes.outputs))):
            is_input, axis = index < len(site.inputs), own.index(label) if own and label in own else None
            if axis is not None and self.shape(other)[axis] == size:
                cuts.append(cut._replace(axis=axis))
            elif (axis is None or self.shape(other)[axis] == 1) if is_input else axis is None and _adds(axes, other):
                cuts.append(None)
            else:
                return None
        return Member(site, label, cuts[: len(site.inputs)], cuts[len(site.inputs) :])

    def _join_selection(self, site: Site, place: Place, label: Label) -> Member | None:
        """Return the member of a gather that picks rows by a mask, or of the scatter that puts them back."""
        axes, (_, cut), tensors = site.axes, place, (*site.inputs, *site.node.outputs)
        for indexed, (slot, column) in () if self._view.machine.compiles else axes.indexed.items():
            where = self._where_behind(site.inputs[slot], column)
            if where is None or not (cut.selection or indexed == label):
                continue
            data = {n: own for n, own in enumerate((*axes.inputs, *axes.outputs)) if own is not None and n != slot}
            whole = next(number for number, own in data.items() if indexed in own)
            axis, outer = data[whole].index(indexed), (cut.selection or cut).outer
            picked = Cut(0, 1, Selection(where, column, self.shape(tensors[whole])[axis], outer))
            cuts = [Cut(axis, outer) if n == whole else picked if n in data else None for n in range(len(tensors))]
            member = Member(site, indexed, cuts[: len(site.inputs)], cuts[len(site.inputs) :])
            if place in member.places():
                return member
        return None

    def _where_behind(self, indices: Tensor, column: int | None) -> Tensor | None:
        """Return the result of the first ``Where`` that lists ``indices``. No row is then picked twice."""
        passing = ("Identity", "Reshape", "Squeeze") if column is None else ("Identity",)

        def source(tensor: Tensor, types: Sequence[str]) -> Tensor:
            while tensor.node.type in types and tensor not in self._view.kept:
                tensor = self._view.inputs[tensor.node][0]
            return tensor

        found = source(indices, passing)
        if found.node.type == "Cast" and found.dtype in ("int32", "int64"):
            found = source(self._view.inputs[found.node][0], passing)
        if found.node.type != "Where" or found.shape != ((*indices.shape, 1) if column is None else indices.shape):
            return None
        # Each tf.boolean_mask has a Where of its own. Those of one mask list the same positions.
        mask = source(self._view.inputs[found.node][0], ("Identity", "Reshape") if found.shape[1] == 1 else ())
        return self._wheres.setdefault((mask, found.shape), found)

    def _join_reshape(self, site: Site, from_output: bool, cut: Cut, rows: int) -> Member | None:
        """The rows keep their place among the elements, so as many blocks come before them on either side."""
        source, result = self.shape(site.inputs[0]), site.node.outputs[0].shape
        known, other = (result, source) if from_output else (source, result)
        blocks = prod(known[: cut.axis]) * cut.outer
        for axis, size in enumerate(other):
            outer, rest = divmod(blocks, prod(other[:axis]))
            if outer and not rest and size % (outer * rows) == 0:
                found = Cut(axis, outer, cut.selection)
                first, second = (found, cut) if from_output else (cut, found)
                return Member(site, None, [first, None], [second])
        return None

    def _find_site(self, node: Node) -> Site | None:
        inputs = self._view.inputs[node]
        if not node.outputs or not (node.kind in PURE or node.kind is Kind.CHOICE):
            return None
        if node.type == "IdentityN":  # This ends a tf.custom_gradient. Only a later gradient needs its other inputs.
            inputs = inputs[:1]
        shapes = [self.shape(tensor) for tensor in inputs]
        call = Call(
            node.type,
            shapes,
            [tensor.shape for tensor in node.outputs],
            lambda name: node.op.get_attr(name),
            lambda slot: self._integers(inputs[slot]),
            lambda slot: self._integers(inputs[slot]) if self._is_fixed(inputs[slot]) else None,
        )
        axes = axes_of(call)
        if axes is None or len(axes.inputs) != len(inputs):
            return None
        data = [(tensor, labels) for tensor, labels in zip(inputs, axes.inputs) if labels is not None]
        # Only a reshape takes a reduction's result with whatever axes it has.
        if not all(self.has_steady_rank(t) or (axes.is_reshape and self.is_loose(t.node)) for t, _ in data):
            return None
        if any(len(labels) != len(self.shape(tensor)) or not tensor.nbytes for tensor, labels in data):
            return None
        dims = {tensor: self._dims(tensor, len(labels)) for tensor, labels in (*data, *zip(node.outputs, axes.outputs))}
        sized = {*axes.sizes, *(label for _, labels in data for label in labels)}
        for tensor, labels in zip(node.outputs, axes.outputs):
            is_as_planned = axes.keeps_dims or (len(labels) == len(tensor.shape) and self.has_steady_rank(tensor))
            is_sized = all(size is not None or label in sized for size, label in zip(dims[tensor], labels))
            if not (is_as_planned and is_sized and tensor.nbytes):
                return None
        operands = (slot for slot, labels in enumerate(axes.inputs) if labels is None and self._is_fixed(inputs[slot]))
        values = {slot: self._view.graph.value_of(inputs[slot]) for slot in operands}
        return Site(node, axes, inputs, dims, {slot: value for slot, value in values.items() if value is not None})

    def _dims(self, tensor: Tensor, rank: int) -> Dims:
        known = None if self.is_loose(tensor.node) else tensor.known_shape
        return (None,) * rank if known is None else known

    def _integers(self, tensor: Tensor) -> Any:
        value = self._view.graph.value_of(tensor) if prod(tensor.shape) <= LONGEST_OPERAND else None
        return None if value is None else value.ravel().tolist()

    def _is_fixed(self, tensor: Tensor) -> bool:
        """Return whether ``tensor`` follows from constants, ranks and known shapes alone."""
        view = self._view

        def is_source(other: Tensor) -> bool:
            node = other.node
            if node.type == "Rank":
                return self.has_steady_rank(view.inputs[node][0])
            return self._fixed.get(other) or view.uses[node].constant

        def sources(other: Tensor) -> Any:
            return () if is_source(other) or not _is_arithmetic(other) else view.inputs[other.node]

        if tensor not in self._fixed:
            found = reach([tensor], sources)
            self._fixed[tensor] = all((is_source(t) or _is_arithmetic(t)) and t not in view.kept for t in found)
        return self._fixed[tensor]

    def _rank_sources(self, tensor: Tensor) -> Any:
        node = tensor.node
        if _has_known_rank(tensor) or self._steady.get(tensor) or not self._follows_its_inputs(tensor):
            return ()
        inputs = self._view.inputs[node]
        return [inputs[_SHAPED[node.type]]] if node.type in _SHAPED else inputs[:1] if node.type in SWITCHES else inputs

    def _follows_its_inputs(self, tensor: Tensor) -> bool:
        """Return whether the rank of ``tensor`` is known, or is steady if those of its op's inputs are."""
        node = tensor.node
        if _has_known_rank(tensor):
            return True
        if node.type == "Squeeze":
            return bool(node.op.get_attr("squeeze_dims"))
        is_pure = node.kind in PURE or node.kind in (Kind.CHOICE, Kind.DRAW)
        return is_pure and node.type != "Merge" and not self.is_loose(node)


def _has_known_rank(tensor: Tensor) -> bool:
    """The length of a shape counts as a rank, as it gives one to whatever is reshaped by it."""
    return tensor.known_shape is not None and (tensor.static or tensor.node.kind is not Kind.SHAPE)


def _is_arithmetic(tensor: Tensor) -> bool:
    node = tensor.node
    is_pure = node.kind in PURE and node.kind not in (Kind.SHAPE, Kind.NOISE) and node.type not in (*SWITCHES, "Merge")
    return is_pure and not tensor.is_float and prod(tensor.shape) <= LONGEST_OPERAND


def _needs_a_stretch(node: Node) -> bool:
    """Return whether an op's piece must be rows that follow one another, and at least one."""
    return node.kind is Kind.NOISE or any(word in node.type for word in ("MatrixBandPart", "Conv", "Pool"))


def _adds(axes: Axes, result: Tensor) -> bool:
    is_number = result.dtype in ("int32", "int64") and axes.total is Total.SUM
    return axes.total is not None and (result.is_float or is_number)
