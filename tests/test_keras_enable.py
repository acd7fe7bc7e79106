"""``hosts.keras.enable`` trains to the weights of the plain model. TensorFlow 2.13 runs these with Keras 2."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, data

import gradcheckpoint
from gradcheckpoint.hosts.keras import enable
from tests.allocator import peak_of

pytestmark = pytest.mark.filterwarnings("error::gradcheckpoint.CheckpointWarning")
IS_KERAS_3 = keras.__version__ >= "3"


def stack(depth=3, width=16, dtype=None, kind=keras.Model, extra=lambda h: h):
    x = h = keras.Input((width,))
    for _ in range(depth):
        h = keras.layers.Dense(width, use_bias=False, dtype=dtype)(h)
        h = keras.layers.Activation("tanh", dtype=dtype)(keras.layers.BatchNormalization(dtype=dtype)(h))
        h = extra(keras.layers.Dropout(0.1, dtype=dtype)(h))
    return kind(x, keras.layers.Activation("linear", dtype="float32")(h), name="stack")


def twins(build, optimizer=lambda: keras.optimizers.SGD(0.1), options=None, **compiling):
    models = []
    for _ in range(2):
        keras.utils.set_random_seed(5)
        models.append(build())
        models[-1].compile(optimizer(), "mse", **compiling)
    return *models, enable(models[1], **options or {"memory": "auto"})


def fit_both(plain, ours, x=None, y=None, tolerance=1e-4, **arguments):
    x, y = data(80, 16) if x is None else x, data(80, 16, seed=1) if y is None else y
    losses = []
    for model in (plain, ours):
        tf.random.set_seed(1)
        history = model.fit(x, y, **{"batch_size": 32, "epochs": 2, **arguments}, shuffle=False, verbose=0)
        losses.append(history.history["loss"])
    assert_close([losses[1], *ours.get_weights()], [losses[0], *plain.get_weights()], tolerance)


@pytest.mark.allocator
@pytest.mark.skipif(not IS_KERAS_3, reason="the target is set for Keras 3")
def test_20_blocks_peak_under_035_and_reach_the_same_weights():
    plain, ours, _ = twins(lambda: stack(20, 32))
    x, y = tf.constant(data(4096, 32)), tf.constant(data(4096, 32, seed=1))
    peaks = []
    for model in (plain, ours):
        tf.random.set_seed(1)
        peaks.append(peak_of(lambda model=model: model.train_on_batch(x, y), repeats=2))
    assert peaks[1] < 0.35 * peaks[0]
    assert_close(ours.get_weights(), plain.get_weights(), 1e-3)


def with_large_weights():
    """The last layer is used three times: at both ends, and once more without a gradient."""
    shared, x = keras.layers.Dense(512, "tanh"), keras.Input((512,))
    h = shared(x)
    for _ in range(16):
        h = keras.layers.Dense(512, "tanh")(h)
    return keras.Model(x, shared(h) + keras.layers.Lambda(tf.stop_gradient, output_shape=(512,))(shared(x)))


@pytest.mark.allocator
@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_each_weight_is_updated_before_the_other_gradients_are_made(name):
    settings = {"epsilon": 0.01} if name == "Adam" else {}  # or Adam magnifies the rounding of gradients near 0
    plain, ours, reports = twins(with_large_weights, lambda: getattr(keras.optimizers, name)(0.01, **settings))
    x, y = tf.constant(data(16, 512)), tf.constant(data(16, 512, seed=1))
    peaks = [peak_of(lambda model=model: model.train_on_batch(x, y), repeats=2) for model in (plain, ours)]
    assert max(peaks[1], reports[-1].peak_after) < 8 * 2**20  # The gradients have 17 MiB.
    assert_close(ours.get_weights(), plain.get_weights(), 1e-4)


@pytest.mark.skipif(not IS_KERAS_3, reason="XLA ignores the seeds of Keras 2's dropout")
def test_xla():
    plain, ours, reports = twins(lambda: stack(2), jit_compile=True)
    fit_both(plain, ours, batch_size=40)
    assert reports[-1].recomputed


def test_a_last_smaller_batch_and_several_steps_in_one_call():
    options = {"memory": "auto", "shapes": {"x": (32, 16)}}
    plain, ours, reports = twins(stack, lambda: keras.optimizers.Adam(clipnorm=1.0), options, steps_per_execution=2)
    fit_both(plain, ours, tolerance=1e-3)
    assert (32, 16) in {entry.shape for entry in reports[-1].recomputed}


def test_mixed_precision_with_loss_scaling():
    def optimizer():
        return keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.1))

    plain, ours, reports = twins(lambda: stack(dtype="mixed_float16"), optimizer)
    fit_both(plain, ours, tolerance=2e-2, batch_size=40)
    assert reports[-1].recomputed


class Penalized(keras.layers.Layer):
    def call(self, h):
        with gradcheckpoint.scope():
            h = tf.sin(tf.sin(h))
            self.add_loss(0.1 * tf.reduce_mean(tf.square(h)))
        return h


class OwnStep(keras.Model):
    def train_step(self, batch):
        x, y = batch
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.abs(self(x, training=True) - y)) + sum(self.losses)
        self.optimizer.apply_gradients(zip(tape.gradient(loss, self.trainable_weights), self.trainable_weights))
        return {"own": loss}


@pytest.mark.filterwarnings("ignore:scope.. has no effect")
def test_scopes_add_loss_and_a_custom_train_step():
    plain, ours, reports = twins(lambda: stack(2, kind=OwnStep, extra=lambda h: Penalized()(h)), options={"keep": []})
    for model in (plain, ours):
        tf.random.set_seed(1)
        model.fit(data(64, 16), data(64, 16, seed=1), shuffle=False, verbose=0)
    assert_close(ours.get_weights(), plain.get_weights())
    assert all("Sin" in entry.name for entry in reports[-1].recomputed) and reports[-1].recomputed


def test_masks_embeddings_attention_and_a_recurrent_layer():
    def build():
        ids = keras.Input((6,), dtype="int32")
        h = keras.layers.Embedding(20, 8, mask_zero=True)(ids)
        for _ in range(2):
            h = keras.layers.LayerNormalization()(keras.layers.MultiHeadAttention(2, 4, use_bias=False)(h, h))
        return keras.Model(ids, keras.layers.GRU(4)(h))

    plain, ours, reports = twins(build)
    ids = np.arange(64 * 6).reshape(64, 6) % 19 + 1
    ids[::2, 3:] = 0
    fit_both(plain, ours, ids, data(64, 4), tolerance=1e-3, epochs=1)
    assert reports[-1].recomputed


def test_the_model_saves_without_a_trace_of_gradcheckpoint(tmp_path):
    _, model, first = twins(lambda: stack(3))
    x = data(32, 16)
    second = enable(model, memory="min")
    model.train_on_batch(x, x)
    assert second and not first
    path = tmp_path / "model.keras"
    model.save(path)
    assert b"gradcheckpoint" not in path.read_bytes()
    loaded = keras.models.load_model(path)
    assert "train_step" not in vars(loaded)
    assert_close([loaded(x)], [model(x)])


def test_misuse():
    with pytest.raises(gradcheckpoint.ConfigError, match="takes a Keras model"):
        enable(keras.layers.Dense(2))
    x = data(8, 16)
    _, model, _ = twins(lambda: stack(1), options={"memory": "auto", "shapes": {"ids": (8, 16)}})
    with pytest.raises(gradcheckpoint.ConfigError, match=r"no input named 'ids'; it has x, y"):
        model.train_on_batch(x, x)
    _, model, _ = twins(lambda: stack(1), run_eagerly=True)
    with pytest.warns(gradcheckpoint.CheckpointWarning, match="not traced"):
        model.train_on_batch(x, x)


@pytest.mark.skipif(not IS_KERAS_3, reason="the model is written for Keras 3")
def test_ragged_and_sparse_inputs_are_sized_by_their_rows():
    from tools.benchmarks.zoo_models import MODELS

    case = MODELS["ragged-sparse"](True)
    case.model.compile("sgd", jit_compile=False, **case.settings)

    def report(**options):
        reports = enable(case.model, memory="auto", **options)
        case.model.train_on_batch(case.x, case.y)
        return reports[-1]

    guessed = report()
    assert (64 * 32, 128) in {entry.shape for entry in guessed.recomputed}
    assert (64 * 32,) in {entry.shape for entry in guessed.unknown_sizes if "an input" in entry.reason}
    given = report(shapes={"x/tokens/values": (3000,), "x/features/values": (700,), "x/features/indices": (700, 2)})
    assert (3000, 128) in {entry.shape for entry in given.recomputed}
    assert not [entry for entry in given.unknown_sizes if "an input" in entry.reason]


@pytest.mark.skipif(not IS_KERAS_3, reason="Keras 2 takes its batch from an iterator inside the step")
def test_sequences_of_varying_length_are_named_by_their_keys():
    batches = [(data(4, length, 8), data(4, length, 8)) for length in (5, 9)]
    dataset = tf.data.Dataset.from_generator(lambda: batches, output_signature=(tf.TensorSpec([None, None, 8]),) * 2)
    model = keras.Sequential([keras.Input((None, 8)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(8)])

    def fit(steps_per_execution=2, **options):
        model.compile("sgd", "mse", steps_per_execution=steps_per_execution)
        enable(model, **options)
        model.fit(dataset, steps_per_epoch=2, shuffle=False, verbose=0)

    with pytest.warns(gradcheckpoint.CheckpointWarning, match=r"guesses: x \[32, 32, 8\], y \[32, 32, 8\]\. Give"):
        fit(memory="auto")
    with pytest.raises(gradcheckpoint.ConfigError, match=r"Give shapes= for x \(None, None, 8\), y "):
        fit(memory="1GiB")
    with pytest.warns(gradcheckpoint.CheckpointWarning, match=r"budget may not hold.*guesses: x \[4, 5, 8\]"):
        fit(1, memory="1GiB")  # Keras shows the step its first batch.
    fit(memory="1GiB", shapes={"x": (4, 9, 8), "y": (4, 9, 8)})
