import functools
import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf
from execution import GRAPHS, MODES, SESSIONS, assert_same, is_sparse, run, session_graph, stepper, values

import gradcheckpoint
from gradcheckpoint import ConfigError, GradientError, get_recompute_context, recompute_grad, stateless_dropout
from tests.allocator import peak_of


def plain(f):
    return f


def nested_arguments(wrap, variable):
    x, w, unused = variable(values(4, 3)), variable(values(3, 3, seed=1)), variable(1.0)

    def block(pair, options, nothing, *, training, mask):
        assert nothing is None and training is True and options["name"] == "a"
        h = tf.tanh(pair[0] @ w) * pair[1] * tf.cast(mask, tf.float32) * options["scale"]
        return {"h": h, "again": h, "input": pair[0], "best": tf.argmax(h, 1), "none": None, "aside": h * unused}

    def forward():
        h = x * 1.5
        pair = [h, h]
        out = wrap(block)(pair, {"name": "a", "scale": 2.0}, None, training=True, mask=tf.constant([[1, 0, 1]]))
        pair.clear()
        assert out["none"] is None
        return tf.reduce_sum(out["h"] ** 2 + out["again"] + out["input"]), [out["best"]]

    return forward, [x, w, unused]


def closed_over_tensors(wrap, variable):
    x, w = variable(values(4, 3)), variable(values(3, 3, seed=1))

    def forward():
        h = x @ w
        memory = tf.sin(h)
        block = wrap(lambda h: tf.tanh(h @ w) * memory + tf.reduce_sum(w))
        return tf.reduce_sum(block(block(h)) ** 2)

    return forward, [x, w]


def nested_calls(wrap, variable):
    x, w = variable(values(4, 3)), variable(values(3, 3, seed=1))
    inner = wrap(lambda h: tf.tanh(h @ w))
    outer = wrap(lambda h: inner(inner(h) * h))
    return lambda: tf.reduce_sum(outer(outer(x * 1.0)) ** 2), [x, w]


def custom_gradient(wrap, variable):
    x = variable(values(4, 3))

    @tf.custom_gradient
    def odd(h):
        return h * h, lambda dy: dy * h * 7.0

    return lambda: tf.reduce_sum(wrap(lambda h: odd(tf.sin(h)) + odd(h))(x * 1.0)), [x]


def control_flow_inside(wrap, variable):
    x, w = variable(values(4, 3)), variable(values(3, 3, seed=1))

    def block(h):
        h = tf.cond(tf.reduce_sum(h) < 100, lambda: tf.tanh(h @ w), lambda: h)
        return tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, tf.sin(h @ w)), (0, h), maximum_iterations=3)[1]

    return lambda: tf.reduce_sum(wrap(block)(x * 1.0) ** 2), [x, w]


def control_flow_outside(wrap, variable):
    x, w = variable(values(4, 3)), variable(values(3, 3, seed=1))

    def forward():
        outer = tf.cos(x)
        block = wrap(lambda h: tf.tanh(h @ w) * outer + tf.cond(h[0, 0] < 9, lambda: h @ w, lambda: h))
        h = tf.cond(tf.reduce_sum(x) < 100, lambda: block(x * 2.0), lambda: block(outer))
        _, h = tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, block(h)), (0, h), maximum_iterations=3)
        return tf.reduce_sum(h**2)

    return forward, [x, w]


def maximum_after_fusion(wrap, variable):
    x, w, b = variable(values(8, 8)), variable(values(8, 8, seed=1)), variable(values(8, seed=2))
    block = wrap(lambda h: tf.nn.gelu(tf.nn.bias_add(h @ w, b), approximate=True))
    return lambda: tf.reduce_sum(tf.reduce_max(block(x * 1.0), 1)), [x, w, b]


def half_precision_and_ragged(wrap, variable):
    x = variable(values(5))

    def block(rows):
        return rows.with_flat_values(tf.cast(tf.cast(rows.flat_values, tf.float16) ** 2, tf.float32))

    return lambda: tf.reduce_sum(wrap(block)(tf.RaggedTensor.from_row_splits(x * 1.0, [0, 2, 5])).flat_values), [x]


MODELS = [
    nested_arguments,
    closed_over_tensors,
    nested_calls,
    custom_gradient,
    control_flow_inside,
    control_flow_outside,
    maximum_after_fusion,
    half_precision_and_ragged,
]


def compare(mode, model, steps=1):
    ours = run(mode, functools.partial(model, recompute_grad), steps)
    assert_same(ours, run(mode, functools.partial(model, plain), steps))
    return ours


# Compiling takes seconds, so XLA gets only some.
@pytest.mark.parametrize(
    ("model", "mode"),
    [
        (model, mode)
        for model in MODELS
        for mode in MODES
        if mode != "xla" or model in (nested_arguments, custom_gradient)
    ],
)
def test_gradients_are_plain(model, mode):
    compare(mode, model)


@pytest.mark.parametrize("mode", [*SESSIONS, "function", "eager"])
def test_sparse_gradients_stay_sparse(mode):
    def model(wrap, variable):
        table, both = variable(values(10, 3)), variable(values(3, 3, seed=1))
        block = wrap(lambda ids: tf.tanh(tf.gather(table, ids) @ both) + tf.gather(both, ids % 3))
        return lambda: tf.reduce_sum(tf.gather(block([1, 2]) * block(tf.constant([2, 7])), [1])), [table, both]

    def with_tensor_ids(wrap, variable):
        return model(lambda f: lambda ids: wrap(f)(tf.convert_to_tensor(ids)), variable)

    assert is_sparse(compare(mode, with_tensor_ids)[1][0])


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode not in SESSIONS])
def test_updates_happen_once_and_the_gradient_sees_the_old_values(mode):
    def model(wrap, variable):
        x, mean, scale = variable(values(4, 3)), variable(values(3), trainable=False), variable(2.0, trainable=False)
        generator = tf.random.Generator.from_seed(1)

        def block(h):
            result = tf.tanh(h - mean) * generator.uniform([4, 3]) * scale
            mean.assign_add(tf.reduce_mean(result, 0))
            return result * mean

        def forward():
            loss = tf.reduce_sum(wrap(block)(wrap(block)(x * 1.0)))
            scale.assign_add(1.0)
            return loss, [mean.read_value()]

        return forward, [x]

    compare(mode, model, steps=2)


@pytest.mark.parametrize("mode", ["session", "session_v1"])
def test_an_update_that_the_result_waits_for_happens_once_in_a_session(mode):
    def model(wrap, variable):
        x, count = variable(values(3)), variable(1.0, trainable=False)

        def block(h):
            with tf.control_dependencies([tf.cond(h[0] < 9, lambda: count.assign_add(1.0), lambda: 0.0)]):
                return tf.sin(h * count.read_value())

        return lambda: tf.reduce_sum(wrap(block)(x * 1.0)), [x]

    compare(mode, model, steps=3)


@pytest.mark.parametrize("mode", SESSIONS)
def test_get_variable_and_update_ops(mode):
    def model(wrap, variable):
        v1 = tf.compat.v1
        v1.set_random_seed(3)
        v1.get_variable_scope().set_use_resource(mode != "session_ref")
        x, sources = variable(values(4, 3)), []

        def block(h):
            with v1.variable_scope(None, "layer"):
                w = v1.get_variable("w", [3, 3], initializer=v1.random_normal_initializer())
                mean = v1.get_variable("mean", [], initializer=v1.zeros_initializer(), trainable=False)
            v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, v1.assign_add(mean, tf.reduce_mean(h)))
            return tf.tanh(h @ w)

        def forward():
            with v1.variable_scope("net"):
                loss = tf.reduce_sum(wrap(block)(wrap(block)(x * 1.0)))
            sources.extend(v1.trainable_variables())
            tf.gradients(loss, x)
            assert len(sources) == 3 and len(v1.get_collection(v1.GraphKeys.UPDATE_OPS)) == 2
            return loss, v1.get_collection(v1.GraphKeys.UPDATE_OPS)

        return forward, sources

    compare(mode, model, steps=2)


@pytest.mark.parametrize("mode", [*SESSIONS, "function", "eager"])
def test_a_variable_made_on_the_first_call(mode):
    def model(wrap, variable):
        tf.random.set_seed(2)
        made = []

        def block(h):
            if not made:
                made.append(variable(tf.random.uniform([3], seed=4)))
            return tf.sin(h * made[0])

        return lambda: tf.reduce_sum(wrap(block)(tf.constant(values(3)))), made

    assert compare(mode, model)[1][0] is not None


def dropout_with_context(h):
    return stateless_dropout(h, 0.5, [get_recompute_context().seed, 1])


def dropout_in_a_branch(h):
    return tf.cond(tf.reduce_sum(h) > 0, lambda: tf.nn.dropout(h, 0.5), lambda: h)


DROPOUTS = {
    "stateless": dropout_with_context,
    "nested_stateless": recompute_grad(dropout_with_context),
    "stateful": lambda h: tf.nn.dropout(h, 0.5),
    "nested_stateful": recompute_grad(lambda h: tf.nn.dropout(h, 0.5)),
    "branch": dropout_in_a_branch,
}


@pytest.mark.parametrize(
    ("mode", "kind"),
    [(mode, kind) for mode in ("session_v1", "function") for kind in DROPOUTS]
    + [(mode, "stateful") for mode in ("session", "tape_outside", "xla")]
    + [("eager", kind) for kind in DROPOUTS],
)
def test_the_gradient_is_zero_exactly_where_dropout_is(mode, kind):
    def model(variable):
        x = variable(np.ones(256, np.float32))
        block = recompute_grad(DROPOUTS[kind])

        def forward():
            a, b = block(x * 1.0), block(x * 1.0)
            return tf.reduce_sum(a + 10 * b), [a, b]

        return forward, [x]

    with stepper(mode, model) as step:
        (_, (gradient,), (a, b)), (_, _, (later, _)) = step(), step()
    np.testing.assert_array_equal(gradient, a + 10 * b)
    assert 64 < np.count_nonzero(a) < 192
    assert (a != b).any() and (a != later).any()


@pytest.mark.parametrize("mode", ["session", "function", "eager"])
def test_a_given_seed_gives_the_gradients_of_the_unwrapped_function(mode):
    calls = []

    def model(wrapped, variable):
        x = variable(values(64))

        def block(h):
            context = get_recompute_context()
            if context is not None:
                assert context.seed.dtype == tf.int32 and context.seed.shape == []
                calls.append(context.is_recomputing)
            return tf.sin(stateless_dropout(h, 0.3, [7 if context is None else context.seed, 0]))

        return lambda: tf.reduce_sum((recompute_grad(block, seed=7) if wrapped else block)(x * 1.0)), [x]

    assert_same(run(mode, functools.partial(model, True)), run(mode, functools.partial(model, False)))
    assert calls == [False, True]
    assert get_recompute_context() is None


@pytest.mark.parametrize("mode", ["session", "session_v1", "function", "xla", "eager"])
def test_second_order_gradients(mode):
    def model(wrap, variable):
        x, w = variable(values(4, 3)), variable(values(3, 3, seed=1))
        block = wrap(lambda h: (tf.tanh(h @ w), tf.sin(h)))

        def forward():
            with tf.GradientTape() as tape:
                a, b = block(block(x * 1.0)[0])
                loss = tf.reduce_sum(a * b)
            first = tf.gradients(loss, [x, w]) if mode in SESSIONS else tape.gradient(loss, [x, w])
            return tf.reduce_sum(first[0] ** 2) + tf.reduce_sum(first[1] ** 2)

        return forward, [x, w]

    compare(mode, model)


def test_forward_mode_is_refused():
    x = tf.constant(values(3))
    with tf.autodiff.ForwardAccumulator(x, tf.ones(3)), pytest.raises(GradientError, match="ForwardAccumulator"):
        recompute_grad(tf.sin)(x)


def test_jacobians_and_persistent_tapes():
    x = tf.constant(values(3))

    def derivatives(f):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            z = f(x)
        return tape.jacobian(z, x), tape.gradient(z, x), tape.gradient(z, x)

    def f(h):
        return tf.sin(h) * tf.reduce_sum(h)

    for ours, expected in zip(derivatives(recompute_grad(f)), derivatives(f)):
        np.testing.assert_allclose(ours, expected, rtol=1e-5)


def test_a_watched_variable_that_is_not_trainable():
    scale = tf.Variable(3.0, trainable=False)
    with tf.GradientTape() as tape:
        tape.watch(scale)
        y = recompute_grad(lambda: tf.raw_ops.Mul(x=scale, y=scale))()
    assert float(tape.gradient(y, scale)) == 6.0


def test_autograph_converts_the_function_and_methods_bind():
    class Block:
        @recompute_grad
        def __call__(self, h):
            if h > 0:
                h = h * h
            return h

    @tf.function
    def slope(x):
        return tf.gradients(Block()(x), x)[0]

    assert [float(slope(tf.constant(x))) for x in (3.0, -3.0)] == [6.0, 1.0]


def test_a_gradient_override_around_the_call_holds():
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        x = tf.constant(3.0)
        with graph.gradient_override_map({"Sign": "Identity"}):
            y = recompute_grad(tf.sign)(x)
        assert session.run(tf.gradients(y, x)) == [1.0]


def test_a_saved_graph_has_the_plain_gradients():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [], name="x")
        tf.identity(recompute_grad(lambda h: h * h * h)(x), name="y")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x, y = tf.import_graph_def(graph.as_graph_def(), return_elements=["x:0", "y:0"])
        assert session.run(tf.gradients(y, x), {x: 2.0}) == [12.0]


def test_a_dropped_graph_is_freed():
    with tf.Graph().as_default() as graph:
        x = tf.constant(1.0)
        tf.gradients(recompute_grad(tf.sin)(x), x)
    reference = weakref.ref(graph)
    del graph, x
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("mode", GRAPHS)
def test_a_tensor_that_escapes_keeps_its_gradient_in_a_graph(mode):
    compare(mode, escaping)


def escaping(wrap, variable):
    x = variable(values(3))

    def forward():
        aside = []

        def block(h):
            aside.append(tf.reduce_sum(h * h))
            return tf.sin(h)

        return tf.reduce_sum(wrap(block)(x * 1.0)) + aside[0]

    return forward, [x]


def test_a_tensor_that_escapes_is_refused_in_eager_mode():
    with pytest.raises(GradientError, match="did not return"):
        run("eager", functools.partial(escaping, recompute_grad))


@pytest.mark.parametrize(
    "call",
    [
        lambda: recompute_grad(3),
        lambda: recompute_grad(abs, seed=1.5),
        lambda: recompute_grad(abs, seed=2**40),
        lambda: recompute_grad(abs, seed=tf.constant([1, 2])),
        lambda: stateless_dropout([1.0], 0.5, None),
        lambda: stateless_dropout([1.0], 0.5, [1, 2, 3]),
        lambda: gradcheckpoint.sequential([abs], 1.0, -1),
        lambda: gradcheckpoint.sequential([abs], 1.0, 1.5),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(ConfigError):
        call()


def test_stateless_dropout_scales_and_shares_along_the_noise_shape():
    result = stateless_dropout(tf.ones([64, 5]), 0.75, 3, noise_shape=[None, 1]).numpy()
    assert set(np.unique(result)) == {0.0, 4.0}
    assert (result == result[:, :1]).all()


@pytest.mark.parametrize(
    ("count", "period", "again"),
    [(7, 3, [1, 2, 3, 0]), (6, 2, [2, 3, 0, 1]), (3, 1, [1, 0]), (3, 0, []), (3, 3, []), (3, 9, []), (0, 2, [])],
)
def test_sequential_recomputes_every_chain_but_the_last(count, period, again):
    calls = []

    def block(number, state):
        calls.append(number)
        return {"h": state["h"] * 2}

    x = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        y = gradcheckpoint.sequential([functools.partial(block, n) for n in range(count)], {"h": x * 1}, period)
    assert float(tape.gradient(y["h"], x)) == 2**count
    assert calls == [*range(count), *again]


@pytest.mark.allocator
@pytest.mark.parametrize("mode", ["session", "session_ref", "function", "xla", "eager"])
def test_memory_is_saved(mode):
    def model(period, variable):
        x = variable(values(2048, 32), trainable=False)
        weights = [variable(values(32, 32, seed=n, scale=0.2)) for n in range(24)]

        def layer(n, h):
            return tf.nn.dropout(tf.tanh(h @ weights[n]), 0.1)

        blocks = [functools.partial(layer, n) for n in range(24)]
        if mode == "xla":  # Its generator takes seconds to compile.
            blocks = [lambda h, w=w: tf.tanh(h @ w) for w in weights]
        return lambda: tf.reduce_mean(gradcheckpoint.sequential(blocks, x * 1.0, period) ** 2), weights

    def peak(period):
        with stepper(mode, functools.partial(model, period)) as step:
            return peak_of(step)

    assert peak(3) < 0.6 * peak(0)


def test_unknown_shapes_and_no_new_feed():
    with session_graph("session"), tf.compat.v1.Session() as session:
        x, unfed = tf.compat.v1.placeholder(tf.float32, [None, 8]), tf.compat.v1.placeholder(tf.float32)
        y = recompute_grad(lambda h, _: tf.nn.dropout(h, 0.5))(x, unfed)
        output, (gradient,) = session.run([y, tf.gradients(y, x)], {x: np.ones((5, 8))})
    np.testing.assert_array_equal(gradient, output)


@pytest.mark.allocator
def test_the_example_trains_to_the_same_losses_in_less_memory():
    from examples import function_style

    (plain_losses, plain_peak), (losses, peak) = function_style.main().values()
    np.testing.assert_allclose(losses, plain_losses, rtol=1e-5)
    assert losses[-1] < losses[0] and peak < 0.3 * plain_peak
