"""Peak memory and time of an LSTM's gradient: gradcheckpoint.scan beside tf.scan.

    python tools/benchmark_scan.py

Exits with 1 if a target is missed. The targets are for the default sizes.
"""

from __future__ import annotations

import argparse
import sys
from typing import Any

from gradcheckpoint import measure

measure.enable_statistics()

import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

import gradcheckpoint  # noqa: E402

PEAK_TARGET = 0.05
TIME_TARGET = 1.5


def loss_of(xs: tf.Tensor, kernel: tf.Variable, bias: tf.Variable, *, ours: bool) -> tf.Tensor:
    def step(carry: Any, x: tf.Tensor) -> Any:
        h, c = carry
        i, f, g, o = tf.split(tf.concat([x, h], 1) @ kernel + bias, 4, axis=1)
        c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
        h = tf.sigmoid(o) * tf.tanh(c)
        return (h, c), tf.reduce_mean(tf.square(h - x))

    init = (tf.zeros(xs.shape[1:]), tf.zeros(xs.shape[1:]))
    if ours:
        return tf.reduce_mean(gradcheckpoint.scan(step, init, xs)[1])
    return tf.reduce_mean(tf.scan(lambda state, x: step(state[0], x), xs, (init, 0.0))[1])


def make_step(options: argparse.Namespace, *, ours: bool) -> measure.Step:
    def variables() -> list[tf.Variable]:
        units = options.units
        xs = tf.Variable(
            lambda: tf.random.stateless_normal([options.steps, options.batch, units], [0, 0]), trainable=False
        )
        kernel = tf.Variable(tf.random.stateless_normal([2 * units, 4 * units], [0, 1], stddev=units**-0.5))
        return [xs, kernel, tf.Variable(tf.zeros(4 * units))]

    if options.mode == "session":
        with tf.Graph().as_default():
            xs, *weights = variables()
            gradients = tf.gradients(loss_of(xs.read_value(), *weights, ours=ours), weights)
            session = tf.compat.v1.Session()
            session.run(tf.compat.v1.global_variables_initializer())
        return lambda: session.run(gradients)

    xs, *weights = variables()

    @tf.function(jit_compile=options.mode == "xla")
    def step() -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = loss_of(xs.read_value(), *weights, ours=ours)
        return tape.gradient(loss, weights)

    return lambda: [gradient.numpy() for gradient in step()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mode", choices=["function", "session", "xla"], default="function")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--units", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-timing", action="store_true")
    options = parser.parse_args()

    steps = [make_step(options, ours=False), make_step(options, ours=True)]
    for expected, found in zip(steps[0](), steps[1]()):
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
    plain, ours = (measure.peak_bytes(step, repeats=1) for step in steps)
    print(
        f"peak  tf.scan {plain / 2**20:.0f} MiB, ours {ours / 2**20:.0f} MiB: {ours / plain:.3f} (target {PEAK_TARGET})"
    )
    met = ours / plain <= PEAK_TARGET
    if not options.no_timing:
        before, after = measure.step_seconds(steps, repeats=options.repeats)
        print(f"time  tf.scan {before:.2f} s, ours {after:.2f} s: {after / before:.2f} (target {TIME_TARGET})")
        met &= after / before <= TIME_TARGET
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
