"""Tell whether two calls of a function computed the same, and name the first thing that differs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from gradcheckpoint.functional import effects
from gradcheckpoint.functional.link import is_link
from gradcheckpoint.functional.trace import Trace, aliases
from gradcheckpoint.graph import pins, private_tape
from gradcheckpoint.graph.facts import ENTERS, NEXT_ITERATIONS, SWITCHES
from gradcheckpoint.graph.functions import CALLERS

# The labels of expressions that have no op.
TENSOR = "read another tensor or variable"
CONSTANT = "used another constant"
STORED = "reused a tensor that its first call had computed from a differentiated one, and stored"


class Expressions:
    """Numbers expressions, so that two get the same number if they apply the same ops to the same tensors."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[str, Hashable, tuple[int, ...]], int] = {}
        self._keys: list[tuple[str, Hashable, tuple[int, ...]]] = []

    def __len__(self) -> int:
        return len(self._keys)

    def number(self, label: str, detail: Hashable, inputs: Sequence[int] = ()) -> int:
        """``label`` is the type of an op or one of the labels above, and ``detail`` tells such expressions apart."""
        key = label, detail, tuple(inputs)
        if key not in self._numbers:
            self._numbers[key] = len(self._keys)
            self._keys.append(key)
        return self._numbers[key]

    def difference(self, first: Sequence[int], second: Sequence[int]) -> str | None:
        """Say how the results of a second call differ from those of the first, if they do."""
        pair = next(((old, new) for old, new in zip(first, second) if old != new), None)
        while pair is not None:
            (old_label, old_detail, old_inputs), (label, detail, inputs) = (self._keys[number] for number in pair)
            if label == STORED or (label in (TENSOR, CONSTANT) and old_label in (TENSOR, CONSTANT, STORED)):
                return f"it {label}"
            if label != old_label:
                old, new = (f"the op {x}" if x not in (TENSOR, CONSTANT) else "no op" for x in (old_label, label))
                return f"it has {new} where the first call had {old}"
            pair = next(((old, new) for old, new in zip(old_inputs, inputs) if old != new), None)
            if detail != old_detail or len(inputs) != len(old_inputs):
                return f"its op {label} has other {_differing(old_detail, detail)}"
        return None


def _differing(old: Any, new: Any) -> str:
    if isinstance(old, frozenset) and isinstance(new, frozenset) and old != new:
        return f"attributes: {', '.join(sorted({name for name, _ in old ^ new}))}"
    return "inputs or settings"


class Outline:
    """The expressions of the results of a trace."""

    def __init__(
        self,
        trace: Trace,
        results: Sequence[tf.Tensor],
        first: Outline | None = None,
        outside: Callable[[tf.Tensor], tf.Tensor] = lambda tensor: tensor,
    ) -> None:
        """For a second trace, ``outside`` gives the first one's name for a tensor that both read."""
        self.expressions: Expressions = Expressions() if first is None else first.expressions
        self._trace, self._first, self._outside = trace, first, outside
        self._known: dict[int, int] = {}
        ops = trace.ancestors(results)
        for op in ops:
            for tensor in op.outputs:
                self._known[id(tensor)] = self._computed(tensor)
        self.numbers = [self._number(tensor) for tensor in results]
        self.numbers += [self._number(op.outputs[0]) for op in ops if op.type in NEXT_ITERATIONS]

    def _number(self, tensor: tf.Tensor) -> int:
        if self._trace.holds(tensor):  # The way back into a loop has no number yet.
            return self._known.get(id(tensor), self.expressions.number("NextIteration", None))
        names = aliases(self._outside(tensor))
        stored = [name for name in names if self._first is not None and id(name) in self._first._known]
        if self._first is not None and stored:
            trace = self._first._trace
            if any(x.dtype == tf.resource or x.dtype.is_floating for x in trace.inputs(trace.ancestors(stored))):
                return self.expressions.number(STORED, None)
            return self._first._known[id(stored[0])]
        return self.expressions.number(TENSOR, id(names[-1]))

    def _computed(self, tensor: tf.Tensor) -> int:
        op = tensor.op
        if op.type == "Identity" or op.type in ENTERS or op.type in SWITCHES:
            return self._number(op.inputs[0])
        if is_link(op):
            return self._number(op.inputs[tensor.value_index])
        if op.type == "Const":
            return self.expressions.number(CONSTANT, _attributes(op.node_def))
        if op.type in CALLERS:  # A side effect that only the first call has may take more inputs.
            inputs = sorted({self._number(x) for x in op.inputs if x.dtype.is_floating or _is_float_variable(x)})
            contents = tensor.value_index, _contents(op.node_def, op.graph)
            return self.expressions.number("cond, loop or call", contents, inputs)
        # The twin of a random op gets its seed by another way in the second trace.
        used = (
            op.inputs[:1] if pins.is_seeded(op.type) and op.name.rpartition("/")[2].startswith("replay") else op.inputs
        )
        detail = _attributes(op.node_def) | {("output", tensor.value_index)}
        return self.expressions.number(op.type, detail, [self._number(x) for x in used])


def _is_float_variable(tensor: tf.Tensor) -> bool:
    spec = private_tape.variable_spec(tensor) if tensor.dtype == tf.resource else None
    return spec is not None and spec.dtype.is_floating


def _attributes(node: Any) -> frozenset[tuple[str, Any]]:
    items = ((name, value) for name, value in node.attr.items() if not name.startswith("_"))
    return frozenset((name, hash(value.SerializeToString(deterministic=True))) for name, value in items)


def _contents(node: Any, graph: tf.Graph) -> frozenset[Any]:
    """Return the ops that compute the results of the functions that ``node`` calls, at any depth."""
    found: set[Any] = set()
    for name in effects.called_functions(node):
        definition = private_tape.function_definition(name, graph)
        for inner in effects.live_nodes(definition, control=False) if definition is not None else ():
            if inner.op in CALLERS:
                found |= _contents(inner, graph)
            elif inner.op not in ("Identity", "IdentityN"):
                found.add((inner.op, _attributes(inner)))
    return frozenset(found)
