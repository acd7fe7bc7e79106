"""Find the tensors and ops that a caller means, given as objects or by name."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from gradcheckpoint.errors import ConfigError
from gradcheckpoint.quoting import show


def element_of(graph: tf.Graph, item: Any, role: str) -> Any:
    """Return the tensor or op of ``graph`` that ``item`` is or names. ``role`` is the argument, for errors."""
    if hasattr(item, "deref"):
        item = item.deref()
    try:
        return graph.as_graph_element(item)
    except (KeyError, ValueError, TypeError) as error:
        if not isinstance(item, str):
            raise ConfigError(f"{role}: {show(item)} is not a tensor or an op of the loss's graph") from error
        close = difflib.get_close_matches(item, [op.name for op in graph.get_operations()[:20_000]], n=1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise ConfigError(f"{role}: the graph has no tensor or op named {show(item)}{hint}") from None


def tensor_of(graph: tf.Graph, item: Any, role: str) -> tf.Tensor:
    """Return the tensor that ``item`` is or names. An op stands for its only output."""
    element = element_of(graph, item, role)
    if not isinstance(element, tf.Operation):
        return element
    if not element.outputs and role == "loss":
        raise ConfigError(f"loss: {element.name} has no value. The loss comes first, and the train op second")
    if len(element.outputs) != 1:
        raise ConfigError(f"{role}: {element.name} has {len(element.outputs)} outputs; name one, as in 'name:0'")
    return element.outputs[0]


def sized_tensors(graph: tf.Graph, shapes: Iterable[tuple[Any, tuple[int, ...]]]) -> dict[str, tuple[int, ...]]:
    """Return the ``shapes=`` option keyed by tensor name, each shape checked against what the graph knows."""
    sized = {}
    for key, shape in shapes:
        tensor = tensor_of(graph, key, "shapes")
        if not tensor.shape.is_compatible_with(shape):
            raise ConfigError(f"shapes: {tensor.name} has the shape {tensor.shape}, which {shape} does not fit")
        sized[tensor.name] = shape
    return sized
