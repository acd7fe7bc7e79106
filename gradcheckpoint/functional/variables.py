"""Variables under a wrapped function: what is recomputed must see the values that the forward pass saw."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from gradcheckpoint.functional import gates
from gradcheckpoint.functional.trace import Trace, aliases
from gradcheckpoint.ops.facts import CALLERS, ENTERS, SLICES, SWITCHES, WHILES, Kind, kind_of
from gradcheckpoint.tf import private, private_backward, private_tape, walk
from gradcheckpoint.tf.link import link

_FORWARDERS = ENTERS | SWITCHES | {"Identity", "RefIdentity"}
_SNAPSHOTS = "_gradcheckpoint_snapshots"


@contextlib.contextmanager
def taking_snapshots(trace: Trace, known: Mapping[int, tf.Tensor]) -> Iterator[None]:
    """Read the variables of each call, cond and loop just before it. A read shares the variable's buffer.

    ``known`` has, by the id of its handle, the value of a variable that the caller has read and that does not change.
    """

    def make_op(make: Callable[..., tf.Operation], op_type: str, inputs: list[tf.Tensor]) -> tf.Operation:
        if op_type not in CALLERS or trace.is_skipping or trace.is_inside_another:
            return make(inputs)
        handles = {slot: x for slot, x in enumerate(inputs) if x.dtype == tf.resource}
        unknown = {slot: x for slot, x in handles.items() if id(x) not in known and private_tape.variable_spec(x)}
        fresh = {slot: read(x, inputs) for slot, x in unknown.items()}
        waits = [] if private_tape.orders_side_effects(trace.graph) else [value.op for value in fresh.values()]
        if waits and op_type in WHILES:
            inputs, waits = gates.through_inputs(inputs, waits), []
        op = make(inputs)
        private.add_controls(op, waits)
        setattr(op, _SNAPSHOTS, {**fresh, **{slot: known[id(x)] for slot, x in handles.items() if id(x) in known}})
        return op

    with private_backward.making_ops(trace.graph, make_op):
        yield


def snapshots_of(op: tf.Operation) -> dict[int, tf.Tensor]:
    """Return the value that each variable had before a call, a cond or a loop, by the number of its input."""
    return getattr(op, _SNAPSHOTS, {})


def read(handle: tf.Tensor, after: Sequence[tf.Tensor] = ()) -> tf.Tensor:
    """Return the value of a variable, unseen by any tape, as the ops with the inputs ``after`` will see it."""
    spec = private_tape.variable_spec(handle)
    assert spec is not None
    with private_tape.stop_recording(), waiting_for(after):
        value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=spec.dtype, name="snapshot")
    value.set_shape(spec.shape)
    return value


def waiting_for(inputs: Sequence[tf.Tensor]) -> contextlib.AbstractContextManager[Any]:
    """In a session, an op comes after an update only through its inputs. So must a snapshot that is taken for it.

    That holds in a function too. Grappler may drop the edge from an update to a loop that also reads its result.
    """
    is_ordered = private_tape.orders_side_effects(tf.compat.v1.get_default_graph())
    if not inputs or (is_ordered and tf.compat.v1.executing_eagerly_outside_functions()):
        return contextlib.nullcontext()
    values = [x for x in inputs if x.dtype != tf.resource and not private_tape.is_eager(x)]
    return tf.control_dependencies([tf.identity(x) for x in values])


def origin(handle: tf.Tensor) -> tf.Tensor:
    """Return the tensor by which a variable first appears in the graph of ``handle``."""
    return walk.before(handle, _FORWARDERS)


def writers(handle: tf.Tensor, among: Callable[[tf.Operation], bool]) -> list[tf.Operation]:
    """Return the ops for which ``among`` holds that may write to a variable, directly or inside a branch or a loop."""
    found, pending = [], [handle]
    while pending:
        tensor = pending.pop()
        for op in tensor.consumers():
            if op.type in _FORWARDERS:
                pending.extend(x for x in op.outputs if x.dtype == tf.resource or private_tape.is_reference(x))
            elif among(op) and private_tape.may_write(op, tensor):
                found.append(op)
    return found


def may_have_changed(op: tf.Operation, slot: int, graph: tf.Graph) -> bool:
    """Return whether a variable that ``op`` took may hold another value for an op that is now made in ``graph``."""
    handle = origin(op.inputs[slot])
    while op.graph is not graph:
        owner = private_backward.owner_of(op.graph, graph)
        places = [index for index, tensor in enumerate(op.graph.inputs) if tensor is handle] if owner else []
        if owner is None or not places:
            return True
        op, handle, graph = owner[0], origin(owner[1][places[0]]), graph.outer_graph
    if not private_tape.orders_side_effects(graph) or handle.op.type != "Placeholder":
        return True
    return bool(writers(handle, lambda other: private.serial(other) >= private.serial(op)))


def reference_behind(tensor: tf.Tensor) -> tf.Tensor | None:
    """Return the reference variable whose buffer ``tensor`` may share. An update changes such a tensor in place."""
    while not private_tape.is_eager(tensor):
        op = tensor.op
        if op.type == "Placeholder" and op.graph.building_function and len(chain := aliases(tensor)) > 1:
            tensor = chain[1]
        elif op.type in _FORWARDERS or op.type in SLICES or kind_of(op.type) is Kind.ALIAS:
            tensor = op.inputs[{"IdentityN": tensor.value_index, "Split": 1}.get(op.type, 0)]
        elif private_tape.is_reference(tensor) and op.inputs:  # An update hands its variable on.
            tensor = op.inputs[0]
        else:
            return tensor if private_tape.is_reference(tensor) else None
    return None


class Scratch:
    """Throwaway variables. XLA cannot make any, so there the real ones are borrowed and then put back."""

    def __init__(self, is_compiled: bool) -> None:
        self._is_compiled = is_compiled
        self._borrowed: list[tuple[tf.Tensor, tf.Tensor, tf.Tensor]] = []

    @property
    def is_possible(self) -> bool:
        return not self._is_compiled or private_tape.orders_side_effects(tf.compat.v1.get_default_graph())

    def variable(self, handle: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        """Return a handle to use in place of ``handle``, that starts from ``value``."""
        if not self._is_compiled:
            scratch = private_tape.anonymous_variable(tf.TensorSpec(value.shape, value.dtype))
            return _starting_from(scratch, value, handle)
        current = read(handle)
        alias = _starting_from(handle, value, handle)
        self._borrowed.append((handle, alias, current))
        return alias

    def finish(self) -> None:
        """Call this once every op that uses a scratch variable exists."""
        while self._borrowed:
            handle, alias, value = self._borrowed.pop()
            with tf.control_dependencies(alias.consumers()):
                tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def _starting_from(scratch: tf.Tensor, value: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    start = tf.raw_ops.AssignVariableOp(resource=scratch, value=value)
    with tf.control_dependencies([start]), beside(start.inputs[0]):
        (alias,) = link([scratch], [real], lambda gradients, watched: gradients)
    private_backward.mark_stand_in(alias.op)
    return alias


def beside(handle: tf.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Place ops with a variable. TensorFlow does so for each op that takes its handle, but not for an ``IdentityN``."""
    return handle.graph.colocate_with(handle.op, ignore_existing=True)


def order(ops: Sequence[tf.Operation]) -> None:
    """Run the ops on each updated variable as they were made. Not every graph of a gradient does so by itself."""
    among = set(ops)
    handles = {id(tensor): tensor for op in ops for tensor in op.inputs if tensor.dtype == tf.resource}
    for handle in handles.values():
        if writers(handle, among.__contains__):
            users = sorted(among.intersection(handle.consumers()), key=private.serial)
            for earlier, later in zip(users, users[1:]):
                private.add_controls(later, [earlier])
