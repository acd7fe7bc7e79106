"""What flows between layers: a batch of sequences."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import tensorflow as tf


@dataclass(frozen=True)
class TimeAxis:
    """How long a layer's output is: ``ceil((input length - shrink) / stride)``, a form that windows preserve."""

    shrink: int = 0
    stride: int = 1

    def length(self, input_length: Any) -> Any:
        return (input_length + (self.stride - 1 - self.shrink)) // self.stride

    def then(self, window: TimeAxis) -> TimeAxis:
        return TimeAxis(self.shrink + window.shrink * self.stride, self.stride * window.stride)

    def __str__(self) -> str:
        shrunk = f"T - {self.shrink}" if self.shrink else "T"
        return shrunk if self.stride == 1 else f"ceil(({shrunk}) / {self.stride})"


@dataclass(frozen=True, eq=False)
class Frames:
    """A padded batch of sequences.

    ``value`` is batch x time x ``dim`` floats, or with ``sparse`` batch x time integers below ``dim``. ``lengths``
    counts each sequence's frames before the padding.
    """

    value: tf.Tensor
    lengths: tf.Tensor
    dim: int
    sparse: bool = False
    time: TimeAxis = TimeAxis()
    logits: tf.Tensor | None = None  # Where ``value`` is a softmax, its input.

    def mask(self) -> tf.Tensor:
        """Batch x time booleans: true on frames, false on padding."""
        return tf.sequence_mask(self.lengths, tf.shape(self.value)[1])

    def dense(self) -> tf.Tensor:
        """``value``, for a layer that cannot take sparse input."""
        if self.sparse:
            raise ValueError("its input is sparse: embed it with a linear layer first")
        return self.value

    def holding(self, value: tf.Tensor, *, logits: tf.Tensor | None = None) -> Frames:
        """Frames of the same lengths with other features."""
        if value.dtype != tf.float32 or value.shape.rank != 3 or value.shape.as_list()[-1] is None:
            raise ValueError(
                f"its output must be float32, batch x time x a known size, not {value.dtype.name} {value.shape}"
            )
        return Frames(value, self.lengths, value.shape.as_list()[-1], time=self.time, logits=logits)
