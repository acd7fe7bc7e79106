"""What running an op commits a step to, as a set of bits.

A gate makes one op wait for another, so whoever fetches the first then runs the second as well. That is allowed only if
the second *needs* nothing that the first does not. There are two sorts of need:

- An obligation: a placeholder that must be fed, or a side effect that happens. A fetch must not gain one.
- A condition: the branch of a Switch/Merge cond that must be taken. An op that waits for a dead op dies too.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable

from gradcheckpoint.graph.facts import SWITCHES, Kind
from gradcheckpoint.graph.view import Node, Tensor, View


def find_needs(view: View, fed: Collection[Tensor]) -> int:
    """Set ``needs`` on every node and tensor, and return the bits that are conditions. ``fed`` may be fed."""
    bits: dict[Hashable, int] = {}
    conditions = 0
    opposites: set[int] = set()

    def bit(key: Hashable) -> int:
        return bits.setdefault(key, 1 << len(bits))

    for node in view.nodes:
        needs = 0
        for tensor in node.inputs:
            needs |= tensor.needs
        if node.type in ("Merge", "RefMerge"):
            first, last = node.inputs[0].needs & conditions, node.inputs[-1].needs & conditions
            needs = needs & ~conditions | first & last
            # One side includes the other when a cond is nested in another on the same predicate.
            if len(node.inputs) > 2 or (first & last not in (first, last) and first ^ last not in opposites):
                conditions |= bit(node)  # not the two sides of one cond, so when it is alive is not known
                needs |= bit(node)
            needs |= _control_needs(node) & ~conditions
        elif node.type == "ControlTrigger":  # it runs whether the ops that it waits for are alive or dead
            needs |= _control_needs(node) & ~conditions
        else:
            needs |= _control_needs(node)
        if _is_obligation(node, view.closed):
            needs |= bit(node)
        node.needs = needs
        for tensor in node.outputs:
            # What lies after a fed tensor does not need what lies before it.
            tensor.needs = needs & conditions | bit(tensor) if tensor in fed else needs
        if node.type in SWITCHES:
            sides = [bit((predicate_of(node), side)) for side in (0, 1)]
            conditions |= sides[0] | sides[1]
            opposites.add(sides[0] | sides[1])
            for tensor, side in zip(node.outputs, sides):
                tensor.needs |= side
    return conditions


def predicate_of(switch: Node) -> Tensor:
    """Return the tensor that decides a Switch, before the Identity and Switch ops that carry it there."""
    tensor = switch.inputs[1]
    while tensor.node.type in ("Identity", "Switch", "Squeeze"):
        tensor = tensor.node.inputs[0]
    return tensor


def _control_needs(node: Node) -> int:
    needs = 0
    for other in node.controls:
        needs |= other.needs
    return needs


def _is_obligation(node: Node, closed: bool) -> bool:
    if closed:
        # A collective blocks until its peers run, so no op may come to wait for one that it did not wait for before.
        return node.effect and not node.type.startswith(("Assign", "Resource", "Rng"))
    return node.effect or (node.kind is Kind.FEED and not node.inputs)
