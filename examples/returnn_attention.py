"""A RETURNN config: a BLSTM encoder and a decoder with additive attention, on generated data.

python -m returnn examples/returnn_attention.py
gradcheckpoint compare examples/returnn_attention.py
"""

from gradcheckpoint.hosts.returnn import install

install(memory="auto")

LAYERS, WIDTH, FRAMES = 3, 128, 200

use_tensorflow = True
behavior_version = 24
task = "train"
extern_data = {"data": {"dim": 40}, "classes": {"dim": 200, "sparse": True}}
train = {
    "class": "DummyDatasetMultipleSequenceLength",
    "input_dim": 40,
    "output_dim": 200,
    "num_seqs": 32,
    "seq_len": {"data": FRAMES, "classes": FRAMES // 4},
}

num_epochs = 1
batch_size = 8 * FRAMES
max_seqs = 8
max_seq_length = {"data": FRAMES, "classes": FRAMES // 4}
optimizer = {"class": "adam"}
learning_rate = 1e-3
log_verbosity = 3

network = {}
sources = ["data"]
for i in range(LAYERS):
    for name, direction in (("forward", 1), ("backward", -1)):
        lstm = {"class": "rec", "unit": "nativelstm2", "n_out": WIDTH, "direction": direction}
        network[f"{name}{i}"] = {**lstm, "from": sources}
    sources = [f"forward{i}", f"backward{i}"]

DECODER = {
    "output": {"class": "choice", "from": "scores", "target": "classes", "beam_size": 4, "initial_output": 0},
    "end": {"class": "compare", "from": "output", "value": 0},
    "embedding": {"class": "linear", "from": "output", "n_out": WIDTH, "with_bias": False, "initial_output": 0},
    "state": {"class": "rnn_cell", "unit": "standardlstm", "from": ["prev:embedding", "prev:context"], "n_out": WIDTH},
    "query": {"class": "linear", "from": "state", "n_out": 2 * WIDTH, "with_bias": False},
    "sum": {"class": "combine", "kind": "add", "from": ["base:keys", "query"], "n_out": 2 * WIDTH},
    "tanh": {"class": "activation", "from": "sum", "activation": "tanh"},
    "energy": {"class": "linear", "from": "tanh", "n_out": 1, "with_bias": False},
    "weights": {"class": "softmax_over_spatial", "from": "energy"},
    "heads": {"class": "generic_attention", "weights": "weights", "base": "base:encoder", "auto_squeeze": False},
    "context": {"class": "merge_dims", "from": "heads", "axes": ["dim:1", "F"]},
    "readout": {"class": "linear", "from": ["state", "context"], "n_out": WIDTH, "activation": "tanh"},
    "scores": {"class": "softmax", "from": "readout", "target": "classes", "loss": "ce", "dropout": 0.1},
}
network["encoder"] = {"class": "copy", "from": sources}
network["keys"] = {"class": "linear", "from": "encoder", "n_out": 2 * WIDTH}
network["output"] = {"class": "rec", "from": [], "target": "classes", "unit": DECODER}
