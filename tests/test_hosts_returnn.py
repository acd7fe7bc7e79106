"""The host and the commands against RETURNN itself. ``returnn_host_runs.py`` has the cases."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from saved_graphs import refusal

from gradcheckpoint import Report
from tests.dependencies import needs

pytestmark = needs("returnn", hint="install the extra 'returnn'")
FRONTEND = ["tensorflow-net-dict", pytest.param("tensorflow", marks=needs("torch"))]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("returnn")
    script = Path(__file__).with_name("returnn_host_runs.py")
    done = subprocess.run([sys.executable, script, "answer"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return pickle.loads((folder / "answer").read_bytes())


def recomputed(run):
    return [entry.name for report in run["reports"] for entry in report.recomputed]


@pytest.mark.parametrize(
    "case",
    [
        *("noise", "noise_auto", "kept_state", "rec_subnetwork", "relative_positions", "several_losses"),
        *("reuse_params", "accumulation", "preload", "frozen", "pretraining", "get_network", "setting", "marks"),
        "pieces",
        *FRONTEND,
    ],
)
def test_a_rewritten_step_trains_to_the_same_losses(runs, case):
    ours, expected = runs["ours"][case], runs["plain"][case]["losses"]
    assert len(set(expected)) > 1
    assert ours["losses"] == pytest.approx(expected, rel=1e-4)
    assert recomputed(ours)


def test_noisy_layers_peak_far_below_returnns_own_scopes_from_the_first_step(runs):
    pairs = list(zip(runs["ours"]["noise"]["peaks"], runs["plain"]["noise"]["peaks"]))
    assert len(pairs) == 4
    assert all(ours < 0.4 * plain for ours, plain in pairs)


def test_attention_and_the_output_layer_run_in_pieces(runs):
    ours, plain = runs["ours"]["pieces"], runs["plain"]["pieces"]
    assert {region.name.partition("/")[0] for region in ours["reports"][0].regions} == {"top", "output"}
    assert max(ours["peaks"]) < 0.4 * min(plain["peaks"])  # RETURNN fetches the frame error too.
    assert not any("no part of the targets" in note for note in ours["reports"][0].notes)


def test_auto_is_no_worse_than_the_scopes(runs):
    auto, scopes = runs["ours"]["noise_auto"], runs["ours"]["noise"]
    assert auto["reports"][0].peak_after <= scopes["reports"][0].peak_after
    assert min(auto["peaks"]) <= 1.1 * max(scopes["peaks"])  # The allocator's rounding varies from step to step.


@pytest.mark.parametrize("suffix", ["_variational_noise/", "_weight_dropout/"])
def test_draws_are_copied_and_keep_returnns_names(runs, suffix):
    draws = [name for name in runs["ours"]["noise"]["op_names"] if "StatelessRandom" in name and "h3/W" in name]
    assert sum(f"h3/W{suffix}" in name for name in draws) >= 2
    assert all("_variational_noise/" in name or "_weight_dropout/" in name for name in draws)


def test_a_network_is_planned_once_for_all_its_epochs(runs):
    assert len(runs["ours"]["setting"]["reports"]) == 1


def test_marks_on_layers_choose_what_is_recomputed(runs):
    layers = {
        name.rpartition("/activation/")[0] for name in recomputed(runs["ours"]["marks"]) if "/activation/" in name
    }
    assert layers == {"block/a", "top"}  # The excluded layer "c" also keeps its input.


@pytest.mark.parametrize("backend", FRONTEND)
def test_the_frontends_weight_noise_is_drawn_again(runs, backend):
    assert any("Stateless" in name or "replay" in name for name in recomputed(runs["ours"][backend]))


def test_a_stage_that_cannot_meet_the_budget_gets_the_least_plan(runs):
    reports = runs["ours"]["get_network"]["reports"]
    assert len(reports) == 2
    assert all("the least plan" in report.notes[-1] for report in reports)


def test_a_network_that_cannot_be_trained_can_still_be_built(runs):
    assert runs["never_trained"] == {"no_loss": [], "no_gradient": []}


@pytest.mark.parametrize(
    ("case", "start", "cause"),
    [
        ("budget", "BudgetError", "This is for a batch of 1 with lengths of 96 in 'data'"),
        ("setting", "ConfigError", "'gradient_checkpoint' must be true, false or a memory value"),
        ("mark", "ConfigError", "layer 'top': 'gradient_checkpoint' must be True or False"),
        ("shape", "ConfigError", "(2, 9, 4) does not fit"),
    ],
)
def test_bad_settings_are_refused(runs, case, start, cause):
    assert runs["refused"][case].startswith(start)
    assert cause in runs["refused"][case]


def test_the_largest_batches_follow_from_the_config(runs):
    assert runs["batches"] == {
        "all": [(4, 250, 60), (20, 50, 50)],
        "uneven": [(1, 600, 600), (2, 500, 500)],
        "no_length": [(1, 1000, 30)],
        "chunks": [(8, 54, 50)],
        "dataset_chunks": [(10, 100, 25)],
        "long_sequence": [(1, 300, 300)],
        "none": [],
    }


def test_the_plan_has_the_sizes_of_the_config(runs):
    report = runs["ours"]["relative_positions"]["reports"][0]
    assert report.notes[-1] == "planned for a batch of 2 with lengths of 48 in 'data', 48 in 'classes'"
    assert not report.unknown_sizes
    assert (2, 2, 48, 48) in {tensor.shape for tensor in report.before.tensors}


@pytest.mark.parametrize("name", ["compare", "compare_frontend"])
def test_compare_takes_a_config_as_it_is(runs, name):
    status, out, err = runs["commands"][name]
    assert status == 0, err
    assert json.loads(out)["max_gradient_error"] < 1e-4


@pytest.mark.parametrize("name", ["inspect", "inspect_example", "inspect_meta"])
def test_inspect_takes_a_config_or_a_saved_graph_as_it_is(runs, name):
    status, out, err = runs["commands"][name]
    assert status == 0, err
    report = Report.from_json(out)
    assert report.peak_after < report.peak_before


def test_check_takes_a_config_as_it_is(runs):
    status, out, err = runs["commands"]["check"]
    assert (status, out.splitlines()[-1]) == (0, "no faults found"), out + err


def test_the_commands_write_nothing(runs):
    assert "untouched" not in runs["commands"]["files"]


def test_a_config_that_returnn_cannot_build_is_one_line(runs):
    status, _, err = runs["commands"]["broken"]
    assert (status, err.count("\n")) == (2, 1)
    assert "layer 'top'" in err
    assert "nothing" in err


@pytest.mark.parametrize(
    "source",
    [
        "def get_network(epoch, **_): pass",
        "from returnn.tensor import Dim",
        "task = config.value('task', 'train')",
        "extern_data = {'data': {'dim': 2}}\nnetwork = {'output': {'class': 'split_dims'}}",
    ],
)
def test_a_config_that_needs_returnn_says_so_if_it_is_missing(source, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "returnn", None)
    (tmp_path / "net.py").write_text(source)
    assert "needs RETURNN, which is missing" in refusal("inspect", tmp_path / "net.py")


def test_a_misspelled_class_is_not_left_to_returnn(tmp_path):
    (tmp_path / "net.py").write_text("extern_data = {'data': {'dim': 2}}\nnetwork = {'output': {'class': 'linaer'}}")
    assert refusal("inspect", tmp_path / "net.py").strip().endswith("Did you mean 'linear'?")
