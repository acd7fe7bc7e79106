"""What running an op commits a step to, as a set of bits.

A gate makes one op wait for another, so whoever fetches the first then runs the second as well. That is allowed only if
the second *needs* nothing that the first does not. There are two sorts of need:

- An obligation: a placeholder that must be fed, or a side effect that happens. A fetch must not gain one.
- A condition: the branch of a Switch/Merge cond that must be taken. An op that waits for a dead op dies too.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable

from gradcheckpoint.analysis.view import Part, Table
from gradcheckpoint.ir.graph import Graph, Node, Tensor
from gradcheckpoint.ops.facts import SWITCHES, Kind


def find_needs(graph: Graph, fed: Collection[Tensor]) -> tuple[Table[Part, int], int]:
    """Return the needs of every node and tensor, and the bits that are conditions. ``fed`` may be fed."""
    found: Table[Part, int] = Table(0)
    bits: dict[Hashable, int] = {}
    conditions = 0
    opposites: set[int] = set()

    def bit(key: Hashable) -> int:
        return bits.setdefault(key, 1 << len(bits))

    for node in graph.nodes:
        inputs, needs, waited = graph.inputs[node], 0, 0
        for tensor in inputs:
            needs |= found[tensor]
        for other in node.controls:
            waited |= found[other]
        if node.type in ("Merge", "RefMerge"):
            first, last = found[inputs[0]] & conditions, found[inputs[-1]] & conditions
            needs = needs & ~conditions | first & last
            # One side includes the other when a cond is nested in another on the same predicate.
            if len(inputs) > 2 or (first & last not in (first, last) and first ^ last not in opposites):
                conditions |= bit(node)  # these are not the two sides of one cond, so the Merge is a condition itself
                needs |= bit(node)
            needs |= waited & ~conditions
        elif node.type == "ControlTrigger":  # this op runs even after a branch that is not taken
            needs |= waited & ~conditions
        else:
            needs |= waited
        if _is_obligation(node, graph.closed):
            needs |= bit(node)
        found[node] = needs
        for tensor in node.outputs:
            # What lies after a fed tensor does not need what lies before it.
            found[tensor] = needs & conditions | bit(tensor) if tensor in fed else needs
        if node.type in SWITCHES:
            sides = [bit((predicate_of(node), side)) for side in (0, 1)]
            conditions |= sides[0] | sides[1]
            opposites.add(sides[0] | sides[1])
            for tensor, side in zip(node.outputs, sides):
                found[tensor] |= side
    return found, conditions


def predicate_of(switch: Node) -> Tensor:
    """Return the tensor that decides a Switch, before the Identity and Switch ops that carry it there."""
    tensor = switch.inputs[1]
    while tensor.node.type in ("Identity", "Switch", "Squeeze"):
        tensor = tensor.node.inputs[0]
    return tensor


def _is_obligation(node: Node, closed: bool) -> bool:
    if closed:
        # A collective blocks until its peers run, so no op may be made to wait for a collective anew.
        return node.effect and not node.type.startswith(("Assign", "Resource", "Rng"))
    return node.effect or (node.kind is Kind.FEED and not node.inputs)
