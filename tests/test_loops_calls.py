"""Conds and calls inside the body of a loop."""

import pytest
import tensorflow as tf

import gradcheckpoint
from tests.allocator import peak_of
from tests.support import BOTH, Model, Setting, assert_close, check, data, feed, mean_square, session, settings, v1
from tests.test_loops import check_loop, in_loop, layers, looped, rewritten
from tests.test_loops_inlined import SCOPES, branched, branched_in_a_call, called, called_in_a_branch, switched
from tests.test_loops_nested import measured, repeat, stacked_per_step

modes = settings(functional=(True,))


def branched_twice(function, h, flag):
    return branched(lambda h: branched(function, tf.sin(h), flag), h, flag)


WRAPPERS = [called, branched, switched, branched_in_a_call, called_in_a_branch, branched_twice]


def stepped(setting, wrap, step=layers, rows=16, width=8, trips=10, **options):
    """A loop whose only scope lies inside the cond or the call, as do the reads of its variables."""
    (x, values), flag = feed(rows, width, unknown_batch=True), v1.placeholder(tf.bool, [])
    count = tf.cast(tf.shape(x)[0] > 3, tf.int32) * trips if rows == 16 else trips
    weights, bias = [setting.variable(width, width) for _ in range(5)], setting.variable(width)

    def cell(h):
        with setting.scope():
            return step(tf.sin(h + bias), weights)

    h = repeat(lambda h: tf.ensure_shape(wrap(cell, h, flag), x.shape), x @ weights[0], count, **options)
    feeds = [{**values, flag: True}, {**values, flag: False}, {x: data(3, width), flag: True}]
    return Model(mean_square(h), [*weights, bias], feeds, {"shapes": {x: (rows, width)}})


@modes
@pytest.mark.parametrize("wrap", WRAPPERS[:2])
def test_gradients_are_the_plain_ones(setting, wrap):
    check(lambda setting: stepped(setting, wrap), setting, must_copy=False)


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_second_rewrite_and_later_gradients(wrap):
    with SCOPES.graph() as graph:
        model = stepped(SCOPES, wrap)
        gradients = tf.gradients(model.loss, model.variables)
        with session() as opened:
            plain = [opened.run(gradients, values) for values in model.feeds]
        before = graph.as_graph_def()
        gradcheckpoint.analyze(model.loss, gradients)
        assert graph.as_graph_def() == before
        assert in_loop(rewritten(model, SCOPES, gradients)[1].recomputed)
        assert not in_loop(rewritten(model, SCOPES, gradients)[1].recomputed)
        later = tf.gradients(model.loss, model.variables)
        with session() as opened:
            for values, wanted in zip(model.feeds, plain):
                assert_close(opened.run(gradients, values), wanted)
                assert_close(opened.run(later, values), wanted)


@pytest.mark.allocator
@pytest.mark.parametrize("wrap", WRAPPERS[:2])
def test_the_saving_is_real_and_predicted(wrap):
    plain, ours, report = measured(lambda setting: stepped(setting, wrap, rows=512, width=16, trips=60), SCOPES)
    assert ours < 0.3 * plain
    assert report.peak_before > 0.8 * plain  # Grappler prunes the stacks of which only the shape is read
    assert report.peak_after == pytest.approx(ours, rel=0.3)


@modes
@pytest.mark.parametrize("wrap", WRAPPERS[:2])
def test_dropout(setting, wrap):
    def step(h, weights):
        return layers(tf.nn.dropout(layers(h, weights[:2]), 0.25, seed=1), weights[2:])

    report = check_loop(lambda setting: stepped(setting, wrap, step, parallel_iterations=1), setting)
    is_kept = wrap is branched and bool(setting.memory)  # only a scope replays the draw
    assert any("random draw" in entry.reason and "whole" in entry.reason for entry in report.kept) == is_kept
    assert (stacked_per_step(report, 32 * 16 * 8 * 4) > 2) == is_kept


@pytest.mark.parametrize("wrap", WRAPPERS[:2])
@pytest.mark.parametrize("is_inside", BOTH)
def test_a_variable_that_the_loop_changes(wrap, is_inside):
    def build(setting):
        shift = v1.Variable(data(8), use_resource=True, trainable=False)

        def changed(h):
            with tf.control_dependencies([h]):
                update = shift.assign_add(tf.ones([8]) / 4)
            with tf.control_dependencies([update]):
                return tf.identity(h)

        def step(h, weights):
            h = layers(h + shift, weights)
            return changed(h) if is_inside else h

        def around(cell, h, flag):
            return wrap(cell, h, flag) if is_inside else changed(wrap(cell, h, flag))

        return stepped(setting, around, step, parallel_iterations=1)

    assert in_loop(check_loop(build, SCOPES).recomputed) or is_inside


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda h: h - tf.reduce_max(h, 1, keepdims=True), "rounding"),
        (lambda h: h * tf.cast(tf.reduce_mean(h) > 0, tf.float32) + h, "rounding"),
        (gradcheckpoint.exclude_scope()(tf.sin), "exclude_scope"),
    ],
)
def test_a_cond_that_cannot_be_repeated_is_kept_with_its_reason(step, reason):
    report = check_loop(lambda setting: stepped(setting, branched, lambda h, w: step(layers(h, w))), SCOPES)
    assert not in_loop(report.recomputed)
    assert any(reason in entry.reason for entry in report.kept)


def test_a_loop_in_a_call_in_a_loop():
    def around(cell, h, flag):
        return called(lambda h: repeat(cell, h, 8), h, flag)

    report = check_loop(lambda setting: stepped(setting, around, trips=2), SCOPES)
    assert stacked_per_step(report, 32 * 8 * 16 * 8 * 4) < 1.5


def test_a_pure_call_in_a_v1_loop():
    def step(h, weights):
        return tf.function(layers, autograph=False)(h, [tf.convert_to_tensor(weight) for weight in weights])

    report = check_loop(lambda setting: looped(setting, step), Setting())
    assert stacked_per_step(report, 6 * 16 * 8 * 4) < 1.1


@pytest.mark.allocator
@pytest.mark.parametrize("how", ["called", "branched", "compiled"])
def test_in_a_function(how):
    weights = [tf.Variable(data(16, 16, seed=seed) / 4) for seed in range(6)]
    x, wrap = tf.constant(data(512, 16)), branched if how == "branched" else called

    counter = tf.Variable(0)

    def cell(h):
        if how == "called":
            counter.assign_add(1)
        return layers(h, weights)

    def step(x, flag):
        with tf.GradientTape() as tape:
            loss = mean_square(repeat(lambda h: wrap(cell, h, flag), x, 60, maximum_iterations=60))
        return tape.gradient(loss, weights)

    options = {"jit_compile": how == "compiled"}
    functions = tf.function(step, **options), gradcheckpoint.function(step, memory="auto", **options)
    for flag in BOTH:
        assert_close(*(function(x, tf.constant(flag)) for function in functions))
    assert counter == (4 * 60 if how == "called" else 0)
    peaks = [peak_of(lambda f=f: f(x, tf.constant(True))) for f in functions]
    assert peaks[1] < 0.6 * peaks[0]


def test_a_slice_of_a_variable_is_sized_in_a_body():
    with SCOPES.graph():
        table, weight = SCOPES.variable(50, 24), SCOPES.variable(24, 24)
        ids = v1.placeholder(tf.int32, [None, None], name="ids")
        start = tf.zeros([tf.shape(ids)[1], 24])

        def body(i, h):
            return i + 1, tf.tanh(h + tf.sin(tf.gather(table, ids[i], name="rows")) @ weight)

        loss = mean_square(tf.while_loop(lambda i, h: i < tf.shape(ids)[0], body, (0, start))[1])
        report = gradcheckpoint.analyze(loss, tf.gradients(loss, [table, weight]), memory="100%", shapes={ids: (9, 5)})
    assert {entry.name: entry.shape for entry in report.kept}["while/rows:0"] == (9, 5, 24)
    assert not report.unknown_sizes


@settings(resource=BOTH)
@pytest.mark.parametrize("wrap", [branched, branched_twice])
def test_a_v1_branch_gets_stacks_of_its_own(setting, wrap, capfd):
    def build(setting):
        bias = setting.variable(8)
        return stepped(setting, wrap, lambda h, weights: layers(tf.sin(layers(h, weights) + bias), weights))

    assert stacked_per_step(check_loop(build, setting), 32 * 16 * 8 * 4) < 2.5
    assert "topological" not in capfd.readouterr().err
