"""Export the zoo's training steps, plain and under enable, as StableHLO that tools/gpu_run.py measures on a GPU.

    python tools/gpu_export.py exported
    python tools/gpu_export.py exported --models ResNet50 GPT-2 --scale 16 --memory auto min

No step is run, so this needs no GPU and little memory. A file describes each argument of a step by its shape and the
spread of its values. It holds no weights, and so is small enough to copy to another machine.
"""

from __future__ import annotations

import argparse
import gzip
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tools.benchmarks.zoo_models import MODELS

# XLA cannot compile the plain step of this model.
COMPILED = [name for name in MODELS if name != "ragged-sparse"]
# An update is read as the change of a weight. A small update would lose most of its digits in that subtraction.
LEARNING_RATE = 1024.0


def _described(values: np.ndarray, role: str, scale: int = 1) -> dict[str, Any]:
    shape = [values.shape[0] * scale, *values.shape[1:]] if values.ndim else []
    spread = {name: float(getattr(values, name)()) for name in ("mean", "std", "min", "max")}
    return {"role": role, "shape": shape, "dtype": values.dtype.name, **spread}


def _program(model: Any, batch: Any, variables: Sequence[Any]) -> dict[str, Any]:
    """Return the step as StableHLO, with its arguments after the batch: numbers of variables, or captured tensors."""
    import tensorflow as tf

    @tf.function(jit_compile=True)
    def step(data: Any) -> None:
        model.train_step(data)
        # XLA returns only the variables that a step writes. With all of them written, results match arguments.
        for variable in variables:
            variable.assign_add(tf.zeros_like(variable))

    numbers = {id(variable.handle): number for number, variable in enumerate(variables)}
    captures = [
        numbers[id(each)] if each.dtype == tf.resource else {"object": each.numpy().tolist(), "dtype": each.dtype.name}
        for each in step.get_concrete_function(batch).captured_inputs
    ]
    text = step.experimental_get_compiler_ir(batch)(stage="stablehlo")
    # The compiler for GPUs refuses this op, which is not part of StableHLO. A conversion to the same type does as well.
    return {"stablehlo": text.replace(" = mhlo.copy ", " = stablehlo.convert "), "captures": captures}


def export(name: str, modes: Sequence[str], *, scale: int = 1, small: bool = False) -> dict[str, Any]:
    """Return what tools/gpu_run.py needs to measure one model."""
    import keras
    import tensorflow as tf

    from gradcheckpoint.hosts.keras import enable
    from gradcheckpoint.hosts.keras.comparison import least_precise_dtype

    keras.utils.set_random_seed(0)
    model, x, y, settings, size = MODELS[name](small)
    model.compile(keras.optimizers.SGD(LEARNING_RATE), auto_scale_loss=False, **{**settings, "jit_compile": True})
    model.optimizer.build(model.trainable_variables)
    batch = tf.nest.map_structure(lambda part: tf.repeat(part, scale, axis=0), (x, y))
    # Tracing builds the metrics.
    tf.function(model.train_step).get_concrete_function(batch)
    variables = [each.value for each in (*model.variables, *model.optimizer.variables, *model.metrics_variables)]
    variables = list({id(variable): variable for variable in variables}.values())
    trained = {id(variable.value) for variable in model.trainable_variables}

    programs = {"plain": _program(model, batch, variables)}
    for mode in modes:
        enable(model, memory=mode, device="gpu")
        programs[mode] = _program(model, batch, variables)
    rows, _, rest = size.partition(" ")
    return {
        "model": name,
        "size": f"{int(rows) * scale} {rest}",
        "precision": least_precise_dtype(model).name,
        "batch": [_described(part, "batch", scale) for part in tf.nest.flatten((x, y))],
        "variables": [_described(each.numpy(), "weight" if id(each) in trained else "state") for each in variables],
        "programs": programs,
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folder", type=Path, help="where to write one file for each model")
    add("--models", nargs="+", choices=COMPILED, default=COMPILED, metavar="MODEL", help=" ".join(COMPILED))
    add("--memory", nargs="+", default=["auto"], help="values of memory= (default: auto)")
    add("--scale", type=int, default=8, help="how many times the zoo's batch to take (default: 8)")
    add("--small", action="store_true", help="use the tests' small versions")
    arguments = parser.parse_args(argv)
    if arguments.scale < 1:
        parser.error(f"--scale must be at least 1, not {arguments.scale}")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.models:
        exported = export(name, arguments.memory, scale=arguments.scale, small=arguments.small)
        path = arguments.folder / f"{name}.json.gz"
        path.write_bytes(gzip.compress(json.dumps(exported).encode()))
        print(path, flush=True)


if __name__ == "__main__":
    main()
