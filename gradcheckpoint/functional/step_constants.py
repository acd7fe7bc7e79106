"""The gradient of the step of a ``scan`` makes its own axes, sizes and shifts.

The step is a call in a loop. So what its gradient reads of it goes on a stack, and XLA would no longer know a constant.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence

import tensorflow as tf

from gradcheckpoint.functional.trace import aliases
from gradcheckpoint.tf import private_backward, private_tape

SMALL = 1024  # A constant of up to this many elements is made anew in another function.
steps: weakref.WeakSet[tf.Graph] = weakref.WeakSet()


def remade(targets: Sequence[tf.Tensor]) -> contextlib.AbstractContextManager[None]:
    """Wrap the making of the backward function for ``targets``. Nothing changes unless they are a step's results."""
    step = next((target.graph for target in targets if target.graph in steps), None)
    if step is None:
        return contextlib.nullcontext()
    steps.add(tf.compat.v1.get_default_graph())  # The backward function is a call in a loop too.

    def remake(tensor: tf.Tensor) -> tf.Tensor:
        if private_tape.is_eager(tensor) or tensor.graph is not step or not tensor.dtype.is_integer:
            return tensor
        if not tensor.shape.is_fully_defined() or tensor.shape.num_elements() > SMALL:
            return tensor
        value = tf.get_static_value(aliases(tensor)[-1])
        return tensor if value is None else tf.constant(value, tensor.dtype)

    def make_op(make: Callable[..., tf.Operation], op_type: str, inputs: list[tf.Tensor]) -> tf.Operation:
        # oneDNN's batch norm gradient has results that are declared empty but are not, and no stack takes those.
        if op_type == "ZerosLike" and inputs[0].shape.num_elements() == 0:
            inputs = [tf.zeros(inputs[0].shape, inputs[0].dtype)]
        return make([remake(tensor) for tensor in inputs])

    return private_backward.making_ops(tf.compat.v1.get_default_graph(), make_op)
