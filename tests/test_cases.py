"""Faults that users of other checkpointing tools reported, each with scopes and with ``memory="min"``."""

import numpy as np
import pytest
import tensorflow as tf
from support import BOTH, Model, Setting, assert_close, chain, check, copies, data, feed, mean_square, session, settings

import gradcheckpoint

v1 = tf.compat.v1


def noisy(setting, weight, training):
    with setting.scope("noise"):
        return v1.cond(training, lambda: weight + tf.random.normal(weight.shape, stddev=0.1), lambda: weight + 0.0)


def dropped(setting, weight, training):
    with setting.scope("dropout"):
        return v1.cond(training, lambda: tf.nn.dropout(weight, 0.25), lambda: tf.identity(weight))


def encoder(setting, layers=4, prepare=(noisy,), read_first=True):
    training = v1.placeholder(tf.bool, [], name="training")
    h, values = feed(256, 16)
    kernels = [setting.variable(16, 16) for _ in range(layers)]
    for kernel in kernels:
        weight = tf.convert_to_tensor(kernel) if read_first else kernel
        for change in prepare:
            weight = change(setting, weight, training)
        h = tf.tanh(h @ weight)
    return Model(mean_square(h), kernels, [{**values, training: True}, {**values, training: False}])


@settings(BOTH, BOTH)
def test_weight_noise_under_a_cond_on_every_layer(setting):
    check(encoder, setting)


@settings(BOTH, BOTH)
def test_variable_first_read_inside_the_scope(setting):
    check(lambda s: encoder(s, read_first=False), setting)


@settings(BOTH, memory=[None])
def test_copies_grow_linearly_with_the_scopes(setting):
    counts = []
    for layers in (4, 8, 12):
        with setting.graph() as graph:
            model = encoder(setting, layers, (noisy, dropped))
            gradcheckpoint.gradients(model.loss, model.variables)
            counts.append(len(copies(graph)))
    assert counts[2] - counts[1] == counts[1] - counts[0] > 0


@settings(BOTH, BOTH)
def test_noise_and_weight_dropout_on_one_parameter(setting):
    check(lambda s: encoder(s, prepare=(noisy, dropped), read_first=False), setting)


@settings(BOTH, memory=[None])
def test_noise_and_weight_dropout_both_apply_and_keep_nothing(setting):
    with setting.graph():
        training = v1.placeholder(tf.bool, [])
        kernel = v1.Variable(np.ones((64, 64), np.float32))
        x = v1.Variable(np.eye(64, dtype=np.float32))
        y = x @ dropped(setting, noisy(setting, kernel, training), training)
        loss = tf.reduce_sum(y)
        gradients = tf.gradients(loss, [x, kernel])
        report = gradcheckpoint.rewrite(loss, gradients)
        with session() as opened:
            weight, (for_x, for_kernel) = opened.run([y, gradients], {training: True})
    assert report.kept == ()
    assert 0.2 < np.mean(weight == 0) < 0.3
    assert np.std(weight[weight != 0]) == pytest.approx(0.1 / 0.75, rel=0.1)
    np.testing.assert_allclose(for_x[0], weight.sum(axis=1), rtol=1e-5)
    np.testing.assert_allclose(for_kernel, (weight != 0) / 0.75, rtol=1e-5)


@settings(BOTH, BOTH)
def test_a_shared_parameter_has_one_draw_per_step(setting):
    def build(setting):
        training = v1.placeholder(tf.bool, [])
        h, values = feed(256, 16)
        kernel = setting.variable(16, 16)
        weight = dropped(setting, kernel, training)
        for _ in range(6):
            h = tf.tanh(h @ weight)
        return Model(mean_square(h), [kernel], [{**values, training: True}], {"weight": weight})

    model, ours = check(build, setting)
    with session(model.loss.graph) as opened:
        weight, gradient = opened.run([model.extra["weight"], ours[0]], model.feeds[0])
    np.testing.assert_array_equal(gradient == 0, weight == 0)


@settings(resource=BOTH)
def test_a_variable_just_before_a_scope_and_an_empty_scope(setting):
    def build(setting):
        with gradcheckpoint.scope():
            pass
        tf.no_op()
        with setting.scope():
            tf.no_op()
        return chain(setting)

    check(build, setting)


@settings()
@pytest.mark.parametrize("unknown_batch", BOTH)
def test_dropout_has_the_same_mask_in_the_backward_pass(setting, unknown_batch):
    with setting.graph():
        x, values = feed(64, 64, unknown_batch=unknown_batch)
        w = setting.variable(64, 64)
        with setting.scope():
            y = tf.nn.dropout(x * w, 0.5)
        (gradient,) = gradcheckpoint.gradients(tf.reduce_sum(tf.exp(y)), [w], memory=setting.memory)
        with session() as opened:
            masks = []
            for _ in range(3):
                output, result = opened.run([y, gradient], values)
                np.testing.assert_array_equal(result == 0, output == 0)
                masks.append(output == 0)
                opened.run(y, values)  # two seeded stateful ops would drift apart here
    assert (masks[0] != masks[1]).any()


@settings(BOTH, BOTH)
@pytest.mark.parametrize("update_in_branch", BOTH)
def test_batch_norm_under_a_fed_flag(setting, update_in_branch):
    def build(setting):
        training = v1.placeholder(tf.bool, [])
        h, values = feed(8, 4, 4, 8)
        scales, updates, counters = [], [], []
        for _ in range(4):
            scale, offset = setting.variable(8), setting.variable(8)
            counter = v1.Variable(0.0, trainable=False, use_resource=setting.resource)

            def train(h=h, scale=scale, offset=offset, counter=counter):
                y, mean, _ = v1.nn.fused_batch_norm(h, scale, offset)
                with tf.control_dependencies([v1.assign_add(counter, 1.0)] if update_in_branch else []):
                    return tf.identity(y), mean

            def infer(h=h, scale=scale, offset=offset):
                return v1.nn.fused_batch_norm(h, scale, offset, tf.zeros(8), tf.ones(8), is_training=False)[:2]

            with setting.scope():
                y, mean = v1.cond(training, train, infer)
                h = tf.tanh(y)
                if not update_in_branch:
                    updates.append(v1.assign_add(counter, 1.0 + 0.0 * tf.reduce_sum(mean)))
            scales += [scale, offset]
            counters.append(counter)
        feeds = [{**values, training: flag} for flag in (True, False)]
        return Model(mean_square(h), scales, feeds, {"updates": updates, "counters": counters})

    model, ours = check(build, setting, must_copy=not setting.memory)
    with session(model.loss.graph) as opened:
        opened.run([model.loss, ours, model.extra["updates"]], model.feeds[0])
        assert opened.run(model.extra["counters"]) == [1.0] * 4


@settings()
@pytest.mark.parametrize(
    "reduce",
    [
        lambda h: tf.reduce_max(h, axis=1),
        # The least of many entries lies where GELU is flat, and there rounding alone moves the gradient by 40%.
        lambda h: tf.reduce_min(tf.reshape(h, [2, -1]), axis=0),
        lambda h: tf.math.segment_max(h, np.arange(64) // 4),
        lambda h: tf.math.unsorted_segment_max(h, np.arange(64) % 4, 4),
        lambda h: tf.nn.max_pool2d(tf.reshape(h, [4, 4, 4, 64]), 2, 2, "VALID"),
    ],
    ids=["max", "min", "segment_max", "unsorted_segment_max", "max_pool"],
)
def test_gelu_then_a_maximum(setting, reduce):
    def build(setting):
        h, values = feed(64, 64)
        variables, loss = [], 0.0
        for _ in range(4):
            w, b = setting.variable(64, 64), setting.variable(64)
            with setting.scope():
                h = tf.nn.gelu(tf.nn.bias_add(h @ w, b))
            loss += mean_square(reduce(h))
            h = h * 2.0
            variables += [w, b]
        return Model(loss, variables, [values])

    check(build, setting)


@settings(resource=BOTH)
def test_fetching_a_gradient_norm_does_not_train(setting):
    with setting.graph():
        model = chain(setting)
        optimizer = v1.train.AdamOptimizer(0.1)
        pairs = optimizer.compute_gradients(model.loss, model.variables)
        norm = tf.linalg.global_norm([gradient for gradient, _ in pairs])
        train = optimizer.apply_gradients(pairs)
        assert gradcheckpoint.rewrite(model.loss, train, memory=setting.memory).recomputed
        with session() as opened:
            before = opened.run(model.variables)
            assert opened.run(norm, model.feeds[0]) > 0
            assert_close(opened.run(model.variables), before, 0)
            opened.run(train, model.feeds[0])
            assert all((new != old).any() for new, old in zip(opened.run(model.variables), before))


@settings(resource=BOTH)
def test_the_same_tensor_twice(setting):
    with setting.graph():
        x = setting.variable(8, 8)
        with setting.scope():
            a = tf.identity(x) + 0.0
            y = a * a
        (gradient,) = gradcheckpoint.gradients(y, [x], memory=setting.memory)
        with session() as opened:
            ours, value = opened.run([gradient, x])
    np.testing.assert_allclose(ours, 2 * value)


@settings()
def test_a_custom_gradient_with_a_checkpoint_inside(setting):
    def build(setting):
        @tf.custom_gradient
        def tripled(x):
            with setting.scope():
                inner = tf.sin(x)
            with setting.scope():
                y = tf.tanh(inner)
            return y, lambda dy: 3.0 * dy * inner * y

        h, values = feed(64, 16)
        kernels = [setting.variable(16, 16) for _ in range(4)]
        for kernel in kernels:
            h = tripled(h @ kernel)
        return Model(mean_square(h), kernels, [values])

    check(build, setting)


@settings(resource=BOTH)
def test_one_table_gathered_in_two_scopes(setting):
    def build(setting):
        table, kernel = setting.variable(50, 16), setting.variable(16, 16)
        ids = v1.placeholder(tf.int32, [64])
        with setting.scope():
            h = tf.tanh(tf.tanh(tf.sin(tf.gather(table, ids)) @ kernel) @ kernel)
        with setting.scope():
            h = tf.tanh(tf.tanh(h * tf.gather(table, 49 - ids)) @ kernel)
        return Model(mean_square(h), [table, kernel], [{ids: np.arange(64) % 50}])

    _, ours = check(build, setting)
    assert isinstance(ours[0], tf.IndexedSlices)


@settings()
@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16], ids=lambda dtype: dtype.name)
def test_copies_have_the_forward_dtypes(setting, dtype):
    def build(setting):
        h, values = feed(64, 16)
        kernels = [setting.variable(16, 16) for _ in range(6)]
        for kernel in kernels:
            with setting.scope():
                h = tf.tanh(tf.cast(tf.cast(h, dtype) @ tf.cast(kernel, dtype), tf.float32))
        return Model(mean_square(h), kernels, [values])

    model, _ = check(build, setting, tolerance=2e-2)
    assert {op.outputs[0].dtype for op in copies(model.loss.graph) if op.type == "MatMul"} == {dtype}


@settings(resource=BOTH)
def test_copies_lie_beside_their_originals(setting):
    def build(setting):
        h, values = feed(64, 16)
        kernels = []
        for layer in range(12):
            with tf.device(f"/cpu:{layer // 6}"), tf.name_scope(f"layer{layer}"):
                kernels.append(setting.variable(16, 16))
                with setting.scope():
                    h = tf.sin(h @ kernels[-1])
                    with v1.colocate_with(kernels[-1]):
                        h = tf.tanh(h)
        return Model(mean_square(h), kernels, [values])

    model, _ = check(build, setting, config={"device_count": {"CPU": 2}})
    graph = model.loss.graph
    for copy in copies(graph):
        original = graph.get_operation_by_name(copy.get_attr("_gradcheckpoint_copy_of").decode()[2:])
        assert copy.name.startswith(original.name + "/")
        assert copy.device == original.device
        assert copy.node_def.attr["_class"] == original.node_def.attr["_class"]
    assert len({copy.device for copy in copies(graph)} - {""}) == 2


@settings(BOTH)
@pytest.mark.parametrize("scope_in_body", BOTH)
def test_a_loop_between_two_scopes(setting, scope_in_body):
    def build(setting):
        x, values = feed(5, 32, 16)
        first, recurrent, last = (setting.variable(16, 16) for _ in range(3))
        with setting.scope():
            inputs = tf.tanh(tf.sin(tf.sin(x @ first)))

        def step(h, x):
            if not scope_in_body:
                return tf.tanh(h @ recurrent + x)
            with setting.scope():
                return tf.tanh(tf.nn.dropout(tf.sin(h @ recurrent), 0.2) + x)

        outputs = tf.scan(step, inputs, tf.zeros([32, 16]), parallel_iterations=1)
        with setting.scope():
            y = tf.tanh(tf.sin(tf.sin(outputs @ last)))
        return Model(mean_square(y), [first, recurrent, last], [values])

    check(build, setting, must_copy=not setting.memory)


def lstm(setting, mark):
    x, values = feed(32, 16)
    kernel = setting.variable(32, 64)
    h = c = x
    for step in range(8):
        i, f, o, g = tf.split(tf.concat([x, h], 1) @ kernel, 4, axis=1)
        c = tf.add(tf.sigmoid(f) * c, tf.sigmoid(i) * tf.tanh(g), name=f"c{step}")
        h = mark(tf.sigmoid(o) * tf.tanh(c))
    return Model(mean_square(h), [kernel], [values])


def test_an_unrolled_lstm_with_only_h_marked():
    def mark(h):
        with gradcheckpoint.exclude_scope():
            return tf.identity(h)

    def build(setting):
        with gradcheckpoint.scope():
            return lstm(setting, mark)

    with pytest.warns(gradcheckpoint.CheckpointWarning, match=r"c\d:0 carries state past the checkpoint"):
        model, _ = check(build, Setting())
    originals = [op.get_attr("_gradcheckpoint_copy_of") for op in copies(model.loss.graph)]
    assert len(originals) == len(set(originals))


def test_an_unrolled_lstm_planned():
    check(lambda setting: lstm(setting, lambda h: h), Setting(memory="min"))


@pytest.mark.parametrize("memory", ["auto", "min"])
def test_long_skips_and_uneven_sizes(memory):
    def build(setting):
        h, values = feed(64, 8)
        skips, kernels = [], []
        for width in (64, 8, 128, 16, 32, 256, 8):
            kernels.append(setting.variable(h.shape[1], width))
            h = tf.sin(tf.tanh(h @ kernels[-1]))
            skips.append(h)
        for skip in reversed(skips):
            kernels.append(setting.variable(h.shape[1], skip.shape[1]))
            h = tf.tanh(h @ kernels[-1]) * skip
        return Model(mean_square(h), kernels, [values])

    setting = Setting(memory=memory)
    check(build, setting)
    with setting.graph():
        model = build(setting)
        report = gradcheckpoint.analyze(model.loss, tf.gradients(model.loss, model.variables), memory=memory)
    assert report.peak_after < 0.75 * report.peak_before


@pytest.mark.parametrize("others_are_on_it", BOTH)
def test_a_scope_off_the_gradients_path_is_named(others_are_on_it):
    setting = Setting(memory=None if others_are_on_it else "no scopes")
    with setting.graph() as graph:
        model = chain(setting)
        with gradcheckpoint.scope("metrics"):
            tf.exp(graph.get_tensor_by_name("Tanh_3:0"))
        with pytest.warns(gradcheckpoint.CheckpointWarning, match="scope metrics is not on the gradient's path"):
            gradcheckpoint.gradients(model.loss, model.variables)


@settings()
def test_a_block_with_keywords_and_structures(setting):
    def block(inputs, mask, *, training, bias=None):
        h = tf.sin(inputs["parts"][0] @ inputs["kernel"]) * tf.cast(mask, tf.float32)
        return {"h": tf.tanh(tf.nn.dropout(h, 0.1) if training else h), "bias": bias}

    def build(setting):
        wrapped = block if setting.memory else gradcheckpoint.scope()(block)
        h, values = feed(64, 16)
        kernels = [setting.variable(16, 16) for _ in range(4)]
        for kernel in kernels:
            result = wrapped({"parts": [h], "kernel": kernel}, (data(64, 16) > -1).astype(np.int32), training=True)
            h = result["h"]
            assert result["bias"] is None
        return Model(mean_square(h), kernels, [values])

    check(build, setting)


@tf.RegisterGradient("TwoForFour")
def _two_for_four(op, gradient):
    return gradient, gradient


def test_a_gradient_function_that_returns_too_few_values():
    with Setting().graph() as graph:
        x = v1.placeholder(tf.float32, [3])
        with graph.gradient_override_map({"AddN": "TwoForFour"}):
            y = tf.add_n([x, x, x, x], name="total")
        with pytest.raises(gradcheckpoint.GradientError) as caught:
            gradcheckpoint.gradients(y, [x])
    message = str(caught.value)
    assert "total (AddN, made at " + __file__ in message
    assert "returned 2 values, but the op has 4 inputs" in message
    assert f"_two_for_four at {__file__}:{_two_for_four.__code__.co_firstlineno}" in message


def test_an_op_with_no_gradient_function():
    with Setting().graph():
        x = v1.placeholder(tf.float32, [3])
        y = tf.raw_ops.Lu(input=tf.linalg.diag(x), name="factors")[0]
        with pytest.raises(gradcheckpoint.GradientError, match=r"factors \(Lu, made at .*test_cases.*no gradient"):
            gradcheckpoint.gradients(y, [x])
