"""Make nodes. A node and its outputs refer to each other, so they are completed after they are made."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ops.facts import kind_of

T = TypeVar("T")


def fill(part: T, **fields: Any) -> T:
    """Set fields of a node, tensor or loop that no graph has been given yet. Only ``read/`` and this file call it."""
    for name, value in fields.items():
        object.__setattr__(part, name, value)
    return part


def synthetic(
    type_: str, suffix: str, inputs: Sequence[Tensor], beside: Node, like: Iterable[Tensor], **fields: Any
) -> Node:
    """Return a new node that the editor builds next to ``beside``, with outputs shaped as ``like``."""
    place = {"device": beside.device, "near": beside.near or beside.op, "branch": beside.branch, "mark": beside.mark}
    node = Node(f"{beside.name}/{suffix}", type_, kind_of(type_), tuple(inputs), **{**place, **fields})
    outputs = (Tensor(node, i, t.dtype, t.itemsize, t.shape, t.static, partial=t.partial) for i, t in enumerate(like))
    return fill(node, outputs=tuple(outputs))


def spec(node: Node, dtype: str, itemsize: int, shape: tuple[int, ...], static: bool = True) -> Tensor:
    """Return a tensor that serves only as a model for ``synthetic``."""
    return Tensor(node, 0, dtype, itemsize, shape, static)
