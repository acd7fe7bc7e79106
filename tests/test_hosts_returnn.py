"""``gradcheckpoint.hosts.returnn`` against the real package."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.dependencies import needs

pytestmark = needs("returnn", hint="install the extra 'returnn'")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("returnn")
    script = Path(__file__).with_name("returnn_host_runs.py")
    done = subprocess.run([sys.executable, script, "answer"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return pickle.loads((folder / "answer").read_bytes())


def test_noisy_layers_peak_far_below_returnns_own_scopes(runs):
    assert runs["linear"]["ours"]["peak_bytes"] < 0.4 * runs["linear"]["returnn"]["peak_bytes"]


@pytest.mark.parametrize(
    ("model", "mode", "reference"),
    [("linear", "ours", "returnn"), ("conformer", "ours-auto", "plain")],
)
def test_gradients_and_losses_are_unchanged(runs, model, mode, reference):
    ours, expected = runs[model][mode], runs[model][reference]
    largest = max(np.abs(gradient).max() for gradient in expected["gradients"].values())
    assert largest > 0
    for name, gradient in expected["gradients"].items():
        np.testing.assert_allclose(ours["gradients"][name], gradient, atol=1e-4 * largest, err_msg=name)
    assert len(set(expected["losses"])) == 5
    assert ours["losses"] == pytest.approx(expected["losses"], rel=1e-3)


@pytest.mark.parametrize("suffix", ["_variational_noise/", "_weight_dropout/"])
def test_draws_are_copied_and_keep_returnns_names(runs, suffix):
    draws = [name for name in runs["linear"]["ours"]["op_names"] if "StatelessRandom" in name and "ff7/W" in name]
    assert sum(f"ff7/W{suffix}" in name for name in draws) >= 2
    assert all("_variational_noise/" in name or "_weight_dropout/" in name for name in draws)


def test_the_example_trains_to_the_same_scores_with_one_rewrite(runs):
    (scores, recomputed), (expected, _) = runs["example"]["ours"], runs["example"]["returnn"]
    assert scores == pytest.approx(expected, rel=1e-4)
    assert scores[0] != scores[1]
    assert len(recomputed) == 1
    assert recomputed[0] > 0


def test_parameters_may_be_frozen_after_the_network_is_built(runs):
    scores, expected = runs["partly_frozen"]["ours"][0], runs["partly_frozen"]["returnn"][0]
    assert scores == pytest.approx(expected, rel=1e-4)
    assert scores != runs["example"]["ours"][0]
