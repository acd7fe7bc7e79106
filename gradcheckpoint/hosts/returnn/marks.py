"""The ways in which a RETURNN config marks what to recompute, each turned into one of our scopes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import returnn.tf.frontend_layers as rfl
from returnn.tf.frontend_layers._backend import ReturnnLayersBackend
from returnn.tf.frontend_low_level import TFBackend
from returnn.tf.layers.base import LayerBase
from returnn.tf.network import TFNetwork
from returnn.tf.util import gradient_checkpoint

from gradcheckpoint.errors import ConfigError
from gradcheckpoint.front import scopes
from gradcheckpoint.quoting import show

KEY = "gradient_checkpoint"

_layer_creation_scope = TFNetwork.layer_creation_scope
_initialize_layer = LayerBase.__init__
_numbers = itertools.count(1)
_are_followed = True


class _ScopeName(str):
    """Stands in place of ``True`` on the layers that one ``rf.gradient_checkpoint_scope`` has made."""


@contextlib.contextmanager
def ignored() -> Iterator[None]:
    """Let a config's marks have no effect, as in the graph that a checkpointed one is compared with."""
    global _are_followed
    _are_followed = False
    try:
        yield
    finally:
        _are_followed = True


def _scope(*arguments: Any, **keywords: Any) -> Any:
    return scopes.scope(*arguments, **keywords) if _are_followed else contextlib.nullcontext()


def _exclude_scope() -> Any:
    return scopes.exclude_scope() if _are_followed else contextlib.nullcontext()


@functools.wraps(_initialize_layer)
def _initialize_marked_layer(layer: LayerBase, *arguments: Any, **options: Any) -> None:
    layer._gradient_checkpoint = options.pop(KEY, None)
    _initialize_layer(layer, *arguments, **options)


# RETURNN reads the options of a layer from this, and does not follow a wrapper.
_initialize_marked_layer.__signature__ = inspect.signature(_initialize_layer)  # type: ignore[attr-defined]


@contextlib.contextmanager
def _marked_creation_scope(self: TFNetwork, *arguments: Any, **options: Any) -> Iterator[None]:
    with _layer_creation_scope(self, *arguments, **options):
        with _scope_of_layer(options.get("network", self), options.get("name", ""), options.get(KEY)):
            yield


def _scope_of_layer(network: TFNetwork, name: str, own: Any) -> Any:
    """The outermost marked subnetwork is the scope, and the innermost mark says whether the layer is in it."""
    chain = [(network.get_absolute_name_prefix() + name, own)]
    while network.parent_layer is not None:
        parent = network.parent_layer
        chain.append((parent.get_absolute_name(), getattr(parent, "_gradient_checkpoint", None)))
        network = parent.network
    marked = [(path, mark) for path, mark in chain if mark is not None]
    for path, mark in marked:
        if not isinstance(mark, (bool, _ScopeName)):
            raise ConfigError(f"layer {path!r}: {KEY!r} must be True or False, not {show(mark)}")
    if not marked or not _are_followed:
        return contextlib.nullcontext()
    if not marked[0][1]:
        return scopes.exclude_scope()
    # RETURNN makes a subnetwork's layers one by one as they are needed, with other layers between them.
    return scopes.resumed_scope([path if mark is True else mark for path, mark in marked if mark][-1])


@contextlib.contextmanager
def _scope_in_net_dict() -> Iterator[None]:
    """On this backend the frontend writes layer dicts, and the ops are made later."""
    root = rfl.Layer.top().root
    before = set(_layers_under(root))
    yield
    name = _ScopeName(f"gradient_checkpoint_scope_{next(_numbers)}")
    for layer in _layers_under(root):
        if layer not in before:
            layer.layer_dict.setdefault(KEY, name)


def _layers_under(root: rfl.Layer) -> list[rfl.Layer]:
    found = [root]
    for layer in found:
        found += layer.children.values()
    return [layer for layer in found if layer.layer_dict]


PATCHES = [
    (gradient_checkpoint, "gradient_checkpoint_scope", _scope),
    (gradient_checkpoint, "gradient_checkpoint_exclude_scope", _exclude_scope),
    (gradient_checkpoint, "prepare_gradient_checkpointing", lambda: None),
    (LayerBase, "__init__", _initialize_marked_layer),
    (TFNetwork, "layer_creation_scope", _marked_creation_scope),
    (ReturnnLayersBackend, "gradient_checkpoint_scope", staticmethod(_scope_in_net_dict)),
    (TFBackend, "gradient_checkpoint_scope", staticmethod(_scope)),
]
