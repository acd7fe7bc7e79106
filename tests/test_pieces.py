"""Regions that run in pieces keep the promises, and go below what recomputation reaches."""

import contextlib
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
import wide_steps
from saved_graphs import output
from support import MIB, assert_close, data, session, v1
from wide_steps import WIDTH

import gradcheckpoint
from gradcheckpoint import Report
from gradcheckpoint.hosts.keras import enable
from gradcheckpoint.tf import private_kernels
from tests.allocator import peak_of

CLASSES = 2048


class Built:
    """A step in the default graph, whose largest tensor has 8 MiB or more at the sizes that are planned."""

    def __init__(self, step=wide_steps.sparse_head, is_static=False, **variables):
        name = step.__name__
        self.sizes = (2, 512) if "attention" in name else (16, 256) if name == "convolutions" else (4, 256)
        known = self.sizes if is_static else (None, None)
        self.x, self.labels = (
            v1.placeholder(tf.float32, [*known, WIDTH], "x"),
            v1.placeholder(tf.int32, known, "labels"),
        )
        self.shapes = {self.x: (*self.sizes, WIDTH), self.labels: self.sizes}
        make = wide_steps.Weights(CLASSES, **variables)
        self.loss, *self.metrics = tf.nest.flatten(step(tf.tensordot(self.x, make(WIDTH, WIDTH), 1), self.labels, make))
        self.weights = make.all

    def feed(self, *sizes):
        return dict(zip((self.x, self.labels), wide_steps.batch(*sizes or self.sizes, CLASSES)))

    def rewrite(self, targets=None, **options):
        self.targets = targets or [*tf.gradients(self.loss, self.weights), *self.metrics]
        return gradcheckpoint.rewrite(self.loss, self.targets, **{"memory": "auto", "shapes": self.shapes, **options})

    def tensor(self, name):
        return self.loss.graph.get_tensor_by_name(name)


@contextlib.contextmanager
def built(*arguments, **options):
    with tf.Graph().as_default():
        v1.set_random_seed(1)
        yield Built(*arguments, **options)


def ops_that_run(opened, fetches, feed):
    metadata = v1.RunMetadata()
    opened.run(fetches, feed, v1.RunOptions(output_partition_graphs=True), metadata)
    return [node.op for graph in metadata.partition_graphs for node in graph.node]


@pytest.mark.parametrize("step", wide_steps.STEPS, ids=lambda step: step.__name__)
def test_a_step_gives_the_plain_gradients_at_every_size(step, monkeypatch):
    # Without oneDNN, the workspaces of convolutions dwarf tensors of this size, and no split would pay.
    monkeypatch.setattr(private_kernels, "has_onednn", lambda: True)
    empty = [(0, 9)] * (step in (wide_steps.smoothed_capped_tied_head, wide_steps.masked_attention))
    empty += [(0, 9), (1, 1), (1, 2)] * (step is wide_steps.head_on_listed_rows)
    results = []
    for memory in (None, "auto"):
        with built(step) as model:
            report = model.rewrite(memory=memory)
            with session() as opened:
                sizes = [model.sizes, (3, 301), (1, 4), *empty]
                results.append(
                    [value for each in sizes for value in opened.run([model.loss, *model.targets], model.feed(*each))]
                )
    assert report.regions
    assert report.peak_after < 0.45 * report.peak_before
    assert_close(*results, tolerance=1e-2 if step is wide_steps.half_head else 1e-4)


@pytest.mark.allocator
def test_the_allocator_sees_the_saving_and_a_budget_below_the_logits_holds():
    for step, memory in ((wide_steps.masked_head_with_accuracy, 14 * MIB), (wide_steps.masked_attention, "auto")):
        with built(step, is_static=True) as model:
            report = model.rewrite(memory=memory)
            with session() as opened:
                peak = peak_of(lambda: opened.run([model.loss, model.targets], model.feed()), repeats=2)
        assert peak <= (14 * MIB if memory != "auto" else 1.5 * report.peak_after)
        assert peak < 0.45 * report.peak_before


def test_a_loss_head_is_computed_once_beside_its_metric():
    with built(wide_steps.masked_head_with_accuracy) as model:
        report = model.rewrite()
        with session() as opened:
            types = ops_that_run(opened, [model.loss, model.targets], model.feed())
    assert [region.reason.endswith("in 1 loop") for region in report.regions] == [True]
    assert sum("LogSoftmax" in type_ for type_ in types) == 1


def test_auto_leaves_a_large_product_enough_rows_to_be_quick_and_min_does_not():
    with tf.Graph().as_default():
        x, labels = v1.placeholder(tf.float32, [8192, 256]), v1.placeholder(tf.int32, [8192])
        head = v1.get_variable("head", [256, 32000])
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x @ head))
        targets = tf.gradients(loss, [x, head])
        auto, least = (gradcheckpoint.analyze(loss, targets, memory=goal).regions[0] for goal in ("auto", "min"))
    assert 8192 / least.pieces < 128 <= 8192 / auto.pieces <= 256


def test_nothing_is_split_by_scopes_or_against_the_users_will():
    with built() as model:
        targets = tf.gradients(model.loss, model.weights)
        options = {"shapes": model.shapes}
        assert not gradcheckpoint.analyze(model.loss, targets, scopes="Tensordot", **options).regions
        assert not gradcheckpoint.analyze(model.loss, targets, memory="min", chunk=False, **options).regions
        with pytest.raises(gradcheckpoint.BudgetError):
            gradcheckpoint.analyze(model.loss, targets, memory="7MiB", chunk=False, **options)
        assert gradcheckpoint.analyze(model.loss, targets, memory="7MiB", **options).regions
        with pytest.raises(gradcheckpoint.ConfigError, match="chunk must be True or False; got 4"):
            gradcheckpoint.analyze(model.loss, targets, chunk=4)


def test_the_least_budget_that_an_error_names_is_met():
    with built(wide_steps.masked_attention) as model:
        with pytest.raises(gradcheckpoint.BudgetError) as caught:
            model.rewrite(memory="1MiB")
        assert caught.value.minimum < 8 * MIB
        assert model.rewrite(model.targets, memory=caught.value.minimum).regions


def test_a_split_tensor_can_be_fetched_but_not_fed():
    with built() as model:
        logits = model.tensor(model.rewrite().regions[0].name)
        with session() as opened:
            assert opened.run(logits, model.feed()).shape == (*model.sizes, CLASSES)
            with pytest.raises(ValueError, match="may not be fed"):
                opened.run(model.loss, {**model.feed(), logits: np.zeros((*model.sizes, CLASSES))})
        with pytest.raises(gradcheckpoint.GradientError, match="cannot stop a gradient at"):
            tf.gradients(model.loss, model.weights, stop_gradients=[logits])


@pytest.mark.parametrize("step", [wide_steps.masked_head_with_accuracy, wide_steps.grouped_attention_with_positions])
def test_a_later_gradient_with_respect_to_a_split_tensor_is_right(step):
    with built(step) as model:
        floats = [t for op in model.loss.graph.get_operations() if op.inputs for t in op.outputs if t.dtype.is_floating]
        plain = dict(zip(map(id, floats), tf.gradients(model.loss, floats)))
        model.rewrite([model.loss, *tf.gradients(model.loss, model.weights)])
        split = [t for t in floats if not t.graph.is_feedable(t) and plain[id(t)] is not None]
        ours = [
            *tf.gradients(model.loss, split),
            *gradcheckpoint.gradients(model.loss, split[3], memory="auto", shapes=model.shapes),
        ]
        with session() as opened:
            assert_close(*opened.run([ours, [plain[id(t)] for t in (*split, split[3])]], model.feed(2, 30)))


@pytest.mark.parametrize("prefix", ["", "import", "outer/inner"])
def test_a_loaded_graph_refuses_a_gradient_with_respect_to_a_split_or_recomputed_tensor(prefix):
    with tf.Graph().as_default() as graph:
        x = tf.multiply(tf.constant(data(2048, WIDTH)), v1.placeholder(tf.float32, []), "x")
        with gradcheckpoint.scope():
            h = tf.sin(tf.tanh(x, "inner"))
        logits = tf.matmul(tf.square(h), data(WIDTH, CLASSES), name="logits")
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(2048), logits), name="loss")
        penalty = tf.nn.l2_loss(tf.gradients(loss, x)[0], "penalty")
        gradcheckpoint.rewrite(loss, penalty, memory="min", keep=[x])
    with tf.Graph().as_default():
        names = [f"{name}:0" for name in ("loss", "penalty", "logits", "inner")]
        loss, penalty, logits, inner = tf.import_graph_def(graph.as_graph_def(), None, names, prefix)
        with pytest.raises(gradcheckpoint.GradientError, match=r"logits .* computes it in pieces"):
            gradcheckpoint.gradients(loss, logits)
        with pytest.raises(gradcheckpoint.GradientError, match=r"inner .* recomputes it"):
            gradcheckpoint.gradients(penalty, inner)


def test_no_fetch_gains_a_feed():
    with tf.Graph().as_default():
        x, labels = v1.placeholder(tf.float32, [1024, WIDTH]), v1.placeholder(tf.int32, [1024])
        scale, head = v1.placeholder(tf.float32, []), v1.Variable(data(WIDTH, CLASSES))
        logits = x @ head
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        guesses = tf.identity(tf.argmax(logits, 1))
        assert gradcheckpoint.rewrite(loss, [tf.gradients(loss, head, scale), guesses], memory="min").regions
        with session() as opened:
            assert opened.run(guesses, {x: data(1024, WIDTH)}).shape == (1024,)
            assert opened.run(loss, {x: data(1024, WIDTH), labels: np.zeros(1024)}) > 0


@pytest.mark.parametrize("step", [wide_steps.smoothed_capped_tied_head, wide_steps.feed_forward])
def test_a_gradient_that_is_taken_afterwards_is_right(step):
    results = []
    for memory in (None, "auto"):
        with built(step) as model:
            first = gradcheckpoint.gradients(model.loss, model.weights[1], memory=memory, shapes=model.shapes)
            later = tf.gradients(model.loss + tf.nn.l2_loss(first[0]), model.weights[:2])
            with session() as opened:
                results.append(opened.run(later, model.feed(2, 50)))
    assert_close(*results)


@pytest.mark.parametrize("dtype", [tf.float32, tf.complex64])
def test_a_target_that_is_a_product_keeps_its_value(dtype):
    with tf.Graph().as_default():
        values = [(data(*shape) + 1j * data(*shape, seed=1)) for shape in ((2, 1024, 8), (2, 8, 1024))]
        x, y = (v1.Variable(each if dtype.is_complex else each.real) for each in values)
        loss = tf.reduce_sum(tf.abs(tf.sin(0.1 * (x @ y))))
        ours, plain = (tf.gradients(loss, [x, y]) for _ in range(2))
        assert ours[0].op.type == "BatchMatMulV2"
        assert gradcheckpoint.rewrite(loss, ours, memory="min").regions or dtype.is_complex
        with session() as opened:
            np.testing.assert_allclose(*opened.run([ours[0], plain[0]]), atol=1e-3)
            np.testing.assert_allclose(*opened.run([ours[1], plain[1]]), atol=1e-3)


def test_an_optimizer_updates_reference_variables_after_the_pieces():
    results = []
    for memory in (None, "auto"):
        with built(wide_steps.feed_forward, use_resource=False) as model:
            report = model.rewrite([v1.train.MomentumOptimizer(1e-5, 0.5).minimize(model.loss)], memory=memory)
            with session() as opened:
                start = opened.run(model.weights)
                for _ in range(2):
                    opened.run(model.targets, model.feed())
                results.append([new - old for new, old in zip(opened.run(model.weights), start)])
    assert len(report.regions) == 2
    assert_close(*results, tolerance=1e-3)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_function_runs_in_pieces(compiles):
    weights = {name: tf.Variable(data(*shape) / 4) for name, shape in (("in", (WIDTH, WIDTH)), ("out", (WIDTH, 4096)))}

    def step(x, labels):
        with tf.GradientTape() as tape:
            h = tf.nn.softmax(tf.matmul(x @ weights["in"], x, transpose_b=True)) @ x
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, h @ weights["out"]))
        return [loss, *tape.gradient(loss, [*weights.values()])]

    signature = [tf.TensorSpec([None, None, WIDTH]), tf.TensorSpec([None, None], tf.int32)]
    ours = gradcheckpoint.function(step, memory="auto", input_signature=signature, jit_compile=compiles)
    for sizes in ((1, 2003), (3, 10)):  # A prime number of rows gives pieces of two sizes.
        batch = wide_steps.batch(*sizes, 4096)
        assert_close(ours(*batch), step(*map(tf.constant, batch)))
    assert len(ours.report.regions) == 2
    assert ours.report.peak_after < 0.3 * ours.report.peak_before


def test_keras_fits_in_mixed_precision():
    results, (x, labels) = [], wide_steps.batch(4, 1024, CLASSES)
    for is_enabled in (False, True):
        keras.utils.set_random_seed(0)
        inputs, policy = keras.Input((None, WIDTH)), {"dtype": "mixed_float16"}
        # On a CPU, the plain gradient of these biases would be summed in float16, and be 2% off itself.
        h = keras.layers.MultiHeadAttention(2, 4, dropout=0.1, use_bias=False, **policy)(inputs, inputs)
        model = keras.Model(inputs, keras.layers.Dense(CLASSES, **policy)(h))
        optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(1.0), initial_scale=256)
        model.compile(
            optimizer, keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"], jit_compile=False
        )
        reports, start = enable(model, memory="auto") if is_enabled else [], model.get_weights()
        history = model.fit(x, labels, batch_size=2, shuffle=False, verbose=0).history
        changes = np.concatenate([(new - old).ravel() for new, old in zip(model.get_weights(), start)])
        results.append([changes, *map(np.array, history.values())])
    assert len(reports[0].regions) == 2
    assert_close(*results, tolerance=1e-2)


def test_a_saved_graph_is_split_by_the_command(tmp_path):
    with built(is_static=True) as model:
        v1.add_to_collection("losses", model.loss)
        v1.train.GradientDescentOptimizer(1.0).minimize(model.loss)
        v1.train.export_meta_graph(str(tmp_path / "plain.meta"))
        feed = {tensor.name: value for tensor, value in model.feed().items()}
    arguments = tmp_path / "plain.meta", "--memory", "auto"
    output("rewrite", *arguments, "-o", tmp_path / "split.meta")
    assert "what runs in pieces" in output("inspect", *arguments)
    assert "what runs in pieces" not in output("inspect", *arguments, "--no-chunk")
    output("check", tmp_path / "split.meta")
    results = []
    for name in ("plain", "split"):
        with tf.Graph().as_default():
            v1.train.import_meta_graph(str(tmp_path / f"{name}.meta"))
            with session() as opened:
                types = ops_that_run(opened, v1.get_collection("train_op"), feed)
                results.append(opened.run(v1.trainable_variables()))
    assert "NextIteration" in types
    assert_close(*results, tolerance=1e-5)


def test_the_report_shows_each_region_and_what_stays_whole_in_every_form():
    with built(wide_steps.attention_with_dropout) as model:
        report = model.rewrite(shapes={model.x: (2, 1024, WIDTH), model.labels: (2, 1024)})
    assert [(r.axis, r.pieces, r.shape) for r in report.regions] == [(2, 16, (2, 4, 1024, 1024))] * 2
    assert "is kept: holds a random draw that cannot be replayed" in report.unsplit[0].reason
    for text in (str(report), report.to_html(), report._repr_html_()):
        assert "split along axis 2 into 16 pieces" in text
        assert "and is not split" in text
    assert Report.from_json(report.to_json()) == report
    assert json.loads(report.to_json())["regions"][0]["pieces"] == 16


@pytest.mark.parametrize(
    ("read", "reason"),
    [
        (lambda logits: tf.cumsum(tf.nn.softmax(logits), 0), "needs it whole"),
        (lambda logits: tf.roll(logits, 1, 0), "it is not known how to split"),
    ],
)
def test_the_report_says_why_the_floor_is_not_split(read, reason):
    with tf.Graph().as_default():
        head = v1.Variable(data(WIDTH, 1024))
        loss = tf.reduce_sum(tf.sin(read(v1.placeholder(tf.float32, [2048, WIDTH]) @ head)))
        report = gradcheckpoint.analyze(loss, tf.gradients(loss, head), memory="auto")
    (entry,) = report.unsplit
    assert entry.bytes == 8 * MIB
    assert reason in entry.reason


def test_a_metric_outside_the_targets_is_named_and_under_a_budget_warned_of():
    with built(wide_steps.masked_head_with_accuracy) as model:
        gradients = tf.gradients(model.loss, model.weights)
        with pytest.warns(gradcheckpoint.CheckpointWarning, match="ArgMax reads BiasAdd:0"):
            gradcheckpoint.analyze(model.loss, gradients, memory=14 * MIB, shapes=model.shapes)
        report = model.rewrite(gradients)
    assert any(note.startswith("ArgMax reads BiasAdd:0, and is no part of the targets") for note in report.notes)


def test_what_a_custom_gradient_leaves_unread_is_not_taken_for_a_metric():
    with tf.Graph().as_default():
        x, up, down = (tf.Variable(tf.ones(shape)) for shape in ([2048, 8], [8, 2048], [2048, 8]))
        loss = tf.reduce_mean(tf.square(tf.nn.silu(x @ up) @ down))
        report = gradcheckpoint.analyze(loss, tf.gradients(loss, [up, down]), memory="auto")
    assert report.regions
    assert not report.notes


def test_a_longer_sequence_fits_in_pieces():
    with built(wide_steps.masked_attention) as model:
        train = v1.train.AdamOptimizer().minimize(model.loss)
        options = {"shapes": {model.x: (1, None, WIDTH), model.labels: (1, None)}, "memory": "256MiB total"}
        whole, split = (
            gradcheckpoint.largest_fit(model.loss, train, chunk=chunk, **options) for chunk in (False, True)
        )
    assert split > 8 * whole
