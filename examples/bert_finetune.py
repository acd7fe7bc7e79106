"""Fine-tune Google's BERT, plain and checkpointed, and compare the losses and the memory.

    pip install bert-tensorflow==1.0.4 huggingface_hub safetensors
    python examples/bert_finetune.py

The model's code is not edited, and dropout is on. The weights (440 MB) come from the Hugging Face hub, or from the
folder that --model names.
"""

import argparse
import json
import re
import sys
from pathlib import Path

import numpy as np

import gradcheckpoint
from gradcheckpoint import measure

measure.enable_statistics()

import tensorflow.compat.v1 as tf  # noqa: E402
from legacy_packages import import_bert  # noqa: E402

modeling, optimization, tokenization = map(import_bert, ["modeling", "optimization", "tokenization"])

LAYERS = r"bert/encoder/layer_\d+"

# A toy task, written and labelled by a language model: is the review favourable?
REVIEWS = [
    ("The soup was rich and the bread still warm.", 1),
    ("We waited an hour for a cold, grey steak.", 0),
    ("A quiet room, a soft bed and a fine view of the harbour.", 1),
    ("The handle came off on the second day.", 0),
    ("I read it in one night and began again the next morning.", 1),
    ("Three hours long, and not one scene worth keeping.", 0),
    ("It has started at the first try all winter.", 1),
    ("Nobody answered the phone, and the refund never came.", 0),
]


def classification_loss(config, ids, mask, labels):
    model = modeling.BertModel(config, is_training=True, input_ids=ids, input_mask=mask)
    head = tf.get_variable("head", [config.hidden_size, 2], initializer=tf.truncated_normal_initializer(stddev=0.02))
    return tf.losses.sparse_softmax_cross_entropy(labels, tf.matmul(model.get_pooled_output(), head))


def fine_tune(config, weights, batch, steps, **options):
    """Train on one batch, rewritten with ``options`` if there are any. Return the losses and a step's peak."""
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        inputs = [tf.placeholder(tf.int32, array.shape) for array in batch]
        loss = classification_loss(config, *inputs)
        train_op = optimization.create_optimizer(loss, 2e-5, steps, num_warmup_steps=0, use_tpu=False)
        if options:
            gradcheckpoint.rewrite(loss, train_op, **options)

        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            if weights:
                load(session, weights)
            losses = []

            def step():
                losses.append(session.run([loss, train_op], dict(zip(inputs, batch)))[0])
                print(f"  step {len(losses)}: loss {losses[-1]:.6f}", flush=True)

            return losses, measure.peak_bytes(step, repeats=steps - 1)


def load(session, weights):
    """Set every variable of the encoder from weights in the hub's naming, where a kernel is stored transposed."""
    variables, values = tf.trainable_variables("bert/"), {}
    for variable in variables:
        name = re.sub(r"layer_(\d+)", r"layer.\1", variable.op.name).replace("/", ".")
        name = re.sub(r"(?<=_embeddings)$", ".weight", name).replace(".kernel", ".weight")
        if name not in weights:  # newer files call layer normalization's parameters otherwise
            name = name.replace(".gamma", ".weight").replace(".beta", ".bias")
        value = weights[name]
        values[variable.initializer.inputs[1]] = value.T if variable.op.name.endswith("kernel") else value
    session.run([variable.initializer for variable in variables], values)


def encode(vocabulary, length):
    """The reviews as ids, a mask and labels."""
    tf.flags.FLAGS.mark_as_parsed()  # BERT's tokenizer reads a flag
    tokenizer = tokenization.FullTokenizer(vocabulary)
    ids = np.zeros([len(REVIEWS), length], np.int32)
    for row, (text, _) in zip(ids, REVIEWS):
        tokens = tokenizer.convert_tokens_to_ids(["[CLS]", *tokenizer.tokenize(text)[: length - 2], "[SEP]"])
        row[: len(tokens)] = tokens
    return ids, (ids > 0).astype(np.int32), np.array([label for _, label in REVIEWS], np.int32)


def main():
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="google-bert/bert-base-uncased", help="a name on the hub, or a folder")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence, padding included")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.steps < 2 or arguments.length < 3:
        parser.error("--steps must be at least 2 (the first is not measured), and --length at least 3")

    def file(name):
        folder = Path(arguments.model)
        return str(folder / name) if folder.is_dir() else hf_hub_download(arguments.model, name)

    config = modeling.BertConfig.from_dict(json.loads(Path(file("config.json")).read_bytes()))
    job = config, load_file(file("model.safetensors")), encode(file("vocab.txt"), arguments.length), arguments.steps
    print("plain")
    plain_losses, plain_peak = fine_tune(*job)
    print("checkpointed")
    losses, peak = fine_tune(*job, scopes=LAYERS)
    print(f"peak: {plain_peak / 2**20:.0f} MiB plain, {peak / 2**20:.0f} MiB checkpointed ({peak / plain_peak:.2f})")
    if not np.allclose(losses, plain_losses, rtol=1e-3):
        sys.exit("The losses differ.")


if __name__ == "__main__":
    main()
