"""A gradient of our own from some tensors to others, for ``tf.gradients`` and for tapes alike.

``tf.custom_gradient`` will not do: it misses closed-over tensors, makes sparse gradients dense, turns a missing
gradient into zeros, rejects reference variables, and keeps every graph that it is used in alive.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Optional

import tensorflow as tf

from gradcheckpoint.errors import GradientError
from gradcheckpoint.graph import private_tape

# Takes a gradient or None for each result, and which sources a tape watches (None when tf.gradients is asking).
# Gives a gradient or None for each source.
Backward = Callable[[list[Any], Optional[list[bool]]], Sequence[Any]]


def link(results: Sequence[tf.Tensor], sources: Sequence[tf.Tensor], backward: Backward) -> list[tf.Tensor]:
    """Aliases of ``results`` whose gradients go to ``sources`` through ``backward``, and not to ``results``.

    A graph that is saved and loaded again loses the link, and has the plain gradients of ``results``.
    """
    count = len(results)
    if count == 1:
        return _link(results, sources, backward)

    # TensorFlow hands a gradient function zeros for the results that nothing reads. A link of its own on each result
    # tells those from real gradients.
    arrived: set[int] = set()

    def without_zeros(gradients: list[Any], watched: list[bool] | None) -> Sequence[Any]:
        real = [gradient if index in arrived else None for index, gradient in enumerate(gradients)]
        arrived.clear()
        return backward(real, watched)

    def noting(index: int) -> Backward:
        def note(gradients: list[Any], watched: list[bool] | None) -> Sequence[Any]:
            arrived.add(index)
            return gradients

        return note

    joined = _link(results, sources, without_zeros)
    return [_link([result], [result], noting(index))[0] for index, result in enumerate(joined)]


def _link(results: Sequence[tf.Tensor], sources: Sequence[tf.Tensor], backward: Backward) -> list[tf.Tensor]:
    count = len(results)
    with private_tape.stop_recording():
        if tf.executing_eagerly():
            aliases = [tf.identity(result) for result in results]
        else:
            op = tf.identity_n([*results, *sources], name="checkpoint")[0].op
            aliases = list(op.outputs[:count])
            private_tape.mark_read_only(op)
            private_tape.set_gradient(op, lambda _, *grads: [*[None] * count, *backward(list(grads[:count]), None)])
            # The aliases of the sources get zero gradients. Switch/Merge loops need a handle's type for that, while in
            # a functional loop a handle with a type is an error.
            for tensor, alias in zip(op.inputs, aliases if op.graph.building_function else op.outputs):
                private_tape.copy_handle_data(tensor, alias)
                alias.set_shape(tensor.shape)
    watched = [private_tape.is_watched(source) for source in sources]
    private_tape.record_operation(
        "Checkpoint", aliases, list(sources), lambda *grads: list(backward(list(grads), watched)), _refuse_forward_mode
    )
    return aliases


def _refuse_forward_mode(*tangents: Any) -> Any:
    raise GradientError(
        "A recomputed function cannot run under tf.autodiff.ForwardAccumulator. Call the plain function there: forward "
        "mode keeps no tensors anyway."
    )
