"""The interface of the ``memory_saving_gradients`` module (Salimans and Bulatov), on this engine.

Its users change one line::

    from gradcheckpoint.hosts import memory_saving_gradients
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from gradcheckpoint.errors import ConfigError
from gradcheckpoint.front import api
from gradcheckpoint.ops.facts import Kind, kind_of
from gradcheckpoint.tf import differentiate, private, walk

__all__ = ["gradients", "gradients_collection", "gradients_memory", "gradients_speed"]

_NONE_FOUND = {
    "collection": 'the graph\'s collection "checkpoints" holds no tensor that ys depend on. Add some with '
    'tf.compat.v1.add_to_collection("checkpoints", tensor)',
    "speed": "ys depend on no matrix product or convolution outside a loop. List the tensors to keep",
    "list": "none of the listed tensors is one that ys depend on. List tensors of the forward pass",
}


def gradients(
    ys: Any, xs: Any, grad_ys: Any = None, checkpoints: str | Sequence[tf.Tensor] = "collection", **kwargs: Any
) -> list[Any]:
    """Like ``tf.gradients``, whose other arguments it takes, but recompute all that is not a checkpoint.

    ``checkpoints`` is a list of tensors; ``"collection"``, the graph's collection ``"checkpoints"``; ``"speed"``, the
    results of matrix products and convolutions, and the skip connections around them; or ``"memory"``, the planner's
    choice for ``memory="auto"``.
    """
    if differentiate.is_nested():
        # A custom gradient has called tf.gradients, which is patched with this. The outer call rewrites those ops too.
        return private.plain_gradients(ys, xs, grad_ys, **kwargs)
    if tf.executing_eagerly():
        raise ConfigError("gradients() needs a graph, as tf.gradients does. Call it in a tf.Graph or a tf.function.")
    if isinstance(checkpoints, str) and checkpoints == "memory":
        return api.gradients(ys, xs, grad_ys, memory="auto", **kwargs)
    return api.gradients_from_checkpoints(ys, xs, grad_ys, _choose(ys, checkpoints), **kwargs)


def gradients_collection(ys: Any, xs: Any, grad_ys: Any = None, **kwargs: Any) -> list[Any]:
    """``gradients`` with ``checkpoints="collection"``, to patch over ``tf.gradients``."""
    return gradients(ys, xs, grad_ys, "collection", **kwargs)


def gradients_memory(ys: Any, xs: Any, grad_ys: Any = None, **kwargs: Any) -> list[Any]:
    """``gradients`` with ``checkpoints="memory"``, to patch over ``tf.gradients``."""
    return gradients(ys, xs, grad_ys, "memory", **kwargs)


def gradients_speed(ys: Any, xs: Any, grad_ys: Any = None, **kwargs: Any) -> list[Any]:
    """``gradients`` with ``checkpoints="speed"``, to patch over ``tf.gradients``."""
    return gradients(ys, xs, grad_ys, "speed", **kwargs)


def _choose(ys: Any, checkpoints: Any) -> list[tf.Tensor]:
    if isinstance(checkpoints, (list, tuple)):
        source = "list"
    elif isinstance(checkpoints, str) and checkpoints in ("collection", "speed"):
        source = checkpoints
    else:
        raise ConfigError(
            f'checkpoints must be "collection", "memory", "speed" or a list of tensors; got {checkpoints!r:.80}'
        )
    forward = walk.in_order(y.op for y in tf.nest.flatten(ys, expand_composites=True))
    if source == "speed":
        checkpoints = _costly_results(forward)
    elif source == "collection":
        checkpoints = forward[0].graph.get_collection("checkpoints") if forward else []
    # One collection serves every tower and the evaluation model, so tensors of other losses are no mistake.
    # Nor are those inside a loop, which is kept whole.
    usable = set(forward).difference(walk.frames(forward))
    chosen = []
    for tensor in tf.nest.flatten(checkpoints):
        if isinstance(tensor, tf.Variable):  # never recomputed anyway
            continue
        if not isinstance(tensor, tf.Tensor) or not hasattr(tensor, "op"):
            raise ConfigError(f"A checkpoint must be a tensor of the graph, but the {source} holds {tensor!r:.80}")
        if tensor.op in usable:
            chosen.append(tensor)
    if not chosen:
        raise ConfigError(f'There is no checkpoint: {_NONE_FOUND[source]}, or pass checkpoints="memory".')
    return chosen


def _costly_results(forward: Sequence[tf.Operation]) -> list[tf.Tensor]:
    """The results of the heavy ops among the ordered ``forward``, and each tensor that skips past one.

    Were a residual stream not kept, the last layer's would have to be recomputed from the first.
    """
    heavy_before: dict[tf.Operation, int] = {}  # on the path to each op that has the most, the op included
    found: list[tf.Tensor] = []
    for op in forward:
        counts = [heavy_before.get(tensor.op, 0) for tensor in op.inputs]
        most, heavy = max(counts, default=0), kind_of(op.type) is Kind.HEAVY
        heavy_before[op] = most + heavy
        found += op.outputs if heavy else [tensor for tensor, count in zip(op.inputs, counts) if 0 < count < most]
    return found
