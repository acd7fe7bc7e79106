"""Loads Whisper's weights from the Hugging Face hub into KerasHub's backbone, for which KerasHub has no converter."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from keras_hub import models
from safetensors.numpy import load_file

# Applied in this order, these turn the path of a Keras variable into its name in the checkpoint.
_RENAMES = {
    r"^transformer_(..coder)_layer_(\d+)": r"\1.layers.\2",
    r"^encoder_token_embedding_conv_layer_": "encoder.conv",
    r"^encoder_position_embedding": "encoder.embed_positions",
    r"^decoder_token_and_position_embedding/token_embedding": "decoder.embed_tokens",
    r"^decoder_token_and_position_embedding/position_embedding": "decoder.embed_positions",
    r"^(..coder)_layer_norm": r"\1.layer_norm",
    r"self_attention_layer/": "self_attn/",
    r"self_attention": "self_attn",
    r"cross_attention": "encoder_attn",
    r"/(q|k|v)(uery|ey|alue)/": r"/\1_proj/",
    r"attention_output": "out_proj",
    r"feedforward_intermediate_dense": "fc1",
    r"feedforward_output_dense": "fc2",
    r"feedforward_layer_norm": "final_layer_norm",
    r"/(kernel|gamma|embeddings)$": "/weight",
    r"/beta$": "/bias",
    r"/": ".",
}


def pretrained(name: str) -> Any:
    config = json.loads(Path(hf_hub_download(name, "config.json")).read_bytes())
    weights = load_file(hf_hub_download(name, "model.safetensors"))
    backbone = models.WhisperBackbone(
        vocabulary_size=config["vocab_size"],
        num_layers=config["encoder_layers"],
        num_heads=config["encoder_attention_heads"],
        hidden_dim=config["d_model"],
        intermediate_dim=config["encoder_ffn_dim"],
        num_mels=config["num_mel_bins"],
    )
    for variable in backbone.weights:
        key = variable.path
        for pattern, replacement in _RENAMES.items():
            key = re.sub(pattern, replacement, key)
        value = weights.pop(f"model.{key}")
        # PyTorch stores a kernel with its axes in the reverse order.
        variable.assign((value.T if variable.name == "kernel" else value).reshape(variable.shape))
    if weights:
        raise ValueError(f"{name} has weights that the backbone has no place for: {', '.join(weights)}")
    return backbone
