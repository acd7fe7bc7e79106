"""Arguments that commands share."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import sys
from typing import TYPE_CHECKING

from gradcheckpoint.errors import ConfigError
from gradcheckpoint.options import parse_memory

if TYPE_CHECKING:
    from gradcheckpoint.network import Config

_LARGEST_COUNT = 2**24


def count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _LARGEST_COUNT):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {_LARGEST_COUNT}, not {text!r}")
    return int(text)


def memory(text: str) -> int | str:
    value = int(text) if text.isdecimal() else text
    try:
        parse_memory(value)
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return value


def add_network_arguments(parser: argparse.ArgumentParser) -> None:
    """``--batch``, ``--time`` and ``--memory``."""
    parser.add_argument("--batch", type=count, default=8, metavar="N", help="sequences in a batch (default: 8)")
    parser.add_argument("--time", type=count, default=200, metavar="N", help="frames in a sequence (default: 200)")
    parser.add_argument(
        "--memory",
        type=memory,
        metavar="VALUE",
        help="auto, min, or a budget such as 2GiB or 50%%; replaces the config's top-level gradient_checkpoint",
    )


def load_config(path: str, memory: int | str | None) -> Config:
    """Load a config file, with ``--memory`` in place of its own setting."""
    from gradcheckpoint.network import load

    # What a Python config prints must not get into a result.
    with contextlib.redirect_stdout(sys.stderr):
        config = load(path)
    return config if memory is None else dataclasses.replace(config, memory=memory)
