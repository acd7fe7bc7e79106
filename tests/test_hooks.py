"""A hook into TensorFlow's private API that has stopped working is reported when a feature first needs it."""

import contextlib
import subprocess
import sys

import pytest
import tensorflow as tf
from support import Setting, chain
from tensorflow.python.framework import op_callbacks

import gradcheckpoint
from gradcheckpoint.tf import hooks, private, private_backward, private_eager, private_tape, private_trace

CHECKS = [value for name, value in vars(hooks).items() if name.startswith("check_")]


@pytest.fixture(autouse=True)
def _first_use():
    for cached in (*CHECKS, hooks._warn_if_untested):
        cached.cache_clear()


def in_a_session():
    with Setting().graph():
        model = chain(Setting())
        with gradcheckpoint.installed():
            tf.compat.v1.train.GradientDescentOptimizer(0.1).minimize(model.loss)


def gradient(function=tf.sin):
    x = tf.ones([4, 4])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x)


def in_a_function():
    gradcheckpoint.function(gradient, memory="auto", autograph=False)()


def eagerly():
    gradient(gradcheckpoint.recompute_grad(tf.sin))


def ignore(*arguments, **keywords):
    return contextlib.nullcontext()


BROKEN = [
    (private, "set_input", in_a_session, "edit the ops"),
    (private, "set_attr", in_a_session, "edit the ops"),
    (private, "attr_scope", in_a_session, "mark ops"),
    (op_callbacks, "add_op_callback", in_a_session, "replace random draws"),
    (private, "replacing_gradients", in_a_session, "tf.gradients in optimizers"),
    (private_trace, "when_traced", in_a_function, "when its trace ends"),
    (private, "drop_ops", in_a_function, "when its trace ends"),
    (private_trace.Patches, "_patch", in_a_function, "see the gradients"),
    (private_tape, "set_gradient", eagerly, "a gradient of its own"),
    (private_backward, "making_ops", eagerly, "follow a backward pass"),
    (private_eager, "running_ops", eagerly, "that eager code uses"),
    (private_eager, "calling_functions", eagerly, "that eager code uses"),
]


@pytest.mark.parametrize(("home", "name", "use", "purpose"), BROKEN, ids=[case[1] for case in BROKEN])
def test_a_hook_without_effect_is_an_error(home, name, use, purpose, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(home, name, ignore)
        with pytest.raises(gradcheckpoint.CheckpointError, match=f"TensorFlow {tf.__version__} does not .*{purpose}"):
            use()
    use()


def test_the_checks_leave_no_op_in_the_callers_graph():
    with tf.Graph().as_default() as graph:
        for check in CHECKS:
            check()
    assert not graph.get_operations() and not graph.as_graph_def().library.function


def test_a_newer_tensorflow_gets_one_warning(monkeypatch):
    monkeypatch.setattr(tf, "__version__", "2.100.0-rc1")
    with pytest.warns(gradcheckpoint.CheckpointWarning) as caught:
        in_a_session()
        eagerly()
    assert [str(w.message) for w in caught if "tested up to" in str(w.message)] == [
        "gradcheckpoint is tested up to TensorFlow 2.22, but this is 2.100.0-rc1"
    ]


@pytest.mark.slow
def test_a_private_module_that_is_gone_is_named():
    code = """
import sys, tensorflow, gradcheckpoint
sys.modules["tensorflow.python.eager.polymorphic_function"] = None
gradcheckpoint.function
"""
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "CheckpointError: TensorFlow" in error and "polymorphic_function" in error
