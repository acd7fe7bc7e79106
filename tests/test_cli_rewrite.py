"""``gradcheckpoint rewrite``."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from saved_graphs import FEED, SHAPE, command, output, read_meta, refusal, report_of, save
from support import BOTH, assert_close, settings, v1

from gradcheckpoint.files import parse
from gradcheckpoint.tf import defs
from tests.allocator import peak_of
from tests.dependencies import needs
from tools.benchmarks import models, runs

AUTO = (*SHAPE, "--memory", "auto")


@pytest.fixture(scope="module")
def meta(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"))


def restored(path, checkpoint):
    graph = tf.Graph()
    session = v1.Session(graph=graph)
    with graph.as_default():
        v1.train.import_meta_graph(str(path)).restore(session, str(checkpoint))
    return session


def train(path, checkpoint):
    """The losses of three steps, and the variables after them."""
    with restored(path, checkpoint) as session:
        losses = [session.run(["loss:0", v1.get_collection("train_op")], FEED)[0] for _ in range(3)]
        return [np.array(losses), *session.run(v1.global_variables())]


@settings(functional=BOTH, resource=BOTH, memory=(None, "min"))
def test_the_old_checkpoint_restores_and_trains_the_same(setting, tmp_path):
    def activation(h):
        return tf.cond(tf.shape(h)[0] > 1, lambda: tf.sin(tf.tanh(h)), lambda: h)

    path = save(tmp_path, setting, depth=6, scoped=not setting.memory, activation=activation)
    output("rewrite", tmp_path, *SHAPE, *["--memory", "min"] * bool(setting.memory), "-o", tmp_path / "small.meta")
    assert defs.originals(read_meta(tmp_path / "small.meta").graph_def)
    assert_close(train(tmp_path / "small.meta", tmp_path / "model"), train(path, tmp_path / "model"))


@pytest.mark.allocator
def test_the_transformer_is_predicted_and_fits_its_budget(tmp_path):
    model = models.Model(lambda make: models.transformer(make, depth=8, batch=2))
    built = runs.build(model, lambda function: function, None)
    with built.graph.as_default(), v1.Session() as session:
        v1.add_to_collection("losses", [op for op in built.graph.get_operations() if op.type == "Mean"][-1].outputs[0])
        built.graph.get_collection_ref("all").extend(built.targets)
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "model"))
    predicted = report_of(tmp_path, "--target", "all").peak_before
    output("rewrite", tmp_path, "--target", "all", "--memory", "25%", "-o", tmp_path / "small.meta")

    def run(name):
        with restored(tmp_path / name, tmp_path / "model") as session:
            gradients = v1.get_collection("all")
            return peak_of(lambda: session.run(gradients)), session.run(gradients)

    (plain_peak, plain), (peak, ours) = run("model.meta"), run("small.meta")
    assert predicted == pytest.approx(plain_peak, rel=0.1)
    assert peak <= 0.25 * plain_peak
    assert_close(ours, plain)


def test_only_inputs_change_and_new_ops_have_no_attribute_that_the_writer_lacked(meta, tmp_path):
    old = read_meta(meta)
    for node in old.graph_def.node:
        if node.op == "MatMul" and not node.attr["transpose_a"].b:
            for key in set(node.attr) - {"T", "transpose_b", "_output_shapes"}:
                del node.attr[key]
    old.graph_def.versions.producer = 134
    old.collection_def["foreign"].bytes_list.value.append(b"\xff not a proto")
    source = tmp_path / "old.meta"
    source.write_bytes(old.SerializeToString())
    output("rewrite", source, *AUTO, "-o", tmp_path / "new.meta")
    new = read_meta(tmp_path / "new.meta")
    assert read_meta(source) == old
    assert {node.op for node in new.graph_def.node} <= {op.name for op in new.meta_info_def.stripped_op_list.op}
    known = {(node.op, key) for node in old.graph_def.node for key in node.attr}
    copies = [node for node in new.graph_def.node if defs.copy_of(node)]
    assert copies and all((node.op, key) in known for node in copies for key in node.attr if key[0] != "_")
    del new.graph_def.node[len(old.graph_def.node) :]
    for proto in (old, new):
        proto.meta_info_def.ClearField("stripped_op_list")
        for node in proto.graph_def.node:
            del node.input[:]
    assert new == old


@pytest.mark.parametrize("name", ["graph.pb", "graph.pbtxt"])
def test_a_graph_def_stays_in_its_format(name, meta, tmp_path):
    source, result = tmp_path / name, tmp_path / f"small-{name}"
    source.write_bytes(parse.GraphFile(source, read_meta(meta).graph_def, name.endswith("txt")).serialize())
    names = ("--loss", "loss", "--target", "train")
    output("rewrite", source, *names, *AUTO, "-o", result)
    assert parse.parse(result, result.read_bytes()).format == f"{'text' if name.endswith('txt') else 'binary'} GraphDef"
    report = report_of(result, *names, *SHAPE)
    assert report.peak_after < 0.75 * report.peak_before
    assert f"name it *{source.suffix}" in refusal("rewrite", source, *names, *AUTO, "-o", tmp_path / "small.meta")


def test_it_lists_what_may_not_be_fed_and_keep_is_the_way_out(meta, tmp_path):
    options = ("rewrite", meta, *SHAPE, "--scopes", r"model/block_\d", "-o", tmp_path / "small.meta")
    printed = output(*options)
    assert (
        "may no longer be fed" in printed and "model/block_2/Tanh:0" in printed.split() and "x:0" not in printed.split()
    )
    assert "model/block_2/Tanh:0" not in output(*options, "--keep", "model/block_2/Tanh").split()
    results = []
    for path in (meta, tmp_path / "small.meta"):
        with restored(path, meta.with_suffix("")) as session:
            session.run("train", {**FEED, "model/block_2/Tanh:0": FEED["x:0"] / 4})
            results.append(session.run(v1.global_variables()))
    assert_close(*results)


def test_the_input_is_never_overwritten(meta, tmp_path):
    (tmp_path / "soft.meta").symlink_to(meta)
    os.link(meta, tmp_path / "hard.meta")
    for source, target in (
        (meta, meta),
        (meta.parent, meta),
        (meta, tmp_path / "soft.meta"),
        (meta, tmp_path / "hard.meta"),
    ):
        assert "is the input" in refusal("rewrite", source, *AUTO, "-o", target)
    assert "not a regular file" in refusal("rewrite", meta, *AUTO, "-o", tmp_path)
    assert "no folder" in refusal("rewrite", meta, *AUTO, "-o", tmp_path / "absent" / "small.meta")


def test_a_failure_leaves_the_earlier_output(meta, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    result = tmp_path / "small.meta"
    result.write_bytes(b"earlier")
    status, _, message = command("rewrite", meta, *SHAPE, "--memory", "1%", "-o", result)
    assert status == 2 and "the least budget that can be met" in message
    assert "pass --memory auto" in refusal("rewrite", meta, "-o", result)
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in refusal("rewrite", meta, *AUTO, "-o", result)
    assert list(tmp_path.iterdir()) == [result] and result.read_bytes() == b"earlier"


def test_a_budget_that_is_met_already_changes_nothing(meta, tmp_path):
    assert "unchanged" in output("rewrite", meta, *SHAPE, "--memory", "1GiB", "-o", tmp_path / "same.meta")
    assert read_meta(tmp_path / "same.meta") == read_meta(meta)


@needs("tensorflow-1", found="TF1_PYTHON" in os.environ, hint="set TF1_PYTHON to a Python that has TensorFlow 1.15")
def test_a_graph_from_tensorflow_1_trains_there_to_the_same_losses(tmp_path):
    def in_tensorflow_1(*arguments):
        # Keras sets TF2_BEHAVIOR in this process, which would change the defaults of TensorFlow 1.15.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TF")}
        script = [os.environ["TF1_PYTHON"], "-I", Path(__file__).with_name("tf1_training.py")]
        done = subprocess.run([*script, *arguments], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    in_tensorflow_1("write", tmp_path)
    runs = []
    for kind, *options in (("classic", "--memory", "min"), ("functional", "--scopes", r"layer_\d|rnn")):
        prefix, result = tmp_path / kind, tmp_path / f"small-{kind}.meta"
        output("rewrite", prefix, "--shape", "ids=16x24", *options, "-o", result)
        assert len(defs.originals(read_meta(result).graph_def)) > 10
        runs += [prefix, f"{prefix}.meta", prefix, result]
    losses = json.loads(in_tensorflow_1("train", *runs))
    for plain, rewritten in zip(losses[::2], losses[1::2]):
        assert plain[-1] < 0.9 * plain[0]
        assert rewritten == pytest.approx(plain, rel=1e-4)

    report = report_of(tmp_path / "estimator", "--memory", "auto")
    assert report.peak_after < 0.8 * report.peak_before
