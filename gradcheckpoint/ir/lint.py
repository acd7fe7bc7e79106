"""Check that a graph is well formed. The pipeline does so after the last pass, and the tests after each."""

from __future__ import annotations

from gradcheckpoint.errors import CheckpointError
from gradcheckpoint.ir.graph import Graph, Node


def lint(graph: Graph) -> None:
    """Raise ``CheckpointError``, with the name of the node, if ``graph`` could not run as it stands."""
    earlier: set[Node] = set()
    for node in graph.nodes:
        if node in earlier:
            raise _fault(node, "stands in the graph twice")
        if not earlier.issuperset(graph.predecessors[node]):
            other = next(other for other in graph.predecessors[node] if other not in earlier)
            raise _fault(node, f"needs {other.name}, which does not come before it")
        earlier.add(node)
    for node, inputs in graph.rerouted.items():
        if len(inputs) < len(node.inputs):
            raise _fault(node, f"has {len(inputs)} inputs, and was made with {len(node.inputs)}")
        for old, new in zip(node.inputs, inputs):
            if new.dtype != old.dtype:
                raise _fault(node, f"reads the {new.dtype} {new.name} in place of the {old.dtype} {old.name}")
    for node in graph.ends - earlier:
        raise _fault(node, "is a loss or a target, but is not in the graph")


def _fault(node: Node, problem: str) -> CheckpointError:
    return CheckpointError(
        f"{node.name} ({node.type}) {problem}. This is a fault in gradcheckpoint, and the graph is unchanged"
    )
