"""The ops that one call of a function added to a graph, and the tensors that they take from outside."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from gradcheckpoint.graph import private, private_tape
from gradcheckpoint.graph.functions import INLINED, WHILES

_ENTRIES = frozenset(["Switch", "RefSwitch", "Enter", "RefEnter"])
_FORWARDERS = _ENTRIES | {"Identity", "RefIdentity"}
# How a tensor gets from one graph or branch to another says nothing about what the function computes.
_PLUMBING = _FORWARDERS | {
    "Const",
    "IdentityN",
    "OptionalGetValue",
    "ReadVariableOp",
    "StackPopV2",
    "TensorListPopBack",
}


class Trace:
    """The ops made since this object was, but for those that set up variables or bring in outer tensors."""

    def __init__(self) -> None:
        self.graph = tf.compat.v1.get_default_graph()
        self.context = private_tape.current_context(self.graph)
        self.start = private_tape.serial(tf.no_op(name="begin")) + 1
        self._serial_offset = self.start - self.graph.version
        self.ops: dict[tf.Operation, None] = {}
        self._skipped: list[range] = []
        self._captures: dict[tf.Graph, dict[int, tf.Tensor]] = {}

    @contextlib.contextmanager
    def skipping(self) -> Iterator[None]:
        """Leave out the ops made in this block."""
        start = self.next_serial()
        try:
            yield
        finally:
            self._skipped.append(range(start, self.next_serial()))

    def skip_variable(self, next_creator: Callable[..., Any], **options: Any) -> Any:
        """A variable creator that leaves out a new variable and its initializer."""
        with self.skipping():
            return next_creator(**options)

    def collect(self) -> None:
        """Bring ``ops`` up to date."""
        self._captures.clear()
        latest = reversed(self.graph.get_operations())
        found = list(itertools.takewhile(lambda op: private_tape.serial(op) >= self.start, latest))
        self.ops = dict.fromkeys(
            op
            for op in reversed(found)
            if not any(private_tape.serial(op) in skipped for skipped in self._skipped) and not self._brings_in(op)
        )

    def holds(self, tensor: tf.Tensor) -> bool:
        return not private_tape.is_eager(tensor) and tensor.op in self.ops

    def is_unconditional(self, op: tf.Operation) -> bool:
        """Whether ``op`` is outside the function's own Switch/Merge branches and loops."""
        return private.context_of(op) is self.context

    def aliases(self, tensor: tf.Tensor) -> list[tf.Tensor]:
        """``tensor``, and what it stands for in each of the branches, loops and functions around this one."""
        chain = [tensor]
        while not private_tape.is_eager(tensor):
            outer = self._captured(tensor)
            if outer is None and (_is_entry(tensor.op) or private_tape.OUTER_CAPTURE in tensor.op.name):
                outer = tensor.op.inputs[0]
            if outer is None:
                break
            tensor = outer
            chain.append(tensor)
        return chain

    def ancestors(self, results: Iterable[tf.Tensor], *, control: bool = False) -> list[tf.Operation]:
        """The ops of this trace that ``results`` need, in the order in which they were made."""
        pending = [tensor.op for tensor in results if self.holds(tensor)]
        seen = set(pending)
        while pending:
            op = pending.pop()
            for earlier in [tensor.op for tensor in op.inputs] + (list(op.control_inputs) if control else []):
                if earlier in self.ops and earlier not in seen:
                    seen.add(earlier)
                    pending.append(earlier)
        return sorted(seen, key=private_tape.serial)

    def inputs(self, ops: Iterable[tf.Operation]) -> list[tf.Tensor]:
        """The tensors from outside this trace that ``ops`` read, each once."""
        return list({id(tensor): tensor for op in ops for tensor in op.inputs if not self.holds(tensor)}.values())

    def _captured(self, tensor: tf.Tensor) -> tf.Tensor | None:
        graph = tensor.graph
        if graph not in self._captures:
            self._captures[graph] = {id(inner): outer for outer, inner in getattr(graph, "captures", ())}
        return self._captures[graph].get(id(tensor))

    def _brings_in(self, op: tf.Operation) -> bool:
        if op.type in ("Placeholder", "Const"):
            return op.type == "Placeholder" or self._captured(op.outputs[0]) is not None
        # A branch or a loop makes these on first use. Those of the function's own lie in a context further in, or,
        # for the predicate of a cond, read a tensor of this one.
        if not _is_entry(op) or self.context is None:
            return False
        context = self.context
        while context is not None and context is not private.context_of(op):
            context = context.outer_context
        return context is not None and not (op.type == "Switch" and op.inputs[0] is op.inputs[1])

    def next_serial(self) -> int:
        """The serial number that the graph's next op will get."""
        return int(self.graph.version + self._serial_offset)


def _is_entry(op: tf.Operation) -> bool:
    return op.type in _ENTRIES and ("Switch" in op.type or op.get_attr("is_constant"))


def writers(handle: tf.Tensor, among: Callable[[tf.Operation], bool]) -> list[tf.Operation]:
    """The ops for which ``among`` holds that may write to a variable, directly or inside a branch or a loop."""
    found, pending = [], [handle]
    while pending:
        tensor = pending.pop()
        for op in filter(among, tensor.consumers()):
            if op.type in _FORWARDERS:
                pending.extend(op.outputs)
            elif private_tape.may_write(op, tensor):
                found.append(op)
    return found


def _kind(op: tf.Operation) -> str:
    """An op's type, with its switches and rates, such as ``is_training`` and ``alpha``."""
    if op.type in INLINED | WHILES:  # Under a persistent tape or two tapes, TensorFlow wraps a cond or loop in a call.
        return "cond, loop or call"
    attrs = sorted(op.node_def.attr.items())
    settings = [f"{name}={op.get_attr(name)}" for name, value in attrs if name[0] != "_" and (value.b or value.f)]
    return f"{op.type}({', '.join(settings)})" if settings else str(op.type)


def computation(ops: Iterable[tf.Operation]) -> collections.Counter[str]:
    """How many ops of each kind compute floating-point values."""
    return collections.Counter(
        _kind(op)
        for op in ops
        if op.type not in _PLUMBING and any(out.dtype.is_floating or out.dtype.is_complex for out in op.outputs)
    )


def constants(ops: Iterable[tf.Operation]) -> set[int]:
    """A hash of the value of each numeric constant."""
    return {
        hash(op.get_attr("value").SerializeToString(deterministic=True))
        for op in ops
        if op.type == "Const" and op.outputs[0].dtype != tf.string
    }
