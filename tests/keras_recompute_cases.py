"""What ``hosts.keras.recompute`` must do on every backend. test_keras_recompute.py runs these on each."""

import functools

import keras
import numpy as np
import pytest
from keras import layers, ops

from gradcheckpoint import ConfigError
from gradcheckpoint.hosts.keras import recompute

BACKEND = keras.backend.backend()


def plain(target):
    return target


def data(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def assert_trains_alike(build, x, y, *, tolerance=2e-5, **options):
    """Two steps from one seed reach the same losses and the same state, batch norm and seeds included."""
    outcomes = []
    for wrap in (plain, recompute):
        keras.utils.set_random_seed(1)
        model = build(wrap)
        model.compile(keras.optimizers.SGD(0.1), "mse", **options)
        losses = [model.train_on_batch(x, y) for _ in range(2)]
        outcomes.append([losses, *(ops.convert_to_numpy(variable) for variable in model.variables)])
    assert len(outcomes[0]) == len(outcomes[1])
    for ours, expected in zip(outcomes[1], outcomes[0]):
        np.testing.assert_allclose(ours, expected, rtol=tolerance, atol=tolerance)
    return model


def block(width=8):
    return keras.Sequential(
        [layers.Dense(width), layers.BatchNormalization(), layers.Activation("tanh"), layers.Dropout(0.3)]
    )


def stack(wrap):
    return keras.Sequential([keras.Input([8]), wrap(block()), wrap(keras.Sequential([wrap(block()), layers.Dense(8)]))])


def test_dropout_and_batch_norm_in_nested_blocks():
    assert_trains_alike(stack, data(16, 8), data(16, 8, seed=1))


@pytest.mark.skipif(BACKEND == "torch", reason="PyTorch always runs eagerly")
def test_eagerly():
    assert_trains_alike(stack, data(16, 8), data(16, 8, seed=1), run_eagerly=True)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="JAX always compiles, and PyTorch needs a C++ compiler to")
def test_compiled():
    assert_trains_alike(stack, data(16, 8), data(16, 8, seed=1), jit_compile=True)


def test_a_decorated_conditional_layer_with_lazy_sublayers_keywords_and_losses():
    def build(wrap):
        class ScaleOffset(layers.Layer):
            def build(self, shapes):
                self.scale = layers.Dense(shapes[0][-1], activity_regularizer="l2")
                self.offset = layers.Dense(shapes[0][-1])
                self.never_called = layers.Dense(1)
                self.dropout = layers.Dropout(0.5, seed=3)

            def compute_output_shape(self, shapes):
                return shapes[0]

            @wrap
            def call(self, inputs, gain=1.0, extra=None):
                x, condition = inputs
                self.add_loss(0.1 * ops.mean(ops.square(x)))
                return self.dropout(x * (gain + self.scale(condition))) + self.offset(condition) + extra["bias"]

        class Model(keras.Model):
            def __init__(self):
                super().__init__()
                self.dense, self.conditional = layers.Dense(4), ScaleOffset()

            def call(self, inputs):
                h = self.dense(inputs[0])
                for _ in range(2):
                    h = self.conditional([h, inputs[1]], gain=0.5, extra={"bias": 0.1 * h})
                return h

        model = Model()
        model([data(2, 4), data(2, 3)])
        return model

    assert_trains_alike(build, [data(16, 4), data(16, 3, seed=2)], data(16, 4, seed=1))


def test_symbolic_inputs_masks_and_attention():
    def build(wrap):
        ids = keras.Input([5], dtype="int32")
        h = wrap(layers.Embedding(7, 8, mask_zero=True))(ids)
        h = wrap(layers.MultiHeadAttention(2, 4, dropout=0.2, seed=1))(h, h)
        return keras.Model(ids, layers.GlobalAveragePooling1D()(wrap(layers.Dense(2))(h)))

    assert_trains_alike(build, np.array([[1, 2, 0, 0, 0], [3, 4, 5, 6, 0]], "int32"), data(2, 2))


def test_recurrent_dropout():
    def build(wrap):
        return keras.Sequential([keras.Input([3, 4]), wrap(layers.SimpleRNN(4, dropout=0.3, recurrent_dropout=0.3))])

    assert_trains_alike(build, data(8, 3, 4), data(8, 4, seed=1))


def test_mixed_precision():
    def build(wrap):
        inner = keras.Sequential([layers.Dense(8, "tanh", dtype="mixed_bfloat16"), layers.Dropout(0.3)])
        return keras.Sequential([keras.Input([8]), wrap(layers.Dense(8, dtype="mixed_bfloat16")), wrap(inner)])

    assert_trains_alike(build, data(16, 8), data(16, 8, seed=1), tolerance=1e-2)


class RunningRange(layers.Layer):
    """Reads its statistics after it has updated them. One of them starts at infinity."""

    def build(self, shape):
        self.mean = self.add_weight(shape=shape[-1:], initializer="zeros", trainable=False)
        self.least = self.add_weight(shape=shape[-1:], initializer=keras.initializers.Constant(np.inf), trainable=False)

    def call(self, x, training=False):
        if training:
            self.mean.assign(0.5 * self.mean + 0.5 * ops.mean(x, 0))
            self.least.assign(ops.minimum(self.least, ops.min(x, 0)))
            return x - self.mean + 0.1 * self.least
        return x


ASSIGN_THEN_READ = {
    "statistics": lambda wrap: wrap(RunningRange()),
    "spectral": lambda wrap: wrap(layers.SpectralNormalization(layers.Dense(8, "tanh"))),
    "read by an inner call": lambda wrap: wrap(layers.SpectralNormalization(wrap(layers.Dense(8, "tanh")))),
}


@pytest.mark.parametrize("eagerly", [False, True] if BACKEND == "tensorflow" else [False])
@pytest.mark.parametrize("kind", ASSIGN_THEN_READ)
def test_a_weight_that_is_assigned_and_then_read(kind, eagerly):
    def build(wrap):
        return keras.Sequential([keras.Input([8]), layers.Dense(8), ASSIGN_THEN_READ[kind](wrap), layers.Dense(8)])

    assert_trains_alike(build, data(16, 8), data(16, 8, seed=1) + 1, run_eagerly=eagerly)


def test_a_model_saves_and_loads_as_a_plain_one(tmp_path):
    model = stack(recompute)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert "gradcheckpoint" not in loaded.to_json()
    np.testing.assert_allclose(ops.convert_to_numpy(loaded(data(2, 8))), ops.convert_to_numpy(model(data(2, 8))))


@pytest.mark.parametrize("is_decorated", [False, True])
def test_a_loaded_model_trains_like_the_plain_one(is_decorated, tmp_path):
    def build(wrap):
        class Gate(layers.Layer):
            def build(self, shape):
                self.scale = self.add_weight(shape=shape[-1:])

            @(wrap if is_decorated else plain)
            def call(self, x):
                return x * ops.sigmoid(x * self.scale)

        model = keras.Sequential([keras.Input([8]), wrap(block()), Gate()])
        model.save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras", {"Gate": Gate})
        if not is_decorated:
            wrap(loaded.layers[0])
        return loaded

    assert_trains_alike(build, data(16, 8), data(16, 8, seed=1))


@(pytest.mark.allocator if BACKEND == "tensorflow" else lambda test: test)
def test_memory_is_saved():
    from tools.benchmarks.keras_blocks import build, peak

    measure = functools.partial(peak, batch=2048)
    assert measure(build("recompute", blocks=8, width=32)) < 0.6 * measure(build("plain", blocks=8, width=32))


def test_what_is_no_layer_is_refused():
    for target in (3, layers.Dense):
        with pytest.raises(ConfigError, match="Keras layer"):
            recompute(target)
    with pytest.raises(ConfigError, match="is not one"):
        recompute(lambda x: x)(ops.ones(2))
    layer = recompute(layers.Dense(2))
    call = layer.call
    assert recompute(layer).call is call


@pytest.mark.skipif(BACKEND != "torch", reason="the other backends keep the old value")
def test_a_weight_that_changes_before_the_gradient_is_refused():
    from gradcheckpoint import GradientError

    layer = recompute(layers.Dense(2, "tanh"))
    y = ops.sum(layer(data(2, 2)))
    layer.bias.assign(layer.bias + 1)
    with pytest.raises(GradientError, match="bias changed"):
        y.backward()


# Last, as importing it patches Keras.
def test_bert4keras3():
    models = pytest.importorskip("bert4keras3.models")

    def build(wrap):
        bert = models.build_transformer_model(
            model="bert",
            vocab_size=50,
            hidden_size=312,
            num_hidden_layers=4,
            num_attention_heads=12,
            intermediate_size=1248,
            hidden_act="gelu",
            max_position=8,
            dropout_rate=0.1,
            attention_dropout_rate=0.1,
        )
        chosen = [layer for layer in bert.layers if type(layer).__name__ in ("MultiHeadAttention", "FeedForward")]
        assert len(chosen) == 8
        for layer in chosen:
            wrap(layer)
        return bert

    ids = np.array([[1, 2, 3, 4, 0, 0], [5, 6, 7, 8, 9, 10]], "int32")
    assert_trains_alike(build, [ids, np.zeros_like(ids)], data(2, 6, 312), tolerance=1e-4)
