"""Activation functions by name."""

from __future__ import annotations

import tensorflow as tf

from gradcheckpoint.network import values
from gradcheckpoint.network.frames import Frames

ACTIVATIONS = {
    "identity": lambda x: x,
    "none": lambda x: x,
    "abs": tf.abs,
    "elu": tf.nn.elu,
    "exp": tf.exp,
    "gelu": tf.nn.gelu,
    "leaky_relu": tf.nn.leaky_relu,
    "log_sigmoid": tf.math.log_sigmoid,
    "log_softmax": tf.nn.log_softmax,
    "relu": tf.nn.relu,
    "relu6": tf.nn.relu6,
    "selu": tf.nn.selu,
    "sigmoid": tf.sigmoid,
    "silu": tf.nn.silu,
    "softmax": tf.nn.softmax,
    "softplus": tf.nn.softplus,
    "softsign": tf.nn.softsign,
    "square": tf.square,
    "swish": tf.nn.silu,
    "tanh": tf.tanh,
}

check = values.keyword(ACTIVATIONS)


def activate(like: Frames, value: tf.Tensor, name: str) -> Frames:
    """``value`` after the activation ``name``, as frames of the lengths of ``like``."""
    return like.holding(ACTIVATIONS[name](value), logits=value if name == "softmax" else None)
