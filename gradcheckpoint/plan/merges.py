"""Ops that a runtime merges into one, and what gates must leave alone so that the merged graph is right.

Grappler's remapper fuses only ops without control edges. A lost fusion rounds once more, which shows in bfloat16, so
a product and its bias take their gates through an input.

oneDNN's layout pass runs later, and merges three kinds of pair whatever waits for them: ``Conv2D`` with its
``BiasAdd``, ``Pad`` with its ``Conv2D``, and ``BiasAddGrad`` with a ``Conv2DBackpropFilter`` that reads the same
gradient. If an input of the second op waits for the first op, the merged op waits for itself. Every plan allows for
this, as a graph may run on another machine than the one that rewrote it.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

from gradcheckpoint.ir.graph import Node
from gradcheckpoint.ir.traversal import reach
from gradcheckpoint.machine.model import Machine
from gradcheckpoint.ops.facts import Kind, kind_of
from gradcheckpoint.plan.steps import Step

# For each op type, the types of reader that it may be merged into. The remapper adds the last two to a convolution.
_MERGED_INTO = {"Pad": ("Conv2D",), "Conv2D": ("BiasAdd",)}
_FUSED_INTO = {"Conv2D": ("BiasAdd", "Add", "AddV2", "AddN"), "BiasAdd": ("Add", "AddV2", "AddN")}
_SUMS = ("Add", "AddV2")
_GRADIENT_SLOTS = {"BiasAddGrad": 0, "Conv2DBackpropFilter": 2}  # where each takes the upstream gradient
_TAKES_A_BIAS = ("MatMul", "Conv2D", "Conv3D", "DepthwiseConv2dNative")


@dataclass(frozen=True)
class Merges:
    """What oneDNN may merge among the steps of a plan."""

    closed_until: dict[Step, int]  # no step up to this position in the plan may wait for the key
    fenced: dict[Step, int]  # these must not be merged, so the input in this slot passes through a fence
    without_controls: set[Step]  # these are merged only if they have no control inputs


def find_merges(steps: Sequence[Step], originals: dict[Node, Step]) -> Merges:
    """Close the first op of each pair to gates, and all that follows from it, until the second op has had its turn."""
    position = {step: number for number, step in enumerate(steps)}
    closed_until: dict[Step, int] = {}
    gradient_pairs = list(_gradient_pairs(steps))
    biased = list(_biased_products(steps))
    for first, second in (*_chained_pairs(steps), *gradient_pairs, *biased):
        closed_until[first] = max(closed_until.get(first, 0), position[second])
    for step in steps if closed_until else ():
        until = max(closed_until.get(other, 0) for other in (step, *_predecessors(step, originals)))
        if until > position[step]:
            closed_until[step] = until
    filter_gradients = {step for pair in gradient_pairs for step in pair if step.node.type == "Conv2DBackpropFilter"}
    # In a gradient of a gradient, one op of a pair may need the other in the plain graph too. That graph runs if oneDNN
    # happens to meet another partner first, which an edit can change.
    fenced = {
        second: _GRADIENT_SLOTS[second.node.type]
        for first, second in gradient_pairs
        if not second.node.hidden and _needs(second, first, originals, closed_until)
    }
    return Merges(closed_until, fenced, filter_gradients | {step for pair in biased for step in pair})


def _predecessors(step: Step, originals: dict[Node, Step]) -> list[Step]:
    return [*step.sources, *step.guards, *(originals[other] for other in step.controls)]


def _needs(second: Step, first: Step, originals: dict[Node, Step], closed: Container[Step]) -> bool:
    """Return whether a path leads from ``first`` to ``second``. Every step on such a path is closed."""
    return first in reach([second], lambda step: filter(closed.__contains__, _predecessors(step, originals)))


def _maker(step: Step, slot: int) -> Step:
    """Return the step that computes an input of ``step``. Grappler may remove the aliases and casts in between."""
    source = step.sources[slot]
    while source.sources and (source.use.alias or source.node.type == "Cast"):
        source = source.sources[0]
    return source


def _biased_products(steps: Sequence[Step]) -> Iterator[tuple[Step, Step]]:
    """Yield each product or convolution with the op that adds its bias."""
    for step in steps:
        if step.node.type == "BiasAdd" or (step.node.type in _SUMS and len(step.node.inputs[1].shape) == 1):
            product = _maker(step, 0)
            if product.node.type in _TAKES_A_BIAS:
                yield product, step


def _types(step: Step) -> set[str]:
    return {step.node.type, *(hidden.type for hidden in step.node.hidden)}


def _follows(table: Mapping[str, tuple[str, ...]], source: Step, reader: Step) -> bool:
    return any(not _types(reader).isdisjoint(table[type_]) for type_ in table.keys() & _types(source))


def _chained_pairs(steps: Sequence[Step]) -> Iterator[tuple[Step, Step]]:
    """Yield each ``Pad`` or ``Conv2D`` with the later ops that may become one op with it."""
    pads: dict[Step, Step] = {}  # for a convolution, or an op that may be fused into one, the Pad before it
    for step in steps:
        for slot in range(len(step.sources)) if step.use.makes else ():
            source = _maker(step, slot)
            if (slot == 0 or step.node.hidden) and _follows(_MERGED_INTO, source, step):
                yield source, step
                if "Pad" in _types(source):
                    pads[step] = source
            if source in pads and _follows(_FUSED_INTO, source, step):
                pads[step] = pads[source]
                yield pads[step], step


def _gradient_pairs(steps: Sequence[Step]) -> Iterator[tuple[Step, Step]]:
    """Yield the gradients of a bias and of a filter that may read one tensor, in the order of the plan.

    Grappler turns equal computations into one, so two tensors count as one if they have the same size and the same
    number of products and convolutions on the longest path to them.
    """
    depth: dict[Step, int] = {}
    seen: dict[tuple[str, int, int], list[Step]] = {}
    for step in steps:
        node = step.node
        is_heavy = any(kind_of(type_) is Kind.HEAVY for type_ in _types(step))
        depth[step] = max((depth[source] for source in step.sources), default=0) + is_heavy
        for type_, edge in _gradient_reads(node):
            maker = step.sources[edge] if edge < len(node.inputs) else step
            key = depth[maker], prod([*node.inputs, *node.outputs][edge].shape)
            (other_type,) = _GRADIENT_SLOTS.keys() - {type_}
            yield from ((other, step) for other in seen.get((other_type, *key), ()) if other is not step)
            seen.setdefault((type_, *key), []).append(step)


def _gradient_reads(node: Node) -> list[tuple[str, int]]:
    """Return the type of each such gradient that ``node`` is or hides, and the input or output of it that is read."""
    if node.type in _GRADIENT_SLOTS:
        return [(node.type, _GRADIENT_SLOTS[node.type])]
    inside = (hidden for hidden in node.hidden if hidden.type in _GRADIENT_SLOTS)
    return [(hidden.type, edge) for hidden in inside for edge in hidden.edges[_GRADIENT_SLOTS[hidden.type]]]


def mismatched_activations(steps: Sequence[Step], machine: Machine) -> set[Step]:
    """Return each ``ReluGrad`` that cuDNN must not fuse with the gradient of a batch norm.

    The fused gradient takes the ReLU's mask from the batch norm's reserve space. That holds a mask only if the very
    run of the batch norm that filled it was fused with the ReLU.
    """
    found = set()
    for step in steps:
        if step.node.type == "FusedBatchNormGradV3" and (relu_grad := _maker(step, 0)).node.type == "ReluGrad":
            relu = _maker(relu_grad, 1)
            # Automatic mixed precision may yet turn a float32 graph into a float16 one.
            if relu.node.type == "Relu" and (relu.node.outputs[0].dtype == "float16" or machine.may_fuse_batch_norm):
                source = _maker(relu, 0)
                terms = [_maker(source, 0), _maker(source, 1)] if source.node.type in _SUMS else [source]
                if _maker(step, 5) not in terms:
                    found.add(relu_grad)
    return found
