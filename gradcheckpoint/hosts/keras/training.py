"""``enable``: the engine for the training step of a Keras model on TensorFlow."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from gradcheckpoint.errors import ConfigError
from gradcheckpoint.front.options import parse_options
from gradcheckpoint.front.tracing import Rewriter
from gradcheckpoint.report import Report


def enable(
    model: Any,
    *,
    memory: Any = None,
    scopes: Any = None,
    shapes: Any = None,
    keep: Any = None,
    device: Any = None,
    chunk: bool = True,
) -> list[Report]:
    """Make ``model.fit`` and ``model.train_on_batch`` recompute activations instead of keeping them.

    Call it before or after ``compile``; a second call replaces the options. Only this object changes: nothing is saved
    with the model. Returns a list that gains a report each time Keras traces the training step.

    Args:
        model: A Keras model on the TensorFlow backend. Its ``train_step`` may be its own.
        memory: As for ``gradcheckpoint.rewrite``.
        scopes: As for ``gradcheckpoint.rewrite``. An op's name starts with those of its model and its layer.
        shapes: The sizes of one replica's batch, keyed by ``"x"``, ``"y"`` and ``"sample_weight"``, or for a part of
            one, as in ``"x/ids"`` or ``"x/0"``. They are needed only where Keras traces a step of unknown size.
        keep: The names of tensors that are never recomputed.
        device: As for ``gradcheckpoint.rewrite``.
        chunk: As for ``gradcheckpoint.rewrite``.
    """
    if not hasattr(model, "train_step") or isinstance(model, type):
        raise ConfigError(f"enable takes a Keras model; got {model!r:.80}. For one layer, use recompute")
    if not isinstance(model, tf.__internal__.tracking.Trackable):
        raise ConfigError(
            "enable rewrites a TensorFlow graph, but this model is on another backend; "
            "use gradcheckpoint.hosts.keras.recompute on its layers"
        )
    reports: list[Report] = []
    rewriter = Rewriter(parse_options(memory, scopes, shapes, keep, device, chunk), reports.append)
    step = getattr(model.train_step, "_gradcheckpoint_plain", model.train_step)
    wrapped = rewriter.wrap(step, _inputs)
    wrapped._gradcheckpoint_plain = step
    model.train_step = wrapped
    model.train_function = None  # Keras makes it again
    return reports


def _inputs(data: Any, *_: Any, **__: Any) -> dict[str, tf.Tensor]:
    """Name the tensors of a batch."""
    parts = dict(zip(("x", "y", "sample_weight"), data if isinstance(data, (tuple, list)) else (data,)))
    leaves = zip(tf.__internal__.nest.yield_flat_paths(parts), tf.nest.flatten(parts))
    named = {}
    for path, leaf in leaves:
        name = "/".join(map(str, path))
        if isinstance(leaf, tf.Tensor):
            named[name] = leaf
        elif isinstance(leaf, tf.RaggedTensor):
            named[f"{name}/values"] = leaf.flat_values
        elif isinstance(leaf, tf.SparseTensor):
            named.update({f"{name}/values": leaf.values, f"{name}/indices": leaf.indices})
    return named
