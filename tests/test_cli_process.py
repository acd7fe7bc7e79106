"""The command as a process: TensorFlow's log, output that cannot be written, and signals."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and /dev/full")

ROOT = Path(__file__).parents[1]
REPORT = ROOT / "tests" / "data" / "report_format_1.json"
CONFIG = {
    "extern_data": {"data": {"dim": 8}, "classes": {"dim": 5, "sparse": True}},
    "network": {
        "ff": {"class": "linear", "n_out": 8, "activation": "tanh", "dropout": 0.2, "gradient_checkpoint": True},
        "output": {"class": "softmax", "from": "ff", "loss": "ce"},
    },
}
NOISE = (
    "WARNING: All log messages before absl::InitializeLog() is called are written to STDERR\n"
    "I0000 00:00:1700000000.484955    4138 port.cc:153] oneDNN custom operations are on.\n"
    "2024-01-01 10:00:00.123456: E external/cuda_fft.cc:485] Unable to register cuFFT factory\n"
)
FATAL = "F0000 00:00:1700000000.484955    4138 cpu_feature_guard.cc:80] This build needs AVX\n"

buffered_or_not = pytest.mark.parametrize("unbuffered", ["", "1"], ids=["at_the_last_flush", "at_once"])


def command(*arguments, after="", stdout=subprocess.PIPE, stderr=subprocess.PIPE, **environment):
    """Run the command, ``after`` some code in the same process."""
    code = f"import os, signal, sys\nfrom gradcheckpoint import cli\n{after}\nsys.exit(cli.main())"
    return subprocess.run(
        [sys.executable, "-c", code, *arguments],
        cwd=ROOT,
        env={**os.environ, **environment},
        stdout=stdout,
        stderr=stderr,
        text=True,
        timeout=300,
    )


def in_place_of(name, body):
    """Return code that gives the subcommand ``name`` another body."""
    return f"def run(arguments):\n    {body}\ncli.COMMANDS[{name!r}].run = run"


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        yield pipe


@pytest.fixture
def full_disk():
    with open("/dev/full", "wb") as file:
        yield file


def test_none_of_tensorflows_log_is_printed_with_onednn(tmp_path):
    source = f"globals().update({CONFIG!r})\nimport tensorflow as tf\ntf.get_logger().warning('deprecated')"
    (tmp_path / "net.py").write_text(source)
    small = ["--batch=2", "--time=4", "--steps=1", "--json"]
    done = command("compare", tmp_path / "net.py", *small, TF_ENABLE_ONEDNN_OPTS="1", TF_CPP_MIN_LOG_LEVEL="0")
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout)["max_gradient_error"] < 1e-4


@pytest.mark.parametrize(("end", "status"), [("return 0", 0), ("os.kill(os.getpid(), signal.SIGKILL)", -9)])
def test_fatal_errors_and_other_messages_pass_even_if_the_process_dies(end, status):
    written = f"{NOISE}{FATAL}libown.so: a last line with no end"
    done = command("check", "x", after=in_place_of("check", f"os.write(2, {written.encode()!r}); {end}"))
    assert (done.returncode, done.stderr) == (status, written.removeprefix(NOISE))


def test_debug_shows_the_log():
    done = command("check", "x", "--debug", after=in_place_of("check", f"os.write(2, {NOISE.encode()!r})"))
    assert done.stderr == NOISE


def test_our_messages_keep_their_place_in_the_output():
    body = "[print(n, file=sys.stderr if n % 2 else sys.stdout, flush=True) for n in range(50)]"
    done = command("check", "x", after=in_place_of("check", body), stderr=subprocess.STDOUT)
    assert done.stdout.split() == [str(n) for n in range(50)]


@buffered_or_not
@pytest.mark.parametrize("arguments", [["inspect", REPORT], ["inspect", REPORT, "--json"], ["--help"], ["--version"]])
def test_a_closed_pipe_is_silent_and_a_full_disk_is_one_line(arguments, unbuffered, closed_pipe, full_disk):
    done = command(*arguments, stdout=closed_pipe, PYTHONUNBUFFERED=unbuffered)
    assert (done.returncode, done.stderr) == (141, "")
    done = command(*arguments, stdout=full_disk, PYTHONUNBUFFERED=unbuffered)
    assert done.returncode == 2
    assert done.stderr == "gradcheckpoint: error: cannot write the output: No space left on device\n"


@buffered_or_not
@pytest.mark.parametrize("arguments", [["check", "x"], ["inspect", "missing.json"], ["--no-such-flag"]])
def test_standard_error_may_fail_too(arguments, unbuffered, closed_pipe, full_disk):
    after = in_place_of("check", "print('step 1', file=sys.stderr)")
    for stream, status in [(closed_pipe, 141), (full_disk, 2)]:
        done = command(*arguments, after=after, stdout=stream, stderr=stream, PYTHONUNBUFFERED=unbuffered)
        assert done.returncode == status


def test_another_error_of_the_system_is_still_a_fault_of_ours():
    done = command("check", "x", after=in_place_of("check", "open('no/such/file')"))
    assert done.returncode == 3
    assert "FileNotFoundError" in done.stderr


def signalled_while_writing(page, name, first):
    page.write_text("old")
    after = f"{first}\nos.fsync = lambda _: os.kill(os.getpid(), signal.{name})"
    done = command("inspect", REPORT, "--html", page, after=after)
    assert list(page.parent.iterdir()) == [page]
    return done.returncode


@pytest.mark.parametrize(
    ("name", "handler", "status"),
    [("SIGTERM", "SIG_DFL", -15), ("SIGHUP", "SIG_DFL", -1), ("SIGINT", "default_int_handler", 130)],
)
def test_a_signal_leaves_the_old_file_and_no_other(tmp_path, name, handler, status):
    first = f"signal.signal(signal.{name}, signal.{handler})"  # The tests may have been started with it ignored.
    assert signalled_while_writing(tmp_path / "page.html", name, first) == status
    assert (tmp_path / "page.html").read_text() == "old"


def test_a_signal_that_is_ignored_stays_ignored(tmp_path):
    first = "signal.signal(signal.SIGHUP, signal.SIG_IGN)"
    assert signalled_while_writing(tmp_path / "page.html", "SIGHUP", first) == 0
    assert "<html" in (tmp_path / "page.html").read_text("utf-8")
