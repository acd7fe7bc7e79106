"""``device=``: a plan for a GPU is the same on any machine, and the option works wherever ``memory=`` does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import wide_steps
from host_copies import copies_to_host, gpu_kernels
from support import Model, Setting, check, feed, mean_square, v1
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph

import gradcheckpoint
from gradcheckpoint import Report, network
from gradcheckpoint.cli import main

PLANNED = Setting(memory="auto")


def convolutions(setting):
    """The first layer is placed on the CPU, where its gradient takes a workspace unless oneDNN is on."""
    h, values = feed(96, 32, 32, 8)
    kernels = [setting.variable(3, 3, 8, 8) for _ in range(12)]
    for number, kernel in enumerate(kernels):
        with tf.device(None if number else "CPU:0"):
            h = tf.tanh(tf.nn.conv2d(h, kernel, 1, "SAME"))
    return Model(mean_square(h), kernels, [values])


def report_for(device):
    with PLANNED.graph():
        model = convolutions(PLANNED)
        gradients = v1.gradients(model.loss, model.variables, colocate_gradients_with_ops=True)
        return gradcheckpoint.analyze(model.loss, gradients, memory="auto", device=device)


def test_a_plan_for_a_gpu_is_the_same_with_onednn_on_and_off():
    code = "import json, test_device; print(json.dumps([test_device.report_for(d).to_json() for d in ('cpu', 'gpu')]))"
    reports = []
    for onednn in "01":
        folders = os.pathsep.join(map(str, (Path(__file__).parent, Path(__file__).parents[1])))
        environment = {**os.environ, "TF_ENABLE_ONEDNN_OPTS": onednn, "PYTHONPATH": folders}
        printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
        reports.append([*map(Report.from_json, json.loads(printed))])
    (cpu_without, gpu_without), (cpu_with, gpu_with) = reports
    assert gpu_without == gpu_with
    assert gpu_with.recomputed and gpu_with.peaks_by_device.keys() == {"CPU:0", "GPU:0"}
    assert cpu_without.peak_before > cpu_with.peak_before


def test_a_plan_for_a_gpu_gives_the_plain_gradients_here():
    check(convolutions, PLANNED, device="gpu")


def test_the_default_is_this_machines_device():
    assert report_for(None) == report_for("gpu" if tf.config.list_physical_devices("GPU") else " CPU ")


@pytest.mark.parametrize("device", ["tpu", "GPU:0", "", 0, True, ["gpu"]])
def test_another_device_is_refused(device):
    with pytest.raises(gradcheckpoint.ConfigError, match='device must be "cpu" or "gpu"; got'):
        gradcheckpoint.rewrite("loss", "train", device=device)


def test_function_and_installed_take_a_device():
    kernel = tf.Variable(np.eye(16, dtype=np.float32))

    def step(x):
        return tf.gradients(mean_square(tf.tanh(tf.tanh(x @ kernel) @ kernel)), kernel)

    compiled = gradcheckpoint.function(step, memory="auto", device="gpu")
    compiled(tf.ones([64, 16]))
    with gradcheckpoint.installed(memory="auto", device="gpu") as reports:
        tf.function(step)(tf.ones([64, 16]))
    assert compiled.report.peaks_by_device.keys() == reports[0].peaks_by_device.keys() == {"GPU:0"}


CONFIG = {
    "extern_data": {"data": {"dim": 8}, "classes": {"dim": 4, "sparse": True}},
    "network": {"output": {"class": "softmax", "from": "data", "loss": "ce"}},
    "gradient_checkpoint": True,
    "gradient_checkpoint_device": "gpu",
}


def test_a_config_names_a_device():
    assert network.build(CONFIG).options == {"memory": "auto", "device": "gpu"}
    with pytest.raises(gradcheckpoint.ConfigError, match=r'gradient_checkpoint_device.* must be "cpu" or "gpu"'):
        network.load({**CONFIG, "gradient_checkpoint_device": "cuda"})


@pytest.mark.parametrize(("flags", "device"), [([], "GPU:0"), (["--device", "cpu"], "CPU:0")])
def test_the_flag_goes_before_the_config(flags, device, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    assert main(["inspect", str(tmp_path / "config.json"), "--json", *flags]) == 0
    assert Report.from_json(capsys.readouterr().out).peaks_by_device.keys() == {device}


@pytest.mark.skipif(not gpu_kernels("MatMul"), reason="this TensorFlow was built without GPU kernels")
@pytest.mark.parametrize("is_replayed", [False, True])
@pytest.mark.parametrize("unknown_batch", [False, True])
def test_seeds_and_packed_masks_add_no_copy_to_the_host(is_replayed, unknown_batch):
    def step(setting):
        h, kernels = feed(1001, 63, unknown_batch=unknown_batch)[0], [setting.variable(63, 63) for _ in range(24)]
        for kernel in kernels:
            with setting.scope():
                h = tf.nn.dropout(tf.tanh(h @ kernel), 0.1)
        return (loss := mean_square(h)), tf.gradients(loss, kernels)

    with PLANNED.graph() as plain:
        step(PLANNED)
    with PLANNED.graph() as graph:
        loss, gradients = step(Setting() if is_replayed else PLANNED)
        gradcheckpoint.rewrite(loss, gradients, memory="auto", device="gpu", shapes={"x": (1001, 63)})
    assert ("StatelessRandomUniform" if is_replayed else "RightShift") in {op.type for op in graph.get_operations()}
    assert copies_to_host(graph) == copies_to_host(plain)


def graphs(graph):
    yield graph
    for function in graph._functions.values():
        yield function_def_to_graph(getattr(function, "cached_definition", None) or function.definition)


@pytest.mark.skipif(not gpu_kernels("MatMul"), reason="this TensorFlow was built without GPU kernels")
@pytest.mark.parametrize("step", [wide_steps.gathering_head, wide_steps.attention_with_stateless_dropout])
def test_pieces_add_no_copy_to_the_host(step):
    def copied(graph):
        return {each.get_tensor_by_name(name).op.type for each in graphs(graph) for name in copies_to_host(each)}

    with tf.Graph().as_default() as graph:
        x, labels = v1.placeholder(tf.float32, [None, None, wide_steps.WIDTH]), v1.placeholder(tf.int32, [None, None])
        make = wide_steps.Weights(8192)
        loss = step(x, labels, make)
        gradients, shapes = tf.gradients(loss, make.all), {x: (2, 2048, wide_steps.WIDTH), labels: (2, 2048)}
        plain = copied(graph)
        assert gradcheckpoint.rewrite(loss, gradients, memory="auto", device="gpu", shapes=shapes).regions
        assert copied(graph) <= {*plain, "StatelessWhile"}  # Once a loop is lowered, its int32 counter is on the host.


@pytest.mark.skipif(not gpu_kernels("MatMul"), reason="this TensorFlow was built without GPU kernels")
def test_the_seeds_of_scan_and_recompute_grad_add_no_copy_to_the_host():
    block = gradcheckpoint.recompute_grad(lambda h: tf.nn.dropout(tf.tanh(h), 0.1))

    def step(xs):
        with tf.GradientTape() as tape:
            tape.watch(xs)
            last, _ = gradcheckpoint.scan(lambda h, x: (tf.nn.dropout(h + x, 0.1), ()), block(xs[0]), xs)
        return tape.gradient(last, xs)

    traced = tf.function(step, autograph=False).get_concrete_function(tf.TensorSpec([64, 8])).graph
    makers = {graph.get_tensor_by_name(name).op.type for graph in graphs(traced) for name in copies_to_host(graph)}
    assert "StatelessRandomUniform" in {op.type for graph in graphs(traced) for op in graph.get_operations()}
    assert not [type_ for type_ in makers if "Random" in type_ or "Bitwise" in type_]
