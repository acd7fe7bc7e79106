"""A 4-layer Conformer encoder with weight noise and weight dropout. Each block is a checkpoint scope.

gradcheckpoint compare examples/conformer.py
"""

extern_data = {"data": {"dim": 80}, "classes": {"dim": 50, "sparse": True}}

param_variational_noise = 0.01
param_dropout = 0.1
param_dropout_min_ndim = 2

BLOCKS = 4
WIDTH = 144
HEADS = 4
KERNEL = 31
DROPOUT = {"dropout": 0.1, "dropout_noise_shape": {"*": None}}


def module(source, layers):
    """Layer norm, then ``layers`` from ``norm`` to ``last``, then dropout."""
    layers = {
        "norm": {"class": "layer_norm", "from": "data"},
        **layers,
        "output": {"class": "dropout", "from": "last", **DROPOUT},
    }
    return {"class": "subnetwork", "from": source, "subnetwork": layers}


FEED_FORWARD = {
    "expand": {"class": "linear", "from": "norm", "n_out": 4 * WIDTH, "activation": "swish"},
    "last": {"class": "linear", "from": "expand", "n_out": WIDTH, **DROPOUT},
}

ATTENTION = {
    "heads": {
        "class": "self_attention",
        "from": "norm",
        "n_out": WIDTH,
        "num_heads": HEADS,
        "total_key_dim": WIDTH,
        "attention_dropout": 0.1,
    },
    "last": {"class": "linear", "from": "heads", "n_out": WIDTH, "with_bias": False},
}

CONVOLUTION = {
    "expand": {"class": "linear", "from": "norm", "n_out": 2 * WIDTH},
    "glu": {"class": "gating", "from": "expand", "activation": "identity"},
    "depthwise": {
        "class": "conv",
        "from": "glu",
        "n_out": WIDTH,
        "filter_size": (KERNEL,),
        "groups": WIDTH,
        "padding": "same",
        "use_time_mask": True,
    },
    "batch_norm": {"class": "batch_norm", "from": "depthwise", "masked_time": True},
    "swish": {"class": "activation", "from": "batch_norm", "activation": "swish"},
    "last": {"class": "linear", "from": "swish", "n_out": WIDTH},
}

BLOCK = {
    "ff1": module("data", FEED_FORWARD),
    "ff1_sum": {"class": "eval", "from": ["data", "ff1"], "eval": "source(0) + 0.5 * source(1)"},
    "attention": module("ff1_sum", ATTENTION),
    "attention_sum": {"class": "combine", "kind": "add", "from": ["ff1_sum", "attention"]},
    "conv": module("attention_sum", CONVOLUTION),
    "conv_sum": {"class": "combine", "kind": "add", "from": ["attention_sum", "conv"]},
    "ff2": module("conv_sum", FEED_FORWARD),
    "ff2_sum": {"class": "eval", "from": ["conv_sum", "ff2"], "eval": "source(0) + 0.5 * source(1)"},
    "output": {"class": "layer_norm", "from": "ff2_sum"},
}

network = {
    "front": {
        "class": "conv",
        "from": "data",
        "n_out": WIDTH,
        "filter_size": (3,),
        "padding": "same",
        "activation": "relu",
    },
    "subsample": {"class": "pool", "from": "front", "mode": "max", "pool_size": (2,), "padding": "same"},
    "output": {"class": "softmax", "from": f"block{BLOCKS}", "loss": "ce", "target": "classes"},
}
for i in range(1, BLOCKS + 1):
    network[f"block{i}"] = {
        "class": "subnetwork",
        "from": f"block{i - 1}" if i > 1 else "subsample",
        "subnetwork": BLOCK,
        "gradient_checkpoint": True,
    }
