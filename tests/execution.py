"""One model run through every way of taking a gradient."""

import contextlib

import numpy as np
import tensorflow as tf

SESSIONS = ["session", "session_v1", "session_ref"]
GRAPHS = [*SESSIONS, "function", "function_gradients", "tape_outside"]
MODES = [*GRAPHS, "xla", "eager"]


def values(*shape, seed=0, scale=0.5):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


@contextlib.contextmanager
def session_graph(mode):
    was_v2 = tf.compat.v1.control_flow_v2_enabled()
    (tf.compat.v1.enable_control_flow_v2 if mode == "session" else tf.compat.v1.disable_control_flow_v2)()
    try:
        with tf.Graph().as_default():
            yield
    finally:
        (tf.compat.v1.enable_control_flow_v2 if was_v2 else tf.compat.v1.disable_control_flow_v2)()


@contextlib.contextmanager
def stepper(mode, model):
    """Yields a function that runs one step and gives (loss, gradients, extras), as arrays.

    ``model(variable)`` makes its variables with ``variable(value)`` and gives ``(forward, sources)``.
    ``forward()`` gives a loss, or a loss and anything else to fetch.
    """

    def split(result):
        return result if isinstance(result, tuple) else (result, ())

    if mode in SESSIONS:
        with session_graph(mode):
            forward, sources = model(lambda v, **k: tf.compat.v1.Variable(v, use_resource=mode != "session_ref", **k))
            loss, extras = split(forward())
            gradients = tf.gradients(loss, sources)
            fetches = (loss, [g for g in gradients if g is not None], extras)
            with tf.compat.v1.Session() as session:
                session.run(tf.compat.v1.global_variables_initializer())

                def run():
                    value, found, more = session.run(fetches)
                    return value, [None if g is None else found.pop(0) for g in gradients], more

                yield run
        return

    forward, sources = model(tf.Variable)
    if mode == "tape_outside":
        forward = tf.function(forward, autograph=False)

    def step():
        if mode == "function_gradients":
            loss, extras = split(forward())
            return loss, tf.gradients(loss, sources), extras
        with tf.GradientTape() as tape:
            loss, extras = split(forward())
        return loss, tape.gradient(loss, sources), extras

    if mode not in ("eager", "tape_outside"):
        step = tf.function(step, autograph=False, jit_compile=mode == "xla")
    yield lambda: tf.nest.map_structure(lambda x: x.numpy() if isinstance(x, tf.Tensor) else x, step())


def run(mode, model, steps=1):
    with stepper(mode, model) as step:
        return [step() for _ in range(steps)][-1]


def is_sparse(value):
    return hasattr(value, "indices")


def dense(value):
    if not is_sparse(value):
        return value
    result = np.zeros(np.asarray(value.dense_shape), np.float32)
    np.add.at(result, np.asarray(value.indices), np.asarray(value.values))
    return result


def assert_same(ours, plain):
    np.testing.assert_allclose(ours[0], plain[0], rtol=1e-5, atol=1e-6)
    assert [g is None for g in ours[1]] == [g is None for g in plain[1]]
    for a, b in zip([*ours[1], *ours[2]], [*plain[1], *plain[2]]):
        if a is not None:
            np.testing.assert_allclose(dense(a), dense(b), rtol=2e-4, atol=2e-5)
