"""``gradcheckpoint inspect``, and how all commands read graph files."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf
from saved_graphs import SHAPE, command, config, export, minimize, output, read_meta, refusal, report_of, save, stack
from support import Setting, v1

import gradcheckpoint
from gradcheckpoint.files import parse
from gradcheckpoint.report.data import Entry
from tests.dependencies import needs

ROOT = Path(__file__).parent.parent
NAMES = ("--loss", "loss", "--target", "train")
LAYER = 256 * 16 * 4


@pytest.fixture(scope="module")
def meta(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def text(meta):
    return parse.GraphFile(meta, read_meta(meta).graph_def, is_text=True).serialize().decode()


@pytest.fixture(scope="module")
def expected():
    setting = Setting()
    with setting.graph():
        loss = stack(setting)
        return gradcheckpoint.analyze(loss, minimize(loss), memory="auto", shapes={"x": (256, 16)})


def test_a_file_gives_the_report_of_its_graph(meta, expected):
    assert expected.peak_after < 0.7 * expected.peak_before
    assert report_of(meta, *SHAPE, "--memory", "auto") == expected


FORMS = {
    "graph.pb": lambda meta, text: read_meta(meta).graph_def.SerializeToString(),
    "meta_in_disguise.pb": lambda meta, text: meta.read_bytes(),
    "graph.pbtxt": lambda meta, text: text.encode(),
    "windows.pbtxt": lambda meta, text: ("\ufeff# saved in Notepad\n\n" + text).replace("\n", "\r\n").encode(),
    "mac.pbtxt": lambda meta, text: f"# a comment\n{text}".replace("\n", "\r").encode(),
    "as_text.meta": lambda meta, text: f"graph_def {{ {text} }}".encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_graph_gives_the_same_report(name, meta, text, expected, tmp_path):
    (tmp_path / name).write_bytes(FORMS[name](meta, text))
    assert report_of(tmp_path / name, *SHAPE, *NAMES, "--memory", "auto") == expected


def test_a_folder_means_its_latest_checkpoint_even_after_a_move(meta, expected, tmp_path):
    (tmp_path / "model.ckpt-100.meta").write_bytes(meta.read_bytes())
    (tmp_path / "model.ckpt-900.meta").write_bytes(b"junk")
    assert "no `checkpoint` file" in refusal("inspect", tmp_path)
    lines = ['model_checkpoint_path: "/old/home/model.ckpt-100"', 'all_model_checkpoint_paths: "model.ckpt-900"']
    (tmp_path / "checkpoint").write_text("\n".join(lines))
    for path in (tmp_path, tmp_path / "model.ckpt-100"):
        assert report_of(path, *SHAPE).peak_before == expected.peak_before


def test_the_text_groups_what_is_alive_by_name_scope(meta):
    lines = output("inspect", meta, *SHAPE, "--scopes", r"model/block_\d", "--keep", "model/block_1/Tanh").splitlines()
    after = next(number for number, line in enumerate(lines) if line.startswith("alive at the peak after"))
    assert lines[0].startswith("predicted peak ")
    assert "  32.0 KiB  model/block_0/, 2 tensors" in lines[:after]
    assert "      16.0 KiB  model/block_0/Tanh:0 [256, 16]: the backward pass reads it" in lines[:after]
    assert "      16.0 KiB  model/block_1/Tanh:0 [256, 16]: listed in --keep" in lines[after:]
    assert any("block_0/Tanh_1:0 [256, 16]: a checkpoint, read by scope model/block_1" in x for x in lines[after:])


def test_advice_names_flags(meta):
    printed = output("inspect", meta)
    assert "pass --memory auto" in printed and "unless --shape gives them" in printed
    assert "Give --shape for x:0" in refusal("inspect", meta, "--memory", "1MiB")


def test_a_graph_that_was_saved_rewritten_shows_what_the_rewrite_did(tmp_path):
    reports = []
    shapes = {"x": (256, 16)}
    path = save(tmp_path, scoped=True, edit=lambda *step: reports.append(gradcheckpoint.rewrite(*step, shapes=shapes)))
    found, (made,) = report_of(path, *SHAPE), reports
    assert found.peak_before == pytest.approx(made.peak_before, rel=0.1)
    assert found.peak_after == pytest.approx(made.peak_after, abs=LAYER)
    assert found.extra_compute == pytest.approx(made.extra_compute)
    assert {entry.name for entry in found.recomputed} == {entry.name for entry in made.recomputed}
    assert "rewritten already" in found.notes[0]


def test_a_network_config(tmp_path):
    small, large = (report_of(config(tmp_path), "--batch", batch, "--time", 5) for batch in (2, 64))
    assert small.recomputed and small.peak_after < small.peak_before < large.peak_before
    assert not small.unknown_sizes


def test_a_stored_report_opens_again(meta, expected, tmp_path):
    path = tmp_path / "report.json"
    path.write_text(expected.to_json(), encoding="utf-16")  # as PowerShell redirects it
    assert output("inspect", path) == output("inspect", meta, *SHAPE, "--memory", "auto")
    assert "--memory needs the graph" in refusal("inspect", path, "--memory", "min")


def test_the_page_comes_with_a_curve(meta, tmp_path):
    report = report_of(meta, *SHAPE, "--html", tmp_path / "page.html")
    peaks, costs = zip(*((point.peak, point.extra_compute) for point in report.curve))
    assert len(peaks) >= 4 and list(peaks) == sorted(set(peaks)) and list(costs) == sorted(costs, reverse=True)
    assert (peaks[-1], costs[-1]) == (report.peak_before, 0)
    middle = report.curve[len(peaks) // 2]
    assert report_of(meta, *SHAPE, "--memory", middle.memory).peak_after == middle.peak
    assert "model/block_0/Tanh:0" in (tmp_path / "page.html").read_text("utf-8")
    assert "is the input" in refusal("inspect", meta, "--html", meta)


def test_the_tool_runs_from_any_folder(expected, tmp_path):
    (tmp_path / "report.json").write_text(expected.to_json())
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    arguments = [sys.executable, ROOT / "tools" / "inspect_graph.py", "report.json"]
    done = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert done.stdout == output("inspect", tmp_path / "report.json")


def op_facts(*arguments):
    return json.loads(output("inspect", *arguments, "--json"))


def test_one_op_with_its_copy_and_gates(meta):
    options = (meta, *SHAPE, "--scopes", r"model/block_\d", "--op")
    facts = op_facts(*options, "model/block_2/MatMul")
    assert facts["inputs"][0] == "model/block_1/Tanh_1:0 float32 [?, 16]"
    assert facts["readers"] == ["model/block_2/Tanh (Tanh)"]
    assert "recomputed: in scope model/block_2" in facts["outputs"][0]
    assert facts["copies"][0].startswith("model/block_2/MatMul/copy, gated by gradients/")
    copy = op_facts(*options, "model/block_2/MatMul/copy:0")
    assert copy["copy_of"] == "model/block_2/MatMul" and copy["gates"] and not copy["control_inputs"]
    assert "  readers         model/block_2/Tanh (Tanh)\n" in output("inspect", *options, "model/block_2/MatMul")
    assert "did you mean 'model/block_2/MatMul'" in refusal("inspect", *options, "model/block_2/Matmul")


@pytest.mark.parametrize("as_text", [False, True])
def test_one_op_in_a_branch_in_a_loop_with_its_line(as_text, tmp_path):
    def body(h):
        return tf.cond(flag, lambda: h, lambda: tf.sin(h, name="inner"), name="choice")

    with Setting().graph():
        flag = v1.placeholder(tf.bool, [], "flag")
        tf.negative(tf.while_loop(lambda h: h < 9, body, [1.0], name="repeat"), name="outer")
        path = export(tmp_path / "graph.meta", save_debug_info=True, as_text=as_text)
    facts = op_facts(path, "--op", "repeat/choice/inner")
    assert facts["context"] == ["loop repeat/while_context", "the branch where flag:0 is false"]
    assert facts["made_at"] == f"{__file__}:{body.__code__.co_firstlineno + 1}"
    assert op_facts(path, "--op", "repeat/choice/Merge")["context"] == ["loop repeat/while_context"]
    path.with_suffix(".debug").unlink()
    facts = op_facts(path, "--op", "outer")
    assert (facts["context"], facts["made_at"]) == ([], None)


def test_without_collections_the_candidates_are_listed(text, tmp_path):
    path = tmp_path / "graph.pbtxt"
    path.write_text(text)
    assert "--target, as no collection in the file lists it. Candidates: train" in refusal("inspect", path)
    assert "Candidates: loss:0" in refusal("inspect", path, "--target", "train")


def test_collections_count_only_when_they_are_unambiguous(tmp_path):
    setting = Setting()
    with setting.graph():
        term = stack(setting, depth=2)
        total = tf.add(term, 1.0, "total")
        v1.add_to_collection("losses", total)
        minimize(total)
        for gradient in tf.gradients(total, v1.trainable_variables()):
            v1.add_to_collection("all_gradients", gradient)
        path = export(tmp_path / "one.meta")
        assert report_of(path) == report_of(path, "--loss", "total")
        assert [e.reason for e in report_of(path, "--target", "all_gradients").after.tensors].count("is fetched") == 2
        v1.add_to_collection("losses", tf.multiply(term, 2.0, "other"))
        minimize(total)
        path = export(tmp_path / "two.meta")
    assert "list 2 of them. Candidates: train, train_1" in refusal("inspect", path)
    assert "list 2 of them. Candidates: total:0, other:0" in refusal("inspect", path, "--target", "train")


def test_the_train_op_is_the_first_candidate(tmp_path):
    with tf.Graph().as_default() as graph:
        v1.train.AdamOptimizer().minimize(tf.square(tf.Variable(1.0)), name="step")
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    assert "Candidates: step," in refusal("inspect", tmp_path / "graph.pb")


@pytest.mark.parametrize("name", ["check", "compare"])
def test_a_report_is_not_taken_for_a_faulty_config(name, expected, tmp_path):
    (tmp_path / "report.json").write_text(expected.to_json())
    assert "is a stored report" in refusal(name, tmp_path / "report.json")


def test_no_backward_pass(meta, tmp_path):
    setting = Setting()
    with setting.graph():
        stack(setting, depth=2)
        assert "no backward pass" in refusal("inspect", export(tmp_path / "forward.meta"))
    for target in ("model/block_0/Tanh", "w0/Assign"):
        assert "no backward pass" in refusal("inspect", meta, "--target", target)


BAD_FILES = {
    "empty.meta": (lambda meta, text: b"", "is empty"),
    "half.meta": (lambda meta, text: meta.read_bytes()[:20_000], "cut off"),
    "half.pbtxt": (lambda meta, text: text[:3000].encode(), "cut off"),
    "headless.pbtxt": (lambda meta, text: text[text.index("node {", 1) :].encode(), "reads 'x', which it lacks"),
    "picture.pb": (lambda meta, text: b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "another format"),
    "weights.meta": (lambda meta, text: meta.with_suffix(".index").read_bytes(), "another format"),
    "model.ckpt.index": (lambda meta, text: meta.with_suffix(".index").read_bytes(), "checkpoint's weights"),
    "model.ckpt.data-00000-of-00001": (lambda meta, text: bytes(64), "checkpoint's weights"),
    "model.keras": (lambda meta, text: b"PK\x03\x04" + bytes(64), "is a Keras file"),
    "config.json.txt": (lambda meta, text: b'{"network": {}}', "named *.json"),
    "notes.pbtxt": (lambda meta, text: b"item { id: 1 }", "is not a graph"),
    "versions.pbtxt": (lambda meta, text: b"versions { producer: 1 }", "holds no ops"),
    "wide.pbtxt": (lambda meta, text: text.encode("utf-16"), "save it as UTF-8"),
    "latin.pbtxt": (lambda meta, text: b"# caf\xe9\n" + text.encode(), "not UTF-8"),
    "saved_model.pb": (lambda meta, text: meta.read_bytes(), "is a SavedModel"),
    "own_op.pbtxt": (lambda meta, text: text.replace('op: "Tanh"', 'op: "MyTanh"').encode(), "--load-op-library"),
    "twice.pbtxt": (lambda meta, text: b'node { name: "a" op: "NoOp" }\n' * 2, "not a valid graph"),
    "deep.pbtxt": (lambda meta, text: b"node {" + b"attr { value { func {" * 2000, "nested too deeply|damaged"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_gets_one_line_from_every_command(name, meta, text, tmp_path):
    make, causes = BAD_FILES[name]
    path = tmp_path / name
    path.write_bytes(make(meta, text))
    for arguments in (["inspect"], ["check"], ["rewrite", "-o", tmp_path / "out"]):
        line = refusal(*arguments, path)
        assert name in line and any(cause in line for cause in causes.split("|"))
    assert list(tmp_path.iterdir()) == [path]


def test_limits(meta, tmp_path, monkeypatch):
    with open(tmp_path / "huge.pb", "wb") as file:
        file.truncate(2**31)
    assert "the limit is 2 GiB" in refusal("inspect", tmp_path / "huge.pb")
    (tmp_path / "long.pbtxt").write_text("node {}" * 100)
    monkeypatch.setattr(parse, "MOST_TEXT_BYTES", 100)
    assert "Save the graph as binary" in refusal("inspect", tmp_path / "long.pbtxt")
    monkeypatch.setattr(parse, "MOST_OPS", 100)
    assert "ops; the limit is 100" in refusal("inspect", meta)


def test_bad_arguments(meta, tmp_path):
    assert "No such file" in refusal("inspect", tmp_path / "absent.meta")
    assert "not a model folder" in refusal("inspect", tmp_path)
    assert "must look like ids=8x128" in refusal("inspect", meta, "--shape", "x=8,16")
    assert "--shape: x:0 has the shape" in refusal("inspect", meta, "--shape", "x=8x17")
    assert "--keep: the graph has no" in refusal("inspect", meta, "--keep", "absent")
    assert "must name a file" in refusal("inspect", meta, "--html", f"{tmp_path}/new/")
    assert "must name a file" in refusal("rewrite", meta, "--memory", "auto", "-o", f"{tmp_path}/new/")
    assert "--batch is for network configs" in refusal("inspect", meta, "--batch", 4)
    assert "--scopes 'nothing' matches" in refusal("inspect", meta, "--scopes", "nothing")
    assert "cannot load the op library" in refusal("inspect", meta, "--load-op-library", tmp_path / "absent.so")


OWN_OP = """
void *TF_NewOpDefinitionBuilder(const char *), *TF_NewStatus(void);
void TF_OpDefinitionBuilderAddInput(void *, const char *), TF_OpDefinitionBuilderAddOutput(void *, const char *);
void TF_OpDefinitionBuilderAddAttr(void *, const char *), TF_RegisterOpDefinition(void *, void *);
__attribute__((constructor)) static void define(void) {
  void *op = TF_NewOpDefinitionBuilder("LibraryTanh");
  TF_OpDefinitionBuilderAddInput(op, "x: T");
  TF_OpDefinitionBuilderAddOutput(op, "y: T");
  TF_OpDefinitionBuilderAddAttr(op, "T: type");
  TF_RegisterOpDefinition(op, TF_NewStatus());
}
"""


@needs("cc", found=bool(shutil.which("cc")), hint="install a C compiler")
@pytest.mark.skipif(sys.platform != "linux", reason="links as Linux does")
def test_an_op_library(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.c").write_text(OWN_OP)
    Path("graph.pbtxt").write_text(text.replace('op: "Tanh"', 'op: "LibraryTanh"', 1))
    linked = Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework.so.2")
    subprocess.run(["cc", "-shared", "-fPIC", "own.c", "-o", "own.so", *linked], check=True)
    assert "'LibraryTanh' (as in 'model/block_0/Tanh')" in refusal("inspect", "graph.pbtxt", *NAMES)
    report = report_of("graph.pbtxt", *NAMES, *SHAPE, "--memory", "auto", "--load-op-library", "own.so")
    reason = "LibraryTanh is not known to be safe to repeat"
    assert Entry("model/block_0/Tanh:0", (256, 16), LAYER, reason) in report.kept


def test_no_command_runs_the_graph(tmp_path):
    setting, witness = Setting(), tmp_path / "witness"
    with setting.graph():
        loss = stack(setting, scoped=True)
        with tf.control_dependencies([tf.io.write_file(str(witness), "ran")]):
            minimize(loss)
        path = export(tmp_path / "graph.meta")
    for arguments in (["inspect"], ["check"], ["rewrite", "-o", tmp_path / "out.meta"]):
        assert command(*arguments, path).status == 0
    assert not witness.exists()
