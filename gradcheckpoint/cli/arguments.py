"""Arguments that commands share."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from gradcheckpoint.errors import ConfigError
from gradcheckpoint.front.options import parse_options
from gradcheckpoint.quoting import show

_LARGEST_COUNT = 2**24
_MOST_DIGITS = 100  # int() refuses thousands


def _is_whole(text: str) -> bool:
    return text.isdecimal() and len(text) <= _MOST_DIGITS


def count(text: str) -> int:
    if not (_is_whole(text) and 1 <= int(text) <= _LARGEST_COUNT):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {_LARGEST_COUNT}, not {show(text)}")
    return int(text)


def memory(text: str) -> int | str:
    value = int(text) if _is_whole(text) else text
    check_option(memory=value)
    return value


def output_file(text: str) -> Path:
    # Path would drop the slash, and a file would take the folder's name.
    if not os.path.basename(text):
        raise argparse.ArgumentTypeError(f"must name a file, not the folder {show(text)}")
    return Path(text)


def check_option(**option: object) -> None:
    """Give a usage message for an option that the engine would refuse, before TensorFlow is loaded."""
    try:
        parse_options(**option)
    except ConfigError as error:
        cause = str(error).partition(" ")[2]  # argparse names the flag, in place of the option
        raise argparse.ArgumentTypeError(cause) from error
