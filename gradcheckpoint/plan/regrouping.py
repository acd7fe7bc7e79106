"""Grappler regroups ``(gradient * y) * constant`` as ``gradient * (y * constant)``, and sums likewise.

The new inner product then runs in the forward pass, and is held. Most such products are fenced. Those that cannot be,
being targets or of another dtype, are simulated as Grappler leaves them, and gated. And no op that Grappler may take
an input from is trusted, as a gate, to stand for its ancestors.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradcheckpoint.graph.view import Node, Tensor, View, readers_of, synthetic
from gradcheckpoint.plan.changes import Changes, drop_unread, reads_forward, reroute

_FAMILIES = {"Mul": "*", "RealDiv": "*", "Div": "*", "Add": "+", "AddV2": "+", "Sub": "+"}


def fence_products(view: View) -> None:
    """Make each backward product with a scalar a ``MulNoNan``: the same unless the scalar is 0, and not regrouped."""
    products = [node for node in view.nodes if node.type == "Mul" and not node.forward and node.makes]
    with_forward = {node for node in products if any(map(reads_forward, node.inputs))}
    beside_one = {buffer.node for node in with_forward for buffer in node.reads}
    readers = readers_of(view.nodes) if with_forward else {}
    changes, goals = Changes(view), set(view.goals)
    for node in products:
        result = node.outputs[0]
        is_next_to_one = node in beside_one or any(buffer.node in with_forward for buffer in node.reads)
        if is_next_to_one and node not in goals and result.dtype in ("float16", "float32", "float64"):
            for other, factor in (node.inputs, node.inputs[::-1]):
                if factor.node.constant and factor.static and not factor.shape:
                    fenced = synthetic("MulNoNan", "fenced", [other, factor], node, [result])
                    fenced.controls, fenced.needs = node.controls, node.needs
                    reroute(readers.get(result, ()), result, changes.add(fenced, node))
                    break
    changes.commit()
    drop_unread(view)


def regrouped_products(view: View) -> Iterator[tuple[Node, Node, Tensor]]:
    """Yield each backward ``(gradient * y) * constant`` as its inner product, its outer one and the constant."""
    readers: dict[Tensor, list[Node]] = {}
    for node in view.nodes:
        for buffer in node.reads if not node.forward else ():
            readers.setdefault(buffer, []).append(node)
    for buffer, (outer, *others) in readers.items():
        inner = buffer.node
        if others or inner.type != "Mul" or outer.type != "Mul" or inner.forward or not buffer.static:
            continue
        factors = [tensor for tensor in outer.inputs if tensor.node.constant]
        stashed = inner.inputs[1]
        if factors and stashed.node.forward and stashed.buffers and stashed.nbytes == buffer.nbytes:
            yield inner, outer, factors[0]


def regroupable(view: View) -> set[Node]:
    """Return the ops like ``a * b`` in ``(a * b) * constant``, from which Grappler may take either input away."""
    return {
        buffer.node
        for node in view.nodes
        if node.type in _FAMILIES and any(tensor.node.constant for tensor in node.inputs)
        for buffer in node.reads
        if _FAMILIES.get(buffer.node.type) == _FAMILIES[node.type]
    }
