"""Train each model of the zoo plain and under enable(model, memory="auto"), and print a Markdown table.

    python tools/benchmark_zoo.py --results zoo.jsonl
    python tools/benchmark_zoo.py --models ResNet50 LSTM --runtimes onednn --timed

Each model and runtime has its own process. The exit status is 1 if a step fails, if an update differs from the plain
one by more than rounding, or if a model of keras.applications does not peak under half of plain without XLA.
"""

from __future__ import annotations

import argparse
import gc
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from tabulate import tabulate

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gradcheckpoint import measure
from tools.zoo_models import APPLICATIONS, MODELS

Row = dict[str, Any]

RUNTIMES = {"onednn": "oneDNN on", "no-onednn": "oneDNN off", "xla": "XLA"}
TARGET_SHARE = 0.5


def measure_model(name: str, *, xla: bool = False, small: bool = False, timed: bool = False, steps: int = 1) -> Row:
    """Compare the two steps of one model in this process."""
    import keras

    from gradcheckpoint.hosts.keras.comparison import compare

    keras.utils.set_random_seed(0)
    case = MODELS[name](small)
    settings = {**case.settings, "jit_compile": xla}
    result = compare(case.model, case.x, case.y, settings, memory="auto", steps=steps, timed=timed)
    row = {
        "size": case.size,
        "plain_bytes": result.plain.peak_bytes,
        "auto_bytes": result.checkpointed.peak_bytes,
        "difference": result.max_gradient_error,
        "one_ulp": result.rounding_error,
        "agrees": result.agrees,
        # Keras turns XLA off, with only a warning, for a model that has a layer which does not support it.
        "xla": bool(case.model.jit_compile),
    }
    if timed:
        row["time_ratio"] = result.checkpointed.step_seconds / result.plain.step_seconds
    return row


def _choose_runtime(runtime: str) -> None:
    measure.enable_statistics()
    gc.set_threshold(100_000)  # Python's collector would take a good part of the time for tracing.
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1" if runtime == "onednn" else "0"
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def _in_a_new_process(name: str, runtime: str, **options: Any) -> Row:
    """TensorFlow reads its runtime's settings once, and a crash must not end the whole run."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _choose_runtime, (runtime,)) as process:
        try:
            return process.submit(measure_model, name, xla=runtime == "xla", **options).result()
        except Exception as error:
            traceback.print_exc()
            return {"error": f"{type(error).__name__}: {' '.join(str(error).split()):.200}"}


def fault(row: Row) -> str | None:
    """Say which target a row misses, if any."""
    if "error" in row:
        return row["error"]
    if not row["agrees"]:
        return "the update differs from the plain one by more than rounding"
    if row["runtime"] == "xla":
        return None if row["xla"] else "Keras did not compile the step with XLA"
    if row["model"] in APPLICATIONS and not row["small"] and row["auto_bytes"] >= TARGET_SHARE * row["plain_bytes"]:
        return f"the peak is not under {TARGET_SHARE} of plain"
    return None


def _cells(row: Row) -> dict[str, str]:
    cells = {"model": row["model"], "batch": row.get("size", "failed"), "runtime": RUNTIMES[row["runtime"]]}
    if "error" not in row:
        cells["plain, MiB"] = f"{row['plain_bytes'] / 2**20:.0f}"
        cells['`"auto"`, MiB'] = f"{row['auto_bytes'] / 2**20:.0f}"
        cells["of plain"] = f"{row['auto_bytes'] / row['plain_bytes']:.2f}"
        cells["difference"] = f"{row['difference']:.0e}" if row["difference"] else "0"
        cells["one ulp"] = f"{row['one_ulp']:.0e}"
    if "time_ratio" in row:
        cells["time, of plain"] = f"{row['time_ratio']:.2f}"
    return cells


def _stored(path: Path | None, options: dict[str, Any]) -> dict[tuple[str, str], Row]:
    """Return the latest row for each model and runtime, among those that were measured with these options."""
    rows = map(json.loads, path.read_text().splitlines()) if path else ()
    return {(row["model"], row["runtime"]): row for row in rows if options.items() <= row.items()}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=list(MODELS), metavar="MODEL", help=" ".join(MODELS))
    add("--runtimes", nargs="+", choices=RUNTIMES, default=list(RUNTIMES), help="default: all")
    add("--results", type=Path, metavar="JSONL", help="append each row here, and reuse the rows that are here already")
    add("--again", choices=["faults", "all"], help="measure these rows of --results again")
    add("--steps", type=int, default=1, help="steps to take the highest peak and the least time from (default: 1)")
    add("--timed", action="store_true", help="measure step times too")
    add("--small", action="store_true", help="use the tests' small versions, which have no target for the peak")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, not {arguments.steps}")
    options = {"small": arguments.small, "timed": arguments.timed, "steps": arguments.steps}
    try:
        if arguments.results:
            arguments.results.touch()
        stored = _stored(arguments.results, options)
    except (OSError, ValueError, KeyError, AttributeError) as error:
        parser.error(f"cannot keep results in {arguments.results}: {error}")
    rows = []
    for name in arguments.models:
        for runtime in arguments.runtimes:
            row = stored.get((name, runtime))
            if row is None or arguments.again == "all" or (arguments.again == "faults" and fault(row)):
                start = time.monotonic()
                row = {"model": name, "runtime": runtime, **options, **_in_a_new_process(name, runtime, **options)}
                print(*_cells(row).values(), f"{time.monotonic() - start:.0f} s", sep=" | ", file=sys.stderr)
                if arguments.results:
                    with arguments.results.open("a") as file:
                        print(json.dumps(row), file=file)
            rows.append(row)
    print(tabulate(map(_cells, rows), "keys", "github", disable_numparse=True))
    faults = [f"{row['model']}, {RUNTIMES[row['runtime']]}: {fault(row)}" for row in rows if fault(row)]
    for line in faults:
        print(line, file=sys.stderr)
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
