"""Reading and checking configs."""

import copy
import json
import sys

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gradcheckpoint import ConfigError
from gradcheckpoint.network import build, load
from gradcheckpoint.network.common_options import COMMON
from gradcheckpoint.network.registry import CLASSES

EXTERN_DATA = {"data": {"dim": 4}, "classes": {"dim": 3, "sparse": True}}
OUTPUT = {"class": "softmax", "from": "ff", "loss": "ce"}
LINEAR = {"class": "linear", "n_out": 4}
CONFIG = {"extern_data": EXTERN_DATA, "param_dropout": 0.1, "network": {"ff": LINEAR, "output": OUTPUT}}
CONV = {"class": "conv", "n_out": 4, "filter_size": [3], "padding": "same"}


def with_layer(entries, **others):
    pool = {"class": "pool", "mode": "max", "pool_size": [2]}
    layers = {"first": LINEAR, "wide": {**LINEAR, "n_out": 5}, "short": pool, "ff": entries, "output": OUTPUT, **others}
    return {"extern_data": EXTERN_DATA, "network": layers}


def chain(length):
    layers = {f"l{i}": {**LINEAR, "from": f"l{i - 1}" if i else "data"} for i in reversed(range(length))}
    return {"extern_data": EXTERN_DATA, "network": {**layers, "output": {**OUTPUT, "from": f"l{length - 1}"}}}


def error_of(source):
    with pytest.raises(ConfigError) as caught:
        build(source)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ({"class": "liner"}, "Did you mean 'linear'?"),
        ({"class": "LINEAR"}, "Did you mean 'linear'?"),
        ({"n_out": 3}, "'class' is missing"),
        ([], "must be a dict"),
        ({**LINEAR, "n_ot": 3}, "Did you mean 'n_out'?"),
        ({**LINEAR, "param_variation_noise": 0.1}, "Did you mean 'param_variational_noise'?"),
        ({**LINEAR, "activation": "tahn"}, "Did you mean 'tanh'?"),
        ({**LINEAR, "from": "frist"}, "Did you mean 'first'?"),
        ({**LINEAR, "from": "data:clases"}, "Did you mean 'data:classes'?"),
        ({**LINEAR, "from": "base:first"}, "a 'base:' too many"),
        ({**LINEAR, "from": []}, "'from' is empty"),
        ({**LINEAR, "loss": "ce", "target": "class"}, "Did you mean 'classes'?"),
        ({**LINEAR, "loss": "ce"}, "its target 'classes' has 3"),
        ({**LINEAR, "loss_scale": 2}, "no 'loss'"),
        ({"class": "linear"}, "'n_out' is missing"),
        ({**LINEAR, "n_out": "4"}, "must be an integer, not '4'"),
        ({**LINEAR, "n_out": True}, "must be an integer"),
        ({**LINEAR, "n_out": 10**5000}, "must be from 1 to"),
        ({**LINEAR, "param_dropout": 1}, "less than 1"),
        ({**LINEAR, "param_variational_noise": -0.1}, "must not be negative"),
        ({**LINEAR, "param_variational_noise": float("nan")}, "finite"),
        ({**LINEAR, "gradient_checkpoint": "auto"}, "true or false"),
        ({**LINEAR, "forward_weights_init": "random_normal(stdev=1)"}, "Did you mean 'stddev'?"),
        ({**LINEAR, "forward_weights_init": "print(open('x'))"}, "literal keyword arguments"),
        ({**LINEAR, "reuse_params": "wide"}, "shape (4, 4)"),
        ({**LINEAR, "reuse_params": {"map": {"W": "first"}}}, "where 'b' comes from"),
        ({**LINEAR, "reuse_params": {"map": {"V": "first"}, "auto_create_missing": True}}, "'V', which is no"),
        ({**CONV, "reuse_params": "short"}, "no parameter 'W'"),
        ({**CONV, "groups": 3}, "must divide"),
        ({**CONV, "filter_size": [3, 3]}, "over time only"),
        ({**CONV, "from": "data:classes"}, "sparse"),
        ({"class": "gating", "from": "wide"}, "5 features"),
        ({"class": "layer_norm", "n_out": 7}, "4 features"),
        ({"class": "self_attention", "n_out": 4, "num_heads": 3, "total_key_dim": 6}, "must divide"),
        ({"class": "combine", "kind": "add", "from": ["first", "wide"]}, "[4, 5]"),
        ({"class": "combine", "kind": "add", "from": ["first", "short"]}, "ceil((T - 1) / 2)"),
        ({"class": "combine", "kind": "add", "dropout": 0.1}, "takes no 'dropout'"),
        ({"class": "eval", "eval": "source(1)"}, "the last in 'from' is source(0)"),
        ({"class": "eval", "eval": "source(0) + print(1)"}, "not 'print(1)'"),
        ({"class": "subnetwork", "subnetwork": {"a": LINEAR}}, "no layer 'output'"),
    ],
)
def test_a_bad_layer_is_named_with_its_fault(entries, expected):
    message = error_of(with_layer(entries))
    assert message.startswith("layer 'ff': ")
    assert expected in message


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"param_dropuot": 0.1}, "Did you mean 'param_dropout'?"),
        ({"gradient_checkpoint": 0.5}, "'gradient_checkpoint' must be true, false or a memory value"),
        ({"extern_data": None}, "'extern_data' is missing"),
        ({"extern_data": {"data": {"dim": 4, "shape": [4]}}}, "extern_data 'data': 'shape' must be [None, 4]"),
        ({"network": {"ff": LINEAR}}, "no layer named 'output'"),
        ({"network": {"a b": LINEAR}}, "layer 'a b': a name has"),
        ({"network": {"data": LINEAR}}, "the name of the input"),
    ],
)
def test_a_bad_top_level(change, expected):
    assert expected in error_of({**CONFIG, **change})


@pytest.mark.parametrize(("value", "expected"), [(True, "auto"), ("min", "min"), ("50%", "50%"), (10**9, 10**9)])
def test_the_top_level_setting_becomes_the_memory_option(value, expected):
    assert build({**CONFIG, "gradient_checkpoint": value}).options == {"memory": expected}


def test_false_at_the_top_level_follows_the_scopes():
    assert build({**CONFIG, "gradient_checkpoint": False}).options == {}


@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        (lambda network: network.minimize(tf.compat.v1.train.AdamOptimizer), "takes a v1 optimizer"),
        (lambda network: network.minimize("adam"), "takes a v1 optimizer"),
        (lambda network: network.shapes(8, "200"), "'time' must be an integer"),
        (lambda network: network.random_feed(-1, 5), "'batch' must be from 0"),
        (lambda network: network.feed(np.ones((2, 3, 4)), training=True), "data must be a dict"),
        (lambda network: network.feed({}, np.array([3, 3]), training=True), "lengths must be a dict"),
        (lambda network: network.feed({"data": np.ones(4)}, training=True), "batch x time"),
        (lambda network: network.feed({"classes": [[1], [1, 2]]}, training=True), "Pad sequences"),
        (lambda network: build(CONFIG, seed="1"), "seed must be an integer"),
    ],
)
def test_a_wrong_argument_is_named(mistake, expected):
    with pytest.raises(ConfigError, match=expected):
        mistake(build(with_layer(LINEAR)))


def test_a_cycle_is_listed():
    assert "ff -> output -> ff" in error_of(with_layer({**LINEAR, "from": "output"}))


def test_a_long_cycle_gives_a_short_message():
    config = chain(3000)
    config["network"]["l0"]["from"] = "l2999"
    assert len(error_of(config)) < 250


def test_a_subnetwork_that_holds_itself_is_refused():
    layers = {}
    layers["output"] = {"class": "subnetwork", "subnetwork": layers}
    assert "nested more than" in error_of({**CONFIG, "network": layers})


def test_only_a_scope_must_be_computable_in_one_go():
    block = {"class": "subnetwork", "subnetwork": {"a": LINEAR, "output": {**LINEAR, "from": "base:between"}}}
    between = {**LINEAR, "from": "ff/a"}
    assert "ff/output" in build(with_layer(block, between=between)).layers
    assert "cannot be one scope" in error_of(with_layer({**block, "gradient_checkpoint": True}, between=between))


def test_loading_leaves_the_dict_alone():
    config = copy.deepcopy(CONFIG)
    load(config)
    assert config == CONFIG


def test_checking_takes_linear_work():
    def calls(config):
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            load(config)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(chain(2000)) < 10.5 * calls(chain(200))
    assert len(load(chain(50_000)).layers) == 50_001


PYTHON = "# Größe\n" + "".join(f"{key} = {value!r}\n" for key, value in CONFIG.items()) + "learning_rate = 0.1\n"


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.json", json.dumps(CONFIG, indent=1), "utf-8"),
        ("a.JSON", json.dumps(CONFIG, indent=1), "utf-8-sig"),
        ("a.json", json.dumps(CONFIG, indent=1), "utf-16"),
        ("a.py", PYTHON, "utf-8"),
        ("a.config", PYTHON, "utf-8-sig"),
    ],
)
def test_a_file_means_the_same_as_the_dict(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert load(tmp_path / name) == load(CONFIG)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", None, "No such file"),
        ("a.yaml", b"", "ends in .json, .py or .config"),
        ("a.json", b'{\n"network": }', "line 2, at '}'"),
        ("a.json", b'{"net', "Unterminated string"),
        ("a.json", b"", "the file ends early"),
        ("a.json", b'{"\xe9": 1}', "can't decode"),
        ("a.json", b'{"network": {"a": {}, "a": {}}}', "'a' appears twice"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.json", b"[]", "must be a dict"),
        ("a.py", b"network = {\n", "SyntaxError"),
        ("a.py", b"\nnetwork = undefined\n", "line 2: NameError"),
        ("a.py", b"raise SystemExit(0)", "SystemExit"),
        ("a.py", b"network = {}", "'extern_data' is missing"),
        ("a.py", PYTHON.encode() + b"gradient_checkpointing = True", "Did you mean 'gradient_checkpoint'?"),
        ("a.py", PYTHON.encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, expected):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    message = error_of(tmp_path / name)
    assert message.startswith(str(tmp_path / name))
    assert not message.endswith(" at")
    assert expected in message


KEYS = sorted(
    {*COMMON, *(key for entry in CLASSES.values() for key in entry.checks), *CONFIG, "subnetwork", "map", "*"}
)
WORDS = [*CLASSES, "subnetwork", "data", "data:classes", "base:first", "ff", "first", "short", "output", "ce", "valid"]
FORMULAS = ["source(0) ** -1", "source(0", "orthogonal(gain=2)", "zeros(**{})", "variance_scaling(scale=0)", "\0"]
VALUES = st.recursive(
    st.one_of(
        st.sampled_from([None, True, False, 10**400, *WORDS, *FORMULAS]), st.integers(-1, 4), st.floats(), st.text()
    ),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from([*KEYS, *WORDS, 1]), inner, max_size=3),
    max_leaves=4,
)
VALID_LAYERS = [
    LINEAR,
    CONV,
    {"class": "batch_norm"},
    {"class": "eval", "eval": "source(0)"},
    {"class": "pool", "mode": "avg", "pool_size": 2},
    {"class": "self_attention", "n_out": 4, "num_heads": 2, "total_key_dim": 2},
    {"class": "subnetwork", "subnetwork": {"output": LINEAR}},
]


@settings(max_examples=400, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_any_change_to_a_config_builds_or_raises_config_error(data):
    layer = copy.deepcopy(data.draw(st.sampled_from(VALID_LAYERS)))
    config = copy.deepcopy(with_layer(LINEAR))
    config["network"]["ff"] = layer
    own_keys = [*COMMON, *layer, *(CLASSES[layer["class"]].checks if layer["class"] in CLASSES else ())]
    places = [
        *[(layer, own_keys)] * 4,
        (config, [*CONFIG, "gradient_checkpoint"]),
        (config["network"], [*WORDS, 1, ""]),
        (config["extern_data"], ["data", 1]),
        (config["extern_data"]["data"], ["dim", "sparse", "shape"]),
    ]
    place, keys = data.draw(st.sampled_from(places))
    place[data.draw(st.sampled_from(keys))] = data.draw(VALUES)
    try:
        assert build(config, scopes=False).training.dtype.is_bool
    except ConfigError as error:
        assert "\n" not in str(error)
