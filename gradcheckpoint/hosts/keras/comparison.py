"""Trains a Keras 3 model plain and under ``enable``, and measures both.

Both steps start from the same variables, which in Keras 3 include the state of dropout. The optimizer is SGD, whose
update is proportional to the gradient; Adam would turn the rounding of a gradient near zero into a full step.

Some models magnify rounding a great deal. So a third, plain step runs on an input that is off by one unit in the last
place (one *ulp*), and shows how large a difference rounding alone makes.
"""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradcheckpoint import measure
from gradcheckpoint.errors import ConfigError
from gradcheckpoint.hosts.keras.training import enable
from gradcheckpoint.ir.traversal import reach
from gradcheckpoint.quoting import one_line
from gradcheckpoint.report.comparison import Comparison, Cost, all_finite, one_ulp_off, relative_error

# An update is read as the change of a weight. A small update would lose most of its digits in that subtraction.
_LEARNING_RATE = 1024.0

# The changes of the variables, grouped by whether they are trainable and by dtype. Each group has its own scale, so
# that large gradients do not hide a wrong moving average or a wrong random state.
_Update = dict[tuple[bool, str], list[np.ndarray]]


def compare(
    model: Any,
    x: Any,
    y: Any,
    settings: Mapping[str, Any],
    *,
    memory: int | str,
    steps: int,
    timed: bool = True,
    progress: Callable[[str], None] = lambda message: None,
) -> Comparison:
    """Compare the steps on the batch ``x``, ``y``. The model is left compiled, enabled, and with its first weights.

    ``settings`` are arguments of ``model.compile``, such as the loss. Peaks and times are taken over ``steps`` steps.
    This needs ``measure.enable_statistics()`` to have run before TensorFlow was loaded.
    """
    if not model.trainable_weights:
        raise ConfigError("the model has no trainable weights, so there is no backward pass")
    # Loss scaling skips the first steps if they overflow, and there would be no update to compare.
    model.compile(keras.optimizers.SGD(0.0), auto_scale_loss=False, **settings)
    start = [variable.numpy() for variable in model.variables]
    x, y = tf.nest.map_structure(as_tensor, (x, y))

    progress("tracing the plain step")
    with blaming_the_model("the model does not train, even without checkpointing"):
        plain = _Trainer(model, y)
        expected = plain.update(x, start)
    if not all(all_finite(group) for group in expected.values()):
        raise ConfigError("without checkpointing too, the gradients are not finite")
    if not any(change.any() for (trainable, _), group in expected.items() if trainable for change in group):
        raise ConfigError("without checkpointing too, every gradient is zero, so there is nothing to compare")
    rounding = _error(plain.update(*_start_one_ulp_off(model, x, start)), expected)

    progress("tracing and rewriting the checkpointed step")
    enable(model, memory=memory)
    checkpointed = _Trainer(model, y)
    error = _error(checkpointed.update(x, start), expected)

    _assign(model, start)
    both = [lambda: plain.step(x), lambda: checkpointed.step(x)]
    progress("measuring memory")
    peaks = [measure.peak_bytes(step, repeats=steps) for step in both]
    seconds = [math.nan, math.nan]
    if timed:
        progress("measuring time")
        seconds = measure.step_seconds(both, repeats=steps)
    _assign(model, start)
    # An input at which rounding overflows must not excuse every difference.
    before, after = map(Cost, peaks, seconds)
    return Comparison(before, after, error, rounding if math.isfinite(rounding) else 0.0)


@contextlib.contextmanager
def blaming_the_model(problem: str) -> Iterator[None]:
    """Turn an error of Keras or TensorFlow about the user's model into a ``ConfigError`` of one line."""
    try:
        yield
    except (MemoryError, tf.errors.ResourceExhaustedError):
        raise
    except Exception as error:
        cause = one_line(re.sub(r"\x1b\[\d+m", "", str(error)))  # Keras sets parts of a message in bold.
        # The cause comes after a stack trace or a model's whole config, and before a list of details.
        cause = re.sub(r"^(Graph execution error:.* line \d+, in \S+|.* Exception encountered:) ", "", cause)
        cause = re.split(r" (?:Arguments received by|Full object config|\[\[)", cause)[0]
        raise ConfigError(f"{problem}: {cause or type(error).__name__:.400}") from error


class _Trainer:
    """The training step that a model has now. It stays usable after ``enable`` has given the model another."""

    def __init__(self, model: Any, y: Any) -> None:
        model.make_train_function()
        self._model, self._y, self._function = model, y, model.train_function

    def step(self, x: Any) -> None:
        self._model.train_function = self._function
        # The method of a KerasHub task would first preprocess the batch, which is already what the layers take.
        keras.Model.train_on_batch(self._model, x, self._y)

    def update(self, x: Any, start: Sequence[np.ndarray]) -> _Update:
        """Return what one step from the values ``start`` adds to the variables. Other steps do not move the weights."""
        _assign(self._model, start)
        self._model.optimizer.learning_rate = _LEARNING_RATE
        self.step(x)
        self._model.optimizer.learning_rate = 0.0
        update: _Update = {}
        for variable, before in zip(self._model.variables, start):
            change = np.subtract(variable.numpy(), before, dtype=np.promote_types(before.dtype, np.float32))
            update.setdefault((variable.trainable, variable.dtype), []).append(change)
        return update


def as_tensor(value: Any) -> Any:
    """Convert an array once, so that its copy does not count towards the peak of every step."""
    return tf.constant(value) if isinstance(value, np.ndarray) else value


def _assign(model: Any, values: Sequence[np.ndarray]) -> None:
    for variable, value in zip(model.variables, values):
        variable.assign(value)


def _error(actual: _Update, expected: _Update) -> float:
    return max(relative_error(actual[group], expected[group]) for group in expected)


def _start_one_ulp_off(model: Any, x: Any, start: Sequence[np.ndarray]) -> tuple[Any, Sequence[np.ndarray]]:
    """Return the input and the variables' values. The input is moved, or the weights are if it holds only integers."""
    moved = functools.partial(one_ulp_off, precision=least_precise_dtype(model), random=np.random.default_rng(0))

    def moved_tensor(tensor: Any) -> Any:
        return tf.constant(moved(tensor.numpy())) if tensor.dtype.is_floating else tensor

    if any(tensor.dtype.is_floating for tensor in tf.nest.flatten(x, expand_composites=True)):
        return tf.nest.map_structure(moved_tensor, x, expand_composites=True), start
    return x, [moved(value) if variable.trainable else value for variable, value in zip(model.variables, start)]


def least_precise_dtype(model: Any) -> np.dtype:
    """Return the narrowest float type that a layer of the model computes in."""
    layers = reach([model], lambda layer: getattr(layer, "layers", ()))
    dtypes = (tf.as_dtype(layer.compute_dtype) for layer in layers)
    floats = (np.dtype(dtype.as_numpy_dtype) for dtype in dtypes if dtype.is_floating)
    return min(floats, key=lambda dtype: dtype.itemsize, default=np.dtype(np.float32))
