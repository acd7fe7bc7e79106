"""Random graphs with ``recompute_grad`` or ``scan``, and random steps under a tape."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from hypothesis import strategies as st

import gradcheckpoint
from tools import changing_steps
from tools import random_graphs as graphs
from tools.random_graphs import DRAWS, LOOPS, WRAPPERS, Recipe, flatten

_OPS = [*graphs.OPS, *changing_steps.NAMES, "shift", "memory", "memory"]
_BLOCKS = ["recompute", "cond", "scan", "loop", "recompute", "call", "scope", "case", "recompute", "sequence"]


def _nested(blocks: list[tuple[str, int, tuple]], innermost: tuple) -> tuple:
    """Put each block inside the one before it, with its own steps ahead of it or after it."""
    steps = innermost
    for name, pick, beside in reversed(blocks):
        steps = ((name, pick, steps), *beside) if len(steps) % 2 else (*beside, (name, pick, steps))
    return steps


def _updated(steps: tuple, pick: int) -> tuple:
    """If the steps read shared state, often change it after them, or between two runs of them."""
    if pick < 2 or {"shift", "memory", "lookup", "generator"}.isdisjoint(flatten(steps)):
        return steps
    again = (*steps, ("update", 0), *steps)
    return again if pick == 5 and "state" not in flatten(steps) and graphs.is_quick(again) else (*steps, ("update", 0))


def _is_worth_a_trial(recipe: Recipe) -> bool:
    names, entry = flatten(recipe.steps), recipe.entry
    if entry not in graphs.TRACED_TAPES and WRAPPERS.isdisjoint(names):
        return False
    if entry.startswith("compiled") and not DRAWS.isdisjoint(names):  # XLA ignores seeds, so no two runs agree.
        return False
    takes_minutes = entry.endswith("twice") and sum(name in ("cond", "case", "call", *LOOPS) for name in names) > 1
    return graphs.has_gradient(recipe) and not (takes_minutes and entry in graphs.TAPES)


def _recipes(flavours: tuple, entries: tuple) -> st.SearchStrategy:
    pick = st.integers(0, graphs.PICKS - 1)
    block = st.tuples(st.sampled_from(_BLOCKS), pick, graphs.steps_of(0, 0, 1, _OPS))
    nests = st.builds(_nested, st.lists(block, min_size=1, max_size=3), graphs.steps_of(0, 2, 3, _OPS))
    trees = graphs.steps_of(3, 2, 4, _OPS, [*_BLOCKS, *graphs.BLOCKS[4:]]).filter(graphs.is_quick)
    return st.builds(
        Recipe,
        flavour=st.sampled_from(flavours),
        entry=st.sampled_from(entries),
        unknown_rows=st.booleans(),
        v1_shapes=st.booleans(),
        steps=st.builds(_updated, nests | trees, pick),
    )


recipes = (_recipes(("functional",), graphs.TAPES) | _recipes(graphs.FLAVOURS, graphs.ENTRIES)).filter(
    _is_worth_a_trial
)


def _wrapped(steps: tuple, around: tuple = ()) -> Iterator[tuple[str, tuple]]:
    """Yield the name of each step inside a wrapper, and the blocks around it from the outermost wrapper on."""
    for name, _, *body in steps:
        if inside := tuple(itertools.dropwhile(lambda block: block not in WRAPPERS, around)):
            yield name, inside
        for inner in body:
            yield from _wrapped(inner, (*around, name))


def is_documented_refusal(recipe: Recipe, error: Exception) -> bool:
    """Return whether docs/recompute-grad.md or docs/scan.md says that the recipe may meet with this error."""
    if not isinstance(error, (gradcheckpoint.GradientError, gradcheckpoint.CheckpointWarning)):
        return False
    wrapped = list(_wrapped(recipe.steps))
    names = {name for name, _ in wrapped}
    if recipe.entry.startswith("eager"):
        if names & {*changing_steps.PYTHON_STATE, "unrecorded"}:
            return True
        if any(name in (*DRAWS, "python") and {"call", "scan"} & {*inside[1:]} for name, inside in wrapped):
            return True
    return "asks" in names and not names.isdisjoint({*changing_steps.PYTHON_STATE, "python"})
