"""What a node that works in pieces stands for. ``plan/regions/`` makes these, and ``edit/pieces/`` builds them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Optional

from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ir.traversal import reach
from gradcheckpoint.ops.axes import Axes, Label

Dims = tuple[Optional[int], ...]  # None for a size that may differ from step to step


class Selection(NamedTuple):
    """The rows that a mask picks from a split axis, as ``tf.boolean_mask`` does.

    They count as rows of their own. A piece has those that were picked from its rows, which may be none.
    """

    where: Tensor  # the positions that are picked
    column: int | None  # the one that names the split axis, or None if the positions are a plain list
    size: int  # of that axis, in the plan
    outer: int  # of the cut on that axis


class Cut(NamedTuple):
    """Where a tensor is split into a region's rows.

    A reshape may have merged the rows with other axes. They then lie within ``axis``, and come round ``outer`` times.
    """

    axis: int
    outer: int
    selection: Selection | None = None  # whose rows these are, if not the region's


Place = tuple[Tensor, Cut]


@dataclass(frozen=True, eq=False)
class Site:
    """An op that has an axis rule."""

    node: Node
    axes: Axes
    inputs: Sequence[Tensor]
    dims: Mapping[Tensor, Dims]  # of its outputs, and of its inputs that are no operands
    fixed: Mapping[int, Any]  # by slot, the values of the operands that are the same in every step

    def is_inlined(self, slot: int) -> bool:
        """Return whether a loop makes this input itself, as it is a small constant or the shape of a piece."""
        return slot in self.fixed or slot == self.axes.shape_slot


@dataclass(frozen=True, eq=False)
class Member:
    """An op of a region. An input without a cut is read whole, and an output without one is summed over the pieces."""

    site: Site
    label: Label
    cuts_in: Sequence[Cut | None]
    cuts_out: Sequence[Cut | None]

    @property
    def node(self) -> Node:
        return self.site.node

    @property
    def indices(self) -> Tensor:
        """The input that names rows of the split axis, for an op that gathers or scatters."""
        return self.site.inputs[self.site.axes.indexed[self.label][0]]

    def split_inputs(self) -> Iterator[Place]:
        return ((tensor, cut) for tensor, cut in zip(self.site.inputs, self.cuts_in) if cut)

    def split_outputs(self) -> Iterator[Place]:
        return ((tensor, cut) for tensor, cut in zip(self.node.outputs, self.cuts_out) if cut)

    def places(self) -> list[Place]:
        return [*self.split_inputs(), *self.split_outputs()]

    def sides(self) -> tuple[Place, Place] | None:
        """If this op picks rows or puts them back, return the place with all rows and that with the picked ones."""
        places = sorted(self.places(), key=lambda place: place[1].selection is not None)
        return (places[0], places[-1]) if places[0][1].selection != places[-1][1].selection else None


class Touching(dict[Place, list[Member]]):
    """For each place of some members, those that read or make it."""

    def __init__(self, members: Iterable[Member]) -> None:
        for member in members:
            for place in member.places():
                self.setdefault(place, []).append(member)

    def reached_from(self, places: Iterable[Place]) -> Collection[Place]:
        """Return the places that members connect with these. Each comes after one that it is connected with."""
        return reach(places, lambda place: [other for member in self[place] for other in member.places()])


@dataclass(frozen=True, eq=False)
class Sweep:
    """The ops that one loop runs on each piece."""

    members: Sequence[Member]
    reads: Sequence[Tensor]  # from outside the loop
    results: Sequence[Tensor]
    constants: Sequence[Tensor]  # the scalars that the loop makes again for itself
    waits: Sequence[Node]
    anchors: Sequence[Place]  # in each connected part, an axis that is the region's rows and nothing else
    is_forward: bool


@dataclass(frozen=True, eq=False)
class Pieces:
    """What a node of the type ``Pieces`` does. Its inputs are the reads of the sweep, and then shapes."""

    sweep: Sweep
    shapes: Mapping[Tensor, int]  # for each tensor whose size may vary, the input that holds its shape
    seed: Tensor  # the largest tensor of the region, which gives it its name
    axis: int
    rows: int  # in a piece, at the plan's sizes
    is_compiled: bool
    scratch: int
    forward_cost: float  # of the forward ops that no earlier loop has run
    repeated_cost: float  # of the ops that an earlier loop has run
    overhead: float  # of slicing, summing and launching more ops
    cost: float  # of all that the loop does

    @property
    def count(self) -> int:
        return -(-self.seed.shape[self.axis] // self.rows)


@dataclass(frozen=True, eq=False)
class ShapeOf:
    """What a node of the type ``ShapeOf`` does: it finds the shape of a tensor that is never made."""

    site: Site
    tensor: Tensor
    shapes: Mapping[Tensor, int]  # as for ``Pieces``
    operands: Mapping[int, int]  # for each operand of the site that may vary, the input that holds it


class Measure(NamedTuple):
    """What a node of the type ``Measure`` gives: the result of a ``Shape``, ``Size`` or ``Rank``, from a shape."""

    type: str
    dims: Dims
