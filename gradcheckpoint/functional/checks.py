"""Proof, as far as a graph can give it, that the second trace of a function is the first one over again."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from gradcheckpoint.functional import effects
from gradcheckpoint.functional.first_call import FirstCall
from gradcheckpoint.functional.trace import Trace, computation, constants, writers
from gradcheckpoint.graph import private_tape

_REFERENCE_WRITES = ("Assign", "Scatter", "Apply", "SparseApply", "CountUpTo", "StridedSliceAssign")


def check_effects(first: FirstCall, second: Trace, results: list[tf.Tensor]) -> None:
    """Raise if the second trace would repeat a side effect, or could see another state than the first."""
    call = first.call
    needed = set(second.ancestors(results, control=True))
    for op in second.ops:
        # A session runs only what the results need. A function runs its side effects anyway.
        if op not in needed and (not second.graph.building_function or effects.is_draw(op.type)):
            continue
        if not effects.is_repeatable(op.type, effects.dropout_of(op.node_def)):
            raise effects.refusal(call, op.type, _place(op))
        if private_tape.is_stateful(op.type) or op.type.startswith("_"):
            inner = effects.unrepeatable_in(list(effects.called_functions(op.node_def)), second.graph)
            if inner is not None:
                raise effects.refusal(call, inner, f"inside the {op.type} {_place(op)}")
        if op.type.startswith(_REFERENCE_WRITES) and private_tape.is_reference(op.inputs[0]):
            raise call.refusal(
                f"its result waits for the {op.type} {_place(op)}, which would update a reference variable twice",
                "Use a resource variable, or run the update apart from the result, as UPDATE_OPS does.",
            )

    if not second.graph.building_function or second.graph is not first.trace.graph:
        return
    for source in first.sources:
        if source.tensor.dtype == tf.resource and source.before is None:
            for op in writers(source.tensor, lambda op: first.end <= private_tape.serial(op) < second.start):
                raise call.refusal(
                    f"the {op.type} {_place(op)} changes a variable that it reads, before its gradient is taken",
                    "Take the gradient first, or pass the variable's value as an argument.",
                )


def check_same(
    first: FirstCall, second: Trace, results: list[tf.Tensor], number_of: Callable[[tf.Tensor], int | None]
) -> None:
    """Raise if the second trace reads other tensors or computes something else. ``number_of`` names the sources."""
    call = first.call
    before, now = first.computing, second.ancestors(results)
    met: set[int] = set()
    cached: list[tf.Tensor] = []
    for tensor in second.inputs(now):
        number = number_of(tensor)
        aliases = second.aliases(tensor)
        if number is not None:
            met.add(id(first.sources[number].aliases[-1]))
        elif any(first.trace.holds(alias) for alias in aliases):
            cached.extend(filter(first.trace.holds, aliases))
        elif tensor.dtype != tf.variant:  # The gradient of a loop brings in shapes through lists of its own.
            met.add(id(aliases[-1]))
            if not any(aliases[-1] is source.aliases[-1] for source in first.sources):
                raise call.mismatch(f"it read {tensor.name}, which it did not read the first time")

    # What the first call made and stored, such as a table of positions, the second may use as it is. It is a constant
    # to the second call, so it must not hide a gradient.
    differentiable = {id(source.aliases[-1]) for source in first.sources if source.is_differentiable}
    for tensor in first.trace.inputs(first.trace.ancestors(cached)):
        if id(first.trace.aliases(tensor)[-1]) in differentiable:
            raise call.mismatch(f"it reused a tensor that its first call had computed from {tensor.name}")
    for number in first.linked:
        source = first.sources[number]
        if id(source.aliases[-1]) not in met:
            raise call.mismatch(f"it no longer reads {source.tensor.name}")

    extra, missing = computation(now) - computation(before), computation(before) - computation(now)
    missing -= computation(first.trace.ancestors(cached))
    if extra or missing:
        raise call.mismatch(f"it made {'more' if extra else 'fewer'} {next(iter(extra or missing))} ops")
    if constants(now) - constants([*before, *(source.tensor.op for source in first.sources)]):
        raise call.mismatch("it used another constant")


def _place(op: tf.Operation) -> str:
    """The op's name, and the last line outside TensorFlow and this package that made it."""
    for frame in reversed(list(op.traceback or ())):
        if not any(part in frame.filename for part in ("tensorflow", "gradcheckpoint/", "contextlib")):
            return f"({op.name}, made at {frame.filename}:{frame.lineno})"
    return f"({op.name})"
