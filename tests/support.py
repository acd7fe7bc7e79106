"""What the engine's tests share: a graph built twice, and the plain gradients to hold ours against."""

import contextlib
import dataclasses
import math

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.ops import control_flow_util

import gradcheckpoint
from tests.allocator import peak_of

v1 = tf.compat.v1
MIB = 2**20


@dataclasses.dataclass
class Model:
    loss: tf.Tensor
    variables: list
    feeds: list = dataclasses.field(default_factory=lambda: [{}])
    extra: dict = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Setting:
    """One way to build and to rewrite a graph."""

    functional: bool = False
    resource: bool = True
    memory: object = None

    def __str__(self):
        flow = "functional" if self.functional else "switch"
        return f"{flow}-{'resource' if self.resource else 'reference'}-{self.memory or 'scopes'}"

    @contextlib.contextmanager
    def graph(self):
        before = control_flow_util.ENABLE_CONTROL_FLOW_V2
        control_flow_util.ENABLE_CONTROL_FLOW_V2 = self.functional
        try:
            with tf.Graph().as_default() as graph:
                v1.set_random_seed(7)
                yield graph
        finally:
            control_flow_util.ENABLE_CONTROL_FLOW_V2 = before

    def scope(self, *arguments):
        """A scope, unless the planner is to do without."""
        return contextlib.nullcontext() if self.memory else gradcheckpoint.scope(*arguments)

    def variable(self, *shape, **arguments):
        count = len(v1.global_variables())
        value = data(*shape, seed=100 + count) / math.sqrt(math.prod(shape[:-1]))
        return v1.Variable(value, use_resource=self.resource, **arguments)


def settings(functional=(False,), resource=(True,), memory=(None, "min")):
    """Parametrize a test over settings. Functional control flow does not take reference variables."""
    values = [Setting(f, r, m) for f in functional for r in resource for m in memory if r or not f]
    return pytest.mark.parametrize("setting", values, ids=str)


BOTH = (False, True)


def data(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def mean_square(x):
    return tf.reduce_mean(tf.square(x))


def feed(*shape, unknown_batch=False):
    """A placeholder and a feed for it."""
    x = v1.placeholder(tf.float32, [None, *shape[1:]] if unknown_batch else shape, name="x")
    return x, {x: data(*shape)}


def chain(setting, depth=8, rows=64, width=16, per_scope=2, unknown_batch=False):
    h, values = feed(rows, width, unknown_batch=unknown_batch)
    kernels = [setting.variable(width, width) for _ in range(depth)]
    for start in range(0, depth, per_scope):
        with setting.scope():
            for kernel in kernels[start : start + per_scope]:
                h = tf.tanh(h @ kernel)
    return Model(mean_square(h), kernels, [values])


@contextlib.contextmanager
def session(graph=None, **config):
    graph = graph or v1.get_default_graph()
    with graph.as_default():
        initializer = v1.global_variables_initializer()
    with contextlib.closing(v1.Session(graph=graph, config=v1.ConfigProto(**config) if config else None)) as opened:
        opened.run(initializer)
        yield opened


def dense(gradient):
    if not hasattr(gradient, "indices"):
        return np.asarray(gradient, np.float64)
    result = np.zeros(gradient.dense_shape)
    np.add.at(result, gradient.indices, gradient.values)
    return result


def assert_close(ours, plain, tolerance=1e-4):
    assert len(ours) == len(plain)
    for mine, theirs in zip(map(dense, ours), map(dense, plain)):
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=tolerance * np.abs(theirs).max(initial=0) + 1e-12)


def copies(graph):
    return [op for op in graph.get_operations() if "_gradcheckpoint_copy_of" in op.node_def.attr]


def check(build, setting, tolerance=1e-4, must_copy=True, config=None, **options):
    """Hold our gradients against plain ones: fetched alone against a twin graph's, then both in one run.

    Returns the rewritten graph's model and our gradients.
    """
    with setting.graph():
        twin = build(setting)
        plain = tf.gradients(twin.loss, twin.variables)
        with session(**config or {}) as opened:
            expected = [opened.run([twin.loss, *plain], values) for values in twin.feeds]
    assert any(np.abs(dense(gradient)).max() > 0 for gradient in expected[0][1:])
    with setting.graph() as graph:
        model = build(setting)
        plain = tf.gradients(model.loss, model.variables)
        ours = gradcheckpoint.gradients(model.loss, model.variables, memory=setting.memory, **options)
        assert copies(graph) or not must_copy
        assert [type(gradient) for gradient in ours] == [type(gradient) for gradient in plain]
        with session(**config or {}) as opened:
            for values, wanted in zip(model.feeds, expected):
                assert_close(opened.run([model.loss, *ours], values), wanted, tolerance)
            for values in model.feeds:
                assert_close(*opened.run([ours, plain], values), tolerance)
    return model, ours


def peak(targets, values=None, **config):
    """The allocator's peak for one step of the default graph."""
    with session(**config) as opened:
        return peak_of(lambda: opened.run(targets, values), repeats=3)
