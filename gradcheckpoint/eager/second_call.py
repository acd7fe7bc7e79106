"""``recompute_grad`` in eager mode: run unseen by the tapes, and again under a tape of our own for the gradient."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from gradcheckpoint.eager.recording import Record, Recorder, Replayer
from gradcheckpoint.functional import backward, context
from gradcheckpoint.functional.call import Call, result_positions, substitute, tensors_in
from gradcheckpoint.tf import hooks, private, private_tape
from gradcheckpoint.tf.link import link

_is_watched: contextvars.ContextVar[bool] = contextvars.ContextVar("is_watched", default=False)


@contextlib.contextmanager
def _watched_by(watcher: Recorder | Replayer) -> Iterator[None]:
    with context.holding(_is_watched, True), watcher.watching():
        yield


def run(call: Call, seed: tf.Tensor) -> Any:
    """Make the call, and have the tapes that are recording make it again for its gradient."""
    backward.install()
    hooks.check_eager_watching()
    # A call inside another is recorded both times, so that the outer one sees the same ops.
    if not private_tape.any_tape_records() and not _is_watched.get():
        with context.entered(seed, False):
            return call.run()

    recorder = Recorder()
    with private_tape.stop_recording(), private_tape.following_tapes(restart=True) as stopped:
        with private_tape.VariableWatcher() as accessed, context.entered(seed, False), _watched_by(recorder):
            result = call.run()
    for variable in accessed.watched_variables():
        private_tape.watch_variable(variable)

    tensors = tensors_in(result)
    positions = result_positions(tensors, recorder.is_new)
    results = [tensors[position] for position in positions]
    if results:
        numbers = [recorder.expression(tensor) for tensor in results]
        device = private_tape.eager_device()
        again = _SecondCall(call, seed, recorder.record, positions, numbers, device, bool(stopped))
        result = substitute(result, results, link(results, recorder.record.sources, again.gradients))
    _guard_escaped(call, recorder)
    return result


def _guard_escaped(call: Call, recorder: Recorder) -> None:
    """No tape saw how a tensor that was stored somewhere came about, so its gradient must not pass for zero."""

    def refuse(*gradients: Any) -> Any:
        raise call.refusal(
            "the loss depends on a tensor that it made but did not return, such as one given to add_loss",
            "Return that tensor too. For a Keras layer, use gradcheckpoint.hosts.keras.recompute.",
        )

    record = recorder.record
    for tensor in recorder.alive():
        _, reach = record.tensors.get(private.serial(tensor), (0, 0))
        if reach and tensor.dtype != tf.resource:
            sources = [source for number, source in enumerate(record.sources) if reach >> number & 1]
            private_tape.record_operation("Escaped", [tensor], sources, refuse)


@dataclasses.dataclass(frozen=True)
class _SecondCall:
    """All that the backward pass keeps of a call."""

    call: Call
    seed: tf.Tensor
    record: Record
    positions: list[int]
    expressions: list[int]
    device: str
    stopped_a_tape: bool

    def gradients(self, upstream: list[Any], watched: list[bool] | None) -> list[Any]:
        call, sources = self.call, self.record.sources
        self._check_request()
        backward.arrive(call, upstream)
        numbers = [number for number in range(len(sources)) if watched is None or watched[number]]
        wanted = [sources[number] for number in numbers]
        # tape.jacobian asks for the gradient while it traces a graph.
        with private_tape.eager_mode(), tf.device(self.device):
            replayer = Replayer(call, self.record, numbers)
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(wanted)
                with context.entered(self.seed, True) as inside, tf.variable_creator_scope(call.forbid_variables):
                    with _watched_by(replayer):
                        tensors = tensors_in(call.run())
            if len(tensors) <= self.positions[-1]:
                raise call.mismatch("it returned fewer tensors")
            results = [tensors[position] for position in self.positions]
            difference = self._difference(replayer, results, numbers)
        if difference is not None:
            if not context.was_asked(inside):
                raise call.mismatch(difference)
            call.warn_of(difference)
        used = [index for index, gradient in enumerate(upstream) if gradient is not None]
        with tf.device(self.device):
            found = tape.gradient([results[i] for i in used], wanted, [upstream[i] for i in used])
        by_number = dict(zip(numbers, found))
        return [by_number.get(number) for number in range(len(sources))]

    def _check_request(self) -> None:
        if self.stopped_a_tape:
            raise self.call.refusal("it stops a tape from outside it", "Use tf.stop_gradient there.")
        for tensor in backward.request().source_tensors:
            serial = private.serial(tensor) if private_tape.is_eager(tensor) else -1
            if tensor.dtype != tf.resource and serial in self.record.made and serial in self.record.tensors:
                raise self.call.refusal(
                    "a gradient is asked for with respect to a tensor that it made but did not return",
                    "End the function at that tensor, and wrap the rest apart.",
                )

    def _difference(self, replayer: Replayer, results: list[tf.Tensor], wanted: list[int]) -> str | None:
        record = self.record
        difference = record.expressions.difference(self.expressions, [replayer.expression(x) for x in results])
        # Scalars are compared by their values, and two that are equal still have gradients of their own.
        scalars = [x for x in map(record.sources.__getitem__, wanted) if x.dtype != tf.resource and not x.shape.rank]
        if difference is None and not all(map(replayer.has_read, scalars)):
            return "it read another scalar tensor"
        return difference
