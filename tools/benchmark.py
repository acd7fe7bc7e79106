"""Measure memory and time, plain and checkpointed, and say which targets are met.

    python tools/benchmark.py --json results.json --plot results.png
    python tools/benchmark.py --models chain unet --modes scopes auto --no-timing
    python tools/benchmark.py --suites depth build
    python tools/benchmark.py --load first.json second.json

The exit status is 1 if any gradient differs from plain, whatever the other targets say.
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gradcheckpoint import measure
from tools import benchmark_report
from tools.benchmark_report import Row

MODES = ["plain", "recompute_grad", "recompute_grad-function", "scopes", "50%", "35%", "auto", "min"]


def _mode(text: str) -> str:
    if text not in MODES and not re.fullmatch(r"\d+%", text):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a percentage nor one of {', '.join(MODES)}")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--suites", nargs="+", choices=["models", "depth", "build"], help="default: all, or models if any are picked")
    add("--models", nargs="+", metavar="MODEL", help="default: all in tools/benchmark_models.py")
    add("--modes", nargs="+", type=_mode, metavar="MODE", help=f"default: {' '.join(MODES).replace('%', '%%')}")
    add("--repeats", type=int, default=3, help="steps to take the highest peak from (default: 3)")
    add("--timed-repeats", type=int, default=5, help="steps to take the least time from (default: 5)")
    add("--no-timing", dest="timed_repeats", action="store_const", const=0, help="measure memory only")
    add("--depths", nargs="+", type=int, default=[64, 256, 1024], help="depth suite: the chains' layers")
    add("--scope-depths", nargs="*", type=int, default=[5000], help="build suite: ops on the scope's longest path")
    add("--ops", nargs="*", type=int, default=[9000, 90000], help="build suite: the planned graphs' sizes")
    add("--load", nargs="+", type=Path, metavar="JSON", help="report earlier runs; a later file's row wins")
    add("--json", type=Path, help="write every figure here")
    add("--plot", type=Path, help="draw memory against time here (needs matplotlib)")
    return parser


def _run(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> Iterator[Row]:
    measure.enable_statistics()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    from tools import benchmark_runs
    from tools.benchmark_models import MODELS

    names = arguments.models or list(MODELS)
    if unknown := [name for name in names if name not in MODELS]:
        parser.error(f"no model is named {unknown[0]!r}; choose from {', '.join(MODELS)}")
    suites = arguments.suites or (["models"] if arguments.models or arguments.modes else ["models", "depth", "build"])
    modes = arguments.modes or MODES
    if "models" in suites:
        for name in names:
            yield from benchmark_runs.compare_modes(
                name, MODELS[name], modes, arguments.repeats, arguments.timed_repeats
            )
    if "depth" in suites:
        for depth in arguments.depths:
            yield benchmark_runs.least_memory_by_depth(depth, arguments.repeats)
    if "build" in suites:
        for ops in arguments.scope_depths:
            yield benchmark_runs.deep_scope_time(ops)
        budgets = [mode for mode in arguments.modes or ["auto", "50%"] if mode in ("auto", "min") or "%" in mode]
        for ops in arguments.ops:
            for mode in budgets:
                yield benchmark_runs.planning_time(ops, mode)


def _machine() -> str:
    import tensorflow as tf

    return f"TensorFlow {tf.__version__} on {measure.default_device()}, {os.cpu_count()} {platform.machine()} cores"


def _load(paths: Sequence[Path]) -> list[Row]:
    rows = [row for path in paths for row in json.loads(path.read_bytes())]
    return list({(row["suite"], row["model"], row["mode"], row.get("depth")): row for row in rows}.values())


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.plot and not arguments.timed_repeats:
        parser.error("--plot needs step times, so it does not go with --no-timing")
    rows: list[Row] = []
    for row in _load(arguments.load) if arguments.load else _run(arguments, parser):
        if not arguments.load:
            row["machine"] = _machine()
            print(row["suite"], row["model"], row["mode"], _progress(row), file=sys.stderr)
        rows.append(row)
        if arguments.json:  # after every row, so that a run that is cut short loses little
            arguments.json.write_text(json.dumps(rows, indent=1) + "\n")
    print(*dict.fromkeys(row["machine"] for row in rows), benchmark_report.markdown(rows), sep="\n\n")
    if arguments.plot:
        if not any("time_ratio" in row for row in rows):
            parser.error("--plot needs step times, and these results have none")
        benchmark_report.plot(rows, arguments.plot)
    return int(any(check.target == "gradient error" and not check.met for check in benchmark_report.checks(rows)))


def _progress(row: Row) -> str:
    return f"{row['peak_bytes'] / benchmark_report.MIB:.1f} MiB" if "peak_bytes" in row else row.get("raises", "")


if __name__ == "__main__":
    sys.exit(main())
