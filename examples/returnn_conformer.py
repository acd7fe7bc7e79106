"""A RETURNN config: a 12-layer Conformer with relative positions, weight noise and native CTC, on generated data.

python -m returnn examples/returnn_conformer.py
gradcheckpoint compare examples/returnn_conformer.py
"""

from gradcheckpoint.hosts.returnn import install

install(memory="auto")

BLOCKS, WIDTH, HEADS, FRAMES = 12, 128, 4, 600

use_tensorflow = True
behavior_version = 24
task = "train"
extern_data = {"data": {"dim": 40}, "classes": {"dim": 60, "sparse": True}}
train = {
    "class": "DummyDatasetMultipleSequenceLength",
    "input_dim": 40,
    "output_dim": 60,
    "num_seqs": 16,
    "seq_len": {"data": FRAMES, "classes": FRAMES // 20},
}

num_epochs = 1
batch_size = 4 * FRAMES
max_seqs = 4
max_seq_length = {"data": FRAMES, "classes": FRAMES // 20}
optimizer = {"class": "adam"}
learning_rate = 1e-4
log_verbosity = 3


def linear(source, n_out, **options):
    return {"class": "linear", "from": source, "n_out": n_out, "param_variational_noise": 0.01, **options}


def module(source, layers):
    """Layer norm, then ``layers`` from ``norm`` to ``last``, then dropout."""
    output = {"class": "dropout", "from": "last", "dropout": 0.1}
    layers = {"norm": {"class": "layer_norm", "from": "data"}, **layers, "output": output}
    return {"class": "subnetwork", "from": source, "subnetwork": layers}


def feed_forward(source):
    return module(source, {"expand": linear("norm", 4 * WIDTH, activation="swish"), "last": linear("expand", WIDTH)})


def attention(source):
    heads = {
        "class": "self_attention",
        "from": "norm",
        "n_out": WIDTH,
        "num_heads": HEADS,
        "total_key_dim": WIDTH,
        "key_shift": "positions",
        "attention_dropout": 0.1,
    }
    positions = {"class": "relative_positional_encoding", "from": "norm", "n_out": WIDTH // HEADS, "clipping": 16}
    return module(source, {"positions": positions, "heads": heads, "last": linear("heads", WIDTH)})


def convolution(source):
    depthwise = {"class": "conv", "from": "glu", "n_out": WIDTH, "filter_size": (15,), "groups": WIDTH}
    layers = {
        "expand": linear("norm", 2 * WIDTH),
        "glu": {"class": "gating", "from": "expand", "activation": "identity"},
        "depthwise": {**depthwise, "padding": "same"},
        "batch_norm": {"class": "batch_norm", "from": "depthwise", "masked_time": True},
        "swish": {"class": "activation", "from": "batch_norm", "activation": "swish"},
        "last": linear("swish", WIDTH),
    }
    return module(source, layers)


def block(source):
    layers = {
        "ff1": feed_forward("data"),
        "ff1_sum": {"class": "eval", "from": ["data", "ff1"], "eval": "source(0) + 0.5 * source(1)"},
        "attention": attention("ff1_sum"),
        "attention_sum": {"class": "combine", "kind": "add", "from": ["ff1_sum", "attention"]},
        "conv": convolution("attention_sum"),
        "conv_sum": {"class": "combine", "kind": "add", "from": ["attention_sum", "conv"]},
        "ff2": feed_forward("conv_sum"),
        "ff2_sum": {"class": "eval", "from": ["conv_sum", "ff2"], "eval": "source(0) + 0.5 * source(1)"},
        "output": {"class": "layer_norm", "from": "ff2_sum"},
    }
    return {"class": "subnetwork", "from": source, "subnetwork": layers}


network = {
    "front": {"class": "conv", "from": "data", "n_out": WIDTH, "filter_size": (3,), "padding": "same"},
    "block0": {"class": "pool", "from": "front", "mode": "max", "pool_size": (4,), "padding": "same"},
    **{f"block{i + 1}": block(f"block{i}") for i in range(BLOCKS)},
    "output": {
        "class": "softmax",
        "from": f"block{BLOCKS}",
        "target": "classes",
        "loss": "ctc",
        "loss_opts": {"use_native": True, "beam_width": 1},
    },
}
