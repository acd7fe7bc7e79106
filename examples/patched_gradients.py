"""A script written for ``memory_saving_gradients``, with only the import changed.

    python examples/patched_gradients.py

It trains a residual perceptron with each of that module's ways to choose checkpoints patched over ``tf.gradients``.
"""

import sys
from unittest import mock

import numpy as np

from gradcheckpoint import measure

measure.enable_statistics()

import tensorflow.compat.v1 as tf  # noqa: E402

from gradcheckpoint.hosts import memory_saving_gradients  # noqa: E402


def train(layers=36, rows=4096, width=128, steps=4):
    """Return the losses and a step's peak."""
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        h = tf.Variable(tf.random.normal([rows, width]), trainable=False)
        for layer in range(layers):
            x = tf.matmul(h, tf.get_variable(f"kernel{layer}", [width, width]))
            h = h + 0.1 * x * (1 + tf.tanh(0.8 * x + 0.036 * x * tf.square(x)))  # nearly a GELU
            if layer % 6 == 5:
                tf.add_to_collection("checkpoints", h)
        loss = tf.reduce_mean(tf.square(h))
        variables = tf.trainable_variables()
        train_op = tf.train.AdamOptimizer(1e-3).apply_gradients(zip(tf.gradients(loss, variables), variables))

        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            losses = []
            peak = measure.peak_bytes(lambda: losses.append(session.run([loss, train_op])[0]), repeats=steps - 1)
            return losses, peak


def main():
    all_losses = []
    for name, function in {
        "plain": tf.gradients,
        "speed": memory_saving_gradients.gradients_speed,
        "collection": memory_saving_gradients.gradients_collection,
        "memory": memory_saving_gradients.gradients_memory,
    }.items():
        with mock.patch.object(tf, "gradients", function):
            losses, peak = train()
        all_losses.append(losses)
        print(f"{name:10} peak {peak / 2**20:6.1f} MiB, losses", *np.round(losses, 5), flush=True)
    if not np.allclose(all_losses, all_losses[0], rtol=1e-4):
        sys.exit("The losses differ.")


if __name__ == "__main__":
    main()
