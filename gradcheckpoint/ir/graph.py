"""The graph that every stage works on. Nothing in it changes once it has been read.

A ``Node`` holds what was read of one op. A pass returns a new ``Graph``, which shares the old one's nodes, may have
more, and may give a node other inputs. So a table that is keyed by nodes and tensors stays valid from pass to pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

from gradcheckpoint.ir.traversal import reach
from gradcheckpoint.ops.facts import Kind

ASSUMED_SIZE = 32  # of a dimension, or of the iterations of a loop, that nothing tells
COPY_SUFFIX = "/copy"  # after the name of the op that is copied


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """One output of a node."""

    node: Node
    index: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    static: bool = True  # whether TensorFlow knows the shape without being told any sizes
    real: Any = None  # the tf.Tensor, if the tf.Graph has it
    is_reference: bool = False  # whether its dtype is that of a reference variable, such as float32_ref
    partial: tuple[int | None, ...] | None = None  # what TensorFlow knows of a shape that is not static

    @property
    def known_shape(self) -> tuple[int | None, ...] | None:
        """The sizes that hold in every step, with None for the others. It is None itself if the rank is not known."""
        return self.shape if self.static else self.partial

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


@dataclass(frozen=True, eq=False, repr=False)
class Branch:
    """One side of a functional conditional that the graph shows as Switch and Merge."""

    predicate: Tensor
    pivot: Tensor
    taken: bool
    outer: Branch | None


@dataclass(frozen=True)
class Hidden:
    """An op inside a call that the graph shows as one node. Grappler may still put it among the ops around the call."""

    type: str
    # For each input of the hidden op, where that tensor stands among the call's inputs followed by the call's outputs.
    edges: tuple[tuple[int, ...], ...]


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An op, or a whole Switch/Merge loop.

    ``inputs`` are the tensors that the node was read or made with. A pass may put others with the same values in their
    place, so ask ``Graph.inputs`` for the edges, and use this field only for values, shapes and dtypes. A region that
    runs in pieces changes control edges too, so the stages after it ask ``Graph.controls`` for those.
    """

    name: str
    type: str
    kind: Kind
    inputs: Sequence[Tensor]
    controls: Sequence[Node] = ()
    device: str = ""
    op: Any = None  # the tf.Operation that it is, or is modelled on; None for the types in edit/synthetic.py
    placed: bool = False  # whether ``op`` is this very node, in the tf.Graph already
    near: Any = None  # for a node that is not placed, the op whose device and source line it takes
    branch: Branch | None = None
    mark: str | None = None  # the scope() that it was made in; "" under exclude_scope()
    effect: bool = False
    # The (op, slot) that takes each input, for a node with further inputs that only show which memory it holds.
    ports: Sequence[tuple[Any, int]] = ()
    members: Sequence[Any] = ()  # for a Switch/Merge loop, its ops
    loop: Any = None  # for a loop, the ``Loop`` of ir/loops.py
    hidden: Sequence[Hidden] = ()  # for a call, the ops inside it
    detail: Any = None  # for the nodes of a region that runs in pieces, a value of ir/pieces.py
    outputs: Sequence[Tensor] = ()

    def __repr__(self) -> str:
        return f"<{self.type} {self.name}>"


class _Edges(dict):
    """The edges of a graph's nodes. It also answers for a node that a pass has dropped, or that lies in a call."""

    def __init__(self, of: Callable[[Node], Sequence[Any]], nodes: Iterable[Node]) -> None:
        super().__init__((node, of(node)) for node in nodes)
        self._of = of

    def __missing__(self, node: Node) -> Sequence[Any]:
        return self._of(node)


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """What the losses and the targets need, in an order in which it can run."""

    nodes: Sequence[Node]
    losses: Sequence[Tensor] = ()
    fetches: Sequence[Tensor] = ()  # the targets that are tensors
    goals: Sequence[Node] = ()  # the nodes of all targets
    rerouted: Mapping[Node, Sequence[Tensor]] = field(default_factory=dict)  # the inputs that passes have changed
    rewaited: Mapping[Node, Sequence[Node]] = field(default_factory=dict)  # the same for control inputs
    size: int = 0  # the number of nodes that were read
    closed: bool = False  # a finished function: it runs whole, so no part of it can be fetched or fed
    asks_for_xla: bool = False
    by_op: Mapping[Any, Node] = field(default_factory=dict)
    inlined: Mapping[Any, tuple[Sequence[Tensor], Node]] = field(default_factory=dict)  # op: its outputs, and its end
    assumed: Sequence[Tensor] = ()  # inputs whose size was not given
    unknown: Sequence[Tensor] = ()  # results whose size could not be inferred
    value_of: Callable[[Tensor], Any] = lambda tensor: None  # a short integer tensor at the planned sizes, or None

    @cached_property
    def inputs(self) -> Mapping[Node, Sequence[Tensor]]:
        """The tensors that each node reads in this graph."""
        rerouted = self.rerouted
        return _Edges(lambda node: rerouted.get(node, node.inputs), self.nodes)

    @cached_property
    def controls(self) -> Mapping[Node, Sequence[Node]]:
        """The nodes that each node waits for in this graph."""
        rewaited = self.rewaited
        return _Edges(lambda node: rewaited.get(node, node.controls), self.nodes)

    @cached_property
    def predecessors(self) -> Mapping[Node, Sequence[Node]]:
        """The nodes that each node reads or waits for."""
        inputs, controls = self.inputs, self.controls
        return _Edges(lambda node: (*[tensor.node for tensor in inputs[node]], *controls[node]), self.nodes)

    @cached_property
    def ends(self) -> frozenset[Node]:
        """The nodes of the losses and of the targets."""
        return frozenset({*self.goals, *(loss.node for loss in self.losses)})

    def needed(self) -> tuple[Node, ...]:
        """Return the nodes that a loss or a target needs."""
        needed, inputs, rewaited = set(self.ends), self.inputs, self.rewaited
        for node in reversed(self.nodes):
            if node in needed:
                needed.update([tensor.node for tensor in inputs[node]], rewaited.get(node, node.controls))
        return tuple(node for node in self.nodes if node in needed)

    def readers(self, nodes: Iterable[Node]) -> dict[Tensor, list[Node]]:
        """Return, for each tensor, those of ``nodes`` that take it as an input."""
        readers: dict[Tensor, list[Node]] = {}
        for node in nodes:
            for tensor in self.inputs[node]:
                readers.setdefault(tensor, []).append(node)
        return readers

    def tensors_for(self, reals: Iterable[Any]) -> list[Tensor]:
        """Return the tensors that stand for the given ``tf.Tensor`` objects, where the step needs them."""
        found = []
        for real in reals:
            if real.op in self.inlined:
                found.append(self.inlined[real.op][0][real.value_index])
            elif real.op in self.by_op:
                found += [t for t in self.by_op[real.op].outputs if t.real is real and t.name == real.name]
        return found


def data_ancestors(tensors: Iterable[Tensor], stop_at: Kind | None = None) -> set[Tensor]:
    """Return ``tensors`` and all that they are computed from, without going behind a node of the kind ``stop_at``."""
    return set(reach(tensors, lambda tensor: () if tensor.node.kind is stop_at else tensor.node.inputs))
