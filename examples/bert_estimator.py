"""Train BERT's own classifier ``model_fn`` with ``TPUEstimator``, plain and checkpointed.

    pip install "tensorflow<2.16" bert-tensorflow==1.0.4
    python examples/bert_estimator.py

The model is a small BERT with random weights, and dropout is on.
"""

import sys
import tempfile

import numpy as np

from gradcheckpoint import measure

measure.enable_statistics()

import tensorflow.compat.v1 as tf  # noqa: E402
from legacy_packages import import_bert  # noqa: E402

from gradcheckpoint.hosts.estimator import checkpointed  # noqa: E402

modeling, run_classifier = map(import_bert, ["modeling", "run_classifier"])


class Recorder(tf.train.SessionRunHook):
    """Notes each step's loss, and how far the allocator's peak rose above what was resident."""

    def __init__(self):
        self.losses, self.peaks = [], []

    def before_run(self, run_context):
        tf.config.experimental.reset_memory_stats(measure.default_device())
        self._resident = tf.config.experimental.get_memory_info(measure.default_device())["current"]
        return tf.train.SessionRunArgs(tf.get_collection(tf.GraphKeys.LOSSES)[0])

    def after_run(self, run_context, run_values):
        self.losses.append(run_values.results)
        self.peaks.append(tf.config.experimental.get_memory_info(measure.default_device())["peak"] - self._resident)


def bert_model_fn(layers=10, width=128):
    config = modeling.BertConfig(1000, width, layers, num_attention_heads=4, intermediate_size=4 * width)
    return run_classifier.model_fn_builder(
        config,
        num_labels=2,
        init_checkpoint=None,
        learning_rate=1e-3,
        num_train_steps=100,
        num_warmup_steps=0,
        use_tpu=False,
        use_one_hot_embeddings=False,
    )


def train(model_fn, model_dir, steps, batch=8, length=256):
    """Train on random tokens, from the checkpoint in ``model_dir`` if there is one."""

    def input_fn(params):
        ids = np.random.default_rng(0).integers(1, 1000, [params["batch_size"], length], np.int32)
        features = {"input_ids": ids, "input_mask": 1 + 0 * ids, "segment_ids": 0 * ids, "label_ids": ids[:, 1] % 2}
        return tf.data.Dataset.from_tensors(features).repeat()

    config = tf.estimator.tpu.RunConfig(model_dir=model_dir, tf_random_seed=0)
    estimator = tf.estimator.tpu.TPUEstimator(model_fn, config=config, use_tpu=False, train_batch_size=batch)
    recorder = Recorder()
    estimator.train(input_fn, steps=steps, hooks=[recorder])
    return recorder


def main():
    tf.disable_v2_behavior()  # BERT's classifier is written for TensorFlow 1: old shapes and reference variables
    tf.logging.set_verbosity(tf.logging.ERROR)
    model_fns = {
        "plain": bert_model_fn(),
        "scopes": checkpointed(bert_model_fn(), scopes=r"bert/encoder/layer_\d+"),
        "auto": checkpointed(bert_model_fn(), memory="auto"),
    }
    losses = []
    for name, model_fn in model_fns.items():
        with tempfile.TemporaryDirectory() as model_dir:
            recorder = train(model_fn, model_dir, steps=4)
        losses.append(recorder.losses)
        print(f"{name:7} peak {max(recorder.peaks[1:]) / 2**20:6.1f} MiB, losses", *np.round(recorder.losses, 5))
    if not np.allclose(losses, losses[0], rtol=1e-3):
        sys.exit("The losses differ.")


if __name__ == "__main__":
    main()
