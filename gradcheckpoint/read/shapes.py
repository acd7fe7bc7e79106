"""Sizes for the dimensions that a graph leaves unknown.

Each op with an unknown size is made again in a scratch graph, on inputs of known shape, so that TensorFlow's own shape
function answers. Short integer tensors are evaluated there too, which carries sizes through computed reshapes. Answers
are remembered by op type, attributes and inputs, so repeated layers and repeated reads cost nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, Optional

import numpy as np
import tensorflow as tf

from gradcheckpoint.ir import traversal
from gradcheckpoint.ir.build import fill
from gradcheckpoint.ir.graph import ASSUMED_SIZE, Node, Tensor
from gradcheckpoint.ir.loops import unwrapped
from gradcheckpoint.ops.facts import LONGEST_OPERAND, PURE, SWITCHES, Kind
from gradcheckpoint.read.arrays import Arrays
from gradcheckpoint.tf import private, private_files, private_loops

_MOST_UNKNOWN = 8
_MOST_ANSWERS = 20_000
_CUDNN = ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")
_CUDNN_GATES = {b"lstm": 4, b"gru": 3}  # its reserve space holds at least these, and one state, for each step
# The results of these ops have a size that depends on the data. Memory must suffice for the largest, which is this.
_UPPER_BOUNDS: dict[str, Callable[..., tuple[int, ...]]] = {
    "Where": lambda mask: (prod(mask), len(mask)),
    "DynamicPartition": lambda data, partitions: (prod(partitions), *data[len(partitions) :]),
    **dict.fromkeys(("ListDiff", "Unique", "UniqueWithCounts"), lambda values, *_: values),
}

Partial = Optional[tuple[Optional[int], ...]]

_answers: dict[Any, list[tuple[Partial, Any]]] = {}  # this cache holds no tf.Graph alive


class Guess(tuple):
    """A shape that is given for an input, but that counts as assumed."""


class Sample(tuple):
    """The shape of one batch of an input whose length varies. A later batch may be longer."""


class Filled(tuple):
    """The shape of an integer input whose entries are all ``value``, as the lengths of the longest sequences are."""

    value: int

    def __new__(cls, shape: tuple[int, ...], value: int) -> Filled:
        filled = super().__new__(cls, shape)
        filled.value = value
        return filled


def has_open_length(tensor: tf.Tensor) -> bool:
    """Return whether more than the batch size of an input is unknown."""
    return tensor.shape.rank is None or None in tensor.shape.as_list()[1:]


class Sizer:
    """Gives every tensor a full shape. Nodes must be shown to it in order."""

    def __init__(self, given: dict[str, tuple[int, ...]], dynamic: bool) -> None:
        self.assumed: list[Tensor] = []
        self.unknown: list[Tensor] = []
        self.arrays = Arrays()
        self._given = given
        self._dynamic = dynamic  # whether there is an open shape or a loop; if not, values are of no use
        self._values: dict[Tensor, Any] = {}
        self._handles: dict[Tensor, Tensor] = {}  # a handle in a loop: the same outside all loops
        self._scratch = tf.Graph()

    def size(self, node: Node, known: list[Partial]) -> None:
        """Set the shapes of the node's outputs, of which ``known`` is what the graph says."""
        outputs = node.outputs
        for tensor, shape in zip(outputs, known):
            fill(tensor, static=shape is not None and None not in shape, partial=shape)
        answers = self.arrays.follow(node, self._value) or []
        if not answers and (
            not all(tensor.static for tensor in outputs) or (self._dynamic and self._may_have_value(node, known))
        ):
            answers = self._infer(node)
        for index, (tensor, shape) in enumerate(zip(outputs, known)):
            inferred, value = answers[index] if index < len(answers) else (None, None)
            fill(tensor, shape=shape if tensor.static else self._complete(tensor, shape, inferred))
            if isinstance(given := self._given.get(tensor.name), Filled):
                value = np.full(tensor.shape, given.value, tensor.dtype)
            if value is not None:
                self._values[tensor] = value

    def follow_values(self) -> None:
        """Evaluate short integer tensors from here on."""
        self._dynamic = True

    def pass_on(self, source: Tensor, tensor: Tensor, known: Partial, is_unchanged: bool) -> None:
        """Size ``tensor``, which is ``source`` on the other side of a loop's edge."""
        static = known is not None and None not in known
        fill(tensor, static=static, shape=known if static else self._given.get(tensor.name, source.shape))
        fill(tensor, partial=source.known_shape if is_unchanged else known)
        if tensor.dtype == "resource":
            self._handles[tensor] = self._handles.get(unwrapped(source), unwrapped(source))
        if source in self.arrays:
            self.arrays[tensor] = self.arrays[source]
        if is_unchanged and self._value(source) is not None:
            self._values[tensor] = self._values[source]

    def number(self, tensor: Tensor) -> int | None:
        """Return the value of an integer scalar, if it follows from the sizes."""
        value = self._value(tensor)
        return None if value is None or value.size != 1 else int(value.item())

    def value_of(self, wanted: Tensor) -> Any:
        """Return the value of a short integer tensor, if it follows from the sizes. It is worked out on demand."""

        def sources(tensor: Tensor) -> Sequence[Tensor]:
            is_computed = self._value(tensor) is None and tensor.node.kind in PURE and not tensor.is_float
            return tensor.node.inputs if is_computed and tensor.node.kind is not Kind.SHAPE else ()

        for tensor in traversal.sort([wanted], sources, repr):
            node = tensor.node
            is_known = node.kind is Kind.SHAPE or all(self._value(source) is not None for source in node.inputs)
            if self._value(tensor) is None and node.kind in PURE and node.op is not None and is_known:
                self._values.update((t, v) for t, (_, v) in zip(node.outputs, self._infer(node)) if v is not None)
        return self._value(wanted)

    def _may_have_value(self, node: Node, known: list[Partial]) -> bool:
        if node.kind not in PURE or not node.outputs or not _is_index(node.outputs[0].dtype, known[0]):
            return False
        return node.kind is Kind.SHAPE or node.type == "Minimum" or self._value(node.inputs[0]) is not None

    def _value(self, tensor: Tensor) -> Any:
        node = tensor.node
        if tensor not in self._values and _is_index(tensor.dtype, tensor.shape):
            if node.kind is Kind.CONSTANT:
                self._values[tensor] = tf.make_ndarray(node.op.get_attr("value"))
            elif node.type in SWITCHES:
                return self._value(node.inputs[0])
        return self._values.get(tensor)

    def _infer(self, node: Node) -> list[tuple[Partial, Any]]:
        inputs = node.inputs
        if node.kind is Kind.SHAPE:
            measure: Any = {"Size": prod, "Rank": len}.get(node.type, tuple)
            values = [np.array(measure(t.shape)).astype(node.outputs[0].dtype) for t in inputs]
            return [(value.shape, value) for value in values]
        if node.type in SWITCHES or node.type in ("Identity", "StopGradient", "PlaceholderWithDefault"):
            return [(inputs[0].shape, self._value(inputs[0]))] * len(node.outputs)
        if node.type == "Merge":
            largest = max(inputs, key=lambda tensor: tensor.nbytes)
            return [(largest.shape, self._value(largest))]
        if node.type == "VariableShape" and (whole := self._variable_shape(inputs[0])) and None not in whole:
            return [((len(whole),), np.array(whole, node.outputs[0].dtype))]
        if node.type == "ReadVariableOp":
            return [(self._variable_shape(inputs[0]), None)]
        if node.type == "ResourceGather":
            shape = private.static_shape(node.op.outputs[0])
            if shape is None and (whole := self._variable_shape(inputs[0])):
                return [(inputs[1].shape + whole[1:], None)]
            return [(inputs[1].shape + (shape or ())[len(inputs[1].shape) :], None)]
        if node.type in _UPPER_BOUNDS:
            return [(_UPPER_BOUNDS[node.type](*(tensor.shape for tensor in inputs)), None)] * len(node.outputs)
        if node.type == "Minimum" and all(tensor.static and not tensor.shape for tensor in inputs):
            # A loop's length is often the least of a size and of something fed. Memory must suffice for the size.
            bounds = [value for value in map(self._value, inputs) if value is not None]
            return [((), min(bounds, default=None))]
        if not inputs or any(tensor.dtype in ("resource", "variant") for tensor in inputs):
            return []
        if private_files.op_def(node.type) is None:  # a Defun call, whose function the scratch graph lacks
            return []
        node_def = private.NodeDef(op=node.type)
        for name, attribute in node.op.node_def.attr.items():
            if not name.startswith("_"):
                node_def.attr[name].CopyFrom(attribute)
        values = [self._value(tensor) for tensor in inputs]
        key = (
            node_def.SerializeToString(deterministic=True),
            *((t.dtype, t.shape, None if value is None else value.tobytes()) for t, value in zip(inputs, values)),
        )
        answers = _answers.get(key)
        if answers is None:
            if len(_answers) >= _MOST_ANSWERS:
                _answers.clear()
            answers = _answers[key] = self._ask(node, node_def, values)
        return answers

    def _variable_shape(self, handle: Tensor) -> Partial:
        """A function's body does not know the shapes of the variables that it is passed."""
        handle = unwrapped(handle)
        real = self._handles.get(handle, handle).real
        return None if real is None else private_loops.variable_shape(real)

    def _ask(self, node: Node, node_def: Any, values: list[Any]) -> list[tuple[Partial, Any]]:
        with self._scratch.as_default():
            node_def.name = self._scratch.unique_name("op")
            try:
                stand_ins = [
                    tf.compat.v1.placeholder(tensor.dtype, tensor.shape) if value is None else tf.constant(value)
                    for tensor, value in zip(node.inputs, values)
                ]
                op = private.create_op(self._scratch, node_def, stand_ins)
            except (ValueError, TypeError, tf.errors.OpError):
                return []  # the assumed sizes do not fit together, or the op wants a reference
        computable = node.kind in PURE and all(value is not None for value in values)
        answers = []
        for tensor, output in zip(node.outputs, op.outputs):
            shape = private.static_shape(output)
            is_wanted = _is_index(tensor.dtype, shape) or _is_lengths(tensor.dtype, shape, values)
            wanted = computable and (is_wanted or node.type == "BroadcastGradientArgs")
            value = private.evaluate(output) if wanted else None
            answers.append((shape, None) if value is None else (np.shape(value), np.asarray(value)))
        return answers

    def _complete(self, tensor: Tensor, known: Partial, inferred: Partial) -> tuple[int, ...]:
        node = tensor.node
        if tensor.name in self._given:
            self.assumed += [tensor] if isinstance(self._given[tensor.name], Guess) else []
            self.unknown += [tensor] if isinstance(self._given[tensor.name], Sample) else []
            return self._given[tensor.name]
        if inferred is not None and inferred.count(None) > _MOST_UNKNOWN:
            inferred = None  # its rank follows from a length that was assumed
        if known is not None and (inferred is None or len(inferred) != len(known)):
            inferred = known
        elif known is not None and inferred is not None:
            inferred = tuple(found if dim is None else dim for dim, found in zip(known, inferred))
        if inferred is not None and None not in inferred:
            return inferred  # type: ignore[return-value]
        is_input = node.kind is Kind.FEED or node.type.startswith(("IteratorGetNext", "QueueDequeue"))
        is_flag = inferred is None and tensor.dtype == "bool"
        if not (is_flag or tensor.dtype in ("resource", "variant") or _is_index(tensor.dtype, inferred, not is_input)):
            (self.assumed if is_input else self.unknown).append(tensor)
        if node.type in _CUDNN and tensor.index >= 3:
            # Only cuDNN knows the size of what it keeps for the backward pass. Output 4 is empty, or lies on the host.
            gates = _CUDNN_GATES.get(node.op.get_attr("rnn_mode"), 1)
            return ((gates + 1) * prod(node.outputs[0].shape) if tensor.index == 3 else 0,)
        models = [t.shape for t in node.inputs if t.is_float and (inferred is None or len(t.shape) == len(inferred))]
        model = max(models, key=prod, default=None)
        if inferred is None:
            return model or ()
        return tuple(dim if dim is not None else model[i] if model else ASSUMED_SIZE for i, dim in enumerate(inferred))


def _is_lengths(dtype: str, shape: Partial, sources: list[Any]) -> bool:
    """Return whether a tensor has one integer for each entry of a vector whose value is known."""
    return dtype in ("int32", "int64") and any(np.ndim(value) == 1 and value.shape == shape for value in sources)


def _is_index(dtype: str, shape: Partial, if_unknown: bool = False) -> bool:
    """Return whether a tensor looks like a shape, a list of axes or a table of paddings."""
    if dtype not in ("int32", "int64"):
        return False
    if shape is None or None in shape:
        return if_unknown and len(shape or ()) <= 1
    return prod(shape) <= LONGEST_OPERAND  # type: ignore[arg-type]
