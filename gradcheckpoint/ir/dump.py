"""A graph as text, for people who work on a stage and for tests."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from gradcheckpoint.ir.graph import Graph, Node, Tensor


def dump(graph: Graph, notes: Callable[[Node], Iterable[str]] = lambda node: ()) -> str:
    """Return one line for each node, such as ``h: float32[8, 4] = Tanh(x)``, with its ``notes`` as a comment."""
    lines = []
    for node in graph.nodes:
        results = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in node.outputs)
        waits = (f"^{other.name}" for other in graph.controls[node])
        inputs = ", ".join([*map(short_name, graph.inputs[node]), *waits])
        comment = ", ".join(notes(node))
        lines.append(f"{node.name}{results and ': '}{results} = {node.type}({inputs}){comment and '  # '}{comment}")
    return "\n".join(lines)


def short_name(tensor: Tensor) -> str:
    """Return the name of a tensor, without the ``:0`` of a first output."""
    return tensor.name.removesuffix(":0")
