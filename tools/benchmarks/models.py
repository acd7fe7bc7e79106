"""The benchmark's models.

A model is a function that makes its variables and returns ``forward(block, **inputs) -> loss``. ``block(function)``
wraps each natural unit of the model, so that one definition runs plain, with scopes and with ``tf.recompute_grad``.
Large input data is held in variables, so that a step does not count the copying of feeds.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import tensorflow as tf

Block = Callable[[Callable[..., Any]], Callable[..., Any]]
Forward = Callable[..., tf.Tensor]


class Variables:
    """Makes float32 resource variables whose values are the same in every graph."""

    def __init__(self) -> None:
        self.trainable: list[tf.Variable] = []
        self._count = 0

    def data(self, *shape: int) -> tf.Variable:
        return tf.Variable(self._normal(shape), trainable=False)

    def kernel(self, *shape: int, gain: float = 1.0) -> tf.Variable:
        return self._weight(self._normal(shape) * (gain / math.sqrt(math.prod(shape[:-1]))))

    def filled(self, size: int, value: float) -> tf.Variable:
        return self._weight(tf.fill([size], value))

    def _weight(self, value: tf.Tensor) -> tf.Variable:
        self.trainable.append(tf.Variable(value))
        return self.trainable[-1]

    def _normal(self, shape: Sequence[int]) -> tf.Tensor:
        self._count += 1
        return tf.random.stateless_normal(shape, seed=[0, self._count])


@dataclasses.dataclass(frozen=True)
class Model:
    build: Callable[[Variables], Forward]
    #: Fed inputs. The first dimension of each is unknown to the graph, unless ``knows_batch``.
    feeds: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    #: A step fetches every gradient, or each one's sum (which frees it, as an optimizer does), or runs Adam.
    step: Literal["gradients", "sums", "adam"] = "gradients"
    draws_randomly: bool = False
    #: Only a scope replays a draw, so a model that is about weight noise keeps its scopes under ``memory=``.
    always_scoped: bool = False
    knows_batch: bool = False
    #: The modes to measure, in place of those of the suite.
    modes: Sequence[str] | None = None


def _mean_square(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.square(x))


def _gelu(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.gelu(x, approximate=True)


def _in_turn(layers: Sequence[Callable]) -> Callable:
    return lambda h: functools.reduce(lambda value, layer: layer(value), layers, h)


def _stack(x: tf.Variable, units: Sequence[Callable]) -> Forward:
    return lambda block: _mean_square(_in_turn([block(unit) for unit in units])(tf.identity(x)))


def _dense(make: Variables, n_in: int, n_out: int, activation: Callable = lambda h: h) -> Callable:
    kernel, bias = make.kernel(n_in, n_out), make.filled(n_out, 0.0)
    return lambda h: activation(tf.matmul(h, kernel) + bias)


def _conv(make: Variables, size: int, n_in: int, n_out: int, gain: float = 1.0) -> Callable:
    kernel = make.kernel(size, size, n_in, n_out, gain=gain)
    return lambda h: tf.nn.conv2d(h, kernel, strides=1, padding="SAME")


def _batch_norm(make: Variables, channels: int) -> Callable:
    scale, offset = make.filled(channels, 1.0), make.filled(channels, 0.0)
    return lambda h: tf.compat.v1.nn.fused_batch_norm(h, scale, offset, is_training=True)[0]


def _layer_norm(make: Variables, width: int) -> Callable:
    scale, offset = make.filled(width, 1.0), make.filled(width, 0.0)

    def apply(h: tf.Tensor) -> tf.Tensor:
        centered = h - tf.reduce_mean(h, -1, keepdims=True)
        variance = tf.reduce_mean(tf.square(centered), -1, keepdims=True)
        return centered * tf.math.rsqrt(variance + 1e-5) * scale + offset

    return apply


def _attention(make: Variables, width: int, length: int, heads: int = 4) -> Callable:
    """Multi-head attention over rows of (batch * length, width)."""
    query, key, value, output = (make.kernel(width, width) for _ in range(4))

    def split(h: tf.Tensor) -> tf.Tensor:
        return tf.transpose(tf.reshape(h, [-1, length, heads, width // heads]), [0, 2, 1, 3])

    def apply(h: tf.Tensor, memory: tf.Tensor, weigh: Callable = tf.nn.softmax) -> tf.Tensor:
        scores = tf.matmul(split(h @ query), split(memory @ key), transpose_b=True) * (width // heads) ** -0.5
        context = tf.matmul(weigh(scores), split(memory @ value))
        return tf.reshape(tf.transpose(context, [0, 2, 1, 3]), [-1, width]) @ output

    return apply


def _feed_forward(make: Variables, width: int, activation: Callable = _gelu) -> Callable:
    return _in_turn([_dense(make, width, 4 * width, activation), _dense(make, 4 * width, width)])


def chain(make: Variables, depth: int = 64, rows: int = 8192, width: int = 128, per_block: int = 8) -> Forward:
    def layer() -> Callable:
        kernel = make.kernel(width, width, gain=1.2)  # so that the signal survives a deep chain
        return lambda h: tf.tanh(h @ kernel)

    units = [_in_turn([layer() for _ in range(per_block)]) for _ in range(depth // per_block)]
    return _stack(make.data(rows, width), units)


def transformer(make: Variables, depth: int = 12, batch: int = 8, length: int = 256, width: int = 128) -> Forward:
    def layer() -> Callable:
        norm1, norm2 = _layer_norm(make, width), _layer_norm(make, width)
        attention, feed_forward = _attention(make, width, length), _feed_forward(make, width)

        def apply(h: tf.Tensor) -> tf.Tensor:
            normed = norm1(h)
            h += attention(normed, normed)
            return h + feed_forward(norm2(h))

        return apply

    return _stack(make.data(batch * length, width), [layer() for _ in range(depth)])


def resnet(make: Variables, depth: int = 16, batch: int = 16, size: int = 48, channels: int = 16) -> Forward:
    def half() -> Callable:
        return _in_turn([_batch_norm(make, channels), tf.nn.relu, _conv(make, 3, channels, channels)])

    def unit() -> Callable:
        branch = _in_turn([half(), half()])
        return lambda h: h + branch(h)

    return _stack(make.data(batch, size, size, channels), [unit() for _ in range(depth)])


def unet(make: Variables, levels: int = 3, batch: int = 4, size: int = 128, channels: int = 16) -> Forward:
    def stage(n_in: int, n_out: int) -> Callable:
        return _in_turn([_in_turn([_conv(make, 3, n, n_out, gain=1.5), _gelu]) for n in (n_in, n_out, n_out, n_out)])

    def join(stage: Callable, h: tf.Tensor, skip: tf.Tensor) -> tf.Tensor:
        return stage(tf.concat([tf.image.resize(h, skip.shape[1:3], method="nearest"), skip], -1))

    x = make.data(batch, size, size, channels)
    widths = [channels * 2**level for level in range(levels + 1)]
    down = [stage(n_in, n_out) for n_in, n_out in zip([channels, *widths], widths)]
    up = [stage(3 * width, width) for width in reversed(widths[:-1])]

    def forward(block: Block) -> tf.Tensor:
        h, skips = block(down[0])(tf.identity(x)), []
        for unit in down[1:]:
            skips.append(h)
            h = block(unit)(tf.nn.avg_pool2d(h, 2, 2, "VALID"))
        for unit in up:
            h = block(functools.partial(join, unit))(h, skips.pop())
        return _mean_square(h)

    return forward


def densenet(make: Variables, depth: int = 20, batch: int = 8, size: int = 48, growth: int = 12) -> Forward:
    def unit(channels: int) -> Callable:
        layers = _in_turn([_batch_norm(make, channels), tf.nn.relu, _conv(make, 1, channels, growth)])
        return lambda *features: layers(tf.concat(features, -1))

    x = make.data(batch, size, size, 2 * growth)
    units = [unit((index + 2) * growth) for index in range(depth)]

    def forward(block: Block) -> tf.Tensor:
        features = [tf.identity(x)]
        for unit in units:
            features.append(block(unit)(*features))
        return _mean_square(tf.concat(features, -1))

    return forward


@contextlib.contextmanager
def _control_flow(functional: bool) -> Iterator[None]:
    switch = {True: tf.compat.v1.enable_control_flow_v2, False: tf.compat.v1.disable_control_flow_v2}
    before = tf.compat.v1.control_flow_v2_enabled()
    switch[functional]()
    try:
        yield
    finally:
        switch[before]()


def noise(make: Variables, depth: int = 24, batch: int = 64, width: int = 1024, functional: bool = False) -> Forward:
    """Weight noise, then weight dropout, each under a ``cond``: Switch/Merge, or a functional ``If``."""
    x = make.data(batch, width)
    kernels = [make.kernel(width, width) for _ in range(depth)]

    def forward(block: Block, training: tf.Tensor) -> tf.Tensor:
        def add_noise(w: tf.Tensor) -> tf.Tensor:
            return tf.cond(training, lambda: w + tf.random.normal(w.shape, stddev=0.01), lambda: w)

        def drop(w: tf.Tensor) -> tf.Tensor:
            return tf.cond(training, lambda: w * (tf.floor(0.9 + tf.random.uniform(w.shape)) / 0.9), lambda: w)

        h = tf.identity(x)
        with _control_flow(functional):
            for kernel in kernels:
                h = tf.tanh(h @ block(drop)(block(add_noise)(tf.convert_to_tensor(kernel))))
        return _mean_square(h)

    return forward


def lstm(make: Variables, steps: int = 64, batch: int = 128, width: int = 256, per_block: int = 8) -> Forward:
    """An unrolled LSTM: one kernel shared by every step, two states, and a loss at every step."""
    x, gates = make.data(steps, batch, width), _dense(make, 2 * width, 4 * width)

    def run(first: int, h: tf.Tensor, cell: tf.Tensor, loss: tf.Tensor) -> tuple[tf.Tensor, ...]:
        for time in range(first, first + per_block):
            admit, forget, candidate, emit = tf.split(gates(tf.concat([x[time], h], 1)), 4, axis=1)
            cell = tf.sigmoid(forget + 1.0) * cell + tf.sigmoid(admit) * tf.tanh(candidate)
            h = tf.sigmoid(emit) * tf.tanh(cell)
            loss += _mean_square(h)
        return h, cell, loss

    def forward(block: Block) -> tf.Tensor:
        state = tf.zeros([batch, width]), tf.zeros([batch, width]), tf.zeros([])
        for first in range(0, steps, per_block):
            state = block(functools.partial(run, first))(*state)
        return state[2]

    return forward


def translator(make: Variables, depth: int = 4, length: int = 128, width: int = 128, words: int = 1000) -> Forward:
    """An encoder-decoder with cross attention, dropout, one embedding for all and an unknown batch size."""
    table, positions = make.kernel(words, width, gain=10.0), make.kernel(length, width)
    future = np.triu(np.full((length, length), -1e4, np.float32), 1)

    def drop(h: tf.Tensor) -> tf.Tensor:
        return tf.nn.dropout(h, 0.1)

    def layer(decodes: bool) -> Callable:
        norms = [_layer_norm(make, width) for _ in range(2 + decodes)]
        attentions = [_attention(make, width, length) for _ in range(1 + decodes)]
        feed_forward = _feed_forward(make, width, tf.nn.relu)

        def apply(h: tf.Tensor, *memory: tf.Tensor) -> tf.Tensor:
            h = norms[0](h + drop(attentions[0](h, h, lambda s: drop(tf.nn.softmax(s + future if decodes else s)))))
            if decodes:
                h = norms[1](h + drop(attentions[1](h, *memory, lambda s: drop(tf.nn.softmax(s)))))
            return norms[-1](h + drop(feed_forward(h)))

        return apply

    def embed(ids: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.gather(table, ids) + positions, [-1, width])

    encoder, decoder = ([layer(decodes) for _ in range(depth)] for decodes in (False, True))

    def forward(block: Block, source: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        memory = _in_turn([block(unit) for unit in encoder])(embed(source))
        h = embed(tf.roll(target, 1, axis=1))
        for unit in decoder:
            h = block(unit)(h, memory)
        logits = tf.matmul(h, table, transpose_b=True)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(tf.reshape(target, [-1]), logits))

    return forward


def towers(make: Variables, depth: int = 10, batch: int = 64, size: int = 24, tokens: int = 48) -> Forward:
    """A convolutional tower beside a token tower, with a contrastive loss and a loss on each tower's every unit."""
    channels, width = 16, 64

    def image_unit() -> Callable:
        branch = _in_turn([_conv(make, 3, channels, channels), tf.nn.silu, _conv(make, 1, channels, channels, 0.5)])
        return lambda h: h + branch(h)

    def token_unit() -> Callable:
        branch = _in_turn([_layer_norm(make, width), _feed_forward(make, width, tf.nn.elu)])
        return lambda h: h + branch(h)

    both = [
        (make.data(batch, size, size, channels), [image_unit() for _ in range(depth)], _dense(make, channels, 32)),
        (make.data(batch * tokens, width), [token_unit() for _ in range(depth)], _dense(make, width, 32)),
    ]

    def forward(block: Block) -> tf.Tensor:
        losses, embeddings = [], []
        for x, units, head in both:
            h = tf.identity(x)
            for unit in units:
                h = block(unit)(h)
                losses.append(0.01 * _mean_square(h))
            pooled = tf.reduce_mean(tf.reshape(h, [batch, -1, h.shape[-1]]), 1)
            embeddings.append(tf.math.l2_normalize(head(pooled), 1))
        logits = 10.0 * tf.matmul(*embeddings, transpose_b=True)
        contrast = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(batch), logits)
        return tf.add_n([tf.reduce_mean(contrast), *losses])

    return forward


def uneven(make: Variables, rows: int = 2048, repeats: int = 4) -> Forward:
    """A perceptron whose widths jump between 32 and 1,536, so that where a checkpoint lies matters."""
    widths = [128, *[768, 64, 1536, 32, 256, 256, 1024, 96] * repeats]
    activations = [tf.tanh, tf.nn.silu, tf.nn.relu]
    layers = [_dense(make, *pair, activations[index % 3]) for index, pair in enumerate(zip(widths, widths[1:]))]
    return _stack(make.data(rows, widths[0]), [_in_turn(layers[at : at + 4]) for at in range(0, len(layers), 4)])


def _noise_model(functional: bool) -> Model:
    build = functools.partial(noise, functional=functional)
    return Model(build, {"training": np.array(True)}, "sums", draws_randomly=True, always_scoped=True)


def narrow_chain(depth: int, small: bool) -> Model:
    """A chain whose activations have 1 MiB, and whose weights' gradients, which must grow with depth, hardly count."""
    return Model(functools.partial(chain, depth=depth // 4 if small else depth, rows=16384, width=16, per_block=1))


def one_deep_scope(small: bool) -> Model:
    """One scope whose longest path has 5,000 ops."""
    depth = 50 if small else 2500
    return Model(functools.partial(chain, depth=depth, rows=256, width=16, per_block=depth), modes=["scopes"])


def deep_transformer(depth: int, small: bool) -> Model:
    return Model(functools.partial(transformer, depth=2 if small else depth))


_SOURCE, _TARGET = np.random.default_rng(0).integers(0, 1000, (2, 12, 128), dtype=np.int32)

MODELS = {
    "chain": Model(chain),
    "transformer": Model(transformer),
    "resnet": Model(resnet),
    "unet": Model(unet),
    "densenet": Model(densenet),
    "noise": _noise_model(functional=False),
    "noise-if": _noise_model(functional=True),
    "lstm": Model(lstm),
    "translator": Model(translator, {"source": _SOURCE, "target": _TARGET}, draws_randomly=True),
    "towers": Model(towers),
    "uneven": Model(uneven, step="adam"),
}
