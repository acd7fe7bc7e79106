"""Multi-head self-attention."""

from __future__ import annotations

import tensorflow as tf

from gradcheckpoint.network import initializers, values
from gradcheckpoint.network.layer import Layer
from gradcheckpoint.network.layers.basic import project
from gradcheckpoint.network.registry import register_layer

# Finite, so that an empty sequence gives no NaN.
_HIDDEN = -1e30


@register_layer(
    "self_attention",
    num_heads=values.count,
    total_key_dim=values.count,
    attention_dropout=values.rate,
    attention_left_only=values.flag,
    forward_weights_init=initializers.check,
)
def self_attention(
    layer: Layer,
    *,
    n_out: int,
    num_heads: int,
    total_key_dim: int,
    attention_dropout: float = 0.0,
    attention_left_only: bool = False,
    forward_weights_init: object = "glorot_uniform",
) -> tf.Tensor:
    if total_key_dim % num_heads or n_out % num_heads:
        raise ValueError(
            f"'num_heads' ({num_heads}) must divide 'total_key_dim' ({total_key_dim}) and 'n_out' ({n_out})"
        )
    frames = layer.input
    batch, time = tf.shape(frames.value)[0], tf.shape(frames.value)[1]
    sizes = [total_key_dim // num_heads, total_key_dim // num_heads, n_out // num_heads]
    matrix = layer.parameter("QKV", [frames.dim, num_heads * sum(sizes)], forward_weights_init)
    heads = tf.transpose(tf.reshape(project(frames, matrix), [batch, time, num_heads, sum(sizes)]), [0, 2, 1, 3])
    query, key, value = tf.split(heads, sizes, axis=-1)

    if attention_left_only:
        visible = tf.range(time)[:, tf.newaxis] >= tf.range(time)
    else:
        visible = frames.mask()[:, tf.newaxis, tf.newaxis, :]
    energy = tf.matmul(query * sizes[0] ** -0.5, key, transpose_b=True) + tf.where(visible, 0.0, _HIDDEN)
    weights = layer.dropout(tf.nn.softmax(energy), attention_dropout)
    return tf.reshape(tf.transpose(tf.matmul(weights, value), [0, 2, 1, 3]), [batch, time, n_out])
