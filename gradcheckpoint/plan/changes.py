"""Add nodes to a view, reroute their readers, and drop what is left unread."""

from __future__ import annotations

from collections.abc import Collection

from gradcheckpoint.graph.view import Node, Tensor, View, spec, synthetic
from gradcheckpoint.plan import buffers


class Changes:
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


def reroute(readers: Collection[Node], old: Tensor, new: Tensor) -> None:
    for reader in readers:
        reader.inputs = [new if tensor is old else tensor for tensor in reader.inputs]


def reads_forward(tensor: Tensor) -> bool:
    return any(buffer.node.forward for buffer in tensor.buffers)


def drop_unread(view: View) -> None:
    """Remove the nodes that no loss or target needs any more."""
    needed = {*view.goals, *(loss.node for loss in view.losses)}
    for node in reversed(view.nodes):
        if node in needed:
            needed.update(node.predecessors())
    view.nodes = [node for node in view.nodes if node in needed]
