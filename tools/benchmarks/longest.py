"""The longest sequence on which three attention layers train with Adam, on a device of a fixed size."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

import gradcheckpoint
from tools.benchmarks import hard_cap, wide_models
from tools.benchmarks.models import Variables
from tools.benchmarks.ruler import MIB, Row, Settings

_TIMES = 8  # The longest sequence would take hours on a CPU, so the one that runs is this many times the plain one.


def total_bytes(small: bool) -> int:
    return (32 if small else 4096) * MIB


def measure(total: int, variant: str, settings: Settings) -> list[Row]:
    """Return the length for the plain step, by its predicted peak, and by ``largest_fit`` without and with pieces."""
    with tf.Graph().as_default():
        x = tf.compat.v1.placeholder(tf.float32, [None, 128])
        loss = wide_models.attention_over(x, wide_models.at_once, Variables())(None)
        train_op = tf.compat.v1.train.AdamOptimizer().minimize(loss)

        def options(length: int | None, memory: str = f"{total} total") -> dict:
            return {"memory": memory, "shapes": {x: (length, 128)}, "device": "cpu"}

        whole, split = (gradcheckpoint.largest_fit(loss, train_op, chunk=c, **options(None)) for c in (False, True))
        peak = gradcheckpoint.analyze(loss, train_op, **options(whole, "100%")).peak_before
        plain = int(whole * (total / peak) ** 0.5)  # The scores are nearly all of the peak.
        length = min(_TIMES * plain, split)
        gradcheckpoint.rewrite(loss, train_op, **options(length))
        with hard_cap.leaving(total), tf.compat.v1.Session() as session:
            session.run(tf.compat.v1.global_variables_initializer())
            session.run(train_op, {x: np.random.default_rng(0).standard_normal([length, 128], np.float32)})
    lengths = {"plain, predicted": plain, "largest_fit, chunk=False": whole, "largest_fit": split, "has run": length}
    return [{"mode": mode, "length": length} for mode, length in lengths.items()]
