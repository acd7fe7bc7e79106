"""Find the loop whose body holds both a loss and its gradients, as when a step is split into microbatches."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from gradcheckpoint.errors import ConfigError
from gradcheckpoint.graph import private_loops
from gradcheckpoint.graph.facts import Kind
from gradcheckpoint.graph.loops import Loop, loops_in
from gradcheckpoint.graph.view import Node, Tensor, View, data_ancestors


class Inside(NamedTuple):
    """The loss and the gradients as one iteration of ``loop`` leaves them."""

    loop: Loop
    losses: list[tf.Tensor]
    targets: list[tf.Tensor]

    def shapes(self) -> tuple[tuple[tf.Tensor, tuple[int, ...]], ...]:
        """Return the sizes that a functional loop's body, read by itself, would not know."""
        tensors = (t for node in self.loop.body.nodes for t in node.outputs if t.dtype not in ("resource", "variant"))
        return tuple((t.real, t.shape) for t in tensors if not t.static and t.real.shape.is_compatible_with(t.shape))


def find_inside(view: View) -> Inside | None:
    """Return the step inside a loop that sums a loss and gradients, if most of the backward pass lies there."""
    candidates = [loop for loop in loops_in(view) if loop.node.placed and not (loop.forward or loop.gradients())]
    if not candidates:
        return None
    of_loss = data_ancestors(view.losses)
    read = {*view.losses, *view.fetches, *(tensor for node in view.nodes for tensor in node.inputs)}
    outside = sum(node.kind is Kind.HEAVY and of_loss.isdisjoint(node.outputs) for node in view.nodes)
    for loop in candidates:
        losses: list[Tensor] = []
        targets: list[Tensor] = []
        for slot in loop.slots:
            result = slot.result
            if result in read and result and slot.following and (result.is_float or result.dtype == "variant"):
                (losses if result in of_loss else targets).append(slot.following)
        backward = {tensor.node for tensor in data_ancestors(targets) - data_ancestors(losses)}
        outweighs = not outside or sum(node.kind is Kind.HEAVY for node in backward) > outside
        if losses and outweighs and any(_reads_activation(node, backward) for node in backward):
            return Inside(loop, [t.real for t in losses], [t.real for t in targets])
    return None


def _reads_activation(node: Node, backward: set[Node]) -> bool:
    return any(t.node not in backward and t.is_float and t.shape and t.node.inputs for t in node.inputs)


def finished_loops(graph: tf.Graph) -> list[tuple[Any, tf.Operation]]:
    """If ``graph`` is the finished body of a functional loop, return it with that loop, and so on outwards."""
    found = []
    while private_loops.is_finished_body(graph):
        outer = graph.outer_graph
        op = next((op for op in outer.get_operations() if private_loops.traced_body(op) is graph), None)
        if op is None:
            raise ConfigError(
                f"the loss lies in {graph.name}, which is no longer the body of a loop, so an edit would be lost. "
                "Pass the loss and the gradients that the loop returns"
            )
        found.append((graph, op))
        graph = outer
    return found
