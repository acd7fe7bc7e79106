"""The forward half of ``recompute_grad`` in a graph: trace the function, and note all that a second trace needs."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

import tensorflow as tf

from gradcheckpoint.functional import context, effects, gates
from gradcheckpoint.functional.call import Call, result_positions, tensors_in
from gradcheckpoint.functional.draws import Draws, fresh_seed
from gradcheckpoint.functional.trace import Trace, writers
from gradcheckpoint.functional.updates import beside
from gradcheckpoint.graph import pins, private, private_tape, walk


@dataclasses.dataclass(frozen=True)
class Source:
    """A tensor that the function reads: an argument, a closed-over tensor, a variable's handle or its value."""

    tensor: tf.Tensor
    # The names under which a second trace may meet it. For the value of a variable, those of the handle.
    aliases: list[tf.Tensor]
    is_value: bool = False
    # For a variable that the function updates, its value beforehand.
    before: tf.Tensor | None = None
    # Whether a gradient is likely to be asked for, so that earlier blocks should wait for it.
    is_trained: bool = True

    @property
    def is_differentiable(self) -> bool:
        if self.tensor.dtype != tf.resource:
            return bool(private_tape.is_differentiable(self.tensor))
        spec = private_tape.variable_spec(self.tensor)
        return spec is not None and (spec.dtype.is_floating or spec.dtype.is_complex)


@dataclasses.dataclass(frozen=True)
class FirstCall:
    call: Call
    trace: Trace
    end: int
    seed: tf.Tensor
    draw_seed: tf.Tensor
    draw_counts: collections.Counter[str]
    # Where the results that get gradients stand among all the tensors returned.
    positions: list[int]
    results: list[tf.Tensor]
    sources: list[Source]
    # The sources that get gradients. Any other would only make the results wait, or ask for a feed.
    linked: list[int]
    # The ops that compute the results. An enclosing call may move their inputs later.
    computing: list[tf.Operation]
    is_compiled: bool
    is_ordered: bool
    gradient_overrides: dict[str, str]
    variable_scope: Any
    variable_scope_counts: dict[str, int]


def trace_first(call: Call, seed: tf.Tensor) -> tuple[Any, FirstCall]:
    """Make the call as it would be made without us, but for its random ops. Gives its result, and the notes."""
    scope, counts = tf.compat.v1.get_variable_scope(), dict(private_tape.variable_scope_counts())
    seed, draw_seed = tf.identity(seed, name="seed"), tf.identity(fresh_seed(), name="draw_seed")
    trace, draws = Trace(), Draws(draw_seed)
    with context.entered(seed, False), private_tape.VariableWatcher() as accessed:
        with tf.variable_creator_scope(trace.skip_variable), draws.swapping():
            result = call.run()
    trace.collect()
    pins.pin_repeated(trace.ops)

    tensors = tensors_in(result)
    positions = result_positions(tensors, trace.holds)
    results = [tensors[position] for position in positions]
    needed = trace.ancestors(results, control=True)
    computing = trace.ancestors(results)
    read = {id(tensor) for tensor in trace.inputs(computing)}
    _hold_back_draws(call, trace, needed, [seed.op, draw_seed.op])
    sources = _sources(trace, needed, {id(variable.handle) for variable in accessed.watched_variables()})
    return result, FirstCall(
        call=call,
        trace=trace,
        end=trace.next_serial(),
        seed=seed,
        draw_seed=draw_seed,
        draw_counts=+draws.counts,
        positions=positions,
        results=results,
        sources=sources,
        linked=[n for n, source in enumerate(sources) if source.is_differentiable and id(source.aliases[0]) in read],
        computing=computing,
        is_compiled=private_tape.compiles_with_xla(trace.graph),
        is_ordered=private_tape.orders_side_effects(trace.graph),
        gradient_overrides=private_tape.gradient_overrides(trace.graph),
        variable_scope=scope,
        variable_scope_counts=counts,
    )


def _sources(trace: Trace, needed: list[tf.Operation], trainable: set[int]) -> list[Source]:
    """Everything that the call reads. A second call may need more than the results do, to update a variable."""
    sources = []
    is_needed = set(needed)
    for tensor in trace.inputs(trace.ops):
        aliases = trace.aliases(tensor)
        if tensor.dtype != tf.resource:
            sources.append(Source(tensor, aliases, is_trained=not _is_data(aliases[-1])))
            continue
        is_trained = any(id(alias) in trainable for alias in aliases)
        readers = sorted((op for op in tensor.consumers() if op in trace.ops), key=private_tape.serial)
        spec = private_tape.variable_spec(tensor)
        if spec is not None and writers(tensor, trace.ops.__contains__):
            before = _value_before(tensor, spec, readers)
            sources.append(Source(tensor, aliases, before=before, is_trained=is_trained))
            continue
        # A read shares the variable's buffer and is safe from later updates, so the second call can use it too.
        reads = [op for op in readers if op.type == "ReadVariableOp" and trace.is_unconditional(op)]
        if reads:
            read = next((op for op in reads if op in is_needed), reads[0])
            sources.append(Source(read.outputs[0], aliases, is_value=True, is_trained=is_trained))
        if len(reads) < len(readers):
            sources.append(Source(tensor, aliases, is_trained=is_trained))
    return sources


def _is_data(tensor: tf.Tensor) -> bool:
    if private_tape.is_eager(tensor):
        return True
    return tensor.op.type in ("Const", "Placeholder") and not tensor.graph.building_function


def _value_before(handle: tf.Tensor, spec: tf.TensorSpec, users: list[tf.Operation]) -> tf.Tensor:
    """Read a variable ahead of ``users``, which already exist.

    A tf.function orders the ops on a handle as they were made, which would put this read last. So ``users`` move to
    an alias that it does not see through, between two ops that it takes for writes.
    """
    with private_tape.stop_recording():
        before = tf.raw_ops.ReadVariableOp(resource=handle, dtype=spec.dtype, name="before")
        with tf.control_dependencies([before]), beside(handle):
            (alias,) = tf.identity_n([handle], name="begin_update")
        private_tape.copy_handle_data(handle, alias)
        for op, slot in walk.places_of(handle):
            if op in users:
                private.set_input(op, slot, alias)
        if private_tape.orders_side_effects(handle.graph):
            with tf.control_dependencies(users):
                tf.identity_n([handle], name="end_update")
    return before


def _hold_back_draws(call: Call, trace: Trace, needed: list[tf.Operation], seeds: list[tf.Operation]) -> None:
    """A draw needs only its seed, so the masks of every layer would be drawn, and held, ahead of the forward pass."""
    read = {id(alias) for tensor in trace.inputs(needed) for alias in trace.aliases(tensor)}
    arguments = [tensor for tensor in tensors_in(call.arguments) if id(tensor) in read and tensor.dtype.is_floating]
    held = [op for op in needed if effects.is_draw(op.type) and trace.is_unconditional(op)]
    held += [op for op in seeds if op.outputs[0].consumers()]
    if held:
        arrived = gates.signals(arguments)
        for op in held:
            private.add_controls(op, arrived)
