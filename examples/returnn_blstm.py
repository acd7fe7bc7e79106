"""A RETURNN config: six bidirectional layers of NativeLstm2 with a frame-wise loss, on chunks of generated data.

python -m returnn examples/returnn_blstm.py
gradcheckpoint compare examples/returnn_blstm.py
"""

from gradcheckpoint.hosts.returnn import install

install()
gradient_checkpoint = "auto"

LAYERS, WIDTH, FRAMES = 6, 128, 100

use_tensorflow = True
behavior_version = 24
task = "train"
num_outputs = {"data": (40, 2), "classes": (100, 1)}
train = {"class": "DummyDataset", "input_dim": 40, "output_dim": 100, "num_seqs": 32, "seq_len": 2 * FRAMES}

num_epochs = 1
chunking = f"{FRAMES}:{FRAMES}"
batch_size = 16 * FRAMES
max_seqs = 40
optimizer = {"class": "adam"}
learning_rate = 1e-3
log_verbosity = 3

network = {}
sources = ["data"]
for i in range(LAYERS):
    for name, direction in (("forward", 1), ("backward", -1)):
        lstm = {"class": "rec", "unit": "nativelstm2", "n_out": WIDTH, "direction": direction}
        network[f"{name}{i}"] = {**lstm, "from": sources, "dropout": 0.1, "L2": 1e-4}
    sources = [f"forward{i}", f"backward{i}"]
network["output"] = {"class": "softmax", "from": sources, "loss": "ce", "target": "classes"}
