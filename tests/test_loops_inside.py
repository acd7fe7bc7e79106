"""A loss and its gradients inside one loop, as with microbatches."""

import contextlib

import pytest
import tensorflow as tf

import gradcheckpoint
from tests import support
from tests.support import BOTH, Setting, assert_close, data, feed, mean_square, session, settings, v1

WAYS = ["gradients", "installed", "inner", "outer", "train"]


def microbatched(setting, way, rows=16, width=8, depth=12, dropout=False):
    """Return the fetches of one training step, its feed, and the report if there is one."""
    x, values = feed(3, rows, width)
    kernels = [setting.variable(width, width) for _ in range(depth)]
    biases = [setting.variable(width) for _ in range(depth)]
    variables, inner, reports = kernels + biases, [], []

    def body(i, total, sums):
        h = x[i]
        for start in range(0, depth, 3):
            with setting.scope():
                for number in range(start, start + 3):
                    h = tf.tanh(h @ kernels[number] + biases[number])
                    h = tf.nn.dropout(h, 0.1, seed=number) if dropout else h
        loss = mean_square(h)
        with (
            gradcheckpoint.installed(memory=setting.memory) if way == "installed" else contextlib.nullcontext([]) as new
        ):
            if way == "gradients":
                gradients = gradcheckpoint.gradients(loss, variables, memory=setting.memory)
            else:
                gradients = tf.gradients(loss, variables)
        reports.extend(new)
        inner.extend([loss, gradients])
        return i + 1, total + loss, [a + b for a, b in zip(sums, gradients)]

    start = (0, 0.0, [tf.zeros(variable.shape) for variable in variables])
    _, loss, sums = tf.while_loop(lambda i, *_: i < 3, body, start, parallel_iterations=1)
    train = v1.train.GradientDescentOptimizer(0.1).apply_gradients(zip(sums, variables))
    arguments = {"inner": inner, "outer": [loss, sums], "train": [loss, train]}.get(way)
    if arguments:
        reports.append(gradcheckpoint.rewrite(*arguments, memory=setting.memory))
    return [train, loss, *sums], values, next(iter(reports), None)


SETTINGS = [Setting(), Setting(resource=False, memory="min"), Setting(functional=True, memory="min")]


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_training_is_the_same(setting):
    results = {}
    for way in ["plain", *WAYS]:
        with setting.graph():
            fetches, values, report = microbatched(setting, way, depth=6, dropout=setting.resource)
            with session() as opened:
                results[way] = [opened.run(fetches, values)[1:] for _ in range(2)][-1]
        assert way in ("plain", "gradients") or report.recomputed
        assert_close(results[way], results["plain"])


@pytest.mark.allocator
@pytest.mark.parametrize(
    ("setting", "way"), list(zip([*SETTINGS, *SETTINGS[::2]], ["gradients", "train", "train", "inner", "inner"]))
)
def test_the_saving_is_real(setting, way):
    with setting.graph():
        fetches, values, _ = microbatched(setting, way, rows=2048, width=16, depth=24)
        assert support.peak(fetches, values) < 17 * 2048 * 16 * 4  # plain: one for each layer, and some


@settings(functional=BOTH, memory=(None,))
def test_the_report_says_that_it_is_of_one_iteration(setting):
    with setting.graph():
        report = microbatched(setting, "outer")[2]
    assert "for one iteration" in report.notes[0]
    assert report.peak_after < report.peak_before


@settings(functional=BOTH, memory=("min",))
def test_a_recurrent_layer_in_a_microbatch(setting):
    results = []
    for gradients in (tf.gradients, lambda *arguments: gradcheckpoint.gradients(*arguments, memory="min")):
        with setting.graph() as graph:
            x, weight = tf.constant(data(2, 9, 16, 8)), setting.variable(8, 8)

            def body(i, total, x=x, weight=weight, gradients=gradients):
                hs = tf.scan(lambda h, item: tf.tanh(tf.sigmoid(tf.sin(h + item) @ weight)), x[i])
                return i + 1, total + gradients(mean_square(hs), weight)[0]

            total = tf.while_loop(lambda i, _: i < 2, body, (0, tf.zeros([8, 8])))[1]
            with session() as opened:
                results.append([opened.run(total)])
    assert "_gradcheckpoint_copy_of" in str(graph.as_graph_def())
    assert_close(*results)


def test_a_graph_def_without_contexts():
    with Setting(memory="min").graph() as graph:
        x, weight = tf.constant(data(2, 64, 8)), tf.constant(data(8, 8) / 3)

        def body(i, total, sums):
            h = x[i]
            for number in range(8):
                h = tf.nn.dropout(tf.tanh(h @ weight), 0.1, seed=number)
            loss = mean_square(h)
            return i + 1, total + loss, sums + tf.gradients(loss, weight)[0]

        results = tf.while_loop(lambda i, *_: i < 2, body, (0, 0.0, tf.zeros([8, 8])), parallel_iterations=1)
        names = [result.name for result in results[1:]]
    with tf.Graph().as_default() as loaded:
        tf.import_graph_def(graph.as_graph_def(), name="")
        assert gradcheckpoint.rewrite(*names, memory="min").recomputed
    with session(graph) as plain, session(loaded) as ours:
        assert_close(ours.run(names), plain.run(names))


def test_a_loss_inside_with_targets_outside_is_refused():
    with Setting().graph():
        weight, inner = Setting().variable(4, 4), []

        def body(total):
            inner.append(mean_square(tf.tanh(weight)))
            return [total + tf.gradients(inner[0], weight)[0]]

        total = tf.while_loop(lambda total: total[0, 0] < 1, body, [tf.zeros([4, 4])])
        with pytest.raises(gradcheckpoint.ConfigError, match="inside a while_loop"):
            gradcheckpoint.rewrite(inner[0], total)
