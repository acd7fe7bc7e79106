import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from example_modules import import_example

import gradcheckpoint
from tests.allocator import peak_of

example = import_example("bert_finetune", needs="bert")


def config(layers, width):
    return example.modeling.BertConfig(100, width, layers, num_attention_heads=4, intermediate_size=4 * width)


def random_batch(rows, length):
    ids = np.random.default_rng(0).integers(1, 100, [rows, length], np.int32)
    return ids, np.ones_like(ids), ids[:, 0] % 2


def gradients_and_peak(differentiate):
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        batch = random_batch(8, 256)
        inputs = [tf.placeholder(tf.int32, array.shape) for array in batch]
        gradients = differentiate(example.classification_loss(config(10, 128), *inputs), tf.trainable_variables())
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            runs = []

            def step():
                values = session.run(gradients, dict(zip(inputs, batch)))
                runs.append(np.concatenate([getattr(value, "values", value).ravel() for value in values]))

            return runs, peak_of(step)


@pytest.mark.allocator
def test_a_scope_per_layer_gives_the_same_gradients_in_a_quarter_of_the_memory():
    plain, plain_peak = gradients_and_peak(tf.gradients)
    ours, peak = gradients_and_peak(lambda ys, xs: gradcheckpoint.gradients(ys, xs, scopes=example.LAYERS))
    assert not np.allclose(plain[0], plain[1])  # dropout is on
    np.testing.assert_allclose(ours, plain, atol=1e-4 * np.abs(plain).max())
    assert peak < 0.25 * plain_peak


@pytest.mark.allocator
def test_fine_tuning_gives_the_same_losses():
    job = config(2, 32), None, random_batch(4, 32), 4
    plain, _ = example.fine_tune(*job)
    ours, _ = example.fine_tune(*job, scopes=example.LAYERS)
    np.testing.assert_allclose(ours, plain, rtol=1e-5)


def test_weights_load_from_the_hubs_names():
    rng = np.random.default_rng(0)
    kernel, table, old, new = rng.random((3, 2)), rng.random((5, 2)), rng.random(2), rng.random(2)
    cases = {
        "bert/encoder/layer_10/output/dense/kernel": ("bert.encoder.layer.10.output.dense.weight", kernel, kernel.T),
        "bert/embeddings/word_embeddings": ("bert.embeddings.word_embeddings.weight", table, table),
        "bert/embeddings/LayerNorm/gamma": ("bert.embeddings.LayerNorm.gamma", old, old),
        "bert/embeddings/LayerNorm/beta": ("bert.embeddings.LayerNorm.bias", new, new),
    }
    with tf.Graph().as_default(), tf.Session() as session:
        variables = {name: tf.get_variable(name, expected.shape) for name, (_, _, expected) in cases.items()}
        example.load(session, {key: stored for key, stored, _ in cases.values()})
        for name, value in session.run(variables).items():
            np.testing.assert_allclose(value, cases[name][2], rtol=1e-6)
