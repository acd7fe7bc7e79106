"""Steps of a random graph that Grappler's remapper or oneDNN fuses, and steps with ops from real models.

Each maps a (rows, 4) tensor to another. A convolution sees it as images of 5 x 1 pixels.
"""

from __future__ import annotations

import tensorflow as tf
from tensorflow.python.framework import function

v1 = tf.compat.v1
NAMES = """conv conv conv_computed padded_conv residual_conv two_convs conv_norm depthwise conv1d conv3d
    dense_activation layer_norm instance_norm attention floor_mask quantize scatter defun""".split()  # noqa: SIM905
_ACTIVATIONS = (
    tf.nn.relu,
    tf.nn.elu,
    lambda z: tf.maximum(z, 0.2 * z),
    lambda z: z * tf.sigmoid(z),
    lambda z: z * tf.tanh(tf.math.softplus(z)),
    tf.nn.gelu,
)


def apply(name: str, pick: int, h: tf.Tensor, other: tf.Tensor, model) -> tf.Tensor:
    """Return the result of a step. ``other`` is an earlier tensor, and ``model`` has the inputs and the weights."""
    x, bias, filters, kernel = model.x, model.bias, model.filters, model.kernels[pick % len(model.kernels)]
    activation, width = _ACTIVATIONS[pick], x.shape.as_list()[1]

    def images(rows):
        return tf.reshape(rows, [-1, 5, 1, width])

    def conv(rows, filters=filters, bias=bias):
        return tf.nn.bias_add(tf.nn.conv2d(images(rows), filters, 1, "SAME"), bias)

    def padded_conv():
        padded = tf.pad(images(h), [[0, 0], [1, 1], [0, 0], [0, 0]])
        z = tf.nn.conv2d(padded, tf.sin(filters), 1, "VALID")
        z = tf.nn.bias_add(z, tf.sin(bias)) if pick > 1 else z
        return activation(z + images(tf.sin(other)) if pick > 3 else z)

    def conv_norm():
        averages = {"mean": tf.zeros([width]), "variance": tf.ones([width]), "is_training": False} if pick % 2 else {}
        z = conv(h + x) if pick > 3 else tf.nn.conv2d(images(h + x), filters, 1, "SAME")
        z = v1.nn.fused_batch_norm(z, tf.cos(bias), bias, **averages)[0]
        return {1: tf.tanh, 3: _ACTIVATIONS[4]}.get(pick, tf.nn.relu)(z)

    def depthwise():
        z = tf.nn.depthwise_conv2d(images(h), filters[..., :1], [1, 1, 1, 1], "SAME")
        return activation(tf.nn.bias_add(z, bias))

    def conv3d():
        z = tf.pad(images(h)[:, :, None], [[0, 0], [1, 1], [0, 0], [0, 0], [0, 0]])
        return activation(tf.nn.bias_add(tf.nn.conv3d(z, filters[:, None], [1] * 5, "VALID"), bias))

    def normalized(z, axes):
        mean, variance = tf.nn.moments(z, axes, keepdims=True)
        return tf.nn.batch_normalization(z, mean, variance, bias, tf.cos(bias), 0.3)

    def layer_norm():
        if pick % 2:
            return normalized(h + x, [-1])
        # Keras 2 spells it as a batch norm with a channel for each row.
        rows = tf.shape(h)[:1]
        z = tf.reshape(h + x, [1, -1, width, 1])
        z = v1.nn.fused_batch_norm(z, tf.fill(rows, 1.0), tf.fill(rows, 0.0), epsilon=0.3, data_format="NCHW")[0]
        return tf.reshape(z, tf.shape(h)) * tf.cos(bias) + bias

    def attention():
        queries, values = (tf.reshape(rows, [-1, 1, 5, width]) for rows in (tf.tanh(h), other))
        scores = tf.matmul(queries, queries, transpose_b=True)
        scores = scores / 3.0 if pick % 2 else scores * 0.5
        return tf.nn.softmax(scores if pick > 3 else scores + tf.reshape(x[:, 0], [-1, 1, 1, 5])) @ values

    def defun():
        sine = function.Defun(tf.float32, func_name=f"sine_{pick % 2}", noinline=bool(pick % 2))(lambda z: tf.sin(z))
        return sine(h)

    steps = {
        "conv": lambda: activation(conv(h)),
        "conv_computed": lambda: activation(conv(h, tf.sin(filters), tf.sin(bias))),
        "padded_conv": padded_conv,
        "residual_conv": lambda: activation(conv(h) + images(other)),
        "two_convs": lambda: 0.5 * conv(tf.sin(h)) + 0.5 * conv(tf.cos(other), filters[::-1], bias[::-1]),
        "conv_norm": conv_norm,
        "depthwise": depthwise,
        "conv1d": lambda: activation(tf.nn.bias_add(tf.nn.conv1d(images(h)[:, :, 0], filters[:, 0], 1, "SAME"), bias)),
        "conv3d": conv3d,
        "dense_activation": lambda: activation(tf.nn.bias_add(h @ kernel, bias)),
        "layer_norm": layer_norm,
        "instance_norm": lambda: tf.nn.leaky_relu(normalized(images(h + x), [1, 2])),
        "attention": attention,
        "floor_mask": lambda: h * tf.floor(0.75 + tf.abs(x) / 8),
        "quantize": lambda: tf.tanh(h @ tf.quantization.fake_quant_with_min_max_args(kernel, -2, 2)),
        "scatter": lambda: tf.tensor_scatter_nd_update(tf.sin(h), [[0], [3]], other[1:3]),
        "defun": defun,
    }
    return tf.reshape(steps[name](), [-1, width])
