"""The arguments that pick a training step from a file, and messages in their terms."""

from __future__ import annotations

import argparse
import contextlib
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from gradcheckpoint.cli.arguments import check_option, count, memory
from gradcheckpoint.errors import CheckpointError, ConfigError
from gradcheckpoint.front.options import DEVICES
from gradcheckpoint.quoting import show

CONFIG_SUFFIXES = (".json", ".py", ".config")
BATCH, TIME = 8, 200

_SHAPE = re.compile(r"(.+)=((?:(?:[0-9]{1,12}|N)(?:x(?:[0-9]{1,12}|N))*)?)")
_OPTION = re.compile(r'\b(memory|scopes|keep|shapes)=(?:"(auto)"|(?=([\w\'"])))?')
_LEADING_OPTION = re.compile(r"^(scopes|keep|shapes): ")


def shape(text: str, may_be_open: bool = False) -> tuple[str, tuple[Any, ...]]:
    """Parse ``NAME=8x128``. If a size ``may_be_open``, an ``N`` gives None."""
    match = _SHAPE.fullmatch(text)
    if not match or ("N" in match[2] and not may_be_open):
        raise argparse.ArgumentTypeError(f"must look like ids=8x128, not {show(text)}")
    name, sizes = match[1], tuple(None if size == "N" else int(size) for size in match[2].split("x") if size)
    check_option(shapes={name: [1 if size is None else size for size in sizes]})
    return name, sizes


def _pattern(text: str) -> str:
    check_option(scopes=text)
    return text


def add_step_arguments(
    parser: argparse.ArgumentParser, *, configs: bool, more: str = "", open_sizes: bool = False
) -> None:
    files = "a MetaGraph (.meta), a GraphDef (.pb, .pbtxt) or a model folder"
    files += "; or a network config (.json, or .py, which is executed)" if configs else ""
    parser.add_argument("file", metavar="FILE", help=files + more)
    step = parser.add_argument_group("the step and its plan (the options from --loss on may be repeated)")
    step.add_argument(
        "--memory",
        type=memory,
        metavar="VALUE",
        help="auto, min, fit, or a budget such as 2GiB, '16GiB total' or 50%% (default: scopes)",
    )
    step.add_argument(
        "--device", choices=DEVICES, help="where the ops without a placement will run (default: as on this machine)"
    )
    step.add_argument("--no-chunk", action="store_true", help="recompute, but run no op in pieces")
    for flag, metavar, kind, text in (
        ("--loss", "NAME", str, "the loss, or a collection of losses (default: from the losses collection)"),
        ("--target", "NAME", str, "a train op, a gradient or a collection of them (default: the train_op collection)"),
        (
            "--shape",
            "NAME=8x128",
            partial(shape, may_be_open=open_sizes),
            "the size of an input with unknown dimensions",
        ),
        ("--scopes", "REGEX", _pattern, "each distinct match at the start of op names is a scope"),
        ("--keep", "NAME", str, "a tensor that is never recomputed, such as a state that will be fed"),
        ("--load-op-library", "PATH", str, "a shared library with your own ops; loading it runs its code"),
    ):
        step.add_argument(flag, action="append", default=[], type=kind, metavar=metavar, help=text)  # type: ignore[arg-type]
    parser.set_defaults(batch=None, time=None)
    if configs:
        sizes = parser.add_argument_group("for a network config")
        sizes.add_argument("--batch", type=count, metavar="N", help=f"sequences in a batch (default: {BATCH})")
        sizes.add_argument("--time", type=count, metavar="N", help=f"frames in a sequence (default: {TIME})")


def refuse(arguments: argparse.Namespace, names: tuple[str, ...], why: str) -> None:
    """Raise if one of these arguments was given, as it would have no effect."""
    for name in names:
        if getattr(arguments, name):
            raise ConfigError(f"--{name.replace('_', '-')} {why}")


def as_flags(text: str) -> str:
    """Return a message of the engine with its options spelled as on the command line."""

    def flag(match: re.Match[str]) -> str:
        return f"{_flag(match[1])}{' ' if match[2] or match[3] else ''}{match[2] or ''}"

    return _OPTION.sub(flag, _LEADING_OPTION.sub(lambda match: f"{_flag(match[1])}: ", text))


def _flag(option: str) -> str:
    return "--shape" if option == "shapes" else f"--{option}"


@contextlib.contextmanager
def errors_as_flags() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        error.args = (as_flags(str(error)),)
        raise
