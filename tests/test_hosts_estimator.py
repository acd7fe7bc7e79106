import functools
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from example_modules import import_example

from gradcheckpoint import ConfigError
from gradcheckpoint.front import api
from gradcheckpoint.hosts.estimator import checkpointed

if not hasattr(tf, "estimator"):
    pytest.skip("Estimator left TensorFlow in 2.16", allow_module_level=True)

LAYERS = r"bert/encoder/layer_\d+"
ROWS = 8192


@pytest.fixture
def reports(monkeypatch):
    found, rewrite = [], api.rewrite

    def record(*args, **kwargs):
        found.append(rewrite(*args, **kwargs))
        return found[-1]

    monkeypatch.setattr(api, "rewrite", record)
    return found


@pytest.fixture
def old_shapes():
    tf.disable_v2_tensorshape()
    yield
    tf.enable_v2_tensorshape()


def perceptron(features, labels, mode):
    h = features["x"]
    for index in range(9):
        h = tf.tanh(h @ tf.get_variable(f"w{index}", [8, 8], initializer=tf.glorot_normal_initializer(seed=index)))
    if mode == "infer":
        return tf.estimator.EstimatorSpec(mode, predictions=h)
    loss = tf.losses.mean_squared_error(labels, h)
    train_op = tf.train.GradientDescentOptimizer(0.1).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def rows():
    x = np.random.default_rng(0).normal(size=[2 * ROWS, 8]).astype(np.float32)
    return tf.data.Dataset.from_tensor_slices(({"x": x}, x / 4)).batch(ROWS)


def trained_weights(model_fn, folder, **config):
    estimator = tf.estimator.Estimator(model_fn, folder, tf.estimator.RunConfig(**config))
    return estimator.train(rows, steps=2).get_variable_value("w0")


@pytest.mark.allocator
def test_berts_own_model_fn_resumes_a_plain_checkpoint_with_the_same_losses(tmp_path, old_shapes, reports):
    example = import_example("bert_estimator", needs="bert")
    bert = example.bert_model_fn(layers=2, width=32)

    def plain(features, labels, mode, params):
        with tf.variable_scope(tf.get_variable_scope(), use_resource=False):
            spec = bert(features, labels, mode, params)
        assert isinstance(spec, tf.estimator.tpu.TPUEstimatorSpec)
        assert tf.trainable_variables()[0].op.type == "VariableV2"
        return spec

    train = functools.partial(example.train, steps=3, batch=8, length=128)
    first, second = str(tmp_path / "plain"), str(tmp_path / "ours")
    train(plain, first)
    shutil.copytree(first, second)
    tf.train.update_checkpoint_state(second, f"{second}/model.ckpt-3")
    theirs, ours = train(plain, first), train(checkpointed(plain, scopes=LAYERS), second)

    np.testing.assert_allclose(ours.losses, theirs.losses, rtol=1e-4)
    assert len(reports) == 1
    assert max(ours.peaks) < 0.85 * max(theirs.peaks)
    # The same names and values, so the plain model can resume from ours just as well.
    assert tf.train.list_variables(second) == tf.train.list_variables(first)
    stored = [tf.train.load_checkpoint(folder) for folder in (first, second)]
    for name, _ in tf.train.list_variables(first):
        np.testing.assert_allclose(stored[1].get_tensor(name), stored[0].get_tensor(name), atol=1e-4, err_msg=name)


def test_only_training_is_rewritten_and_shapes_go_by_feature_name(tmp_path, reports):
    model_fn = checkpointed(perceptron, memory=11 * ROWS * 8 * 4, shapes={"x": (ROWS, 8), "labels": (ROWS, 8)})
    ours = trained_weights(model_fn, tmp_path / "ours")
    np.testing.assert_allclose(ours, trained_weights(perceptron, tmp_path / "plain"), atol=1e-6)
    estimator = tf.estimator.Estimator(model_fn, tmp_path / "ours")
    assert estimator.evaluate(rows)["global_step"] == 2
    assert next(estimator.predict(rows)).shape == (8,)
    [report] = reports
    assert report.peak_before > 11 * ROWS * 8 * 4 > report.peak_after


MIRRORED = """
import sys, numpy as np, tensorflow as tf
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
tf.get_logger().setLevel("INFO")
from test_hosts_estimator import ROWS, checkpointed, perceptron, trained_weights
def weights(model_fn, name):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    config = tf.compat.v1.ConfigProto(device_count={"CPU": 2}, allow_soft_placement=True)
    return trained_weights(model_fn, f"{sys.argv[1]}/{name}", train_distribute=strategy, session_config=config)
ours = weights(checkpointed(perceptron, memory="auto", shapes={"x": (ROWS, 8), "labels": (ROWS, 8)}), "ours")
np.testing.assert_allclose(ours, weights(perceptron, "plain"), atol=1e-6)
"""


def test_mirrored_replicas_are_rewritten_together(tmp_path):
    # In a process of its own, as logical devices are set before TensorFlow starts.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", MIRRORED, tmp_path], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("INFO:tensorflow:gradcheckpoint:") == 1
    graph = (tmp_path / "ours" / "graph.pbtxt").read_text()
    copies = [node for node in graph.split("\nnode {") if "_gradcheckpoint_copy_of" in node]
    assert all(any(f"CPU:{index}" in node for node in copies) for index in (0, 1))


class Model:
    def __call__(self, mode, features):
        return {"mode": mode, "features": features}

    def method(self, features, config):
        return {"features": features, "config": config}


def with_extras(size, features, depth, mode):
    return size, features, depth, mode


@pytest.mark.parametrize("model_fn", [perceptron, Model(), Model().method, functools.partial(with_extras, 1, depth=2)])
def test_estimator_sees_the_same_arguments(model_fn):
    from tensorflow.python.util.function_utils import fn_args

    wrapped = checkpointed(model_fn, memory="auto")
    assert fn_args(wrapped) == fn_args(model_fn)
    if model_fn is not perceptron:
        arguments = {name: name for name in fn_args(model_fn)}
        assert wrapped(**arguments) == model_fn(**arguments)


def test_bad_options_are_refused_at_once():
    with pytest.raises(ConfigError, match="memory must be"):
        checkpointed(perceptron, memory=0.5)
    with pytest.raises(TypeError, match="memroy"):
        checkpointed(perceptron, memroy="auto")


def test_a_model_fn_in_a_compiled_loop_is_refused():
    with tf.Graph().as_default():
        tf.train.create_global_step()
        model_fn = checkpointed(perceptron, memory="auto")
        with pytest.raises(ConfigError, match="use_tpu=False"):
            tf.tpu.rewrite(lambda x: model_fn({"x": x}, x, "train").loss, [tf.ones([4, 8])])
