"""The zoo: models that others wrote, each with a batch to train on.

A builder takes ``small``, which asks for a version that is quick to test and needs no download. The full sizes are near
the least at which activations dominate the peak. Builders import Keras themselves, so that listing the zoo is quick and
a process can choose its runtime first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

CLASSES = 10


class Case(NamedTuple):
    model: Any
    x: Any
    y: Any
    settings: dict[str, Any]  # These are arguments of ``model.compile``.
    size: str


def _floats(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32)


def _integers(limit: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(1).integers(limit, size=shape, dtype=np.int32)


def _on_logits(**more: Any) -> dict[str, Any]:
    import keras

    return {"loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True), **more}


def _application(name: str, batch: int, side: int, small: bool) -> Case:
    import keras

    if small:
        batch, side = 4, 75  # No family refuses this side.
    base = getattr(keras.applications, name)(
        weights=None, include_top=False, pooling="avg", input_shape=(side, side, 3)
    )
    model = keras.Model(base.input, keras.layers.Dense(CLASSES)(base.output))
    family = getattr(keras.applications, APPLICATIONS[name].module)
    images = np.ascontiguousarray(family.preprocess_input(255 * _floats(batch, side, side, 3)))
    return Case(model, images, _integers(CLASSES, batch), _on_logits(), f"{batch} x {side} x {side}")


def _vit(small: bool) -> Case:
    from keras_hub import models

    # oneDNN multiplies bfloat16 hundreds of times more slowly on a CPU that lacks it, so the small version is tiny.
    batch, side, patch, layers, width = (4, 64, 8, 3, 24) if small else (8, 224, 16, 12, 192)
    backbone = models.ViTBackbone(
        image_shape=(side, side, 3),
        patch_size=(patch, patch),
        num_layers=layers,
        num_heads=3,
        hidden_dim=width,
        mlp_dim=4 * width,
        dropout_rate=0.1,
        dtype="mixed_bfloat16",
    )
    # On such a CPU, the gradient of the patches' convolution takes a workspace that dwarfs the small version.
    backbone.get_layer("vit_patching_and_embedding").trainable = not small
    model = models.ViTImageClassifier(backbone, CLASSES)
    x, y = _floats(batch, side, side, 3), _integers(CLASSES, batch)
    return Case(model, x, y, _on_logits(metrics=None), f"{batch} x {side} x {side}")


def _language_case(model: Any, batch: int, length: int) -> Case:
    ids = _integers(model.backbone.vocabulary_size, batch, length + 1)
    x = {"token_ids": ids[:, :-1], "padding_mask": np.ones((batch, length), np.int32)}
    return Case(model, x, ids[:, 1:], _on_logits(weighted_metrics=None), f"{batch} x {length} tokens")


def _decoder_sizes(small: bool) -> dict[str, int]:
    vocabulary, layers, width = (256, 3, 32) if small else (8000, 6, 256)
    return {"vocabulary_size": vocabulary, "num_layers": layers, "hidden_dim": width, "intermediate_dim": 4 * width}


def _gpt2(small: bool) -> Case:
    from keras_hub import models

    backbone = models.GPT2Backbone(**_decoder_sizes(small), num_heads=4, dropout=0.1)
    return _language_case(models.GPT2CausalLM(backbone), 4, 64 if small else 256)


def _llama_with_lora(small: bool) -> Case:
    from keras_hub import models

    backbone = models.LlamaBackbone(**_decoder_sizes(small), num_query_heads=2, num_key_value_heads=1)
    backbone.enable_lora(rank=4)
    return _language_case(models.LlamaCausalLM(backbone), 1, 256 if small else 2048)


def _gemma(small: bool) -> Case:
    from keras_hub import models

    sizes = _decoder_sizes(small)
    backbone = models.GemmaBackbone(
        **sizes, num_query_heads=4, num_key_value_heads=1, head_dim=sizes["hidden_dim"] // 4
    )
    return _language_case(models.GemmaCausalLM(backbone), 4, 64 if small else 256)


def _distilgpt2(small: bool) -> Case:
    from keras_hub import models

    if small:
        return _gpt2(small)
    return _language_case(models.GPT2CausalLM(models.GPT2Backbone.from_preset("hf://distilbert/distilgpt2")), 1, 512)


def _whisper(small: bool) -> Case:
    import keras
    from keras_hub import models

    from tools.benchmarks import zoo_whisper

    if small:
        backbone = models.WhisperBackbone(256, num_layers=2, num_heads=2, hidden_dim=32, intermediate_dim=128)
    else:
        backbone = zoo_whisper.pretrained("openai/whisper-tiny")
    logits = backbone.token_embedding(backbone.output["decoder_sequence_output"], reverse=True)
    frames, length = 400 if small else 3000, 32
    ids = _integers(backbone.vocabulary_size, 1, length + 1)
    x = {
        "encoder_features": _floats(1, frames, backbone.num_mels),
        "decoder_token_ids": ids[:, :-1],
        "decoder_padding_mask": np.ones((1, length), np.int32),
    }
    return Case(keras.Model(backbone.input, logits), x, ids[:, 1:], _on_logits(), f"1 x {frames} frames")


def _lstm(small: bool) -> Case:
    import keras

    batch, length, width = (32, 64, 32) if small else (64, 256, 128)
    recurrent = [keras.layers.LSTM(width, return_sequences=True) for _ in range(2)]
    model = keras.Sequential([keras.Input((length, 32)), *recurrent, keras.layers.Dense(CLASSES)])
    x, y = _floats(batch, length, 32), _integers(CLASSES, batch, length)
    return Case(model, x, y, _on_logits(), f"{batch} x {length} frames")


def _deeplab(small: bool) -> Case:
    from keras_hub import models

    batch, side, blocks = (4, 64, 1) if small else (4, 192, 2)
    encoder = models.ResNetBackbone(
        input_conv_filters=[64],
        input_conv_kernel_sizes=[7],
        stackwise_num_filters=[64, 128, 256],
        stackwise_num_blocks=[blocks] * 3,
        stackwise_num_strides=[1, 2, 2],
        block_type="basic_block",
    )
    backbone = models.DeepLabV3Backbone(
        encoder,
        spatial_pyramid_pooling_key="P4",
        low_level_feature_key="P2",
        upsampling_size=4,
        dilation_rates=[2, 4, 6],
    )
    model = models.DeepLabV3ImageSegmenter(backbone, CLASSES)
    x, y = _floats(batch, side, side, 3), _integers(CLASSES, batch, side, side)
    return Case(model, x, y, _on_logits(metrics=[]), f"{batch} x {side} x {side}")


def _ragged_and_sparse(small: bool) -> Case:
    """A set of tokens of any size passes through dense layers and is pooled, and sparse features join the result."""
    import keras
    import tensorflow as tf

    batch, vocabulary, width = 64 if small else 512, 1000, 128

    class Ranker(keras.Model):
        def __init__(self) -> None:
            super().__init__()
            dense = [keras.layers.Dense(width, "gelu") for _ in range(8)]
            self.tokens = keras.Sequential([keras.layers.Embedding(vocabulary, width), *dense])
            self.features = keras.layers.Dense(width)
            self.head = keras.layers.Dense(CLASSES)

        def call(self, x: dict[str, Any]) -> Any:
            pooled = tf.reduce_mean(tf.ragged.map_flat_values(self.tokens, x["tokens"]), axis=1)
            return self.head(pooled + self.features(x["features"]))

    lengths = 1 + _integers(64, batch)
    features = _floats(batch, vocabulary)
    x = {
        "tokens": tf.RaggedTensor.from_row_lengths(_integers(vocabulary, lengths.sum()), lengths),
        "features": tf.sparse.from_dense(features * (features > 0.99)),
    }
    model = Ranker()
    model(x)
    return Case(model, x, _integers(CLASSES, batch), _on_logits(), f"{batch} x 1 to 64 tokens")


class Application(NamedTuple):
    module: str
    batch: int
    side: int


# This has the smallest member of each family in keras.applications.
APPLICATIONS = {
    "ConvNeXtTiny": Application("convnext", 48, 96),
    "DenseNet121": Application("densenet", 8, 128),
    "EfficientNetB0": Application("efficientnet", 12, 128),
    "EfficientNetV2B0": Application("efficientnet_v2", 24, 128),
    "InceptionResNetV2": Application("inception_resnet_v2", 24, 139),
    "InceptionV3": Application("inception_v3", 24, 139),
    "MobileNet": Application("mobilenet", 24, 128),
    "MobileNetV2": Application("mobilenet_v2", 16, 128),
    "MobileNetV3Small": Application("mobilenet_v3", 48, 128),
    "NASNetMobile": Application("nasnet", 16, 128),
    "ResNet50": Application("resnet", 24, 96),
    "ResNet50V2": Application("resnet_v2", 32, 96),
    "VGG16": Application("vgg16", 16, 160),
    "Xception": Application("xception", 20, 96),
}

MODELS: dict[str, Callable[[bool], Case]] = {
    **{name: functools.partial(_application, name, entry.batch, entry.side) for name, entry in APPLICATIONS.items()},
    "ViT-bfloat16": _vit,
    "GPT-2": _gpt2,
    "Llama-LoRA": _llama_with_lora,
    "Gemma": _gemma,
    "distilgpt2": _distilgpt2,
    "whisper-tiny": _whisper,
    "LSTM": _lstm,
    "DeepLabV3": _deeplab,
    "ragged-sparse": _ragged_and_sparse,
}
