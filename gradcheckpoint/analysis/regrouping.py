"""Grappler regroups ``(gradient * y) * constant`` as ``gradient * (y * constant)``, and sums likewise.

The new inner product then runs in the forward pass, and is held. ``passes/fences.py`` prevents that where the constant
is a scalar, except for a target. The other products are simulated as Grappler leaves them, and gated. And a gate on an
op that Grappler may take an input from is not trusted to wait for that op's ancestors.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradcheckpoint.analysis.view import View
from gradcheckpoint.ir.graph import Node, Tensor

_FAMILIES = {"Mul": "*", "RealDiv": "*", "Div": "*", "Add": "+", "AddV2": "+", "Sub": "+"}
CONSTANT_FROM = {"Mul": 0, "RealDiv": 1}  # the first slot that may hold the constant. A divisor becomes a factor.


def regrouped_products(view: View) -> Iterator[tuple[Node, Node, Tensor]]:
    """Yield each backward ``(gradient * y) * constant`` as its inner product, its outer one and the constant."""
    readers: dict[Tensor, list[Node]] = {}
    for node in view.nodes:
        for buffer in view.uses[node].reads if node not in view.forward else ():
            readers.setdefault(buffer, []).append(node)
    for buffer, (outer, *others) in readers.items():
        inner = buffer.node
        if others or inner.type != "Mul" or inner in view.forward or not buffer.static:
            continue
        operands = view.inputs[outer][CONSTANT_FROM.get(outer.type, 2) :] if _family(outer) == "*" else ()
        factors = [tensor for tensor in operands if view.uses[tensor.node].constant]
        stashed = view.inputs[inner][1]
        if factors and stashed.node in view.forward and view.behind[stashed] and stashed.nbytes == buffer.nbytes:
            yield inner, outer, factors[0]


def regroupable(view: View) -> set[Node]:
    """Return the ops like ``a * b`` in ``(a * b) * constant``, from which Grappler may take either input away."""
    return {
        buffer.node
        for node in view.nodes
        if _family(node) and any(view.uses[tensor.node].constant for tensor in view.inputs[node])
        for buffer in view.uses[node].reads
        if _family(buffer.node) == _family(node)
    }


def _family(node: Node) -> str | None:
    """Return which ops Grappler may regroup ``node`` with. The products that a pass has added lie between fences."""
    return None if node.op is None and node.type in CONSTANT_FROM else _FAMILIES.get(node.type)
