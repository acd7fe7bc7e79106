"""The time and the working memory that an op takes, from its shapes.

Time is in floating-point operations of a matrix product. Only ratios matter, and the weights are a CPU's; on a GPU
memory traffic weighs more, which moves plans little, as they recompute cheap ops first either way.
"""

from __future__ import annotations

from math import log2, prod

from gradcheckpoint.graph.facts import Kind
from gradcheckpoint.graph.view import Node

_PER_BYTE = 2.5
_PER_ELEMENT = {
    **dict.fromkeys(("Tanh", "Sigmoid", "Exp", "Erf", "Erfc", "Log", "Elu", "Selu", "Sin", "Cos", "Pow"), 20),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Softplus", "Log1p", "Expm1", "Transpose", "SelectV2"), 40),
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3", "MaxPool", "AvgPool"), 60),
}
_PER_DRAW = {"Uniform": 150, "Normal": 600}


def cost(node: Node) -> float:
    """Return the time that one run of ``node`` takes."""
    moved = sum(tensor.nbytes for tensor in node.outputs)
    if not node.type.startswith(("Gather", "ResourceGather", "Slice", "StridedSlice")):
        moved += sum(tensor.nbytes for tensor in node.inputs)
    elements = prod(node.outputs[0].shape) if node.outputs else 0
    if node.kind is Kind.HEAVY:
        arithmetic = _flops(node, elements)
    elif node.kind in (Kind.NOISE, Kind.DRAW):
        arithmetic = elements * _PER_DRAW["Uniform" if "Uniform" in node.type else "Normal"]
    else:
        arithmetic = elements * _PER_ELEMENT.get(node.type, 0)
    return arithmetic + _PER_BYTE * moved


def _flops(node: Node, elements: int) -> float:
    if "FFT" in node.type:
        return 10 * elements * log2(elements + 1)
    shapes = [tensor.shape for tensor in (*node.inputs, node.outputs[0]) if tensor.is_float]
    if len(shapes) < 3 or not all(shapes):
        return elements
    if "Conv" in node.type:
        if "Filter" in node.type:
            _, result, kernel = shapes
        else:
            kernel, result = shapes[:2] if "Input" in node.type else shapes[1:]
        per_result = prod(kernel[:-2] if "Depthwise" in node.type else kernel[:-1])
        return 3.0 * prod(result) * per_result  # a convolution runs below a matrix product's speed
    # With sizes b*m*k, b*k*n and b*m*n, the work b*m*k*n follows without knowing which axes are summed.
    batch = min(prod(shape[:-2]) for shape in shapes)
    return 2 * (prod(prod(shape) for shape in shapes) / max(batch, 1)) ** 0.5


def scratch(node: Node) -> int:
    """Return the bytes that the kernel allocates for itself while it runs."""
    if node.type.startswith("FusedBatchNormGrad"):
        return node.outputs[0].nbytes
    if node.type == "PackBits":
        return 2 * node.inputs[0].nbytes
    if node.type == "UnpackBits":
        return 2 * node.outputs[0].nbytes
    return 0
