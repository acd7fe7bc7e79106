"""Measure memory and time, plain and checkpointed, print the tables, and say which targets are met.

    python tools/benchmark.py --suites models --write --plot docs/images/benchmarks.png
    python tools/benchmark.py --models chain unet --modes scopes auto --no-timing
    python tools/benchmark.py --suites zoo --json zoo.json --resume
    python tools/benchmark.py --load first.json second.json

The exit status is 1 if a run fails, a gradient differs from plain, or planning grows faster than linearly.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from tools.benchmarks import ruler  # noqa: E402
from tools.benchmarks.ruler import Row, Settings  # noqa: E402

MODES = ["plain", "tf.recompute_grad", "recompute_grad", "scopes", "auto", "min"]
KEY = ("suite", "model", "variant")


def _mode(text: str) -> str:
    if text not in MODES and not re.fullmatch(r"\d+%", text):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a percentage nor one of {', '.join(MODES)}")
    return text


def _parser(suites: Sequence[str], models: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--suites", nargs="+", choices=suites, help="default: models, or for each of --models the first that has it")
    add("--models", nargs="+", choices=models, metavar="MODEL", help=f"any of {', '.join(models)}")
    add("--variants", nargs="+", metavar="VARIANT", help="only these runtimes or backends, as the tables name them")
    add("--modes", nargs="+", type=_mode, metavar="MODE", help=f"a percentage, or any of {', '.join(MODES)}")
    add("--repeats", type=int, default=3, help="steps to take the highest peak from (default: 3)")
    add("--timed-repeats", type=int, default=5, help="steps to take the least time from (default: 5)")
    add("--no-timing", dest="timed_repeats", action="store_const", const=0, help="measure memory only")
    add("--small", action="store_true", help="use the small version of each model that has one, with no targets")
    add("--json", type=Path, help="write every figure here, after each model")
    add("--resume", action="store_true", help="measure only what --json lacks, or has as a failure")
    add("--load", nargs="+", type=Path, default=[], metavar="JSON", help="report earlier runs; a later file's row wins")
    add("--write", action="store_true", help="replace the tables of these suites in docs/benchmarks.md")
    add("--plot", type=Path, help="draw memory against time here (needs matplotlib)")
    return parser


def _jobs(arguments: argparse.Namespace, suites: dict) -> Iterator[tuple[str, str, str]]:
    homes = {model: name for name, suite in reversed(suites.items()) for model in suite.models}
    for name, suite in suites.items():
        if arguments.suites or not arguments.models:
            chosen = suite.models if name in (arguments.suites or ["models"]) else []
        else:
            chosen = [model for model in suite.models if homes[model] == name]
        for model in (model for model in chosen if model in (arguments.models or chosen)):
            yield from ((name, model, v) for v in suite.variants if v in (arguments.variants or suite.variants))


def _load(paths: Sequence[Path]) -> list[Row]:
    rows = [row for path in paths for row in json.loads(path.read_bytes())]
    return list({(*map(row.get, KEY), row["mode"]): row for row in rows}.values())


def _measure(job: tuple[str, str, str], settings: Settings) -> list[Row]:
    from tools.benchmarks import registry

    failure = []
    with tempfile.NamedTemporaryFile() as output:
        environment = registry.SUITES[job[0]].variants[job[2]]
        try:
            ruler.in_new_process(environment, registry.run, *job, settings, Path(output.name))
        except Exception as error:  # a crash must not end a long run
            traceback.print_exc()
            failure = [{"mode": "process", "error": ruler.describe(error)}]
        return [*{row["mode"]: row for row in map(json.loads, output)}.values(), *failure]


def main(argv: Sequence[str] | None = None) -> int:
    # These load TensorFlow. Each new process imports this file again, and must get its settings before that.
    from tools.benchmarks import registry, report, targets

    parser = _parser([*registry.SUITES], [*registry.MODELS])
    arguments = parser.parse_args(argv)
    jobs = [] if arguments.load else [*_jobs(arguments, registry.SUITES)]
    if not (jobs or arguments.load):
        parser.error("none of the suites has such a model and variant")
    if arguments.plot and not arguments.timed_repeats:
        parser.error("--plot needs step times, so it does not go with --no-timing")
    if arguments.resume and not arguments.json:
        parser.error("--resume needs --json")
    rows = _load(arguments.load)
    if arguments.resume and arguments.json.exists():
        rows = [row for row in _load([arguments.json]) if "error" not in row]
    settings = Settings(arguments.modes, arguments.repeats, arguments.timed_repeats, arguments.small)
    for job in (job for job in jobs if not any(job == tuple(map(row.get, KEY)) for row in rows)):
        print(*job, file=sys.stderr)
        measured = _measure(job, settings)
        rows += [{**dict(zip(KEY, job)), "small": settings.small, **row} for row in measured]
        if arguments.json:
            arguments.json.write_text(json.dumps(rows, indent=1) + "\n")
    checks = [*targets.checks(rows)]
    print(*dict.fromkeys(row["machine"] for row in rows if "machine" in row), report.markdown(rows, checks), sep="\n\n")
    if arguments.write:
        page = ROOT / "docs" / "benchmarks.md"
        page.write_text(report.with_tables(page.read_text(encoding="utf-8"), rows), encoding="utf-8")
    if arguments.plot:
        if not any("time_ratio" in row and row["suite"] == "models" for row in rows):
            parser.error("--plot needs step times of the suite models, and these results have none")
        report.plot([row for row in rows if row["suite"] == "models"], arguments.plot)
    return int(any(check.is_required and not check.met for check in checks))


if __name__ == "__main__":
    sys.exit(main())
