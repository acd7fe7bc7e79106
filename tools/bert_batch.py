"""Does a training step of BERT-base fit under a fixed limit of the CPU allocator?

    python tools/bert_batch.py --batch 2
    python tools/bert_batch.py --batch 16 --memory auto
    python tools/bert_batch.py --batch 16 --memory auto --predict

The limit covers everything: weights, Adam's moments, gradients and activations. The step is BERT's own, with dropout
and gradient clipping. The exit status is 1 if it does not fit. A run tries one batch size, as an allocator's history
affects what it can still fit. Needs bert-tensorflow.
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "examples")]

MIB = 2**20


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--limit-mib", type=int, default=4096)
    parser.add_argument("--memory", help="rewrite the step with this memory= value; default: plain")
    parser.add_argument("--predict", action="store_true", help="print the prediction and run nothing")
    arguments = parser.parse_args()
    os.environ["TF_CPU_BFC_MEM_LIMIT_IN_MB"] = str(arguments.limit_mib)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

    import numpy as np
    from bert_finetune import classification_loss, modeling, optimization, tf

    import gradcheckpoint

    with tf.Graph().as_default():
        ids = np.random.default_rng(0).integers(1, 30522, [arguments.batch, arguments.length], np.int32)
        batch = ids, np.ones_like(ids), ids[:, 0] % 2
        inputs = [tf.placeholder(tf.int32, array.shape) for array in batch]
        loss = classification_loss(modeling.BertConfig(30522, type_vocab_size=2), *inputs)
        train_op = optimization.create_optimizer(loss, 2e-5, 100, num_warmup_steps=0, use_tpu=False)
        resident = sum(variable.shape.num_elements() * variable.dtype.size for variable in tf.global_variables())
        if arguments.memory:
            predicted = gradcheckpoint.rewrite(loss, train_op, memory=arguments.memory).peak_after
        else:
            predicted = gradcheckpoint.analyze(loss, train_op, memory="auto").peak_before
        print(f"predicted: {resident / MIB:.0f} MiB resident, and {predicted / MIB:.0f} MiB for the step", flush=True)
        if arguments.predict:
            return 0
        with tf.Session(config=tf.ConfigProto(device_count={"GPU": 0})) as session:
            session.run(tf.global_variables_initializer())
            tf.config.experimental.reset_memory_stats("CPU:0")
            try:
                session.run([loss, train_op], dict(zip(inputs, batch)))
            except tf.errors.ResourceExhaustedError:
                print(f"batch {arguments.batch} does not fit in {arguments.limit_mib} MiB")
                return 1
            peak = tf.config.experimental.get_memory_info("CPU:0")["peak"]
    print(f"batch {arguments.batch} fits: {peak / MIB:.0f} of {arguments.limit_mib} MiB")
    return 0


if __name__ == "__main__":
    sys.exit(main())
