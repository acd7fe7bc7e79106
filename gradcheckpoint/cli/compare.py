"""Train a network config plain and checkpointed, and compare memory, time and gradients.

Each step runs Adam on random data. The exit status is 1 if the gradients differ.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import math
import sys
from typing import TYPE_CHECKING

from gradcheckpoint.cli.arguments import add_network_arguments, count, load_config
from gradcheckpoint.cli.step_arguments import errors_as_flags
from gradcheckpoint.sizes import format_bytes

if TYPE_CHECKING:
    from gradcheckpoint.network.comparison import Comparison


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a .json config, or a .py or .config file, which is executed")
    add_network_arguments(parser)
    parser.add_argument("--steps", type=count, default=3, metavar="N", help="steps for each measurement (default: 3)")
    parser.add_argument("--json", action="store_true", help="print only JSON")


def run(arguments: argparse.Namespace) -> int:
    from gradcheckpoint.network.comparison import TOLERANCE, compare

    def progress(message: str) -> None:
        if not arguments.json:
            print(f"{message} ...", file=sys.stderr, flush=True)

    config = load_config(arguments.config, arguments.memory)
    with errors_as_flags(), contextlib.redirect_stdout(sys.stderr):  # Users' layer classes may print.
        result = compare(config, batch=arguments.batch, time=arguments.time, steps=arguments.steps, progress=progress)
    print(_as_json(result) if arguments.json else _as_table(result))
    if result.max_gradient_error > TOLERANCE:
        print(f"gradcheckpoint: the gradients differ by more than {TOLERANCE:g} of the largest", file=sys.stderr)
        return 1
    return 0


def _as_json(result: Comparison) -> str:
    fields = dataclasses.asdict(result)
    if not math.isfinite(result.max_gradient_error):
        fields["max_gradient_error"] = None
    return json.dumps(fields, indent=2)


def _as_table(result: Comparison) -> str:
    plain, ours = result.plain, result.checkpointed
    rows = [
        ("", "peak memory", "step time"),
        ("plain", format_bytes(plain.peak_bytes), f"{plain.step_seconds * 1000:.1f} ms"),
        ("checkpointed", format_bytes(ours.peak_bytes), f"{ours.step_seconds * 1000:.1f} ms"),
        ("ratio", f"{ours.peak_bytes / plain.peak_bytes:.2f}", f"{ours.step_seconds / plain.step_seconds:.2f}"),
    ]
    lines = [f"{name:<12}{peak:>14}{seconds:>12}" for name, peak, seconds in rows]
    lines.append(f"largest gradient difference: {result.max_gradient_error:.1e} of the largest entry")
    return "\n".join(lines)
