"""How to build each type of node that a pass or a move adds without an op to copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheckpoint.edit.pieces import loop, sizes, stand_ins
from gradcheckpoint.ir.graph import Node
from gradcheckpoint.tf import private_loops
from gradcheckpoint.tf.host import on_host

# Read as one 64-bit word, eight bytes of 0 or 1 are gathered into the top byte by one multiplication.
_GATHER_BITS = 0x0102040810204080
_SPREAD_BITS = np.array([sum((byte >> bit & 1) << 8 * bit for bit in range(8)) for byte in range(256)], np.int64)


def pack_bits(mask: tf.Tensor) -> tf.Tensor:
    """Return a tensor of booleans, or of zeros and ones, as bytes, with eight elements in each."""
    flat = tf.reshape(tf.cast(mask, tf.uint8), [-1])
    if not mask.shape.is_fully_defined() or mask.shape.num_elements() % 8:
        size = tf.size(flat, tf.int64)
        with on_host(flat):
            paddings = tf.stack([[0, -size % 8]])
        flat = tf.pad(flat, paddings)
    words = tf.bitcast(tf.reshape(flat, [-1, 8]), tf.int64)
    return tf.cast(tf.bitwise.right_shift(words * _GATHER_BITS, 56), tf.uint8)


def unpack_bits(bits: tf.Tensor, shape: tf.Tensor, dtype: Any = tf.bool) -> tf.Tensor:
    """Undo ``pack_bits``."""
    words = tf.gather(_SPREAD_BITS, tf.cast(bits, tf.int32))
    with on_host(words):
        size = tf.reduce_prod(tf.cast(shape, tf.int64), keepdims=True)
    start, stride = tf.constant([0], tf.int64), tf.constant([1], tf.int64)  # A GPU has no Slice for bytes.
    flat = tf.strided_slice(tf.reshape(tf.bitcast(words, tf.uint8), [-1]), start, size, stride)
    return tf.cast(tf.reshape(flat, shape), dtype)


def deep_copy(x: tf.Tensor) -> tf.Tensor:
    """Return ``x`` in a buffer of its own."""
    graph = tf.compat.v1.get_default_graph() if tf.inside_function() else x.graph
    with graph.gradient_override_map({"DeepCopy": "Identity"}):  # DeepCopy has no gradient of its own
        return tf.raw_ops.DeepCopy(x=x)


def fence(x: tf.Tensor) -> tf.Tensor:
    """Return ``x``, in the same buffer, from an op that Grappler does not remove as it does an ``Identity``."""
    if x.shape.rank is None:
        return tf.reshape(x, tf.shape(x), name="fence")
    return tf.ensure_shape(x, [None] * x.shape.rank, name="fence")


_BUILDERS: dict[str, Callable[..., Any]] = {
    "AddV2": lambda node, x, y: tf.raw_ops.AddV2(x=x, y=y),
    "Decrement": lambda node, index: index - 1,
    "DeepCopy": lambda node, x: deep_copy(x),
    "EnsureShape": lambda node, x: fence(x),
    "Identity": lambda node, x: tf.raw_ops.Identity(input=x),
    "IsZero": lambda node, index: tf.equal(index, 0),
    "Measure": lambda node, *shape: sizes.measure(node, *shape),
    "Merge": lambda node, *inputs: tf.raw_ops.Merge(inputs=list(inputs)),
    "Mul": lambda node, x, scalar: fence(tf.raw_ops.Mul(x=fence(x), y=scalar)),
    "NoOp": lambda node: tf.no_op(),
    "PackBits": lambda node, mask: pack_bits(mask),
    "Pieces": lambda node, *inputs: loop.in_pieces(node, inputs, _make),
    "RealDiv": lambda node, x, scalar: fence(tf.raw_ops.RealDiv(x=fence(x), y=scalar)),
    "Shape": lambda node, x: tf.raw_ops.Shape(input=x, out_type=node.outputs[0].dtype),
    "ShapeOf": lambda node, *inputs: sizes.shape_of(node, inputs),
    "StandIn": lambda node, result: stand_ins.inputs_for(node.detail, result),
    "Switch": lambda node, x, predicate: tf.raw_ops.Switch(data=x, pred=predicate),
    "UnpackBits": lambda node, bits, shape: unpack_bits(bits, shape, node.outputs[0].dtype),
    "Zeros": lambda node, shape: tf.fill(shape, tf.zeros([], node.outputs[0].dtype)),
}


def _make(node: Node, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    return _BUILDERS[node.type](node, *inputs)


def build(node: Node, inputs: Sequence[tf.Tensor]) -> tuple[tf.Operation, Sequence[tf.Tensor]]:
    """Make the ops of ``node`` in the default graph. Return the last of them, and the node's outputs."""
    with private_loops.beside(node.near):
        result = _BUILDERS[node.type](node, *inputs)
    if isinstance(result, tf.Operation):
        return result, ()
    outputs = list(result) if isinstance(result, (tuple, list)) else [result]
    return outputs[0].op, outputs
