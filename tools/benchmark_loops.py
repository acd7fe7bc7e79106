"""Measure an unmodified ``dynamic_rnn``, plain and rewritten.

    python tools/benchmark_loops.py
    python tools/benchmark_loops.py --flows switch --steps 200 --no-timing

The exit status is 1 if a gradient differs from plain.
"""

# ruff: noqa: E402  (the allocator is chosen before TensorFlow loads)
from __future__ import annotations

import argparse
import contextlib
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


def build(arguments: argparse.Namespace, mode: str) -> tuple[measure.Step, gradcheckpoint.Report | None]:
    """Return a step that gives the gradients of an LSTM's mean squared output, and the report of its rewrite."""
    shape = (arguments.batch, arguments.steps, arguments.inputs or arguments.units)
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, shape)
        cell = LSTMCell(arguments.units, initializer=v1.glorot_uniform_initializer(seed=1))
        with gradcheckpoint.scope() if mode == "scope" else contextlib.nullcontext():
            outputs = v1.nn.dynamic_rnn(cell, x, dtype=tf.float32)[0]
        loss = tf.reduce_mean(tf.square(outputs))
        gradients = tf.gradients(loss, v1.trainable_variables())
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
    for flow in arguments.flows:
        (v1.enable_control_flow_v2 if flow == "functional" else v1.disable_control_flow_v2)()
        modes = ["plain", *arguments.modes]
        steps, reports = zip(*(build(arguments, mode) for mode in modes))
        results = [None] * len(modes)

        def recorded(index: int, steps=steps, results=results) -> measure.Step:
            return lambda: results.__setitem__(index, steps[index]())

        runs = [recorded(index) for index in range(len(modes))]
        peaks = [measure.peak_bytes(run, repeats=arguments.repeats) for run in runs] if arguments.memory else None
        seconds = measure.step_seconds(runs, repeats=arguments.repeats) if arguments.timing else None
        for index, mode in enumerate(modes):
            row = {"control flow": flow, "mode": mode}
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
