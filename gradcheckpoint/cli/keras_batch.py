"""A random batch for a Keras model, sized by ``--batch`` and ``--shape``. Importing this loads TensorFlow."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradcheckpoint.cli.step_arguments import BATCH
from gradcheckpoint.errors import ConfigError
from gradcheckpoint.front.options import MOST_ELEMENTS
from gradcheckpoint.hosts.keras.comparison import blaming_the_model
from gradcheckpoint.quoting import show

Shape = tuple[int, ...]


def random_inputs(model: Any, batch: int | None, shapes: Mapping[str, Shape]) -> Any:
    """Return values in the structure of the model's inputs."""
    structure = _inputs(model, shapes)
    inputs = keras.tree.flatten(structure)
    names = [spec.name for spec in inputs]
    for name in shapes:
        if name not in names:
            raise ConfigError(f"--shape: the model has no input named {show(name)}; it has {', '.join(names)}")
    # Without --batch, the first size of a --shape or of an input with a fixed batch is the batch.
    stated = (shape[0] for shape in (*shapes.values(), *(spec.shape for spec in inputs)) if shape and shape[0])
    size = batch or next(stated, BATCH)
    random = np.random.default_rng(0)
    values = [_random_input(spec, _shape(spec, size, shapes.get(spec.name)), random) for spec in inputs]
    return keras.tree.pack_sequence_as(structure, values)


def random_targets(model: Any, x: Any, loss: Any) -> Any:
    """Return targets that ``loss`` accepts, in the structure of the model's outputs."""
    with blaming_the_model("the model does not run on inputs of these sizes"):
        structure = model(x)
    outputs = keras.tree.flatten(structure)
    random = np.random.default_rng(1)
    targets: list[np.ndarray] = []
    for output, its_loss in zip(outputs, _loss_of_each(model, structure, loss)):
        if not output.shape.is_fully_defined():
            raise ConfigError("the model has a ragged output, for which no random target can be made")
        shape = tuple(output.shape)
        if _takes_class_numbers(its_loss):
            targets.append(random.integers(shape[-1], size=shape[:-1], dtype=np.int32))
        else:
            targets.append(random.random(shape, np.float32))
    return keras.tree.pack_sequence_as(structure, targets)


def _inputs(model: Any, shapes: Mapping[str, Shape]) -> Any:
    if getattr(model, "inputs", None):
        return model.inputs[0] if isinstance(model, keras.Sequential) and len(model.inputs) == 1 else model.input
    if "x" not in shapes:
        raise ConfigError("the model does not record its inputs; give the size of one, batch first, as --shape x=8x128")
    return keras.Input(batch_shape=(None,) * len(shapes["x"]), name="x")


def _shape(spec: Any, batch: int, given: Shape | None) -> Shape:
    pattern = "x".join("N" if size is None else str(size) for size in spec.shape)
    if given is None:
        shape = (batch, *spec.shape[1:])[: len(spec.shape)]
        if None in shape:
            flag = f"--shape {spec.name}={'x'.join(str(size or 'N') for size in shape)}"
            raise ConfigError(f"the input {spec.name} has unknown dimensions; give {flag}, with a size for each N")
        source = f"a batch of {batch}"
    else:
        shape = given
        source = f"--shape {spec.name}={'x'.join(map(str, shape))}"
    if not tf.TensorShape(spec.shape).is_compatible_with(shape):
        raise ConfigError(f"{source} does not fit the input {spec.name}, which is {pattern} with the batch first")
    if 0 in shape:
        raise ConfigError(f"{source} has no elements")
    if shape and shape[0] != batch:
        raise ConfigError(f"{source} must start with the size of the batch, which is {batch}")
    if math.prod(shape) > MOST_ELEMENTS:
        raise ConfigError(f"{source} makes the input {spec.name} too large for any memory")
    return shape


def _random_input(spec: Any, shape: Shape, random: np.random.Generator) -> Any:
    dtype = tf.as_dtype(spec.dtype)
    values: np.ndarray = random.random(shape, np.float32)
    if dtype.is_integer or dtype.is_bool:
        # Ones followed by zeros are valid as ids of any vocabulary, as a padding mask, and as a padded sequence.
        values = np.flip(np.sort(np.atleast_1d(values < 0.75)), axis=-1).reshape(shape)
    elif not dtype.is_floating:
        raise ConfigError(f"the input {spec.name} is of type {dtype.name}; random data can only be numbers or booleans")
    tensor = tf.constant(values.astype(dtype.as_numpy_dtype))
    if spec.sparse:
        return tf.sparse.from_dense(tensor)
    return tf.RaggedTensor.from_tensor(tensor) if getattr(spec, "ragged", False) else tensor


def _loss_of_each(model: Any, outputs: Any, loss: Any) -> list[Any]:
    """Return a loss for each output. Keras takes one for all, one each in order, or a dict by key or by layer name."""
    count = len(keras.tree.flatten(outputs))
    if isinstance(loss, dict) and not any(map(keras.tree.is_nested, loss.values())):
        names = getattr(model, "output_names", [None] * count)
        paths = [path for path, _ in keras.tree.flatten_with_path(outputs)]
        return [loss.get(path[0] if path and path[0] in loss else name) for path, name in zip(paths, names)]
    losses = keras.tree.flatten(loss)
    return losses if len(losses) == count else losses[:1] * count


def _takes_class_numbers(loss: Any) -> bool:
    if loss is None:
        return False
    resolved = keras.losses.get(loss)
    return getattr(resolved, "__name__", type(resolved).__name__).lower().startswith("sparse")
