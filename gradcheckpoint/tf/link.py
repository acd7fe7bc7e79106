"""A gradient of our own from some tensors to others, for ``tf.gradients`` and for tapes alike.

``tf.custom_gradient`` will not do: it misses closed-over tensors, makes sparse gradients dense, turns a missing
gradient into zeros, rejects reference variables, and keeps every graph that it is used in alive.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Optional

import tensorflow as tf

from gradcheckpoint.errors import GradientError
from gradcheckpoint.tf import private, private_tape

# Takes a gradient or None for each result, and which sources a tape watches (None when tf.gradients is asking).
# Gives a gradient or None for each source.
Backward = Callable[[list[Any], Optional[list[bool]]], Sequence[Any]]
_MARK = "_gradcheckpoint_is_link"


def link(results: Sequence[tf.Tensor], sources: Sequence[tf.Tensor], backward: Backward) -> list[tf.Tensor]:
    """Return aliases of ``results`` whose gradients go through ``backward`` to ``sources``, which may include them.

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


def is_link(op: tf.Operation) -> bool:
    """Return whether ``link`` made this op. Each of its outputs is the input with the same number."""
    return hasattr(op, _MARK)


def _link(results: Sequence[tf.Tensor], sources: Sequence[tf.Tensor], backward: Backward) -> list[tf.Tensor]:
    with private_tape.stop_recording():
        aliases = [tf.identity(x) for x in results] if tf.executing_eagerly() else _in_graph(results, sources, backward)
    watched = [private_tape.is_watched(source) for source in sources]
    is_alias = [id(source) for source in sources] == [id(result) for result in results] and not tf.executing_eagerly()
    private_tape.record_operation(
        "Checkpoint",
        aliases,
        list(sources),
        lambda *gradients: list(backward(list(gradients), watched)),
        (lambda *tangents: list(tangents)) if is_alias else _refuse_forward_mode,
    )
    return aliases


def _in_graph(results: Sequence[tf.Tensor], sources: Sequence[tf.Tensor], backward: Backward) -> list[tf.Tensor]:
    count = len(results)
    slots = {id(result): slot for slot, result in enumerate(results)}
    inputs = [*results, *(source for source in sources if id(source) not in slots)]
    others = iter(range(count, len(inputs)))
    places = [slots[id(source)] if id(source) in slots else next(others) for source in sources]

    def gradient(op: tf.Operation, *upstream: Any) -> list[Any]:
        found = dict(zip(places, backward(list(upstream[:count]), None)))
        return [found.get(slot) for slot in range(len(upstream))]

    op = tf.identity_n(inputs, name="checkpoint")[0].op
    setattr(op, _MARK, True)
    private_tape.mark_read_only(op)
    private_tape.set_gradient(op, gradient)
    # The aliases of the sources get zero gradients. Switch/Merge loops need a handle's type for that, while in a
    # functional loop a handle with a type is an error.
    for tensor, alias in zip(op.inputs, op.outputs[:count] if op.graph.building_function else op.outputs):
        private.copy_handle_data(tensor, alias)
        alias.set_shape(tensor.shape)
    return list(op.outputs[:count])


def _refuse_forward_mode(*tangents: Any) -> Any:
    raise GradientError(
        "A recomputed function cannot run under tf.autodiff.ForwardAccumulator. Call the plain function there: forward "
        "mode keeps no tensors anyway."
    )
