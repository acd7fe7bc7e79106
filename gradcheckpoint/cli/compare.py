"""Train a network config or a Keras model plain and checkpointed, and compare memory, time and gradients.

The steps run on random data, and the file is only read. The exit status is 1 if the gradients differ.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from gradcheckpoint.cli.arguments import count, memory
from gradcheckpoint.cli.configs import batch_of, load_config
from gradcheckpoint.cli.step_arguments import BATCH, TIME, errors_as_flags, refuse, shape
from gradcheckpoint.sizes import format_bytes

if TYPE_CHECKING:
    from gradcheckpoint.report.comparison import Comparison


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="CONFIG|MODEL", help="a .json config; a .py or .config file, which is executed; a .keras model")
    add("--batch", type=count, metavar="N", help=f"examples in a batch (default: {BATCH})")
    add(
        "--time",
        type=count,
        metavar="N",
        help=f"for a config: frames in a sequence (default: {TIME}, or RETURNN's limits)",
    )
    add(
        "--shape",
        action="append",
        default=[],
        type=shape,
        metavar="NAME=8x128",
        help="for a Keras model: the size of an input with unknown dimensions, batch first; may be repeated",
    )
    add(
        "--memory",
        type=memory,
        metavar="VALUE",
        help="auto, min, or a budget such as 2GiB or 50%% (default: a config's own setting, or auto for a Keras model)",
    )
    add("--steps", type=count, default=3, metavar="N", help="steps for each measurement (default: 3)")
    add("--json", action="store_true", help="print only JSON")


def run(arguments: argparse.Namespace) -> int:
    def progress(message: str) -> None:
        if not arguments.json:
            print(f"{message} ...", file=sys.stderr, flush=True)

    compare = _compare_model if Path(arguments.file).suffix.lower() == ".keras" else _compare_config
    with contextlib.redirect_stdout(sys.stderr):  # Users' layer classes may print.
        result = compare(arguments, progress)
    print(_as_json(result) if arguments.json else _as_table(result))
    if not result.agrees:
        print(
            f"gradcheckpoint: the gradients differ by more than {result.tolerance:.2g} of the largest", file=sys.stderr
        )
        return 1
    return 0


def _compare_config(arguments: argparse.Namespace, progress: Callable[[str], None]) -> Comparison:
    refuse(arguments, ("shape",), "is for Keras models; size the inputs of a network config with --batch and --time")
    from gradcheckpoint.network import Config, comparison

    config = load_config(arguments.file, arguments.memory)
    with errors_as_flags():
        if isinstance(config, Config):
            batch, time = arguments.batch or BATCH, arguments.time or TIME
            return comparison.compare(config, batch=batch, time=time, steps=arguments.steps, progress=progress)
        from gradcheckpoint.hosts.returnn.comparison import compare

        return compare(config, lambda inputs: batch_of(arguments, inputs), arguments.steps, progress)


def _compare_model(arguments: argparse.Namespace, progress: Callable[[str], None]) -> Comparison:
    refuse(arguments, ("time",), "is for network configs; size the inputs of a Keras model with --shape")
    from gradcheckpoint.cli import keras_batch, keras_file
    from gradcheckpoint.hosts.keras.comparison import compare

    progress("loading the model")
    model, settings = keras_file.load(Path(arguments.file))
    x = keras_batch.random_inputs(model, arguments.batch, dict(arguments.shape))
    y = keras_batch.random_targets(model, x, settings["loss"])
    with errors_as_flags():
        return compare(
            model, x, y, settings, memory=arguments.memory or "auto", steps=arguments.steps, progress=progress
        )


def _as_json(result: Comparison) -> str:
    fields = {
        "plain": dataclasses.asdict(result.plain),
        "checkpointed": dataclasses.asdict(result.checkpointed),
        "max_gradient_error": result.max_gradient_error if math.isfinite(result.max_gradient_error) else None,
    }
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
