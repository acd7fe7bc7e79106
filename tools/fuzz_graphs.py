"""Check the rewrite's promises on random training graphs, and print a minimal recipe for each failure.

To see a failure's traceback, pass its recipe and mode to ``promises.check_mode``.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import faulthandler
import functools
import gc
import multiprocessing
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import hypothesis

from tools import budget_promises, forced_splits, function_recipes, promises, random_graphs, runtimes, tape_promises
from tools.benchmarks import hard_cap
from tools.random_graphs import Recipe

_MOST_SHRINKS = 30
_PATIENCE = 300  # seconds for one graph


def checker(recipe: Recipe) -> Any:
    return tape_promises if recipe.entry in random_graphs.TAPES else promises


def draw(count: int, seed: int) -> list[Recipe]:
    """Return about ``count`` recipes. Hypothesis follows many with a slight change of them, and those are left out."""
    found: list[Recipe] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=5 * count, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(random_graphs.recipes)
    def collect(recipe):
        steps = set(recipe.steps)
        if len(steps) > 2 and all(len(steps.intersection(other.steps)) < 2 for other in found[-10:]):
            found.append(recipe)

    collect()
    return list(dict.fromkeys(found))[::-1]  # the first ones are the simplest


def _shorter(steps: tuple) -> Iterator[tuple]:
    for index, step in enumerate(steps):
        options = [(), step[2], *(((*step[:2], body),) for body in _shorter(step[2]))] if len(step) > 2 else [()]
        yield from ((*steps[:index], *option, *steps[index + 1 :]) for option in options)


def _simpler(recipe: Recipe) -> Iterator[Recipe]:
    yield from (dataclasses.replace(recipe, steps=steps) for steps in _shorter(recipe.steps))
    for field in dataclasses.fields(recipe)[1:]:
        is_fixed = field.name == "flavour" and recipe.entry in random_graphs.TAPES
        if getattr(recipe, field.name) != field.default and not is_fixed:
            yield dataclasses.replace(recipe, **{field.name: field.default})


def _excuse(recipe: Recipe, error: Exception) -> str | None:
    """Return what to count an error as, if it is no fault of ours."""
    if function_recipes.is_documented_refusal(recipe, error):
        return "refused"
    return "unsupported" if checker(recipe).fails_without_us(recipe, error) else None


def shrink(recipe: Recipe, mode: str, loaded: bool, error: Exception) -> tuple[Recipe, Exception]:
    """Drop steps for as long as the same type of error remains."""
    candidates = _simpler(recipe)
    for _ in range(_MOST_SHRINKS):
        candidate = next(candidates, None)
        if candidate is None:
            break
        _start_watchdog()
        try:
            checker(candidate).check_mode(candidate, mode, checker(candidate).twin_of(candidate), loaded)
        except Exception as other:
            if type(other) is type(error) and _excuse(candidate, other) is None:
                recipe, error, candidates = candidate, other, _simpler(candidate)
    return recipe, error


def examine_splits(recipe: Recipe, one_mode: bool = False, shrinks: bool = True) -> collections.Counter[str]:
    """Do as ``examine``, with splits forced. Count the graphs that get any. One in four gains a step under a mask."""
    pick = zlib.crc32(repr(recipe).encode()) % (4 * random_graphs.PICKS)
    if pick < random_graphs.PICKS:
        recipe = dataclasses.replace(recipe, steps=(recipe.steps[0], ("picked", pick), *recipe.steps[1:]))
    with forced_splits.forcing() as loops:
        tally = examine(recipe, one_mode, shrinks, with_scopes=False)
    return tally + collections.Counter(split=bool(loops))


def examine(
    recipe: Recipe, one_mode: bool = False, shrinks: bool = True, with_scopes: bool = True
) -> collections.Counter[str]:
    """Check one graph in every mode, or in one that varies with the graph. Return what to count."""
    tally, twin = collections.Counter(graphs=1), None
    trials = checker(recipe).trials(recipe)
    trials = [[trial for trial in trials if not trial[1]][-1]] if one_mode else trials
    for mode, loaded in trials:
        mode = mode if with_scopes or mode != "scopes" else "auto"  # Scopes alone never split.
        try:
            twin = twin or checker(recipe).twin_of(recipe)
            tally["recomputing"] += checker(recipe).check_mode(recipe, mode, twin, loaded)
        except Exception as error:
            if (excuse := _excuse(recipe, error)) is not None:
                return collections.Counter([excuse])
            smallest, cause = shrink(recipe, mode, loaded, error) if shrinks else (recipe, error)
            message = f"{type(cause).__name__}: {' '.join(str(getattr(cause, 'message', cause)).split())[-400:]}"
            print(f"FAILED in mode {mode}, {loaded=}: {smallest}\n  {message}\n  drawn as {recipe}", flush=True)
            tally["failed"] = 1
            break
    return tally


def examine_budget(recipe: Recipe) -> collections.Counter[str]:
    """Measure one graph under a random budget. Return what to count."""
    try:
        return collections.Counter(["graphs", budget_promises.check(budget_promises.enlarged(recipe))])
    except Exception as error:
        if (excuse := _excuse(recipe, error)) is not None:
            return collections.Counter([excuse])
        print(f"FAILED under a budget: {recipe}\n  {type(error).__name__}: {str(error)[-400:]}", flush=True)
        return collections.Counter(["graphs", "failed"])


def _run_twin(recipe: Recipe) -> bool:
    return not checker(recipe).fails_without_us(recipe)


def _spare_the_collector() -> None:
    gc.freeze()  # or every full collection walks through all of TensorFlow's modules
    gc.set_threshold(20_000)


def _start_watchdog() -> None:
    """Give the graph that is checked next its full time, and end the process after that."""
    faulthandler.dump_traceback_later(_PATIENCE, exit=True)


def _within_patience(function: Callable[[Recipe], Any], recipe: Recipe) -> Any:
    _start_watchdog()
    try:
        return function(recipe)
    finally:
        faulthandler.cancel_dump_traceback_later()


class Worker:
    """Another process, as a bad graph can take TensorFlow's down with it."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def run(self, function: Callable[[Recipe], Any], recipe: Recipe) -> Any:
        """Return ``function(recipe)``, or None if the process crashes or hangs."""
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _spare_the_collector)
        try:
            return self._pool.submit(_within_patience, function, recipe).result()
        except BrokenProcessPool:
            self._pool = None
            return None

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="graphs to check, each in every mode")
    parser.add_argument("--one-mode", action="store_true", help="check each graph in one mode, in half the time")
    parser.add_argument("--no-shrink", action="store_true", help="print a failing graph as it was drawn")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no graph after this long")
    parser.add_argument("--functions", action="store_true", help="draw graphs with recompute_grad, scan or a tape")
    parser.add_argument("--budgets", action="store_true", help="measure large graphs under random budgets instead")
    parser.add_argument("--splits", action="store_true", help="run in pieces whatever can be, along any axis")
    parser.add_argument("--without", nargs="+", default=[], metavar="STEP", help="pass over graphs with these steps")
    listed = "; ".join(f"{name}: {text}" for name, text in runtimes.RUNTIMES.items())
    parser.add_argument("--runtime", choices=runtimes.RUNTIMES, default="default", help=listed)
    parser.add_argument("--onednn", choices=("on", "off"), default="on", help="whatever the machine's default is")
    arguments = parser.parse_args()
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = str(int(arguments.onednn == "on"))  # for the worker, which starts afresh
    recipes = function_recipes.draw(arguments.seed) if arguments.functions else draw(arguments.count, arguments.seed)
    deadline = time.monotonic() + arguments.seconds
    tally: collections.Counter[str] = collections.Counter()
    worker, way = Worker(), examine_splits if arguments.splits else examine
    check = functools.partial(way, one_mode=arguments.one_mode, shrinks=not arguments.no_shrink)
    if arguments.budgets:
        if arguments.functions or arguments.splits or arguments.runtime != "default":
            parser.error("--budgets goes with none of --functions, --splits and --runtime")
        os.environ.update(hard_cap.ENVIRONMENT)
        check = examine_budget
    for recipe in recipes:
        if tally["graphs"] == arguments.count or time.monotonic() > deadline:
            break
        if not {*arguments.without}.isdisjoint(random_graphs.flatten(recipe.steps)):
            continue
        if recipe.entry not in random_graphs.TAPES:
            recipe = dataclasses.replace(recipe, runtime=arguments.runtime)
        elif arguments.runtime != "default":
            continue
        if (counts := worker.run(check, recipe)) is not None:
            tally += counts
        elif worker.run(_run_twin, recipe):
            print(f"FAILED with a crash or a hang: {recipe}", flush=True)
            tally.update(graphs=1, failed=1)
        else:
            print(f"plain TensorFlow crashes or hangs on {recipe}", flush=True)
            tally.update(unsupported=1)
    worker.close()
    outcome = f"{tally['recomputing']} rewrites recomputed something"
    outcome += f", {tally['split']} graphs ran in pieces" * arguments.splits
    if arguments.budgets:
        outcome = f"{tally['planned']} budgets got a plan, {tally['plain']} needed none, {tally['warned']} a warning"
    print(
        f"seed {arguments.seed}: {tally['graphs']} graphs checked, {tally['failed']} failed; {outcome}; "
        f"{tally['unsupported']} more graphs do not run in plain TensorFlow, "
        f"and {tally['refused']} are refused as documented"
    )
    return bool(tally["failed"])


if __name__ == "__main__":
    sys.exit(main())
