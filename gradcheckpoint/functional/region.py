"""The forward half of ``recompute_grad`` in a graph: trace the function once, and note which ops may be copied."""

from __future__ import annotations

import dataclasses
from typing import Any

import tensorflow as tf

from gradcheckpoint.functional import context, effects, gates, variables
from gradcheckpoint.functional.call import Call, result_positions, tensors_in
from gradcheckpoint.functional.draws import Draws
from gradcheckpoint.functional.trace import Trace, aliases
from gradcheckpoint.ir.traversal import reach
from gradcheckpoint.ops import rules
from gradcheckpoint.ops.facts import CALLERS, PURE, PURE_BUT_UNSIZED, Kind, is_draw, kind_of
from gradcheckpoint.tf import pins, private_backward, private_tape
from gradcheckpoint.tf.link import is_link


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """The ops of one call."""

    call: Call
    trace: Trace
    seed: tf.Tensor
    # Where the results that get gradients stand among all the tensors returned.
    positions: list[int]
    results: list[tf.Tensor]
    # The ops that may be copied, as far as the forward pass can tell, each with the ops that it was told to wait for.
    copyable: dict[tf.Operation, list[tf.Operation]]
    # For each call, cond and loop that may not be copied, the cause.
    causes: dict[tf.Operation, str]
    draw_seeds: dict[tuple[str, bool], list[tf.Tensor]]
    # The ids of the handles of the trainable variables that it reads.
    trained: set[int]
    was_asked: bool
    stopped_a_tape: bool
    is_compiled: bool


def trace_call(call: Call, seed: tf.Tensor) -> tuple[Any, Region]:
    """Make the call as it would be made without us, but for its random ops. Return its result, and its region."""
    seed = tf.identity(seed, name="seed")
    trace, draws = Trace(), Draws()
    with context.entered(seed, False) as inside, private_tape.VariableWatcher() as accessed:
        with trace.following(), variables.taking_snapshots(trace, call.unchanging), draws.swapping():
            with private_tape.following_tapes() as stopped:
                result = call.run()
    trace.collect()
    # A tf.function can wait for its gradient to pin its calls, so a SavedModel gets the functions that were traced.
    can_wait = private_tape.is_whole_function(trace.graph)
    now = [op for op in trace.ops if not (can_wait and op.type in CALLERS)]
    pins.pin_repeated(now, private_backward.set_attr_keeping_trace)

    tensors = tensors_in(result)
    positions = result_positions(tensors, trace.holds)
    causes = {op: cause for op in trace.ops if op.type in CALLERS and (cause := _why_kept(op))}
    region = Region(
        call=call,
        trace=trace,
        seed=seed,
        positions=positions,
        results=[tensors[position] for position in positions],
        copyable=_copyable(trace, causes),
        causes=causes,
        draw_seeds=draws.seeds,
        trained={id(variable.handle) for variable in accessed.watched_variables()},
        was_asked=context.was_asked(inside),
        stopped_a_tape=bool(stopped),
        is_compiled=private_tape.compiles_with_xla(trace.graph),
    )
    _hold_back_draws(region)
    return result, region


def _why_kept(caller: tf.Operation) -> str | None:
    inner = effects.unrepeatable(caller)
    if inner is not None:
        return f"it holds the stateful op {inner}"
    return "it uses a table or another resource whose contents may change" if uses_a_table(caller) else None


def uses_a_table(op: tf.Operation) -> bool:
    """Return whether ``op`` is a table's, or hands a function a resource of which there is no snapshot."""
    if op.type not in CALLERS:
        return bool(op.type.startswith("LookupTable"))
    known = variables.snapshots_of(op)
    return any(tensor.dtype == tf.resource and slot not in known for slot, tensor in enumerate(op.inputs))


def _copyable(trace: Trace, causes: dict[tf.Operation, str]) -> dict[tf.Operation, list[tf.Operation]]:
    """Apply the engine's rules, and pin the ops whose copies must agree with them bit for bit."""
    found: dict[tf.Operation, list[tf.Operation]] = {}
    exact: set[tf.Operation] = set()
    jumping = []

    def is_exact(tensor: tf.Tensor) -> bool:
        is_kept_scalar = tensor.shape.rank == 0 and tensor.op not in found
        return not tensor.dtype.is_floating or tensor.op in exact or tensor.op.type == "Const" or is_kept_scalar

    for op in trace.ops:
        kind = _kind(op)
        if trace.loop_of(op) is not None or op in causes or kind not in PURE:
            continue
        inputs_are_exact = all(map(is_exact, op.inputs))
        takes_float = bool(op.inputs) and op.inputs[0].dtype.is_floating
        seen = rules.Op(op.type, kind, op.device, takes_float, op.outputs[0].dtype.is_floating)
        if rules.obstacle(seen, inputs_are_exact):
            continue
        if seen.jumps and takes_float:
            jumping.append(op)
        if rules.is_exact(kind, inputs_are_exact):
            exact.add(op)
        found[op] = list(op.control_inputs)
    for op in reach(jumping, lambda op: [t.op for t in op.inputs if t.dtype.is_floating and t.op in found]):
        pins.pin(op)
    return found


def _kind(op: tf.Operation) -> Kind:
    """Return the kind of ``op`` in a region, where a call, cond or loop without side effects is copied whole."""
    if is_link(op):
        return Kind.ALIAS
    if op.type in CALLERS:
        return Kind.LIGHT if op.outputs else Kind.UNKNOWN
    # Which input of a Merge is alive is settled in the forward pass.
    if op.type == "Merge" or any(tensor.dtype == tf.resource for tensor in op.inputs):
        return Kind.UNKNOWN
    if op.type.startswith(PURE_BUT_UNSIZED) and effects.is_repeatable(op.type, effects.dropout_of(op.node_def)):
        return Kind.LIGHT
    return kind_of(op.type)


def _hold_back_draws(region: Region) -> None:
    """A draw needs only its seed, so the masks of every layer would be drawn, and held, ahead of the forward pass."""
    trace = region.trace
    needed = trace.ancestors(region.results, control=True)
    held = [op for op in needed if is_draw(op.type) and trace.is_unconditional(op)]
    held += [region.seed.op] if region.seed.consumers() else []
    if held:
        read = {id(alias) for tensor in trace.inputs(needed) for alias in aliases(tensor)}
        arguments = [x for x in tensors_in(region.call.arguments) if id(x) in read and x.dtype.is_floating]
        gates.hold(held, gates.signals(arguments))
