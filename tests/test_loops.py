"""Loops that exist already: what they stack is counted, and recomputed in the backward loop."""

import contextlib
import itertools
import random

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.keras.layers.legacy_rnn import rnn_cell_impl as cells

import gradcheckpoint
from gradcheckpoint.edit import loop_copies
from gradcheckpoint.front import request
from gradcheckpoint.plan.loops.cut import cheapest_cover
from gradcheckpoint.tf import walk
from tests import support
from tests.allocator import peak_of
from tests.support import BOTH, Model, Setting, assert_close, check, data, feed, mean_square, session, settings, v1
from tools import promises
from tools.random_graphs import Recipe

pytestmark = pytest.mark.filterwarnings("ignore:`(tf.nn.rnn_cell|layer.add_variable)")
flows = settings(functional=BOTH, memory=(None,))
modes = settings(functional=BOTH)


def looped(setting, step, trips=6, rows=16, width=8, count=3, **loop_options):
    """A loop over ``step(h, weights)``, of which the setting's scope is a part."""
    x, values = feed(rows, width, unknown_batch=True)
    weights = [setting.variable(width, width) for _ in range(count)]
    reads = [tf.convert_to_tensor(weight) for weight in weights] if not setting.resource else weights

    def body(i, h):
        with setting.scope("cell"):
            return i + 1, tf.ensure_shape(step(h, reads), [None, width])

    h = tf.while_loop(lambda i, h: i < trips, body, (0, x), **loop_options)[1]
    return Model(mean_square(h), weights, [values], {"shapes": {x: (rows, width)}})


def layers(h, weights):
    for weight in weights:
        h = tf.tanh(h @ weight + 0.1)
    return h


def short(setting):
    """A loop that needs a new stack and a new input, with a scope after it."""
    shift = tf.constant(data(8))
    model = looped(setting, lambda h, weights: layers(tf.sin(h + shift) * tf.cos(h - shift), weights), count=2)
    with setting.scope():
        model.loss = mean_square(tf.tanh(tf.sin(model.loss * shift)))
    return model


def rewritten(model, setting, targets=None, **options):
    targets = tf.gradients(model.loss, model.variables) if targets is None else targets
    options = {"memory": setting.memory, "shapes": model.extra.get("shapes"), **options}
    return targets, gradcheckpoint.rewrite(model.loss, targets, **options)


def in_loop(entries):
    return [entry for entry in entries if "in each iteration" in entry.reason or "stacked by" in entry.reason]


def check_loop(build, setting, **options):
    """Hold the gradients against those of a twin graph. Return the report."""
    results = []
    for is_ours in (False, True):
        with setting.graph():
            model = build(setting)
            gradients = tf.gradients(model.loss, model.variables)
            if is_ours:
                report = rewritten(model, setting, gradients, **options)[1]
            with session() as opened:
                results.append([opened.run([model.loss, *gradients], values) for values in model.feeds])
    assert all(np.abs(support.dense(gradient)).max() > 0 for gradient in results[0][0])
    for plain, ours in zip(*results):
        assert_close(ours, plain)
    return report


def recurrent(setting, steps=7, rows=8, units=8, around=contextlib.nullcontext):
    x = v1.placeholder(tf.float32, [None, None, units], name="x")
    lengths = v1.placeholder(tf.int32, [None], name="lengths")
    with setting.scope():
        h = tf.tanh(tf.einsum("btd,de->bte", x, setting.variable(units, units)))
    with around(), v1.variable_scope("encoder", use_resource=setting.resource):
        cell = cells.LSTMCell(units, initializer=v1.glorot_uniform_initializer(seed=1))
        h = v1.nn.dynamic_rnn(cell, h, lengths, dtype=tf.float32)[0]
    with setting.scope():
        h = tf.tanh(tf.einsum("btd,de->bte", h, setting.variable(units, units)))
    feeds = [
        {x: data(rows, steps, units), lengths: np.maximum(steps - np.arange(rows) % 3, 1)},
        {x: data(3, 1, units), lengths: [1, 0, 1]},
    ]
    return Model(
        mean_square(h), v1.trainable_variables(), feeds, {"shapes": {x: (rows, steps, units), lengths: (rows,)}}
    )


@pytest.mark.parametrize("setting", [Setting(), Setting(resource=False, memory="min"), Setting(True)], ids=str)
def test_dynamic_rnn_between_two_scopes(setting):
    check(recurrent, setting)


@flows
@pytest.mark.parametrize("how", ["around", "pattern", "auto"])
def test_dynamic_rnn_stacks_only_its_state_and_its_input(setting, how):
    options = {"pattern": {"scopes": r"encoder/rnn/while"}, "auto": {"memory": "auto"}}.get(how, {})
    around = gradcheckpoint.scope if how == "around" else contextlib.nullcontext
    report = check_loop(lambda setting: recurrent(setting, 40, around=around), setting, **options)
    unit = 40 * 8 * 8 * 4
    assert sum(entry.bytes for entry in in_loop(report.kept)) // unit == 3
    assert sum(entry.bytes for entry in in_loop(report.recomputed)) >= 7 * unit
    assert 0.3 < report.extra_compute <= 1
    assert not report.unknown_sizes


@flows
@pytest.mark.parametrize("time_major", BOTH)
def test_items_of_a_fed_sequence_are_sliced_again(setting, time_major):
    def build(setting):
        x, values = feed(9, 9, 8)
        cell = cells.GRUCell(8, kernel_initializer=v1.glorot_uniform_initializer(seed=1))
        outputs = v1.nn.dynamic_rnn(cell, x, dtype=tf.float32, time_major=time_major)[0]
        return Model(mean_square(outputs), v1.trainable_variables(), [values])

    report = check_loop(build, setting, memory="auto")
    assert sum(entry.bytes for entry in in_loop(report.kept)) == 9 * 9 * 8 * 4


@pytest.mark.allocator
@flows
def test_the_saving_is_real_and_predicted(setting):
    with setting.graph():
        model = looped(setting, layers, trips=40, rows=1024, width=16, count=6)
        plain = support.peak(tf.gradients(model.loss, model.variables), model.feeds[0])
    with setting.graph():
        model = looped(setting, layers, trips=40, rows=1024, width=16, count=6)
        gradients, report = rewritten(model, setting)
        ours = support.peak(gradients, model.feeds[0])
    assert ours < 0.25 * plain
    assert report.peak_before == pytest.approx(plain, rel=0.2)
    assert report.peak_after == pytest.approx(ours, rel=0.15)


def test_the_gradient_of_a_large_mean_is_not_held_through_the_loop():
    with Setting().graph():
        x = v1.placeholder(tf.float32, [128, 200, 128])
        loss = mean_square(v1.nn.dynamic_rnn(cells.LSTMCell(128), x, dtype=tf.float32)[0])
        gradients = tf.gradients(loss, v1.trainable_variables())
        gradcheckpoint.rewrite(loss, gradients, memory="auto")
    (tile,) = (op for op in walk.ancestors([gradients[0].op]) if op.type == "Tile")
    assert any(op.type == "Exit" for op in walk.ancestors([tile]))


@pytest.mark.allocator
@flows
def test_a_few_large_iterations_are_recomputed_one_at_a_time(setting):
    with setting.graph():
        model = looped(setting, layers, trips=8, rows=2048, width=32, count=8)
        activation = 2048 * 32 * 4
        gradients, report = rewritten(model, setting)
        # On one thread the executor's order is fixed. Iterations that ran ahead would take about 100 activations.
        one_thread = {"inter_op_parallelism_threads": 1, "use_per_session_threads": True}
        assert support.peak(gradients, model.feeds[0], **one_thread) < 24 * activation
        # On several, it puts off any number of an iteration's weight gradients, as the prediction allows for.
        assert support.peak(gradients, model.feeds[0]) < 1.1 * report.peak_after < 29 * activation


@flows
def test_shapes_reach_past_a_loop(setting):
    with setting.graph():
        x = v1.placeholder(tf.float32, [None, None, 4], name="x")
        weight = setting.variable(4, 4)
        ys = tf.scan(lambda h, item: tf.tanh(h @ weight + item), x, x[0])
        after = tf.exp(ys, name="after")
        loss = mean_square(after)
        report = gradcheckpoint.analyze(loss, tf.gradients(loss, weight), memory="100%", shapes={x: (50, 3, 4)})
    assert {entry.name: entry.shape for entry in report.kept}["after:0"] == (50, 3, 4)
    assert sum(entry.bytes for entry in in_loop(report.kept) if entry.shape == (50, 3, 4)) == 50 * 3 * 4 * 4
    assert not report.unknown_sizes


@flows
@pytest.mark.parametrize(
    ("start", "step", "test", "trips"),
    [(2, 3, lambda i, n: i <= 11, 4), (9, -2, lambda i, n: i > 0, 5), (0, 1, lambda i, n: i < n, None)],
)
def test_trips_are_counted_or_listed_as_unknown(setting, start, step, test, trips):
    with setting.graph():
        weight, n = setting.variable(4, 4), v1.placeholder(tf.int32, [])
        h = tf.while_loop(lambda i, h: test(i, n), lambda i, h: (i + step, tf.tanh(h @ weight)), (start, data(4, 4)))[1]
        loss = mean_square(h)
        report = gradcheckpoint.analyze(loss, tf.gradients(loss, weight), memory="100%")
    assert in_loop(report.kept)[0].shape == (trips or 32, 4, 4)
    assert [entry.name.startswith("the iterations of while") for entry in report.unknown_sizes] == [True] * (not trips)


@flows
@pytest.mark.parametrize("parallel", [1, 10])
def test_any_number_of_iterations(setting, parallel):
    def build(setting):
        count = v1.placeholder(tf.int32, [])
        model = looped(setting, layers, trips=count, parallel_iterations=parallel)
        model.feeds = [{**model.feeds[0], count: trips} for trips in (13, 1, 0)]
        return model

    assert in_loop(check_loop(build, setting).recomputed)


@modes
def test_dropout_in_a_body(setting):
    def step(h, weights):
        for number, weight in enumerate(weights):
            h = tf.nn.dropout(tf.tanh(h @ weight), 0.25, seed=number)
        return h

    # Iterations that run side by side take their draws in any order, which a twin graph would not repeat.
    report = check_loop(lambda setting: looped(setting, step, trips=20, parallel_iterations=1), setting)
    masks = [entry for entry in in_loop(report.kept) if entry.bytes == 20 * 16 * 8]
    assert len(masks) == (3 if setting.memory else 0)  # a scope replays the draw from a seed for each iteration
    assert sum(entry.bytes > 20 * 16 * 8 for entry in in_loop(report.kept)) == 1


@flows
def test_replayed_draws_stay_with_their_iteration(setting):
    with setting.graph():
        model = looped(setting, lambda h, weights: layers(tf.nn.dropout(layers(h, weights), 0.25), weights), 30)
        plain = tf.gradients(model.loss, model.variables)
        ours, report = rewritten(model, setting)
        with session() as opened:
            assert_close(*opened.run([ours, plain], model.feeds[0]))
    assert in_loop(report.recomputed)


@flows
@pytest.mark.parametrize("is_excluded", BOTH)
def test_a_maximum_and_its_source_come_from_one_computation(setting, is_excluded):
    def step(h, weights):
        wide = tf.nn.gelu(tf.nn.bias_add(layers(h, weights[1:]) @ tf.tile(weights[0], [1, 3]), data(24)))
        wide = tf.reshape(wide, [-1, 8, 3])
        with gradcheckpoint.exclude_scope() if is_excluded else contextlib.nullcontext():
            return tf.reduce_max(wide, -1)

    report = check_loop(lambda setting: looped(setting, step), setting)
    assert in_loop(report.recomputed)
    assert any("compares" in entry.reason for entry in report.kept) == is_excluded


@flows
def test_values_that_a_gradient_tests_for_equality_are_kept(setting):
    @tf.custom_gradient
    def larger(a, b):
        y = tf.maximum(a, b)
        return y, lambda dy: (dy * tf.cast(tf.equal(a, y), dy.dtype), dy * tf.cast(tf.not_equal(a, y), dy.dtype))

    report = check_loop(lambda s: looped(s, lambda h, w: larger(layers(h, w[:2]), h @ w[2])), setting)
    assert any("equality" in entry.reason for entry in report.kept)


@modes
def test_a_cond_in_a_body(setting):
    def build(setting):
        training = v1.placeholder(tf.bool, [])

        def step(h, weights):
            h = layers(h, weights[:1])
            h = tf.cond(training, lambda: tf.sigmoid(h * h) + 1.0, lambda: tf.ones_like(h) * 2.0 + h)
            h = tf.cond(h[0, 0] > 1.5, lambda: tf.sin(h @ weights[1]), lambda: tf.cos(h @ weights[1]))
            return layers(h, weights)

        model = looped(setting, step)
        model.feeds = [{**model.feeds[0], training: flag} for flag in BOTH]
        return model

    report = check_loop(build, setting)
    assert in_loop(report.recomputed)
    assert not report.unknown_sizes


@flows
def test_a_loop_in_a_cond(setting):
    def build(setting):
        flag, (x, values) = v1.placeholder(tf.bool, []), feed(16, 8)
        weights = [setting.variable(8, 8) for _ in range(3)]

        def loop():
            with setting.scope():
                return tf.while_loop(lambda i, h: i < 9, lambda i, h: (i + 1, layers(tf.sin(h) + x, weights)), (0, x))[
                    1
                ]

        loss = mean_square(tf.cond(flag, loop, lambda: x))
        return Model(loss, weights, [{**values, flag: taken} for taken in (True, False)])

    report = check_loop(build, setting)
    assert in_loop(report.recomputed)


@settings(functional=BOTH, resource=BOTH, memory=(None,))
def test_a_variable_that_the_loop_changes(setting):
    def build(setting):
        shift = v1.Variable(data(8), use_resource=setting.resource, trainable=False)

        def step(h, weights):
            now = shift.read_value() if setting.resource else tf.identity(shift._ref())
            h = tf.tanh(layers(h, weights) + now)
            with tf.control_dependencies([h]):
                update = shift.assign_add(tf.ones([8]) / 4)
            with tf.control_dependencies([update]):
                return layers(tf.identity(h), weights)

        return looped(setting, step, parallel_iterations=1)

    assert in_loop(check_loop(build, setting).recomputed)


@settings(resource=(False,), memory=(None,))
@pytest.mark.parametrize("is_ordered", BOTH)
def test_copies_read_a_reference_variable_before_its_update(setting, is_ordered):
    results = []
    for is_ours in BOTH:
        with setting.graph():
            bias = v1.Variable(data(8), use_resource=False, trainable=is_ordered)
            model = looped(setting, lambda h, weights, bias=bias: layers(tf.tanh(h @ weights[0] + bias), weights), 20)
            train = v1.train.GradientDescentOptimizer(0.5).minimize(model.loss)
            if not is_ordered:
                with tf.control_dependencies([model.loss]):
                    train = tf.group(train, bias.assign_add(tf.ones([8])))
            if is_ours:
                report = rewritten(model, setting, train)[1]
            with session() as opened:
                for _ in range(3):
                    opened.run(train, model.feeds[0])
                results.append(opened.run(v1.global_variables()))
    assert_close(*results)
    assert in_loop(report.recomputed)
    assert len([entry for entry in in_loop(report.kept) if entry.shape == (20, 16, 8)]) == 2 - is_ordered


@flows
def test_a_side_effect_that_only_a_stacked_value_waits_for_still_runs(setting):
    counts = []
    for is_ours in BOTH:
        with setting.graph():
            counter, weight = v1.Variable(0, use_resource=True), setting.variable(8, 8)

            def body(i, h, total, counter=counter, weight=weight):
                with setting.scope():
                    with tf.control_dependencies([counter.assign_add(1)]):
                        side = tf.tanh(h @ weight)
                    return i + 1, tf.tanh(h), total + mean_square(tf.tanh(tf.tanh(side)))

            loss = tf.while_loop(lambda i, *_: i < 5, body, (0, data(16, 8), 0.0))[2]
            gradients = (gradcheckpoint.gradients if is_ours else tf.gradients)(loss, weight)
            with session() as opened:
                opened.run(gradients)
                counts.append(opened.run(counter))
    assert counts == [5, 5]


@flows
def test_a_budget_recomputes_only_what_it_needs(setting):
    def step(h, weights):
        for weight in weights:
            h = tf.sigmoid(tf.tanh(tf.sin(h @ weight)) * 2.0)
        return h

    with Setting(setting.functional, memory="min").graph():
        model = looped(Setting(memory="min"), step, trips=50, width=64)
        gradients = tf.gradients(model.loss, model.variables)
        reports = [
            gradcheckpoint.analyze(model.loss, gradients, memory=memory, shapes=model.extra["shapes"])
            for memory in ("100%", "60%", "25%")
        ]
        with pytest.raises(gradcheckpoint.BudgetError, match="stacked by"):
            gradcheckpoint.analyze(model.loss, gradients, memory="5%", shapes=model.extra["shapes"])
    assert 0 == reports[0].extra_compute < reports[1].extra_compute < reports[2].extra_compute <= 1
    assert reports[1].peak_after <= 0.6 * reports[1].peak_before
    assert reports[2].peak_after <= 0.25 * reports[2].peak_before


@flows
def test_a_budget_that_is_cheaper_to_meet_outside_leaves_the_loop_alone(setting):
    with setting.graph():
        model = looped(Setting(memory="min"), layers, trips=4, width=64)
        h = model.loss * tf.ones([256, 64])
        for _ in range(12):
            h = tf.exp(-tf.abs(h))
        loss = mean_square(h)
        report = gradcheckpoint.analyze(loss, tf.gradients(loss, model.variables), memory="45%", shapes={"x": (16, 64)})
    assert report.recomputed
    assert not in_loop(report.recomputed)


def test_the_least_budget_is_met_though_a_scope_raises_the_peak():
    steps = (("sequence", 4, (("concat", 1),)), ("add", 1), ("scope", 4, (("concat", 2),)))
    recipe = Recipe(steps, flavour="functional")
    promises.check_mode(recipe, "budget", promises.twin_of(recipe))


@flows
def test_analyze_leaves_the_graph_alone_and_a_second_rewrite_does_no_harm(setting):
    with setting.graph() as graph:
        model = short(setting)
        gradients = tf.gradients(model.loss, model.variables)
        with session() as opened:
            plain = opened.run(gradients, model.feeds[0])
        before = graph.as_graph_def()
        assert in_loop(gradcheckpoint.analyze(model.loss, gradients).recomputed)
        assert graph.as_graph_def() == before
        assert in_loop(rewritten(model, setting, gradients)[1].recomputed)
        assert not in_loop(rewritten(model, setting, gradients)[1].recomputed)
        later = tf.gradients(model.loss, model.variables)
        with session() as opened:
            assert_close(opened.run(gradients, model.feeds[0]), plain)
            assert_close(opened.run(later, model.feeds[0]), plain)


@flows
@pytest.mark.parametrize(("module", "stage"), [(loop_copies, "recompute"), (request, "apply_plan")])
def test_a_failure_leaves_the_old_results(setting, module, stage, monkeypatch):
    real = getattr(module, stage)

    def failing(*arguments):
        if module is loop_copies:
            real(*arguments)
        raise KeyboardInterrupt

    with setting.graph():
        model = short(setting)
        gradients = tf.gradients(model.loss, model.variables)
        with session() as opened:
            plain = opened.run(gradients, model.feeds[0])
        monkeypatch.setattr(module, stage, failing)
        with pytest.raises(KeyboardInterrupt):
            rewritten(model, setting, gradients)
        monkeypatch.undo()
        with session() as opened:
            assert_close(opened.run(gradients, model.feeds[0]), plain, 1e-6)
        assert in_loop(gradcheckpoint.analyze(model.loss, gradients).recomputed)


def check_after_a_run(build, setting, is_new):
    with setting.graph():
        model = build(setting)
        gradients = tf.gradients(model.loss, model.variables)
        with session() as opened:
            plain = opened.run(gradients, model.feeds[0])
            ours = rewritten(model, setting, None if is_new else gradients)[0]
            assert_close(opened.run(ours, model.feeds[0]), plain)
            assert_close(opened.run(gradients, model.feeds[0]), plain)


@flows
@pytest.mark.parametrize("is_new", BOTH)
def test_a_session_that_has_run_already_stays_right(setting, is_new):
    check_after_a_run(short, setting, is_new)


@flows
def test_a_graph_is_rewritten_after_loading_and_runs_after_saving(setting):
    def reloaded(graph):
        with graph.as_default():
            saved = v1.train.export_meta_graph()
        with tf.Graph().as_default() as loaded:
            v1.train.import_meta_graph(saved)
        return loaded

    with setting.graph() as graph:
        model = short(setting)
        names = [gradient.name for gradient in tf.gradients(model.loss, model.variables)]
        values = {tensor.name: value for tensor, value in model.feeds[0].items()}
    with reloaded(graph).as_default() as loaded:
        assert in_loop(gradcheckpoint.rewrite(model.loss.name, names).recomputed)
    with session(graph) as plain, session(reloaded(loaded)) as ours:
        assert_close(ours.run(names, values), plain.run(names, values))


@pytest.mark.parametrize("is_first", BOTH)
def test_gradients_of_the_gradients_of_a_functional_loop(is_first):
    results = []
    for gradients in (tf.gradients, gradcheckpoint.gradients):
        with Setting(functional=True).graph():
            model = looped(Setting(), lambda h, weights: layers(tf.sin(h + 1.0), weights))
            first = (gradients if is_first else tf.gradients)(model.loss, model.variables)
            second = (tf.gradients if is_first else gradients)(sum(map(mean_square, first)), model.variables)
            with session() as opened:
                results.append(opened.run(second, model.feeds[0]))
    assert_close(*results)


def test_a_counter_that_waits_for_its_own_loop_is_no_cycle():
    results = []
    for is_ours in BOTH:
        with Setting().graph():
            model = looped(Setting(), layers)
            with tf.control_dependencies([v1.Variable(0.0).assign(model.loss)]):
                gradients = tf.gradients(model.loss, model.variables)
            if is_ours:
                assert in_loop(rewritten(model, Setting(), gradients, memory="min")[1].recomputed)
            with session() as opened:
                results.append(opened.run(gradients, model.feeds[0]))
    assert_close(*results)


@pytest.mark.allocator
@pytest.mark.parametrize("how", ["closed", "tracing", "compiled"])
def test_a_loop_in_a_function(how):
    weights = [tf.Variable(data(64, 64, seed=seed) / 8) for seed in range(6)]
    x = tf.constant(data(512, 64))

    def loss_of(x):
        def body(i, h):
            with gradcheckpoint.scope():
                return i + 1, layers(tf.sin(h + x), weights)

        return mean_square(tf.while_loop(lambda i, h: i < 20, body, (0, x), maximum_iterations=20)[1])

    def step(x):
        with tf.GradientTape() as tape:
            loss = loss_of(x)
        return tape.gradient(loss, weights)

    plain = tf.function(step)
    if how == "tracing":
        ours = tf.function(lambda x: gradcheckpoint.gradients(loss_of(x), weights))
    else:
        ours = gradcheckpoint.function(step, jit_compile=how == "compiled")
    assert_close(ours(x), plain(x))
    peaks = [peak_of(lambda f=f: f(x)) for f in (ours, plain)]
    assert peaks[0] < 0.4 * peaks[1]


def test_xla_knows_the_sizes_of_copies_though_the_batch_is_unknown():
    weights = [tf.Variable(data(8, 8, seed=seed) / 3) for seed in range(3)]

    def body(i, h):
        h = tf.nn.experimental.stateless_dropout(layers(h, weights), 0.25, [i, 0])
        folded = layers(tf.reshape(h, [tf.shape(h)[0] // 2, 2, 8]), weights)
        return i + 1, tf.ensure_shape(tf.reshape(folded, tf.shape(h)), [None, 8])

    def step(x):
        with tf.GradientTape() as tape:
            loss = mean_square(tf.while_loop(lambda i, h: i < 9, body, (0, x), maximum_iterations=9)[1])
        return tape.gradient(loss, weights)

    options = {"jit_compile": True, "input_signature": [tf.TensorSpec([None, 8])]}
    ours, x = gradcheckpoint.function(step, memory="min", **options), data(64, 8)
    assert_close(ours(x), tf.function(step, **options)(x))
    assert in_loop(ours.report.recomputed)


@pytest.mark.parametrize("seed", range(30))
def test_the_cover_is_the_cheapest(seed):
    rng = random.Random(seed)
    sources = {
        item: rng.sample(range(item), min(item, rng.randint(1, 2))) if rng.random() < 0.8 and item else None
        for item in range(9)
    }
    prices = {item: rng.randint(1, 9) for item in sources}
    wanted = rng.sample(range(9), 3)

    def suffices(cover):
        known = set()
        for item, inputs in sources.items():
            if item in cover or (inputs is not None and known.issuperset(inputs)):
                known.add(item)
        return known.issuperset(wanted)

    covers = (cover for size in range(10) for cover in itertools.combinations(sources, size) if suffices(cover))
    found = cheapest_cover(wanted, sources.get, prices.get)
    assert suffices(found)
    assert sum(map(prices.get, found)) == min(sum(map(prices.get, cover)) for cover in covers)
