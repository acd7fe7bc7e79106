"""Each strategy trains to the weights of the plain step, in less memory."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

TESTS = Path(__file__).parent


def run_together(*commands):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(TESTS.parent), *sys.path])}
    with contextlib.ExitStack() as stack:
        processes = []
        for command in commands:
            arguments = [sys.executable, str(TESTS / "distributed_runs.py"), *map(str, command)]
            process = stack.enter_context(subprocess.Popen(arguments, stdout=subprocess.PIPE, env=environment))
            stack.callback(process.kill)
            processes.append(process)
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def assert_same_weights_in_less_memory(runs):
    plain = runs["plain"]
    for name, run in runs.items():
        np.testing.assert_allclose(run["weights"], plain["weights"], atol=1e-5, err_msg=name)
        assert run is plain or run["peak"] < 0.6 * plain["peak"], name
        assert not any("Collective" in type_ for type_ in run.get("copied", ()))


@pytest.fixture(scope="module")
def mirrored():
    return run_together(["mirrored"])[0]


@pytest.mark.parametrize("mode", ["function", "session", "pieces", "keras"])
def test_mirrored_strategy(mirrored, mode):
    assert_same_weights_in_less_memory(mirrored[mode])


def test_the_budget_is_for_each_device(mirrored):
    peaks = mirrored["function"]["budget"]["devices"]
    assert sorted(peaks) == ["CPU:0", "CPU:1"]
    assert max(peaks.values()) <= 6 * 2**20 < sum(peaks.values())


def test_two_workers():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = [free.getsockname()[1] for free in (first, second)]
    results = [result["workers"] for result in run_together(["worker", 0, *ports], ["worker", 1, *ports])]
    for runs in results:
        assert_same_weights_in_less_memory(runs)
    assert results[0]["ours"]["weights"] == results[1]["ours"]["weights"]
