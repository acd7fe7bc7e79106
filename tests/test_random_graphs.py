"""A seeded share of the random graphs that tools/fuzz_graphs.py checks, and the faults that it has found."""

import itertools

import hypothesis
import pytest

from gradcheckpoint.edit import copier
from gradcheckpoint.functional import copies
from tools import forced_splits, function_recipes, fuzz_graphs, promises, random_graphs
from tools.promises import check_mode, twin_of
from tools.random_graphs import Recipe

DEEP = (("scope", 0, (("dense", 1), ("gelu", 0))), ("scope", 0, (("dense", 2), ("softmax", 0))), ("dense", 3))


def test_random_graphs_keep_the_promises():
    recomputes = []

    @hypothesis.seed(0)
    @hypothesis.settings(
        max_examples=20,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(random_graphs.recipes)
    def check(recipe):
        try:
            recomputes.append(promises.check(recipe))
        except promises.UnsupportedError:
            hypothesis.reject()

    check()
    assert sum(recomputes) >= 20


IN_PIECES = {
    "gated gradients give a loop a result that is no variable's": Recipe(
        (("stateless", 1), ("sequence", 0, (("dense", 0),))), "reference", "minimize"
    ),
    "a Defun has a gradient only if its function is inlined": Recipe((("defun", 5),), "functional", "function"),
    "a target reads a feed": Recipe((("add", 1), ("floor_mask", 4), ("relu", 4)), "functional", "rewrite"),
    "a mask picks rows": Recipe((("dense", 1), ("picked", 0), ("dense", 2)), unknown_rows=True),
    "the rows depend on each other": Recipe((("norm", 0), ("dense", 1)), entry="rewrite"),
}


@pytest.mark.parametrize("recipe", IN_PIECES.values(), ids=IN_PIECES)
def test_a_graph_keeps_the_promises_in_pieces(recipe):
    with forced_splits.forcing() as loops:
        check_mode(recipe, "auto", twin_of(recipe))
    assert loops


def test_random_functions_keep_the_promises():
    tallies = [fuzz_graphs.examine(recipe, True) for recipe in itertools.islice(function_recipes.draw(0), 8)]
    assert not any(tally["failed"] for tally in tallies)
    assert sum(tally["graphs"] for tally in tallies) >= 6


@pytest.mark.parametrize("entry", ["gradients", "tape"])
@pytest.mark.parametrize("op", ["dense", "dropout"])
def test_a_wrong_copy_in_a_wrapped_function_is_noticed(entry, op, monkeypatch):
    real = copies.Copies._input
    recipe = Recipe((("recompute", 1, ((op, 1), ("dense", 2))),), "functional", entry)
    checker = fuzz_graphs.checker(recipe)
    checker.check_mode(recipe, "scopes", checker.twin_of(recipe))

    def wrong_input(self, copied, slot):
        value = real(self, copied, slot)
        is_spoilt = (copied.type, slot) == {"dense": ("Tanh", 0), "dropout": ("StatelessRandomUniform", 1)}[op]
        return -value if is_spoilt else value

    monkeypatch.setattr(copies.Copies, "_input", wrong_input)
    with pytest.raises(AssertionError, match="is off by"):
        checker.check_mode(recipe, "scopes", checker.twin_of(recipe))


def test_a_wrong_copy_is_noticed(monkeypatch):
    make = copier.Copier.make

    def make_wrongly(self, node, inputs, controls, is_copy):
        return make(self, node, [-inputs[0]] if is_copy and node.type == "Tanh" else inputs, controls, is_copy)

    recipe = Recipe(DEEP)
    twin = twin_of(recipe)
    assert check_mode(recipe, "scopes", twin)
    monkeypatch.setattr(copier.Copier, "make", make_wrongly)
    with pytest.raises(AssertionError, match="is off by"):
        check_mode(recipe, "scopes", twin)


FOUND = {
    "the least budget counts a scope in a loop that raises the peak": (
        Recipe((("dense", 5), ("loop", 0, (("scope_keeping_draws", 0, (("concat", 2),)),)))),
        "budget",
    ),
    "a branch may add its argument to itself": (Recipe((("case", 3, (("add", 2),)), ("dense", 4))), "auto"),
    "a graph loads with a replayed draw in a function": (
        Recipe((("scope", 3, (("loop", 5, (("dropout", 5),)),)),), "functional"),
        "auto",
    ),
    "a wide sum may be a term of another": (
        Recipe((("shift", 3), ("scope", 5, (("gelu", 3),))), "switch", "second_order"),
        "scopes",
    ),
    "a loop may drop every stack that its cond pushes": (
        Recipe((("loop", 5, (("fused", 0), ("cond", 0, (("dense", 0),)))), ("dense", 0), ("embed", 1)), "reference"),
        "auto",
    ),
    "an input is not taken for a reference variable": (Recipe((("fused", 2),), "reference", "rewrite"), "auto"),
    "the least budget can be met under a scope": (
        Recipe((("scope", 1, (("loop", 2, ()), ("reshape", 0))), ("tanh", 4)), "switch", "rewrite"),
        "budget",
    ),
    "a second rewrite knows that the guards of the first are always alive": (
        Recipe(
            (
                ("scope", 0, (("python", 0), ("cond", 4, (("multiply", 4), ("embed", 2))), ("dense", 2))),
                ("embed", 3),
                ("scope", 0, (("noise", 4), ("dense", 3))),
            ),
            "reference",
            "rewrite_twice",
        ),
        "min",
    ),
    "a copy outside a cond is alive on both sides, for a gradient that is taken later": (
        Recipe(
            (
                ("scope", 0, (("dropout", 5), ("dense", 3))),
                ("scope", 0, (("dropout", 0), ("cond", 1, (("noise", 0), ("multiply", 4))), ("dense", 2))),
                ("multiply", 1),
            ),
            "switch",
            "second_order",
        ),
        "auto",
    ),
}


FOUND_IN_FUNCTIONS = {
    "XLA knows the constants of a step's gradient": Recipe(
        (("scan", 4, (("late", 3), ("reshape", 0), ("slice", 0))),), "functional", "compiled"
    ),
    "a scan in a scan reads a reference variable": Recipe((("scan", 4, (("scan", 4, (("gelu", 0),)),)),), "reference"),
    "a scan in a scan asks and reads a reference variable": Recipe(
        (("scan", 2, (("scan", 0, (("asks", 3),)),)),), "reference"
    ),
    "a loop in a scan reads a reference variable anew": Recipe(
        (("scan", 4, (("sequence", 1, (("shift", 5),)),)), ("update", 0)), "reference"
    ),
    "a wrapped function in a scan asks and draws with a seed": Recipe(
        (("scan", 1, (("paired", 1), ("recompute", 1, (("paired", 1), ("asks", 5))))),), "switch", "function"
    ),
    "a scan asks and changes a table": Recipe(
        (("scan", 2, (("update", 5), ("asks", 4), ("lookup", 2))),), "functional", "tape_update"
    ),
    "two eager tapes follow a scan whose wrapped step asks": Recipe(
        (("scan", 2, (("recompute", 1, (("asks", 1),)),)),), "functional", "eager_twice"
    ),
    "a loop in a scan has a draw with a seed": Recipe(
        (("scan", 3, (("sequence", 0, (("seeded", 0),)),)),), "functional"
    ),
    "an eager wrapped call holds a scan that draws": Recipe(
        (("recompute", 2, (("scan", 1, (("dropout", 1),)),)),), "functional", "eager"
    ),
    "a scan whose draws have seeds lies in a scan that draws": Recipe(
        (("scan", 1, (("scan", 2, (("seeded", 5),)), ("dropout", 0))),), "functional", "tape_outside"
    ),
    "a second gradient reaches a reference variable through the copy of a branch that is not taken": Recipe(
        (("recompute", 3, (("cond", 0, (("dense", 4), ("cond", 2, (("dense", 1),)))), ("tanh", 3))),),
        "reference",
        "second_order",
    ),
    "a scan in a loop reads a table that changes": Recipe(
        (("loop", 0, (("scan", 1, (("lookup", 3),)),)), ("update", 0))
    ),
    "a scan in a loop has a generator": Recipe((("sequence", 3, (("scan", 3, (("generator", 3),)),)),)),
    "a scan in a loop reads a variable that the loop updates": Recipe(
        (("loop", 0, (("scan", 1, (("memory", 3),)), ("update", 0))),)
    ),
    "a wrapped call in a branch shifts no draw of a scope": Recipe(
        (("cond", 2, (("scope", 5, (("recompute", 3, (("dropout", 2),)),)),)),), "functional"
    ),
    "a scan that asks and counts has a gradient after loading": Recipe(
        (("scan", 1, (("asks", 0),)),), "functional", "saved"
    ),
    "a scan reads a variable after the update that its carry waits for": Recipe(
        (("update", 0), ("scan", 5, (("memory", 0),)), ("conv", 3)), "functional", unknown_rows=True
    ),
    "a second gradient edits a loop and its copy apart": Recipe(
        (("recompute", 5, (("scan", 4, ()),)),), "functional", "second_order"
    ),
    "a scan copies a reference variable after the update that its carry waits for": Recipe(
        (("update", 0), ("scan", 0, (("shift", 2),))), "reference"
    ),
    "a call in a scan asks and counts in a session": Recipe(
        (("scan", 3, (("call", 2, (("asks", 2), ("noise", 5))),)),)
    ),
    "a scan in a step that asks draws the same in both traces": Recipe(
        (("scan", 5, (("asks", 0), ("scan", 5, (("dropout", 1),)))),)
    ),
    "a step that asks reads a variable of the program from inside another scan": Recipe(
        (("scan", 2, (("scan", 3, (("asks", 0),)),)),), "functional", "tape_outside"
    ),
    "a fused batch norm in a scan has a second gradient": Recipe(
        (("scan", 1, (("conv_norm", 1),)),), "functional", "second_order"
    ),
    "a scan in a branch of a loop closes over a tensor from before the branch": Recipe(
        (("loop", 0, (("dense", 0), ("cond", 1, (("scan", 2, (("multiply", 0),)),)))),)
    ),
    "a scan in a branch that is not taken lets the loop around it go on": Recipe(
        (("loop", 2, (("dropout", 0), ("cond", 1, (("scan", 2, (("tanh", 0),)),)))),)
    ),
    "an eager call finds the pinned functions of its loops": Recipe(
        (("scan", 5, (("call", 0, (("stateless", 1),)),)),), "functional", "eager"
    ),
}


@pytest.mark.parametrize("name", FOUND_IN_FUNCTIONS)
def test_a_fault_in_a_wrapped_function_stays_mended(name):
    recipe = FOUND_IN_FUNCTIONS[name]
    checker = fuzz_graphs.checker(recipe)
    checker.check_mode(recipe, "scopes", checker.twin_of(recipe))


def test_a_scan_in_a_scan_takes_its_snapshot_after_the_draw_before_it():
    recipe = Recipe(
        (("scan", 3, (("generator", 4), ("scan", 2, (("generator", 1),)))),), "functional", unknown_rows=True
    )
    check_mode(recipe, "min", twin_of(recipe))


def test_xla_compiles_a_planned_loop_in_a_loop_with_an_unknown_batch_size():
    steps = (("sequence", 3, (("sequence", 2, (("unrecorded", 5),)),)),)
    recipe = Recipe(steps, "functional", "compiled_update", unknown_rows=True)
    checker = fuzz_graphs.checker(recipe)
    checker.check_mode(recipe, "auto", checker.twin_of(recipe))


@pytest.mark.parametrize("name", FOUND)
def test_a_fault_stays_mended(name):
    recipe, mode = FOUND[name]
    twin = twin_of(recipe)
    for loaded in (False, True):
        check_mode(recipe, mode, twin, loaded)
