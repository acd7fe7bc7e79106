"""Reads a config file into a dict."""

from __future__ import annotations

import json
import traceback
from pathlib import Path
from typing import Any

from gradcheckpoint.network import values

PYTHON_SUFFIXES = (".py", ".config")


def read_json(path: Path) -> Any:
    try:
        return json.loads(_read(path), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        place = f"line {error.lineno}, at {found!r}" if error.pos < len(error.doc) else "the file ends early"
        cause = error.msg.removesuffix(" at").removesuffix(" starting")  # json goes on with a position
        raise ValueError(f"not valid JSON ({place}): {cause}") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"not UTF-8: {error}") from error
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def run_python(path: Path) -> dict[str, Any]:
    """Execute the file, and return the names that it sets."""
    source = _read(path)
    if b"\0" in source:
        raise ValueError("it holds null bytes: save it as UTF-8")
    names: dict[str, Any] = {"__name__": "__config__", "__file__": str(path)}
    try:
        exec(compile(source, str(path), "exec", dont_inherit=True), names)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"line {lines[-1]}: " if lines else ""
        raise ValueError(f"{place}{type(error).__name__}: {' '.join(str(error).split())}") from error
    return names


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read the file: {error.strerror}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # json keeps the last of two equal keys, which would drop a layer in silence.
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise ValueError(f"the key {values.show(key)} appears twice in one object")
        entries[key] = value
    return entries
