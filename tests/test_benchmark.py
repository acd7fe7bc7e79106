import collections
import functools
import json
import math
import re

import numpy as np
import pytest

pytest.importorskip("tabulate")

from tools import benchmark, fuzz_graphs
from tools.benchmarks import caps, hard_cap, models, registry, report, ruler, runs, targets


@pytest.mark.allocator
@pytest.mark.parametrize("runtime", ["session", "function"])
def test_a_small_model_runs_in_every_kind_of_mode(runtime):
    small = models.Model(functools.partial(models.chain, depth=16, rows=8192, width=8, per_block=4))
    modes = ["tf.recompute_grad", "recompute_grad", "scopes", "auto", "1%"]
    rows = {row["mode"]: row for row in runs.compare(modes, small, runtime, ruler.Settings(None, 1, 1))}
    assert list(rows) == ["plain", *modes]
    assert rows["plain"]["peak_bytes"] >= 16 * 8192 * 8 * 4
    assert all(rows[mode]["gradient_error"] < 1e-5 for mode in modes[:-1])
    assert rows["scopes"]["peak_share"] < 0.8
    assert rows["1%"]["raises"].startswith("BudgetError")


def test_the_command_measures_resumes_and_writes_the_docs(monkeypatch, tmp_path, capsys):
    page, results = tmp_path / "docs" / "benchmarks.md", tmp_path / "results.json"
    page.parent.mkdir()
    page.write_text("<!-- table: depth -->\n\n| old |\n|---|\n\nText.\n\n<!-- table: zoo -->\n\n| other |\n")
    monkeypatch.setattr(benchmark, "ROOT", tmp_path)
    arguments = ["--models", "chain-64", "--small", "--repeats", "1", "--no-timing", "--json", str(results), "--resume"]
    assert benchmark.main([*arguments, "--write"]) == 0
    plain, least = json.loads(results.read_text())
    assert least["peak_bytes"] < 0.5 * plain["peak_bytes"]
    assert re.fullmatch(
        r"<!-- table: depth -->\n\n(\|.*\n){2}\| chain-64 .*MiB \|\n\nText.[\s\S]*other \|\n", page.read_text()
    )
    printed = capsys.readouterr().out
    monkeypatch.delattr(ruler, "in_new_process")
    for again in (arguments, ["--load", str(results)]):
        assert benchmark.main(again) == 0
        assert capsys.readouterr().out == printed


def under_caps():
    hard_cap.take_one_region()
    with hard_cap.leaving(10 * ruler.MIB):
        left = hard_cap.free_bytes()
    small = models.Model(functools.partial(models.chain, depth=48, rows=8192, width=16))
    rows = [*caps.of_shares(small, "onednn", ruler.Settings(["50%", "1%"]))][1:]
    return left, rows, sum(map(fuzz_graphs.examine_budget, fuzz_graphs.draw(8, seed=1)[:8]), collections.Counter())


def test_budgets_hold_under_a_hard_cap_and_on_random_graphs():
    left, (half, refused), tally = ruler.in_new_process(hard_cap.ENVIRONMENT, under_caps)
    assert left == pytest.approx(10 * ruler.MIB, rel=0.01)
    assert half["fits"] and not half["warned"]
    assert 0.7 * half["budget_bytes"] < half["peak_bytes"] <= half["budget_bytes"]
    assert refused["raises"].startswith("BudgetError")
    assert tally["planned"] and not tally["failed"]


def test_every_model_is_in_a_suite_and_every_table_in_the_docs():
    assert {model for suite in registry.SUITES.values() for model in suite.models} == registry.MODELS.keys()
    assert {suite for suite, _ in report.TABLES.values()} == registry.SUITES.keys()
    page = (benchmark.ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8")
    assert set(re.findall(r"<!-- table: ([\w-]+) -->\n\n\|", page)) == report.TABLES.keys() - {"plans"}


def test_targets_are_met_or_missed_by_the_figures():
    row = {
        "suite": "models",
        "model": "chain",
        "variant": "session",
        "peak_bytes": 100,
        "peak_share": 0.4,
        "time_ratio": 1.1,
    }
    rows = [
        {**row, "mode": "auto", "gradient_error": math.nan},
        {**row, "mode": "50%", "predicted_bytes": 115},
        {"suite": "models", "model": "chain", "variant": "session", "mode": "35%", "raises": "BudgetError"},
    ]
    assert {check.target: check.met for check in targets.checks(rows)} == {
        "gradient error": False,
        "auto: peak / plain": False,
        "auto: step time / plain": True,
        "auto: step time, geometric mean": True,
        "50%: peak / plain": True,
        "50%: prediction error": False,
        "50%: step time, geometric mean": True,
        "35%: peak / plain": False,
    }


def test_a_nan_in_any_gradient_shows_in_the_error():
    ones = np.ones(2)
    assert ruler.gradient_error([ones, 3 * ones], [ones, 4 * ones]) == 0.25
    assert math.isnan(ruler.gradient_error([ones, np.nan * ones], [ones, ones]))
