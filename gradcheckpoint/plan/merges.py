"""Ops that a runtime merges into one, and what gates must leave alone so that the merged graph is right.

Grappler's remapper fuses only ops without control edges, so a gate at worst costs it a fusion. oneDNN's layout pass
runs later, and merges three kinds of pair whatever waits for them: ``Conv2D`` with its ``BiasAdd``, ``Pad`` with its
``Conv2D``, and ``BiasAddGrad`` with a ``Conv2DBackpropFilter`` that reads the same gradient. If an input of the second
op waits for the first op, the merged op waits for itself. Every plan allows for this, as a graph may run on another
machine than the one that rewrote it.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from gradcheckpoint.graph.facts import Kind
from gradcheckpoint.graph.view import Node
from gradcheckpoint.plan.steps import Step

# For each op type, the types of reader that it may be merged into. The remapper adds the last two to a convolution.
_MERGED_INTO = {"Pad": ("Conv2D",), "Conv2D": ("BiasAdd",)}
_FUSED_INTO = {"Conv2D": ("BiasAdd", "Add", "AddV2", "AddN"), "BiasAdd": ("Add", "AddV2", "AddN")}
_SUMS = ("Add", "AddV2")
# With this switch, the remapper fuses a ReluGrad into the gradient of a float16 batch norm on a GPU.
_CUDNN_SWITCH = "TF_USE_CUDNN_BATCHNORM_SPATIAL_PERSISTENT"


@dataclass(frozen=True)
class Merges:
    """What oneDNN may merge among the steps of a plan."""

    closed_until: dict[Step, int]  # no step up to this position in the plan may wait for the key
    filter_gradients: set[Step]  # those that may be merged with the gradient of a bias


def find_merges(steps: Sequence[Step], originals: dict[Node, Step]) -> Merges:
    """Close the first op of each pair to gates, and all that follows from it, until the second op has had its turn."""
    position = {step: number for number, step in enumerate(steps)}
    closed_until: dict[Step, int] = {}
    gradient_pairs = list(_gradient_pairs(steps))
    for first, second in (*_chained_pairs(steps), *gradient_pairs):
        closed_until[first] = max(closed_until.get(first, 0), position[second])
    for step in steps if closed_until else ():
        earlier = (step, *step.sources, *step.guards, *(originals[other] for other in step.node.controls))
        until = max(closed_until.get(other, 0) for other in earlier)
        if until > position[step]:
            closed_until[step] = until
    return Merges(closed_until, {s for pair in gradient_pairs for s in pair if s.node.type == "Conv2DBackpropFilter"})


def _maker(step: Step, slot: int) -> Step:
    """Return the step that computes an input of ``step``. Grappler may remove the aliases and casts in between."""
    source = step.sources[slot]
    while source.sources and (source.node.alias or source.node.type == "Cast"):
        source = source.sources[0]
    return source


def _chained_pairs(steps: Sequence[Step]) -> Iterator[tuple[Step, Step]]:
    """Yield each ``Pad`` or ``Conv2D`` with the later ops that may become one op with it."""
    pads: dict[Step, Step] = {}  # for a convolution, or an op that may be fused into one, the Pad before it
    for step in steps:
        for slot in range(len(step.sources)) if step.node.makes else ():
            source = _maker(step, slot)
            if slot == 0 and step.node.type in _MERGED_INTO.get(source.node.type, ()):
                yield source, step
                if source.node.type == "Pad":
                    pads[step] = source
            if source in pads and step.node.type in _FUSED_INTO.get(source.node.type, ()):
                pads[step] = pads[source]
                yield pads[step], step


def _gradient_pairs(steps: Sequence[Step]) -> Iterator[tuple[Step, Step]]:
    """Yield the gradients of a bias and of a filter that may read one tensor, in the order of the plan.

    Grappler turns equal computations into one, so two tensors count as one if they have the same size and the same
    number of products and convolutions on the longest path to them.
    """
    depth: dict[Step, int] = {}
    seen: dict[tuple[str, int, int], list[Step]] = {}
    slots = {"BiasAddGrad": 0, "Conv2DBackpropFilter": 2}
    for step in steps:
        node = step.node
        depth[step] = max((depth[source] for source in step.sources), default=0) + (node.kind is Kind.HEAVY)
        if node.type in slots:
            slot = slots[node.type]
            key = depth[step.sources[slot]], prod(node.inputs[slot].shape)
            (other_type,) = slots.keys() - {node.type}
            yield from ((other, step) for other in seen.get((other_type, *key), ()))
            seen.setdefault((node.type, *key), []).append(step)


def mismatched_activations(steps: Sequence[Step]) -> set[Step]:
    """Return each ``ReluGrad`` that cuDNN must not fuse with the gradient of a batch norm.

    The fused gradient takes the ReLU's mask from the batch norm's reserve space. That holds a mask only if the very
    run of the batch norm that filled it was fused with the ReLU.
    """
    found = set()
    for step in steps:
        if step.node.type == "FusedBatchNormGradV3" and (relu_grad := _maker(step, 0)).node.type == "ReluGrad":
            relu = _maker(relu_grad, 1)
            # Automatic mixed precision may yet turn a float32 graph into a float16 one.
            if relu.node.type == "Relu" and (relu.node.outputs[0].dtype == "float16" or _CUDNN_SWITCH in os.environ):
                source = _maker(relu, 0)
                terms = [_maker(source, 0), _maker(source, 1)] if source.node.type in _SUMS else [source]
                if _maker(step, 5) not in terms:
                    found.add(relu_grad)
    return found
