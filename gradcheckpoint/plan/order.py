"""The order in which a step's ops run: as TensorFlow would run them, and as gates will make them run."""

from __future__ import annotations

import heapq
from collections.abc import Mapping
from dataclasses import replace
from math import inf
from types import MappingProxyType

from gradcheckpoint.graph.facts import COPYABLE, Kind
from gradcheckpoint.graph.view import Node, Tensor, View
from gradcheckpoint.plan.keeps import DRAWN
from gradcheckpoint.plan.regrouping import regrouped_products

_LONGEST_LAZY_CHAIN = 16


def eager_order(view: View) -> list[Node]:
    """Return the nodes as the executor runs an ungated graph: each as soon as its inputs are there."""
    stand_ins = {}
    for inner, outer, factor in regrouped_products(view):
        flowing, stashed = inner.inputs
        early = replace(inner, inputs=[stashed, factor], controls=(), reads=stashed.buffers, reuses=stashed.buffers)
        reads = tuple(dict.fromkeys((*inner.makes, *flowing.buffers)))
        stand_ins.update(
            {inner: early, outer: replace(outer, inputs=[*outer.inputs, flowing], reads=reads, reuses=reads)}
        )
    start: dict[Node, float] = {}
    for node in view.nodes:
        start[node] = max([start.get(o, 0.0) + o.cost for o in stand_ins.get(node, node).predecessors()], default=0.0)
    # Forward ops that need only variables and feeds are all ready at once, but threads take them one chain at a time.
    lazy = {node for node in lazy_nodes(view) if node.forward and not _is_held(node)}
    order: dict[Node, None] = {}
    for node in (*sorted((n for n in view.nodes if n not in lazy), key=start.__getitem__), *view.nodes):
        _emit(node, order, stand_ins)
    return [stand_ins.get(node, node) for node in order]


def _is_held(node: Node) -> bool:
    return bool(node.makes) and not node.reuses and node.kind not in (Kind.DRAW, Kind.NOISE)


def lazy_nodes(view: View) -> set[Node]:
    """Return the nodes that are best run just before their first reader.

    They are the short, cheap chains that start from nothing (weight noise, the optimizer's temporaries) or, in the
    backward pass, from forward values alone. Left to the executor, they all run far ahead of need.
    """
    read = {other for node in view.nodes for other in node.predecessors()}
    read.difference_update(view.goals, (loss.node for loss in view.losses))
    depth: dict[Node, int] = {}
    for node in view.nodes:
        if node.effect and (node.reads or node.makes):
            continue
        chain = 0
        for other in node.predecessors():
            if other.forward == node.forward:
                chain = max(chain, depth.get(other, _LONGEST_LAZY_CHAIN + 1))
        chain += bool(node.makes)
        is_heavy = node.kind is Kind.LOOP or (node.kind is Kind.HEAVY and (node.forward or bool(node.reads)))
        if chain <= _LONGEST_LAZY_CHAIN and node in read and not is_heavy:
            depth[node] = chain
    return set(depth)


def can_move(node: Node) -> bool:
    """Return whether a gated copy of ``node`` may take its place for all readers."""
    # Rounding cannot change a choice among integers, such as the Unique of a sparse update.
    is_exact_choice = node.kind is Kind.CHOICE and not any(tensor.is_float for tensor in node.inputs)
    return (
        (node.kind in COPYABLE or is_exact_choice)
        and node.kept is None
        and not any(tensor.kept for tensor in node.outputs)
    )


def lean_order(view: View) -> list[Node]:
    """Return the nodes in an order that frees early: the forward pass as written, and the backward pass as its mirror.

    A backward op's turn comes when the mirror reaches the last forward read of what it reads. An op that reads nothing
    from the forward pass, such as a weight's update, follows its inputs at once.
    """
    hurried = _hurried(view)
    lazy = lazy_nodes(view) - hurried
    index = {node: number for number, node in enumerate(view.nodes)}
    waiting = dict.fromkeys(view.nodes, 0)
    successors: dict[Node, list[Node]] = {node: [] for node in view.nodes}
    for node in view.nodes:
        for other in node.predecessors():
            successors[other].append(node)
            waiting[node] += 1

    order: dict[Node, None] = {}
    last_read: dict[Tensor, int] = {}
    mirror: dict[Node, float] = {}  # for a lazy node, which hands it on to its readers
    ready = [node for node in view.nodes if not waiting[node]]
    for forward in (True, False):
        heap: list[tuple[float, int, Node]] = []
        postponed = []
        turn = inf
        while ready or heap:
            if ready:
                node = ready.pop()
                if node.forward != forward and forward:
                    postponed.append(node)
                    continue
                own = -1.0
                if not forward:
                    own = max([own, *(last_read.get(b, -1) for b in node.reads)])
                    own = max([own, *(mirror.get(t.node, -1) for t in node.inputs if t.node not in order)])
                if node in lazy:
                    mirror[node] = own
                elif node in hurried or not (node.reads or node.makes or node.effect):
                    heapq.heappush(heap, (-inf, index[node] - len(index), node))
                    continue
                else:
                    heapq.heappush(heap, (0.0 if forward else -(turn if own < 0 else own), index[node], node))
                    continue
            else:
                key, _, node = heapq.heappop(heap)
                turn = turn if key == -inf else -key
                _emit(node, order)
            for successor in successors[node]:
                waiting[successor] -= 1
                if not waiting[successor]:
                    ready.append(successor)
        ready = postponed
        if forward:
            for node in view.nodes:
                if node.forward:
                    _emit(node, order)
            for position, node in enumerate(order):
                last_read.update(dict.fromkeys((*node.reads, *node.makes), position))
    return list(order)


def _hurried(view: View) -> set[Node]:
    """Return the kept draws that will run at once, as a gate would make whoever fetches them feed more."""
    loss_needs = 0
    for loss in view.losses:
        loss_needs |= loss.needs
    return {
        node
        for node in view.nodes
        if node.forward and (node.kept == DRAWN or node.type == "DeepCopy") and loss_needs & ~node.needs
    }


def _emit(node: Node, order: dict[Node, None], stand_ins: Mapping[Node, Node] = MappingProxyType({})) -> None:
    """Append ``node`` to ``order``, after those of its ancestors that are not there yet."""
    stack = [node]
    while stack:
        missing = [other for other in stand_ins.get(stack[-1], stack[-1]).predecessors() if other not in order]
        if missing:
            stack += reversed(missing)
        else:
            order[stack.pop()] = None
