"""Runs under TensorFlow 1.15 and Python 3.7, where gradcheckpoint cannot be imported.

tf1_training.py write FOLDER            trains an Estimator, and saves a graph with each kind of control flow
tf1_training.py train (PREFIX META)...  restores each checkpoint into its graph, and prints the losses as JSON
"""

import json
import os
import sys

import numpy as np
import tensorflow as tf

BATCH, LENGTH, WIDTH, WORDS = 16, 24, 32, 50


def model(ids, training):
    """A lookup, a loop, and batch norm and dropout under a cond."""
    h = tf.nn.embedding_lookup(tf.get_variable("table", [WORDS, WIDTH]), ids)
    h, _ = tf.nn.dynamic_rnn(tf.nn.rnn_cell.GRUCell(WIDTH), h, dtype=tf.float32)
    for number in range(3):
        with tf.variable_scope(f"layer_{number}"):
            inner = tf.layers.batch_normalization(h, training=training)
            inner = tf.nn.dropout(tf.layers.dense(inner, 8 * WIDTH, tf.tanh), rate=0.2)
            h += tf.layers.dropout(tf.layers.dense(inner, WIDTH), 0.1, training=training)
    loss = tf.losses.sparse_softmax_cross_entropy(ids, tf.layers.dense(h, WORDS))
    tf.train.AdamOptimizer(1e-2).minimize(loss, tf.train.get_or_create_global_step())
    train_ops = tf.get_collection_ref(tf.GraphKeys.TRAIN_OP)
    train_ops[:] = [tf.group(train_ops, tf.get_collection(tf.GraphKeys.UPDATE_OPS), name="train")]


def batch(seed):
    return np.random.RandomState(seed).randint(WORDS, size=(BATCH, LENGTH)).astype(np.int32)


def save(prefix):
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(1)
        model(tf.placeholder(tf.int32, [None, None], "ids"), tf.placeholder(tf.bool, [], "training"))
        session.run(tf.global_variables_initializer())
        tf.train.Saver().save(session, prefix)


def write(folder):
    def model_fn(features, mode):
        h = tf.one_hot(features, WORDS)
        for _ in range(8):
            h = tf.layers.dense(h, WIDTH, tf.tanh)
        loss = tf.losses.mean_squared_error(tf.ones_like(h), h) + 0.1 * tf.reduce_mean(h)
        train_op = tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    estimator = tf.estimator.Estimator(model_fn, os.path.join(folder, "estimator"))
    estimator.train(lambda: tf.data.Dataset.from_tensors(batch(0)).repeat(), steps=2)
    save(os.path.join(folder, "classic"))
    tf.enable_resource_variables()
    tf.enable_control_flow_v2()
    save(os.path.join(folder, "functional"))


def train(prefix, meta):
    with tf.Graph().as_default(), tf.Session() as session:
        tf.train.import_meta_graph(meta).restore(session, prefix)
        fetches = [tf.get_collection("losses")[0], tf.get_collection("train_op")[0]]
        feeds = [{"ids:0": batch(step), "training:0": step != 3} for step in range(6)]
        return [float(session.run(fetches, feed)[0]) for feed in feeds]


if __name__ == "__main__":
    command, *paths = sys.argv[1:]
    if command == "write":
        write(*paths)
    else:
        print(json.dumps([train(*pair) for pair in zip(paths[::2], paths[1::2])]))
