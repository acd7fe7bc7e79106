"""The order in which a step's ops run: as TensorFlow would run them, and as gates will make them run."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf

from gradcheckpoint.analysis.bundles import unbundled_inputs
from gradcheckpoint.analysis.fused_norms import fused_norms
from gradcheckpoint.analysis.regrouping import regrouped_products
from gradcheckpoint.analysis.variable_buffers import old_value_readers
from gradcheckpoint.analysis.view import Table, Use, View
from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ops.facts import COPYABLE, Kind
from gradcheckpoint.ops.reasons import Reason, Why
from gradcheckpoint.plan.timeline import Schedule, Timeline

_LONGEST_LAZY_CHAIN = 16


def as_it_is(view: View) -> Timeline:
    """Simulate the graph as the executor runs it without gates: each op as soon as its inputs are there."""
    uses, predecessors = _as_grappler_leaves_it(view)
    start: dict[Node, float] = {}
    for node in view.nodes:
        start[node] = max([start.get(o, 0.0) + uses[o].cost for o in predecessors[node]], default=0.0)
    # Forward ops that need only variables and feeds are all ready at once, but threads take them one chain at a time.
    lazy = {node for node in lazy_nodes(view) if node in view.forward and not _is_held(node, uses[node])}
    lazy |= view.overwritten  # such a read takes memory only from the update on
    order: dict[Node, None] = {}
    for node in (*sorted((n for n in view.nodes if n not in lazy), key=start.__getitem__), *view.nodes):
        _emit(node, order, predecessors)
    sizes = Table(0, {**view.sizes, **{norm.outputs[5]: nbytes for norm, nbytes in fused_norms(view).items()}})
    return Timeline(Schedule.of(replace(view, uses=uses, sizes=sizes), list(order)))


def _as_grappler_leaves_it(view: View) -> tuple[Mapping[Node, Use], Mapping[Node, Sequence[Node]]]:
    """Return the uses and the predecessors of the nodes once Grappler has dropped bundles and regrouped products."""
    uses, predecessors = Table(Use(), view.uses), dict(view.graph.predecessors)
    for node, inputs in unbundled_inputs(view).items():
        predecessors[node] = (*(tensor.node for tensor in inputs), *view.controls[node])
    for inner, outer, factor in regrouped_products(view):
        flowing, stashed = view.inputs[inner]
        reads = tuple(dict.fromkeys((*uses[inner].makes, *view.behind[flowing])))
        uses[inner] = uses[inner]._replace(reads=view.behind[stashed], reuses=view.behind[stashed])
        uses[outer] = uses[outer]._replace(reads=reads, reuses=reads)
        predecessors[inner] = stashed.node, factor.node
        predecessors[outer] = (*(tensor.node for tensor in (*view.inputs[outer], flowing)), *outer.controls)
    return uses, predecessors


def _is_held(node: Node, use: Use) -> bool:
    return bool(use.makes) and not use.reuses and node.kind not in (Kind.DRAW, Kind.NOISE)


def lazy_nodes(view: View) -> set[Node]:
    """Return the nodes that are best run just before their first reader.

    They are the short, cheap chains that start from nothing (weight noise, the optimizer's temporaries) or, in the
    backward pass, from forward values alone. Left to the executor, they all run far ahead of need.
    """
    predecessors, forward = view.graph.predecessors, view.forward
    read = {other for node in view.nodes for other in predecessors[node]} - view.graph.ends
    depth: dict[Node, int] = {}
    for node in view.nodes:
        use, is_forward = view.uses[node], node in forward
        if node.effect and (use.reads or use.makes):
            continue
        chain = 0
        for other in predecessors[node]:
            if (other in forward) == is_forward:
                chain = max(chain, depth.get(other, _LONGEST_LAZY_CHAIN + 1))
        chain += bool(use.makes)
        is_heavy = node.kind is Kind.LOOP or (node.kind is Kind.HEAVY and (is_forward or bool(use.reads)))
        if chain <= _LONGEST_LAZY_CHAIN and node in read and not is_heavy:
            depth[node] = chain
    return set(depth)


def can_move(view: View, node: Node) -> bool:
    """Return whether a gated copy of ``node`` may take its place for all readers."""
    # Rounding cannot change a choice among integers, such as the Unique of a sparse update.
    is_exact_choice = node.kind is Kind.CHOICE and not any(tensor.is_float for tensor in node.inputs)
    return (node.kind in COPYABLE or is_exact_choice) and view.kept.keys().isdisjoint((node, *node.outputs))


def lean_order(view: View) -> list[Node]:
    """Return the nodes in an order that frees early: the forward pass as written, and the backward pass as its mirror.

    A forward op that frees as much as it takes, such as the addition of a branch to a sum, follows its inputs at once.
    A backward op's turn comes when the mirror reaches the last forward read of what it reads. One that reads nothing
    from the forward pass, such as a weight's update, also follows its inputs at once.
    """
    uses, predecessors, hurried = view.uses, _with_updates_last(view), _hurried(view)
    lazy = lazy_nodes(view) - hurried
    freeing = _freeing(view, lazy)
    index = {node: number for number, node in enumerate(view.nodes)}
    waiting = dict.fromkeys(view.nodes, 0)
    successors: dict[Node, list[Node]] = {node: [] for node in view.nodes}
    for node in view.nodes:
        for other in predecessors[node]:
            successors[other].append(node)
            waiting[node] += 1

    order: dict[Node, None] = {}
    for node in view.nodes if view.copying else ():  # a read that waits for nothing starts the step
        if node in hurried and node in view.copying and not any(predecessors[other] for other in predecessors[node]):
            _emit(node, order, predecessors)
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
                if forward and node not in view.forward:
                    postponed.append(node)
                    continue
                own = -1.0
                if not forward:
                    own = max([own, *(last_read.get(b, -1) for b in uses[node].reads)])
                    own = max([own, *(mirror.get(t.node, -1) for t in view.inputs[node] if t.node not in order)])
                if node in lazy:
                    mirror[node] = own
                elif node in hurried or node in freeing or not (uses[node].reads or uses[node].makes or node.effect):
                    heapq.heappush(heap, (-inf, index[node] - len(index), node))
                    continue
                else:
                    heapq.heappush(heap, (0.0 if forward else -(turn if own < 0 else own), index[node], node))
                    continue
            else:
                key, _, node = heapq.heappop(heap)
                turn = turn if key == -inf else -key
                _emit(node, order, predecessors)
            for successor in successors[node]:
                waiting[successor] -= 1
                if not waiting[successor]:
                    ready.append(successor)
        ready = postponed
        if forward:
            for node in view.nodes:
                if node in view.forward:
                    _emit(node, order, predecessors)
            for position, node in enumerate(order):
                last_read.update(dict.fromkeys((*uses[node].reads, *uses[node].makes), position))
    return list(order)


def _with_updates_last(view: View) -> Mapping[Node, Sequence[Node]]:
    """Return the predecessors of the nodes if each update of a variable follows the readers of its old value."""
    predecessors, updates = view.graph.predecessors, old_value_readers(view)
    if not updates:
        return predecessors
    later: set[Node] = set()  # Waiting for an op that follows an update could close a cycle.
    for node in view.nodes:
        if node in updates or not later.isdisjoint(predecessors[node]):
            later.add(node)
    more = {node: [*predecessors[node], *(r for r in readers if r not in later)] for node, readers in updates.items()}
    return {**predecessors, **more}


def _freeing(view: View, lazy: set[Node]) -> set[Node]:
    """Return the cheap forward ops that alone read, in the forward pass, at least as much as they make."""
    forward = [node for node in view.nodes if node in view.forward]
    readers = Counter(buffer for node in forward for buffer in view.uses[node].reads)
    found = set()
    for node in forward:
        use = view.uses[node]
        if node.kind in (Kind.ELEMENTWISE, Kind.LIGHT) and node not in lazy and use.reads:
            freed = sum(view.sizes[buffer] for buffer in use.reads if readers[buffer] == 1 and buffer.node not in lazy)
            if freed >= sum(view.sizes[buffer] for buffer in use.makes):
                found.add(node)
    return found


def _hurried(view: View) -> set[Node]:
    """Return the nodes that take memory and will run at once, as they get no gate.

    They are the reads that copy a variable, and the kept draws whose gate would make whoever fetches them feed more.
    """
    loss_needs, drawn = 0, Why(Reason.DRAWN)
    for loss in view.graph.losses:
        loss_needs |= view.needs[loss]
    draws = (node for node in view.nodes if view.kept.get(node) == drawn or node.type == "DeepCopy")
    reads = {node for node in view.copying if node.kind is Kind.READ}
    return reads | {node for node in draws if node in view.forward and loss_needs & ~view.needs[node]}


def _emit(node: Node, order: dict[Node, None], predecessors: Mapping[Node, Sequence[Node]]) -> None:
    """Append ``node`` to ``order``, after those of its ancestors that are not there yet."""
    stack = [node]
    while stack:
        missing = [other for other in predecessors[stack[-1]] if other not in order]
        if missing:
            stack += reversed(missing)
        else:
            order[stack.pop()] = None
