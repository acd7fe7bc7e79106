"""``recompute``: a layer that keeps its inputs for the backward pass, and nothing that it computes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import keras

from gradcheckpoint.errors import ConfigError
from gradcheckpoint.hosts.keras import private
from gradcheckpoint.hosts.keras.backends import BACKENDS
from gradcheckpoint.hosts.keras.pure import PureCall

T = TypeVar("T")

_MARK = "_gradcheckpoint_recomputes"
_TRIED = "_gradcheckpoint_tried"


def recompute(target: T) -> T:
    """Have the backward pass run a layer again, in place of keeping its intermediate tensors.

    Dropout draws the same mask again. Batch norm, metrics and ``add_loss`` take effect once.

    Args:
        target: A layer or model, which is changed in place and returned. Or, as a decorator, the ``call`` method of a
            layer class.
    """
    if keras.backend.backend() not in BACKENDS:
        raise ConfigError(f"recompute works on the backends {', '.join(BACKENDS)}, not {keras.backend.backend()}.")
    if isinstance(target, private.Layer):
        if not hasattr(target.call, _MARK):
            target.call = _recomputing(target.call, target)
        return target
    if not inspect.isfunction(target):
        raise ConfigError(f"recompute takes a Keras layer, or decorates the call method of one, not {target!r}.")
    return target if hasattr(target, _MARK) else _recomputing(target, None)


def _recomputing(call: Any, layer: keras.Layer | None) -> Any:
    @functools.wraps(call)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if layer is not None:
            return _run(layer, call, args, kwargs)
        if not args or not isinstance(args[0], private.Layer):
            raise ConfigError(f"recompute decorates a method of a Keras layer, and {call.__qualname__} is not one.")
        return _run(args[0], functools.partial(call, args[0]), args[1:], kwargs)

    setattr(wrapper, _MARK, True)
    wrapper.autograph_info__ = None  # type: ignore[attr-defined]  # Tells AutoGraph to leave it alone.
    return wrapper


def _run(layer: keras.Layer, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    values = keras.tree.flatten((args, kwargs))
    if private.in_symbolic_scope() or any(isinstance(value, keras.KerasTensor) for value in values):
        return call(*args, **kwargs)
    _build_sublayers(layer, call, args, kwargs)
    pure = PureCall(layer, call, args, kwargs)
    return pure.finish(BACKENDS[keras.backend.backend()](pure))


def _build_sublayers(layer: keras.Layer, call: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """Weights cannot be made in a call that holds back its side effects, so make them in a run on shapes alone."""

    def unbuilt() -> int:
        return sum(not sublayer.built for sublayer in private.sublayers(layer)[1:])

    # A sublayer that this call does not use stays unbuilt. One try for each value of `training` is enough.
    attempt = (unbuilt(), repr(kwargs.get("training")))
    tried = vars(layer).setdefault(_TRIED, set())
    if not attempt[0] or attempt in tried:
        return
    with private.with_settings(private.settings()):
        symbolic_args, symbolic_kwargs = keras.tree.map_structure(_symbolic, (args, kwargs))
        private.run_on_shapes(call, *symbolic_args, **symbolic_kwargs)
    tried.add((unbuilt(), attempt[1]))


def _symbolic(value: Any) -> Any:
    if not keras.ops.is_tensor(value):
        return value
    return keras.KerasTensor(tuple(value.shape), keras.backend.standardize_dtype(value.dtype))
