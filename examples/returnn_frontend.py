"""A RETURNN config whose model is written with ``returnn.frontend``: feed-forward blocks with weight noise and dropout.

python -m returnn examples/returnn_frontend.py
python -m returnn examples/returnn_frontend.py ++backend tensorflow
gradcheckpoint compare examples/returnn_frontend.py
"""

import returnn.frontend as rf
from returnn.tensor import Dim, batch_dim

from gradcheckpoint.hosts.returnn import install

install()

BLOCKS, WIDTH, FRAMES = 8, 128, 200
time_dim, feature_dim, class_dim = Dim(None, name="time"), Dim(40, name="features"), Dim(50, name="classes")

backend = "tensorflow-net-dict"
behavior_version = 24
task = "train"
extern_data = {
    "data": {"dim_tags": [batch_dim, time_dim, feature_dim]},
    "classes": {"dim_tags": [batch_dim, time_dim], "sparse_dim": class_dim},
}
train = {"class": "DummyDataset", "input_dim": 40, "output_dim": 50, "num_seqs": 32, "seq_len": FRAMES}

num_epochs = 1
batch_size = 8 * FRAMES
max_seqs = 8
max_seq_length = FRAMES
optimizer = {"class": "adam"}
learning_rate = 1e-3
log_verbosity = 3


class Block(rf.Module):
    def __init__(self, dim):
        super().__init__()
        self.norm = rf.LayerNorm(dim)
        self.expand = rf.Linear(dim, Dim(4 * dim.dimension, name="inner"))
        self.reduce = rf.Linear(self.expand.out_dim, dim)
        rf.weight_noise(self.expand, "weight", std=0.01)
        rf.weight_dropout(self.reduce, "weight", drop_prob=0.1)

    def __call__(self, x):
        with rf.gradient_checkpoint_scope():
            return x + self.reduce(rf.swish(self.expand(self.norm(x))))


class Model(rf.Module):
    def __init__(self):
        super().__init__()
        dim = Dim(WIDTH, name="model")
        self.front = rf.Linear(feature_dim, dim)
        self.blocks = rf.Sequential(Block(dim) for _ in range(BLOCKS))
        self.logits = rf.Linear(dim, class_dim)

    def __call__(self, x):
        return self.logits(self.blocks(self.front(x)))


def get_model(**_):
    return Model()


def train_step(*, model, extern_data, **_):
    logits = model(extern_data["data"])
    loss = rf.cross_entropy(estimated=logits, target=extern_data["classes"], axis=class_dim, estimated_type="logits")
    loss.mark_as_loss("ce")
