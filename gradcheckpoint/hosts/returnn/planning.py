"""A training step of RETURNN as a request to the engine, with the memory and the sizes that its config gives."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf
from returnn.tf import engine_rf
from returnn.tf.network import TFNetwork
from returnn.tf.updater import Updater

from gradcheckpoint.errors import ConfigError
from gradcheckpoint.front.options import (
    CHUNK_KEY,
    DEVICE_KEY,
    Options,
    chunk_setting,
    device_setting,
    memory_setting,
    parse_memory,
)
from gradcheckpoint.front.pipeline import plain_peak
from gradcheckpoint.front.request import Request
from gradcheckpoint.hosts.returnn.batches import Batch, Inputs, lengths_of
from gradcheckpoint.hosts.returnn.marks import KEY
from gradcheckpoint.tf import names


def _scores(network: TFNetwork) -> list[tf.Tensor]:
    """Return the costs, errors and statistics that RETURNN fetches with each training step."""
    losses = [loss for loss in network.losses_dict.values() if not loss.get_only_on_eval()]
    values = [value for loss in losses for value in (loss.get_loss_value_for_fetch(), loss.get_error_value())]
    values += [value for layer in network.layers.values() for value in layer.stats.values()]
    return [value for value in values if isinstance(value, tf.Tensor)]


@dataclass(frozen=True)
class TrainingStep:
    loss: tf.Tensor
    targets: Sequence[Any]
    inputs: Inputs

    @classmethod
    def of_updater(cls, updater: Updater) -> TrainingStep:
        network = updater.network
        if network is None:
            return cls(updater.loss, [updater.optim_op], Inputs(updater.config, {}))
        data = {key: network.extern_data.data[key] for key in sorted(network.get_used_data_keys())}
        fed = {key: value for key, value in data.items() if value.raw_tensor is not None}
        info = network.extern_data.get_batch_info(allow_none=True)
        inputs = Inputs(updater.config, fed, info and info.dim, joins_sequences=not network.recurrent)
        updates = [
            names.element_of(updater.loss.graph, op, "targets") for op in network.get_post_control_dependencies()
        ]
        return cls(updater.loss, [updater.optim_op, *updates, *_scores(network)], inputs)

    @classmethod
    def of_frontend(cls, engine: engine_rf.Engine) -> TrainingStep:
        data = {key: engine._feed_extern_data.data[key] for key in engine._data_keys}
        inputs = Inputs(engine.config, data, engine._batch_size_placeholder)
        return cls(engine._loss, [engine._optim_op, *engine._losses.values()], inputs)

    def request(self, options: Options, batch: Batch | None = None) -> tuple[Request, Batch | None]:
        """Return the request, and the batch that it is for: ``batch``, the one in ``shapes=``, or the worst allowed."""
        memory = options.memory or parse_memory(self._setting(KEY, memory_setting))
        options = replace(options, memory=memory, device=options.device or self._setting(DEVICE_KEY, device_setting))
        options = replace(options, chunk=self._setting(CHUNK_KEY, chunk_setting) and options.chunk)
        given = {self._tensor(key): shape for key, shape in options.shapes}
        batch = batch or self._batch_in(given)
        requests = [(self._sized(options, given, b), b) for b in ([batch] if batch else self.inputs.largest_batches())]
        if len(requests) > 1:
            return max(requests, key=lambda pair: plain_peak(pair[0]))
        return requests[0] if requests else (self._sized(options, given, None), None)

    def _setting(self, key: str, check: Callable[[Any], Any]) -> Any:
        value = self.inputs.config.bool_or_other(key)
        try:  # A config's imports are among its settings, and RETURNN has a module of this name.
            return None if isinstance(value, types.ModuleType) else check(value)
        except ValueError as error:
            raise ConfigError(f"the config's {key!r} {error}") from None

    def _tensor(self, key: Any) -> tf.Tensor:
        if isinstance(key, str) and key in self.inputs.data:
            return self.inputs.data[key].raw_tensor
        return names.tensor_of(self.loss.graph, key, "shapes")

    def _batch_in(self, given: dict[tf.Tensor, tuple[int, ...]]) -> Batch | None:
        names.sized_tensors(self.loss.graph, given.items())  # to refuse a shape that does not fit
        sequences, lengths = 0, {}
        for key in self.inputs.sequence_keys:
            data = self.inputs.data[key]
            if data.raw_tensor in given and data.have_batch_axis():
                sequences = given[data.raw_tensor][data.batch_dim_axis]
                lengths[key] = given[data.raw_tensor][data.get_dynamic_axes()[0]]
        batch = self.inputs.batch(sequences, next(iter(lengths.values()))) if sequences else None
        return batch and Batch(sequences, {**batch.lengths, **lengths})

    def _sized(self, options: Options, given: dict[tf.Tensor, tuple[int, ...]], batch: Batch | None) -> Request:
        shapes = self.inputs.shapes(batch) if batch else {}
        shapes.update({tensor: shape for tensor, shape in given.items() if shapes.get(tensor) != shape})
        # RETURNN feeds these even where it has derived them from other inputs, and a copy would not see that.
        fed = [self.inputs.count, *(tensor for data in self.inputs.data.values() for tensor in lengths_of(data))]
        derived = [tensor for tensor in fed if tf.is_tensor(tensor) and tensor.op.inputs]
        options = replace(options, shapes=tuple(shapes.items()), keep=(*options.keep, *derived))
        return Request([self.loss], self.targets, options, is_complete=True)
