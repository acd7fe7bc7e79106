"""Loops inside loops, conds and calls, and conds and calls inside loops."""

import numpy as np
import pytest
import tensorflow as tf

import gradcheckpoint
from gradcheckpoint.edit import loop_copies
from tests import support
from tests.allocator import peak_of
from tests.support import BOTH, Model, Setting, assert_close, check, data, feed, mean_square, session, settings, v1
from tests.test_loops import check_after_a_run, check_loop, flows, in_loop, layers, looped, modes, rewritten


def repeat(step, h, trips, **options):
    return tf.while_loop(lambda i, h: i < trips, lambda i, h: (i + 1, step(h)), (0, h), **options)[1]


def nested(setting, trips=(3, 4), rows=16, width=8, count=3, inner_step=layers, **options):
    """The inner loop needs a new stack, a variable's value, and an input that changes with the outer iteration."""
    bias = setting.variable(width)

    def step(h, weights):
        context = tf.cos(layers(h, weights[:1]))

        def inner(h):
            return tf.ensure_shape(inner_step(tf.sin(h + context + bias) * tf.cos(h - context), weights), h.shape)

        def middle(h):
            return repeat(inner, h, trips[-1], **options)

        return layers(middle(h) if len(trips) == 2 else repeat(middle, h, trips[1], **options), weights[:2])

    model = looped(setting, step, trips[0], rows, width, count, **options)
    model.variables.append(bias)
    return model


def stacked_per_step(report, nbytes):
    return sum(entry.bytes for entry in in_loop(report.kept)) / nbytes


def measured(build, setting):
    """Return the plain peak, ours, and the report."""
    with setting.graph():
        model = build(setting)
        plain = support.peak(tf.gradients(model.loss, model.variables), model.feeds[0])
    with setting.graph():
        model = build(setting)
        gradients, report = rewritten(model, setting)
        return plain, support.peak(gradients, model.feeds[0]), report


@settings(functional=BOTH, resource=BOTH)
def test_a_nested_loop(setting):
    check(nested, setting, must_copy=False)


@flows
@pytest.mark.parametrize("trips", [(3, 10), (2, 3, 10)], ids=str)
def test_an_inner_loop_stacks_only_its_state(setting, trips):
    report = check_loop(lambda setting: nested(setting, trips), setting)
    assert stacked_per_step(report, np.prod(trips) * 16 * 8 * 4) < 1.6
    assert any(entry.shape == (*trips, 16, 8) for entry in report.recomputed)
    assert 0.5 < report.extra_compute <= 1


@pytest.mark.allocator
@flows
def test_the_saving_in_an_inner_loop_is_real_and_predicted(setting):
    plain, ours, report = measured(lambda setting: nested(setting, (4, 20), rows=512, width=16, count=4), setting)
    assert ours < 0.3 * plain
    assert report.peak_before == pytest.approx(plain, rel=0.2)
    assert report.peak_after == pytest.approx(ours, rel=0.3)


@flows
@pytest.mark.parametrize("parallel", [1, 10])
def test_any_number_of_inner_and_outer_iterations(setting, parallel):
    def build(setting):
        outer, inner = v1.placeholder(tf.int32, []), v1.placeholder(tf.int32, [])
        model = nested(setting, (outer, inner), parallel_iterations=parallel)
        model.feeds = [{**model.feeds[0], outer: o, inner: i} for o, i in ((4, 3), (3, 0), (0, 3), (1, 1))]
        return model

    assert in_loop(check_loop(build, setting).recomputed)


@flows
def test_an_inner_loop_whose_length_changes_and_that_alone_is_in_a_scope(setting):
    def build(setting):
        (x, values), weights = feed(16, 8), [setting.variable(8, 8) for _ in range(3)]

        def inner(h):
            with setting.scope():
                return layers(tf.sin(h + x), weights)

        h = tf.while_loop(lambda i, h: i < 5, lambda i, h: (i + 1, repeat(inner, tf.tanh(h), i)), (0, x))[1]
        return Model(mean_square(h), weights, [values])

    assert in_loop(check_loop(build, setting).recomputed)


@modes
def test_dropout_and_a_side_effect_in_an_inner_loop(setting):
    results = []
    for is_ours in BOTH:
        with setting.graph():
            counter = v1.Variable(0, use_resource=True)

            def step(h, weights, counter=counter):
                with tf.control_dependencies([counter.assign_add(1)]):
                    h = tf.tanh(h)
                return layers(tf.nn.dropout(layers(h, weights), 0.25, seed=3), weights)

            model = nested(setting, inner_step=step, parallel_iterations=1)
            gradients = tf.gradients(model.loss, model.variables)
            if is_ours:
                assert in_loop(rewritten(model, setting, gradients)[1].recomputed)
            with session() as opened:
                results.append(opened.run(gradients, model.feeds[0]))
                assert opened.run(counter) == 3 * 4
    assert_close(*results)


@flows
def test_a_second_rewrite_and_later_gradients_of_a_nested_loop(setting):
    with setting.graph():
        model = nested(setting)
        gradients = tf.gradients(model.loss, model.variables)
        with session() as opened:
            plain = opened.run(gradients, model.feeds[0])
        assert in_loop(rewritten(model, setting, gradients)[1].recomputed)
        assert not in_loop(rewritten(model, setting, gradients)[1].recomputed)
        later = tf.gradients(model.loss, model.variables)
        with session() as opened:
            assert_close(opened.run(gradients, model.feeds[0]), plain)
            assert_close(opened.run(later, model.feeds[0]), plain)


@settings(resource=(False,), memory=(None,))
def test_inner_copies_read_a_reference_variable_before_its_update(setting):
    results = []
    for is_ours in BOTH:
        with setting.graph():
            model = nested(setting)
            train = v1.train.GradientDescentOptimizer(0.5).minimize(model.loss)
            if is_ours:
                assert stacked_per_step(rewritten(model, setting, train)[1], 3 * 4 * 16 * 8 * 4) < 2
            with session() as opened:
                for _ in range(3):
                    opened.run(train, model.feeds[0])
                results.append(opened.run(v1.global_variables()))
    assert_close(*results)


def test_later_gradients_reach_a_variable_three_loops_deep():
    with Setting(functional=True).graph():
        weight, x = Setting().variable(8, 8), tf.constant(data(16, 8))

        def inner(h):
            with gradcheckpoint.scope():
                return layers(h, [weight] * 3)

        loss = mean_square(repeat(lambda h: repeat(lambda h: repeat(inner, h, 2), h, 2), x, 2))
        first = tf.gradients(loss, weight)
        with session() as opened:
            plain = opened.run(first)
        gradcheckpoint.rewrite(loss, first)
        later = tf.gradients(loss, weight)
        with session() as opened:
            assert_close(opened.run(first + later), plain * 2)


@flows
@pytest.mark.parametrize("is_new", BOTH)
def test_a_session_that_has_run_already_stays_right(setting, is_new):
    check_after_a_run(nested, setting, is_new)


@flows
def test_a_failure_leaves_the_old_results(setting, monkeypatch):
    real, calls = loop_copies.recompute, []

    def failing(*arguments):
        calls.append(real(*arguments))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return calls[-1]

    with setting.graph():
        model = nested(setting)
        gradients = tf.gradients(model.loss, model.variables)
        with session() as opened:
            plain = opened.run(gradients, model.feeds[0])
        monkeypatch.setattr(loop_copies, "recompute", failing)
        with pytest.raises(KeyboardInterrupt):
            rewritten(model, setting, gradients)
        later = tf.gradients(model.loss, model.variables)
        with session() as opened:
            assert_close(opened.run(gradients + later, model.feeds[0]), plain * 2, 1e-5)


@pytest.mark.allocator
@pytest.mark.parametrize("jit_compile", BOTH)
def test_a_nested_loop_in_a_function(jit_compile):
    weights = [tf.Variable(data(16, 16, seed=seed) / 4) for seed in range(8)]
    x = tf.constant(data(512, 16))

    def outer(h):
        context = tf.cos(h)
        return repeat(lambda h: layers(tf.sin(h + context), weights), h, 16, maximum_iterations=16)

    def step(x):
        with tf.GradientTape() as tape:
            loss = mean_square(repeat(outer, x, 4, maximum_iterations=4))
        return tape.gradient(loss, weights)

    functions = tf.function(step), gradcheckpoint.function(step, memory="auto", jit_compile=jit_compile)
    assert_close(*(function(x) for function in functions), 1e-3)
    peaks = [peak_of(lambda f=f: f(x)) for f in functions]
    assert peaks[1] < 0.6 * peaks[0]


@pytest.mark.parametrize("is_first", BOTH)
def test_gradients_of_the_gradients_of_a_nested_loop(is_first):
    results = []
    for gradients in (tf.gradients, gradcheckpoint.gradients):
        with Setting(functional=True).graph():
            model = nested(Setting(), (2, 2), count=1)
            first = (gradients if is_first else tf.gradients)(model.loss, model.variables)
            second = (tf.gradients if is_first else gradients)(sum(map(mean_square, first)), model.variables)
            with session() as opened:
                results.append(opened.run(second, model.feeds[0]))
    assert_close(*results)
