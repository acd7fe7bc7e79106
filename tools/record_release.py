"""Record a release's public names, and files that it writes, for tests/test_releases.py to hold later releases to.

    python tools/record_release.py tests/data/releases/VERSION

It records the gradcheckpoint that is installed, or that PYTHONPATH names. It needs Keras 3 and the extra "hosts".
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import gradcheckpoint
from gradcheckpoint import cli, network
from gradcheckpoint.network.common_options import COMMON
from gradcheckpoint.network.registry import CLASSES

v1 = tf.compat.v1

# RETURNN comes last, as importing it turns off eager mode.
MODULES = ("", ".network", ".hosts.keras", ".hosts.estimator", ".hosts.memory_saving_gradients", ".hosts.returnn")
MEASURE = ("enable_statistics", "default_device", "peak_bytes", "step_seconds")

CONFIG = {
    "extern_data": {"data": {"dim": 6}, "classes": {"dim": 5, "sparse": True}},
    "gradient_checkpoint": "auto",
    "param_variational_noise": 0.05,
    "network": {
        "conv": {"class": "conv", "n_out": 8, "filter_size": [3], "padding": "same", "activation": "swish"},
        "norm": {"class": "layer_norm", "from": "conv"},
        "attention": {"class": "self_attention", "from": "norm", "n_out": 8, "num_heads": 2, "total_key_dim": 8},
        "sum": {"class": "combine", "kind": "add", "from": ["conv", "attention"]},
        "lstm": {"class": "rec", "from": "sum", "n_out": 4, "direction": -1},
        "ff": {"class": "linear", "from": "lstm", "n_out": 8, "param_dropout": 0.1, "gradient_checkpoint": True},
        "output": {"class": "softmax", "from": "ff", "loss": "ce", "dropout": 0.1},
    },
}


def _arguments(function: Any) -> list[list[str | None]]:
    """Return the name, the kind and the default of each argument."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def _help(*command: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        cli.main([*command, "--help"])
    return text.getvalue()


def surface() -> dict[str, Any]:
    """Return the arguments of each public function, and the members of each class, command and kind of layer."""
    measure = importlib.import_module("gradcheckpoint.measure")
    public = {f"gradcheckpoint.measure.{name}": getattr(measure, name) for name in MEASURE}
    for suffix in MODULES:
        module = importlib.import_module(f"gradcheckpoint{suffix}")
        public.update({f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__})
    functions, members = {}, {}
    for path, value in public.items():
        if not inspect.isclass(value):
            functions[path] = _arguments(value)
            continue
        own = {name: getattr(value, name) for name in vars(value) if not name.startswith("_")}
        functions.update({f"{path}.{name}": _arguments(each) for name, each in own.items() if inspect.isfunction(each)})
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        members[path] = sorted({*own, *fields, *(f"is a {base.__name__}" for base in value.__mro__[1:])})
    for command in cli.COMMANDS:
        members[f"the command {command}"] = sorted(set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", _help(command))))
    for name, layer in CLASSES.items():
        members[f"the layer class {name}"] = sorted({*layer.checks, *COMMON})
    return {"functions": functions, "members": members}


def loss_with_fixed_weights(config: Any) -> float:
    """Return a network's loss outside training, with weights and a batch that depend on no random generator."""

    def waves(*shape: int) -> np.ndarray:
        return np.sin(np.arange(1, 1 + np.prod(shape))).reshape(shape)

    built = network.build(config)
    with v1.Session(graph=built.graph) as session:
        for variable in built.variables.values():
            session.run(variable.initializer, {variable.initializer.inputs[1]: waves(*variable.shape)})
        batch = {"data": waves(2, 7, 6), "classes": np.arange(14).reshape(2, 7) % 5}
        return float(session.run(built.loss, built.feed(batch, training=False)))


def write_graphs(folder: Path) -> None:
    """Write a seeded graph with scopes and dropout, before and after a rewrite, and the report of that rewrite."""
    with tf.Graph().as_default():
        v1.set_random_seed(1)
        h = v1.placeholder(tf.float32, [256, 16], "x")
        kernels = [v1.get_variable(f"w{number}", [16, 16]) for number in range(6)]
        for number in range(3):
            with gradcheckpoint.scope("block"):
                h = tf.nn.dropout(tf.tanh(h @ kernels[2 * number]), 0.1)
                with gradcheckpoint.exclude_scope() if number == 1 else contextlib.nullcontext():
                    h = tf.tanh(h @ kernels[2 * number + 1])
        loss = tf.reduce_mean(tf.square(h), name="loss")
        gradients = tf.gradients(loss, kernels)
        v1.add_to_collection("losses", loss)
        v1.get_collection_ref("gradients").extend(gradients)
        # Without default attributes, an older TensorFlow reads the files too.
        v1.train.export_meta_graph(str(folder / "marked.meta"), strip_default_attrs=True)
        report = gradcheckpoint.rewrite(loss, gradients)
        v1.train.export_meta_graph(str(folder / "rewritten.meta"), strip_default_attrs=True)
    (folder / "report.json").write_text(report.to_json())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a folder that does not exist yet")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists. What a release wrote is never written again")
    folder.mkdir(parents=True)
    write_graphs(folder)
    (folder / "network.json").write_text(json.dumps(CONFIG, indent=1))
    recorded = {"version": gradcheckpoint.__version__, "network_loss": loss_with_fixed_weights(CONFIG), **surface()}
    (folder / "release.json").write_text(json.dumps(recorded, indent=1))


if __name__ == "__main__":
    main()
