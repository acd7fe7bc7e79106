"""Keeps TensorFlow's log off the terminal.

While its libraries load, TensorFlow logs straight to file descriptor 2, before it has read ``TF_CPP_MIN_LOG_LEVEL``.
So that descriptor goes through a filter, which is this file run as a program. A thread would not do: it would die with
a process that aborts, and the message that says why would be lost.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import subprocess
import sys
from collections.abc import Iterator

_STDERR = 2
_SECONDS_TO_DRAIN = 2  # A process that a user's config started may hold the filter's input open for longer.

# Information, warnings and errors that TensorFlow carries on from, in Abseil's format and in its own older one. A fatal
# error has the letter F, and passes.
_LOG_LINE = re.compile(
    rb"[IWE]\d{4} [\d:.]+ +\d+ \S+:\d+\] "
    rb"|[\d-]+ [\d:.]+: [IWE] \S+:\d+\] "
    rb"|WARNING: All log messages before absl::InitializeLog\(\)"
)


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """Hide TensorFlow's log, but for fatal errors. Whatever else is written to standard error still appears."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    with contextlib.ExitStack() as stack:
        logger = logging.getLogger("tensorflow")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        if "tensorflow" not in sys.modules and sys.__stderr__ is not None:
            stack.enter_context(_filtered())
        yield


@contextlib.contextmanager
def _filtered() -> Iterator[None]:
    # In a session of its own, the filter outlives the Ctrl-C that stops the command.
    command = [sys.executable, "-I", "-S", __file__]
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=_STDERR, stderr=subprocess.DEVNULL, start_new_session=True
    )
    assert process.stdin is not None
    original, stream = os.dup(_STDERR), sys.stderr
    if stream is sys.__stderr__ and stream is not None:
        # Python's messages bypass the filter, to keep their place among those on standard output. The new stream is
        # never closed, because logging handlers that are made from here on hold it.
        stream = open(original, "w", 1, stream.encoding, stream.errors, closefd=False)  # noqa: SIM115
    with process.stdin:
        os.dup2(process.stdin.fileno(), _STDERR)
    try:
        with contextlib.redirect_stderr(stream):
            yield
    finally:
        os.dup2(original, _STDERR)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_DRAIN)


def _pass_on_other_lines() -> None:
    for line in sys.stdin.buffer:
        if not _LOG_LINE.match(line):
            sys.stdout.buffer.write(line)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _pass_on_other_lines()
