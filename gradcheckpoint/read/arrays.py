"""The sizes of TensorArrays and of the lists and stacks of loops, which a graph shows only as handles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from gradcheckpoint.ir.build import fill
from gradcheckpoint.ir.graph import Node, Tensor

# For each op that fills an array: the input that it takes, and whether that is all items or one.
WRITES = {
    "StackPushV2": (1, False),
    "TensorArrayScatterV3": (2, True),
    "TensorArrayWriteV3": (2, False),
    "TensorListFromTensor": (0, True),
    "TensorListPushBack": (1, False),
    "TensorListScatter": (0, True),
    "TensorListScatterIntoExistingList": (1, True),
    "TensorListScatterV2": (0, True),
    "TensorListSetItem": (2, False),
}
# For each op that reads one item: the output that it is.
_ITEMS = {"StackPopV2": 0, "TensorArrayReadV3": 0, "TensorListGetItem": 0, "TensorListPopBack": 1}
_GATHERS = frozenset({"TensorArrayGatherV3", "TensorListGather", "TensorListStack"})
_CONCATS = frozenset({"TensorArrayConcatV3", "TensorListConcat", "TensorListConcatV2"})
READS = _GATHERS | _CONCATS | _ITEMS.keys()
_LENGTHS = {"TensorArrayV3": 0, "TensorListReserve": 1}
_NEW = frozenset(
    {*_LENGTHS, "EmptyTensorList", "StackV2", "TensorListFromTensor", "TensorListScatter", "TensorListScatterV2"}
)
_PREFIXES = ("TensorArray", "TensorList", "StackP")


@dataclass(eq=False)
class Array:
    """What is known of the items behind a handle."""

    length: int | None = None
    item: Tensor | None = None  # a model of one item
    gradient: Array | None = None
    held: Tensor | None = None  # the contents of a v1 TensorArray, as its latest writer leaves them

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length or 0, *(self.item.shape if self.item else ()))

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.item.itemsize if self.item else 0


class Arrays(dict[Tensor, Array]):
    """The array behind each handle. Nodes must be shown to it in order."""

    def follow(self, node: Node, value: Callable[[Tensor], Any]) -> list[tuple[Any, Any]] | None:
        """Note what ``node`` does to an array. Return the shape and value of its outputs, if it is an array op."""
        type_, inputs, outputs = node.type, node.inputs, node.outputs
        array = self.get(inputs[0]) if inputs else None
        if type_ in _NEW:
            length = value(inputs[_LENGTHS[type_]]) if type_ in _LENGTHS else None
            array = Array(int(length) if length is not None and length > 0 else None)
        elif array is None:
            return None
        elif type_ == "TensorArrayGradV3":
            array.gradient = array = array.gradient or Array(array.length, array.item)
        elif type_ == "ZerosLike":
            array = Array(array.length, array.item)
        elif not type_.startswith(_PREFIXES) and type_ not in ("Identity", "Switch", "Merge", "AddN", "StopGradient"):
            return None
        self.update((tensor, array) for tensor in outputs if tensor.dtype in ("resource", "variant"))
        if type_ in WRITES:
            index, is_whole = WRITES[type_]
            array.item = written = inputs[index]
            if type_ == "StackPushV2":  # its output is its input
                fill(outputs[0], itemsize=0)
                return [(written.shape, None)]
            if is_whole and written.shape:
                array.length, array.item = written.shape[0], replace(written, shape=written.shape[1:])
        elif type_ in ("TensorArraySizeV3", "TensorListLength") and array.length is not None:
            return [((), np.int32(array.length))]
        elif array.item is not None:
            return self._read(node, array, array.item, value)
        return []

    def _read(self, node: Node, array: Array, item: Tensor, value: Callable[[Tensor], Any]) -> list[tuple[Any, Any]]:
        if node.type in _ITEMS:
            index = _ITEMS[node.type]
            if item.dtype == "variant":  # a list of lists
                self[node.outputs[index]] = self.get(item) or Array()
            return [((), None)] * index + [(item.shape, value(item) if "Pop" in node.type else None)]
        if node.type == "TensorListElementShape":
            return [((len(item.shape),), np.array(item.shape, node.outputs[0].dtype))]
        if node.type in _GATHERS:
            return [((array.length, *item.shape), None)]
        if node.type in _CONCATS and array.length is not None and item.shape:
            return [((array.length * item.shape[0], *item.shape[1:]), None), ((array.length,), None)]
        return []
