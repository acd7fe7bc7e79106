"""The time and the working memory that an op takes, from its shapes.

Time is in floating-point operations of a matrix product. Only ratios matter. The weights are rounded from the times
that TensorFlow's profiler gives for the benchmark's and the zoo's models on a CPU. On a GPU memory traffic weighs more,
which moves plans little, as they recompute cheap ops first either way.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from math import log2, prod

from gradcheckpoint.ir.graph import Node
from gradcheckpoint.ir.loops import CARRIED
from gradcheckpoint.machine.model import Machine
from gradcheckpoint.ops.facts import RECURRENT, Kind

PER_BYTE = 2.5
MOST_THREADS = 8  # No more ops are taken to run side by side.
PER_LAUNCH = 2e5  # for starting an op, which counts only where a loop starts many
_STREAMED = 0.5  # the share of that for an elementwise op that broadcasts nothing but scalars
_PER_ELEMENT = {
    **dict.fromkeys(("Tanh", "Pow", "Transpose", "SelectV2", "ConcatV2"), 15),
    **dict.fromkeys(("Sigmoid", "Exp", "Erf", "Erfc", "Log", "Elu", "Selu", "Sin", "Cos"), 40),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Softplus", "Log1p", "Expm1"), 50),
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3", "MaxPool", "AvgPool"), 60),
    **dict.fromkeys(("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3"), 120),
    **dict.fromkeys(("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"), 250),
}
# These put a tensor into a loop or a stack, or take it out, without touching its data.
_HANDS_ON = frozenset({CARRIED, "StackPushV2", "StackPopV2", "TensorListPushBack", "TensorListPopBack"})
_PATCH_BYTES = 30 * 2**20  # the working set that the CPU's own convolution gradients aim for
_TOO_MANY_PATCHES = 26  # times its tensors: a 3-D gradient then takes a slower way, which needs no buffer
_CUDNN_BYTES = 8 * 2**30  # the default of TF_CUDNN_WORKSPACE_LIMIT_IN_MB
_THREAD_BYTES = 256 * 2**10
_PER_DRAW = {"Uniform": 200, "Normal": 700}


def cost(node: Node, moved: int) -> float:
    """Return the time that one run of ``node`` takes, if it reads and writes ``moved`` bytes."""
    if node.type in _HANDS_ON:
        return 0.0
    elements = prod(node.outputs[0].shape) if node.outputs else 0
    if node.kind is Kind.HEAVY:
        arithmetic = _flops(node, elements)
    elif node.kind in (Kind.NOISE, Kind.DRAW):
        arithmetic = elements * _PER_DRAW["Uniform" if "Uniform" in node.type else "Normal"]
    else:
        largest = max((prod(tensor.shape) for tensor in node.outputs), default=0) if node.type in _PER_ELEMENT else 0
        arithmetic = largest * _PER_ELEMENT.get(node.type, 0)
    is_streamed = node.kind is Kind.ELEMENTWISE and all(t.shape in ((), node.outputs[0].shape) for t in node.inputs)
    return arithmetic + PER_BYTE * moved * (_STREAMED if is_streamed else 1)


def reads_whole_inputs(node: Node) -> bool:
    """Return False for an op that reads no more than it writes."""
    return not node.type.startswith(("Gather", "ResourceGather", "Slice", "StridedSlice"))


def _flops(node: Node, elements: int) -> float:
    if "FFT" in node.type:
        return 10 * elements * log2(elements + 1)
    shapes = [tensor.shape for tensor in (*node.inputs, node.outputs[0]) if tensor.is_float]
    if node.type in RECURRENT:
        rows = prod(shapes[0][:-1])
        weights = [shapes[position] for position in RECURRENT[node.type]]
        return (4.0 if "Grad" in node.type else 2.0) * rows * sum(map(prod, weights))
    if len(shapes) < 3 or not all(shapes):
        return elements
    if "Conv" in node.type:
        if "Filter" in node.type:
            _, result, kernel = shapes
        else:
            kernel, result = shapes[:2] if "Input" in node.type else shapes[1:]
        per_result = prod(kernel[:-2] if "Depthwise" in node.type else kernel[:-1])
        # A convolution's gradient runs below a matrix product's speed, and a depthwise convolution far below it.
        return (
            (8.0 if "Depthwise" in node.type else 3.0 if "Backprop" in node.type else 2.0) * prod(result) * per_result
        )
    # With sizes b*m*k, b*k*n and b*m*n, the work b*m*k*n follows without knowing which axes are summed.
    batch = min(prod(shape[:-2]) for shape in shapes)
    return 2 * (prod(prod(shape) for shape in shapes) / max(batch, 1)) ** 0.5


def scratch(node: Node, machine: Machine) -> int:
    """Return the bytes that the kernel allocates for itself while it runs."""
    if node.type.startswith(("Conv2DBackprop", "Conv3DBackprop")) and "CPU" in node.device:
        # oneDNN takes no float64, and half precision only on some CPUs.
        return 0 if machine.has_onednn and node.outputs[0].dtype == "float32" else _patches(node, machine)
    if node.type.startswith("Conv") and node.kind is Kind.HEAVY and "GPU" in node.device:
        # cuDNN may lay the operands and the result out anew. TensorFlow takes no algorithm whose workspace is lacking.
        return min(sum(tensor.nbytes for tensor in (*node.inputs, *node.outputs)), _CUDNN_BYTES)
    if "MatMul" in node.type or node.type == "Einsum":
        # Unless oneDNN has kernels for this CPU's bfloat16, the operands and the result are widened to float32.
        is_widened = "CPU" in node.device and node.outputs[0].dtype == "bfloat16"
        return 2 * sum(tensor.nbytes for tensor in (*node.inputs, *node.outputs)) * is_widened
    if node.type == "Pow" and "CPU" in node.device and node.inputs[1].node.kind is Kind.CONSTANT:
        return node.outputs[0].nbytes  # Grappler computes a cube from the square
    if node.type == "PackBits":
        return 2 * prod(node.inputs[0].shape)
    if node.type == "UnpackBits":
        return 2 * prod(node.outputs[0].shape)
    return 0


def overlapping(workspaces: Iterable[int], machine: Machine) -> int:
    """Return the most that some kernels of a CPU take for themselves at once, if no gate holds any of them back."""
    return sum(heapq.nlargest(min(machine.threads, MOST_THREADS), workspaces))


def _patches(node: Node, machine: Machine) -> int:
    """Return the size of the buffer in which the kernel lays out image patches, for as many images as suit a cache."""
    is_filter, is_3d = "Filter" in node.type, "3D" in node.type
    kernel, image = (node.outputs[0], node.inputs[0]) if is_filter else (node.inputs[1], node.outputs[0])
    result = node.inputs[2]
    if not len(kernel.shape) == len(result.shape) == 4 + is_3d:
        return 0
    pixels, patch, channels = prod(result.shape[1:-1]), prod(kernel.shape[:-1]), kernel.shape[-1]
    per_image = max(pixels * patch + (pixels + patch) * channels, 1) * kernel.itemsize
    is_large = not is_3d and per_image >= _THREAD_BYTES * machine.threads
    one_at_a_time = not is_filter and (result.shape[0] == 1 or is_large)
    images = 1 if one_at_a_time else -(-(machine.cache_bytes if is_3d else _PATCH_BYTES) // per_image)
    nbytes = images * pixels * patch * kernel.itemsize
    return 0 if is_3d and nbytes >= _TOO_MANY_PATCHES * (image.nbytes + kernel.nbytes + result.nbytes) else nbytes
