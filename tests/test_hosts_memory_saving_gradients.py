import collections

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from example_modules import import_example
from support import BOTH, assert_close, data, settings
from tensorflow.python.ops import gradients as optimizers_gradients

from gradcheckpoint import ConfigError
from gradcheckpoint.hosts import memory_saving_gradients as host

PATCHES = [host.gradients_speed, host.gradients_collection, host.gradients_memory]


@pytest.fixture
def graph():
    with tf.Graph().as_default() as graph:
        yield graph


def network(activation=tf.tanh):
    """Nine layers, with every third in the collection."""
    rng = np.random.default_rng(0)
    h = tf.Variable(rng.normal(size=[4096, 16]), dtype=tf.float32, trainable=False)
    for index in range(9):
        h = activation(tf.sin(h @ tf.Variable(rng.normal(size=[16, 16]) / 3, dtype=tf.float32)))
        if index % 3 == 2:
            tf.add_to_collection("checkpoints", h)
    return tf.reduce_mean(tf.square(h))


def run(fetches):
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        return session.run(fetches)


def op_counts(graph):
    return collections.Counter(op.type for op in graph.get_operations())


@pytest.mark.allocator
@pytest.mark.filterwarnings("error::gradcheckpoint.CheckpointWarning")
def test_the_example_trains_to_the_same_losses_in_less_memory(monkeypatch):
    example = import_example("patched_gradients")
    plain, plain_peak = example.train(layers=18, rows=2048, width=32, steps=3)
    for function, share in zip(PATCHES, (0.7, 0.6, 0.5)):
        monkeypatch.setattr(tf, "gradients", function)
        losses, peak = example.train(layers=18, rows=2048, width=32, steps=3)
        np.testing.assert_allclose(losses, plain, rtol=1e-5)
        assert peak < share * plain_peak, function.__name__


def test_a_list_takes_the_other_arguments_of_tf_gradients(graph):
    loss, unused = network(), tf.Variable(0.0)
    variables, checkpoints = tf.trainable_variables(), tf.get_collection("checkpoints")
    ours = host.gradients([loss], variables, [tf.constant(3.0)], [*checkpoints, loss, unused], name="mine")
    assert ours[-1] is None
    assert ours[0].name.startswith("mine/")
    assert op_counts(graph)["Sin"] > 9
    np.testing.assert_allclose(run(ours[:-1]), 3 * np.array(run(tf.gradients(loss, variables[:-1]))), atol=1e-6)


def test_speed_repeats_no_matrix_product(graph):
    host.gradients_speed(network(), tf.trainable_variables())
    assert op_counts(graph)["MatMul"] == 3 * 9
    assert op_counts(graph)["Tanh"] > 9


@pytest.mark.parametrize("function", PATCHES)
@settings(functional=BOTH, memory=[None])
def test_a_loop_between_layers_may_hold_products_and_collected_tensors(function, setting):
    def body(time, h):
        h = tf.tanh(h @ kernels[1])
        if not setting.functional:
            tf.add_to_collection("checkpoints", h)
        return time + 1, h

    with setting.graph():
        kernels = [setting.variable(8, 8) for _ in range(3)]
        h = tf.tanh(tf.sin(data(64, 8) @ kernels[0]))
        tf.add_to_collection("checkpoints", h)
        _, h = tf.while_loop(lambda time, h: time < 3, body, [0, h])
        loss = tf.reduce_sum(tf.tanh(tf.sin(h @ kernels[2])))
        plain = tf.gradients(loss, kernels)
        assert_close(run(function(loss, kernels)), run(plain))


def test_the_collection_is_that_of_the_losss_graph_and_may_serve_other_losses():
    with tf.Graph().as_default() as graph:
        network()
        loss, variables = network(), tf.trainable_variables()[9:]
    with tf.Graph().as_default():
        ours = host.gradients(loss, variables)
    with graph.as_default():
        np.testing.assert_allclose(run(ours), run(tf.gradients(loss, variables)), atol=1e-6)


@pytest.mark.parametrize("function", PATCHES)
def test_patched_under_an_optimizer_and_a_custom_gradient_that_calls_tf_gradients(function, graph, monkeypatch):
    @tf.custom_gradient
    def doubled_tanh(x):
        def gradient(dy):
            again = tf.identity(x)
            return tf.gradients(tf.tanh(again), again, 2 * dy)[0]

        return tf.tanh(x), gradient

    loss = network(doubled_tanh)
    plain = tf.gradients(loss, tf.trainable_variables())
    monkeypatch.setattr(tf, "gradients", function)
    monkeypatch.setattr(optimizers_gradients, "gradients", function)
    before = op_counts(graph)["Tanh"]
    ours = [gradient for gradient, _ in tf.train.GradientDescentOptimizer(0.1).compute_gradients(loss)]
    assert op_counts(graph)["Tanh"] > before + 9
    np.testing.assert_allclose(run(ours), run(plain), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("checkpoints", "message"),
    [
        ("fast", '"collection", "memory", "speed" or a list'),
        ("list", '"collection", "memory", "speed" or a list'),
        (None, "got None"),
        ("collection", "add_to_collection"),
        ("speed", "no matrix product"),
        ([], "none of the listed"),
        (["Tanh:0"], "must be a tensor of the graph, but the list holds 'Tanh:0'"),
    ],
)
def test_bad_checkpoints_are_explained_and_leave_the_graph_alone(checkpoints, message, graph):
    x = tf.placeholder(tf.float32, [4])
    y, before = tf.tanh(x), len(graph.get_operations())
    with pytest.raises(ConfigError, match=message):
        host.gradients(y, x, checkpoints=checkpoints)
    assert len(graph.get_operations()) == before
    assert host.gradients(y, x, checkpoints=[y])[0].shape == [4]


def test_eager_mode_is_refused():
    with pytest.raises(ConfigError, match="needs a graph"):
        host.gradients_speed(tf.ones([]), tf.ones([]))
