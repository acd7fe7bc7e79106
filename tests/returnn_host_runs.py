"""The runs behind ``test_hosts_returnn.py``, in a process of their own since RETURNN changes TensorFlow's modes.

Usage: returnn_host_runs.py ANSWER.pickle
"""

import dataclasses
import pickle
import sys
from pathlib import Path
from unittest import mock

from returnn.config import Config, global_config_ctx
from returnn.datasets import init_dataset
from returnn.tf.engine import Engine

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tools import benchmark_returnn as benchmark


def train_example(mode, frozen=0):
    """The example, made smaller, through RETURNN's training loop. Returns the score of each epoch."""
    source = (benchmark.EXAMPLES / "returnn_config.py").read_text().replace("WIDTH = 20, 1024", "WIDTH = 3, 16")
    Path("example.py").write_text(source.replace("\ninstall()", "\nreports = install()" if mode == "ours" else ""))
    config = Config()
    with benchmark.mode_set("returnn"), benchmark.repeatable_draws(), global_config_ctx(config):
        config.load_file("example.py")
        engine = Engine(config)
        engine.init_train_from_config(config, train_data=init_dataset(config.typed_dict["train"]))
        trained = engine.network.get_trainable_params()[frozen:]
        with mock.patch.object(engine.network, "get_trainable_params", lambda: trained):
            engine.train()
        engine.finalize()
    scores = [engine.learning_rate_control.get_epoch_error_dict(epoch)["train_score"] for epoch in (1, 2)]
    return scores, [len(report.recomputed) for report in config.typed_dict.get("reports", [])]


def compare(model, modes):
    results = {}
    for mode in modes:
        with benchmark.repeatable_draws():
            results[mode] = dataclasses.asdict(benchmark.run(model, mode))
    return results


if __name__ == "__main__":
    benchmark.start_returnn()
    answer = {
        "linear": compare(benchmark.linear(width=512), ["returnn", "ours"]),
        "conformer": compare(benchmark.conformer(blocks=1, batch=2, time=12), ["plain", "ours-auto"]),
        "example": {mode: train_example(mode) for mode in ("returnn", "ours")},
        "partly_frozen": {mode: train_example(mode, frozen=2) for mode in ("returnn", "ours")},
    }
    Path(sys.argv[1]).write_bytes(pickle.dumps(answer))
