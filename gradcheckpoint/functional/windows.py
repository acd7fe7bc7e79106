"""A sequence cut into windows of one size, and put together again, without copying it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from gradcheckpoint.tf import private_tape
from gradcheckpoint.tf.link import link


@dataclasses.dataclass(frozen=True)
class Windows:
    """``count`` windows of ``size`` rows over ``length`` rows. The last ``overlap`` rows of the first are not its own.

    Each number is an int where the length is known, and otherwise a scalar tensor.
    """

    length: Any
    size: Any
    count: Any
    overlap: Any

    @classmethod
    def over(cls, sequences: Sequence[tf.Tensor], segment: int | None) -> Windows:
        known = [length for value in sequences if (length := value.shape.as_list()[0]) is not None]
        if len(known) == len(sequences):
            length = known[0]
            size = max(1, min(length, segment or math.ceil(math.sqrt(length))))
        else:
            lengths = tf.stack([tf.shape(value)[0] for value in sequences])
            message = "The tensors in xs must have the same length along their first axis."
            check = tf.debugging.Assert(tf.reduce_all(tf.equal(lengths, lengths[0])), [message, lengths])
            with tf.control_dependencies([check]):
                length = tf.identity(lengths[0])
            root = tf.cast(tf.math.ceil(tf.sqrt(tf.cast(length, tf.float32))), tf.int32)
            size = tf.maximum(1, tf.minimum(length, root if segment is None else min(segment, tf.int32.max)))
        count = (length + size - 1) // size
        return cls(length, size, count, count * size - length)

    def start(self, number: tf.Tensor) -> tf.Tensor:
        return tf.maximum(0, number * self.size - self.overlap)

    def steps(self, number: tf.Tensor) -> tf.Tensor:
        return self.size - self.overlap * tf.cast(tf.equal(number, 0), tf.int32)

    def spec(self, row: tf.TensorSpec) -> tf.TensorSpec:
        """The spec of a window of such rows."""
        return tf.TensorSpec(tf.TensorShape([_static(self.size)]).concatenate(row.shape), row.dtype)

    def split(self, sequence: tf.Tensor) -> tf.Tensor:
        """A list of the windows. They are slices, which share the memory of ``sequence`` if its rows are aligned."""
        row = tf.TensorSpec(sequence.shape[1:], sequence.dtype)
        rest = row.shape.rank

        def add(number: tf.Tensor, windows: tf.Tensor) -> Any:
            window = tf.slice(sequence, [self.start(number), *[0] * rest], [self.size, *[-1] * rest])
            return number + 1, tf.raw_ops.TensorListSetItem(input_handle=windows, index=number, item=window)

        empty = new_list(self.spec(row), self.count, tf.concat([[self.size], tf.shape(sequence)[1:]], 0))
        _, windows = private_tape.functional_while_loop(
            lambda number, _: number < self.count, add, [tf.constant(0), empty], maximum_iterations=self.count
        )
        if not private_tape.is_differentiable(sequence):
            return windows
        # The plain gradient would pad each window to the whole length.
        return link([windows], [sequence], lambda gradients, _: [self.join(gradients[0], row, tf.shape(sequence)[1:])])[
            0
        ]

    def join(self, windows: tf.Tensor, row: tf.TensorSpec, row_shape: tf.Tensor | None = None) -> tf.Tensor:
        """The sequence that a list of windows makes up."""
        spec = self.spec(row)
        if row_shape is None:
            # With no window to go by, a dimension that is not known is 0.
            unknown = tf.minimum(self.count, 1) * -1
            row_shape = None if row.shape.rank is None else [unknown if n is None else n for n in row.shape.as_list()]
        shape = None if row_shape is None else tf.concat([[self.size], tf.cast(row_shape, tf.int32)], 0)
        stacked = stack(windows, spec, self.count, shape)
        rows = tf.reshape(stacked, tf.concat([[self.count * self.size], tf.shape(stacked)[2:]], 0))
        if _static(self.overlap) != 0:
            rows = tf.concat([rows[: self.size - self.overlap], rows[self.size :]], 0)
        rows.set_shape(tf.TensorShape([_static(self.length)]).concatenate(row.shape))
        return rows


def new_list(spec: tf.TensorSpec, count: Any, shape: tf.Tensor | None = None) -> tf.Tensor:
    shape = _shape_of(spec) if shape is None else shape
    return tf.raw_ops.TensorListReserve(element_shape=shape, num_elements=count, element_dtype=spec.dtype)


def stack(items: tf.Tensor, spec: tf.TensorSpec, count: Any, shape: tf.Tensor | None = None) -> tf.Tensor:
    """The items of a list along a new first axis, with zeros for those that were never set."""
    shape = _shape_of(spec) if shape is None else shape
    stacked = tf.raw_ops.TensorListStack(input_handle=items, element_shape=shape, element_dtype=spec.dtype)
    stacked.set_shape(tf.TensorShape([_static(count)]).concatenate(spec.shape))
    return stacked


def _shape_of(spec: tf.TensorSpec) -> tf.Tensor:
    sizes = -1 if spec.shape.rank is None else [-1 if n is None else n for n in spec.shape.as_list()]
    return tf.constant(sizes, tf.int32)


def _static(number: Any) -> int | None:
    return None if tf.is_tensor(number) else int(number)
