"""Runs the training tests of RETURNN's own suite without and with install(memory="auto"), side by side.

python tools/returnn_suite.py [-k EXPRESSION] [--folder FOLDER]

The tests come from the source distribution of the installed RETURNN, and are unpacked outside this project. The exit
status is 1 if a test fails only with install(). This file is also the pytest plugin that the two runs load.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import inspect
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

FILES = ("test_TFEngine.py", "test_TFUpdater.py", "test_TFNetworkLayer.py", "test_TFNetworkRecLayer.py")
_USES_UPDATER = re.compile(r"init_train_from_config|Updater\(")
# RETURNN's tests of weight noise and weight dropout bring an optimizer of their own, or none.
_TESTS_NOISE = re.compile(r"param_variational_noise|param_dropout")
_MODE, _RESULTS = "RETURNN_SUITE_MODE", "RETURNN_SUITE_RESULTS"


def pytest_collection_modifyitems(items: list[Any]) -> None:
    sources = {item: inspect.getsource(item.function) for item in items}
    items[:] = [item for item in items if _USES_UPDATER.search(sources[item]) or _TESTS_NOISE.search(sources[item])]


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: Any) -> Iterator[None]:
    from returnn.tf.util.basic import MetaLosses

    MetaLosses.scope_ctx.scope = (
        None  # A test that fails in the updater leaves this set, and would fail all later ones.
    )
    reports = []
    with contextlib.ExitStack() as stack:
        if os.environ[_MODE] == "install":
            import gradcheckpoint
            from gradcheckpoint.hosts.returnn import install

            reports = install(memory="auto")
            if not _USES_UPDATER.search(inspect.getsource(item.function)):
                reports = stack.enter_context(gradcheckpoint.installed(memory="auto"))
        outcome = yield
    result = {
        "test": item.nodeid,
        "error": outcome.excinfo and outcome.excinfo[0].__name__,
        "planned": len(reports),
        "rewritten": sum(bool(report.recomputed) for report in reports),
    }
    with open(os.environ[_RESULTS], "a") as file:
        print(json.dumps(result), file=file)


def fetch_tests(folder: Path) -> Path:
    """Unpack all but the package itself, so that the tests import the installed one."""
    name = f"returnn-{importlib.metadata.version('returnn')}"
    if not (folder / f"{name}.tar.gz").exists():
        download = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "returnn", "--dest", folder]
        subprocess.run([*download, name.replace("-", "==")], check=True)
    with tarfile.open(folder / f"{name}.tar.gz") as archive:
        members = [member for member in archive if member.name.startswith((f"{name}/tests/", f"{name}/demos/"))]
        archive.extractall(folder, members, filter="data")
    return folder / name


def start(mode: str, source: Path, selection: str) -> subprocess.Popen[bytes]:
    results = source / f"{mode}.jsonl"
    results.write_text("")
    paths = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, _MODE: mode, _RESULTS: str(results), "PYTHONPATH": paths}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "returnn_suite",
        "--tb=short",
        "--show-capture=no",
        "-k",
        selection,
    ]
    with open(source / f"{mode}.log", "w") as log:
        files = [f"tests/{name}" for name in FILES]
        return subprocess.Popen([*command, *files], cwd=source, env=environment, stdout=log, stderr=log)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="select tests, as pytest's -k does")
    parser.add_argument("--folder", type=Path, help="where the tests and the logs go (default: a new one)")
    arguments = parser.parse_args()
    source = fetch_tests((arguments.folder or Path(tempfile.mkdtemp(prefix="returnn-suite-"))).resolve())
    runs = {mode: start(mode, source, arguments.k) for mode in ("plain", "install")}
    results = {}
    for mode, process in runs.items():
        if process.wait() not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            sys.exit(f"pytest did not finish: see {source / mode}.log")
        results[mode] = {
            row["test"]: row for row in map(json.loads, (source / f"{mode}.jsonl").read_text().splitlines())
        }
    plain, ours = results["plain"], results["install"]
    broken = [test for test, row in ours.items() if row["error"] and not plain[test]["error"]]
    for test in broken:
        print(f"fails only with install(): {test} ({ours[test]['error']})")
    planned, rewritten = (sum(row[key] for row in ours.values()) for key in ("planned", "rewritten"))
    print(f"{len(ours)} tests: {sum(bool(row['error']) for row in plain.values())} fail or skip without install(),")
    print(f"and {len(broken)} only with it. {planned} steps were planned, and {rewritten} of them recompute something.")
    print(f"The logs are in {source}.")
    return int(bool(broken))


if __name__ == "__main__":
    sys.exit(main())
