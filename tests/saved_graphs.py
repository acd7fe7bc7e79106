"""What the tests of the commands on graph files share."""

import contextlib
import io
import json
from typing import NamedTuple

import pytest
import tensorflow as tf
from support import Setting, data, mean_square, session, v1

import gradcheckpoint
from gradcheckpoint.cli import main

FEED = {"x:0": data(256, 16)}
SHAPE = ("--shape", "x=256x16")


class Result(NamedTuple):
    status: int
    out: str
    err: str


def command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        patch.setenv("TF_CPP_MIN_LOG_LEVEL", "2")  # main changes it
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
    return Result(status, out.getvalue(), err.getvalue())


def output(*arguments):
    result = command(*arguments)
    assert result.status == 0, result.out + result.err
    return result.out


def refusal(*arguments):
    """The one line that bad input gets."""
    status, out, err = command(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1), err
    return err


def report_of(*arguments):
    return gradcheckpoint.Report.from_json(output("inspect", *arguments, "--json"))


def stack(setting, depth=12, scoped=False, activation=tf.tanh):
    """The loss of ``depth`` layers named ``model/block_N/...``, two to a block."""
    h = v1.placeholder(tf.float32, [None, 16], "x")
    kernels = [setting.variable(16, 16, name=f"w{number}") for number in range(depth)]
    for start in range(0, depth, 2):
        with tf.name_scope(f"model/block_{start // 2}"), gradcheckpoint.scope() if scoped else contextlib.nullcontext():
            for kernel in kernels[start : start + 2]:
                h = activation(tf.matmul(h, kernel))
    loss = tf.identity(mean_square(h), "loss")
    v1.add_to_collection("losses", loss)
    return loss


def minimize(loss):
    return v1.train.MomentumOptimizer(0.1, 0.9).minimize(loss, name="train")


def save(folder, setting=None, edit=None, **model):
    """Save a training graph with its checkpoint, and return the path of its MetaGraph."""
    setting = setting or Setting()
    with setting.graph():
        loss = stack(setting, **model)
        train_op = minimize(loss)
        if edit:
            edit(loss, train_op)
        saver = v1.train.Saver()
        with session() as opened:
            saver.save(opened, str(folder / "model"))
    return folder / "model.meta"


def config(folder):
    """The path of a network config with weight noise."""
    network = {f"ff{n}": {"class": "linear", "from": f"ff{n - 1}" if n else "data", "n_out": 128} for n in range(4)}
    network["output"] = {"class": "softmax", "from": "ff3", "loss": "ce"}
    inputs = {"data": {"dim": 128}, "classes": {"dim": 5, "sparse": True}}
    path = folder / "network.json"
    path.write_text(json.dumps({"extern_data": inputs, "param_variational_noise": 0.05, "network": network}))
    return path


def export(path, **options):
    v1.train.export_meta_graph(str(path), **options)
    return path


def read_meta(path):
    return v1.MetaGraphDef.FromString(path.read_bytes())
