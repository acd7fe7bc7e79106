"""A custom training loop in less memory: one line changes. With --xla, the step is compiled.

python examples/train_function.py [--xla]
"""

import argparse

import gradcheckpoint
from gradcheckpoint import measure

measure.enable_statistics()

import tensorflow as tf  # noqa: E402


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--xla", action="store_true")
    xla = parser.parse_args().xla
    weights = [tf.Variable(tf.random.normal([64, 64], stddev=0.125)) for _ in range(32)]
    x = tf.random.normal([4096, 64])

    def step(x):
        with tf.GradientTape() as tape:
            h = x
            for weight in weights:
                h = tf.tanh(h @ weight)
            loss = tf.reduce_mean(tf.square(h - x))
        for weight, gradient in zip(weights, tape.gradient(loss, weights)):
            weight.assign_sub(0.1 * gradient)
        return loss

    lean = gradcheckpoint.function(step, memory="auto", jit_compile=xla)
    plain = tf.function(step, jit_compile=xla)

    print(f"gradcheckpoint.function: {measure.peak_bytes(lambda: lean(x)) / 2**20:.0f} MiB")
    print(f"tf.function: {measure.peak_bytes(lambda: plain(x)) / 2**20:.0f} MiB")
    print(lean.report)


if __name__ == "__main__":
    main()
