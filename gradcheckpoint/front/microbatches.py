"""Find the loop whose body holds both a loss and its gradients, as when a step is split into microbatches."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import tensorflow as tf

from gradcheckpoint.errors import ConfigError
from gradcheckpoint.front.request import Request
from gradcheckpoint.ir.graph import Graph, Node, Tensor, data_ancestors
from gradcheckpoint.ir.loops import Loop, loops_in
from gradcheckpoint.ops.facts import Kind
from gradcheckpoint.tf import private_loops


class Inside(NamedTuple):
    """The loss and the gradients as one iteration of ``loop`` leaves them."""

    loop: Loop
    losses: list[tf.Tensor]
    targets: list[tf.Tensor]

    def request(self, outer: Request) -> Request:
        """Return the request for one iteration."""
        options = (
            outer.options if self.loop.function is None else replace(outer.options, shapes=self._shapes(), keep=())
        )
        return Request(self.losses, self.targets, options, only_keep=outer.only_keep)

    def around(self) -> list[tuple[Any, tf.Operation]]:
        """Return the body of a functional loop with its op, which has to be given the edited body."""
        return [] if self.loop.function is None else [(self.loop.function, self.loop.node.op)]

    def note(self) -> str:
        return f"the loss and its gradients are computed inside {self.loop.node.name}; figures are for one iteration"

    def _shapes(self) -> tuple[tuple[tf.Tensor, tuple[int, ...]], ...]:
        """Return the sizes that a functional loop's body, read by itself, would not know."""
        tensors = (t for node in self.loop.body.nodes for t in node.outputs if t.dtype not in ("resource", "variant"))
        return tuple((t.real, t.shape) for t in tensors if not t.static and t.real.shape.is_compatible_with(t.shape))


def find_inside(graph: Graph) -> Inside | None:
    """Return the step inside a loop that sums a loss and gradients, if most of the backward pass lies there."""
    candidates = [loop for loop in loops_in(graph) if loop.node.placed and not (loop.forward or loop.gradients())]
    if not candidates:
        return None
    of_loss = data_ancestors(graph.losses)
    read = {*graph.losses, *graph.fetches, *(tensor for node in graph.nodes for tensor in node.inputs)}
    outside = sum(node.kind is Kind.HEAVY and of_loss.isdisjoint(node.outputs) for node in graph.nodes)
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
