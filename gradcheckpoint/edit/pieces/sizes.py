"""Find, in a step, the shapes of tensors that are never made whole."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, reduce

import numpy as np
import tensorflow as tf

from gradcheckpoint.edit.pieces.arithmetic import Host, either, is_int, maximum, minimum, product, scalar, vector
from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ir.pieces import Dims, ShapeOf
from gradcheckpoint.ops.axes import Dim


def entries(values: tf.Tensor, count: int) -> list[Dim]:
    """Undo ``vector``. The same tensor gives the same entries again, by which equal sizes are known for equal."""
    op = values.op
    if op.type == "Const":
        return tf.make_ndarray(op.get_attr("value")).ravel().tolist()
    if op.type == "Pack" and values.dtype == tf.int64 and len(op.inputs) == count:
        return [entries(part, 1)[0] if part.op.type == "Const" else part for part in op.inputs]
    if op.type == "Shape" and values.dtype == tf.int64:
        for other in values.consumers():
            if other.type == "Unpack" and not other.control_inputs:
                return list(other.outputs)
        return tf.unstack(values, count)
    return tf.unstack(tf.reshape(tf.cast(values, tf.int64), [count]))


class Shapes(dict[Tensor, Sequence[Dim]]):
    """The shapes of some tensors, from what is known of them and from the inputs that hold the rest."""

    def __init__(self, known: Mapping[Tensor, Dims], slots: Mapping[Tensor, int], inputs: Sequence[tf.Tensor]) -> None:
        given = cache(lambda slot, count: entries(inputs[slot], count))
        for tensor, dims in known.items():
            if tensor in slots:
                self[tensor] = [new if old is None else old for old, new in zip(dims, given(slots[tensor], len(dims)))]
            elif None not in dims:
                self[tensor] = dims


class _Step:
    """What an axis rule is told of a step, to find the sizes of an op's outputs."""

    maximum, minimum = staticmethod(maximum), staticmethod(minimum)

    def __init__(self, detail: ShapeOf, inputs: Sequence[tf.Tensor]) -> None:
        self._site, self._shapes = detail.site, Shapes(detail.site.dims, detail.shapes, inputs)
        self._operands = {slot: inputs[place] for slot, place in detail.operands.items()}
        self.values, self.listed = cache(self._values), cache(self._listed)

    def dims(self, slot: int) -> Sequence[Dim]:
        return self._shapes[self._site.inputs[slot]]

    def _values(self, slot: int) -> Sequence[Dim]:
        if slot in self._site.fixed:
            return self._site.fixed[slot].ravel().tolist()
        return entries(self._operands[slot], int(np.prod(self._site.inputs[slot].shape)))

    def _listed(self, slot: int, rank: int) -> Sequence[Dim]:
        listed = tf.reshape(tf.cast(self._operands[slot], tf.int64), [-1, 1]) % rank
        return tf.unstack(tf.cast(tf.reduce_any(tf.equal(listed, np.arange(rank, dtype=np.int64)), 0), tf.int64), rank)

    def size(self, label: object) -> Dim:
        """Return the size of the output's axis with this label. Of the inputs' sizes, a 1 gives way to any other."""
        axes = self._site.axes
        if label in axes.sizes:
            return axes.sizes[label](self)  # type: ignore[arg-type]
        found = [self.dims(slot)[own.index(label)] for slot, own in enumerate(axes.inputs) if own and label in own]
        sizes = list({id(dim): dim for dim in found if not is_int(dim, 1)}.values()) or [1]
        return next(filter(is_int, sizes), None) or reduce(lambda a, b: either(tf.equal(a, scalar(1)), b, a), sizes)


def shape_of(node: Node, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    """Build a ``ShapeOf``."""
    site, tensor = node.detail.site, node.detail.tensor
    with Host(node.near)():
        step = _Step(node.detail, inputs)
        pairs = zip(site.dims[tensor], site.axes.outputs[tensor.index])
        return vector([step.size(label) if known is None else known for known, label in pairs])


def measure(node: Node, shape: tf.Tensor | None = None) -> tf.Tensor:
    """Build a ``Measure``."""
    type_, dims = node.detail
    with Host(node.near)():
        if type_ == "Rank":
            return tf.constant(len(dims))
        if shape is not None:
            dims = [new if old is None else old for old, new in zip(dims, entries(shape, len(dims)))]
        dtype = node.outputs[0].dtype
        if all(map(is_int, dims)):
            return tf.constant(product(dims) if type_ == "Size" else dims, dtype)
        # A stack of casts, and not a cast of a stack, lets TensorFlow see the sizes that are known.
        return tf.cast(product(dims), dtype) if type_ == "Size" else tf.stack([tf.cast(scalar(d), dtype) for d in dims])
