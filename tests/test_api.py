"""The promises of ``scope``, ``gradients``, ``rewrite`` and ``installed``."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from support import (
    BOTH,
    MIB,
    Model,
    Setting,
    assert_close,
    chain,
    check,
    copies,
    feed,
    mean_square,
    peak,
    session,
    settings,
)

import gradcheckpoint

v1 = tf.compat.v1
SCOPES = Setting()


@pytest.mark.allocator
def test_scopes_free_memory_under_default_settings():
    with SCOPES.graph():
        model = chain(SCOPES, 36, rows=16384, per_scope=6)
        assert peak(tf.gradients(model.loss, model.variables), model.feeds[0]) >= 36 * MIB
    with SCOPES.graph():
        model = chain(SCOPES, 36, rows=16384, per_scope=6)
        assert peak(gradcheckpoint.gradients(model.loss, model.variables), model.feeds[0]) <= 15 * MIB


@pytest.mark.allocator
@settings(BOTH, memory=[None])
def test_weight_noise_is_not_drawn_ahead_and_needs_no_new_feed(setting):
    with setting.graph():
        training = v1.placeholder(tf.bool, [])
        h, values = feed(4, 512)
        kernels = [setting.variable(512, 512) for _ in range(12)]
        for weight in map(tf.convert_to_tensor, kernels):
            for change in (lambda w: w + tf.random.normal(w.shape, 0, 0.01), lambda w: tf.nn.dropout(w, 0.1)):
                with gradcheckpoint.scope():
                    weight = v1.cond(training, lambda: change(weight), lambda: weight)  # noqa: B023
            h = tf.tanh(h @ weight)
        loss = mean_square(h)
        sums = [tf.reduce_sum(gradient) for gradient in tf.gradients(loss, kernels)]
        gradcheckpoint.rewrite(loss, sums)
        assert peak(sums, {**values, training: True}) < 6 * MIB
        with session() as opened:
            assert opened.run(weight, {training: True}).shape == (512, 512)


@pytest.mark.allocator
@settings(BOTH, memory=[None])
@pytest.mark.parametrize("kind", ["cond", "case"])
def test_scopes_inside_a_branch(setting, kind):
    def build(setting):
        index = v1.placeholder(tf.int32, [])
        x, values = feed(4096, 16)
        kernels = [setting.variable(16, 16) for _ in range(16)]

        def deep():
            h = x
            for start in range(0, 16, 4):
                with gradcheckpoint.scope():
                    for kernel in kernels[start : start + 4]:
                        h = tf.tanh(h @ kernel)
            return h

        def nested():
            with gradcheckpoint.scope():
                return v1.cond(index > 1, lambda: tf.sin(x @ kernels[0]), lambda: tf.exp(tf.cos(x @ kernels[1])))

        y = v1.cond(index < 1, deep, nested) if kind == "cond" else tf.switch_case(index, [deep, nested, nested])
        return Model(mean_square(y), kernels, [{**values, index: i} for i in (0, 1, 2, 7)])

    check(build, setting)
    with setting.graph():  # a second gradient of a functional cond makes zeros for all its intermediates
        model = build(setting)
        assert peak(gradcheckpoint.gradients(model.loss, model.variables), model.feeds[0]) < 13 * MIB / 4


DRAWS = {
    "uniform": (lambda: tf.random.uniform([64, 64]), 0.5, 12**-0.5),
    "normal": (lambda: tf.random.normal([64, 64], 1.0, 2.0), 1.0, 2.0),
    "truncated": (lambda: tf.random.truncated_normal([64, 64]), 0.0, 0.88),
    "generator": (lambda: tf.random.Generator.from_seed(3).normal([64, 64]), 0.0, 1.0),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_replayed(name):
    draw, mean, deviation = DRAWS[name]
    runs = []
    for _ in range(2):
        with SCOPES.graph():
            w = SCOPES.variable(64, 64)
            with gradcheckpoint.scope():
                noise = draw()
                loss = tf.reduce_sum(tf.sin(w * noise))
            (gradient,) = tf.gradients(loss, [w])
            assert gradcheckpoint.rewrite(loss, gradient).kept == ()
            with session() as opened:
                runs.append([opened.run([noise, w, gradient]) for _ in range(2)])
    for drawn, weight, result in runs[0]:
        np.testing.assert_allclose(result, drawn * np.cos(weight * drawn), atol=1e-5)
        assert (drawn.mean(), drawn.std()) == pytest.approx((mean, deviation), abs=0.1 * deviation)
    assert (runs[0][0][0] != runs[0][1][0]).any()
    np.testing.assert_array_equal(runs[0], runs[1])


def test_initializers_and_other_draws_are_as_without_a_scope():
    results = []
    for scope in (gradcheckpoint.scope, contextlib.nullcontext):
        with SCOPES.graph():
            with scope():
                tf.random.normal([3])
                values = [v1.Variable(tf.random.normal([3])), v1.Variable(tf.random.uniform([3]))]
                values.append(v1.get_variable("made_by_an_initializer", [3]))
            values.append(tf.random.normal([3]))
            with session() as opened:
                results.append(opened.run(values))
    np.testing.assert_array_equal(*results)


def dropout_blocks(scope):
    h, values = feed(64, 16)
    kernels = [SCOPES.variable(16, 16) for _ in range(4)]
    for index, kernel in enumerate(kernels):
        with tf.name_scope(f"layer_{index}"), scope():
            h = tf.nn.dropout(tf.tanh(h @ kernel), 0.5)
    return Model(mean_square(h), kernels, [values])


@pytest.mark.parametrize(
    ("scope", "options"),
    [(lambda: gradcheckpoint.scope(replay_random=False), {}), (contextlib.nullcontext, {"scopes": r"layer_\d+"})],
)
def test_without_replay_the_mask_is_kept(scope, options):
    check(lambda _: dropout_blocks(scope), SCOPES, **options)
    with SCOPES.graph() as graph:
        model = dropout_blocks(scope)
        report = gradcheckpoint.rewrite(model.loss, tf.gradients(model.loss, model.variables), **options)
    assert not any("Stateless" in op.type for op in graph.get_operations())
    assert [entry.bytes for entry in report.kept if "random draw" in entry.reason] == [64 * 16] * 4
    assert sum("checkpoint" in entry.reason for entry in report.kept) == 3


def test_a_pattern_that_matches_nothing_is_an_error():
    with SCOPES.graph():
        model = dropout_blocks(contextlib.nullcontext)
        with pytest.raises(gradcheckpoint.ConfigError, match=r"matches the start of no op's name.*layer_"):
            gradcheckpoint.gradients(model.loss, model.variables, scopes=[r"layer_\d", "block"])
        with pytest.warns(gradcheckpoint.CheckpointWarning, match="no scope lies on the gradient's path"):
            gradcheckpoint.gradients(model.loss, model.variables)


def test_exclude_scope_and_a_scope_inside_it():
    with SCOPES.graph():
        w = SCOPES.variable(8, 8)
        with gradcheckpoint.scope():
            a = tf.tanh(w @ w, name="a")
            with gradcheckpoint.exclude_scope():
                b = tf.tanh(a, name="b")
                with gradcheckpoint.scope():
                    c = tf.tanh(b, name="c")
        report = gradcheckpoint.rewrite(c := tf.reduce_sum(c), tf.gradients(c, [w]))
    assert [entry.name for entry in report.kept] == ["b:0"]
    assert {"a:0", "c:0"} < {entry.name for entry in report.recomputed}


def test_a_discrete_choice_and_a_side_effect_are_kept():
    calls = []

    def build(setting):
        x, values = feed(32, 16)
        w = setting.variable(16, 16)
        with gradcheckpoint.scope():
            scale = tf.numpy_function(lambda: calls.append(1) or np.full(4, 2, np.float32), [], tf.float32)
            y = tf.tanh(tf.math.top_k(tf.sin(x @ w), 4).values * tf.reshape(scale, [4]))
        return Model(mean_square(y), [w], [values])

    model, _ = check(build, SCOPES)
    assert len(calls) == 3  # the twin graph, ours alone, and both
    assert not {"TopKV2", "PyFunc"} & {op.type for op in copies(model.loss.graph)}


def test_a_recomputed_tensor_cannot_be_fed_unless_it_is_kept():
    for keep in (None, ["Tanh_2"]):
        with SCOPES.graph():
            model = chain(SCOPES)
            plain = tf.gradients(model.loss, model.variables[3:])
            ours = gradcheckpoint.gradients(model.loss, model.variables[3:], keep=keep)
            values = {"Tanh_2:0": np.full((64, 16), 0.5)}
            with session() as opened:
                if keep:
                    assert_close(opened.run(ours, values), opened.run(plain, values))
                else:
                    with pytest.raises(ValueError, match="may not be fed"):
                        opened.run(ours, values)


def test_an_input_whose_reader_is_gated_can_still_be_fed():
    def build(setting):
        x, values = feed(64, 16)
        h, kernels = x, [setting.variable(16, 16) for _ in range(12)]
        for kernel in kernels:
            with gradcheckpoint.scope():
                h = tf.tanh(h @ kernel) * tf.pow(x, 2.0)
        return Model(mean_square(h), kernels, [values])

    check(build, SCOPES)


def test_none_stays_none_and_the_arguments_of_tf_gradients_hold():
    with SCOPES.graph() as graph:
        model = chain(SCOPES)
        stop = graph.get_tensor_by_name("Tanh_3:0")
        xs = [*model.variables, SCOPES.variable(2)]
        ours, plain = (f(model.loss, xs, 3.0, stop_gradients=[stop]) for f in (gradcheckpoint.gradients, tf.gradients))
        assert [gradient is None for gradient in ours] == [True] * 4 + [False] * 4 + [True]
        with session() as opened:
            assert_close(*opened.run([ours[4:8], plain[4:8]], model.feeds[0]))


@settings(BOTH, memory=[None])
def test_gradients_of_gradients(setting):
    results = []
    for gradients in (tf.gradients, gradcheckpoint.gradients):
        with setting.graph():
            flag = v1.placeholder(tf.bool, [])
            h, values = feed(16, 8)
            kernels = [setting.variable(8, 8) for _ in range(3)]
            for kernel in kernels:
                with gradcheckpoint.scope():
                    inner = tf.sin(h @ kernel)
                    h = v1.cond(flag, lambda: tf.tanh(inner @ kernel), lambda: inner * 2.0)  # noqa: B023
            penalty = tf.add_n([mean_square(gradient) for gradient in gradients(mean_square(h), kernels)])
            second = gradients(penalty, kernels)
            if gradients is gradcheckpoint.gradients:
                with pytest.raises(gradcheckpoint.GradientError, match="List it in keep="):
                    gradients(penalty, [inner])
            with session() as opened:
                results.append([g for value in BOTH for g in opened.run(second, {**values, flag: value})])
    assert_close(*results)


@settings(resource=BOTH)
@pytest.mark.parametrize("way", ["gradients", "rewrite gradients", "rewrite train op", "installed"])
def test_copies_see_a_variable_before_its_update(setting, way):
    def train(rewriting):
        with setting.graph():
            h, values = feed(64, 16)
            table, ids = setting.variable(8, 16), np.arange(64) % 8
            variables = [table]
            for _ in range(6):
                variables += [setting.variable(16, 16), setting.variable(16)]
                with setting.scope():  # the last factor's gradient needs a copy that the kernel's does not wait for
                    h = tf.tanh((h @ variables[-2] + tf.gather(table, ids)) * variables[-1])
            loss, optimizer = mean_square(h), v1.train.GradientDescentOptimizer(5.0)
            options = {"memory": setting.memory}
            with gradcheckpoint.installed(**options) if rewriting == "installed" else contextlib.nullcontext():
                pairs = optimizer.compute_gradients(loss, variables)
            if rewriting == "gradients":
                pairs = zip(gradcheckpoint.gradients(loss, variables, gate_gradients=True, **options), variables)
            if rewriting == "rewrite gradients":
                gradcheckpoint.rewrite(loss, [gradient for gradient, _ in pairs], **options)
            step = optimizer.apply_gradients(pairs, v1.train.create_global_step())
            if rewriting == "rewrite train op":
                gradcheckpoint.rewrite(loss, step, **options)
            assert setting.memory or bool(copies(loss.graph)) == bool(rewriting)
            with session() as opened:
                for _ in range(3):
                    opened.run(step, values)
                return opened.run(variables)

    assert_close(train(way), train(None))


def test_installed_reports_and_then_lets_go():
    plain = tf.gradients, v1.gradients
    with SCOPES.graph():
        model = chain(SCOPES)
        with gradcheckpoint.installed() as reports:
            tf.gradients(model.loss, model.variables)
            v1.train.AdamOptimizer().minimize(model.loss)
    assert [bool(report.recomputed) for report in reports] == [True, True]
    assert (tf.gradients, v1.gradients) == plain


@settings(BOTH)
def test_a_second_rewrite_does_no_harm(setting):
    model, ours = check(chain, setting)
    with model.loss.graph.as_default():
        with session() as opened:
            first = opened.run(ours, model.feeds[0])
        gradcheckpoint.rewrite(model.loss, ours, memory=setting.memory)
        with session() as opened:
            assert_close(opened.run(ours, model.feeds[0]), first)


def test_a_session_that_has_run_gives_right_gradients():
    with SCOPES.graph():
        w = SCOPES.variable(32, 32)
        with gradcheckpoint.scope():
            y = tf.nn.dropout(tf.exp(w), 0.5)
        with session() as opened:
            opened.run(y)
            np.testing.assert_allclose(*opened.run([y, *gradcheckpoint.gradients(y, [w])]), rtol=1e-6)


def test_a_loss_that_waits_for_the_train_op():
    with SCOPES.graph():
        model = chain(SCOPES)
        with pytest.raises(gradcheckpoint.GradientError, match="no backward pass"):
            gradcheckpoint.rewrite(model.loss, model.loss)
        step = v1.train.GradientDescentOptimizer(0.1).minimize(model.loss)
        with tf.control_dependencies([step]):
            loss = tf.identity(model.loss)
        assert gradcheckpoint.rewrite(loss, step).recomputed


def test_scopes_survive_in_a_saved_graph():
    with SCOPES.graph():
        model = chain(SCOPES)
        names = [gradient.name for gradient in tf.gradients(model.loss, model.variables)]
        saved = v1.train.export_meta_graph()
    with tf.Graph().as_default():
        v1.train.import_meta_graph(saved)
        assert len(gradcheckpoint.rewrite(model.loss.name, names).kept) == 3


def test_a_scope_deeper_than_pythons_stack():
    with SCOPES.graph() as graph:
        h = w = SCOPES.variable(4)
        with gradcheckpoint.scope():
            for _ in range(1500):
                h = tf.tanh(h)
        gradcheckpoint.gradients(tf.reduce_sum(h), [w])
    assert len(copies(graph)) == 1500


def test_wrong_arguments_are_named():
    with Setting().graph():
        model = chain(Setting())
        train_op = v1.train.GradientDescentOptimizer(0.1).minimize(model.loss)
        with pytest.warns(gradcheckpoint.CheckpointWarning, match="targets holds only variables"):
            gradcheckpoint.rewrite(model.loss, model.variables)
        with pytest.raises(gradcheckpoint.ConfigError, match="The loss comes first"):
            gradcheckpoint.rewrite(train_op, model.loss)
        with pytest.raises(gradcheckpoint.ConfigError, match="keep: a huge integer is not a tensor"):
            gradcheckpoint.rewrite(model.loss, train_op, keep=[10**5000])


@pytest.mark.parametrize("length", [2**28, 2**31, 2**36])
def test_a_step_too_large_to_count_is_refused(length):
    with Setting().graph():
        x, kernel = v1.placeholder(tf.float32, [None, 4], "x"), Setting().variable(4, 4)
        h = x @ kernel
        for _ in range(8):
            h = tf.nn.softmax(tf.matmul(h, h, transpose_b=True)) @ h
        loss = mean_square(h)
        with pytest.raises(gradcheckpoint.ConfigError, match="too large"):
            gradcheckpoint.gradients(loss, kernel, memory="auto", shapes={"x": (length, 4)})
