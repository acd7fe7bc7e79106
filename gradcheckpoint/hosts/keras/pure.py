"""A layer's call as a function without side effects, which any backend can call twice."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable
from typing import Any

import keras

from gradcheckpoint.hosts.keras import private


class _Scope(keras.StatelessScope):
    """Holds back updates and losses, and notes the variables involved, tracked by the layer or not."""

    def __init__(self, values: dict[int, Any], assigned: set[int] | None) -> None:
        """``assigned`` has the ids of the variables assigned so far, or is None where plain Keras is stateless too."""
        super().__init__(collect_losses=True)
        self.state_mapping = dict(values)
        self.assigned = None if assigned is None else set(assigned)
        self.read: dict[int, keras.Variable] = {}
        self.updated: dict[int, keras.Variable] = {}

    def get_current_value(self, variable: keras.Variable) -> Any:
        self.read[id(variable)] = variable
        value = super().get_current_value(variable)
        if id(variable) in (self.assigned or ()) and keras.backend.is_float_dtype(variable.dtype):
            # An assignment ends the gradient of what was assigned. That of a later read goes to the variable.
            stored = keras.ops.convert_to_tensor(private.stored_value(variable))
            finite = keras.ops.where(keras.ops.isfinite(stored), stored, keras.ops.zeros_like(stored))
            return keras.ops.stop_gradient(value) + (finite - keras.ops.stop_gradient(finite))
        return value

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        self.updated[id(update[0])] = update[0]
        if self.assigned is not None:
            self.assigned.add(id(update[0]))
        super().add_update(update)


class PureCall:
    """Calling this gives a flat list of tensors: the results, their masks, the updates and the losses.

    ``finish`` takes that list, applies the updates and the losses once, and gives what the layer returned.
    """

    def __init__(self, layer: keras.Layer, call: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.__qualname__ = f"the layer {layer.name!r}"
        self._layer, self._call = layer, call
        self._arguments = _copy_containers((args, kwargs))
        self.inputs = _tensors(self._arguments)
        # Some layers take the masks off their inputs.
        self._input_masks = [private.get_mask(tensor) for tensor in self.inputs]
        self._settings = private.settings()
        outer = private.current_stateless_scope()
        # What variables stand for, by id. One that is missing here stands for itself.
        self.values: dict[int, Any] = {} if outer is None else dict(outer.state_mapping)
        self._assigned: set[int] | None = set() if outer is None and keras.backend.backend() != "jax" else None
        if isinstance(outer, _Scope):
            self._assigned = copy.copy(outer.assigned)
        self.was_called = False
        self.read: list[keras.Variable] = []
        self.updated: list[keras.Variable] = []
        self._loss_owners: list[keras.Layer] = []
        self._layout: Any = None

    def __call__(self, *inputs: Any) -> list[Any]:
        """``inputs`` is ignored. It is there for a backend that wants to see them."""
        for tensor, mask in zip(self.inputs, self._input_masks):
            if private.get_mask(tensor) is not mask:
                private.set_mask(tensor, mask)
        args, kwargs = _copy_containers(self._arguments)
        with private.with_settings(self._settings) if self.was_called else contextlib.nullcontext():
            with _Scope(self.values, self._assigned) as scope:
                result = self._call(*args, **kwargs)
        owners = [private.disown_loss(self._layer, loss) for loss in scope.losses]

        results = _tensors(result)
        masks = [private.get_mask(tensor) for tensor in results]
        updates = [scope.state_mapping[key] for key in scope.updated]
        parts = (result, masks, updates, scope.losses)
        if not self.was_called:
            self.was_called = True
            self.read, self.updated = list(scope.read.values()), list(scope.updated.values())
            self._loss_owners = owners
            self._layout = _map(lambda value: _TENSOR if _is_tensor(value) else value, parts)
        return _tensors(parts)

    def finish(self, tensors: Iterable[Any]) -> Any:
        remaining = iter(tensors)
        result, masks, updates, losses = _map(
            lambda value: next(remaining) if value is _TENSOR else value, self._layout
        )
        for tensor, mask in zip(_tensors(result), masks):
            if mask is not None:
                private.set_mask(tensor, mask)
        for variable, value in zip(self.updated, updates):
            variable.assign(value)
        for owner, loss in zip(self._loss_owners, losses):
            owner.add_loss(loss)
        return result


_TENSOR = object()


def _is_tensor(value: Any) -> bool:
    return keras.ops.is_tensor(value) and not isinstance(value, keras.Variable)


def _map(function: Callable[[Any], Any], structure: Any) -> Any:
    return keras.tree.map_structure(function, structure)


def _copy_containers(structure: Any) -> Any:
    return _map(lambda value: value, structure)


def _tensors(structure: Any) -> list[Any]:
    return [value for value in keras.tree.flatten(structure) if _is_tensor(value)]
