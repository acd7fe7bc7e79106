"""Under ``jit_compile=True``, XLA's compiler judges the plans."""

import pytest
import tensorflow as tf
from function_steps import count_copies, kernels, layers, training
from support import MIB, assert_close, data

import gradcheckpoint
from gradcheckpoint import BudgetError, CheckpointWarning
from gradcheckpoint.tf import private_xla

pytestmark = pytest.mark.filterwarnings("error::gradcheckpoint.CheckpointWarning")
X = tf.constant(data(8192, 32))  # 1 MiB


def compiled(memory, forward=layers, **arguments):
    weights = kernels(24, 32)
    step = training(lambda x: forward(x, weights), weights)
    if memory is None:
        return tf.function(step, jit_compile=True, autograph=False)
    return gradcheckpoint.function(step, memory=memory, jit_compile=True, autograph=False, **arguments)


def bytes_of(function, *inputs):
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in inputs]
    return private_xla.compiled_bytes(function.get_concrete_function(*inputs), specs)


def test_the_report_has_the_compilers_figures_and_a_share_is_of_those():
    plain, ours = compiled(None), compiled("50%", input_signature=[tf.TensorSpec([None, 32])])
    assert_close(ours(X), plain(X))
    assert ours.report.peak_before == pytest.approx(bytes_of(plain, X), rel=0.01)
    assert ours.report.peak_after == pytest.approx(bytes_of(ours, X), rel=0.01)
    assert 2 * MIB < ours.report.peak_after <= ours.report.peak_before / 2


def test_a_budget_that_no_compiled_plan_meets_names_one_that_does():
    with pytest.raises(BudgetError, match="XLA compiles the plain step into") as caught:
        compiled("1MiB").get_concrete_function(X)
    ours = compiled(caught.value.minimum)
    assert bytes_of(ours, X) <= caught.value.minimum < ours.report.peak_before / 2


def test_a_plan_that_compiles_worse_than_the_plain_step_is_not_made():
    x, labels = tf.constant(data(256, 16)), tf.range(256)
    weights = [tf.Variable(data(16, 16)), tf.Variable(data(16, 8192)), tf.Variable(tf.zeros([8192]))]

    def step(x):
        with tf.GradientTape() as tape:
            logits = 30 * tf.tanh((tf.nn.gelu(x @ weights[0]) @ weights[1] + weights[2]) / 30)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        return tape.gradient(loss, weights)

    ours = gradcheckpoint.function(step, memory="auto", chunk=False, jit_compile=True, autograph=False)
    with pytest.warns(CheckpointWarning, match="nothing is recomputed: XLA compiles the plain step into"):
        assert count_copies(ours, x) == 0
    assert ours.report.peak_after == ours.report.peak_before == bytes_of(ours, x)


def test_a_plan_that_the_compiler_cannot_be_asked_about_says_so():
    other = "cpu" if tf.config.list_logical_devices("GPU") else "gpu"
    with pytest.warns(CheckpointWarning, match="not asked about the plan, as the step is planned for another device"):
        auto, ours = compiled("auto", device=other), compiled("60%", device=other)
        assert count_copies(ours, X) == count_copies(auto, X) > 0
        ample, tight = compiled("100%", device=other), compiled(auto.report.peak_after - MIB, device=other)
        assert count_copies(ample, X) == 0 < count_copies(tight, X)
    assert tight.report.peak_after < ours.report.peak_after == auto.report.peak_after

    weights = kernels(24, 32)
    step = training(lambda x, shape: layers(tf.ensure_shape(tf.reshape(x, shape), X.shape), weights), weights)
    ours = gradcheckpoint.function(step, memory="auto", jit_compile=True, autograph=False)
    with pytest.warns(CheckpointWarning, match="cannot compile the step from sizes alone"):
        assert count_copies(ours, X, tf.shape(X))
