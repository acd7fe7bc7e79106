"""Our builder and RETURNN compute the same from the same dict and weights."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from gradcheckpoint.network import build, layers
from gradcheckpoint.network.activations import ACTIVATIONS
from gradcheckpoint.network.registry import CLASSES
from tests.dependencies import needs

pytestmark = needs("returnn", hint="install the extra 'returnn'")


def layer(kind, source="data", /, **options):
    return {"class": kind, "from": source, "is_output_layer": True, **options}


def conv(**options):
    return layer("conv", **{"n_out": 12, "filter_size": [3], "padding": "same", **options})


INNER = {
    "ff": {"class": "linear", "from": "data", "n_out": 6, "activation": "tanh"},
    "deeper": {
        "class": "subnetwork",
        "from": "ff",
        "subnetwork": {"output": {"class": "linear", "from": ["data", "base:base:a"], "n_out": 6}},
    },
    "output": {"class": "combine", "kind": "add", "from": ["deeper", "base:b"]},
}
NETWORK = {
    "a": layer("linear", n_out=6),
    "b": layer("linear", n_out=6, activation="sigmoid", with_bias=False),
    "concat": layer("linear", ["a", "data"], n_out=3, use_transposed_weights=True),
    "embed": layer("linear", "data:classes", n_out=6),
    "tied": layer(
        "softmax", "a", n_out=5, use_transposed_weights=True, reuse_params={"map": {"W": "embed", "b": None}}
    ),
    "shared": layer("linear", "b", n_out=6, reuse_params="a"),
    "copy": layer("copy", ["a", "b"]),
    "dropout": layer("dropout", dropout=0.5),
    "gating": layer("gating", activation="tanh"),
    "gating_two": layer("gating", ["a", "b"], activation="identity", gate_activation="relu"),
    **{f"act_{name}": layer("activation", activation=name) for name in ACTIVATIONS},
    **{
        f"combine_{kind}": layer("combine", ["a", "b"], kind=kind)
        for kind in ("add", "sub", "mul", "truediv", "maximum", "minimum")
    },
    "average": layer("combine", ["a", "b", "data"], kind="average", with_bias=True, activation="tanh"),
    "eval": layer("eval", ["a", "b"], eval="-source(0) / 3 + 0.5 * (source(1) - 1) ** 2"),
    "layer_norm": layer("layer_norm"),
    "bn_masked": layer("batch_norm", masked_time=True),
    "bn_fused": layer("batch_norm", masked_time=False, momentum=0.3, epsilon=1e-2),
    "bn_bare": layer("batch_norm", masked_time=False, use_shift=False, use_std=False),
    "attention": layer("self_attention", n_out=6, num_heads=2, total_key_dim=8),
    "attention_left": layer("self_attention", n_out=4, num_heads=1, total_key_dim=3, attention_left_only=True),
    "conv": conv(activation="relu"),
    "conv_even": conv(filter_size=[4], use_time_mask=True, with_bias=False),
    "conv_strided": conv(strides=2),
    "conv_valid": conv(padding="valid", strides=3),
    "conv_dilated": conv(padding="valid", dilation_rate=2),
    "conv_grouped": conv(groups=2),
    "depthwise": conv(groups=6),
    "depthwise_strided": conv(groups=6, n_out=6, strides=2, padding="valid"),
    "depthwise_dilated": conv(groups=6, dilation_rate=2),
    "max_pool": layer("pool", mode="max", pool_size=[2]),
    "max_pool_masked": layer("pool", mode="max", pool_size=[3], strides=2, padding="same", use_time_mask=True),
    "avg_pool": layer("pool", mode="avg", pool_size=[3], padding="same"),
    "lstm": layer("rec", unit="lstm", n_out=4),
    "lstm_back": layer("rec", unit="nativelstm2", n_out=4, direction=-1),
    "block": layer("subnetwork", ["a", "data"], subnetwork=INNER),
    "from_inside": layer("copy", "block/ff"),
    "output": layer("softmax", "a", loss="ce", target="classes"),
    "ce_dense": layer("softmax", "a", loss="ce", target="vectors", loss_scale=0.3),
    "ce_unfused": layer("linear", "a", activation="sigmoid", loss="ce"),
    "mse": layer("linear", "a", loss="mse", target="vectors"),
    "mse_sparse": layer("softmax", "a", loss="mse", target="classes"),
}
CONFIG = {
    "extern_data": {"data": {"dim": 6}, "classes": {"dim": 5, "sparse": True}, "vectors": {"dim": 3}},
    "network": NETWORK,
}
LENGTHS = np.array([11, 8, 5], np.int32)


def in_returnn(request, folder):
    (folder / "request").write_bytes(pickle.dumps(request))
    script = Path(__file__).with_name("returnn_reference.py")
    done = subprocess.run([sys.executable, script, "request", "answer"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return pickle.loads((folder / "answer").read_bytes())


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    network = build(CONFIG)
    random = np.random.default_rng(0)
    weights = {
        name: random.uniform(0.5 if name.endswith("variance") else -1, 1, variable.shape).astype(np.float32)
        for name, variable in network.variables.items()
    }
    data = {
        "data": random.standard_normal((3, 11, 6), np.float32),
        "classes": random.integers(5, size=(3, 11), dtype=np.int32),
        "vectors": random.dirichlet(np.ones(3), (3, 11)).astype(np.float32),
    }
    fetches = {
        "values": {name: network.layers[name].value for name in NETWORK},
        "lengths": {name: network.layers[name].lengths for name in NETWORK},
        "loss": network.loss,
    }
    ours = {"shapes": {variable.op.name: tuple(variable.shape) for variable in network.variables.values()}}
    with tf.compat.v1.Session(graph=network.graph) as session:
        initializers = {name: variable.initializer for name, variable in network.variables.items()}
        session.run(initializers, {op.inputs[1]: weights[name] for name, op in initializers.items()})
        for training in (False, True):
            feed = network.feed(data, dict.fromkeys(data, LENGTHS), training=training)
            ours[training], _ = session.run([fetches, network.updates], feed)
        ours["variables"] = session.run(network.variables)
    request = {"config": CONFIG, "weights": weights, "data": data, "lengths": LENGTHS}
    return ours, in_returnn(request, tmp_path_factory.mktemp("returnn"))


def without_lstms(by_name):
    return {name: value for name, value in by_name.items() if "/rec/" not in name}


def test_every_built_in_class_is_compared():
    built_in = {name for name, entry in CLASSES.items() if entry.function.__module__.startswith(layers.__name__)}
    assert {entries["class"] for entries in NETWORK.values()} == built_in | {"subnetwork"}


def test_parameters_have_the_same_names_and_shapes(results):
    ours, theirs = results
    assert without_lstms(ours["shapes"]) == without_lstms(theirs["shapes"])


@pytest.mark.parametrize("name", NETWORK)
def test_outputs_are_the_same(results, name):
    for training in [False] if name == "dropout" else [False, True]:
        ours, theirs = (result[training] for result in results)
        np.testing.assert_array_equal(ours["lengths"][name], theirs["lengths"][name])
        assert ours["values"][name].shape == theirs["values"][name].shape
        for row, other, length in zip(ours["values"][name], theirs["values"][name], ours["lengths"][name]):
            np.testing.assert_allclose(row[:length], other[:length], rtol=1e-4, atol=1e-5)


def test_the_total_loss_is_the_same(results):
    ours, theirs = results
    assert ours[True]["loss"] == pytest.approx(theirs[True]["loss"], rel=1e-5)


def test_running_averages_move_alike(results):
    ours, theirs = results
    for name, value in without_lstms(ours["variables"]).items():
        np.testing.assert_allclose(value, theirs["variables"][name], rtol=1e-4, atol=1e-6, err_msg=name)
