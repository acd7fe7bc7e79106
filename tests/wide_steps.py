"""Steps with one large tensor, written as users write them. Each maps states and labels to a loss and metrics."""

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
WIDTH, HEADS = 16, 4


class Weights:
    """Makes variables that are the same in every graph."""

    def __init__(self, classes, **options):
        self.classes, self.all, self._options = classes, [], options

    def __call__(self, *shape):
        values = np.random.default_rng(len(self.all)).standard_normal(shape) / np.sqrt(np.prod(shape[:-1]))
        self.all.append(v1.Variable(values.astype(np.float32), **self._options))
        return self.all[-1]


def sparse_head(h, labels, make):
    logits = tf.tensordot(h, make(WIDTH, make.classes), 1) + make(make.classes)
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def masked_head_with_accuracy(h, labels, make):
    flat, mask = tf.reshape(labels, [-1]), tf.cast(tf.reshape(labels, [-1]) % 3 > 0, tf.float32)
    logits = tf.nn.bias_add(tf.reshape(h, [-1, WIDTH]) @ make(WIDTH, make.classes), make(make.classes))
    losses = -tf.reduce_sum(tf.nn.log_softmax(logits) * tf.one_hot(flat, make.classes), -1)
    hits = tf.cast(tf.equal(tf.argmax(logits, -1, tf.int32), flat), tf.float32)
    return tf.reduce_sum(losses * mask) / (tf.reduce_sum(mask) + 1e-5), tf.reduce_sum(hits * mask)


def smoothed_capped_tied_head(h, labels, make):
    table = make(make.classes, WIDTH)
    logits = 3 * tf.tanh(tf.einsum("btd,vd->btv", h + tf.gather(table, labels), table) / 3)
    smoothed = tf.one_hot(labels, make.classes) * 0.9 + 0.1 / make.classes
    return tf.reduce_sum(tf.nn.softmax_cross_entropy_with_logits(smoothed, logits))


def gathering_head(h, labels, make):
    logits = tf.einsum("btd,dv->btv", h, make(WIDTH, make.classes))
    return tf.reduce_sum(tf.reduce_logsumexp(logits, -1) - tf.gather(logits, labels, axis=2, batch_dims=2))


def head_on_picked_rows(h, labels, make):
    """Padding is dropped after the projection, as RETURNN does. Some pieces are all padding."""
    logits = tf.tensordot(h, make(WIDTH, make.classes), 1) + make(make.classes)
    mask = (labels % 3 > 0) & (tf.range(tf.shape(h)[1]) < 100)
    logits, labels = tf.boolean_mask(logits, mask), tf.boolean_mask(labels, mask)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits) * tf.cast(labels % 2 + 1, tf.float32)
    return tf.reduce_mean(losses), tf.reduce_sum(tf.argmax(logits, 1))


def head_on_listed_rows(h, labels, make):
    logits, places = tf.einsum("btd,dv->btv", h, make(WIDTH, make.classes)), tf.where(labels % 4 > 0)
    smoothed = tf.one_hot(tf.gather_nd(labels, places), make.classes) * 0.9 + 0.1 / make.classes
    return -tf.reduce_sum(smoothed * tf.nn.log_softmax(tf.gather_nd(logits, places)))


def half_head(h, labels, make):
    logits = tf.einsum("btd,dv->btv", tf.cast(h, tf.float16), tf.cast(make(WIDTH, make.classes), tf.float16))
    return tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, tf.cast(logits, tf.float32)))


def _heads(h, make, count=HEADS):
    return tf.einsum("btd,dhe->bthe", h, make(WIDTH, count, WIDTH // HEADS))


def _out(h, context, make):
    return h + tf.reshape(context, tf.shape(h)) @ make(WIDTH, WIDTH)


def masked_attention(h, labels, make, dropout=lambda weights: weights):
    """Two layers share a mask for padding and a causal one."""
    length = tf.shape(h)[1]
    mask = tf.linalg.band_part(tf.ones([length, length]), -1, 0) * tf.cast(labels % 5 > 0, tf.float32)[:, None, None]
    for _ in range(2):
        queries, keys, values = (tf.transpose(_heads(h, make), [0, 2, 1, 3]) for _ in range(3))
        weights = tf.nn.softmax(tf.matmul(queries, keys, transpose_b=True) * 0.5 + (1 - mask) * -1e4)
        h = _out(h, tf.transpose(dropout(weights) @ values, [0, 2, 1, 3]), make)
    return tf.reduce_sum(tf.square(h))


def attention_with_dropout(h, labels, make):
    return masked_attention(h, labels, make, lambda weights: tf.nn.dropout(weights, 0.2, seed=3))


def attention_with_stateless_dropout(h, labels, make):
    return masked_attention(h, labels, make, lambda w: tf.nn.experimental.stateless_dropout(w, 0.2, [1, len(make.all)]))


def grouped_attention_with_positions(h, labels, make):
    queries, (keys, values) = _heads(h, make), (tf.repeat(_heads(h, make, 2), 2, axis=2) for _ in range(2))
    places = tf.range(tf.shape(h)[1])
    distances = places[:, None] - places[None]
    bias = tf.einsum("qkr,rh->hqk", tf.one_hot(tf.clip_by_value(distances, 0, 1), 2), make(2, HEADS))
    scores = tf.einsum("bqhe,bkhe->bhqk", queries, keys) + bias - tf.cast(tf.abs(distances), tf.float32) * 0.01
    scores = tf.where(distances >= 0, scores, -1e9)
    weights = tf.exp(scores - tf.reduce_max(scores, -1, keepdims=True))
    weights /= tf.reduce_sum(weights, -1, keepdims=True)
    return tf.reduce_sum(tf.square(_out(h, tf.einsum("bhqk,bkhe->bqhe", weights, values), make)))


def transducer(h, labels, make):
    symbols = tf.one_hot(labels[:, :4] % WIDTH, WIDTH) @ make(WIDTH, WIDTH)
    joint = tf.nn.log_softmax(
        tf.tensordot(tf.tanh(h[:, :, None] + symbols[:, None]), make(WIDTH, make.classes // 4), 1)
    )
    wanted = tf.reduce_sum(joint * tf.one_hot(labels[:, None, :4] // 4, make.classes // 4), -1)
    return -tf.reduce_sum(tf.math.cumulative_logsumexp(joint[..., 0] + wanted, axis=1))


def feed_forward(h, labels, make):
    for _ in range(2):
        gate, value = (tf.einsum("btd,df->btf", h, make(WIDTH, make.classes)) for _ in range(2))
        h += tf.einsum("btf,fd->btd", tf.nn.silu(gate) * value, make(make.classes, WIDTH))
    return tf.reduce_sum(tf.square(h))


def convolutions(h, labels, make):
    images = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(h[..., None], make(3, 3, 1, 32), 1, "SAME"), make(32)))
    images = tf.nn.max_pool2d(tf.tanh(tf.nn.conv2d(images, make(3, 3, 32, 32), 1, "SAME")), 4, 4, "SAME")
    return tf.reduce_sum(tf.square(tf.reduce_sum(images, [1, 2]) @ make(32, 3)))


STEPS = [
    sparse_head,
    masked_head_with_accuracy,
    smoothed_capped_tied_head,
    gathering_head,
    head_on_picked_rows,
    head_on_listed_rows,
    half_head,
    masked_attention,
    attention_with_dropout,
    attention_with_stateless_dropout,
    grouped_attention_with_positions,
    transducer,
    feed_forward,
    convolutions,
]


def batch(rows, length, classes):
    rng = np.random.default_rng(rows + length)
    return rng.standard_normal([rows, length, WIDTH], np.float32), rng.integers(
        classes, size=[rows, length], dtype=np.int32
    )
