"""Hold the masks that cannot be recomputed, such as dropout's, as one bit an element."""

from __future__ import annotations

from math import prod

from gradcheckpoint.graph.facts import Kind
from gradcheckpoint.graph.view import Tensor, View, readers_of, spec, synthetic
from gradcheckpoint.plan.changes import Changes, reroute
from gradcheckpoint.plan.keeps import is_mask


def packable_masks(view: View, notable: int) -> list[Tensor]:
    """Return the masks that have to be kept and are large enough to be worth packing."""
    return [
        tensor
        for node in view.nodes
        if node.forward and node.kept and node.kind is Kind.STEP and node.scope != ""
        for tensor in node.makes
        if is_mask(tensor) and not tensor.kept and tensor.size >= max(notable // 4, 1024)
    ]


def pack_masks(view: View, masks: list[Tensor]) -> None:
    """Keep each mask as one bit an element. Every reader gets it unpacked, which the planner is free to repeat."""
    changes = Changes(view)
    readers = readers_of(node for node in view.nodes if node.kind is not Kind.SHAPE)
    for mask in masks:
        maker = mask.node
        bits = spec(maker, "uint8", 1, (-(-prod(mask.shape) // 8),), mask.static)
        pack = synthetic("PackBits", "pack", [mask], maker, [bits])
        pack.kept = maker.kept
        inputs = [changes.add(pack, maker), changes.shape_of(mask, maker)]
        unpack = synthetic("UnpackBits", "unpack", inputs, maker, [mask])
        reroute(readers.get(mask, ()), mask, changes.add(unpack, maker))
    changes.commit()
