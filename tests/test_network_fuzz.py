"""Whatever a config or its file holds, the result is a network that trains, or a ``ConfigError`` of one line."""

import contextlib
import copy
import json

import pytest
import tensorflow as tf
from fuzzing import ANYTHING, seeded
from hypothesis import given
from hypothesis import strategies as st

import gradcheckpoint
from gradcheckpoint import ConfigError
from gradcheckpoint.network import build, load
from gradcheckpoint.network.common_options import COMMON
from gradcheckpoint.network.registry import CLASSES

pytestmark = pytest.mark.filterwarnings("ignore::gradcheckpoint.CheckpointWarning")

LINEAR = {"class": "linear", "n_out": 4}
LAYERS = [
    LINEAR,
    {"class": "softmax", "n_out": 4},
    {"class": "conv", "n_out": 4, "filter_size": 2, "padding": "valid"},
    {"class": "conv", "n_out": 4, "filter_size": 2, "padding": "same", "groups": 4},
    {"class": "pool", "mode": "max", "pool_size": 2},
    {"class": "layer_norm"},
    {"class": "batch_norm"},
    {"class": "self_attention", "n_out": 4, "num_heads": 2, "total_key_dim": 2},
    {"class": "rec", "n_out": 4},
    {"class": "activation", "activation": "relu"},
    {"class": "gating"},
    {"class": "copy"},
    {"class": "combine", "kind": "add"},
    {"class": "eval", "eval": "source(0) * 2"},
    {"class": "subnetwork", "subnetwork": {"a": LINEAR, "output": {**LINEAR, "from": "a"}}},
]
NAMES = st.sampled_from(["data", "a", "b", "a/a", "a/data", "data:classes", "base:a"])
INITIALIZERS = st.sampled_from(
    [0, 1, "orthogonal", "he_normal", "variance_scaling(scale=0)", "random_uniform(minval=2, maxval=1)", "ones(a={[]})"]
)
# Values that pass an option's own check, so that the faults left are those of options taken together.
PLAUSIBLE = {
    "from": NAMES | st.lists(NAMES, max_size=3),
    "reuse_params": NAMES | st.fixed_dictionaries({"map": st.dictionaries(st.sampled_from("Wb"), st.none() | NAMES)}),
    "loss": st.sampled_from(["ce", "mse"]),
    "target": st.sampled_from(["data", "classes"]),
    "padding": st.sampled_from(["same", "valid"]),
    "mode": st.sampled_from(["max", "avg"]),
    "direction": st.just(-1),
    "eval": st.sampled_from(["source(0) / 0", "-source(1)", "source(0) ** source(0)", "source(0) + 1 / 0"]),
    "dropout_noise_shape": st.sampled_from([{"*": None}, {"B": None, "F": 1}, [1, 1, 1]]),
    **dict.fromkeys(["dropout", "param_dropout", "attention_dropout"], st.sampled_from([0, 0.5, 1e-50, 1 - 1e-12])),
    "param_variational_noise": st.sampled_from([0.1, 1e-50]),
    **dict.fromkeys(["forward_weights_init", "recurrent_weights_init", "bias_init", "gamma_init"], INITIALIZERS),
    **dict.fromkeys(
        ["gradient_checkpoint", "is_output_layer", "with_bias", "use_time_mask", "masked_time", "use_std"],
        st.booleans(),
    ),
}
SIZES = ["n_out", "filter_size", "pool_size", "strides", "dilation_rate", "groups", "num_heads", "total_key_dim"]


def config_of(**layers):
    output = {"class": "softmax", "from": list(layers)[-1], "loss": "ce"}
    extern_data = {"data": {"dim": 4}, "classes": {"dim": 4, "sparse": True}}
    return copy.deepcopy({"extern_data": extern_data, "network": {**layers, "output": output}})


@st.composite
def plausible_configs(draw, sizes):
    values = {**PLAUSIBLE, **dict.fromkeys(SIZES, st.sampled_from(sizes)), "groups": st.sampled_from([1, 2, 4])}
    layers = {}
    for name, source in zip("abc", ["data", "a", "b"][: draw(st.integers(1, 3))]):
        layer = layers[name] = {**draw(st.sampled_from(LAYERS)), "from": source}
        own = CLASSES[layer["class"]].checks if layer["class"] in CLASSES else ()
        for key in draw(st.lists(st.sampled_from([k for k in (*own, *own, *COMMON) if k in values]), max_size=3)):
            layer[key] = draw(values[key])
    return config_of(**layers)


@contextlib.contextmanager
def only_config_errors():
    try:
        yield
    except ConfigError as error:
        assert "\n" not in str(error) and len(str(error)) < 2000


@seeded(15)
@given(plausible_configs([1, 2, 3, 4]), st.sampled_from([None, "auto"]), st.sampled_from([1, 9]))
def test_a_config_that_builds_can_be_rewritten_and_trained(config, memory, time):
    with only_config_errors():
        network = build(config, seed=1)
        feed = network.random_feed(2, time)
        train_op = network.minimize(tf.compat.v1.train.GradientDescentOptimizer(0.1))
        gradcheckpoint.rewrite(network.loss, train_op, memory=memory, shapes=network.shapes(2, time))
        with tf.compat.v1.Session(graph=network.graph) as session:
            session.run(tf.compat.v1.global_variables_initializer())
            assert session.run([network.loss, train_op], feed)[0].shape == ()


@seeded(20)
@given(plausible_configs([4, 2**24]), st.sampled_from([4, 2**24]))
def test_the_largest_sizes(config, dim):
    config["extern_data"]["data"]["dim"] = dim
    with only_config_errors():
        assert build(config).loss.shape == ()


def places(value):
    """Every dict and list in ``value``, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


FULL = {
    **config_of(
        a={**LAYERS[2], "filter_size": [2], "dropout": 0.1, "dropout_noise_shape": {"*": None}, "bias_init": 0.5},
        b={**LAYERS[-1], "from": ["a"], "gradient_checkpoint": True},
        c={**LINEAR, "from": "b", "reuse_params": {"map": {"W": {"reuse_layer": "b/a"}, "b": None}}},
        d={"class": "eval", "eval": "source(0) * 2", "from": "c"},
    ),
    "gradient_checkpoint": "50%",
    "param_variational_noise": 0.1,
}
FULL["extern_data"]["data"]["shape"] = [None, 4]


@seeded(200)
@given(st.integers(0, len(list(places(FULL))) - 1), ANYTHING, st.booleans())
def test_any_python_value_in_any_place(index, value, as_key):
    config = json.loads(json.dumps(FULL))
    holder, key = list(places(config))[index]
    if as_key and isinstance(holder, dict) and isinstance(value, (str, bytes, int, float, complex)):
        holder[value] = holder.pop(key)
    else:
        holder[key] = value
    with only_config_errors():
        assert load(config).layers


TEXTS = {
    "a.json": json.dumps(FULL, indent=1).encode(),
    "a.py": "".join(f"{key} = {value!r}\n" for key, value in FULL.items()).encode(),
}
# No piece spells a name that a Python config could call.
PIECES = st.sampled_from(
    [
        *(bytes([byte]) for byte in b"\"'{}[](),:#\\\n\r\t\0 -.09\xe9\xff"),
        *(b"", b"\xef\xbb\xbf", b"\\ud800", b"NaN", b"1e999", b"null", b"9" * 5000, b"[" * 5000, b"-" * 5000),
    ]
)


@seeded(200)
@given(
    st.sampled_from(list(TEXTS)),
    st.lists(st.tuples(st.integers(0, 10_000), st.sampled_from([0, 1, 1, 5, 10_000]), PIECES), min_size=1, max_size=2),
)
@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
def test_any_damage_to_a_file(tmp_path, name, edits):
    text = bytearray(TEXTS[name])
    for start, length, piece in edits:
        start %= len(text) + 1
        text[start : start + length] = piece
    (tmp_path / name).write_bytes(text)
    with only_config_errors():
        assert load(tmp_path / name).layers


def test_the_config_that_is_damaged_is_sound():
    assert list(build(FULL).variables)[-1] == "output/b"
