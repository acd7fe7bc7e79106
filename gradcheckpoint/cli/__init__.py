"""The ``gradcheckpoint`` command.

A subcommand is a module in ``COMMANDS``. The first line of its docstring is its help, ``add_arguments(parser)``
declares its arguments, and ``run(arguments)`` returns the exit status. It imports TensorFlow only inside ``run``.
"""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import gradcheckpoint
from gradcheckpoint import measure
from gradcheckpoint.cli import check, compare, inspect, rewrite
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


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a longer flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"gradcheckpoint: error: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    measure.enable_statistics()
    with warnings.catch_warnings():
        if not arguments.debug:
            _quieten()
        try:
            return COMMANDS[arguments.command].run(arguments)
        except KeyboardInterrupt:
            return INTERRUPTED
        except Exception as error:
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


def _quieten() -> None:
    """Keep TensorFlow's log off the terminal, and print our own warnings as single lines."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    warnings.simplefilter("ignore")
    warnings.simplefilter("default", CheckpointWarning)
    warnings.showwarning = _show_warning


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
