"""Find the ``IdentityN`` ops that seem to make each weight's update wait for all gradients.

Keras' optimizers sum the gradients over the replicas. With one replica, all that remains of that is one ``IdentityN``
over all of them. Grappler drops it. A plan that kept to it would hold gradients that the plain step frees.
"""

from __future__ import annotations

from gradcheckpoint.analysis.view import View
from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ir.traversal import reach


def unbundled_inputs(view: View) -> dict[Node, list[Tensor]]:
    """Return, for each reader of such an op, what it reads once the op is dropped."""
    graph = view.graph
    # The op carries a custom gradient. Only in a finished function is it known that no later gradient will need that.
    bundles = {node for node in view.nodes if node.type == "IdentityN" and node not in view.forward}
    if not bundles or not graph.closed or view.machine.compiles:  # XLA orders the updates by itself
        return {}
    results = (tensor.node for tensor in (*graph.losses, *graph.fetches))
    bundles.difference_update(reach(results, lambda node: [tensor.node for tensor in graph.inputs[node]]))
    bundles = {node for node in bundles if not graph.controls[node]}

    def source(tensor: Tensor) -> Tensor:
        while tensor.node in bundles:
            tensor = graph.inputs[tensor.node][tensor.index]
        return tensor

    readers = (node for node in view.nodes if any(tensor.node in bundles for tensor in graph.inputs[node]))
    return {node: [*map(source, graph.inputs[node])] for node in readers}
