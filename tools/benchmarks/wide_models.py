"""Models whose peak is set by one very large tensor, each beside a peer that a user has split by hand."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tools.benchmarks.models import Forward, Model, Variables

PIECES = 32
# Takes a function, the tensors whose rows it maps, and the tensors that all rows share. Gives the function's result.
Mapper = Callable[[Callable[..., tf.Tensor], Sequence[tf.Tensor], Sequence[tf.Tensor]], tf.Tensor]


def at_once(function: Callable[..., tf.Tensor], rows: Sequence[tf.Tensor], shared: Sequence[tf.Tensor]) -> tf.Tensor:
    return function(*rows, *shared)


def by_hand(function: Callable[..., tf.Tensor], rows: Sequence[tf.Tensor], shared: Sequence[tf.Tensor]) -> tf.Tensor:
    """The peer: a custom gradient that splits the rows, and computes each piece again, one after another."""
    count = min(PIECES, rows[0].shape[0])

    @tf.custom_gradient
    def split(*inputs: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        pieces, whole = list(zip(*(tf.split(x, count) for x in inputs[: len(rows)]))), inputs[len(rows) :]
        results: list[tf.Tensor] = []
        for piece in pieces:
            with tf.control_dependencies(results[-1:]):
                results.append(function(*map(_gated, piece), *whole))

        def gradient(upstream: tf.Tensor) -> list[tf.Tensor | None]:
            parts, sums, latest = [], [0.0] * len(whole), [upstream]
            for piece, part in zip(pieces, tf.split(upstream, count)):
                with tf.control_dependencies(latest):
                    own = [*map(_gated, piece), *map(tf.identity, whole)]
                    found = tf.gradients(function(*own), own, part)
                parts.append(found[: len(rows)])
                sums = [_gated(total + term) for total, term in zip(sums, found[len(rows) :])]
                latest = [x for x in (*parts[-1], *sums) if x is not None]
            return [*(None if each[0] is None else tf.concat(each, 0) for each in zip(*parts)), *sums]

        return tf.concat(results, 0), gradient

    return split(*map(tf.convert_to_tensor, (*rows, *shared)))


def _gated(x: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(x, [None] * x.shape.rank) if x.dtype.is_floating else x


def vocabulary(mapper: Mapper, scale: int, make: Variables) -> Forward:
    """4,096 tokens of width 128, 4 GELU layers, and a sparse cross-entropy over 16,384 classes."""
    tokens, classes = 4096 // scale, 16384 // scale
    x, kernels, head = make.data(tokens, 128), [make.kernel(128, 128) for _ in range(4)], make.kernel(128, classes)

    def losses(h: tf.Tensor, labels: tf.Tensor, head: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, h @ head)

    def forward(block: Callable) -> tf.Tensor:
        h = functools.reduce(lambda h, kernel: tf.nn.gelu(h @ kernel), kernels, x)
        return tf.reduce_mean(mapper(losses, [h, tf.range(tokens) * 7 % classes], [head]))

    return forward


def attention(mapper: Mapper, scale: int, make: Variables, length: int = 2048) -> Forward:
    """3 attention layers over one sequence of 2,048, with width 128 and 4 heads."""
    return attention_over(make.data(length // scale, 128), mapper, make)


def attention_over(x: tf.Tensor, mapper: Mapper, make: Variables) -> Forward:
    layers = [[make.kernel(128, 128) for _ in range(4)] for _ in range(3)]

    def attend(queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        scores = tf.matmul(tf.transpose(queries, [1, 0, 2]), keys, transpose_b=True) / math.sqrt(32)
        return tf.transpose(tf.nn.softmax(scores) @ values, [1, 0, 2])

    def layer(h: tf.Tensor, kernels: Sequence[tf.Variable]) -> tf.Tensor:
        queries, *others = (tf.reshape(h @ kernel, [-1, 4, 32]) for kernel in kernels[:3])
        context = mapper(attend, [queries], [tf.transpose(other, [1, 0, 2]) for other in others])
        return h + tf.reshape(context, [-1, 128]) @ kernels[3]

    return lambda block: tf.reduce_mean(tf.square(functools.reduce(layer, layers, x)))


def joint(mapper: Mapper, scale: int, make: Variables) -> Forward:
    """A transducer's joint over 512 frames and 64 symbols, with width 256. The loss reads two of 1,024 classes."""
    frames, symbols = make.data(512 // scale, 256), make.data(64, 256)
    first, second, head = make.kernel(256, 256), make.kernel(256, 256), make.kernel(256, 1024 // scale)

    def scores(f: tf.Tensor, g: tf.Tensor, head: tf.Tensor) -> tf.Tensor:
        return tf.nn.log_softmax(tf.tanh(f[:, None] + g[None]) @ head)[..., :2]

    return lambda block: -tf.reduce_mean(mapper(scores, [frames @ first], [symbols @ second, head]))


def contrastive(mapper: Mapper, scale: int, make: Variables) -> Forward:
    """A contrastive loss over all pairs of a batch of 8,192, with its log-sum-exp written out."""
    towers = [(make.data(8192 // scale, 128), make.kernel(128, 128)) for _ in range(2)]

    def spread(images: tf.Tensor, texts: tf.Tensor) -> tf.Tensor:
        return tf.reduce_logsumexp(10 * tf.matmul(images, texts, transpose_b=True), 1)

    def forward(block: Callable) -> tf.Tensor:
        images, texts = (tf.math.l2_normalize(x @ kernel, 1) for x, kernel in towers)
        return tf.reduce_mean(mapper(spread, [images], [texts]) - 10 * tf.reduce_sum(images * texts, 1))

    return forward


def point_cloud(mapper: Mapper, scale: int, make: Variables) -> Forward:
    """Each of 1,024 points passes its difference from every other through a layer, and takes the maximum."""
    x, embedding, kernel = make.data(1024 // scale, 3), make.kernel(3, 32), make.kernel(32, 32)

    def pooled(points: tf.Tensor, others: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return tf.reduce_max(tf.tanh(tf.tanh(points[:, None] - others[None]) @ kernel), 1)

    def forward(block: Callable) -> tf.Tensor:
        points = x @ embedding
        return tf.reduce_mean(tf.square(mapper(pooled, [points], [points, kernel])))

    return forward


def decoder(depth: int, make: Variables) -> Forward:
    """A causal language model of width 128 over 16,000 tokens, in which every layer and the loss get loops."""
    table = make.kernel(16000, 128)
    shapes = [(128, 128)] * 4 + [(128, 512), (512, 128)]
    layers = [[(make.kernel(*shape), make.kernel(1, shape[1])) for shape in shapes] for _ in range(depth)]

    def normed(h: tf.Tensor) -> tf.Tensor:
        mean, variance = tf.nn.moments(h, -1, keepdims=True)
        return (h - mean) * tf.math.rsqrt(variance + 1e-5)

    def dense(h: tf.Tensor, weights: Sequence[tf.Variable]) -> tf.Tensor:
        return tf.einsum("btd,de->bte", h, weights[0]) + weights[1]

    def forward(block: Callable, ids: tf.Tensor) -> tf.Tensor:
        h, length = tf.gather(table, ids), ids.shape[1]
        mask = (tf.linalg.band_part(tf.ones([length, length]), -1, 0) - 1) * 1e4
        for weights in layers:
            x = normed(h)
            queries, keys, values = (tf.reshape(dense(x, each), [-1, length, 4, 32]) for each in weights[:3])
            scores = tf.nn.softmax(tf.einsum("bqhe,bkhe->bhqk", queries, keys) * 32**-0.5 + mask)
            h += dense(tf.reshape(tf.einsum("bhqk,bkhe->bqhe", scores, values), [-1, length, 128]), weights[3])
            h += dense(tf.nn.gelu(dense(normed(h), weights[4])), weights[5])
        logits = tf.einsum("btd,vd->btv", normed(h), table)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(ids, logits))

    return forward


def _decoder_model(knows_batch: bool, small: bool) -> Model:
    feeds = {"ids": np.arange(2048, dtype=np.int32).reshape(2, -1)}
    return Model(functools.partial(decoder, 1 if small else 12), feeds, knows_batch=knows_batch, modes=["auto"])


def _with_peer(build: Callable[..., Forward], small: bool) -> dict[str, Model]:
    mappers = {"plain": at_once, "by hand": by_hand}
    return {name: Model(functools.partial(build, mapper, 4 if small else 1)) for name, mapper in mappers.items()}


MODELS = {
    build.__name__.replace("_", "-"): functools.partial(_with_peer, build)
    for build in (vocabulary, attention, joint, contrastive, point_cloud)
}
DECODERS = {
    "decoder": functools.partial(_decoder_model, True),
    "decoder-any-batch": functools.partial(_decoder_model, False),
}
LENGTHS = {
    f"attention-{length}": lambda small, length=length: Model(functools.partial(attention, at_once, 1, length=length))
    for length in (1024, 2048, 4096, 8192, 16384)
}
