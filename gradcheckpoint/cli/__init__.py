"""The ``gradcheckpoint`` command.

A subcommand is a module in ``COMMANDS``. The first line of its docstring is its help, ``add_arguments(parser)``
declares its arguments, and ``run(arguments)`` returns the exit status. It imports TensorFlow only inside ``run``.
"""

from __future__ import annotations

import argparse
import contextlib
import errno
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, TextIO

import gradcheckpoint
from gradcheckpoint import measure
from gradcheckpoint.cli import banner, check, compare, inspect, rewrite
from gradcheckpoint.cli.step_arguments import as_flags
from gradcheckpoint.errors import CheckpointError, CheckpointWarning

COMMANDS = {
    "compare": compare,
    "inspect": inspect,
    "check": check,
    "rewrite": rewrite,
}

BAD_INPUT = 2
INTERNAL_FAULT = 3
INTERRUPTED = 130
PIPE_CLOSED = 141  # what a shell reports for a program that SIGPIPE ended

# A closed pipe, a full disk or quota, a limit on a file's size, and a disk or terminal that is gone.
_OUTPUT_ERRORS = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a longer flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"gradcheckpoint: error: {message} (see {self.prog} --help)\n")

    def _print_message(self, message: str, file: Any = None) -> None:
        print(message, end="", file=file or sys.stderr)  # argparse's own version hides a failure to write.


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run(_parser().parse_args(argv))
        finally:
            _flush(sys.stdout)  # Python's own flush, at exit, would come too late to report a failure.
    except OSError as error:
        if error.errno not in _OUTPUT_ERRORS:
            raise
        return _report_lost_output(error)


def _run(arguments: argparse.Namespace) -> int:
    measure.enable_statistics()
    try:
        with contextlib.nullcontext() if arguments.debug else _quiet():
            return COMMANDS[arguments.command].run(arguments)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _OUTPUT_ERRORS:
            raise
        return _report(error, debug=arguments.debug)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gradcheckpoint", description=gradcheckpoint.__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {gradcheckpoint.__version__}")
    debug_help = "show TensorFlow's log, and a traceback with local variables for every error"
    parser.add_argument("--debug", action="store_true", help=debug_help)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--debug", action="store_true", default=argparse.SUPPRESS, help=debug_help)
    return parser


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Keep TensorFlow's log off the terminal, and print our own warnings as single lines."""
    with banner.hidden(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("default", CheckpointWarning)
        warnings.showwarning = _show_warning
        yield


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"gradcheckpoint: warning: {as_flags(str(message))}", file=sys.stderr)


def _report(error: Exception, *, debug: bool) -> int:
    message = _user_message(error)
    if debug or message is None:
        import better_exchook

        better_exchook.better_exchook(type(error), error, error.__traceback__, file=sys.stderr)
    if message is None:
        print("gradcheckpoint: internal error; please report it with the traceback above", file=sys.stderr)
        return INTERNAL_FAULT
    print(f"gradcheckpoint: error: {message}", file=sys.stderr)
    return BAD_INPUT


def _user_message(error: Exception) -> str | None:
    """What to tell the user, or None for a fault of ours."""
    if isinstance(error, CheckpointError):
        return str(error)
    tensorflow = sys.modules.get("tensorflow")
    if isinstance(error, MemoryError) or (tensorflow and isinstance(error, tensorflow.errors.ResourceExhaustedError)):
        return "out of memory: use smaller inputs or a smaller model"
    return None


def _report_lost_output(error: OSError) -> int:
    """A reader that has seen enough, as ``head`` does, gets no message."""
    is_closed = isinstance(error, BrokenPipeError)
    with contextlib.suppress(OSError):  # Standard error may be what failed.
        try:
            if not is_closed:
                print(f"gradcheckpoint: error: cannot write the output: {error.strerror}", file=sys.stderr)
        finally:
            _flush(sys.stderr)
    return PIPE_CLOSED if is_closed else BAD_INPUT


def _flush(stream: TextIO | None) -> None:
    """Flush ``stream``. If that fails, discard what it holds, or Python would fail on it again at exit."""
    if stream is None:  # The command was started without it.
        return
    try:
        stream.flush()
    except OSError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        raise
