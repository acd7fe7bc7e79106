"""TensorFlow's private API for standing between eager code and the ops that it runs. Each hook is for this thread."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, core, function
from tensorflow.python.ops import custom_gradient, nn_ops

from gradcheckpoint.tf import patches

Run = Callable[[list[tf.Tensor]], list[tf.Tensor]]
Block = contextlib.AbstractContextManager[None]


@contextlib.contextmanager
def running_ops(wrapper: Callable[[Run, str, list[tf.Tensor], dict[str, Any]], list[tf.Tensor]]) -> Iterator[None]:
    """Send each op through ``wrapper(run, type, inputs, attributes)``. The tapes record the outputs that it returns."""

    def decline(*arguments: Any, **keywords: Any) -> Any:
        # The fast path reads variables and records gradients on its own. Every op has a slower one in Python.
        raise core._FallbackException

    def execute(proceed: Any, handle: Any, device: Any, op_type: Any, inputs: Any, attrs: Any, count: int) -> Any:
        def run(given: list[tf.Tensor]) -> list[tf.Tensor]:
            return list(proceed(handle, device, op_type, given, attrs, count) or ())

        named = dict(zip(attrs[::2], attrs[1::2])) if attrs else {}
        return wrapper(run, tf.compat.as_str(op_type), list(inputs), named)

    with patches.here(pywrap_tfe, "TFE_Py_FastPathExecute", decline):
        with patches.here(pywrap_tfe, "TFE_Py_Execute", execute):
            yield


def calling_functions(wrapper: Callable[[Callable[[Any], Any], Any, list[tf.Tensor]], Any]) -> Block:
    """Send each call of a traced function through ``wrapper(call, function, inputs)``.

    ``call`` takes the function to call. The inputs include what the function has captured.
    """

    def call_flat(proceed: Any, called: Any, arguments: Any, captured_inputs: Any) -> Any:
        if not tf.executing_eagerly():
            return proceed(called, arguments, captured_inputs)
        inputs = [x.handle if isinstance(x, tf.Variable) else x for x in (*arguments, *captured_inputs)]
        return wrapper(lambda chosen: proceed(chosen, arguments, captured_inputs), called, inputs)

    return patches.here(function.ConcreteFunction, "_call_flat", call_flat)


def noting_custom_gradients(note: Callable[[Any, Any, Callable[..., Any]], None]) -> Block:
    """Call ``note(arguments, result, gradient function)`` after each call of a ``tf.custom_gradient``."""

    def decorated(proceed: Any, forward: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        gradients = []

        @functools.wraps(forward)
        def noting(*arguments: Any, **keywords: Any) -> Any:
            result, gradient = forward(*arguments, **keywords)
            gradients.append(gradient)
            return result, gradient

        result = proceed(noting, arguments, keywords)
        note((arguments, keywords), result, gradients[0])
        return result

    return patches.here(custom_gradient, "_eager_mode_decorator", decorated)


def around_dropout(block: Callable[[Any], Block]) -> Block:
    """Draw the numbers of each ``tf.nn.dropout`` inside ``block(rate)``. It only asks if each is at least the rate."""

    def dropout(proceed: Any, *, rate: Any, uniform_sampler: Any, default_name: str, **keywords: Any) -> Any:
        def sample(**arguments: Any) -> tf.Tensor:
            with block(rate) if default_name == "dropout" else contextlib.nullcontext():
                return uniform_sampler(**arguments)

        return proceed(rate=rate, uniform_sampler=sample, default_name=default_name, **keywords)

    return patches.here(nn_ops, "_dropout", dropout)


def taking_no_seeds() -> Block:
    """Leave the sequence of seeds as it is. Under a global seed, each random op would take the next one from it."""
    return patches.here(context, "internal_operation_seed", lambda proceed: 0)


def alias(tensor: tf.Tensor) -> tf.Tensor:
    """Return another tensor with the same buffer, without running an op."""
    twin = tensor._copy_to_device(tensor.backing_device)
    twin._handle_data = tensor._handle_data
    return twin
