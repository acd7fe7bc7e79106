import functools
import json
import math

import numpy as np
import pytest

pytest.importorskip("tabulate")

from tools import benchmark, benchmark_models, benchmark_report, benchmark_runs


@pytest.mark.allocator
def test_a_small_model_runs_in_every_kind_of_mode(monkeypatch, tmp_path, capsys):
    small = benchmark_models.Model(functools.partial(benchmark_models.chain, depth=16, rows=8192, width=8, per_block=4))
    monkeypatch.setattr(benchmark_models, "MODELS", {"small": small})
    results = tmp_path / "results.json"
    modes = ["recompute_grad", "recompute_grad-function", "scopes", "auto", "1%"]

    status = benchmark.main(["--modes", *modes, "--repeats", "1", "--timed-repeats", "1", "--json", str(results)])

    assert status == 0
    rows = {row["mode"]: row for row in json.loads(results.read_text())}
    assert list(rows) == ["plain", *modes]
    assert rows["plain"]["peak_bytes"] >= 16 * 8192 * 8 * 4
    assert all(rows[mode]["gradient_error"] < 1e-5 for mode in modes[:-1])
    assert rows["scopes"]["peak_share"] < 0.8
    assert rows["1%"]["raises"].startswith("BudgetError")
    printed = capsys.readouterr().out
    assert benchmark.main(["--load", str(results)]) == 0
    assert capsys.readouterr().out == printed


def test_targets_are_met_or_missed_by_the_figures():
    row = {"suite": "models", "model": "chain", "peak_bytes": 100, "peak_share": 0.4, "time_ratio": 1.1}
    rows = [
        {**row, "mode": "auto", "gradient_error": math.nan},
        {**row, "mode": "50%", "predicted_bytes": 115},
        {"suite": "models", "model": "chain", "mode": "35%", "raises": "BudgetError"},
    ]
    assert {check.target: check.met for check in benchmark_report.checks(rows)} == {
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
    assert benchmark_runs.gradient_error([ones, 3 * ones], [ones, 4 * ones]) == 0.25
    assert math.isnan(benchmark_runs.gradient_error([ones, np.nan * ones], [ones, ones]))
