"""Fine-tune a pretrained ViT-Base on photographs, plain and with ``enable``, and print the losses and the peaks.

    pip install ".[zoo]"
    python examples/keras_finetune.py

The weights come from the Hugging Face hub (350 MB). The task is to tell which of scikit-image's sample photographs a
crop was cut from.
"""

import argparse

from gradcheckpoint import measure

measure.enable_statistics()

import keras  # noqa: E402
import keras_hub  # noqa: E402
import numpy as np  # noqa: E402
from skimage import data  # noqa: E402

from gradcheckpoint.hosts.keras import enable  # noqa: E402

PHOTOGRAPHS = (data.astronaut, data.chelsea, data.coffee, data.rocket)


def batches(count, size, side):
    random = np.random.default_rng(0)
    images = [(load() / 127.5 - 1).astype(np.float32) for load in PHOTOGRAPHS]
    for _ in range(count):
        labels = random.integers(len(images), size=size)
        corners = [random.integers(np.subtract(images[label].shape[:2], side)) for label in labels]
        crops = [images[label][top : top + side, left : left + side] for label, (top, left) in zip(labels, corners)]
        yield np.stack(crops), labels


def build(preset):
    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.Backbone.from_preset(preset)
    features = keras.layers.Dropout(0.2)(backbone.output[:, 0])
    model = keras.Model(backbone.input, keras.layers.Dense(len(PHOTOGRAPHS))(features))
    model.compile(keras.optimizers.SGD(0.003), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def train(model, steps):
    """Return the loss of each step, and the highest peak after the first."""
    remaining, losses = iter(steps), []

    def step():
        model.reset_metrics()
        losses.append(float(model.train_on_batch(*next(remaining), return_dict=True)["loss"]))

    return losses, measure.peak_bytes(step, repeats=len(steps) - 1)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", default="hf://google/vit-base-patch16-224", help="a ViT preset of KerasHub")
    parser.add_argument("--steps", type=int, default=5, choices=range(2, 1001), metavar="N")
    parser.add_argument("--batch", type=int, default=8)
    options = parser.parse_args(arguments)

    model = build(options.preset)
    steps = list(batches(options.steps, options.batch, side=model.input_shape[1]))
    plain = train(model, steps)

    model = build(options.preset)
    enable(model, memory="auto")  # This is the only line that differs.
    enabled = train(model, steps)

    for name, (losses, peak) in {"plain": plain, "enabled": enabled}.items():
        print(f"{name:8} peak {peak / 2**20:5.0f} MiB   losses", *(f"{loss:.5f}" for loss in losses))
    return plain, enabled


if __name__ == "__main__":
    main()
