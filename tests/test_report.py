"""A report as data, JSON and a notebook's view."""

import dataclasses
import json
from pathlib import Path

import pytest
import tensorflow as tf
from support import Setting, chain, settings

import gradcheckpoint
from gradcheckpoint import ConfigError, Report
from gradcheckpoint.report.data import Entry
from gradcheckpoint.report.grouping import by_name_scope

# Written by release 0.1. Never write it again: every later release has to open it.
STORED = Path(__file__).parent / "data" / "report_format_1.json"


def analyzed(setting):
    with setting.graph():
        model = chain(setting, depth=16, rows=256, per_scope=4)
        return gradcheckpoint.analyze(model.loss, tf.gradients(model.loss, model.variables), memory=setting.memory)


@settings()
def test_the_profiles_add_up_to_the_peaks(setting):
    report = analyzed(setting)
    for profile, peak in ((report.before, report.peak_before), (report.after, report.peak_after)):
        (series,) = profile.memory.values()
        assert len(series) == len(profile.ops) and max(series) == series[profile.peak_at] == peak
        alive = [sum(t.bytes for t in profile.tensors if t.first <= at <= t.last) for at in range(len(series))]
        assert sum(entry.bytes for entry in profile.at_peak) == alive[profile.peak_at]
        # An op that works in place has its input and its output in one buffer.
        assert {held - used for held, used in zip(alive, series)} <= {0, 256 * 16 * 4}
        assert all(profile.ops[t.first].startswith(t.name.partition(":")[0]) for t in profile.tensors)
    assert not any(tensor.is_copy for tensor in report.before.tensors)
    assert {t.name for t in report.after.tensors if t.is_copy} == {entry.name for entry in report.recomputed}


def test_json_has_the_fields_under_their_names_and_reads_back():
    report = analyzed(Setting(memory="auto"))
    stored = json.loads(report.to_json())
    assert (stored.pop("format"), stored.pop("format_version")) == ("gradcheckpoint-report", 1)
    assert stored == json.loads(json.dumps(dataclasses.asdict(report)))
    assert Report.from_json(report.to_json()) == report


def test_a_report_of_format_1_still_opens():
    report = Report.from_json(STORED.read_bytes())
    assert (report.peak_before, report.peak_after, report.peaks_by_device) == (3072, 2048, {"CPU:0": 2048})
    assert report.kept == (Entry("a/Tanh:0", (16, 16), 1024, "a checkpoint, read by scope b"),)
    assert report.after.tensors[2].is_copy and report.curve[0].memory == "auto"
    assert str(report).startswith("predicted peak 3.0 KiB -> 2.0 KiB (67%), for 0.50 more forward passes")


def test_fields_that_a_later_release_adds_are_skipped():
    stored = json.loads(STORED.read_bytes())
    stored["novel"] = stored["kept"][0]["novel"] = [1]
    assert Report.from_json(json.dumps(stored)) == Report.from_json(STORED.read_bytes())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda stored: stored.update(format_version=2), "version 2; upgrade"),
        (lambda stored: stored.pop("format"), "not a report"),
        (lambda stored: stored.pop("peak_after"), "lacks peak_after"),
        (lambda stored: stored.update(peak_after="2 KiB"), "peak_after must be a whole number"),
        (lambda stored: stored.update(peak_after=True), "peak_after must be a whole number"),
        (lambda stored: stored.update(extra_compute=float("nan")), "extra_compute must be a number"),
        (lambda stored: stored["kept"][0].update(shape=None), r"kept\[0\].shape must be a list"),
        (lambda stored: stored["after"].update(peak_at=99), "outside its 5 ops"),
        (lambda stored: stored["before"]["ops"].pop(), "one number for each"),
        (lambda stored: stored.update(notes=["\ud800"]), r"notes\[0\] must be"),
    ],
)
def test_a_damaged_report_names_the_field(damage, message):
    stored = json.loads(STORED.read_bytes())
    damage(stored)
    with pytest.raises(ConfigError, match=message):
        Report.from_json(json.dumps(stored))


def test_a_report_that_is_cut_off():
    with pytest.raises(ConfigError, match="not valid JSON"):
        Report.from_json(STORED.read_bytes()[:200])


def test_the_notebook_view_keeps_names_as_text():
    report = Report.from_json(STORED.read_text().replace("a/Tanh", "<img src=x>/Tanh"))
    view = report._repr_html_()
    assert "3.0 KiB before" in view and "&lt;img src=x&gt;/Tanh:0" in view
    assert "<img" not in view and "<script" not in view


def test_groups_go_as_deep_as_it_takes_to_tell_them_apart():
    sizes = {
        "net/enc/l0/a/x:0": 3,
        "net/enc/l0/b:0": 1,
        "net/enc/l1/x:0": 5,
        "net/enc/y:0": 2,
        "g/h/z:0": 1,
        "top:0": 1,
    }
    groups = by_name_scope([Entry(name, (), size, "") for name, size in sizes.items()])
    assert [(scope, len(entries)) for scope, entries in groups] == [
        ("net/enc/l1/", 1),
        ("net/enc/l0/", 2),
        ("net/enc/", 1),
        ("g/", 1),
        ("(no name scope)", 1),
    ]
