"""Tell the forward part of a view from the backward part, by structure alone."""

from __future__ import annotations

from gradcheckpoint.graph.facts import Kind
from gradcheckpoint.graph.view import Node, View


def split(view: View) -> None:
    """Set ``node.forward`` on what the losses' values need, and on side work such as batch-norm updates."""
    # A loss returned under control_dependencies([train_op]) has every op as an ancestor. Those edges do not count.
    loss_nodes = {loss.node for loss in view.losses}
    data_ancestors = set(loss_nodes)
    for node in reversed(view.nodes):
        if node in data_ancestors:
            data_ancestors.update(tensor.node for tensor in node.inputs)
    # In a finished function every assignment is a goal, and later reads wait for it.
    late = set() if view.closed else {goal for goal in view.goals if goal not in data_ancestors}
    for node in view.nodes:
        if any(other in late for other in node.predecessors()):
            late.add(node)

    needed = set(loss_nodes)
    for node in reversed(view.nodes):
        if node in needed:
            node.forward = node not in late
            needed.update(tensor.node for tensor in node.inputs)
            if node.forward:
                needed.update(node.controls)
    _adopt_side_work(view)


def _adopt_side_work(view: View) -> None:
    """Moving averages and metrics hang off the forward pass as small islands, with no data edge to the gradients."""
    leader: dict[Node, Node] = {}

    def find(node: Node) -> Node:
        while leader[node] is not node:
            leader[node] = node = leader[leader[node]]
        return node

    for node in view.nodes:
        if not node.forward and node.kind not in (Kind.CONSTANT, Kind.VARIABLE, Kind.FEED):
            leader[node] = node
            for tensor in node.inputs:
                if tensor.node in leader:
                    leader[find(tensor.node)] = find(node)
    islands: dict[Node, list[Node]] = {}
    for node in leader:
        islands.setdefault(find(node), []).append(node)
    if not islands:
        return
    largest = max(map(len, islands.values()))
    gradients = {tensor.node for tensor in view.fetches if tensor.is_float and tensor.shape}
    side = {
        node
        for members in islands.values()
        if 2 * len(members) < largest
        and any(node.effect for node in members)
        and not any(node in gradients or node.kind in (Kind.HEAVY, Kind.LOOP) for node in members)
        for node in members
    }

    def is_early(other: Node) -> bool:
        # A step counter may wait for the updates only through the control inputs of its constant.
        return other.forward or (other not in leader and all(control.forward for control in other.controls))

    for node in view.nodes:
        if node in side and all(map(is_early, node.predecessors())):
            node.forward = True
            for other in node.predecessors():
                other.forward = True
