"""The largest batch of BERT-base, with dropout and gradient clipping, that trains on a device of a fixed size.

The size covers everything: weights, Adam's moments, gradients and activations. Needs bert-tensorflow.
"""

from __future__ import annotations

import itertools
import sys
from pathlib import Path

import numpy as np

import gradcheckpoint
from tools.benchmarks import hard_cap
from tools.benchmarks.ruler import MIB, Row, Settings


def sizes(small: bool) -> dict[str, int]:
    """Return the arguments of ``BertConfig``."""
    return {"vocab_size": 30522, "type_vocab_size": 2, **({"num_hidden_layers": 1, "hidden_size": 48} if small else {})}


def measure(config: dict[str, int], variant: str, settings: Settings) -> list[Row]:
    """Return the largest batch that runs. The plain one is found by trying, and ours is what ``largest_fit`` says."""
    sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))
    from bert_finetune import classification_loss, modeling, optimization, tf

    length, total = (64, 64 * MIB) if settings.small else (512, 6144 * MIB)
    with tf.Graph().as_default():
        ids, mask, labels = (tf.placeholder(tf.int32, shape) for shape in ([None, length], [None, length], [None]))
        loss = classification_loss(modeling.BertConfig(**config), ids, mask, labels)
        train_op = optimization.create_optimizer(loss, 2e-5, 100, num_warmup_steps=0, use_tpu=False)

        def options(size: int | None) -> dict:
            shapes = {ids: (size, length), mask: (size, length), labels: (size,)}
            return {"memory": f"{total} total", "shapes": shapes, "device": "cpu"}

        def steps_of(session: tf.Session, size: int) -> int:
            for step in range(settings.repeats):
                tokens = np.random.default_rng(step).integers(1, config["vocab_size"], [size, length], np.int32)
                try:
                    session.run([loss, train_op], {ids: tokens, mask: np.ones_like(tokens), labels: tokens[:, 0] % 2})
                except tf.errors.ResourceExhaustedError:
                    return step
            return settings.repeats

        if variant != "plain":
            size = gradcheckpoint.largest_fit(loss, train_op, **options(None))
            row = {
                "batch": size,
                "extra_compute": gradcheckpoint.rewrite(loss, train_op, **options(size)).extra_compute,
            }
        # The cap is there before the variables, and each step finds them where the one before has left them.
        with hard_cap.leaving(total), tf.Session(config=tf.ConfigProto(device_count={"GPU": 0})) as session:
            session.run(tf.global_variables_initializer())
            if variant == "plain":
                size = next(size for size in itertools.count() if steps_of(session, size + 1) < settings.repeats)
                return [{"mode": variant, "batch": size, "steps": settings.repeats}]
            steps = steps_of(session, size)
            return [{"mode": variant, **row, "steps": steps, "fits": steps == settings.repeats}]
