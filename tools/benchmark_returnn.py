"""Measures a training step that RETURNN's own engine builds: without scopes, with RETURNN's, and with gradcheckpoint.

python tools/benchmark_returnn.py [--models linear] [--modes returnn ours]
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import itertools
import runpy
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf
from returnn.config import Config, global_config_ctx
from returnn.log import log
from returnn.tf.engine import Engine
from returnn.tf.updater import Updater
from returnn.tf.util import basic, gradient_checkpoint
from returnn.util.basic import BackendEngine, BehaviorVersion

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gradcheckpoint import measure
from gradcheckpoint.hosts.returnn import install

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
MODES = ("plain", "returnn", "ours", "ours-auto")
NOISE = {"param_variational_noise": 0.01, "param_dropout": 0.1}
FEATURES, CLASSES = 80, 50


@dataclass(frozen=True)
class Model:
    network: dict[str, Any]
    batch: int
    time: int


@dataclass(frozen=True)
class Result:
    peak_bytes: int
    losses: list[float]
    gradients: dict[str, np.ndarray]  # Of the first step, read from Adam's moving average.
    op_names: list[str]


def linear(width: int = 1024) -> Model:
    layer = {"class": "linear", "n_out": width, "activation": "tanh", **NOISE}
    network = {f"ff{i}": {**layer, "from": f"ff{i - 1}" if i else "data"} for i in range(20)}
    return Model({**network, "output": {"class": "softmax", "from": "ff19", "loss": "ce"}}, batch=2, time=16)


def conformer(blocks: int = 4, batch: int = 8, time: int = 100) -> Model:
    """The example's blocks with noise on every layer but batch norm, then two layers that share, and an LSTM."""
    example = runpy.run_path(str(EXAMPLES / "conformer.py"))
    block, width = copy.deepcopy(example["BLOCK"]), example["WIDTH"]
    for module in block.values():
        for layer in module.get("subnetwork", {}).values():
            if layer["class"] != "batch_norm":  # RETURNN would put noise on its running averages too, and fail.
                layer.update(NOISE)
    network = {"block0": {"class": "linear", "from": "data", "n_out": width, **NOISE}}
    for i in range(blocks):
        network[f"block{i + 1}"] = {"class": "subnetwork", "from": f"block{i}", "subnetwork": copy.deepcopy(block)}
    tied = {"class": "linear", "n_out": width, "activation": "tanh", **NOISE}
    network["first"] = {**tied, "from": f"block{blocks}"}
    network["second"] = {**tied, "from": "first", "reuse_params": "first"}
    network["lstm"] = {"class": "rec", "from": "second", "unit": "standardlstm", "n_out": width, **NOISE}
    return Model({**network, "output": {"class": "softmax", "from": "lstm", "loss": "ce", **NOISE}}, batch, time)


@contextlib.contextmanager
def mode_set(mode: str, shapes: dict[str, tuple[int, ...]] | None = None) -> Iterator[None]:
    """Run RETURNN in one of ``MODES``, and put it back as it was."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(vars(gradient_checkpoint)))
        for owner, name in ((Engine, "create_network"), (Updater, "create_optim_op")):
            stack.enter_context(mock.patch.object(owner, name, vars(owner)[name]))
        if mode == "plain":
            gradient_checkpoint.gradient_checkpoint_scope = contextlib.nullcontext
            gradient_checkpoint.gradient_checkpoint_exclude_scope = contextlib.nullcontext
        elif mode != "returnn":
            install(memory="auto" if mode == "ours-auto" else None, shapes=shapes)
        yield


@contextlib.contextmanager
def repeatable_draws() -> Iterator[None]:
    """Give each draw a key of its own. RETURNN's layers take theirs from one generator in whatever order they run."""
    create, keys = basic.StatelessRandomSeed.create, itertools.count()

    def create_repeatably(*, shape: Any) -> Any:
        with basic.default_control_flow_ctx(), basic.reuse_name_scope("generators", absolute=True):
            generator = tf.random.Generator.from_key_counter(next(keys), [0, 0], "philox")
        return create(shape=shape, generator=generator)

    with mock.patch.object(basic.StatelessRandomSeed, "create", create_repeatably):
        yield


def start_returnn() -> None:
    measure.enable_statistics()  # TensorFlow reads it when it first makes a device.
    log.initialize(verbosity=[0])
    BackendEngine.select_engine(engine=BackendEngine.TensorFlowNetDict)
    BehaviorVersion.set(24)


def run(model: Model, mode: str) -> Result:
    extern_data = {"data": {"dim": FEATURES}, "classes": {"dim": CLASSES, "sparse": True}}
    config = Config(
        {"extern_data": extern_data, "network": copy.deepcopy(model.network), "optimizer": {"class": "adam"}}
    )
    shapes = {"data": (model.batch, model.time, FEATURES), "classes": (model.batch, model.time)}
    with mode_set(mode, shapes), global_config_ctx(config):
        engine = Engine(config)
        engine.init_train_from_config(config)
        network, updater, session = engine.network, engine.updater, engine.tf_session
        fetches = {"step": updater.get_optim_op(), **network.get_fetches_dict(config)}
        updater.init_optimizer_vars(session)
        updater.set_learning_rate(1e-4, session)
        engine.check_uninitialized_vars()

        random = np.random.default_rng(0)
        arrays = {
            "data": random.standard_normal(shapes["data"]),
            "classes": random.integers(CLASSES, size=shapes["classes"]),
        }
        feed = {network.train_flag: True, network.extern_data.get_batch_info().dim: model.batch}
        for key, array in arrays.items():
            feed[network.extern_data.data[key].placeholder] = array
            feed[network.extern_data.data[key].get_sequence_lengths()] = [model.time] * model.batch

        losses = []

        def step() -> None:
            losses.append(float(session.run(fetches, feed)["loss"]))

        step()
        moments = session.run(
            {variable.op.name: updater.get_slot(variable, "m") for variable in updater.trainable_vars}
        )
        gradients = {name: 10 * moment for name, moment in moments.items()}
        result = Result(measure.peak_bytes(step), losses, gradients, [op.name for op in session.graph.get_operations()])
        engine.finalize()
    return result


def main() -> None:
    models = {"linear": linear, "conformer": conformer}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(models), default=list(models))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    arguments = parser.parse_args()
    start_returnn()
    for name, mode in itertools.product(arguments.models, arguments.modes):
        print(f"{name:<12}{mode:<12}{run(models[name](), mode).peak_bytes / 2**20:8.1f} MiB", flush=True)


if __name__ == "__main__":
    main()
