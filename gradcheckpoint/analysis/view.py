"""A ``View`` is a graph together with the tables that the analyses have returned for it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar, Union

from gradcheckpoint.ir import sharing
from gradcheckpoint.ir.graph import Graph, Node, Tensor
from gradcheckpoint.ir.loops import Held, Loop, Stack
from gradcheckpoint.machine.model import Machine
from gradcheckpoint.ops.reasons import Reason, Why

K = TypeVar("K")
V = TypeVar("V")
Part = Union[Node, Tensor]


class Table(dict[K, V]):
    """A dict that gives ``default`` for a key that it lacks."""

    def __init__(self, default: V, rows: Mapping[K, V] | None = None) -> None:
        super().__init__(rows or ())
        self.default = default

    def __missing__(self, key: K) -> V:
        return self.default


class Use(NamedTuple):
    """What one run of a node takes in memory and time. A *buffer* is a tensor that the step allocates."""

    constant: bool = False  # Grappler folds it
    alias: bool = False  # its outputs only point into its inputs
    reads: tuple[Tensor, ...] = ()  # the buffers behind its inputs
    makes: tuple[Tensor, ...] = ()  # the outputs that are buffers
    reuses: tuple[Tensor, ...] = ()  # the buffers that it overwrites if it is their last reader
    cost: float = 0.0
    scratch: int = 0  # the bytes that the kernel takes for itself
    idle: tuple[Tensor, ...] = ()  # the buffers among ``reads`` that only a branch taken not to run would read


def _empty(default: Any) -> Any:
    return field(default_factory=partial(Table, default))


@dataclass(frozen=True)
class LoopMemory:
    """What the loops of a step, at every depth, hold and cost. See plan/loops/memory.py."""

    nbytes: Mapping[Tensor, int] = field(default_factory=dict)  # of each stack, and of the iterations under way
    costs: Mapping[Node, float] = _empty(0.0)  # of all iterations of each loop
    dropped: frozenset[Stack] = frozenset()  # the stacks that nothing reads
    added: Mapping[Node, Sequence[Held]] = _empty(())  # the stacks that a plan gives to a loop


@dataclass(frozen=True, eq=False, repr=False)
class View:
    """A graph on a machine, with a table from each analysis. The file that fills a table is named beside it."""

    graph: Graph
    machine: Machine
    forward: frozenset[Node] = frozenset()  # phases.py
    scopes: Mapping[Node, str | None] = _empty(None)  # scoped.py; "" under exclude_scope()
    needs: Mapping[Part, int] = _empty(0)  # needs.py
    conditions: int = 0  # needs.py: the bits of ``needs`` that stand for branches
    overwritten: frozenset[Node] = frozenset()  # variable_buffers.py: reads of a variable that the forward pass updates
    copying: frozenset[Node] = frozenset()  # variable_buffers.py: reads and updates that copy their variable
    workspaces: Mapping[Node, int] = field(default_factory=dict)  # read/compiled_calls.py: the bytes inside a call
    uses: Mapping[Node, Use] = _empty(Use())  # buffers.py
    behind: Mapping[Tensor, tuple[Tensor, ...]] = _empty(())  # buffers.py: the buffers that each tensor points into
    sizes: Mapping[Tensor, int] = _empty(0)  # buffers.py: the bytes that the simulator counts for each buffer
    kept: Mapping[Part, Why] = field(default_factory=dict)  # keeps.py: nodes never copied, tensors never recomputed
    pure_calls: frozenset[Node] = frozenset()  # calls.py: the conds and calls of a body that may be copied whole
    watches: Mapping[Node, Sequence[Node]] = _empty(())  # variables.py: the variables whose contents each node reads
    waiters: Mapping[Node, Sequence[Any]] = _empty(())  # variables.py: the ops that must wait for such copies
    tied: frozenset[Tensor] = frozenset()  # passes/comparisons.py: all gradients must see one computation of these
    loops: LoopMemory = field(default_factory=LoopMemory)
    bodies: Mapping[Loop, View] = field(default_factory=dict)  # of the loops at every depth

    @property
    def nodes(self) -> Sequence[Node]:
        return self.graph.nodes

    @property
    def inputs(self) -> Mapping[Node, Sequence[Tensor]]:
        return self.graph.inputs

    @property
    def controls(self) -> Mapping[Node, Sequence[Node]]:
        return self.graph.controls

    @cached_property
    def folded(self) -> frozenset[Node]:
        """The nodes that Grappler makes constants of."""
        return frozenset(node for node, use in self.uses.items() if use.constant)

    def nbytes(self, tensor: Tensor) -> int:
        """Return the size of a tensor, or of a stack as it is now planned."""
        return self.loops.nbytes.get(tensor) or tensor.nbytes

    def why_kept(self, buffer: Tensor) -> Why | None:
        """Return why a buffer is never recomputed, or None if it may be."""
        why = self.kept.get(buffer) or self.kept.get(buffer.node)
        return why or (None if buffer.node in self.forward else Why(Reason.BACKWARD))

    def reads_forward(self, tensor: Tensor) -> bool:
        """Return whether ``tensor`` points into a buffer of the forward pass."""
        return any(buffer.node in self.forward for buffer in self.behind[tensor])

    def references(self, starts: Iterable[Tensor] = ()) -> dict[Tensor, Tensor]:
        """Return each tensor that may point into a reference variable or one of ``starts``, with that source."""
        return sharing.references(self.nodes, {tensor: tensor for tensor in starts}, self.folded, self.pure_calls)

    def forward_nodes(self) -> Iterator[tuple[Node, str | None]]:
        """Yield each node of the forward pass, those in its loops too, with its scope."""
        yield from ((node, self.scopes[node]) for node in self.nodes if node in self.forward)
        for loop, body in self.bodies.items():
            if loop.forward is None:
                yield from ((node, body.scopes[node]) for node in (*body.nodes, *loop.parts))

    def notes(self, node: Node) -> Iterator[str]:
        """Yield what the tables say of ``node``, for ``ir.dump``."""
        use, why = self.uses[node], self.kept.get(node) or next(filter(None, map(self.kept.get, node.outputs)), None)
        yield "forward" if node in self.forward else "backward"
        if use.constant or use.alias or use.makes:
            yield "constant" if use.constant else "alias" if use.alias else f"{sum(map(self.nbytes, use.makes))} bytes"
        if self.scopes[node]:
            yield f"scope {self.scopes[node]}"
        if why:
            yield f"kept: {why.reason.name}"
