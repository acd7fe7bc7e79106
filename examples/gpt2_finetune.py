"""Fine-tune GPT-2 with its real weights, plain and with ``enable``, and print the losses and the peaks.

    pip install ".[zoo]"
    python examples/gpt2_finetune.py

The weights come from the Hugging Face hub (550 MB). The text is Python's own language reference. In the second run
the logits, with 50,257 classes for each token, are never there whole.
"""

import argparse
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from keras_finetune import keras, keras_hub, train
from tokenizers import Tokenizer

from gradcheckpoint.hosts.keras import enable


def batches(tokens, count, size, length):
    for rows in np.resize(tokens, (count, size, length + 1)):
        yield {"token_ids": rows[:, :-1], "padding_mask": np.ones_like(rows[:, 1:])}, rows[:, 1:]


def build(name):
    keras.utils.set_random_seed(0)
    model = keras_hub.models.GPT2CausalLM(keras_hub.models.GPT2Backbone.from_preset(f"hf://{name}"))
    model.compile(keras.optimizers.SGD(0.001), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2", help="a GPT-2 on the Hugging Face hub")
    parser.add_argument("--steps", type=int, default=3, choices=range(2, 31), metavar="N")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=1024)
    options = parser.parse_args(arguments)

    tokenizer = Tokenizer.from_file(hf_hub_download(options.model, "tokenizer.json"))
    tokens = np.array(tokenizer.encode(" ".join(" ".join(topics.values()).split())).ids, np.int32)
    steps = list(batches(tokens, options.steps, options.batch, options.length))
    plain = train(build(options.model), steps)

    model = build(options.model)
    reports = enable(model, memory="auto")  # This is the only line that differs.
    enabled = train(model, steps)

    for name, (losses, peak) in {"plain": plain, "enabled": enabled}.items():
        print(f"{name:8} peak {peak / 2**20:5.0f} MiB   losses", *(f"{loss:.5f}" for loss in losses))
    for region in reports[-1].regions[:1]:
        print(f"{list(region.shape)} is {region.reason}")
    return plain, enabled


if __name__ == "__main__":
    main()
