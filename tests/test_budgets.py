"""A budget holds or says why it might not; totals, ``largest_fit``, and what sets the floor."""

import contextlib
import json

import numpy as np
import pytest
import tensorflow as tf
from allocator import without_holes
from saved_graphs import command, config, output, refusal, save
from support import MIB, Setting, chain, copies, feed, mean_square, peak, session, v1

import gradcheckpoint
from gradcheckpoint import BudgetError, CheckpointWarning, ConfigError, analyze, largest_fit, rewrite
from gradcheckpoint.front import largest, pipeline
from gradcheckpoint.front.options import parse_options
from gradcheckpoint.front.request import Request
from gradcheckpoint.machine.model import Machine
from gradcheckpoint.tf import private_kernels
from tools.benchmarks import hard_cap, ruler

pytestmark = pytest.mark.filterwarnings("error::gradcheckpoint.CheckpointWarning")
PLANNED = Setting(memory="auto")
ROWS, WIDTH = 4096, 64  # 1 MiB


def adam(loss):
    return v1.train.AdamOptimizer().minimize(loss)


def refused(*arguments, **options):
    with pytest.raises(BudgetError) as caught:
        analyze(*arguments, **options)
    return caught.value


def with_states(h):
    for _ in range(12):
        state = tf.Variable(tf.zeros([ROWS, WIDTH]), trainable=False)
        h = 0.5 * state + tf.tanh(h @ PLANNED.variable(WIDTH, WIDTH))
        with tf.control_dependencies([state.assign(tf.sin(h))]):
            h = tf.tanh(h) + h
    return h


def with_an_embedding(h):
    h += tf.gather(tf.Variable(tf.zeros([8 * ROWS, WIDTH])), tf.range(ROWS))
    for _ in range(48):
        h = tf.tanh(h @ PLANNED.variable(WIDTH, WIDTH))
    return h


@pytest.mark.allocator
@pytest.mark.parametrize("model", [with_states, with_an_embedding])
def test_a_budget_holds_where_variables_take_memory(model):
    with PLANNED.graph():
        x, values = feed(ROWS, WIDTH)
        loss = mean_square(model(x))
        train = adam(loss)
        budget = (2 * refused(loss, train, memory=1).minimum + analyze(loss, train, memory="100%").peak_before) // 3
        # Each update moves the embedding and its slots, so on a full device the holes may take more than this budget.
        with pytest.warns(CheckpointWarning, match="holes") if model is with_an_embedding else contextlib.nullcontext():
            report = rewrite(loss, train, memory=budget)
        # A state gets a new buffer in each step, and in some sessions those leave holes that the allocator counts.
        assert min(peak(train, values) for _ in range(3)) <= budget < 0.8 * report.peak_before


@pytest.mark.parametrize(
    ("select", "rows"),
    [
        (lambda h, ids: tf.boolean_mask(h, ids > 0), 512),
        (lambda h, ids: tf.gather(h, tf.unique(ids).y), 512),
        (lambda h, ids: tf.dynamic_partition(h, ids, 2)[1], 512),
        (lambda h, ids: tf.gather(h, v1.setdiff1d(tf.range(300), ids).out), 300),
    ],
    ids=["boolean_mask", "unique", "dynamic_partition", "setdiff1d"],
)
def test_a_size_that_depends_on_data_is_taken_at_its_upper_bound(select, rows):
    with PLANNED.graph():
        x, ids, w = feed(512, 8)[0], v1.placeholder(tf.int32, [512]), PLANNED.variable(8, 8)
        loss = mean_square(tf.tanh(select(x, ids) @ w, "active"))
        report = analyze(loss, tf.gradients(loss, w), memory="100%")
    assert [entry.shape for entry in report.kept if entry.name == "active:0"] == [(rows, 8)]


def test_a_guess_gets_a_warning_under_any_budget_with_its_key():
    with PLANNED.graph():
        w = PLANNED.variable(8, 8)
        rows = tf.numpy_function(lambda x: x, [feed(512, 8)[0]], tf.float32, name="rows")
        loss = mean_square(tf.tanh(tf.reshape(rows, [-1, 8]) @ w))
        gradients = tf.gradients(loss, w)
        analyze(loss, gradients, memory="auto")
        for memory in ("100%", "1GiB"):
            with pytest.warns(CheckpointWarning, match=r"budget may not hold.*guesses: rows:0 \[512, 8\]\. Give"):
                analyze(loss, gradients, memory=memory)
            assert not analyze(loss, gradients, memory=memory, shapes={"rows:0": (512, 8)}).notes


def test_a_loop_of_unknown_length_gets_a_warning_until_it_has_a_bound():
    def step(bound):
        w, count = PLANNED.variable(8, 8), v1.placeholder(tf.int32, [])
        start = [0, feed(64, 8)[0]]
        _, h = tf.while_loop(
            lambda i, h: i < count, lambda i, h: [i + 1, tf.tanh(h @ w)], start, maximum_iterations=bound
        )
        loss = mean_square(h)
        return analyze(loss, tf.gradients(loss, w), memory="1GiB")

    with PLANNED.graph():
        with pytest.warns(CheckpointWarning, match=r"the iterations of while.*Give each loop a maximum_iterations"):
            step(None)
        assert not step(100).notes


def test_a_share_of_a_guessed_peak_gets_a_warning():
    with PLANNED.graph():
        model = chain(PLANNED, unknown_batch=True)
        with pytest.warns(CheckpointWarning, match=r"guesses: x:0 \[32, 16\]\. Give the largest in shapes="):
            analyze(model.loss, adam(model.loss), memory="80%")


def test_a_rewrite_says_that_an_open_session_may_ignore_it():
    with PLANNED.graph():
        model = chain(PLANNED)
        train = adam(model.loss)
        with session(), pytest.warns(CheckpointWarning, match="a session is open"):
            assert "saves nothing" in rewrite(model.loss, train, memory="auto").notes[-1]
        assert not rewrite(model.loss, train, memory="min").notes


@pytest.mark.parametrize("how", ["eager", "function", "session"])
def test_recompute_grad_says_that_a_gradient_penalty_undoes_its_saving(how):
    block = gradcheckpoint.recompute_grad(lambda h: tf.tanh(tf.sin(h)))

    def step(is_penalized):
        x = tf.ones([4])
        if how == "session":
            loss = tf.reduce_sum(block(block(x)))
            first = tf.gradients(loss, x)[0]
            return tf.gradients(loss + mean_square(first) if is_penalized else 2 * loss, x)
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                loss = tf.reduce_sum(block(x))
            if is_penalized:
                loss += mean_square(inner.gradient(loss, x))
        return outer.gradient(loss, x)

    def run(is_penalized):
        if how == "session":
            with tf.Graph().as_default():
                return step(is_penalized)
        return (tf.function(step, autograph=False) if how == "function" else step)(is_penalized)

    run(False)
    with pytest.warns(CheckpointWarning, match="saves little or no memory here.*differentiated again"):
        run(True)


def test_under_a_budget_a_scope_is_recomputed_only_as_far_as_needed():
    costs = {}
    for memory in (None, "100%", "80%", "40%"):
        with Setting().graph() as graph:
            model = chain(Setting(), depth=32, rows=1024, per_scope=4)
            report = rewrite(model.loss, adam(model.loss), memory=memory)
            costs[memory] = report.extra_compute
            assert bool(copies(graph)) == (memory != "100%")
    assert 0 == costs["100%"] < costs["80%"] < 0.6 * costs[None]
    assert costs["80%"] < costs["40%"]


def test_a_total_counts_weights_slots_and_inputs():
    with PLANNED.graph():
        model = chain(PLANNED, depth=16, rows=4096, width=256)
        train = adam(model.loss)
        report = analyze(model.loss, train, memory="78MiB total")
        assert report.notes[0].endswith(
            "4.0 MiB of weights, 8.0 MiB of optimizer slots and other variables, 8.0 MiB of inputs and constants, "
            "8.0 MiB of initial values leave 50.0 MiB"
        )
        assert 28 * MIB < report.peak_after < 50 * MIB < report.peak_before

        error = refused(model.loss, train, memory="12MiB total")
        assert "no plan fits in a total of 12.0 MiB" in str(error)
        assert "\n     8.0 MiB  optimizer slots and other variables. Train fewer weights" in str(error)
        total = str(error).partition('memory="')[2].partition('"')[0]
        assert analyze(model.loss, train, memory=total).peak_after <= error.minimum


INITIAL_VALUES = {
    "zeros": lambda shape: tf.zeros(shape),
    "array": lambda shape: np.full(shape, 0.5, np.float32),
    "drawn": lambda shape: tf.random.normal(shape),
    "folded": lambda shape: 0.1 * tf.random.stateless_normal(shape, [1, shape[1]]),
}


@pytest.mark.allocator
@pytest.mark.parametrize("is_resource", [True, False])
def test_a_total_counts_all_that_stays_on_the_device(is_resource):
    """A session keeps constant initial values beside the variables, and the constants that Grappler has folded."""
    for kind, initial_value in INITIAL_VALUES.items():
        with tf.Graph().as_default():
            weights = [v1.Variable(initial_value([512, 512 + n]), use_resource=is_resource) for n in range(4)]
            x = tf.random.normal([1024, 512])
            loss = tf.add_n([tf.reduce_mean(tf.tanh(x @ weight)) for weight in weights])
            train = adam(loss)
            report = analyze(loss, train, memory="1GiB total")
            counted = sum(entry.bytes for entry in report.floor if "before the step" in entry.reason)
            with without_holes():
                before = tf.config.experimental.get_memory_info("CPU:0")["current"]
                with session() as opened:
                    opened.run(train)
                    stays = tf.config.experimental.get_memory_info("CPU:0")["current"] - before
        assert 0.8 * counted < stays < 1.15 * counted, kind


def train_in_the_least_total():
    """Return the losses of a model whose optimizer assigns new tensors to its variables, as BERT's does."""
    hard_cap.take_one_region()
    with tf.Graph().as_default():
        h, weights = tf.random.normal([1024, 256], seed=1), []
        for sizes in [(256, 1024), (1024, 256)] * 8:
            weights.append(v1.Variable(tf.random.normal(sizes, stddev=0.05)))
            h = tf.tanh(h @ weights[-1])
        loss, updates = mean_square(h), []
        for weight, gradient in zip(weights, tf.clip_by_global_norm(tf.gradients(loss, weights), 1.0)[0]):
            slot = v1.Variable(tf.zeros(weight.shape))
            momentum = 0.9 * slot + gradient
            updates += [slot.assign(momentum).op, weight.assign(weight - 0.1 * momentum).op]
        total = str(refused(loss, updates, memory="1 total")).partition('memory="')[2].partition(" ")[0]
        rewrite(loss, updates, memory=f"{total} total")
        with hard_cap.leaving(int(total)), session() as opened:
            return [opened.run([loss, updates])[0] for _ in range(8)]


def test_a_total_holds_from_the_initializer_on_while_assignments_move_the_variables():
    losses = ruler.in_new_process(hard_cap.ENVIRONMENT, train_in_the_least_total)
    assert losses[-1] < losses[0]


def test_a_total_without_the_update_gets_a_warning():
    with PLANNED.graph():
        model = chain(PLANNED)
        with pytest.warns(CheckpointWarning, match="total may not hold.*slots"):
            gradcheckpoint.gradients(model.loss, model.variables, memory="1GiB total")


def test_a_total_counts_the_variables_that_a_function_captures():
    weight, slot = tf.Variable(tf.ones([512, 512])), tf.Variable(tf.ones([1024, 512]))

    @gradcheckpoint.function(memory="1GiB total", autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            loss = mean_square(x @ weight)
        slot.assign_add(tf.tile(tape.gradient(loss, weight), [2, 1]))

    step(tf.ones([256, 512]))
    # Half of the inputs is the gradient of the mean, which Grappler folds.
    assert "1.0 MiB of weights, 2.0 MiB of optimizer slots and other variables, 1.0 MiB of in" in step.report.notes[0]


def test_fit_takes_the_limit_of_the_allocator(monkeypatch):
    with PLANNED.graph():
        model = chain(PLANNED)
        train = adam(model.loss)
        monkeypatch.delenv("TF_CPU_BFC_MEM_LIMIT_IN_MB", raising=False)
        monkeypatch.setattr(private_kernels, "gpu_limits", lambda: [])
        for device in ("cpu", "gpu"):
            with pytest.raises(ConfigError, match=r'has none\. Name the size, as in memory="16GiB total"'):
                analyze(model.loss, train, memory="fit", device=device)
        monkeypatch.setenv("TF_CPU_BFC_MEM_LIMIT_IN_MB", "300")
        monkeypatch.setattr(private_kernels, "gpu_limits", lambda: [500 * MIB, 400 * MIB])
        assert "total of 300.0 MiB" in analyze(model.loss, train, memory="fit", device="cpu").notes[0]
        assert "total of 400.0 MiB" in analyze(model.loss, train, memory="fit", device="gpu").notes[0]


def test_there_is_a_limit_for_each_gpu():
    assert len(private_kernels.gpu_limits()) == len(tf.config.list_logical_devices("GPU"))


@pytest.mark.parametrize("memory", ["50% total", "total", "auto total", "1GiB total total", "0.5 total"])
def test_only_a_size_can_be_a_total(memory):
    with pytest.raises(ConfigError, match='"16GiB total"'):
        parse_options(memory)


def loss_with_shuffles():
    """No plan can drop the result of a shuffle."""
    h, w = feed(ROWS, WIDTH)[0], PLANNED.variable(WIDTH, WIDTH)
    for _ in range(12):
        h = tf.tanh(h @ w) * tf.random.shuffle(tf.ones([ROWS, WIDTH]))
    return mean_square(h)


def test_the_error_names_the_line_behind_the_floor():
    with PLANNED.graph():
        loss = loss_with_shuffles()
        message = str(refused(loss, adam(loss), memory=1))
    assert f"cannot be replayed (made at {__file__}:" in message
    assert "MiB  tensors that cannot be recomputed" in message.partition("what would lower it:")[2].splitlines()[1]


@pytest.mark.parametrize("power", [1, 2])
def test_the_largest_size_fits_and_the_next_does_not(power):
    with PLANNED.graph() as graph:
        h = v1.placeholder(tf.float32, [None, 16], "x")
        for _ in range(8):
            h = tf.tanh(h @ PLANNED.variable(16, 16))
            h = h if power == 1 else tf.nn.softmax(tf.matmul(h, h, transpose_b=True)) @ h
        loss = mean_square(h)
        train, before = adam(loss), graph.as_graph_def()
        size = largest_fit(loss, train, shapes={"x": (None, 16)}, memory="8MiB total")
        assert graph.as_graph_def() == before
        report = analyze(loss, train, shapes={"x": (size, 16)}, memory="8MiB total")
        assert report.peak_after < 8 * MIB < report.peak_before
        assert refused(loss, train, shapes={"x": (size, 16)}, memory="1 total").minimum > 0.85 * 8 * MIB
        refused(loss, train, shapes={"x": (size + 1, 16)}, memory="8MiB total")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shapes": {"x": (8, 16)}}, ConfigError, "must have a None"),
        ({"shapes": None}, ConfigError, "must have a None"),
        ({"shapes": {"x": (None, 17)}}, ConfigError, "does not fit"),
        ({"shapes": {"x": (8, 16), "unused": (None,)}}, ConfigError, "does not grow"),
        ({"memory": "50%"}, ConfigError, "needs a budget in bytes"),
        ({"memory": "1KiB total"}, BudgetError, "optimizer slots"),
    ],
)
def test_largest_fit_says_what_is_wrong(options, error, message):
    with PLANNED.graph():
        model = chain(PLANNED, depth=2, unknown_batch=True)
        v1.placeholder(tf.float32, [None], "unused")
        with pytest.raises(error, match=message):
            largest_fit(model.loss, adam(model.loss), **{"shapes": {"x": (None, 16)}, "memory": "1GiB", **options})


@pytest.mark.parametrize(
    ("need", "most_trials"), [(lambda n: 900 + 7 * n, 6), (lambda n: n * n, 12), (lambda n: n // 100 * 5000, 32)]
)
def test_few_plans_find_the_largest_size(need, most_trials, monkeypatch):
    tried = []

    def spare_bytes(request):
        tried.append(request.targets)
        return 100_000 - need(request.targets), []

    monkeypatch.setattr(largest, "spare_bytes", spare_bytes)
    size, _ = largest.find_largest(lambda size: Request([], size, parse_options(1)))
    assert need(size) <= 100_000 < need(size + 1)
    assert len(tried) <= most_trials


def test_the_command_finds_the_largest_size(tmp_path):
    meta, flags = save(tmp_path), ("--largest", "--memory", "1MiB total")
    size = json.loads(output("inspect", meta, "--shape", "x=Nx16", *flags, "--json"))["largest"]
    statuses = [command("inspect", meta, "--shape", f"x={n}x16", *flags[1:]).status for n in (size, size + 1)]
    assert statuses == [0, 2]
    assert "needs an N" in refusal("inspect", meta, *flags)
    assert "only --largest" in refusal("inspect", meta, "--shape", "x=Nx16")
    assert "must look like" in refusal("check", meta, "--shape", "x=Nx16")


def test_the_command_finds_the_largest_batch_of_a_config(tmp_path):
    path, flags = config(tmp_path), ("--memory", "4MiB total", "--time", "50")
    size = int(output("inspect", path, "--largest", *flags).removeprefix("the largest batch that fits is "))
    assert [command("inspect", path, "--batch", n, *flags).status for n in (size, size + 1)] == [0, 2]
    assert "leave it out" in refusal("inspect", path, "--largest", "--batch", "4", *flags)


def test_the_report_says_what_is_on_the_device_at_the_peak():
    with PLANNED.graph():
        loss = loss_with_shuffles()
        report = analyze(loss, adam(loss), memory="min")
    parts = {entry.name: entry for entry in report.floor}
    assert report.floor[0].name == "tensors that cannot be recomputed"
    assert f" is made at {__file__}:" in str(report)
    assert parts["weights"].bytes == 4 * WIDTH * WIDTH
    assert report.floor[0].reason in str(report)
    assert all("cannot be recomputed are on the device" in page for page in (report.to_html(), report._repr_html_()))
    assert gradcheckpoint.Report.from_json(report.to_json()) == report


def test_the_least_budget_warns_that_holes_may_break_it_and_a_total_leaves_room_for_them():
    with PLANNED.graph():
        model = chain(PLANNED, depth=16, rows=3 * ROWS, width=WIDTH)
        train = adam(model.loss)
        least = refused(model.loss, train, memory=1).minimum
        with pytest.warns(CheckpointWarning, match="may not hold.*holes"):
            analyze(model.loss, train, memory=least)
        enough = refused(model.loss, train, memory="1 total").minimum
        assert least < enough < 1.5 * least
        assert not analyze(model.loss, train, memory=enough).notes


def with_batch_norms(h):
    """With oneDNN, a batch norm that is fused with its ReLU keeps a workspace as large as its result."""
    h = tf.reshape(h[:, :60], [16, 16, 64, 15])
    for _ in range(24):
        h = tf.nn.relu(v1.nn.fused_batch_norm(h, PLANNED.variable(15), PLANNED.variable(15))[0])
    return h


def with_cubes(h):
    """Grappler makes products of a cube, and regroups them with the factor after it."""
    for _ in range(16):
        h = tf.nn.gelu(h @ PLANNED.variable(WIDTH, WIDTH), approximate=True)
    return h


def with_branches(add):
    def model(h):
        branches, h = [], h[:, :4]
        for _ in range(24):
            h = tf.tanh(h @ PLANNED.variable(4, 4))
            branches.append(h @ PLANNED.variable(4, WIDTH))
        return add(branches)

    return model


@pytest.mark.allocator
@pytest.mark.parametrize(
    ("model", "budget"),
    [(with_batch_norms, 20), (with_cubes, 20), (with_branches(tf.add_n), 8), (with_branches(sum), 8)],
    ids=["batch_norms", "cubes", "add_n", "sum"],
)
def test_a_plan_holds_after_grappler(model, budget):
    with PLANNED.graph():
        x, values = feed(ROWS, WIDTH)
        x = v1.Variable(values[x], trainable=False)
        loss = mean_square(model(tf.identity(x)))
        gradients = tf.gradients(loss, v1.trainable_variables())
        with session() as plain:
            expected = plain.run(gradients)
        report = rewrite(loss, gradients, memory=budget * MIB)
        assert peak(gradients, {}) <= min(budget * MIB, 1.1 * report.peak_after + MIB)
        with session() as rewritten:
            for ours, theirs in zip(rewritten.run(gradients), expected):
                np.testing.assert_allclose(ours, theirs, atol=1e-3 * max(np.abs(each).max() for each in expected))


def through_a_call(inner, **options):
    weight = tf.Variable(tf.ones([64, 64]))

    @gradcheckpoint.function(autograph=False, **options)
    def step(x):
        with tf.GradientTape() as tape:
            loss = mean_square(tf.tanh(tf.stop_gradient(inner(x)) @ weight))
        return tape.gradient(loss, weight)

    step.get_concrete_function(tf.TensorSpec([ROWS, WIDTH]))
    return step.report


@tf.function(jit_compile=True)
def nearest(x):
    return tf.sort(tf.matmul(x, x, transpose_b=True))[:, :WIDTH]  # The products take 64 MiB.


def test_the_compiler_tells_the_memory_inside_a_compiled_call():
    assert through_a_call(nearest, memory="1GiB").peak_after >= 64 * MIB


@pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="the compiler can be asked about a GPU")
def test_a_budget_warns_of_a_call_that_it_cannot_see_into():
    with pytest.warns(CheckpointWarning, match="may not hold, as the memory that is taken inside .*Call"):
        through_a_call(nearest, memory="1GiB", device="gpu")


def test_a_budget_leaves_room_for_the_lighter_side_of_a_cond():
    def layers(h, depth):
        for _ in range(depth):
            h = tf.tanh(h @ kernel)
        return h

    with PLANNED.graph():
        (x, _), kernel = feed(ROWS, WIDTH), PLANNED.variable(WIDTH, WIDTH)
        loss = mean_square(tf.cond(v1.placeholder(tf.bool, []), lambda: layers(x, 32), lambda: layers(x, 30)))
        # Only the deeper side is recomputed, so the other one still holds its 30 tensors.
        with pytest.warns(CheckpointWarning, match="may not hold"):
            analyze(loss, tf.gradients(loss, kernel), memory=20 * MIB)


@pytest.mark.allocator
def test_a_product_in_bfloat16_is_predicted_with_its_wider_copies():
    with PLANNED.graph():
        x, kernel = (tf.Variable(tf.ones(shape, tf.bfloat16)) for shape in ([8192, 4], [4, 256]))
        loss = tf.reduce_sum(tf.cast((x @ kernel)[:, 0], tf.float32))
        gradients = tf.gradients(loss, kernel)
        assert peak(gradients) <= 1.05 * analyze(loss, gradients, memory="100%", device="cpu").peak_before


def test_the_workspaces_in_a_loops_body_may_overlap(monkeypatch):
    def predicted(threads):
        machine = Machine("CPU:0", has_onednn=False, threads=threads, may_fuse_batch_norm=False)
        monkeypatch.setattr(pipeline, "machine_for", lambda device: machine)
        with PLANNED.graph():
            x, kernel = feed(256, 16, 16, 4)[0], PLANNED.variable(3, 3, 4, 4)
            last = tf.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, tf.nn.conv2d(h, kernel, 1, "SAME")), (0, x))[
                1
            ]
            loss = mean_square(last)
            return analyze(loss, tf.gradients(loss, kernel), memory="100%").peak_before

    assert predicted(2) - predicted(1) > 20 * MIB  # The gradients of the images and of the filter each take one.


@pytest.mark.allocator
@pytest.mark.parametrize(
    ("mib", "dtype", "divisor"),
    [(32, tf.float32, 3), (39, tf.float32, 3), (16, tf.bfloat16, 3), (32, tf.float32, [3] * 1024)],
    ids=["32", "39", "bfloat16", "vector"],
)
def test_a_budget_holds_where_grappler_would_regroup_a_quotient(mib, dtype, divisor):
    with PLANNED.graph():
        h, kernel = (tf.Variable(tf.ones([rows, 8], dtype)) for rows in (1024, 8))
        for _ in range(4):
            h = tf.nn.softmax(tf.matmul(h @ kernel, h, transpose_b=True) / tf.constant(divisor, dtype)) @ h
        gradients = tf.gradients(loss := mean_square(h), kernel)
        report = rewrite(loss, gradients, memory=mib * MIB)  # Plain, the step takes 40 MiB in float32.
        # A regrouped product would hold one more matrix of scores, which the budget may happen to have room for.
        assert peak(gradients) <= min(report.peak_after + MIB, mib * MIB)
