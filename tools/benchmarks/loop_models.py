"""The benchmark's recurrent models: an unmodified ``dynamic_rnn`` in several layouts, and an LSTM under ``scan``."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.keras.layers.legacy_rnn.rnn_cell_impl import LSTMCell  # Keras 3 has no v1 cells

import gradcheckpoint
from tools.benchmarks.models import Block, Forward, Model, Variables

v1 = tf.compat.v1
BATCH, UNITS = 256, 128
PASSES = 3  # of the outer loop
LAYOUTS = ("alone", "in_loop", "in_call", "in_cond", "cell_in_call", "cell_in_cond")


class WrappedCell(LSTMCell):
    """An LSTM whose step runs inside ``wrap``."""

    wrap = staticmethod(lambda function, *inputs: function(*inputs))

    def call(self, inputs, state):
        return self.wrap(super().call, inputs, state)


def encode(cell: WrappedCell, x: tf.Tensor, layout: str) -> tf.Tensor:
    """Return the outputs of ``cell`` over ``x``, with the loop or the cell inside what ``layout`` names."""
    training = v1.placeholder_with_default(True, [])

    def rnn(x):
        return v1.nn.dynamic_rnn(cell, x, dtype=tf.float32)[0]

    if layout == "cell_in_call":
        cell.wrap = lambda step, item, state: tf.function(step, autograph=False)(item, state)
    if layout == "cell_in_cond":
        cell.wrap = lambda step, item, state: tf.cond(training, lambda: step(item, state), lambda: (state.h, state))
    if layout == "in_loop":
        return tf.while_loop(lambda i, h: i < PASSES, lambda i, h: (i + 1, tf.ensure_shape(rnn(h), x.shape)), (0, x))[1]
    if layout == "in_cond":
        return tf.cond(training, lambda: rnn(x), lambda: x)
    return (tf.function(rnn, autograph=False) if layout == "in_call" else rnn)(x)


def dynamic_rnn(layout: str, flow: str, small: bool) -> Model:
    """The loss is the mean squared output, over 1,000 steps if the loop stands alone and 128 otherwise."""
    # The gradient needs this setting too, so it stays on for the model's whole process.
    (v1.enable_control_flow_v2 if flow == "functional" else v1.disable_control_flow_v2)()

    def build(make: Variables) -> Forward:
        cell = WrappedCell(UNITS, initializer=v1.glorot_uniform_initializer(seed=1))
        cell(tf.zeros([BATCH, UNITS]), cell.zero_state(BATCH, tf.float32))  # makes its variables outside every function
        make.trainable += cell.trainable_variables

        def forward(block: Block, x: tf.Tensor) -> tf.Tensor:
            return tf.reduce_mean(tf.square(block(encode)(cell, x, layout)))

        return forward

    shape = (BATCH, 16 if small else 1000 if layout == "alone" else 128, UNITS)
    # TensorFlow copies a fed array unless it is aligned, and the copy would count towards both peaks.
    values = np.asarray(memoryview(tf.random.stateless_normal(shape, (1, 2))))
    return Model(build, {"x": values}, "sums", knows_batch=True, modes=None if layout == "alone" else ["auto"])


RNNS = {
    f"rnn-{layout}-{flow}": functools.partial(dynamic_rnn, layout, flow)
    for layout in LAYOUTS
    for flow in ("v1", "functional")
    if (layout, flow) != ("in_call", "v1")  # a loop in a tf.function is always functional
}


def scanned_lstm(small: bool) -> dict[str, Model]:
    """An LSTM over 1,000 steps with a scalar loss for each: under ``tf.scan``, and under ours."""

    def build(is_ours: bool, make: Variables) -> Forward:
        xs = make.data(16 if small else 1000, BATCH, UNITS)
        kernel, bias = make.kernel(2 * UNITS, 4 * UNITS), make.filled(4 * UNITS, 0.0)

        def step(carry: Any, x: tf.Tensor) -> Any:
            h, c = carry
            i, f, g, o = tf.split(tf.concat([x, h], 1) @ kernel + bias, 4, axis=1)
            c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
            h = tf.sigmoid(o) * tf.tanh(c)
            return (h, c), tf.reduce_mean(tf.square(h - x))

        def forward(block: Block) -> tf.Tensor:
            init = (tf.zeros([BATCH, UNITS]), tf.zeros([BATCH, UNITS]))
            if is_ours:
                return tf.reduce_mean(gradcheckpoint.scan(step, init, xs.read_value())[1])
            return tf.reduce_mean(tf.scan(lambda state, x: step(state[0], x), xs.read_value(), (init, 0.0))[1])

        return forward

    return {"plain": Model(functools.partial(build, False)), "scan": Model(functools.partial(build, True))}
