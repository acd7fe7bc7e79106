"""The tools that measure a step on a GPU work from end to end. Without a GPU, JAX runs the step on the CPU."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import keras
import pytest

pytestmark = pytest.mark.skipif(keras.__version__ < "3", reason="the zoo needs Keras 3")


def run_tool(name, *arguments):
    tool = Path(__file__).parents[1] / "tools" / name
    return subprocess.run([sys.executable, tool, *arguments], capture_output=True, text=True, timeout=300)


def test_an_exported_step_is_measured_and_a_wrong_one_is_found(tmp_path):
    pytest.importorskip("jax")
    done = run_tool("gpu_export.py", tmp_path, "--models=LSTM", "--small", "--scale=2")
    assert done.returncode == 0, done.stderr
    path = tmp_path / "LSTM.json.gz"
    exported = json.loads(gzip.decompress(path.read_bytes()))
    right = exported["programs"]["auto"]
    exported["programs"]["wrong"] = {**right, "stablehlo": right["stablehlo"].replace(".tanh ", ".sine ")}
    path.write_bytes(gzip.compress(json.dumps(exported).encode()))

    done = run_tool("gpu_run.py", path)

    rows = {cells[2]: cells for cells in (line.split(" | ") for line in done.stderr.splitlines()) if len(cells) > 2}
    assert done.returncode == 1 and list(rows) == ["auto", "wrong"], done.stderr
    assert rows["auto"][1] == "64 x 64 frames" and 0 < int(rows["auto"][4]) < int(rows["auto"][3])
    assert rows["auto"][-1] == "" and "more than rounding" in rows["wrong"][-1]
