"""The memory and the time that a region's loops take, for any size of piece."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil

from gradcheckpoint.analysis.view import View
from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ir.pieces import Member, Pieces, Sweep
from gradcheckpoint.machine import costs
from gradcheckpoint.ops.facts import OVERWRITES, Kind
from gradcheckpoint.plan.regions.sweeps import Region

_SUM_BYTES = 4  # Pieces in half precision are summed in float32.
_LOOP_OPS = 16  # about so many small ops make up a turn of the loop itself
_UNCACHED = 2  # What every piece reads whole has left the cache, and a product lays it out anew each time.
_NEAR = 0.75  # A size that divides the rows is taken if it is at least this share of the one that is wanted.


@dataclass(frozen=True)
class _Price:
    """The parts of one loop's memory and time."""

    growing: int  # the working memory if a piece had all rows
    steady: int  # the working memory that a piece of any size takes
    edge: int  # the buffers that the loop reads, and those that it fills piece by piece
    sums: int
    work: float
    forward: float
    repeated: float
    once: float  # for cutting inputs and gathering results
    each: float  # for each piece


class Priced:
    """A region with its prices."""

    def __init__(self, view: View, region: Region) -> None:
        self.region, self._view = region, view
        self._rows = region.seed.shape[region.axis]
        self._largest = max(t.nbytes for member in region.members.values() for t, _ in member.split_outputs())
        done: set[Node] = set()
        self._prices: dict[Sweep, _Price] = {}
        for sweep in region.sweeps:
            self._prices[sweep] = _price_of(view, sweep, done)
            done.update(member.node for member in sweep.members)

    def rows(self, room: int, most_overhead: float) -> int:
        """Return the rows of the largest piece that works in ``room`` bytes, but of none too small to be quick."""
        prices, count = self._prices.values(), self._rows
        most_pieces = most_overhead * sum(price.work for price in prices) / sum(price.each for price in prices)
        most_pieces = min(most_pieces, self._largest / self._view.machine.piece_bytes)
        fitting = min(count * max(room - price.steady, 0) // max(price.growing, 1) for price in prices)
        wanted = min(max(ceil(count / max(most_pieces, 1)), fitting, 1), ceil(count / 2))
        even = (rows for rows in range(wanted, ceil(_NEAR * wanted) - 1, -1) if count % rows == 0)
        return next(even, ceil(count / ceil(count / wanted)))

    def scratch(self, sweep: Sweep, rows: int) -> int:
        price = self._prices[sweep]
        return price.steady + price.growing * rows // self._rows

    def memory(self, rows: int, with_sums: bool) -> int:
        """Return the most that one of the loops needs at once."""
        return max(p.edge + p.sums * with_sums + self.scratch(sweep, rows) for sweep, p in self._prices.items())

    def floor(self) -> int:
        """Return the least in which the region's ops run unsplit, whatever is recomputed."""
        sizes, uses = self._view.sizes, (self._view.uses[node] for node in self.region.owned)
        return max(sum(sizes[t] for t in (*use.reads, *use.makes[bool(use.reuses) :])) for use in uses)

    def cost(self, rows: int) -> float:
        """Return the time that the loops add to a step."""
        count = ceil(self._rows / rows)
        return sum(price.repeated + price.once + count * price.each for price in self._prices.values())

    def repeats(self) -> float:
        """Return how often the loops compute the region's forward ops again."""
        prices = self._prices.values()
        return sum(price.repeated for price in prices) / max(sum(price.forward for price in prices), 1.0)

    def pieces(self, sweep: Sweep, rows: int, shapes: Mapping[Tensor, int]) -> Pieces:
        price, region = self._prices[sweep], self.region
        overhead = price.once + ceil(self._rows / rows) * price.each
        figures = self.scratch(sweep, rows), price.forward, price.repeated, overhead, price.work + overhead
        return Pieces(sweep, shapes, region.seed, region.axis, rows, self._view.machine.compiles, *figures)


def _price_of(view: View, sweep: Sweep, done: set[Node]) -> _Price:
    members, uses, reads = sweep.members, view.uses, set(sweep.reads)
    by_node = {member.node: member for member in members}
    sliced = {tensor for member in members for tensor, _ in member.split_inputs() if tensor in reads}
    summed = [tensor for tensor in sweep.results if by_node[tensor.node].cuts_out[tensor.index] is None]
    gathered = sum(tensor.nbytes for tensor in sweep.results if tensor not in summed)
    sums = sum(tensor.nbytes for tensor in summed)
    widened = [tensor.nbytes // tensor.itemsize * _SUM_BYTES for tensor in summed if tensor.itemsize < _SUM_BYTES]
    # A piece's term is added at once, but two threads may each have one under way.
    terms = sum(sorted([*(tensor.nbytes for tensor in summed), *widened])[-2:])
    patches = costs.overlapping((uses[node].scratch for node in by_node if _has_patches(node)), view.machine)
    shared = sum(t.nbytes for m in members for t, cut in zip(m.site.inputs, m.cuts_in) if cut is None and t in reads)
    return _Price(
        growing=max(_working(view, order, sliced) for order in (members, _soonest_first(view, members))),
        steady=terms + sum(widened) + patches,
        edge=gathered + sum(view.sizes[buffer] for buffer in {b for tensor in reads for b in view.behind[tensor]}),
        sums=sums,
        work=sum(uses[node].cost for node in by_node),
        forward=sum(uses[node].cost for node in by_node if node in view.forward and node not in done),
        repeated=sum(uses[node].cost for node in by_node if node in done),
        once=costs.PER_BYTE * 2 * (gathered + sum(tensor.nbytes for tensor in sliced)),
        each=costs.PER_BYTE * _UNCACHED * (shared + 3 * sums) + costs.PER_LAUNCH * (len(members) + _LOOP_OPS),
    )


def _has_patches(node: Node) -> bool:
    """The buffer of a convolution on a CPU is sized for its cache, and not for the batch."""
    return node.type.startswith("Conv") and "CPU" in node.device


def _soonest_first(view: View, members: Sequence[Member]) -> list[Member]:
    """Return the members as an executor with many threads would start them. Nothing in a loop is gated."""
    ends: dict[Node, float] = {}
    starts: dict[Node, float] = {}
    for member in members:
        starts[member.node] = max((ends.get(tensor.node, 0.0) for tensor in member.site.inputs), default=0.0)
        ends[member.node] = starts[member.node] + view.uses[member.node].cost
    return sorted(members, key=lambda member: starts[member.node])


def _working(view: View, members: Sequence[Member], sliced: set[Tensor]) -> int:
    """Return the peak of the split tensors, at their whole sizes, if the members run in this order."""
    buffer_of = {tensor: tensor for tensor in sliced}
    for member in members:
        source = next((buffer_of.get(tensor) for tensor, _ in member.split_inputs()), None)
        is_alias = view.uses[member.node].alias or member.node.kind is Kind.ALIAS
        buffer_of.update(
            (t, source if source and is_alias else t) for t, _ in member.split_outputs() if t not in sliced
        )
    readers = Counter(buffer_of[tensor] for member in members for tensor, _ in member.split_inputs())
    peak = in_use = sum(tensor.nbytes for tensor in sliced)
    for member in members:
        node, read = member.node, [buffer_of[tensor] for tensor, _ in member.split_inputs()]
        made = [tensor for tensor, _ in member.split_outputs() if buffer_of[tensor] is tensor]
        readers.subtract(read)
        freed = {buffer for buffer in read if not readers[buffer]}
        in_use += sum(tensor.nbytes for tensor in made)
        overwrites = node.kind is Kind.ELEMENTWISE or node.type in OVERWRITES
        reused = max((b.nbytes for b in freed for t in made if overwrites and b.nbytes == t.nbytes), default=0)
        # A piece of a draw is drawn in stretches, which are then stacked.
        scratch = made[0].nbytes if node.kind is Kind.NOISE else view.uses[node].scratch * (not _has_patches(node))
        peak = max(peak, in_use - reused + scratch)
        in_use -= sum(tensor.nbytes for tensor in (*freed, *(t for t in made if not readers[t])))
    return peak
