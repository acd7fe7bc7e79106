"""Apply the axis rules to the nodes of a view: how each can be split, if it can."""

from __future__ import annotations

from math import prod
from typing import Any

from gradcheckpoint.analysis.view import View
from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ir.pieces import Cut, Dims, Member, Site
from gradcheckpoint.ir.traversal import reach
from gradcheckpoint.ops.axes import Axes, Call, Total
from gradcheckpoint.ops.axis_rules import axes_of
from gradcheckpoint.ops.facts import LONGEST_OPERAND, PURE, SWITCHES, Kind

_REDUCTIONS = frozenset({"All", "Any", "EuclideanNorm", "Max", "Mean", "Min", "Prod", "Sum"})
_SHAPED = {"Reshape": 1, "BroadcastTo": 1, "Fill": 0, "Zeros": 0}  # the slot of the input that gives the rank


class Cuts:
    """Answers for the nodes of one view, and remembers what it has found."""

    def __init__(self, view: View) -> None:
        self._view = view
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
            return self._join_reshape(site, is_output, cut, rows) if is_output or tensor is site.inputs[0] else None
        labels = axes.outputs[tensor.index] if is_output else axes.inputs[site.inputs.index(tensor)]
        if labels is None or labels[cut.axis] not in axes.free:
            return None
        label, size = labels[cut.axis], self.shape(tensor)[cut.axis]
        cuts: list[Cut | None] = []
        for index, (other, own) in enumerate(zip((*site.inputs, *node.outputs), (*axes.inputs, *axes.outputs))):
            is_input, axis = index < len(site.inputs), own.index(label) if own and label in own else None
            if axis is not None and self.shape(other)[axis] == size:
                cuts.append(Cut(axis, cut.outer))
            elif (axis is None or self.shape(other)[axis] == 1) if is_input else axis is None and _adds(axes, other):
                cuts.append(None)
            else:
                return None
        return Member(site, label, cuts[: len(site.inputs)], cuts[len(site.inputs) :])

    def _join_reshape(self, site: Site, from_output: bool, cut: Cut, rows: int) -> Member | None:
        """The rows keep their place among the elements, so as many blocks come before them on either side."""
        source, result = self.shape(site.inputs[0]), site.node.outputs[0].shape
        known, other = (result, source) if from_output else (source, result)
        blocks = prod(known[: cut.axis]) * cut.outer
        for axis, size in enumerate(other):
            outer, rest = divmod(blocks, prod(other[:axis]))
            if outer and not rest and size % (outer * rows) == 0:
                first, second = (Cut(axis, outer), cut) if from_output else (cut, Cut(axis, outer))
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


def _adds(axes: Axes, result: Tensor) -> bool:
    is_number = result.dtype in ("int32", "int64") and axes.total is Total.SUM
    return axes.total is not None and (result.is_float or is_number)
