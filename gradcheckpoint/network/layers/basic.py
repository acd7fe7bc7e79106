"""Layers that treat each frame by itself."""

from __future__ import annotations

import ast
import functools

import tensorflow as tf

from gradcheckpoint.network import activations, formulas, initializers, values
from gradcheckpoint.network.frames import Frames
from gradcheckpoint.network.layer import Layer
from gradcheckpoint.network.registry import register_layer

AFFINE = {"with_bias": values.flag, "forward_weights_init": initializers.check, "bias_init": initializers.check}

_COMBINERS = {
    "add": tf.add,
    "average": tf.add,
    "maximum": tf.maximum,
    "minimum": tf.minimum,
    "mul": tf.multiply,
    "sub": tf.subtract,
    "truediv": tf.truediv,
}


def project(frames: Frames, weights: tf.Tensor, bias: tf.Tensor | None = None) -> tf.Tensor:
    """``frames @ weights + bias``, where a sparse frame stands for its one-hot vector."""
    if frames.sparse:
        rows = tf.gather(weights, frames.value)
        return rows if bias is None else tf.nn.bias_add(rows, bias)
    # A batched matmul would give the weights one gradient a sequence, and sum them afterwards.
    rows = tf.matmul(tf.reshape(frames.value, [-1, frames.dim]), weights)
    if bias is not None:
        rows = tf.nn.bias_add(rows, bias)
    shape = tf.shape(frames.value)
    return tf.reshape(rows, [shape[0], shape[1], weights.shape[1]])


@register_layer("linear", activation=activations.check, use_transposed_weights=values.flag, **AFFINE)
def linear(
    layer: Layer,
    *,
    n_out: int,
    activation: str = "identity",
    with_bias: bool = True,
    forward_weights_init: object = "glorot_uniform",
    bias_init: object = 0.0,
    use_transposed_weights: bool = False,
) -> Frames:
    frames = layer.input
    if use_transposed_weights:
        weights = tf.transpose(layer.parameter("W", [n_out, frames.dim], forward_weights_init))
    else:
        weights = layer.parameter("W", [frames.dim, n_out], forward_weights_init)
    bias = layer.parameter("b", [n_out], bias_init) if with_bias else None
    return activations.activate(frames, project(frames, weights, bias), activation)


@register_layer("softmax", use_transposed_weights=values.flag, **AFFINE)
def softmax(
    layer: Layer,
    *,
    n_out: int,
    with_bias: bool = True,
    forward_weights_init: object = "glorot_uniform",
    bias_init: object = 0.0,
    use_transposed_weights: bool = False,
) -> Frames:
    return linear(
        layer,
        n_out=n_out,
        activation="softmax",
        with_bias=with_bias,
        forward_weights_init=forward_weights_init,
        bias_init=bias_init,
        use_transposed_weights=use_transposed_weights,
    )


@register_layer("copy")
@register_layer("dropout")
def copy(layer: Layer) -> Frames:
    return layer.input


@register_layer("activation", activation=activations.check)
def activation_layer(layer: Layer, *, activation: str) -> Frames:
    return activations.activate(layer.input, layer.input.dense(), activation)


@register_layer("gating", activation=activations.check, gate_activation=activations.check)
def gating(layer: Layer, *, activation: str = "identity", gate_activation: str = "sigmoid") -> tf.Tensor:
    if layer.input.dim % 2:
        raise ValueError(f"it splits its input in two, but that has {layer.input.dim} features")
    value, gate = tf.split(layer.input.dense(), 2, axis=-1)
    return activations.ACTIVATIONS[activation](value) * activations.ACTIVATIONS[gate_activation](gate)


@register_layer(
    "combine",
    kind=values.keyword([*_COMBINERS, "eval"]),
    eval=formulas.check,
    activation=activations.check,
    with_bias=values.flag,
)
def combine(
    layer: Layer,
    *,
    kind: str,
    eval: list[ast.expr] | None = None,
    activation: str = "identity",
    with_bias: bool = False,
) -> Frames:
    dims = [source.dim for source in layer.sources]
    if len(set(dims) - {1}) > 1:
        raise ValueError(f"its sources must have equally many features, but have {values.show(dims)}")
    if (kind == "eval") != (eval is not None):
        raise ValueError("the option 'eval' and the kind 'eval' go together")
    sources = [source.dense() for source in layer.sources]
    result = functools.reduce(_COMBINERS[kind], sources) if eval is None else formulas.evaluate(eval, sources)
    if kind == "average":
        result /= len(sources)
    if with_bias:
        result += layer.parameter("b", [result.shape[-1]], 0.0)
    return activations.activate(layer.sources[0], result, activation)


@register_layer("eval", eval=formulas.check)
def eval_layer(layer: Layer, *, eval: list[ast.expr]) -> Frames:
    return combine(layer, kind="eval", eval=eval)
