"""Peak memory of a gradient: plain, with tf.recompute_grad, and with gradcheckpoint.recompute_grad.

    python tools/benchmark_functions.py

The model is 64 layers of tanh(h @ W), with h of 8192 x 128, in 8 blocks.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from typing import Any

from gradcheckpoint import measure

measure.enable_statistics()

import tensorflow as tf  # noqa: E402

import gradcheckpoint  # noqa: E402

MODES = ("session", "function", "xla", "eager")
WRAPPERS: dict[str, Callable[..., Any]] = {
    "plain": lambda block: block,
    "tf.recompute_grad": tf.recompute_grad,
    "ours": gradcheckpoint.recompute_grad,
}


def model(wrap: Callable[..., Any]) -> tuple[Callable[[], tf.Tensor], list[tf.Variable]]:
    x = tf.Variable(tf.random.stateless_normal([8192, 128], [0, 0]), trainable=False)
    weights = [tf.Variable(tf.random.stateless_normal([128, 128], [1, n], stddev=128**-0.5)) for n in range(64)]

    def block(start: int) -> Callable[[tf.Tensor], tf.Tensor]:
        return wrap(lambda h: functools.reduce(lambda h, w: tf.tanh(h @ w), weights[start : start + 8], h))

    def loss() -> tf.Tensor:
        h = x.read_value()
        for start in range(0, 64, 8):
            h = block(start)(h)
        return tf.reduce_mean(tf.square(h))

    return loss, weights


def peak(mode: str, wrap: Callable[..., Any]) -> int:
    if mode == "session":
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            loss, weights = model(wrap)
            gradients = tf.gradients(loss(), weights)
            session.run(tf.compat.v1.global_variables_initializer())
            return measure.peak_bytes(lambda: session.run(gradients))

    loss, weights = model(wrap)

    def step() -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            value = loss()
        return tape.gradient(value, weights)

    return measure.peak_bytes(
        step if mode == "eager" else tf.function(step, jit_compile=mode == "xla", autograph=False)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    print(f"{'peak, MiB':<10}", *(f"{name:>18}" for name in WRAPPERS))
    for mode in parser.parse_args().modes:
        peaks = [peak(mode, wrap) for wrap in WRAPPERS.values()]
        print(f"{mode:<10}", *(f"{size / 2**20:>11.0f} ({size / peaks[0]:.2f})" for size in peaks), flush=True)


if __name__ == "__main__":
    main()
