"""Programs and files of each earlier release still work. Each wrote its record with tools/record_release.py."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from dependencies import needs
from saved_graphs import output, read_meta, report_of
from support import data, v1

import gradcheckpoint
from tools import record_release

ROOT = Path(__file__).parents[1]
RELEASES = sorted((ROOT / "tests" / "data" / "releases").iterdir())
TARGET = ("--target", "gradients")

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def record_of(release):
    return json.loads((release / "release.json").read_text())


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    if keras.__version__ < "3":
        pytest.skip("hosts.keras.recompute needs Keras 3")
    folder = tmp_path_factory.mktemp("release") / "today"
    environment = {**os.environ, "PYTHONPATH": str(Path(gradcheckpoint.__file__).parents[1])}
    subprocess.run([sys.executable, record_release.__file__, folder], env=environment, check=True, timeout=300)
    return record_of(folder)


def takes_every_call(old, new):
    """Return whether a function with the arguments ``new`` takes each call that one with ``old`` took."""
    by_position = [argument for argument in old if argument[1] not in ("KEYWORD_ONLY", "VAR_KEYWORD")]
    added = [argument for argument in new if argument not in old]
    are_optional = all(default is not None or kind.startswith("VAR_") for _, kind, default in added)
    return new[: len(by_position)] == by_position and all(argument in new for argument in old) and are_optional


def test_a_changed_signature_is_noticed():
    x, y = ["x", "POSITIONAL_OR_KEYWORD", None], ["y", "POSITIONAL_OR_KEYWORD", "1"]
    option = ["option", "KEYWORD_ONLY", "None"]
    assert takes_every_call([x, option], [x, y, option])
    for broken in ([x, y], [y, x, option], [x, [*y[:2], "2"], option], [x, y, option, ["new", "KEYWORD_ONLY", None]]):
        assert not takes_every_call([x, y, option], broken)


@needs("returnn")
@each_release
def test_every_public_name_argument_flag_and_option_is_still_there(release, today):
    then = record_of(release)
    assert then["version"] == release.name
    for name, arguments in then["functions"].items():
        assert takes_every_call(arguments, today["functions"][name]), name
    for name, members in then["members"].items():
        assert set(members) <= set(today["members"][name]), name


@needs("returnn")
def test_the_reference_lists_every_public_name_and_argument(today):
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`(.+?)`", (ROOT / "docs" / "api.md").read_text()))))
    paths = [path for path in (*today["functions"], *today["members"]) if path.startswith("gradcheckpoint.")]
    # The members of the classes for networks stand on the page about networks.
    paths = [path for path in paths if not re.match(r"gradcheckpoint\.network\.\w+\.", path)]
    names = {path.rpartition(".")[2] for path in paths}
    arguments = {name for path in paths for name, kind, _ in today["functions"].get(path, ()) if "VAR_" not in kind}
    assert names | arguments <= words | {"self"}


@each_release
def test_a_report_opens_whole(release):
    stored = (release / "report.json").read_text()
    opened = json.loads(report_of(release / "report.json").to_json())
    assert {key: opened[key] for key in json.loads(stored)} == json.loads(stored)


@each_release
def test_a_config_builds_the_same_network(release):
    loss = record_release.loss_with_fixed_weights(release / "network.json")
    assert loss == pytest.approx(record_of(release)["network_loss"], rel=1e-5)


def gradients_in(path):
    with tf.Graph().as_default():
        v1.train.import_meta_graph(read_meta(path))
        with v1.Session() as session:
            session.run(v1.global_variables_initializer())
            return np.stack(session.run(v1.get_collection("gradients"), {"x:0": data(256, 16)}))


@each_release
def test_the_scopes_of_a_marked_graph_are_followed(release):
    stored, planned = report_of(release / "report.json"), report_of(release / "marked.meta", *TARGET)
    assert {entry.name for entry in planned.recomputed} == {entry.name for entry in stored.recomputed} != set()


@each_release
def test_the_copies_in_a_rewritten_graph_are_recognized(release):
    found = report_of(release / "rewritten.meta", *TARGET)
    assert found.peak_after <= report_of(release / "report.json").peak_after < found.peak_before
    output("check", release / "rewritten.meta", *TARGET)


@each_release
@pytest.mark.parametrize("arguments", ["marked.meta", "marked.meta --memory=min", "rewritten.meta --memory=min"])
def test_a_stored_graph_is_rewritten_to_its_plain_gradients(release, arguments, tmp_path):
    name, *flags = arguments.split()
    output("rewrite", release / name, *TARGET, *flags, "-o", tmp_path / "new.meta")
    plain = gradients_in(release / "marked.meta")
    assert plain.any()
    np.testing.assert_allclose(gradients_in(tmp_path / "new.meta"), plain, atol=1e-5 * abs(plain).max())
