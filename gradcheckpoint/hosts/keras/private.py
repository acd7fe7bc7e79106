"""Keras's private API, as ``recompute`` needs it."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import keras

from gradcheckpoint.errors import ConfigError


class _KerasTooOldError(ConfigError, ImportError):
    """Programs that can do without ``recompute`` catch either kind."""


if tuple(map(int, keras.__version__.split(".")[:2])) < (3, 6):
    raise _KerasTooOldError(
        f"hosts.keras.recompute needs Keras 3.6 or later, not {keras.__version__}. Upgrade with "
        "pip install 'keras>=3.6', which on TensorFlow needs version 2.16 or later. Or, on TensorFlow, wrap a layer's "
        "call in gradcheckpoint.recompute_grad."
    )

from keras.src import backend, layers  # noqa: E402
from keras.src.backend.common import global_state, masking, stateless_scope, symbolic_scope  # noqa: E402

Layer = layers.Layer  # Some libraries put a subclass of their own in the place of keras.Layer.
current_stateless_scope = stateless_scope.get_stateless_scope
get_mask = masking.get_keras_mask
in_symbolic_scope = symbolic_scope.in_symbolic_scope
run_on_shapes = backend.compute_output_spec
set_mask = masking.set_keras_mask

# What a layer's call learns from its callers. It is gone by the backward pass, which may also be on another thread.
_CALL_CONTEXT = "current_call_ctx"
_SETTINGS = (_CALL_CONTEXT, "autocast_scope", "distribution", "flash_attention", "torch_device")


def settings() -> dict[str, Any]:
    found = {name: global_state.get_global_attribute(name) for name in _SETTINGS}
    return {**found, _CALL_CONTEXT: copy.copy(found[_CALL_CONTEXT])}


@contextlib.contextmanager
def with_settings(saved: dict[str, Any]) -> Iterator[None]:
    before = {name: global_state.get_global_attribute(name) for name in saved}
    try:
        for name, value in saved.items():
            global_state.set_global_attribute(name, copy.copy(value) if name == _CALL_CONTEXT else value)
        yield
    finally:
        for name, value in before.items():
            global_state.set_global_attribute(name, value)


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """``layer``, and every layer inside it."""
    return list(layer._flatten_layers())


def disown_loss(layer: keras.Layer, loss: Any) -> keras.Layer:
    """Undo the ``add_loss`` that was called in a stateless scope, and give the layer that it was called on."""
    for owner in sublayers(layer):
        if id(loss) in owner._loss_ids:
            owner._loss_ids.discard(id(loss))
            return owner
    return layer


def stored_value(variable: keras.Variable) -> Any:
    """The backend's own variable or array, past any scope."""
    return variable._value
