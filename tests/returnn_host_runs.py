"""The runs behind ``test_hosts_returnn.py``, in a process of their own since RETURNN changes TensorFlow's modes.

Usage: returnn_host_runs.py ANSWER.pickle
"""

import contextlib
import copy
import importlib.util
import io
import pickle
import re
import sys
from pathlib import Path
from unittest import mock

import tensorflow as tf
from returnn.config import Config, global_config_ctx
from returnn.datasets import init_dataset
from returnn.log import log
from returnn.tensor import batch_dim
from returnn.tf import engine_rf
from returnn.tf.engine import Engine
from returnn.tf.layers.basic import CopyLayer, register_layer_class
from returnn.tf.network import ExternData
from returnn.util.basic import BackendEngine, BehaviorVersion

from gradcheckpoint import cli, measure
from gradcheckpoint.errors import CheckpointError
from gradcheckpoint.hosts.returnn import install, steps
from gradcheckpoint.hosts.returnn.batches import Inputs
from gradcheckpoint.hosts.returnn.comparison import repeatable_draws

ROOT = Path(__file__).resolve().parents[1]
BASE = {
    "extern_data": {"data": {"dim": 3}, "classes": {"dim": 5, "sparse": True}},
    "train": {"class": "DummyDataset", "input_dim": 3, "output_dim": 5, "num_seqs": 4, "seq_len": 48},
    "batch_size": 96,
    "max_seq_length": 48,
    "num_epochs": 2,
    "optimizer": {"class": "adam"},
    "learning_rate": 0.01,
    "tf_log_dir": None,
}
NOISE = {"param_variational_noise": 0.01, "param_dropout": 0.1}


class SignalLayer(CopyLayer):
    """Has a loss of its own for ``via_layer``, as ``fast_bw`` does, but needs no compiler."""

    layer_class = "signal"

    def __init__(self, **options):
        super().__init__(**options)
        self.output_loss = tf.reduce_sum(tf.square(self.output.get_placeholder_as_batch_major()), [1, 2])


register_layer_class(SignalLayer)


def hidden(source, width=32, **options):
    return {"class": "linear", "from": source, "n_out": width, "activation": "tanh", **options}


def chain(depth=4, **options):
    layers = {f"h{i}": hidden(f"h{i - 1}" if i else "data", **options) for i in range(depth)}
    return {**layers, "output": {"class": "softmax", "from": f"h{depth - 1}", "loss": "ce"}}


def on_top(**layers):
    """The chain, with these layers between ``h3`` and the output, which reads ``top``."""
    return {"network": {**chain(), **layers, "output": {"class": "softmax", "from": "top", "loss": "ce"}}}


def growing(idx, net_dict):
    return chain(idx + 1) if idx < 2 else None


BLOCK = {"a": hidden("data"), "b": hidden("a"), "c": hidden("b", gradient_checkpoint=False), "output": hidden("c")}
MARKED = on_top(
    block={"class": "subnetwork", "from": "h3", "subnetwork": BLOCK, "gradient_checkpoint": True},
    top=hidden("block", gradient_checkpoint=True),
)
ATTENTION = {"class": "self_attention", "from": "h3", "n_out": 8, "num_heads": 2, "total_key_dim": 8}
RECURRENT = {"sum": hidden(["data:source", "prev:output"]), "output": hidden("sum")}
VIA_LAYER = {"loss": "via_layer", "loss_opts": {"error_signal_layer": "signal"}}  # its gradient is a Defun's
AUTO = {"memory": "auto"}
# For each case, the config and the options of install().
CASES = {
    "noise": ({"network": chain(8, width=384, **NOISE)}, {}),
    "noise_auto": ({"network": chain(8, width=384, **NOISE)}, AUTO),
    "kept_state": (
        on_top(
            top={"class": "rec", "unit": "standardlstm", "from": "h3", "n_out": 4, "initial_state": "keep_over_epoch"}
        ),
        AUTO,
    ),
    "rec_subnetwork": (on_top(top={"class": "rec", "from": "h3", "unit": RECURRENT}), AUTO),
    "relative_positions": (
        on_top(
            positions={"class": "relative_positional_encoding", "from": "h3", "n_out": 4},
            top={**ATTENTION, "key_shift": "positions"},
        ),
        AUTO,
    ),
    "pieces": (
        {
            **on_top(top=ATTENTION),
            "extern_data": {"data": {"dim": 3}, "classes": {"dim": 4096, "sparse": True}},
            "train": {**BASE["train"], "output_dim": 4096, "num_seqs": 2, "seq_len": 1024},
            "batch_size": 1024,
            "max_seq_length": 1024,
        },
        AUTO,
    ),
    "several_losses": (on_top(signal={"class": "signal", "from": "h3"}, top=hidden("h3", **VIA_LAYER)), AUTO),
    "reuse_params": (on_top(top=hidden("h3", reuse_params="h3")), AUTO),
    "accumulation": ({"network": chain(), "accum_grad_multiple_step": 2, "model": "saved/model"}, AUTO),
    "preload": (
        {"network": chain(), "preload_from_files": {"a": {"filename": "saved/model.002", "init_for_train": True}}},
        AUTO,
    ),
    "frozen": ({"network": chain(), "frozen": 2}, AUTO),
    "pretraining": (
        {"network": chain(), "pretrain": {"construction_algo": growing}, "num_epochs": 3},
        {"memory": "50%"},
    ),
    "get_network": ({"get_network": lambda epoch, **_: chain(2 * epoch)}, {"memory": 100}),
    "setting": ({"network": chain(), "gradient_checkpoint": True}, {}),
    "marks": (MARKED, {}),
}
REFUSED = {
    "budget": ({"network": chain()}, {"memory": 100}),
    "setting": ({"network": chain(), "gradient_checkpoint": "lots"}, {}),
    "mark": (on_top(top=hidden("h3", gradient_checkpoint="auto")), {}),
    "shape": ({"network": chain()}, {"shapes": {"data": (2, 9, 4)}}),
}
NEVER_TRAINED = {
    "no_loss": {"output": hidden("data")},
    "no_gradient": {
        "h": hidden("data"),
        "output": {"class": "eval", "from": "h", "eval": "tf.stop_gradient(source(0))", "loss": "as_is"},
    },
}
LIMITS = {
    "all": {"batch_size": 1000, "max_seqs": 20, "max_seq_length": {"data": 250, "classes": 60}},
    "uneven": {"batch_size": 1000, "max_seq_length": 600},
    "no_length": {"batch_size": 1000, "max_seq_length": -30},
    "chunks": {"batch_size": 1000, "max_seqs": 8, "chunking": "50:25", "context_window": 5},
    "dataset_chunks": {"batch_size": {"data": 1000}, "train": {"chunking": ({"data": 100, "classes": 25},) * 2}},
    "long_sequence": {"batch_size": 100, "max_seqs": 1, "max_seq_length": 300},
    "none": {"batch_size": sys.maxsize},
}


def without_marks(value):
    if not isinstance(value, dict):
        return value
    return {key: without_marks(inner) for key, inner in value.items() if key != "gradient_checkpoint"}


def forget_earlier_networks():
    """RETURNN keeps one tag for the batch axis, which a process with one config never has to reset."""
    batch_dim.reset_raw()
    batch_dim.dyn_size_ext = None


def train(config, trains=True):
    """Return the loss and the peak of each step, and the names of the ops."""
    taken, run = [], tf.compat.v1.Session.run

    def measured(session, fetches, *arguments, **keywords):
        tf.config.experimental.reset_memory_stats("CPU:0")
        results = run(session, fetches, *arguments, **keywords)
        if isinstance(fetches, dict) and {"optim_op", "optim"} & fetches.keys():
            memory = tf.config.experimental.get_memory_info("CPU:0")  # The first step leaves Adam's slots behind.
            taken.append((float(results["loss"]), memory["peak"] - memory["current"], session.graph))
        return results

    forget_earlier_networks()
    BackendEngine.select_engine(config=config, default_fallback_engine=BackendEngine.TensorFlowNetDict)
    with global_config_ctx(config), repeatable_draws(), mock.patch.object(tf.compat.v1.Session, "run", measured):
        engine = (engine_rf.Engine if config.value("backend", "") == "tensorflow" else Engine)(config)
        engine.init_train_from_config(config, train_data=init_dataset(config.typed_dict["train"]))
        if config.has("frozen"):
            trained = engine.network.get_trainable_params()[config.int("frozen", 0) :]
            engine.network.get_trainable_params = lambda: trained
        if trains:
            engine.train()
        engine.finalize()
    names = [op.name for _, _, graph in taken[-1:] for op in graph.get_operations()]
    return {"losses": [step[0] for step in taken], "peaks": [step[1] for step in taken], "op_names": names}


def config_of(settings):
    return Config(copy.deepcopy({**BASE, **settings}))


def example(name, **sizes):
    """Write a smaller copy of an example, and return its path."""
    source = (ROOT / "examples" / name).read_text()
    for names, values in sizes.items():
        source, count = re.subn(rf"(?m)^({names.replace('_', ', ')}) = .*$", rf"\1 = {values}", source)
        assert count == 1
    Path(name).write_text(source)
    return name


def frontend_config(backend):
    source = Path(example("returnn_frontend.py", BLOCKS_WIDTH_FRAMES="2, 16, 40")).read_text()
    config = Config()
    config.load_file(io.StringIO("#!returnn\n" + source.replace("\ninstall()", "")))
    config.set("backend", backend)
    return config


def refusal(settings, options):
    install(**options)
    try:
        train(config_of(settings))
    except CheckpointError as error:
        return f"{type(error).__name__}: {error}"
    return None


def largest_batches(settings):
    with tf.Graph().as_default():
        config, extern_data = Config({"extern_data": BASE["extern_data"], **settings}), ExternData()
        extern_data.init_from_config(config, auto_create_placeholders=True)
        batches = Inputs(config, extern_data.data).largest_batches()
    return [(batch.sequences, batch.lengths["data"], batch.lengths["classes"]) for batch in batches]


def command(*arguments):
    forget_earlier_networks()
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        return cli.main(arguments), out.getvalue(), err.getvalue()


def commands():
    Path("real.config").write_text(
        f"""#!rnn.py
use_tensorflow = True
task = config.value("task", "search")
num_outputs = {{"data": (3, 2), "classes": (5, 1)}}
train = dev = {{"class": "HDFDataset", "files": ["absent.hdf"]}}
model, log, learning_rate_file = "untouched/model", "untouched/log", "untouched/rates"
preload_from_files = {{"a": {{"filename": "absent", "init_for_train": True}}}}
batch_size, max_seqs, max_seq_length, num_epochs, behavior_version = 200, 4, 50, 4, 24
optimizer = {{"class": "momentum", "momentum": 0.9}}
def get_network(epoch, **_):
    layers = {chain(4, dropout=0.1, param_variational_noise=0.01)!r}
    layers["pool"] = {{"class": "pool", "from": f"h{{epoch - 1}}", "mode": "max", "pool_size": (3,), "padding": "same"}}
    layers["ctc"] = {{"class": "softmax", "from": "pool", "loss": "ctc"}}
    layers["output"]["from"] = "pool"
    return {{**layers, "#config": {{"train": train}}}}
"""
    )
    broken = {**BASE, **on_top(top={"class": "nothing"}), "behavior_version": 24}
    Path("broken.py").write_text("".join(f"{key} = {value}\n" for key, value in broken.items()))
    small = "--batch=2", "--time=12", "--steps=1"
    frontend = example("returnn_frontend.py", BLOCKS_WIDTH_FRAMES="1, 16, 40")
    return {
        "compare": command("compare", "real.config", "--memory=auto", "--json", *small),
        "compare_frontend": command("compare", frontend, "--json", *small),
        "inspect": command("inspect", "real.config", "--memory=auto", "--json"),
        "inspect_example": command("inspect", example("returnn_config.py", LAYERS_WIDTH="2, 16"), "--json"),
        "inspect_meta": command("inspect", "saved/model.002.meta", "--memory=auto", "--json"),
        "check": command("check", "real.config", "--memory=auto"),
        "broken": command("check", "broken.py"),
        "files": sorted(path.name for path in Path().iterdir()),
    }


def main():
    measure.enable_statistics()
    log.initialize(verbosity=[0])
    BehaviorVersion.set(24)
    backends = ["tensorflow-net-dict", *(["tensorflow"] if importlib.util.find_spec("torch") else [])]
    plain = {name: train(config_of(without_marks(settings))) for name, (settings, _) in CASES.items()}
    ours = {}
    for name, (settings, options) in CASES.items():
        reports = install(**options)
        elsewhere = {"model": "rewritten/model"} if "model" in settings else {}
        ours[name] = {**train(config_of({**settings, **elsewhere})), "reports": reports}
    for backend in backends:
        reports = install()
        with steps.suspended():  # RETURNN alone refuses the frontend's scopes.
            plain[backend] = train(frontend_config(backend))
        ours[backend] = {**train(frontend_config(backend)), "reports": reports}
    never_trained = {}
    for name, network in NEVER_TRAINED.items():
        never_trained[name] = install(**AUTO)
        train(config_of({"network": network}), trains=False)
    return {
        "plain": plain,
        "ours": ours,
        "never_trained": never_trained,
        "refused": {name: refusal(*case) for name, case in REFUSED.items()},
        "batches": {name: largest_batches(settings) for name, settings in LIMITS.items()},
        "commands": commands(),
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(main()))
