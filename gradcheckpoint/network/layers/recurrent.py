"""An LSTM over time, as a ``tf.while_loop``."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from gradcheckpoint.network import initializers, values
from gradcheckpoint.network.layer import Layer
from gradcheckpoint.network.layers.basic import project
from gradcheckpoint.network.registry import register_layer


@register_layer(
    "rec",
    unit=values.keyword(("lstm", "nativelstm2")),
    direction=values.exactly(1, -1),
    forward_weights_init=initializers.check,
    recurrent_weights_init=initializers.check,
    bias_init=initializers.check,
)
def rec(
    layer: Layer,
    *,
    n_out: int,
    unit: str = "lstm",
    direction: int = 1,
    forward_weights_init: object = None,
    recurrent_weights_init: object = None,
    bias_init: object = 0.0,
) -> tf.Tensor:
    """Both names of ``unit`` mean RETURNN's NativeLSTM2. Where one weight initializer is given, it serves for both."""
    frames = layer.input
    default_init = recurrent_weights_init or forward_weights_init or "glorot_uniform"
    weights = layer.parameter("rec/W", [frames.dim, 4 * n_out], forward_weights_init or default_init)
    bias = layer.parameter("rec/b", [4 * n_out], bias_init)
    recurrent_weights = layer.parameter("rec/W_re", [n_out, 4 * n_out], default_init)

    # Reversing each sequence leaves its padding at the end, where it cannot reach the state of a real frame.
    def directed(x: tf.Tensor) -> tf.Tensor:
        return x if direction == 1 else tf.reverse_sequence(x, frames.lengths, seq_axis=1, batch_axis=0)

    inputs = tf.transpose(directed(project(frames, weights, bias)), [1, 0, 2])
    outputs = directed(tf.transpose(_lstm(inputs, recurrent_weights), [1, 0, 2]))
    return outputs * tf.cast(frames.mask(), tf.float32)[:, :, tf.newaxis]


def _lstm(inputs: tf.Tensor, recurrent_weights: tf.Tensor) -> tf.Tensor:
    """Time x batch x units outputs for time x batch x (4 units) projected inputs."""
    time, batch, units = tf.shape(inputs)[0], tf.shape(inputs)[1], recurrent_weights.shape[0]
    frames = tf.TensorArray(tf.float32, size=time, element_shape=[None, 4 * units]).unstack(inputs)

    def step(index: tf.Tensor, cell: tf.Tensor, hidden: tf.Tensor, outputs: tf.TensorArray) -> tuple[Any, ...]:
        gates = frames.read(index) + tf.matmul(hidden, recurrent_weights)
        candidate, input_gate, forget_gate, output_gate = tf.split(gates, 4, axis=1)
        cell = cell * tf.sigmoid(forget_gate) + tf.tanh(candidate) * tf.sigmoid(input_gate)
        hidden = tf.tanh(cell) * tf.sigmoid(output_gate)
        return index + 1, cell, hidden, outputs.write(index, hidden)

    zeros = tf.zeros([batch, units])
    outputs = tf.TensorArray(tf.float32, size=time, element_shape=[None, units])
    *_, outputs = tf.while_loop(lambda index, *_: index < time, step, (0, zeros, zeros, outputs))
    return outputs.stack()
