"""Losses. Each gives one value a frame; ``summed_loss`` adds those of the real frames, as RETURNN does."""

from __future__ import annotations

import tensorflow as tf

from gradcheckpoint.network.frames import Frames

_LEAST_PROBABILITY = 1e-20


def _dense_target(target: Frames) -> tf.Tensor:
    return tf.one_hot(target.value, target.dim) if target.sparse else target.value


def _cross_entropy(output: Frames, target: Frames) -> tf.Tensor:
    if output.logits is None:
        return -tf.reduce_sum(_dense_target(target) * tf.math.log(tf.maximum(output.dense(), _LEAST_PROBABILITY)), -1)
    if target.sparse:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(target.value, output.logits)
    return tf.nn.softmax_cross_entropy_with_logits(target.value, output.logits)


def _mean_squared_error(output: Frames, target: Frames) -> tf.Tensor:
    return tf.reduce_mean(tf.math.squared_difference(output.dense(), _dense_target(target)), -1)


LOSSES = {"ce": _cross_entropy, "mse": _mean_squared_error}


def summed_loss(name: str, output: Frames, target: Frames) -> tf.Tensor:
    mask = output.mask()
    if target.sparse:
        # Padding often holds -1, which the cross-entropy kernel refuses.
        target = Frames(tf.where(mask, target.value, 0), target.lengths, target.dim, sparse=True)
    return tf.reduce_sum(tf.where(mask, LOSSES[name](output, target), 0.0))
