"""The command line, and ``gradcheckpoint compare``."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf

import gradcheckpoint
from gradcheckpoint.cli import main

ROOT = Path(__file__).parent.parent
CONFIG = {
    "extern_data": {"data": {"dim": 8}, "classes": {"dim": 5, "sparse": True}},
    "param_variational_noise": 0.05,
    "network": {
        "ff": {"class": "linear", "n_out": 8, "activation": "tanh", "dropout": 0.2, "gradient_checkpoint": True},
        "output": {"class": "softmax", "from": "ff", "loss": "ce", "dropout": 0.2, "param_dropout": 0.1},
    },
}
PLAIN_OUTPUT = {"class": "softmax", "loss": "ce"}
SMALL = ["--batch", "2", "--time", "6", "--steps", "2"]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "net.json").write_text(json.dumps(CONFIG))
    return str(tmp_path / "net.json")


@pytest.fixture(autouse=True)
def restored_environment(monkeypatch):
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "2")


def run(capsys, *arguments):
    try:
        status = main(arguments)
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


def test_help_does_not_load_tensorflow():
    done = python("-X", "importtime", "-m", "gradcheckpoint", "compare", "--help")
    assert done.returncode == 0
    assert "--memory" in done.stdout
    assert "gradcheckpoint.cli" in done.stderr
    assert "tensorflow" not in done.stderr


def test_a_real_process_prints_only_json_and_noisy_layers_save_memory(tmp_path):
    config = (ROOT / "examples/noisy_linear.json").read_text().replace("1024", "512")
    (tmp_path / "net.py").write_text(f"import json\nglobals().update(json.loads({config!r}))")
    done = python(
        "-m", "gradcheckpoint", "compare", tmp_path / "net.py", "--batch=2", "--time=8", "--steps=1", "--json"
    )
    assert (done.returncode, done.stderr) == (0, "")
    result = json.loads(done.stdout)
    assert set(result) == {"plain", "checkpointed", "max_gradient_error"}
    assert set(result["plain"]) == set(result["checkpointed"]) == {"peak_bytes", "step_seconds"}
    assert result["checkpointed"]["peak_bytes"] < 0.35 * result["plain"]["peak_bytes"]
    assert result["max_gradient_error"] < 1e-4


@pytest.mark.allocator
def test_the_conformer_example_has_the_plain_gradients(capsys, tmp_path):
    source = (ROOT / "examples/conformer.py").read_text()
    (tmp_path / "net.py").write_text(source.replace("BLOCKS = 4", "BLOCKS = 1") + "print('loaded')")
    status, out, err = run(capsys, "compare", str(tmp_path / "net.py"), *SMALL)
    assert status == 0
    assert [line.split()[0] for line in out.splitlines()] == ["peak", "plain", "checkpointed", "ratio", "largest"]
    assert "step 2 of 2" in err


@pytest.mark.allocator
def test_memory_reaches_the_engine(capsys, path, monkeypatch):
    seen = []
    rewrite = gradcheckpoint.rewrite
    monkeypatch.setattr(gradcheckpoint, "rewrite", lambda *a, **options: seen.append(options) or rewrite(*a, **options))
    assert run(capsys, "compare", path, *SMALL, "--memory", "1000000000")[0] == 0
    assert seen[0]["memory"] == 10**9
    assert sorted(seen[0]["shapes"].values()) == [(2,), (2,), (2, 6), (2, 6, 8)]


@pytest.mark.allocator
@pytest.mark.parametrize("factor", [1.5, float("nan")])
def test_a_wrong_gradient_fails_the_comparison(capsys, path, monkeypatch, factor):
    def spoil(loss, train_op, **options):
        with loss.graph.as_default():
            for op in [op for op in loss.graph.get_operations() if op.type == "ResourceApplyAdam"]:
                op._update_input(len(op.inputs) - 1, tf.multiply(op.inputs[-1], factor))

    monkeypatch.setattr(gradcheckpoint, "rewrite", spoil)
    status, out, err = run(capsys, "compare", path, *SMALL, "--json")
    assert status == 1
    assert json.loads(out)["max_gradient_error"] == (pytest.approx(0.5, abs=1e-3) if factor == 1.5 else None)
    assert "gradients differ" in err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "COMMAND"),
        (["compare"], "CONFIG"),
        (["compare", "missing.json"], "missing.json: cannot read the file"),
        (["compare", "a.json", "--batch", "0"], "--batch: must be a whole number"),
        (["compare", "a.json", "--steps", "1.5"], "--steps: must be a whole number"),
        (["compare", "a.json", "--memory", "lots"], "--memory"),
    ],
)
def test_a_user_error_is_one_line(capsys, arguments, expected):
    status, out, err = run(capsys, *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("gradcheckpoint: error: ")
    assert expected in err


@pytest.mark.allocator
def test_advice_is_spelled_as_flags(capsys, path):
    assert re.search(r"\(--memory \d+\)", run(capsys, "compare", path, *SMALL, "--memory", "1")[2])
    Path(path).write_text(json.dumps({"extern_data": CONFIG["extern_data"], "network": {"output": PLAIN_OUTPUT}}))
    assert "pass --memory auto" in run(capsys, "compare", path, *SMALL)[2]


@pytest.mark.allocator
@pytest.mark.parametrize(("time", "expected"), [("1000000", "out of memory"), ("16000000", "too large for any memory")])
def test_a_batch_that_cannot_fit_is_a_user_error(capsys, path, time, expected):
    status, _, err = run(capsys, "compare", path, "--batch", "16000000", "--time", time, "--json")
    assert status == 2
    assert expected in err


@pytest.mark.parametrize("arguments", [["--debug", "compare", "missing.json"], ["compare", "missing.json", "--debug"]])
def test_debug_adds_the_traceback(capsys, arguments):
    status, _, err = run(capsys, *arguments)
    assert status == 2
    assert "Traceback" in err


def test_an_internal_fault_shows_local_variables(capsys, path, monkeypatch):
    def fail(*_, **__):
        divisor = 0
        return 1 / divisor

    monkeypatch.setattr(gradcheckpoint, "rewrite", fail)
    status, _, err = run(capsys, "compare", path, *SMALL)
    assert status == 3
    assert "divisor = <local> 0" in re.sub(r"\x1b\[[\d;]*m", "", err)
