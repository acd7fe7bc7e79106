"""Builds the graph of a config."""

from __future__ import annotations

import contextlib
import itertools
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

import gradcheckpoint
from gradcheckpoint.errors import ConfigError
from gradcheckpoint.front.options import MOST_ELEMENTS
from gradcheckpoint.network import values
from gradcheckpoint.network.config import Config, Input, Source, load
from gradcheckpoint.network.frames import Frames, TimeAxis
from gradcheckpoint.network.layer import build_layer
from gradcheckpoint.network.losses import summed_loss
from gradcheckpoint.network.parameters import Parameters, name_scope
from gradcheckpoint.network.wiring import INPUT_PREFIX, LayerSpec


@dataclass(frozen=True, eq=False)
class Network:
    """The forward graph of a config, with its scopes marked. Nothing is recomputed until it is rewritten."""

    graph: tf.Graph
    inputs: Mapping[str, Frames]  # The placeholders of the keys of ``extern_data`` that are used.
    training: tf.Tensor
    layers: Mapping[str, Frames]  # Outputs, by path.
    variables: Mapping[str, tf.Variable]  # By path: "block/ff/W".
    loss: tf.Tensor | None
    updates: tuple[tf.Operation, ...]  # What a training step runs besides the optimizer: batch norm's averages.
    options: Mapping[str, Any]  # Keyword arguments for ``gradcheckpoint.rewrite``.

    def minimize(self, optimizer: tf.compat.v1.train.Optimizer) -> tf.Operation:
        """A plain training step: the optimizer's update and ``updates``."""
        if isinstance(optimizer, type) or not hasattr(optimizer, "compute_gradients"):
            example = "tf.compat.v1.train.AdamOptimizer()"
            raise ConfigError(f"minimize takes a v1 optimizer, such as {example}, not {values.show(optimizer)}")
        if self.loss is None:
            raise ConfigError("no layer has a 'loss', so there is nothing to train")
        with self.graph.as_default():
            variables = [variable for variable in self.variables.values() if variable.trainable]
            gradients = optimizer.compute_gradients(self.loss, variables) if variables else []
            if all(gradient is None for gradient, _ in gradients):
                raise ConfigError("the loss depends on no parameter, so there is nothing to train")
            return tf.group(optimizer.apply_gradients(gradients), *self.updates, name="train")

    def shapes(self, batch: int, time: int) -> dict[tf.Tensor, tuple[int, ...]]:
        """The placeholders' shapes for ``batch`` sequences of ``time`` input frames: the ``shapes`` of a rewrite."""
        with values.blame("sizes"):
            sizes = dict.fromkeys(("batch", "time"), values.integer(0))
            values.check_options({"batch": batch, "time": time}, sizes, required=sizes)
        for path, frames in self.layers.items():
            if frames.time.length(time) < 1:
                least = max(other.time.shrink for other in self.layers.values()) + 1
                raise ConfigError(f"layer {path!r} has no output for {time} frames: the network needs {least} or more")
        shapes: dict[tf.Tensor, tuple[int, ...]] = {}
        for frames in self.inputs.values():
            shapes[frames.value] = (batch, frames.time.length(time), *frames.value.shape.as_list()[2:])
            shapes[frames.lengths] = (batch,)
        if any(math.prod(map(int, shape)) > MOST_ELEMENTS for shape in shapes.values()):
            raise ConfigError(f"a batch of {batch} sequences of {time} frames is too large for any memory")
        return shapes

    def feed(
        self, data: Mapping[str, Any], lengths: Mapping[str, Any] | None = None, *, training: bool
    ) -> dict[tf.Tensor, Any]:
        """A ``feed_dict`` from arrays by key of ``extern_data``. Sequences without ``lengths`` have no padding."""
        lengths = {} if lengths is None else lengths
        for name, given in (("data", data), ("lengths", lengths)):
            if not isinstance(given, Mapping):
                raise ConfigError(f"{name} must be a dict by key of 'extern_data', not {values.show(given)}")
        for key in (*data, *lengths):
            if key not in self.inputs:
                raise ConfigError(f"the network reads no input {key!r}. {values.suggest(key, self.inputs)}")
        feed: dict[tf.Tensor, Any] = {self.training: training}
        for key, array in data.items():
            feed[self.inputs[key].value] = array
            feed[self.inputs[key].lengths] = lengths[key] if key in lengths else _full_lengths(key, array)
        return feed

    def random_feed(self, batch: int, time: int, *, seed: int = 0) -> dict[tf.Tensor, Any]:
        """A ``feed_dict`` for a training step on random data."""
        random, shapes = np.random.default_rng(seed), self.shapes(batch, time)
        data = {
            key: random.integers(frames.dim, size=shapes[frames.value], dtype=np.int32)
            if frames.sparse
            else random.standard_normal(shapes[frames.value], dtype=np.float32)
            for key, frames in self.inputs.items()
        }
        return self.feed(data, training=True)


def _full_lengths(key: str, array: Any) -> np.ndarray:
    try:
        batch, time, *_ = np.shape(array)
    except ValueError:
        raise ConfigError(
            f"data[{key!r}] must be one array that starts with batch x time. Pad sequences that differ in length, "
            "and give their lengths"
        ) from None
    return np.full(batch, time)


def build(source: Source, *, scopes: bool = True, seed: int | None = None) -> Network:
    """Build a config, or whatever ``load`` takes, in a new graph whose seed is ``seed``.

    With ``scopes=False`` the graph is the one that would be built without gradcheckpoint.
    """
    if seed is not None and not isinstance(seed, numbers.Real):
        raise ConfigError(f"seed must be an integer or None, not {values.show(seed)}")
    config = load(source)
    with tf.Graph().as_default() as graph:
        tf.compat.v1.set_random_seed(seed)
        builder = _Builder(config, scopes=scopes)
        for scope, specs in itertools.groupby(config.layers, lambda spec: spec.inherited.scope if scopes else None):
            with gradcheckpoint.scope(scope) if scope else contextlib.nullcontext():
                for spec in specs:
                    excluded = scope and spec.inherited.excluded
                    with gradcheckpoint.exclude_scope() if excluded else contextlib.nullcontext():
                        builder.add_layer(spec)
        losses = [builder.add_loss(spec) for spec in config.layers if "loss" in spec.options]
        options = {"memory": config.memory, "device": config.device, "chunk": None if config.chunk else False}
        return Network(
            graph,
            builder.inputs,
            builder.parameters.training,
            builder.layers,
            builder.parameters.variables,
            loss=tf.add_n(losses, name="loss") if losses else None,
            updates=tuple(builder.updates),
            options={name: value for name, value in options.items() if value is not None},
        )


class _Builder:
    def __init__(self, config: Config, *, scopes: bool) -> None:
        self._config = config
        self.layers: dict[str, Frames] = {}
        self.updates: list[tf.Operation] = []
        with name_scope("extern_data"):
            training = tf.compat.v1.placeholder(tf.bool, [], name="training")
        self.parameters = Parameters(config.noise, training, scopes=scopes)
        sources = {source for spec in config.layers for source in spec.sources}
        self.inputs = {
            key: _placeholders(key, entry, TimeAxis())
            for key, entry in config.inputs.items()
            if INPUT_PREFIX + key in sources
        }

    def add_layer(self, spec: LayerSpec) -> None:
        sources = [self.layers.get(path) or self.inputs[path.removeprefix(INPUT_PREFIX)] for path in spec.sources]
        with values.blame(f"layer {spec.path!r}"), name_scope(spec.path):
            self.layers[spec.path], updates = build_layer(spec, sources, self.parameters)
        self.updates += updates

    def add_loss(self, spec: LayerSpec) -> tf.Tensor:
        output, key = self.layers[spec.path], spec.options["target"]
        if key not in self.inputs:
            self.inputs[key] = _placeholders(key, self._config.inputs[key], output.time)
        target = self.inputs[key]
        with values.blame(f"layer {spec.path!r}"), name_scope(f"{spec.path}/loss"):
            if output.dim != target.dim:
                raise ValueError(f"it has {output.dim} features, but its target {key!r} has {target.dim}")
            if output.time != target.time:
                raise ValueError(
                    f"for T input frames it has {output.time}, but its target {key!r} is used with {target.time}"
                )
            return summed_loss(spec.options["loss"], output, target) * spec.options.get("loss_scale", 1.0)


def _placeholders(key: str, entry: Input, time: TimeAxis) -> Frames:
    dtype, shape = (tf.int32, [None, None]) if entry.sparse else (tf.float32, [None, None, entry.dim])
    with name_scope(f"extern_data/{key}"):
        value = tf.compat.v1.placeholder(dtype, shape, name="value")
        lengths = tf.compat.v1.placeholder(tf.int32, [None], name="lengths")
    return Frames(value, lengths, entry.dim, entry.sparse, time)
