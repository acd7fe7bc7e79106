"""A RETURNN config: twenty wide layers with weight noise and weight dropout, on a generated task.

python -m returnn examples/returnn_config.py
"""

from gradcheckpoint.hosts.returnn import install

install()

use_tensorflow = True
behavior_version = 24
task = "train"
train = {"class": "Task12AXDataset", "num_seqs": 20}
extern_data = {"data": {"dim": 9}, "classes": {"dim": 2, "sparse": True}}

num_epochs = 2
batch_size = 500
max_seqs = 4
optimizer = {"class": "adam"}
learning_rate = 1e-4
log_verbosity = 3

param_variational_noise = 0.005
param_dropout = 0.1

LAYERS, WIDTH = 20, 1024
network = {
    f"ff{i}": {"class": "linear", "from": f"ff{i - 1}" if i else "data", "n_out": WIDTH, "activation": "tanh"}
    for i in range(LAYERS)
}
network["output"] = {"class": "softmax", "from": f"ff{LAYERS - 1}", "loss": "ce", "target": "classes"}
