"""Layer norm and batch norm."""

from __future__ import annotations

import tensorflow as tf

from gradcheckpoint.network import initializers, values
from gradcheckpoint.network.layer import Layer
from gradcheckpoint.network.registry import register_layer


@register_layer("layer_norm", epsilon=values.non_negative)
def layer_norm(layer: Layer, *, epsilon: float = 1e-6) -> tf.Tensor:
    x = layer.input.dense()
    centered = x - tf.reduce_mean(x, axis=-1, keepdims=True)
    normalized = centered * tf.math.rsqrt(tf.reduce_mean(tf.square(centered), axis=-1, keepdims=True) + epsilon)
    return normalized * layer.parameter("scale", x.shape[-1:], 1.0) + layer.parameter("bias", x.shape[-1:], 0.0)


def _momentum(value: object) -> float:
    if not 0 <= values.number(value) <= 1:
        raise ValueError(f"must be from 0 to 1, not {value}")
    return values.number(value)


@register_layer(
    "batch_norm",
    momentum=_momentum,
    epsilon=values.non_negative,
    masked_time=values.flag,
    use_shift=values.flag,
    use_std=values.flag,
    gamma_init=initializers.check,
    beta_init=initializers.check,
    # RETURNN configs often spell out these defaults.
    update_sample_only_in_training=values.exactly(True),
    delay_sample_update=values.exactly(True),
    param_version=values.exactly(2),
)
def batch_norm(
    layer: Layer,
    *,
    momentum: float = 0.1,
    epsilon: float = 1e-3,
    masked_time: bool = True,
    use_shift: bool = True,
    use_std: bool = True,
    gamma_init: object = 1.0,
    beta_init: object = 0.0,
    update_sample_only_in_training: bool = True,
    delay_sample_update: bool = True,
    param_version: int = 2,
) -> tf.Tensor:
    x, shape = layer.input.dense(), [layer.input.dim]
    running_mean = layer.state("batch_norm/v2_mean", shape, 0.0)
    running_variance = layer.state("batch_norm/v2_variance", shape, 1.0)
    old_mean, old_variance = running_mean.read_value(), running_variance.read_value()

    weights = tf.cast(layer.input.mask(), tf.float32) if masked_time else tf.ones(tf.shape(x)[:2])
    frame_count = tf.maximum(tf.reduce_sum(weights), 1.0)
    weights = weights[:, :, tf.newaxis] / frame_count
    mean = tf.where(layer.training, tf.reduce_sum(x * weights, axis=[0, 1]), old_mean)
    centered = x - mean
    variance = tf.where(layer.training, tf.reduce_sum(tf.square(centered) * weights, axis=[0, 1]), old_variance)

    tracked_variance = variance
    if not masked_time and use_shift and use_std:
        # Here RETURNN runs TensorFlow's fused kernel, which tracks the unbiased variance.
        tracked_variance *= tf.where(layer.training, frame_count / tf.maximum(frame_count - 1.0, 1.0), 1.0)
    layer.updates += [
        running_mean.assign_add(momentum * (mean - old_mean), read_value=False),
        running_variance.assign_add(momentum * (tracked_variance - old_variance), read_value=False),
    ]

    scale = tf.math.rsqrt(variance + epsilon)
    if use_std:
        scale *= layer.parameter("batch_norm/v2_gamma", shape, gamma_init)
    result = centered * scale
    return result + layer.parameter("batch_norm/v2_beta", shape, beta_init) if use_shift else result
