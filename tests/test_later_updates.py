"""A copy sees the value that its original saw, even if the variable's update is made after the rewrite."""

import threading

import numpy as np
import pytest
import tensorflow as tf
from support import BOTH, Setting, assert_close, copies, feed, mean_square, session, v1

import gradcheckpoint
from gradcheckpoint.tf import barriers, walk


@pytest.mark.parametrize("trainable", BOTH)
@pytest.mark.parametrize("resource", BOTH)
def test_a_variable_may_be_updated_before_the_gradients_of_others_are_there(resource, trainable):
    updated = threading.Event()

    def one_after_the_update():
        assert updated.wait(60)
        return np.float32(1)

    setting = Setting(resource=resource)
    with setting.graph() as graph:
        table, kernel = setting.variable(6, 4, trainable=trainable), setting.variable(4, 4)
        with gradcheckpoint.scope():
            h = tf.sin(tf.tanh(tf.gather(table, tf.range(32) % 6) @ kernel))
        loss = mean_square(h)
        with tf.control_dependencies([loss]):
            late_one = tf.reshape(tf.numpy_function(one_after_the_update, [], tf.float32), [])
        ours = gradcheckpoint.gradients(loss, [kernel], late_one)
        with tf.control_dependencies([v1.train.GradientDescentOptimizer(10.0).minimize(loss, var_list=[table])]):
            signal = tf.numpy_function(updated.set, [], [])
        plain = tf.gradients(loss, [kernel])
        assert copies(graph)
        with session(inter_op_parallelism_threads=4, use_per_session_threads=True) as opened:
            expected = opened.run(plain)
            assert_close(opened.run([ours, signal])[0], expected)


@pytest.mark.parametrize("part", [lambda w: w[0], lambda w: tf.unstack(w)[0]], ids=["index", "unstack"])
def test_the_gradient_of_a_reference_variable_waits_for_copies_that_read_a_slice_of_it(part):
    setting = Setting(resource=False)
    with setting.graph() as graph:
        x, _ = feed(64, 16)
        kernels = [setting.variable(2, 16, 16) for _ in range(2)]
        slices = [part(kernel) for kernel in kernels]
        with gradcheckpoint.scope():
            left, right = (x @ piece for piece in slices)
        grads = gradcheckpoint.gradients(mean_square(left * right), kernels)
    for piece, gradient in zip(slices, grads):
        readers = set(piece.consumers()) & set(copies(graph))
        assert readers
        assert readers <= walk.ancestors([gradient.op]).keys()


def test_a_constant_that_waits_for_a_branch_is_there_though_the_branch_is_not_taken():
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, [])
        in_branch = tf.sin(tf.raw_ops.Switch(data=x, pred=x > 0)[1])
        with tf.control_dependencies([barriers.after_either_branch([in_branch.op])]):
            folded_late = v1.placeholder_with_default(2.0, [])  # Grappler leaves this to the session's own folding.
        with session() as opened:
            assert opened.run(folded_late * x, {x: -1}) == -2
