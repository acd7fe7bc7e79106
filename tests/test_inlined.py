"""Calls and functional conds, which a rewrite replaces by the ops of their bodies."""

import pytest
import tensorflow as tf
from support import Model, Setting, assert_close, check, copies, feed, mean_square, session, settings, v1

import gradcheckpoint


@tf.custom_gradient
def reads_its_argument(x):
    return tf.sin(x), lambda upstream: 2 * upstream * tf.cos(x)


@tf.custom_gradient
def reads_an_intermediate(x):
    inner = tf.tanh(x)
    return tf.sin(inner), lambda upstream: 3 * upstream * inner


@tf.custom_gradient
def reads_a_value_of_its_own(x):
    slope = 2 * tf.cos(x)
    return tf.sin(x), lambda upstream: upstream * slope


def in_a_call(layer, h, flag):
    return tf.function(layer)(h)


def in_a_cond(layer, h, flag):
    return tf.cond(flag, lambda: layer(h), lambda: h)


def in_a_loop(layer, h, flag):
    return tf.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, tf.sin(layer(h))), (0, h))[1]


def in_a_cond_in_a_loop(layer, h, flag):
    return in_a_loop(lambda h: in_a_cond(layer, h, flag), h, flag)


def layers(setting, activation, wrap):
    (h, values), flag = feed(64, 16), v1.placeholder(tf.bool, [])
    kernels = [setting.variable(16, 16) for _ in range(2)]
    for kernel in kernels:
        with setting.scope():
            h = tf.tanh(wrap(lambda h, kernel=kernel: activation(h @ kernel), h, flag))
    return Model(mean_square(h), kernels, [{**values, flag: True}, {**values, flag: False}])


@pytest.mark.parametrize("wrap", [in_a_call, in_a_cond, in_a_loop, in_a_cond_in_a_loop])
@pytest.mark.parametrize(
    "activation",
    [reads_its_argument, reads_an_intermediate, reads_a_value_of_its_own, tf.nn.silu],
    ids=lambda f: f.__name__,
)
def test_a_custom_gradient_holds_for_a_second_optimizer(activation, wrap):
    setting, results = Setting(functional=True), []
    for gradients in (tf.gradients, gradcheckpoint.gradients):
        with setting.graph() as graph:
            model = layers(setting, activation, wrap)
            grads = [gradients(model.loss, [kernel])[0] for kernel in model.variables]
            with session() as opened:
                results.append([value for values in model.feeds for value in opened.run(grads, values)])
    assert copies(graph)
    assert_close(*results[::-1])


def test_a_custom_gradient_that_reads_a_lost_draw_is_a_clear_error():
    @tf.custom_gradient
    def noisy_gradient(x):
        noise = tf.random.normal(x.shape)
        return tf.sin(x), lambda upstream: upstream + noise

    setting = Setting(functional=True)
    with setting.graph():
        model = layers(setting, noisy_gradient, in_a_cond)
        gradcheckpoint.gradients(model.loss, model.variables)
        with pytest.raises(gradcheckpoint.GradientError, match="call rewrite once"):
            tf.gradients(model.loss, model.variables)


@settings(functional=[True])
@pytest.mark.parametrize("result", ["constant", "cond"])
def test_a_call_in_a_branch_that_is_not_taken_gives_nothing(setting, result):
    def build(setting):
        @tf.function(autograph=False)
        def ones(h):
            if result == "constant":
                return tf.ones(h.shape)
            return tf.cond(tf.random.uniform([], 1, 2) > 0, lambda: tf.ones(h.shape), lambda: tf.zeros(h.shape))

        return layers(setting, tf.sin, lambda layer, h, flag: tf.cond(flag, lambda: layer(h), lambda: ones(h)))

    check(build, setting)


@pytest.mark.parametrize("setting", [Setting(), Setting(functional=True)], ids=str)
def test_the_result_of_an_inlined_call_can_still_be_fetched(setting):
    """Grappler then inlines the call too, and aborts the process if one of its names is taken."""
    with setting.graph() as graph:
        (x, values), kernel = feed(64, 16), setting.variable(16, 16)
        with gradcheckpoint.scope():
            h = tf.function(lambda h: tf.sin(tf.tanh(h @ kernel)))(x)
        loss = mean_square(tf.tanh(h @ kernel))
        plain = tf.gradients(loss, kernel)
        with session() as opened:
            expected = opened.run([h, *plain], values)
        ours = gradcheckpoint.gradients(loss, kernel)
        assert copies(graph)
        with session() as opened:
            assert_close(opened.run([h, *ours], values), expected)
