"""Layers that slide a window over time: convolution and pooling."""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from gradcheckpoint.network import activations, values
from gradcheckpoint.network.frames import Frames, TimeAxis
from gradcheckpoint.network.layer import Layer
from gradcheckpoint.network.layers.basic import AFFINE
from gradcheckpoint.network.registry import register_layer


def _size(value: object) -> int:
    if not isinstance(value, (list, tuple)):
        return values.count(value)
    if len(value) != 1:
        raise ValueError(f"must have one entry, as windows slide over time only, not {values.show(value)}")
    return values.count(value[0])


_WINDOW = {"padding": values.keyword(("same", "valid")), "strides": _size, "use_time_mask": values.flag}


def _windowed(frames: Frames, span: int, stride: int, padding: str) -> Frames:
    """``frames`` with the lengths that remain after a window of ``span`` frames."""
    window = TimeAxis(shrink=span - 1 if padding == "valid" else 0, stride=stride)
    if window == TimeAxis():
        return frames
    lengths = tf.maximum(window.length(frames.lengths), 0)
    return dataclasses.replace(frames, lengths=lengths, time=frames.time.then(window))


def _fill_padding(frames: Frames, filler: float) -> tf.Tensor:
    return tf.where(frames.mask()[:, :, tf.newaxis], frames.dense(), filler)


@register_layer(
    "conv",
    filter_size=_size,
    dilation_rate=_size,
    groups=values.count,
    activation=activations.check,
    **_WINDOW,
    **AFFINE,
)
def conv(
    layer: Layer,
    *,
    n_out: int,
    filter_size: int,
    padding: str,
    strides: int = 1,
    dilation_rate: int = 1,
    groups: int = 1,
    activation: str = "identity",
    with_bias: bool = True,
    use_time_mask: bool = False,
    forward_weights_init: object = "glorot_uniform",
    bias_init: object = 0.0,
) -> Frames:
    frames = layer.input
    if frames.dim % groups or n_out % groups:
        raise ValueError(f"'groups' ({groups}) must divide the input's features ({frames.dim}) and 'n_out' ({n_out})")
    if strides > 1 and dilation_rate > 1:
        raise ValueError("'strides' and 'dilation_rate' cannot both exceed 1")
    x = _fill_padding(frames, 0.0) if use_time_mask else frames.dense()
    filters = layer.parameter("W", [filter_size, frames.dim // groups, n_out], forward_weights_init)
    if groups == 1:
        y = _convolve(x, filters, strides, dilation_rate, padding)
    elif groups == frames.dim:
        y = _convolve_depthwise(x, filters, strides, dilation_rate, padding)
    else:
        # TensorFlow has no gradient for a grouped convolution on a CPU.
        parts = zip(tf.split(x, groups, axis=-1), tf.split(filters, groups, axis=-1))
        y = tf.concat([_convolve(part, kernel, strides, dilation_rate, padding) for part, kernel in parts], axis=-1)
    y.set_shape([None, None, n_out])
    if with_bias:
        y = tf.nn.bias_add(y, layer.parameter("bias", [n_out], bias_init))
    like = _windowed(frames, (filter_size - 1) * dilation_rate + 1, strides, padding)
    return activations.activate(like, y, activation)


def _convolve(x: tf.Tensor, filters: tf.Tensor, stride: int, dilation: int, padding: str) -> tf.Tensor:
    return tf.compat.v1.nn.convolution(x, filters, padding.upper(), strides=[stride], dilation_rate=[dilation])


def _convolve_depthwise(x: tf.Tensor, filters: tf.Tensor, stride: int, dilation: int, padding: str) -> tf.Tensor:
    kernel = tf.reshape(filters, [1, filters.shape[0], x.shape[-1], -1])
    y = tf.nn.depthwise_conv2d(
        tf.expand_dims(x, 1), kernel, [1, stride, stride, 1], padding.upper(), dilations=[1, dilation]
    )
    return tf.squeeze(y, 1)


@register_layer("pool", mode=values.keyword(("max", "avg")), pool_size=_size, **_WINDOW)
def pool(
    layer: Layer,
    *,
    mode: str,
    pool_size: int,
    padding: str = "valid",
    strides: int | None = None,
    use_time_mask: bool = False,
) -> Frames:
    frames, strides = layer.input, strides or pool_size
    x = _fill_padding(frames, tf.float32.min if mode == "max" else 0.0) if use_time_mask else frames.dense()
    reduce = tf.nn.max_pool1d if mode == "max" else tf.nn.avg_pool1d
    output = _windowed(frames, pool_size, strides, padding).holding(reduce(x, pool_size, strides, padding.upper()))
    if use_time_mask and mode == "max":
        # A window that holds only padding returns the filler, which would overflow in the next layer.
        return output.holding(_fill_padding(output, 0.0))
    return output
