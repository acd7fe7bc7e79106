"""Functional loops inside a cond, or inside a call of another function."""

import pytest
import tensorflow as tf

import gradcheckpoint
from gradcheckpoint.edit import loop_copies
from tests import support
from tests.allocator import peak_of
from tests.support import BOTH, Model, Setting, assert_close, check, data, feed, mean_square, session, settings, v1
from tests.test_loops import in_loop, layers, rewritten
from tests.test_loops_nested import repeat

modes = settings(functional=(True,))
SCOPES = Setting(functional=True)


def called(function, h, flag):
    return tf.function(function, autograph=False)(h)


def branched(function, h, flag):
    return tf.cond(flag, lambda: function(h), lambda: tf.tanh(h))


def called_twice(function, h, flag):
    layer = tf.function(function, autograph=False)
    return layer(layer(h))


def switched(function, h, flag):
    return tf.switch_case(tf.cast(flag, tf.int32), [lambda: tf.tanh(h), lambda: function(h), lambda: h])


def branched_in_a_call(function, h, flag):
    return called(lambda h: branched(function, h, flag), h, flag)


def called_in_a_branch(function, h, flag):
    return branched(lambda h: called(function, h, flag), h, flag)


def nested_in_a_call(function, h, flag):
    return called(lambda h: repeat(function, h, 2), h, flag)


WRAPPERS = [called, branched, called_twice, switched, branched_in_a_call, called_in_a_branch, nested_in_a_call]
wrappers = pytest.mark.parametrize("wrap", WRAPPERS)
plainest = pytest.mark.parametrize("wrap", WRAPPERS[:2])


def layer(setting, weights, bias, trips, step=layers, **options):
    """A loop that needs a new stack and a new input."""

    def function(x):
        shift = tf.cos(x)

        def body(h):
            with setting.scope():
                return tf.ensure_shape(step(tf.sin(h + shift + bias) * tf.cos(h - shift), weights), x.shape)

        return repeat(body, x, trips, **options)

    return function


def wrapped(setting, wrap, rows=16, width=8, trips=6, **options):
    (x, values), flag = feed(rows, width, unknown_batch=True), v1.placeholder(tf.bool, [])
    count = v1.placeholder_with_default(trips, []) if trips == 6 else trips
    weights, bias = [setting.variable(width, width) for _ in range(4)], setting.variable(width)
    h = wrap(layer(setting, weights, bias, count, **options), x @ weights[0], flag)
    feeds = [{**values, flag: True}, {**values, flag: False}]
    feeds += [{x: data(3, width), flag: True, count: 0}] if trips == 6 else []
    return Model(mean_square(h), [*weights, bias], feeds, {"shapes": {x: (rows, width)}})


def gradients_and_report(model, setting):
    with gradcheckpoint.installed(memory=setting.memory, **model.extra) as reports:
        return tf.gradients(model.loss, model.variables), reports[0]


@modes
@plainest
def test_gradients_are_the_plain_ones(setting, wrap):
    check(lambda setting: wrapped(setting, wrap), setting, must_copy=False)


@pytest.mark.allocator
@wrappers
def test_the_saving_is_real_and_predicted(wrap):
    results, peaks = [], []
    for is_ours in BOTH:
        with SCOPES.graph():
            model = wrapped(SCOPES, wrap, rows=512, width=16, trips=40)
            if is_ours:
                gradients, report = gradients_and_report(model, SCOPES)
            else:
                gradients = tf.gradients(model.loss, model.variables)
            peaks.append(support.peak(gradients, model.feeds[0]))
            with session() as opened:
                results.append([value for values in model.feeds for value in opened.run(gradients, values)])
    assert_close(*results)
    assert peaks[1] < 0.3 * peaks[0]
    assert report.peak_before == pytest.approx(peaks[0], rel=0.2)
    assert report.peak_after == pytest.approx(peaks[1], rel=0.3)


@pytest.mark.allocator
@wrappers
def test_in_a_function_with_dropout_and_a_side_effect(wrap):
    weights, bias = [tf.Variable(data(16, 16, seed=seed) / 4) for seed in range(4)], tf.Variable(data(16))
    counter, x = tf.Variable(0), tf.constant(data(512, 16))

    def noisy(h, weights):
        counter.assign_add(1)
        return layers(tf.nn.dropout(layers(h, weights), 0.25, seed=1), weights)

    def step(x, flag):
        function = layer(Setting(memory="auto"), weights, bias, 30, noisy, parallel_iterations=1)
        with tf.GradientTape() as tape:
            loss = mean_square(wrap(function, x @ weights[0], flag))
        return tape.gradient(loss, [*weights, bias])

    results, counts, peaks = [], [], []
    for function in (tf.function(step), gradcheckpoint.function(step, memory="auto")):
        tf.random.set_seed(3)
        counter.assign(0)
        results.append([value for flag in (True, False) for value in function(x, tf.constant(flag))])
        counts.append(int(counter))
        peaks.append(peak_of(lambda f=function: f(x, tf.constant(True))))
    tf.random.set_seed(None)
    assert_close(*results)
    assert counts[0] == counts[1]
    assert peaks[1] < 0.35 * peaks[0]


@pytest.mark.parametrize("wrap", [called, called_in_a_branch])
def test_a_train_op_a_second_rewrite_and_later_gradients(wrap):
    results = []
    for is_ours in BOTH:
        with SCOPES.graph():
            model = wrapped(SCOPES, lambda function, h, flag: wrap(lambda h: repeat(function, h, 2), h, flag))
            train = v1.train.GradientDescentOptimizer(0.1).minimize(model.loss)
            if is_ours:
                assert in_loop(rewritten(model, SCOPES, train)[1].recomputed)
                assert not in_loop(rewritten(model, SCOPES, train)[1].recomputed)
            later = tf.gradients(model.loss, model.variables)
            with session() as opened:
                for values in model.feeds:
                    opened.run(train, values)
                results.append(opened.run([*model.variables, *later], model.feeds[0]))
    assert_close(*results)


def test_a_failure_leaves_the_call_in_place(monkeypatch):
    def failing(*arguments):
        raise KeyboardInterrupt

    with SCOPES.graph():
        model = wrapped(SCOPES, called)
        gradients = [tf.identity(gradient) for gradient in tf.gradients(model.loss, model.variables)]
        sources = [gradient.op.inputs[0].name for gradient in gradients]
        monkeypatch.setattr(loop_copies, "recompute", failing)
        with pytest.raises(KeyboardInterrupt):
            rewritten(model, SCOPES, gradients)
        assert [gradient.op.inputs[0].name for gradient in gradients] == sources


def test_a_call_that_gives_the_targets_is_named_as_the_reason():
    with SCOPES.graph():
        model = wrapped(SCOPES, called)
        report = rewritten(model, SCOPES)[1]
    assert any("gives a target" in entry.reason for entry in report.kept)


@pytest.mark.filterwarnings("ignore:no scope lies")
def test_a_loop_in_a_call_that_must_stay_is_listed_as_unknown():
    with SCOPES.graph():
        model = wrapped(SCOPES, called, step=lambda h, weights: tf.nn.dropout(layers(h, weights), 0.25))
        report = gradients_and_report(model, SCOPES)[1]
    assert any(entry.name.startswith("the stacks of a loop in") for entry in report.unknown_sizes)


@plainest
@pytest.mark.parametrize("is_new", BOTH)
def test_a_session_that_has_run_already_stays_right(wrap, is_new):
    with SCOPES.graph():
        model = wrapped(SCOPES, wrap)
        gradients = [tf.identity(gradient) for gradient in tf.gradients(model.loss, model.variables)]
        with session() as opened:
            plain = opened.run(gradients, model.feeds[0])
            ours = gradients_and_report(model, SCOPES)[0] if is_new else rewritten(model, SCOPES, gradients)[0]
            assert_close(opened.run(ours, model.feeds[0]), plain)
            assert_close(opened.run(gradients, model.feeds[0]), plain)


@pytest.mark.filterwarnings("ignore:no scope lies")
@pytest.mark.parametrize("has_gpu", BOTH)
def test_a_call_that_a_gpu_kernel_replaces_stays_a_call(has_gpu, monkeypatch):
    def offered(function, h, flag):
        return tf.function(function, autograph=False, experimental_attributes={"api_implements": "cell"})(h)

    with SCOPES.graph():
        model = wrapped(SCOPES, offered)
        monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [kind] * has_gpu)
        assert bool(in_loop(gradients_and_report(model, SCOPES)[1].recomputed)) != has_gpu
