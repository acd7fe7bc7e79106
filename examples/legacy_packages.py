"""Imports ``bert-tensorflow`` and ``mesh-tensorflow``, unmodified, on a TensorFlow that they were not written for.

This only restores names that TensorFlow has since removed. None of it has to do with checkpointing.
"""

import importlib
import sys
import types

import tensorflow.compat.v1 as tf


def _layer_norm(inputs, begin_norm_axis, begin_params_axis, scope=None):
    """``tf.contrib.layers.layer_norm`` over the last axis, which is all that BERT asks of it."""
    with tf.variable_scope(scope, default_name="LayerNorm"):
        beta = tf.get_variable("beta", inputs.shape[-1:], initializer=tf.zeros_initializer())
        gamma = tf.get_variable("gamma", inputs.shape[-1:], initializer=tf.ones_initializer())
        mean, variance = tf.nn.moments(inputs, [-1], keepdims=True)
        return tf.nn.batch_normalization(inputs, mean, variance, beta, gamma, variance_epsilon=1e-12)


def _dense(inputs, units, activation, kernel_initializer):
    """``tf.layers.dense``, as BERT's pooler calls it."""
    with tf.variable_scope(None, default_name="dense"):
        kernel = tf.get_variable("kernel", [inputs.shape[-1], units], initializer=kernel_initializer)
        bias = tf.get_variable("bias", [units], initializer=tf.zeros_initializer())
        return activation(tf.nn.bias_add(tf.matmul(inputs, kernel), bias))


def import_bert(name):
    """Return the module ``bert.<name>``."""
    if not hasattr(tf, "estimator"):  # tf.layers left with it, in TensorFlow 2.16
        tf.layers = types.SimpleNamespace(dense=_dense)
    sys.modules["tensorflow.contrib"] = types.SimpleNamespace(layers=types.SimpleNamespace(layer_norm=_layer_norm))
    try:
        return importlib.import_module(f"bert.{name}")
    finally:
        del sys.modules["tensorflow.contrib"]


def import_mesh():
    """Return the module ``mesh_tensorflow``."""
    ops = importlib.import_module("tensorflow.python.framework.ops")
    ops.register_tensor_conversion_function = tf.register_tensor_conversion_function
    if hasattr(tf, "estimator"):
        return importlib.import_module("mesh_tensorflow")
    tf.estimator = tf.train  # Mesh TensorFlow subclasses two of its hooks, which tf.train has too
    try:
        return importlib.import_module("mesh_tensorflow")
    finally:
        del tf.estimator
