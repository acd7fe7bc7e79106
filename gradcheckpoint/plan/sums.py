"""``AddN`` holds all its terms until the last is there. A running sum does not."""

from __future__ import annotations

from gradcheckpoint.graph.facts import SUMS
from gradcheckpoint.graph.view import Node, View, readers_of, synthetic
from gradcheckpoint.plan.changes import Changes, drop_unread, reroute


def split_sums(view: View, order: list[Node], notable: int) -> list[Node]:
    """Turn each wide backward ``AddN`` into a running sum, so that a term is freed as soon as it is made."""
    sums = [
        node
        for node in order
        if node.type in SUMS and not node.forward and min(len(node.inputs), len(node.reads)) > 2
        if node.makes and node.makes[0].nbytes >= notable and node.makes[0].is_float
    ]
    if not sums:
        return order
    view.nodes = order
    changes = Changes(view)
    position = {node: index for index, node in enumerate(order)}
    readers = readers_of(order)
    goals = set(view.goals)
    for node in sums:
        total, *terms, last = sorted(node.inputs, key=lambda tensor: position[tensor.node])
        # In a branch, Grappler may turn x + x into a product that is never alive.
        terms.insert(0, terms.pop(next((n for n, term in enumerate(terms) if term.buffers != total.buffers), 0)))
        for term in terms:
            partial = synthetic("AddV2", "partial", [total, term], node, node.outputs)
            # A forward term is there long before it is wanted.
            position[partial] = max(
                position[node] - 1 if term.node.forward else position[term.node], position[total.node]
            )
            total = changes.add(partial, order[position[partial]])
        before = order[position[node] - 1]
        if node in goals or node.controls or node.type != "AddN":
            # A target keeps its op, and an op keeps its number of inputs.
            zeros = synthetic("Zeros", "zeros", [changes.shape_of(last, before)], node, node.outputs)
            node.inputs = [total, last, *[changes.add(zeros, before)] * len(terms)]
        else:
            final = synthetic("AddV2", "total", [total, last], node, node.outputs)
            reroute(readers.get(node.outputs[0], ()), node.outputs[0], changes.add(final, before))
            position[final] = position[before]
    changes.commit()
    drop_unread(view)
    return view.nodes
