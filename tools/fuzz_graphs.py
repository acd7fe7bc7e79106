"""Check the rewrite's promises on random training graphs, and print a minimal recipe for each failure.

To see a failure's traceback, pass its recipe to ``random_graphs.check``.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import random
import sys
import time
from collections.abc import Iterator

import hypothesis
import random_graphs
from random_graphs import Recipe, UnsupportedError


def draw(count: int, seed: int) -> list[Recipe]:
    """Return ``count`` different recipes."""
    found: dict[Recipe, None] = {}

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=4 * count, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(random_graphs.recipes)
    def collect(recipe):
        found[recipe] = None

    collect()
    # A graph takes far longer to check than to draw, so leave out those that repeat a few steps.
    varied = sorted(found, key=lambda recipe: -len(set(random_graphs.flatten(recipe.steps))))[: 2 * count]
    return random.Random(seed).sample(varied, min(count, len(varied)))


def _shorter(steps: tuple) -> Iterator[tuple]:
    for index, step in enumerate(steps):
        options = [(), step[2], *(((*step[:2], body),) for body in _shorter(step[2]))] if len(step) > 2 else [()]
        yield from ((*steps[:index], *option, *steps[index + 1 :]) for option in options)


def _simpler(recipe: Recipe) -> Iterator[Recipe]:
    yield from (dataclasses.replace(recipe, steps=steps) for steps in _shorter(recipe.steps))
    for field in dataclasses.fields(recipe)[1:]:
        if getattr(recipe, field.name) != field.default:
            yield dataclasses.replace(recipe, **{field.name: field.default})


def shrink(recipe: Recipe, mode: str, error: Exception, deadline: float) -> tuple[Recipe, Exception]:
    """Drop steps for as long as the same type of error remains and there is time."""
    candidates = _simpler(recipe)
    while time.monotonic() < deadline and (candidate := next(candidates, None)):
        try:
            random_graphs.check_mode(candidate, mode, random_graphs.twin_of(candidate))
        except Exception as other:
            if type(other) is type(error):
                recipe, error, candidates = candidate, other, _simpler(candidate)
    return recipe, error


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="graphs to check, each in every mode")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no graph after this long")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    tally: collections.Counter[str] = collections.Counter()
    for recipe in draw(arguments.count, arguments.seed):
        if time.monotonic() > deadline:
            break
        try:
            twin = random_graphs.twin_of(recipe)
        except UnsupportedError:
            tally["unsupported"] += 1
            continue
        tally["graphs"] += 1
        for mode in random_graphs.MODES:
            try:
                tally["recomputing"] += random_graphs.check_mode(recipe, mode, twin)
            except Exception as error:
                tally["failed"] += 1
                smallest, cause = shrink(recipe, mode, error, deadline)
                print(f"FAILED in mode {mode}: {smallest}\n  {type(cause).__name__}: {str(cause)[:400]}", flush=True)
                break
    print(
        f"seed {arguments.seed}: {tally['graphs']} graphs checked, {tally['failed']} failed; {tally['recomputing']} "
        f"rewrites recomputed something; {tally['unsupported']} more graphs do not run in plain TensorFlow"
    )
    return bool(tally["failed"])


if __name__ == "__main__":
    sys.exit(main())
