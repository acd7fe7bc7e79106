"""How many iterations a loop runs, from the counters in its condition."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gradcheckpoint.ir.graph import Tensor
from gradcheckpoint.ir.loops import Slot, unwrapped


def count_trips(slots: Sequence[Slot], test: Tensor, value: Callable[[Tensor], int | None]) -> int | None:
    """Return the most iterations that the counters in the condition ``test`` allow, if any is known."""
    counters = {slot.inside: slot for slot in slots if slot.following is not None}
    bounds = []
    terms = [test]
    while terms:
        node = unwrapped(terms.pop()).node
        if node.type in ("LogicalAnd", "Squeeze"):
            terms += node.inputs
        elif node.type in ("Less", "LessEqual", "Greater", "GreaterEqual"):
            rising = 1 if node.type.startswith("Less") else -1
            for (counter, limit), sign in ((node.inputs, rising), (node.inputs[::-1], -rising)):
                slot = counters.get(unwrapped(counter))
                first, step, last = (value(slot.start), _step(slot, value), value(limit)) if slot else (None,) * 3
                if first is not None and last is not None and step is not None and step * sign > 0:
                    distance = (last - first) * sign + node.type.endswith("Equal")
                    bounds.append(max(0, -(-distance // abs(step))))
    return min(bounds, default=None)


def _step(slot: Slot, value: Callable[[Tensor], int | None]) -> int | None:
    node = unwrapped(slot.following or slot.inside).node
    if node.type in ("Add", "AddV2", "Sub"):
        for counter, other in (node.inputs, node.inputs[::-1])[: 1 if node.type == "Sub" else 2]:
            step = value(other)
            if unwrapped(counter) is slot.inside and step is not None:
                return -step if node.type == "Sub" else step
    return None
