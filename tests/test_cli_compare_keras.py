"""``gradcheckpoint compare`` on a saved Keras model."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import keras
import pytest
from keras import layers

from gradcheckpoint.cli import main

ROOT = Path(__file__).parent.parent
IS_KERAS_2 = keras.__version__.startswith("2.")
needs_keras_3 = pytest.mark.skipif(IS_KERAS_2, reason="the command refuses Keras 2")


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "2")
    return lambda path, *flags: (main(["compare", str(path), "--steps=1", *flags]), *capsys.readouterr())


@pytest.fixture
def refusal(run):
    def message(path, *flags):
        status, out, err = run(path, "--json", *flags)
        assert (status, out, err.count("\n")) == (2, "", 1), err
        return err

    return message


@pytest.fixture
def save(tmp_path):
    def saved(model, **settings):
        if settings:
            model.compile("adam", **settings)
        model.save(tmp_path / "model.keras")
        return tmp_path / "model.keras"

    keras.utils.set_random_seed(0)
    return saved


def stack(blocks=2, width=8):
    model = keras.Sequential([keras.Input((width,), name="features")])
    for _ in range(blocks):
        for layer in layers.Dense(width), layers.BatchNormalization(), layers.Activation("tanh"), layers.Dropout(0.2):
            model.add(layer)
    return model


def tagger(as_dicts=False):
    """Two inputs, of which one is integer and of unknown length, and two outputs."""
    ids, extra = keras.Input((None,), dtype="int32", name="ids"), keras.Input((3,), name="extra")
    hidden = layers.Dense(8, "tanh")(layers.Embedding(5, 8)(ids))
    tags = layers.Dense(4, "softmax", name="tags")(hidden)
    score = layers.Dense(1, name="score")(layers.Concatenate()([layers.GlobalAveragePooling1D()(hidden), extra]))
    if as_dicts:
        return keras.Model({"ids": ids, "extra": extra}, {"b": tags, "a": score})
    return keras.Model([ids, extra], [tags, score])


@pytest.mark.skipif(not IS_KERAS_2, reason="needs Keras 2")
def test_keras_2_is_refused_with_the_reason(refusal, save):
    assert "needs Keras 3" in refusal(save(stack()))


@needs_keras_3
def test_a_real_process_saves_memory_and_leaves_the_file_alone(save):
    path = save(stack(blocks=8, width=64))
    before = path.read_bytes()
    command = [sys.executable, "-m", "gradcheckpoint", "compare", path, "--batch=4096", "--steps=1", "--json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert set(result) == {"plain", "checkpointed", "max_gradient_error"}
    assert set(result["plain"]) == set(result["checkpointed"]) == {"peak_bytes", "step_seconds"}
    assert result["checkpointed"]["peak_bytes"] < 0.5 * result["plain"]["peak_bytes"]
    assert result["max_gradient_error"] < 1e-4
    assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], before)


@needs_keras_3
@pytest.mark.allocator
@pytest.mark.parametrize(
    ("as_dicts", "settings"),
    [
        (False, {}),
        (True, {}),
        (False, {"loss": ["sparse_categorical_crossentropy", "mse"], "loss_weights": [1.0, 0.5]}),
        (False, {"loss": {"tags": "sparse_categorical_crossentropy", "score": "mae"}, "metrics": {"score": "mse"}}),
        (True, {"loss": {"b": keras.losses.SparseCategoricalCrossentropy(), "a": "mse"}, "jit_compile": True}),
    ],
)
def test_several_inputs_and_outputs(run, save, as_dicts, settings):
    status, out, err = run(save(tagger(as_dicts), **settings), "--shape", "ids=4x6")
    assert status == 0, err
    assert [line.split()[0] for line in out.splitlines()] == ["peak", "plain", "checkpointed", "ratio", "largest"]


@needs_keras_3
@pytest.mark.allocator
@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (lambda: [keras.Input((5,), dtype="int32"), layers.Embedding(3, 4, mask_zero=True), layers.GRU(4)], []),
        (lambda: [keras.Input((5,), batch_size=3), layers.Dense(4)], []),
        (lambda: [keras.Input((5,), sparse=True), layers.Dense(4)], []),
        (lambda: [keras.Input((5,)), layers.Dense(4, "tanh", dtype="mixed_bfloat16"), layers.Dense(4)], []),
        (lambda: [layers.Dense(4)], ["--shape", "x=2x5"]),
    ],
    ids=["masked ids", "fixed batch", "sparse", "bfloat16", "not built"],
)
def test_kinds_of_input(run, save, make, flags):
    status, out, err = run(save(keras.Sequential(make())), "--json", *flags)
    assert status == 0, err
    assert json.loads(out)["plain"]["peak_bytes"] > 0


@needs_keras_3
@pytest.mark.allocator
def test_a_loss_that_cannot_be_loaded_is_replaced_with_a_warning(run, save):
    def own_loss(target, output):
        return keras.ops.abs(target - output)

    status, _, err = run(save(stack(), loss=own_loss), "--json")
    assert status == 0
    assert "the loss is a mean square" in err


@needs_keras_3
@pytest.mark.allocator
@pytest.mark.parametrize("fault", ["gradients", "not finite", "moving average"])
def test_a_wrong_update_fails_the_comparison(run, save, monkeypatch, fault):
    def spoil(model, memory):
        if fault == "moving average":
            model.layers[1].momentum = 0.985
        else:
            factor = 1.5 if fault == "gradients" else float("nan")
            monkeypatch.setattr(model.optimizer, "scale_loss", lambda loss: loss * factor)
        model.train_function = None

    monkeypatch.setattr("gradcheckpoint.hosts.keras.comparison.enable", spoil)
    status, out, err = run(save(stack(blocks=1)), "--json")
    assert status == 1
    assert json.loads(out)["max_gradient_error"] == (None if fault == "not finite" else pytest.approx(0.5, abs=1e-3))
    assert "gradients differ" in err


@needs_keras_3
def test_a_budget_reaches_the_engine(run, save):
    status, _, err = run(save(stack()), "--memory", "1")
    assert status == 2
    assert "no plan fits in 1 B" in err
    assert "(--memory " in err


@needs_keras_3
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--batch", "4"], "give --shape ids=4xN"),
        (["--shape", "tokens=4x6"], "no input named 'tokens'; it has ids, extra"),
        (["--shape", "ids=6"], "--shape ids=6 does not fit the input ids, which is NxN"),
        (["--shape", "ids=4x6", "--shape", "extra=4x2"], "which is Nx3"),
        (["--shape", "ids=4x6", "--batch", "2"], "must start with the size of the batch, which is 2"),
        (["--shape", "ids=4x0"], "has no elements"),
        (["--time", "6"], "--time is for network configs"),
    ],
)
def test_sizes_that_do_not_fit(refusal, save, flags, expected):
    assert expected in refusal(save(tagger()), *flags)


def test_shape_is_refused_for_a_config(refusal):
    assert "--shape is for Keras models" in refusal(ROOT / "examples/noisy_linear.json", "--shape", "data=2x3")


@needs_keras_3
def test_code_in_the_file_is_not_run(refusal, save, tmp_path):
    mark = tmp_path / "mark"
    code = layers.Lambda(lambda x, path: (open(path, "w").close(), x)[1], arguments={"path": str(mark)})
    path = save(keras.Sequential([keras.Input((2,)), layers.Dense(2), code]))
    mark.unlink()
    assert "Lambda layer with a Python function" in refusal(path)
    assert not mark.exists()


@needs_keras_3
def test_models_that_cannot_be_compared(refusal, save):
    class Own(layers.Dense):
        pass

    def saved(*parts, dtype="float32", **settings):
        return save(keras.Sequential([keras.Input((2,), dtype=dtype), *parts]), **settings)

    assert "Could not locate class 'Own'" in refusal(saved(Own(2)))
    assert "no trainable weights" in refusal(saved(layers.Dense(2, trainable=False)))
    assert "every gradient is zero" in refusal(saved(layers.Dense(2), layers.Rescaling(0.0)))
    assert "not finite" in refusal(saved(layers.Dense(2), layers.Rescaling(1e38)))
    assert "of type string" in refusal(saved(layers.Hashing(4), layers.Embedding(4, 2), dtype="string"))
    assert "does not run on inputs" in refusal(saved(layers.Embedding(1, 2), dtype="int32"))
    assert "does not train, even without checkpointing" in refusal(saved(layers.Dense(2), loss="ctc"))


@needs_keras_3
def test_damaged_files(refusal, save, tmp_path):
    path = save(stack())
    whole = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    for data, expected in (b"", "is empty"), (b"text", "not a whole zip"), (whole[:-100], "not a whole zip"):
        path.write_bytes(data)
        assert expected in refusal(path)
    for damaged in "config.json", "model.weights.h5":
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in parts.items():
                archive.writestr(name, data[: len(data) // 2] if name == damaged else data)
        assert f"Keras cannot load {path}" in refusal(path)
    assert "No such file" in refusal(tmp_path / "missing.keras")
    (tmp_path / "folder.keras").mkdir()
    assert "not a regular file" in refusal(tmp_path / "folder.keras")
