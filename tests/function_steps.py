"""Steps for the tests of ``gradcheckpoint.function``, and their comparison with a plain ``tf.function``."""

import math

import tensorflow as tf
from support import assert_close, copies, data, mean_square

import gradcheckpoint

ROWS, WIDTH = 64, 16


def kernels(count, width=WIDTH, seed=0):
    return [tf.Variable(data(width, width, seed=seed + n + 1) / math.sqrt(width)) for n in range(count)]


def layers(h, weights):
    for weight in weights:
        h = tf.tanh(h @ weight)
    return h


def descend(tape, loss, variables):
    """Take the gradients, apply them, and return them as dense tensors."""
    gradients = tape.gradient(loss, variables)
    for variable, gradient in zip(variables, gradients):
        if isinstance(gradient, tf.IndexedSlices):
            variable.scatter_sub(gradient)
        else:
            variable.assign_sub(0.5 * gradient)
    return [tf.convert_to_tensor(gradient) for gradient in gradients]


def training(forward, variables):
    """Return a step that trains ``variables`` on the mean square of ``forward``."""

    def step(*inputs):
        with tf.GradientTape() as tape:
            loss = mean_square(forward(*inputs))
        return [loss, *descend(tape, loss, variables)]

    return step


def count_copies(function, *inputs):
    return len(copies(function.get_concrete_function(*inputs).graph))


def compare(build, batches=None, memory="min", options=None, **arguments):
    """Train twins from ``build() -> (step, variables)``, plain and rewritten, and return the rewritten function."""
    batches = batches or [(data(ROWS, WIDTH, seed=50 + n),) for n in range(3)]
    results = []
    for is_ours in (False, True):
        tf.random.set_seed(3)
        step, variables = build()
        if is_ours:
            function = gradcheckpoint.function(step, memory=memory, **options or {}, **arguments)
        else:
            function = tf.function(step, **arguments)
        outputs = [function(*map(tf.constant, batch)) for batch in batches]
        results.append([x.numpy() for x in tf.nest.flatten([outputs, variables]) if x is not None])
    assert_close(results[1], results[0])
    assert function.report.recomputed
    return function
