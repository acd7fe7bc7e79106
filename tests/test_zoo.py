"""Small versions of the zoo's models, which others wrote, train under ``enable`` to the plain update."""

import keras
import numpy as np
import pytest
from example_modules import import_example

from tools.benchmarks import zoo
from tools.benchmarks.ruler import Settings
from tools.benchmarks.zoo_models import APPLICATIONS, MODELS

pytestmark = [
    pytest.mark.allocator,
    pytest.mark.skipif(keras.__version__ < "3", reason="the zoo needs Keras 3"),
]
WITHOUT_KERAS_HUB = ["ResNet50", "EfficientNetB0", "ConvNeXtTiny", "LSTM", "ragged-sparse"]
# The small distilgpt2 is the small GPT-2.
FROM_KERAS_HUB = [name for name in MODELS if name not in (*APPLICATIONS, *WITHOUT_KERAS_HUB, "distilgpt2")]


def assert_trains_in_less_memory(name, xla=False):
    (row,) = zoo.measure(zoo.seeded(name, True), "xla" if xla else "onednn", Settings(repeats=1, timed_repeats=0))
    assert row["agrees"] and row["xla"] == xla, row
    # At this size, the gradients of the large applications outweigh their activations.
    assert name in APPLICATIONS or row["peak_bytes"] < row["plain_bytes"], row


@pytest.mark.parametrize("name", WITHOUT_KERAS_HUB)
def test_a_model_from_keras(name):
    assert_trains_in_less_memory(name)


@pytest.mark.parametrize(("name", "xla"), [*((name, False) for name in FROM_KERAS_HUB), ("GPT-2", True)])
def test_a_model_from_keras_hub(name, xla):
    pytest.importorskip("keras_hub")
    assert_trains_in_less_memory(name, xla)


def test_the_fine_tuning_example_on_keras_hub(tmp_path):
    example = import_example("keras_finetune", needs="keras_hub")
    sizes = {"num_layers": 4, "num_heads": 2, "hidden_dim": 32, "mlp_dim": 128}
    backbone = example.keras_hub.models.ViTBackbone(image_shape=(64, 64, 3), patch_size=(8, 8), **sizes)
    backbone.save_to_preset(str(tmp_path))
    (plain_losses, plain_peak), (losses, peak) = example.main(["--preset", str(tmp_path), "--steps=3"])
    assert len(set(losses)) == 3 and peak < 0.6 * plain_peak
    np.testing.assert_allclose(losses, plain_losses, rtol=1e-5)
