"""What a built network computes. ``test_network_returnn.py`` checks each layer's maths."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

import gradcheckpoint
from gradcheckpoint import ConfigError
from gradcheckpoint.network import build, register_layer, registry
from tests.allocator import peak_of

WIDTH = 64
ONES = {"class": "linear", "n_out": WIDTH, "forward_weights_init": 1, "is_output_layer": True}
# Row 0 of a linear layer's output is its bias, and the other rows are its weights plus the bias.
PROBE = np.eye(WIDTH + 1, WIDTH, k=-1, dtype=np.float32)[np.newaxis]


def config(network, **top_level):
    return {
        "extern_data": {"data": {"dim": WIDTH}, "classes": {"dim": 5, "sparse": True}},
        "network": network,
        **top_level,
    }


@contextlib.contextmanager
def session_of(network):
    with tf.compat.v1.Session(graph=network.graph) as session:
        session.run(tf.compat.v1.global_variables_initializer())
        yield session


def seen_parameters(network, *, training=True, steps=1):
    """For each step, the weights and bias that each linear layer used."""
    with session_of(network) as session:
        fetches = {name: frames.value[0] for name, frames in network.layers.items()}
        results = [session.run(fetches, network.feed({"data": PROBE}, training=training)) for _ in range(steps)]
    return [{name: (rows[1:] - rows[0], rows[0]) for name, rows in result.items()} for result in results]


def test_noise_and_weight_dropout_both_apply_and_are_drawn_each_step():
    network = build(config({"a": ONES}, param_variational_noise=0.05, param_dropout=0.2), seed=1)
    first, second = seen_parameters(network, steps=2)
    weights, bias = first["a"]
    kept = weights[np.abs(weights) > 1e-4]
    assert kept.size / weights.size == pytest.approx(0.8, abs=0.03)
    assert kept.mean() == pytest.approx(1 / 0.8, abs=0.01)
    assert kept.std() == pytest.approx(0.05 / 0.8, rel=0.1)
    assert bias.std() > 0.02
    assert (bias == 0).any()
    assert np.abs(weights - second["a"][0]).max() > 1


def test_layers_draw_different_numbers_in_a_seeded_graph():
    seen = seen_parameters(build(config({"a": ONES, "b": ONES}, param_dropout=0.5), seed=1))[0]
    assert (seen["a"][0] == seen["b"][0]).mean() == pytest.approx(0.5, abs=0.05)


def test_nothing_is_perturbed_outside_training():
    network = build(config({"a": {**ONES, "dropout": 0.5}}, param_variational_noise=0.05, param_dropout=0.2))
    weights, bias = seen_parameters(network, training=False)[0]["a"]
    assert (weights == 1).all()
    assert (bias == 0).all()


def test_the_nearest_setting_wins_even_if_it_is_zero():
    inner = {"output": ONES, "own": {**ONES, "param_dropout": 0.5}}
    layers = {
        "top": ONES,
        "zero": {**ONES, "param_dropout": 0},
        "block": {"class": "subnetwork", "subnetwork": inner, "param_dropout": 0},
    }
    seen = seen_parameters(build(config(layers, param_dropout=0.2), seed=1))[0]
    dropped = {name: (seen[name][0] == 0).mean() for name in ("top", "zero", "block/output", "block/own")}
    assert dropped == pytest.approx({"top": 0.2, "zero": 0, "block/output": 0, "block/own": 0.5}, abs=0.03)


def test_min_ndim_spares_the_bias():
    network = build(config({"a": {**ONES, "bias_init": 1}}, param_dropout=0.5, param_dropout_min_ndim=2))
    weights, bias = seen_parameters(network)[0]["a"]
    assert (bias == 1).all()
    assert set(np.unique(weights)) == {0, 2}


def test_a_shared_parameter_is_drawn_once_a_step():
    layers = {
        "a": {**ONES, "param_dropout": 0.5},
        "b": {**ONES, "reuse_params": "a"},
        "c": {**ONES, "reuse_params": {"reuse_layer": "b"}, "param_dropout": 0.5},
        "clean": {**ONES, "reuse_params": "a", "param_dropout": 0},
    }
    network = build(config(layers))
    seen = seen_parameters(network)[0]
    assert list(network.variables) == ["a/W", "a/b"]
    assert set(np.unique(seen["a"][0])) == {0, 2}
    np.testing.assert_array_equal(seen["a"][0], seen["b"][0])
    np.testing.assert_array_equal(seen["a"][0], seen["c"][0])
    assert (seen["clean"][0] == 1).all()


def test_a_subnetwork_reuses_another_layer_by_layer():
    block = {"class": "subnetwork", "subnetwork": {"n": {"class": "layer_norm"}, "output": {**ONES, "from": "n"}}}
    network = build(config({"_a": block, "output": {**block, "from": "_a", "reuse_params": "_a"}}))
    assert set(network.variables) == {"_a/n/scale", "_a/n/bias", "_a/output/W", "_a/output/b"}


@pytest.mark.parametrize(
    ("noise_shape", "varies"),
    [
        (None, [False, False, True]),
        ({"*": None}, [True] * 3),
        ({"B": None}, [True, False, True]),
        ([1, None, 1], [False, True, False]),
    ],
)
def test_the_dropout_mask_varies_along_the_named_axes(noise_shape, varies):
    network = build(
        config({"output": {"class": "dropout", "dropout": 0.5, "dropout_noise_shape": noise_shape}}), seed=1
    )
    with session_of(network) as session:
        mask = session.run(
            network.layers["output"].value, network.feed({"data": np.ones((9, 20, WIDTH))}, training=True)
        )
    assert set(np.unique(mask)) == {0, 2}
    assert [bool(np.ptp(mask, axis=axis).any()) for axis in range(3)] == varies


def test_an_initializer_takes_arguments():
    init = "variance_scaling_initializer(mode='fan_in', distribution='uniform', scale=0.25)"
    weights, _ = seen_parameters(build(config({"a": {**ONES, "forward_weights_init": init}}), seed=1))[0]["a"]
    assert weights.std() == pytest.approx((0.25 / WIDTH) ** 0.5, rel=0.05)


MIXED = {
    "conv": {"class": "conv", "n_out": 8, "filter_size": [3], "padding": "same", "groups": 2, "use_time_mask": True},
    "pool": {
        "class": "pool",
        "from": "conv",
        "mode": "max",
        "pool_size": [2],
        "padding": "same",
        "use_time_mask": True,
    },
    "norm": {"class": "batch_norm", "from": "pool"},
    "attention": {"class": "self_attention", "from": "norm", "n_out": 4, "num_heads": 2, "total_key_dim": 4},
    "lstm": {"class": "rec", "from": "attention", "n_out": 4, "direction": -1},
    "output": {"class": "softmax", "from": "lstm", "loss": "ce"},
}


def test_padding_changes_neither_the_loss_nor_the_gradients():
    network = build(config(MIXED), seed=1)
    random = np.random.default_rng(0)
    data, classes = random.standard_normal((3, 12, WIDTH)), random.integers(5, size=(3, 6))
    lengths = {"data": [8, 5, 0]}
    classes[1, 3:] = -1
    with network.graph.as_default():
        fetches = [network.loss, *tf.gradients(network.loss, tf.compat.v1.trainable_variables())]
    with session_of(network) as session:
        tight = session.run(
            fetches, network.feed({"data": data[:, :8], "classes": classes[:, :4]}, lengths, training=True)
        )
        data[1, 5:] = 100
        padded = session.run(fetches, network.feed({"data": data, "classes": classes}, lengths, training=True))
    for first, second in zip(tight, padded):
        np.testing.assert_allclose(first, second, atol=1e-4, equal_nan=False)


def test_training_lowers_the_loss_and_moves_the_running_averages():
    network = build(config(MIXED), seed=1)
    train_op = network.minimize(tf.compat.v1.train.AdamOptimizer(0.02))
    feed = network.random_feed(batch=2, time=9)
    with session_of(network) as session:
        losses = [session.run([network.loss, train_op], feed)[0] for _ in range(20)]
        assert session.run(network.variables["norm/batch_norm/v2_mean"]).all()
    assert losses[-1] < 0.7 * losses[0]


def test_shapes_follow_the_windows():
    layers = {
        "a": {"class": "conv", "n_out": 2, "filter_size": [4], "padding": "valid", "strides": 2},
        "b": {"class": "pool", "from": "a", "mode": "avg", "pool_size": [3]},
        "output": {"class": "softmax", "from": "b", "loss": "ce"},
    }
    network = build(config(layers))
    with session_of(network) as session:
        for time in range(8, 21):
            output = session.run(network.layers["output"].value, network.random_feed(2, time))
            assert network.shapes(2, time)[network.inputs["classes"].value] == output.shape[:2]
    with pytest.raises(ConfigError, match="layer 'b' has no output for 7 frames: the network needs 8 or more"):
        network.shapes(2, 7)


@pytest.mark.parametrize("output", [ONES, {"class": "copy", "loss": "mse", "target": "data"}])
def test_there_must_be_something_to_train(output):
    with pytest.raises(ConfigError, match="nothing to train"):
        build(config({"output": output})).minimize(tf.compat.v1.train.AdamOptimizer())


@pytest.fixture
def restored_classes():
    before = dict(registry.CLASSES)
    yield
    registry.CLASSES.clear()
    registry.CLASSES.update(before)


def test_a_registered_class_gets_options_checks_and_weight_dropout(restored_classes):
    @register_layer("scale", factor=float)
    def scale(layer, *, factor):
        return factor * layer.parameter("gain", [layer.input.dim], 1.0) * layer.input.value

    network = build(config({"output": {"class": "scale", "factor": 3, "param_dropout": 0.5}}))
    with session_of(network) as session:
        output = session.run(
            network.layers["output"].value, network.feed({"data": np.ones((1, 1, WIDTH))}, training=True)
        )
    assert set(np.unique(output)) == {0, 6}
    with pytest.raises(ConfigError, match="Did you mean 'factor'"):
        build(config({"output": {"class": "scale", "factr": 3}}))


def test_a_class_that_cannot_work_is_refused(restored_classes):
    with pytest.raises(ConfigError, match="built-in"):
        register_layer("linear")(lambda layer: layer.input)
    with pytest.raises(ConfigError, match="every layer has the option 'dropout'"):
        register_layer("mine")(lambda layer, *, dropout: layer.input)
    register_layer("mine")(lambda layer: tf.reduce_sum(layer.input.value, axis=1))
    with pytest.raises(ConfigError, match="layer 'output': its output must be float32, batch x time"):
        build(config({"output": {"class": "mine"}}))


def test_a_chain_of_5000_layers_builds():
    layers = {f"l{i}": {"class": "activation", "activation": "tanh", "from": f"l{i + 1}"} for i in range(5000)}
    network = build(config({**layers, "l5000": ONES, "output": {"class": "copy", "from": "l0"}}))
    assert sum(op.type == "Tanh" for op in network.graph.get_operations()) == 5000


def blocks(**second_layer):
    inner = {
        f"l{i}": {"class": "linear", "from": f"l{i - 1}" if i else "data", "n_out": WIDTH, "activation": "tanh"}
        for i in range(5)
    }
    inner["l1"].update(second_layer)
    inner["output"] = {"class": "copy", "from": "l4"}
    block = {"class": "subnetwork", "subnetwork": inner, "gradient_checkpoint": True}
    layers = {f"b{i}": {**block, "from": f"b{i - 1}" if i else "data"} for i in range(5)}
    return config({**layers, "output": {"class": "softmax", "from": "b4", "loss": "ce"}})


def rewritten(source, batch, time):
    network = build(source)
    train_op = network.minimize(tf.compat.v1.train.GradientDescentOptimizer(0.0))
    gradcheckpoint.rewrite(network.loss, train_op, shapes=network.shapes(batch, time), **network.options)
    return network, train_op


@pytest.mark.allocator
def test_marked_subnetworks_save_memory():
    def peak(network, train_op):
        feed = network.random_feed(16, 256)
        with session_of(network) as session:
            return peak_of(lambda: session.run(train_op, feed))

    plain = build(blocks(), scopes=False)
    plain_peak = peak(plain, plain.minimize(tf.compat.v1.train.GradientDescentOptimizer(0.0)))
    assert peak(*rewritten(blocks(), 16, 256)) < 0.6 * plain_peak


def test_false_inside_a_marked_subnetwork_is_not_recomputed():
    graph = rewritten(blocks(gradient_checkpoint=False), 2, 2)[0].graph
    names = [op.name for op in graph.get_operations() if op.type == "Tanh"]
    assert sum("b2/l1/" in name for name in names) == 1
    assert sum("b2/l2/" in name for name in names) == 2
