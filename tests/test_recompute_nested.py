"""``recompute_grad`` and ``scan`` beside what has a gradient of its own: calls, loops, conds and TensorArrays."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from execution import MODES, assert_same, run, stepper, values
from tensorflow.python.eager import context

from gradcheckpoint import get_recompute_context, recompute_grad, scan, stateless_dropout
from tests.test_loops_nested import repeat
from tests.test_recompute_grad import compare
from tests.test_scan import unrolled


def called(function):
    return tf.function(function, autograph=False)


def repeated(function, h):
    return repeat(function, h, 2, maximum_iterations=2)


def branched(function, h):
    return tf.cond(tf.reduce_sum(h) < 100, lambda: function(h), lambda: h)


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "session_ref"])
def test_a_function_that_is_called_inside_closes_over_variables(mode):
    def model(wrap, variable):
        x, alone, shared = variable(values(4, 3)), variable(values(3, 3, seed=1)), variable(values(3, 3, seed=2))
        layer = called(lambda h: tf.tanh(h @ alone) @ shared)
        return lambda: tf.reduce_sum(wrap(lambda h: layer(h) @ shared)(x * 1.0) ** 2), [x, alone, shared]

    assert all(gradient is not None for gradient in compare(mode, model)[1])


def test_a_tape_in_a_nested_function_watches_a_tensor_from_further_out():
    def gradient(wrap):
        @called
        def outer(scale):
            @called
            def inner(h):
                with tf.GradientTape() as tape:
                    tape.watch(scale)
                    loss = wrap(lambda h: called(lambda h: tf.sin(h * scale))(h) * scale)(h)
                return tape.gradient(loss, scale)

            return inner(tf.constant(2.0))

        return outer(tf.constant(0.5))

    np.testing.assert_allclose(gradient(recompute_grad), np.cos(1) + np.sin(1), rtol=1e-5)


def array_inside(wrap, x):
    return wrap(lambda h: tf.scan(lambda total, row: tf.sin(total + row), h, h[0]))(x)


def array_before(wrap, x):
    return wrap(tf.sin)(tf.map_fn(tf.tanh, x))


def array_around(wrap, x):
    return tf.map_fn(wrap(tf.sin), x)


def array_closed_over(wrap, x):
    rows = tf.TensorArray(tf.float32, 4, clear_after_read=False).unstack(x)
    return wrap(lambda h: tf.sin(h + rows.read(1)))(rows.read(0))


@pytest.mark.parametrize("mode", ["session", "session_v1", "function"])
@pytest.mark.parametrize("layout", [array_inside, array_before, array_around, array_closed_over])
def test_the_gradient_of_a_tensor_array(layout, mode):
    def model(wrap, variable):
        x = variable(values(4, 3))
        return lambda: tf.reduce_sum(layout(wrap, x * 1.0) ** 2), [x]

    compare(mode, model)


@pytest.mark.parametrize("mode", ["session", "session_v1", "session_ref"])
def test_a_loop_inside_closes_over_a_tensor_of_the_loop_outside(mode):
    def model(wrap, variable):
        x, w = variable(values(4, 3)), variable(values(3, 3, seed=1))

        def body(h):
            gate, last = tf.cos(h), repeated(tf.sin, h)
            inner = wrap(lambda y: tf.sin(y * gate))
            return wrap(lambda y: repeated(lambda z: tf.tanh(z @ w) * gate + last + y, inner(y)))(h)

        return lambda: tf.reduce_sum(repeated(body, x * 1.0) ** 2), [x, w]

    compare(mode, model)


@pytest.mark.parametrize(("around", "mode"), [(branched, "session"), (repeated, "session_v1"), (repeated, "session")])
def test_a_scan_in_a_cond_or_a_loop(around, mode):
    def model(loop, variable):
        xs, w = variable(values(5, 3)), variable(values(3, seed=1))

        def layer(xs):
            return loop(lambda carry, x: (tf.sin(carry * w + x),) * 2, xs[0], xs)[1]

        return lambda: tf.reduce_sum(around(layer, xs * 1.0) ** 2), [xs, w]

    assert_same(run(mode, functools.partial(model, scan)), run(mode, functools.partial(model, unrolled)))


def test_a_scan_and_its_gradient_in_one_switch_merge_loop():
    def model(loop, variable):
        xs, w = variable(values(5, 3)), variable(values(3, seed=1))

        def descend(xs):
            last, _ = loop(lambda carry, x: (tf.sin(carry * w + x), None), xs[0], xs)
            return xs - tf.gradients(last, xs)[0]

        return lambda: (tf.reduce_sum(w), [repeated(descend, xs * 1.0)]), [w]

    ours, plain = (run("session_v1", functools.partial(model, loop)) for loop in (scan, unrolled))
    assert_same(ours, plain)


def test_a_scan_that_draws_nothing_may_lie_in_a_loop_of_a_recomputed_function():
    def model(loop, variable):
        wrap = recompute_grad if loop is scan else lambda f: f
        xs, w = variable(values(5, 3)), variable(values(3, seed=1))

        def layer(xs):
            return loop(lambda carry, x: (tf.sin(carry * w + x),) * 2, xs[0], xs)[1]

        return lambda: tf.reduce_sum(wrap(lambda xs: repeated(layer, xs))(xs * 1.0) ** 2), [xs, w]

    assert_same(run("session", functools.partial(model, scan)), run("session", functools.partial(model, unrolled)))


@pytest.mark.parametrize("how", ["context", "branch"])
def test_a_scan_gets_a_new_seed_in_each_run_wherever_its_step_draws(how):
    def dropped(x):
        if how == "context":
            return stateless_dropout(x, 0.5, get_recompute_context().seed)
        return branched(lambda x: tf.nn.dropout(x, 0.5), x)

    def model(variable):
        xs = variable(np.ones((4, 64), np.float32))

        def forward():
            _, ys = scan(lambda carry, x: (carry, dropped(x)), None, xs * 1.0)
            return tf.reduce_sum(ys), [ys]

        return forward, [xs]

    with stepper("session", model) as step:
        (_, (gradient,), (ys,)), (_, _, (later,)) = step(), step()
    np.testing.assert_array_equal(gradient, ys)
    assert len({row.tobytes() for row in [*ys, *later]}) == 8


@pytest.mark.parametrize(("home", "inside"), [("/cpu:1", None), ("/cpu:0", "/cpu:1"), ("/cpu:1", "/cpu:0")])
def test_a_variable_on_another_device_is_updated_once(home, inside):
    def block(h):
        with tf.device(inside):
            return tf.sin(h * scale.assign_add(1.0))

    with tf.Graph().as_default():
        with tf.device(home):
            scale = tf.Variable(1.0, trainable=False)
        x = tf.constant(0.3)
        y = recompute_grad(block)(x)
        (gradient,) = tf.gradients(y, x)
        with tf.compat.v1.Session(config=tf.compat.v1.ConfigProto(device_count={"CPU": 2})) as session:
            session.run(scale.initializer)
            assert session.run([y, gradient]) == pytest.approx([np.sin(0.6), 2 * np.cos(0.6)])
            assert session.run(scale) == 2


def test_xla_still_knows_a_size_that_follows_from_a_scalar():
    @tf.function(jit_compile=True)
    def step(x, is_long, share):
        def block(x):
            return tf.sin(tf.tile(x, [1 + tf.cast(is_long, tf.int32)]) + tf.zeros([tf.cast(share * 8, tf.int32)]))

        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(recompute_grad(block)(x) ** 2)
        return tape.gradient(loss, x)

    x = tf.constant([0.3, 0.4])
    np.testing.assert_allclose(step(x, tf.constant(True), tf.constant(0.5)), 2 * np.sin(2 * x), rtol=1e-5)


def test_grappler_keeps_an_update_behind_the_reads_of_both_calls():
    x, shift = tf.Variable(values(8, 4)), tf.Variable(values(4, seed=1), trainable=False)

    @called
    def step():
        with tf.GradientTape() as tape:
            h = tf.cos(x)
            h = recompute_grad(called(lambda h: tf.tanh(h + shift) * 1.1))(h)
            loss = tf.reduce_mean(tf.square(h - 0.5))
        gradient = tape.gradient(loss, x)
        shift.assign_add(tf.ones(4))
        return loss, gradient

    with context.collect_graphs(optimized=True) as graphs:
        step()
    nodes = {node.name: node for graph in graphs for node in graph.node}
    (update,) = (node for node in nodes.values() if node.op == "AssignAddVariableOp")
    earlier = [update]
    for node in earlier:
        inputs = (nodes[name.lstrip("^").partition(":")[0]] for name in node.input)
        earlier += [other for other in inputs if other not in earlier]
    assert sum(node.op == "ReadVariableOp" and node.input[0] == update.input[0] for node in earlier) == 2


@pytest.mark.parametrize("inside", [branched, repeated])
def test_a_persistent_tape_over_control_flow_inside(inside):
    w = tf.Variable(values(3, 3))

    def gradient(wrap):
        with tf.GradientTape(persistent=True) as tape:
            loss = tf.reduce_sum(wrap(lambda h: inside(lambda h: tf.tanh(h @ w), h))(tf.sin(w)) ** 2)
        return tape.gradient(loss, w)

    np.testing.assert_allclose(called(gradient)(recompute_grad), gradient(lambda f: f), atol=1e-6)


def test_a_scan_in_a_function_that_is_recomputed_eagerly():
    xs = tf.Variable(values(4, 3))

    def gradient(layer):
        with tf.GradientTape() as tape:
            ys = recompute_grad(lambda xs: scan(lambda carry, x: (carry, layer(x)), None, xs)[1])(xs * 1.0)
        return tape.gradient(ys, xs), ys

    np.testing.assert_allclose(gradient(tf.sin)[0], np.cos(xs), rtol=1e-5)
    mask, ys = gradient(lambda x: tf.nn.dropout(x, 0.5))
    np.testing.assert_allclose(mask * xs, ys, rtol=1e-5)


def test_eager_scans_draw_anew_under_a_global_seed():
    def twice():
        tf.random.set_seed(3)
        return [scan(lambda carry, x: (carry, tf.nn.dropout(x, 0.5)), None, tf.ones([2, 64]))[1] for _ in range(2)]

    try:
        first, again = twice(), twice()
    finally:
        tf.random.set_seed(None)
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(*first)


def test_a_function_over_two_devices_is_recomputed_on_both():
    def block(h):
        for device, table in tables.items():
            with tf.device(device):
                h = tf.tanh(h + tf.gather(table, [0, 1]))
        return h

    with tf.Graph().as_default() as graph:
        x, tables = tf.constant(values(2, 3)), {}
        for device in ("/device:CPU:0", "/device:CPU:1"):
            with tf.device(device):
                tables[device] = tf.Variable(values(2, 3, seed=1))
        ours, plain = (tf.gradients(f(x), [x, *tables.values()]) for f in (recompute_grad(block), block))
        with tf.compat.v1.Session(config=tf.compat.v1.ConfigProto(device_count={"CPU": 2})) as session:
            session.run(tf.compat.v1.global_variables_initializer())
            assert_same(*((0, session.run(gradients), []) for gradients in (ours, plain)))
    again = [op for op in graph.get_operations() if op.type == "Tanh" and op.name.startswith("recompute/")]
    assert [op.device for op in again] == list(tables)


@pytest.mark.parametrize("asks", [False, True])
def test_a_sum_of_two_aliases_of_the_input_of_a_branch(asks):
    """Grappler makes ``2 * x`` of such a sum, and loses the result if ``x`` then comes straight from a Switch."""

    def block(h):
        if asks and (inside := get_recompute_context()):
            assert inside.is_recomputing in (False, True)
        return tf.sin(tf.sin(tf.stop_gradient(h) + h))

    def model(wrap, variable):
        x = variable(values(4, 4))
        return lambda: tf.reduce_sum(branched(wrap(block), tf.tanh(x))), [x]

    compare("function", model)
