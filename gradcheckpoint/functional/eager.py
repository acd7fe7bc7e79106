"""``recompute_grad`` in eager mode: run unrecorded, then run again under a tape of our own for the gradient."""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheckpoint.functional import context, effects
from gradcheckpoint.functional.call import Call, result_positions, substitute, tensors_in
from gradcheckpoint.functional.link import link
from gradcheckpoint.graph import private_tape

_SAMPLE_SIZE = 256
_SPARSE_READS = frozenset(["ResourceGather", "ResourceGatherNd", "VariableShape"])


class _Watcher:
    """Sees each op of one call, and notes what the call takes from outside."""

    def __init__(self) -> None:
        self._start = private_tape.serial(tf.constant([0]))
        self.sources: dict[int, tf.Tensor] = {}
        # Variables that the call may write to, each with the value that it had before, if the call began by reading it.
        self.variables: dict[int, tuple[tf.Tensor, tf.Tensor | None]] = {}
        self.made: list[weakref.ref[tf.Tensor]] = []
        self.op_types: set[str] = set()
        self.unrepeatable: set[str] = set()
        self._mentioned: list[tf.Tensor] = []
        self._paused = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        outer = _innermost.get()
        token = _innermost.set(self)
        try:
            with private_tape.op_callback(self._see), private_tape.noting_handles(self._mentioned.append):
                yield
        finally:
            _innermost.reset(token)
        if outer is not None:  # It saw nothing meanwhile.
            outer.op_types |= self.op_types
            outer.unrepeatable |= self.unrepeatable
            outer.variables = {**self.variables, **outer.variables}
            outer.sources.update(
                (key, x) for key, x in self.sources.items() if x.dtype == tf.resource or not outer.is_new(x)
            )

    def skip_variable(self, next_creator: Callable[..., Any], **options: Any) -> Any:
        """A variable creator that hides a new variable's initializer."""
        was_paused, self._paused = self._paused, True
        try:
            return next_creator(**options)
        finally:
            self._paused = was_paused

    def is_new(self, tensor: tf.Tensor) -> bool:
        return private_tape.serial(tensor) > self._start

    def _see(self, op_type: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> None:
        mentioned = self._mentioned.copy()
        self._mentioned.clear()
        if graph is not None or self._paused:
            return
        op_type = tf.compat.as_str(op_type)
        self.op_types.add(op_type)
        if not effects.is_repeatable(op_type, dict(zip(attrs[::2], attrs[1::2])).get("dropout") if attrs else None):
            self.unrepeatable.add(op_type)
        self.made.extend(weakref.ref(tensor) for tensor in outputs or ())
        for value in inputs:
            if not private_tape.is_eager(value):
                continue
            if value.dtype == tf.resource:
                self.sources[id(value)] = value
                if op_type not in _SPARSE_READS and id(value) not in self.variables:
                    self._note_variable(value, op_type, outputs)
            elif not self.is_new(value) and private_tape.is_differentiable(value):
                self.sources[id(value)] = value
        for handle in mentioned:
            self._note_direct_read(handle, inputs)

    def _note_direct_read(self, handle: tf.Tensor, inputs: Sequence[Any]) -> None:
        """An op that is handed a variable reads it itself, and shows only the value."""
        spec = None if id(handle) in self.variables else private_tape.variable_spec(handle)
        if spec is None or any(value is handle for value in inputs):
            return
        if any(
            private_tape.is_eager(value) and self.is_new(value) and spec.is_compatible_with(value) for value in inputs
        ):
            self.sources[id(handle)] = handle
            self._paused = True
            try:
                self.variables[id(handle)] = (handle, tf.raw_ops.ReadVariableOp(resource=handle, dtype=spec.dtype))
            finally:
                self._paused = False

    def _note_variable(self, handle: tf.Tensor, op_type: str, outputs: Sequence[tf.Tensor]) -> None:
        spec = private_tape.variable_spec(handle)
        if spec is None:
            return
        before = None
        if op_type == "ReadVariableOp":
            before = outputs[0]  # It shares the variable's buffer until someone writes.
        elif op_type == "RngReadAndSkip":
            before = outputs[0].numpy()[: spec.shape.as_list()[0]]
        self.variables[id(handle)] = (handle, before)


_innermost: contextvars.ContextVar[_Watcher | None] = contextvars.ContextVar("watcher", default=None)


def run(call: Call, seed: tf.Tensor) -> Any:
    """Make the call, and have the tapes that are recording make it again for its gradient."""
    if not private_tape.any_tape_records():
        with context.entered(seed, False):
            return call.run()

    watcher = _Watcher()
    with private_tape.stop_recording(), private_tape.VariableWatcher() as accessed:
        with context.entered(seed, False), tf.variable_creator_scope(watcher.skip_variable), watcher.watching():
            result = call.run()
    for variable in accessed.watched_variables():
        private_tape.watch_variable(variable)

    tensors = tensors_in(result)
    positions = result_positions(tensors, watcher.is_new)
    results = [tensors[position] for position in positions]
    sources = list(watcher.sources.values())
    _guard_escaped(call, watcher, results, sources)
    if not results:
        return result
    again = _SecondCall(call, seed, sources, list(watcher.variables.values()), positions, results)
    return substitute(result, results, link(results, sources, again.gradients))


def _guard_escaped(call: Call, watcher: _Watcher, results: list[tf.Tensor], sources: list[tf.Tensor]) -> None:
    """No tape saw how a tensor that was stored somewhere came about, so its gradient must not pass for zero."""

    def refuse(*gradients: Any) -> Any:
        raise call.refusal(
            "the loss depends on a tensor that it made but did not return, such as one given to add_loss",
            "Return that tensor too. For a Keras layer, use gradcheckpoint.hosts.keras.recompute.",
        )

    known = {id(tensor) for tensor in results} | {id(before) for _, before in watcher.variables.values()}
    for reference in watcher.made:
        tensor = reference()
        if tensor is not None and id(tensor) not in known and (tensor.dtype.is_floating or tensor.dtype.is_complex):
            private_tape.record_operation("Escaped", [tensor], sources, refuse)


class _SecondCall:
    """All that the backward pass keeps of a call: its inputs, and a few numbers by which to recognise its results."""

    def __init__(
        self,
        call: Call,
        seed: tf.Tensor,
        sources: list[tf.Tensor],
        variables: list[tuple[tf.Tensor, Any]],
        positions: list[int],
        results: list[tf.Tensor],
    ) -> None:
        self._call, self._seed, self._sources, self._variables = call, seed, sources, variables
        self._positions = positions
        self._samples = [_sample(result) for result in results]
        self._device = private_tape.eager_device()

    def gradients(self, upstream: list[Any], watched: list[bool] | None) -> list[Any]:
        call = self._call
        wanted = [source for index, source in enumerate(self._sources) if watched is None or watched[index]]
        watcher = _Watcher()
        # tape.jacobian asks for the gradient while it traces a graph.
        with private_tape.eager_mode(), tf.device(self._device), self._variables_as_before():
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(wanted)
                with context.entered(self._seed, True) as inside, tf.variable_creator_scope(call.forbid_variables):
                    with watcher.watching():
                        tensors = tensors_in(call.run())
            self._check_effects(watcher)
            if len(tensors) <= self._positions[-1]:
                raise call.mismatch("it returned fewer tensors")
            results = [tensors[position] for position in self._positions]
            if not context.was_asked(inside):
                self._check_same(watcher, wanted, results)
        used = [index for index, gradient in enumerate(upstream) if gradient is not None]
        with tf.device(self._device):
            found = tape.gradient([results[i] for i in used], wanted, [upstream[i] for i in used])
        by_source = {id(source): gradient for source, gradient in zip(wanted, found)}
        return [by_source.get(id(source)) for source in self._sources]

    @contextlib.contextmanager
    def _variables_as_before(self) -> Iterator[None]:
        """Show the second call the values that the first saw, and undo its updates. Buffers are shared, not copied."""
        with private_tape.stop_recording():
            current = []
            for handle, before in self._variables:
                spec = private_tape.variable_spec(handle)
                assert spec is not None
                current.append(tf.raw_ops.ReadVariableOp(resource=handle, dtype=spec.dtype))
                if before is not None:
                    tf.raw_ops.AssignVariableOp(resource=handle, value=before)
        try:
            yield
        finally:
            with private_tape.stop_recording():
                for (handle, _), value in zip(self._variables, current):
                    tf.raw_ops.AssignVariableOp(resource=handle, value=value)

    def _check_effects(self, watcher: _Watcher) -> None:
        if watcher.unrepeatable:
            raise effects.refusal(self._call, min(watcher.unrepeatable), "in eager mode")
        inner = effects.unrepeatable_in([name for name in watcher.op_types if name.startswith("_")], None)
        if inner is not None:
            raise effects.refusal(self._call, inner, "in a tf.function that it calls")

    def _check_same(self, watcher: _Watcher, wanted: list[tf.Tensor], results: list[tf.Tensor]) -> None:
        if any(id(source) not in watcher.sources for source in wanted):
            raise self._call.mismatch("it no longer reads one of the tensors or variables that it read")
        for first, result in zip(self._samples, results):
            if first is not None and not _agree(first, _sample(result)):
                raise self._call.mismatch("it returned other values")


def _sample(tensor: tf.Tensor) -> tf.Tensor | None:
    if tensor.dtype == tf.variant:
        return None
    with private_tape.stop_recording():
        size = tensor.shape.num_elements()
        # Scattered positions, as a fixed stride could stay in one column.
        positions = np.arange(min(size, _SAMPLE_SIZE), dtype=np.int64) * 2_654_435_761 % max(size, 1)
        return tf.gather(tf.reshape(tensor, [-1]), positions)


def _agree(first: tf.Tensor, second: tf.Tensor | None) -> bool:
    """Equal, but for the rounding of kernels that are not deterministic."""
    if second is None or first.shape != second.shape:
        return False
    tolerance = 1e-4 if first.dtype.size > 2 else 2e-2
    a, b = (np.asarray(sample).astype(np.complex128) for sample in (first, second))
    scale = np.abs(a[np.isfinite(a)]).max(initial=0.0)
    return bool(np.allclose(a, b, rtol=0.0, atol=tolerance * scale, equal_nan=True))
