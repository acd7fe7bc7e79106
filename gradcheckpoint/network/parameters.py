"""A network's variables, and the noise and weight dropout on them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

import gradcheckpoint
from gradcheckpoint.network import values
from gradcheckpoint.network.initializers import Initializer
from gradcheckpoint.network.wiring import LayerSpec

# Far above the seeds that TensorFlow gives other random ops, which count the graph's ops.
_FIRST_OP_SEED = 2**30


def name_scope(path: str) -> Any:
    """The name scope of exactly ``path``, whatever scope is open."""
    return tf.compat.v1.get_default_graph().name_scope(f"{_graph_name(path)}/")


def _graph_name(path: str) -> str:
    # TensorFlow refuses a name that starts with an underscore.
    return f".{path}" if path.startswith("_") else path


@dataclass(frozen=True, eq=False)
class _Parameter:
    path: str
    variable: tf.Variable
    noise: Mapping[str, Any]


class Parameters:
    """Makes each variable once, and each noisy view of it once, however many layers use it."""

    def __init__(self, noise: Mapping[str, Any], training: tf.Tensor, *, scopes: bool) -> None:
        self.variables: dict[str, tf.Variable] = {}
        self.training = training
        self._noise = noise
        self._scopes = scopes
        self._op_seeds = itertools.count(_FIRST_OP_SEED)
        self._by_layer: dict[str, dict[str, _Parameter]] = {}
        self._views: dict[tuple[str, float, float], tf.Tensor] = {}

    def names(self, path: str) -> list[str]:
        return list(self._by_layer.get(path, ()))

    def variable(
        self, spec: LayerSpec, name: str, shape: Sequence[int], initializer: Initializer, *, trainable: bool
    ) -> tf.Variable:
        """The variable ``name`` of a layer: its own, or the one that it reuses."""
        parameter = self._reused(spec, name, shape)
        if parameter is None:
            path = f"{spec.path}/{name}"
            if path in self.variables:
                raise ValueError(f"it makes the parameter {name!r} twice")
            with name_scope(f"{path}/Initializer"):
                initial_value = initializer(shape)
            self.variables[path] = tf.Variable(initial_value, trainable=trainable, name=f"{_graph_name(path)}/")
            parameter = _Parameter(path, self.variables[path], self._noise)
        parameter = _Parameter(parameter.path, parameter.variable, {**parameter.noise, **spec.inherited.noise})
        self._by_layer.setdefault(spec.path, {})[name] = parameter
        return parameter.variable

    def noisy(self, spec: LayerSpec, name: str) -> tf.Tensor:
        """The value of a variable as the layer sees it: in training, after noise and then weight dropout."""
        parameter = self._by_layer[spec.path][name]
        stddev = parameter.noise.get("param_variational_noise", 0.0)
        rate = parameter.noise.get("param_dropout", 0.0)
        if parameter.variable.shape.rank < parameter.noise.get("param_dropout_min_ndim", 0):
            rate = 0.0
        key = (parameter.path, stddev, rate)
        if key not in self._views:
            with name_scope(parameter.path):
                value = tf.convert_to_tensor(parameter.variable)
            if stddev:
                with self._scope(f"{parameter.path}_variational_noise"):
                    value = self._in_training(
                        value, lambda w, seed: w + tf.random.normal(w.shape, 0, stddev, seed=seed)
                    )
            if rate:
                with self._scope(f"{parameter.path}_weight_dropout"):
                    value = self.dropout(value, rate)
            self._views[key] = value
        return self._views[key]

    def dropout(self, value: tf.Tensor, rate: float, noise_shape: Sequence[Any] | None = None) -> tf.Tensor:
        return self._in_training(value, lambda x, seed: tf.nn.dropout(x, rate, noise_shape, seed))

    def _in_training(self, value: tf.Tensor, draw: Callable[[tf.Tensor, int | None], tf.Tensor]) -> tf.Tensor:
        """``draw(value, op_seed)`` in training, and otherwise ``value``."""
        # In a seeded graph, TensorFlow numbers the random ops of each functional branch from zero, so that left to
        # itself it would draw the same numbers for every parameter.
        seed = None if value.graph.seed is None else next(self._op_seeds)
        result = tf.cond(self.training, lambda: draw(value, seed), lambda: value)
        result.set_shape(value.shape)
        return result

    @contextlib.contextmanager
    def _scope(self, name: str) -> Iterator[None]:
        with name_scope(name), gradcheckpoint.scope(name) if self._scopes else contextlib.nullcontext():
            yield

    def _reused(self, spec: LayerSpec, name: str, shape: Sequence[int]) -> _Parameter | None:
        reuse = spec.inherited.reuse
        owner = reuse.by_parameter.get(name, reuse.layer)
        if owner is None:
            if reuse.create_missing or name in reuse.by_parameter:
                return None
            raise ValueError(f"'reuse_params' does not say where {name!r} comes from; map it to None to make it")
        parameter = self._by_layer.get(owner, {}).get(name)
        if parameter is None:
            if reuse.create_missing and name not in reuse.by_parameter:
                return None
            raise ValueError(f"{owner!r} has no parameter {name!r} to reuse. {values.suggest(name, self.names(owner))}")
        if parameter.variable.shape.as_list() != list(shape):
            raise ValueError(f"it needs {name!r} of shape {tuple(shape)}, but {owner!r} has {parameter.variable.shape}")
        return parameter
