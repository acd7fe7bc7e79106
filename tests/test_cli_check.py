"""``gradcheckpoint check``: each fault, and a near miss for it."""

import pytest
import tensorflow as tf
from saved_graphs import SHAPE, command, config, export, minimize, output, read_meta, refusal, save, stack
from support import BOTH, Setting, settings, v1

import gradcheckpoint
from gradcheckpoint.report.merged import undone_copies
from gradcheckpoint.tf import defs, private_files


def faults(*arguments):
    """The titles of the checks that failed, and all that was printed."""
    status, out, err = command("check", *arguments)
    titles = [line[len("FAULT") :].strip() for line in out.splitlines() if line.startswith("FAULT")]
    assert status == (1 if titles else 0), err
    return titles, out


@settings(functional=BOTH, resource=BOTH, memory=(None,))
def test_a_sound_graph_with_conds_passes(setting, tmp_path):
    with setting.graph():
        flag = v1.placeholder(tf.bool, [], "training")

        def noisy(h):
            return tf.cond(flag, lambda: tf.cond(flag, lambda: tf.nn.gelu(h), lambda: h), lambda: tf.tanh(h))

        minimize(stack(setting, depth=4, scoped=True, activation=noisy))
        path = export(tmp_path / "graph.meta")
    printed = output("check", path, *SHAPE)
    assert printed.count("ok  ") == 5 and printed.endswith("no faults found\n")


def test_a_nested_plan_passes(tmp_path):
    assert faults(save(tmp_path), *SHAPE, "--memory", "min")[0] == []


def test_a_network_config_passes(tmp_path):
    assert faults(config(tmp_path), "--time", 20)[0] == []


def test_a_cycle_is_shown(tmp_path):
    proto = read_meta(save(tmp_path, depth=2))
    next(node for node in proto.graph_def.node if node.name == "model/block_0/MatMul").input.append(
        "^model/block_0/Tanh"
    )
    (tmp_path / "cycle.meta").write_bytes(proto.SerializeToString())
    titles, out = faults(tmp_path / "cycle.meta")
    assert titles == ["cycles"]
    assert "cycle of 2 ops" in out and "model/block_0/MatMul (MatMul)" in out and "model/block_0/Tanh (Tanh)" in out


@pytest.mark.parametrize(("chained", "count", "is_fault"), [(True, 2, False), (True, 5, True), (False, 40, True)])
def test_repeated_switches(chained, count, is_fault, tmp_path):
    def edit(loss, train_op):
        flag, source = v1.placeholder(tf.bool, [], "flag"), loss
        for _ in range(count):
            switched = tf.raw_ops.Switch(data=source, pred=flag)[1]
            source = switched if chained else loss

    titles, out = faults(save(tmp_path, depth=2, edit=edit))
    assert titles == ["repeated Switch ops"] * is_fault
    assert (f"{count} Switch ops pass loss:0 through the one predicate flag:0" in out) == is_fault


@tf.custom_gradient
def straight_through(h):
    return tf.round(h), lambda gradient: gradient


@pytest.mark.parametrize(
    ("middle", "culprit"),
    [
        (tf.round, "Round"),
        (tf.floor, "Floor"),
        (lambda h: h + tf.stop_gradient(tf.round(h) - h), None),
        (lambda h: h * tf.round(h), None),
        (straight_through, None),
        (tf.stop_gradient, None),
    ],
)
def test_an_op_that_silently_cuts_a_variable_off(middle, culprit, tmp_path):
    setting = Setting()
    with setting.graph():
        h = middle(v1.placeholder(tf.float32, [4, 4]) @ setting.variable(4, 4, name="first"))
        minimize(tf.reduce_sum(tf.square(h @ setting.variable(4, 4, name="second")), name="loss"))
        path = export(tmp_path / "graph.meta")
    titles, out = faults(path, "--loss", "loss")
    assert titles == ["ops with no gradient"] * bool(culprit)
    assert not culprit or f"{culprit} ({culprit}) has no gradient, and lies between the loss and first" in out


def test_a_missing_gradient_is_found_though_it_left_the_graph_without_a_backward_pass(tmp_path):
    setting = Setting()
    with setting.graph():
        loss = stack(setting, depth=2, activation=lambda h: h + tf.raw_ops.Inv(x=h) + tf.raw_ops.DeepCopy(x=h))
        with pytest.raises(LookupError):
            minimize(loss)
        titles, out = faults(export(tmp_path / "broken.meta"))
    assert titles == ["ops with no gradient"] and "(DeepCopy) has no gradient" in out and "skipped" in out
    with setting.graph():
        stack(setting, depth=2)
        assert "no backward pass" in command("check", export(tmp_path / "forward.meta")).err


def test_scopes_that_save_nothing(tmp_path):
    def edit(loss, train_op):
        with gradcheckpoint.scope("metrics"):
            tf.sin(v1.get_default_graph().get_tensor_by_name("model/block_0/Tanh:0"))

    (tmp_path / "a").mkdir()
    titles, out = faults(save(tmp_path / "a", depth=4, scoped=True, edit=edit))
    assert titles == ["scopes that save nothing"]
    assert "scope metrics is not on the gradient's path" in out and "block" not in out

    path = save(tmp_path, depth=4)
    titles, out = faults(path, *SHAPE, "--scopes", "model/block_0/Tanh$")
    assert "scope model/block_0/Tanh saves nothing: it frees 16.0 KiB, but has to hold 16.0 KiB" in out
    kept = ("--keep", "model/block_0/Tanh", "--keep", "model/block_0/Tanh_1")
    titles, out = faults(path, *SHAPE, "--scopes", r"model/block_\d", *kept)
    assert "scope model/block_0 saves nothing: none of its tensors is recomputed" in out and "1 fault found" in out


UNDONE = ["copies that Grappler merges back or leaves ungated"]


@pytest.fixture(scope="module")
def rewritten(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), depth=6, scoped=True, edit=gradcheckpoint.rewrite)


def test_a_graph_that_was_saved_rewritten_passes(rewritten):
    assert faults(rewritten)[0] == []


@pytest.mark.parametrize("gate", [None, "model/block_0/MatMul", "gradients/grad_ys_0"])
def test_copies_whose_gates_do_not_survive(gate, rewritten, tmp_path):
    proto = read_meta(rewritten)
    for node in proto.graph_def.node:
        if node.name.startswith("model/block_1/") and defs.copy_of(node):
            node.input[:] = [name for name in node.input if not name.startswith("^")] + [f"^{gate}"] * bool(gate)
    (tmp_path / "graph.meta").write_bytes(proto.SerializeToString())
    titles, out = faults(tmp_path / "graph.meta")
    assert titles == UNDONE and "2 faults found" in out
    assert "model/block_1/MatMul/copy has no gate" in out and "model/block_1/Tanh/copy has no gate" in out


def test_copies_that_are_merged(rewritten, tmp_path):
    proto = read_meta(rewritten)
    nodes = {node.name: node for node in proto.graph_def.node}
    proto.graph_def.node.append(nodes["model/block_1/Tanh/copy"])
    proto.graph_def.node[-1].name = nodes["gradients/model/block_1/Tanh_grad/TanhGrad"].input[0] = "twin"
    (tmp_path / "graph.meta").write_bytes(proto.SerializeToString())
    titles, out = faults(tmp_path / "graph.meta")
    (line,) = (line for line in out.splitlines() if "is merged with" in line)
    assert titles == UNDONE and "twin" in line and "model/block_1/Tanh/copy" in line


def test_grappler_may_not_run_an_op_that_is_not_known_to_be_pure(monkeypatch):
    results = []
    run_grappler = private_files.run_grappler
    monkeypatch.setattr(private_files, "run_grappler", lambda *a: results.append(run_grappler(*a)) or results[-1])
    setting = Setting()
    with setting.graph() as graph:
        loss = stack(setting, depth=4, scoped=True) * tf.strings.to_number("2")
        gradcheckpoint.rewrite(loss, minimize(loss))
    assert undone_copies(graph.as_graph_def(), ["train"], (), ()) == []
    assert "StringToNumber" in {node.op for node in results[0].node}


def test_bad_input_is_not_a_fault(tmp_path):
    (tmp_path / "graph.pb").write_bytes(b"\0\1")
    assert "another format" in refusal("check", tmp_path / "graph.pb")
