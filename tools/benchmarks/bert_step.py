"""One training step of BERT-base, with dropout and gradient clipping, under a fixed limit of the CPU allocator.

The limit covers everything: weights, Adam's moments, gradients and activations. Needs bert-tensorflow.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np

import gradcheckpoint
from tools.benchmarks.ruler import Row, Settings

LIMIT = {"TF_CPU_BFC_MEM_LIMIT_IN_MB": "4096"}
# Each has a batch size and a mode. An allocator's history affects what it can still fit, so each has its own process.
VARIANTS = {"batch 1": (1, "plain"), "batch 2": (2, "plain"), "batch 16": (16, "auto")}


def sizes(small: bool) -> dict[str, int]:
    """Return the arguments of ``BertConfig``."""
    return {"vocab_size": 30522, "type_vocab_size": 2, **({"num_hidden_layers": 1, "hidden_size": 48} if small else {})}


def measure(config: dict[str, int], variant: str, settings: Settings) -> list[Row]:
    sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))
    from bert_finetune import classification_loss, modeling, optimization, tf

    size, mode = VARIANTS[variant]
    with tf.Graph().as_default():
        ids = np.random.default_rng(0).integers(
            1, config["vocab_size"], [size, 64 if settings.small else 512], np.int32
        )
        batch = ids, np.ones_like(ids), ids[:, 0] % 2
        inputs = [tf.placeholder(tf.int32, array.shape) for array in batch]
        loss = classification_loss(modeling.BertConfig(**config), *inputs)
        train_op = optimization.create_optimizer(loss, 2e-5, 100, num_warmup_steps=0, use_tpu=False)
        if mode != "plain":
            gradcheckpoint.rewrite(loss, train_op, memory=mode)
        with tf.Session(config=tf.ConfigProto(device_count={"GPU": 0})) as session:
            session.run(tf.global_variables_initializer())
            tf.config.experimental.reset_memory_stats("CPU:0")
            try:
                session.run([loss, train_op], dict(zip(inputs, batch)))
            except tf.errors.ResourceExhaustedError:
                return [{"mode": mode, "raises": "out of memory"}]
            return [{"mode": mode, "peak_bytes": tf.config.experimental.get_memory_info("CPU:0")["peak"]}]
