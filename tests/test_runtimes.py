"""A rewritten graph stays right after oneDNN, Grappler, mixed precision and XLA's auto-clustering have changed it."""

import contextlib
import graphlib

import numpy as np
import pytest
import tensorflow as tf
from support import Model, Setting, assert_close, check, copies, data, feed, mean_square, session, settings, v1

import gradcheckpoint
from gradcheckpoint.tf import private_kernels
from tools import fused_steps, promises, runtimes
from tools.random_graphs import Recipe

with_onednn = pytest.mark.skipif(not private_kernels.has_onednn(), reason="oneDNN is off")
SIDE, CHANNELS = 16, 8


def conv(h, filters):
    return tf.nn.conv2d(h, filters, 1, "SAME")


def padded_conv(h, filters):
    return tf.nn.conv2d(tf.pad(h, [[0, 0], [1, 1], [1, 1], [0, 0]]), filters, 1, "VALID")


def cnn(setting, convolve=conv, dtype=tf.float32, side=SIDE):
    def narrowed(value):
        return value if dtype == tf.float32 else tf.cast(value, dtype)

    h, values = feed(4, side, side, CHANNELS)
    h = narrowed(h)
    for _ in range(3):
        with setting.scope():
            for _ in range(2):
                filters, bias = setting.variable(3, 3, CHANNELS, CHANNELS), setting.variable(CHANNELS)
                h = tf.tanh(tf.nn.bias_add(convolve(h, narrowed(filters)), narrowed(bias)))
    return Model(mean_square(tf.cast(h, tf.float32)), v1.trainable_variables(), [values])


def assert_merges_make_no_cycle(graph):
    """Merge the gradients of each bias and its filter as oneDNN would, so that this holds where oneDNN is off too."""
    ops = graph.get_operations()
    biases = {op.inputs[0].name: op for op in ops if op.type == "BiasAddGrad"}
    into = {op: biases[op.inputs[2].name] for op in ops if op.type == "Conv2DBackpropFilter"}
    assert into
    sorter = graphlib.TopologicalSorter()
    for op in ops:
        earlier = [*(tensor.op for tensor in op.inputs), *op.control_inputs]
        sorter.add(into.get(op, op), *(into.get(other, other) for other in earlier))
    sorter.prepare()


@settings(memory=(None, "auto", "min"))
@pytest.mark.parametrize("convolve", [conv, padded_conv])
def test_convolutions_with_a_bias(setting, convolve):
    model, _ = check(lambda setting: cnn(setting, convolve), setting)
    assert_merges_make_no_cycle(model.loss.graph)


@settings(functional=(True,), memory=(None, "auto", "min"))
def test_one_op_of_a_pair_may_lie_in_a_call(setting):
    """A backward call whose output is a target stays a call, until Grappler inlines it."""
    results = []
    for rewrites in (False, True):
        with setting.graph() as graph:
            model = cnn(setting, tf.function(conv, autograph=False))
            gradients = tf.gradients(model.loss, model.variables)
            if rewrites:
                gradcheckpoint.rewrite(model.loss, gradients, memory=setting.memory)
            with session() as opened:
                results.append(opened.run(gradients, model.feeds[0]))
    assert copies(graph) and gradients[0].op.type == "PartitionedCall"
    assert_close(*results)


def test_a_pair_that_needs_itself_in_a_gradient_of_a_gradient_is_not_merged():
    steps = (("shift", 3), ("scope", 3, (("call", 4, (("fused", 1), ("padded_conv", 4))),)))
    recipe = Recipe(steps, "functional", "second_order")
    assert promises.check_mode(recipe, "scopes", promises.twin_of(recipe), True)


@pytest.mark.parametrize("step", [("residual_conv", 4), ("conv_norm", 1), ("conv_norm", 3)])
@pytest.mark.parametrize(
    "inside", [("scope",), ("scope", "call"), ("loop", "scope"), ("recompute",), ("recompute", "call")]
)
def test_a_tanh_or_a_mish_is_not_fused_into_an_op_without_a_kernel(step, inside):
    steps = (step,)
    for block in reversed(inside):
        steps = ((block, 1, steps),)
    recipe = Recipe(steps, "functional")
    promises.check_mode(recipe, "scopes", promises.twin_of(recipe))


@with_onednn
@settings(memory=(None, "auto"))
def test_bfloat16_gradients_keep_their_fusions_and_so_their_accuracy(setting):
    check(lambda setting: cnn(setting, dtype=tf.bfloat16, side=48), setting, tolerance=1e-2)


@settings(memory=(None, "min"))
def test_a_product_and_its_bias_take_no_gate_themselves(setting):
    model, _ = check(cnn, setting)
    made = [op for op in copies(model.loss.graph) if op.type in ("Conv2D", "BiasAdd")]
    assert made and not any(op.control_inputs for op in made)


@settings(memory=(None, "auto", "min"))
def test_cudnn_finds_no_relu_gradient_to_fuse_with_another_run_of_its_batch_norm(setting):
    def source(tensor):
        return source(tensor.op.inputs[0]) if tensor.op.type == "Identity" else tensor.op

    with setting.graph() as graph:
        h = tf.cast(feed(4, SIDE, SIDE, CHANNELS)[0], tf.float16)
        for _ in range(6):
            with setting.scope():
                h = conv(h, tf.cast(setting.variable(3, 3, CHANNELS, CHANNELS), tf.float16))
                h = v1.nn.fused_batch_norm(h, setting.variable(CHANNELS), setting.variable(CHANNELS))[0]
                h = tf.nn.relu(h)
        gradcheckpoint.gradients(mean_square(h), v1.trainable_variables(), memory=setting.memory)
    assert copies(graph)
    for gradient in (op for op in graph.get_operations() if op.type == "FusedBatchNormGradV3"):
        relu = source(source(gradient.inputs[0]).inputs[1])
        assert relu.type == "EnsureShape" or source(relu.inputs[0]) is source(gradient.inputs[5])


def twice(name, pick, **fields):
    return Recipe((("scope", 0, ((name, pick), ("tanh", 0))), ("scope", 0, ((name, pick), ("dense", 1)))), **fields)


@pytest.mark.parametrize("name", dict.fromkeys(fused_steps.NAMES))
def test_ops_that_get_fused(name):
    assert promises.check(twice(name, 5, v1_shapes=True))


@pytest.mark.parametrize("name", ["conv", "conv_norm", "dense_activation", "floor_mask", "dropout"])
@pytest.mark.parametrize(
    "runtime", ["clustered", "mixed", *(pytest.param(name, marks=with_onednn) for name in ("bfloat16", "gpu"))]
)
def test_each_runtime(runtime, name):
    recipe = twice(name, 0, runtime=runtime)
    assert promises.check_mode(recipe, "scopes", promises.twin_of(recipe))


def stateless(h, number):
    return gradcheckpoint.stateless_dropout(h, 0.5, [number, tf.shape(h)[0]])


def in_a_loop(h, number):
    body = lambda index, h: (index + 1, tf.sin(stateless(tf.sin(h), number + index)))  # noqa: E731
    return tf.while_loop(lambda index, _: index < 2, body, [0, h])[1]


DRAWS = {
    "stateful": lambda h, number: tf.nn.dropout(h, 0.5),
    "stateless": stateless,
    "called": tf.function(stateless, autograph=False),
    "in a loop": in_a_loop,
    "wrapped": gradcheckpoint.recompute_grad(lambda h, number: tf.nn.dropout(h, 0.5)),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_a_copy_draws_what_its_original_drew_under_auto_clustering(draw):
    """A cluster is compiled for some shapes and falls back for others, so the batch size changes with each step."""
    setting = Setting(functional=True)
    with setting.graph() as graph:
        h, _ = feed(64, 16, unknown_batch=True)
        x, kernels = h, [setting.variable(16, 16) for _ in range(3)]
        for number, kernel in enumerate(kernels):
            with gradcheckpoint.scope():
                h = tf.tanh(DRAWS[draw](tf.tanh(h @ kernel), number))
        loss = mean_square(h)
        plain = tf.gradients(loss, kernels)
        ours = gradcheckpoint.gradients(loss, kernels)
        assert copies(graph)
        assert not any(op.get_attr("_XlaCompile") for op in copies(graph) if op.type.startswith("StatelessRandom"))
        with v1.Session(config=runtimes.config_of("clustered")) as opened:
            opened.run(v1.global_variables_initializer())
            for rows in (64, 64, 64, 33, 17):
                assert_close(*opened.run([ours, plain], {x: data(rows, 16)}))


@pytest.mark.parametrize("xla", [None, "config", "flag", "scope"])
def test_a_draw_is_kept_only_if_an_open_session_may_have_compiled_it(xla, monkeypatch):
    with Setting().graph():
        x, _ = feed(64, 16)
        kernel = Setting().variable(16, 16)
        with gradcheckpoint.scope(), tf.xla.experimental.jit_scope() if xla == "scope" else contextlib.nullcontext():
            loss = mean_square(tf.tanh(stateless(tf.tanh(x @ kernel), 0)))
        gradients = tf.gradients(loss, kernel)
        assert not any("session" in entry.reason for entry in gradcheckpoint.analyze(loss, gradients).kept)
        with tf.compat.v1.Session(config=runtimes.config_of("clustered" if xla == "config" else "default")):
            monkeypatch.setenv("TF_XLA_FLAGS", "--tf_xla_auto_jit=2" if xla == "flag" else "")
            report = gradcheckpoint.analyze(loss, gradients)
    assert any("a session is open" in entry.reason for entry in report.kept) == bool(xla)


def test_v1_shapes_in_a_scan_and_a_wrapped_function():
    with runtimes.tensor_shapes(True), Setting(functional=True).graph():
        xs, values = feed(9, 4, 8)
        kernel = Setting().variable(8, 8)
        cell = gradcheckpoint.recompute_grad(lambda h, x: tf.tanh(h @ kernel + x))
        ours = gradcheckpoint.scan(lambda h, x: (cell(h, x), None), tf.zeros([4, 8]), xs)[0]
        plain = tf.scan(lambda h, x: tf.tanh(h @ kernel + x), xs, tf.zeros([4, 8]))[-1]
        gradients = [tf.gradients(mean_square(h), kernel) for h in (ours, plain)]
        with session() as opened:
            results = opened.run(gradients, values)
    assert np.abs(results[1]).max() > 0
    assert_close(*results)
