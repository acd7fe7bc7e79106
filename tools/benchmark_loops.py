"""Measure an unmodified ``dynamic_rnn``, plain and rewritten.

    python tools/benchmark_loops.py
    python tools/benchmark_loops.py --flows switch --steps 200 --no-timing
    python tools/benchmark_loops.py --layouts in_loop in_call cell_in_cond --steps 200 --no-timing

The exit status is 1 if a gradient differs from plain.
"""

# ruff: noqa: E402  (the allocator is chosen before TensorFlow loads)
from __future__ import annotations

import argparse
import contextlib
import itertools
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gradcheckpoint import measure

measure.enable_statistics()

import numpy as np
import tensorflow as tf
from tabulate import tabulate
from tensorflow.python.keras.layers.legacy_rnn.rnn_cell_impl import LSTMCell  # Keras 3 has no v1 cells

import gradcheckpoint

v1 = tf.compat.v1
TARGET = 0.5  # of the plain peak
MIB = 2**20
PASSES = 3  # of the outer loop
LAYOUTS = ("alone", "in_loop", "in_call", "in_cond", "cell_in_call", "cell_in_cond")


class WrappedCell(LSTMCell):
    """An LSTM whose step runs inside ``wrap``."""

    wrap = staticmethod(lambda function, *inputs: function(*inputs))

    def call(self, inputs, state):
        return self.wrap(super().call, inputs, state)


def encode(cell: WrappedCell, x: tf.Tensor, layout: str) -> tf.Tensor:
    """Return the outputs of ``cell`` over ``x``, with the loop or the cell inside what ``layout`` names."""
    training = v1.placeholder_with_default(True, [])

    def rnn(x):
        return v1.nn.dynamic_rnn(cell, x, dtype=tf.float32)[0]

    if layout == "cell_in_call":
        cell.wrap = lambda step, item, state: tf.function(step, autograph=False)(item, state)
    if layout == "cell_in_cond":
        cell.wrap = lambda step, item, state: tf.cond(training, lambda: step(item, state), lambda: (state.h, state))
    if layout == "in_loop":
        return tf.while_loop(lambda i, h: i < PASSES, lambda i, h: (i + 1, tf.ensure_shape(rnn(h), x.shape)), (0, x))[1]
    if layout == "in_cond":
        return tf.cond(training, lambda: rnn(x), lambda: x)
    return (tf.function(rnn, autograph=False) if layout == "in_call" else rnn)(x)


def build(arguments: argparse.Namespace, layout: str, mode: str) -> tuple[measure.Step, gradcheckpoint.Report | None]:
    """Return a step that gives the gradients of an LSTM's mean squared output, and the report of its rewrite."""
    shape = (arguments.batch, arguments.steps, arguments.inputs or arguments.units)
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, shape)
        cell = WrappedCell(arguments.units, initializer=v1.glorot_uniform_initializer(seed=1))
        cell(x[:, 0], cell.zero_state(arguments.batch, tf.float32))  # makes its variables outside every function
        with gradcheckpoint.scope() if mode == "scope" else contextlib.nullcontext():
            outputs = encode(cell, x, layout)
        loss = tf.reduce_mean(tf.square(outputs))
        gradients = [tf.identity(gradient) for gradient in tf.gradients(loss, v1.trainable_variables())]
        report = None
        if mode != "plain":
            report = gradcheckpoint.rewrite(loss, gradients, memory=None if mode == "scope" else mode)
        session = v1.Session()
        session.run(v1.global_variables_initializer())
    # TensorFlow copies a fed array unless it is aligned, and the copy would count towards both peaks.
    values = np.asarray(memoryview(tf.random.stateless_normal(shape, (1, 2))))
    return lambda: session.run(gradients, {x: values}), report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--flows", nargs="+", choices=["switch", "functional"], default=["switch", "functional"])
    add("--layouts", nargs="+", choices=LAYOUTS, default=["alone"], help="what lies around the loop or its cell")
    add("--modes", nargs="+", default=["scope", "auto"], help="scope, or values of memory= (default: scope auto)")
    add("--steps", type=int, default=1000)
    add("--batch", type=int, default=256)
    add("--units", type=int, default=128)
    add("--inputs", type=int, help="the width of the input (default: as many as the units)")
    add("--repeats", type=int, default=2, help="steps to take the highest peak and the least time from (default: 2)")
    add("--no-timing", dest="timing", action="store_false", help="measure memory only")
    add("--no-memory", dest="memory", action="store_false", help="measure time only")
    arguments = parser.parse_args()

    rows, is_right = [], True
    for layout, flow in itertools.product(arguments.layouts, arguments.flows):
        (v1.enable_control_flow_v2 if flow == "functional" else v1.disable_control_flow_v2)()
        modes = ["plain", *arguments.modes]
        steps, reports = zip(*(build(arguments, layout, mode) for mode in modes))
        results = [None] * len(modes)

        def recorded(index: int, steps=steps, results=results) -> measure.Step:
            return lambda: results.__setitem__(index, steps[index]())

        runs = [recorded(index) for index in range(len(modes))]
        peaks = [measure.peak_bytes(run, repeats=arguments.repeats) for run in runs] if arguments.memory else None
        seconds = measure.step_seconds(runs, repeats=arguments.repeats) if arguments.timing else None
        for index, mode in enumerate(modes):
            row = {"layout": layout, "control flow": flow, "mode": mode}
            row["predicted, MiB"] = (reports[index].peak_after if index else reports[1].peak_before) / MIB
            if peaks:
                share = peaks[index] / peaks[0]
                verdict = "" if not index else "met" if share <= TARGET else "MISSED"
                row.update({"peak, MiB": peaks[index] / MIB, "of plain": share, f"target {TARGET}": verdict})
            if seconds:
                row.update({"seconds": seconds[index], "times plain": seconds[index] / seconds[0]})
            for ours, plain in zip(results[index] or (), results[0] or ()):
                is_right &= bool(np.abs(ours - plain).max() <= 1e-4 * np.abs(plain).max())
            rows.append(row)
    print(tabulate(rows, headers="keys", floatfmt=".2f"))
    print(f"TensorFlow {tf.__version__}; gradients {'equal' if is_right else 'DIFFER from'} the plain ones")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
