"""Choose the regions of a step: for each large tensor, the axis and the extent that need the least memory."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from math import prod

from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ir.pieces import Cut
from gradcheckpoint.ops.facts import Kind
from gradcheckpoint.ops.reasons import Reason, Why
from gradcheckpoint.plan.regions.grow import Growth
from gradcheckpoint.plan.regions.price import Priced
from gradcheckpoint.plan.regions.sweeps import RefusedError, Region, Sweeper, may_be_one_loop
from gradcheckpoint.plan.regions.terrain import Terrain
from gradcheckpoint.plan.timeline import Schedule

_LEAST_SHARE = 1 / 8  # of the peak. Smaller tensors do not set it, and are left to recomputation.
_WIDENINGS = 3
_SMALL_EDGE = 1 / 32  # of the seed. A region whose edge is this small grows no further.
_AS_LOW = 1.25  # Of the regions whose memory is within this ratio of the least, the quickest is taken.


class Finder:
    """Finds regions that do not overlap, from the largest tensor down.

    If it is ``thrifty``, a region computes its forward ops at most once more, and its pieces stay large and quick.
    """

    def __init__(self, schedule: Schedule, thrifty: bool) -> None:
        self._schedule, self.thrifty = schedule, thrifty
        # A product of few rows runs below full speed, so small pieces lose about twice the time that is modelled.
        self.most_overhead, self._most_repeats = (0.075, 1.001) if thrifty else (0.5, 3.0)
        self._taken: set[Node] = set()
        self._tried: set[Node] = set()
        self._too_wide: set[tuple[Node, int]] = set()  # the members of regions that were widened in vain

    @cached_property
    def _terrain(self) -> Terrain:
        return Terrain(self._schedule)

    def is_worth_splitting(self, tensor: Tensor, peak: int) -> bool:
        return tensor.nbytes >= max(_LEAST_SHARE * peak, 2 * self._schedule.view.machine.piece_bytes)

    def next_regions(self, peak: int) -> list[Priced]:
        """Return regions for the largest tensors that are left, and for those at least half as large."""
        view = self._schedule.view
        made = (t for node in self._schedule.order for t in view.uses[node].makes if view.sizes[t] and t.itemsize)
        seeds = [tensor for tensor in made if self.is_worth_splitting(tensor, peak)]
        found: list[Priced] = []
        for seed in sorted(
            seeds, key=lambda t: (-prod(t.shape), t.node not in view.forward, t.node.kind is not Kind.HEAVY)
        ):
            if found and 2 * prod(seed.shape) < prod(found[0].region.seed.shape):
                break
            if seed.node not in self._tried and isinstance(best := self.around(seed), Priced):
                found.append(best)
                self._taken.update(best.region.owned)
                self._tried.update(best.region.members)
        return found

    def around(self, seed: Tensor) -> Priced | Why:
        """Return the best region in which ``seed`` is split, or why there is none."""
        found: list[tuple[int, float, Priced]] = []
        refusals = [(0, Why(Reason.NO_LOWER))]
        for growth, option in self.options(seed):
            if isinstance(option, Why):
                why = option
            elif option.repeats() > self._most_repeats:
                why = growth.hindrance or Why(Reason.REPEATS_OFTEN)
            else:
                why, rows = growth.hindrance or Why(Reason.NO_LOWER), option.rows(0, self.most_overhead)
                if option.memory(rows, with_sums=False) < option.floor():
                    found.append((option.memory(rows, with_sums=True), option.cost(rows), option))
            refusals.append((len(growth.owned) + 1, why))
        if not found:  # The axis along which the region grew furthest tells the most.
            return max(refusals, key=lambda pair: pair[0])[1]
        least = min(memory for memory, _, _ in found)
        return min((each for each in found if each[0] <= _AS_LOW * least), key=lambda each: each[1])[2]

    def options(self, seed: Tensor) -> Iterator[tuple[Growth, Priced | Why]]:
        """Yield each way to split ``seed`` that gives the right values, whether or not it pays, or why a way fails."""
        for growth in self._growths(seed):
            try:
                yield from ((growth, priced) for priced in self._widened(growth))
            except RefusedError as error:
                yield growth, error.why
            if not growth.owned and growth.hindrance:
                yield growth, growth.hindrance

    def _growths(self, seed: Tensor) -> Iterator[Growth]:
        """Yield a growth along each axis of ``seed``, and along each that a reshape of it brings to light."""
        starts, covered = [seed], set[tuple[Tensor, Cut, int]]()
        for start in starts:
            for axis, rows in enumerate(start.shape):
                if rows > 1 and (start, Cut(axis, 1), rows) not in covered:
                    growth = Growth(self._terrain, start, axis, prod(seed.shape) // 2 - 1, self._taken)
                    places = [place for node in growth.owned for place in growth.members[node].split_outputs()]
                    covered.update((tensor, cut, rows) for tensor, cut in places)
                    self._tried.update(tensor.node for tensor, _ in places if growth.is_large(tensor))
                    for tensor in self._reshapes(growth) if start is seed else ():
                        starts += [tensor] * all(tensor.shape != other.shape for other in starts)
                    yield growth

    def _reshapes(self, growth: Growth) -> Iterator[Tensor]:
        for node in growth.owned:
            for tensor in filter(growth.is_large, node.outputs):
                yield from (other.outputs[0] for other in self._terrain.readers(tensor) if other.type == "Reshape")

    def _widened(self, growth: Growth) -> Iterator[Priced]:
        """Yield the region of ``growth``, and then wider ones that take in the largest tensor at its edge."""
        seed, axis = growth.seed, growth.axis
        for widening in range(_WIDENINGS):
            if not growth.owned or growth.is_too_long:
                return
            region = self._region(growth)
            yield Priced(self._schedule.view, region)
            edge = max((prod(t.shape) for t in self._edge(region) if not growth.is_large(t)), default=0)
            if edge <= _SMALL_EDGE * prod(seed.shape) or (seed.node, edge) in self._too_wide:
                return
            if widening < _WIDENINGS - 1:
                growth = Growth(self._terrain, seed, axis, edge - 1, self._taken)
                self._too_wide.update((node, edge) for node in growth.owned if node is not seed.node)

    def _edge(self, region: Region) -> Iterator[Tensor]:
        """Yield the tensors that the step allocates whole, and that the loops cut or gather."""
        for sweep in region.sweeps:
            ends = {*sweep.results, *(tensor for tensor in sweep.reads if self._schedule.view.behind[tensor])}
            yield from (tensor for member in sweep.members for tensor, _ in member.places() if tensor in ends)

    def _region(self, growth: Growth) -> Region:
        apart = Sweeper(growth, is_joint=False)
        if not may_be_one_loop(growth):
            return apart.region()
        whole = growth.with_tails()
        joint = Sweeper(whole, is_joint=True)
        is_one_loop = not whole.is_too_long and may_be_one_loop(whole) and len(set(joint.turns.values())) == 1
        return (joint if is_one_loop else apart).region()
