"""The plain view of a graph that every stage works on. Imports no TensorFlow.

The reader fills the first group of fields of each class, and the stages under ``plan/`` the rest. A stage may add nodes
and change a node's inputs; the ``tf.Graph`` is untouched until the editor makes it agree with a plan.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

from gradcheckpoint.graph.facts import Kind, kind_of


@dataclass(eq=False, repr=False)
class Tensor:
    """One output of a node."""

    node: Node
    index: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    static: bool = True  # whether TensorFlow knows the shape without being told any sizes
    real: Any = None  # the tf.Tensor, if the graph has it

    buffers: tuple[Tensor, ...] = ()  # the step's allocations that it points into; itself, unless it is an alias
    size: int = 0  # bytes that the simulator counts for it, if it is a buffer
    kept: str | None = None  # why it is never recomputed
    needs: int = 0  # see plan/needs.py
    tied: bool = False  # whether all backward readers must see one and the same computation of it

    @property
    def name(self) -> str:
        return self.real.name if self.real is not None else f"{self.node.name}:{self.index}"

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith(("float", "bfloat", "complex"))

    def __repr__(self) -> str:
        return f"<{self.name} {self.shape}>"


@dataclass(eq=False, repr=False)
class Branch:
    """One side of a functional conditional that the view shows as Switch and Merge."""

    predicate: Tensor
    pivot: Tensor
    taken: bool
    outer: Branch | None


@dataclass(frozen=True)
class Hidden:
    """An op inside a call that the view shows as one node. Grappler may still put it among the ops around the call."""

    type: str
    # For each of its inputs, where that same tensor stands among the call's inputs followed by the call's outputs.
    edges: tuple[tuple[int, ...], ...]


@dataclass(eq=False, repr=False)
class Node:
    """An op, or a whole v1 loop."""

    name: str
    type: str
    kind: Kind
    inputs: list[Tensor]
    controls: Sequence[Node] = ()
    device: str = ""
    op: Any = None  # the tf.Operation that it is, or is modelled on; None for the types in edit/synthetic.py
    placed: bool = False  # whether ``op`` is this very node, in the graph already
    near: Any = None  # for a node that is not placed, the op whose device and source line it takes
    branch: Branch | None = None
    scope: str | None = None  # "" under exclude_scope()
    effect: bool = False
    ports: Sequence[tuple[Any, int]] = ()  # for a loop, the (op, slot) that takes each input
    members: Sequence[Any] = ()  # for a loop, its ops
    loop: Any = None  # for a loop, what graph/loops.py knows of it
    hidden: Sequence[Hidden] = ()  # for a call, the ops inside it
    outputs: list[Tensor] = field(default_factory=list)

    forward: bool = False
    constant: bool = False  # Grappler folds it
    alias: bool = False
    reads: tuple[Tensor, ...] = ()  # the buffers behind its inputs
    idle: tuple[Tensor, ...] = ()  # those of them that only a branch taken not to run would read
    makes: tuple[Tensor, ...] = ()  # the outputs that are buffers
    reuses: tuple[Tensor, ...] = ()  # the buffers that it overwrites if it is their last reader
    cost: float = 0.0
    scratch: int = 0
    kept: str | None = None  # why it is never copied
    watches: tuple[Node, ...] = ()  # the variables whose current contents it reads
    needs: int = 0

    def predecessors(self) -> list[Node]:
        return [*(tensor.node for tensor in self.inputs), *self.controls]

    def __repr__(self) -> str:
        return f"<{self.type} {self.name}>"


@dataclass(eq=False, repr=False)
class View:
    """What the losses and the targets need, in an order in which it can run."""

    nodes: list[Node]
    losses: list[Tensor]
    fetches: list[Tensor]  # the targets that are tensors
    goals: list[Node]  # the nodes of all targets
    size: int = 0  # the number of nodes that were read
    closed: bool = False  # a finished function: it runs whole, so no part of it can be fetched or fed
    compiled: bool = False  # by XLA
    by_op: dict[Any, Node] = field(default_factory=dict)
    inlined: dict[Any, tuple[list[Tensor], Node]] = field(default_factory=dict)  # op: its outputs, and its end
    assumed: list[Tensor] = field(default_factory=list)  # inputs whose size was not given
    unknown: list[Tensor] = field(default_factory=list)  # results whose size could not be inferred
    waiters: dict[Node, list[Any]] = field(default_factory=dict)  # variable: what must wait for copies that read it


def synthetic(type_: str, suffix: str, inputs: list[Tensor], beside: Node, like: Iterable[Tensor]) -> Node:
    """Return a new node that the editor builds next to ``beside``, with outputs shaped as ``like``."""
    node = Node(
        f"{beside.name}/{suffix}",
        type_,
        kind_of(type_),
        inputs,
        device=beside.device,
        near=beside.near or beside.op,
        branch=beside.branch,
        scope=beside.scope,
        forward=beside.forward,
    )
    node.outputs = [Tensor(node, i, t.dtype, t.itemsize, t.shape, t.static) for i, t in enumerate(like)]
    return node


def spec(node: Node, dtype: str, itemsize: int, shape: tuple[int, ...], static: bool = True) -> Tensor:
    """Return a tensor that serves only as a model for ``synthetic``."""
    return Tensor(node, 0, dtype, itemsize, shape, static)


def readers_of(nodes: Iterable[Node]) -> dict[Tensor, list[Node]]:
    """Return the nodes that take each tensor as an input."""
    readers: dict[Tensor, list[Node]] = {}
    for node in nodes:
        for tensor in node.inputs:
            readers.setdefault(tensor, []).append(node)
    return readers


def data_ancestors(tensors: list[Tensor], stop_at: Kind | None = None) -> set[Tensor]:
    """Return ``tensors`` and all that they are computed from, without going behind a node of the kind ``stop_at``."""
    found: set[Tensor] = set()
    pending = list(tensors)
    while pending:
        tensor = pending.pop()
        if tensor not in found:
            found.add(tensor)
            if tensor.node.kind is not stop_at:
                pending += tensor.node.inputs
    return found
