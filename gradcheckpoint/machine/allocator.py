"""TensorFlow's allocator, and the room that a plan leaves for it.

The allocator takes the smallest free block that fits, and hands out all of it if that is under twice the size asked
for. It never moves a tensor. So a step needs more room than its tensors take, as free memory lies in holes.
"""

from __future__ import annotations

import random
from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from math import ceil
from typing import NamedTuple

# A plan leaves room for one more of its largest allocation, but no less and no more than these shares of the budget.
_LEAST_MARGIN, _MOST_MARGIN = 0.03, 0.15
_GRAIN = 256  # every size is rounded up to a multiple of this
_MOST_WASTE = 128 * 2**20  # a block is split in any case if so much would be left over
_FIRST_REGION = 2 * 2**20  # an allocator that grows takes regions of this size, twice this size, and so on
_ENDLESS = 2**80
_FENCE = -_ENDLESS  # stands for the variables that stay where they are

# A number that stands for a tensor, and its bytes if it is allocated, or 0 if it is freed. A variable has a negative
# number. If that stands in place of the bytes, the tensor is assigned to the variable, and the two swap their blocks.
Event = tuple[int, int]


class Resident(NamedTuple):
    """The bytes that a device holds before a step starts."""

    weights: int = 0  # the variables that the forward pass reads
    slots: int = 0  # all other variables
    inputs: int = 0  # feeds and constants
    initial: int = 0  # the constants with which a session has initialized variables


class Room(NamedTuple):
    """The bytes that a step takes from the allocator."""

    rounded: int  # its peak, in the blocks that its tensors are handed
    needed: int  # with the holes between those blocks as well


class Allocations(NamedTuple):
    """The largest tensor of a step, and the largest buffer that a kernel takes for itself, in bytes."""

    tensor: int
    scratch: int

    def limit(self, budget: int) -> int:
        """Return the highest predicted peak that may fit in ``budget``."""
        return int(budget - min(max(*self, _LEAST_MARGIN * budget), _MOST_MARGIN * budget))

    def least_budget(self, peak: int) -> int:
        """Return the least budget whose limit is at least ``peak``."""
        need = peak + 1
        return ceil(min(max(need + max(self), need / (1 - _LEAST_MARGIN)), need / (1 - _MOST_MARGIN)))


class Region:
    """The memory of a device that is full but for one piece, in which steps run one after another."""

    def __init__(self, variables: Iterable[Event] = ()) -> None:
        """``variables`` are those that the steps will move. They start beside the free piece."""
        self._allocator = _Allocator(()).follow([*variables, (_FENCE, _GRAIN)])

    def room_for(self, events: Iterable[Event]) -> Room:
        """Run one more step, and return what it takes beyond the variables."""
        allocator = self._allocator.follow(events)
        return Room(allocator.peak, max(allocator.extent - allocator.of_variables, allocator.peak))


def peak_in_growing_regions(events: Iterable[Event], peak: int, rng: random.Random) -> int:
    """Return the peak that an allocator reports which has grown for a step of about ``peak`` bytes, or a larger one.

    ``rng`` decides how much of each region is taken by what was there before the step.
    """
    sizes = (_FIRST_REGION << number for number in range((2 * peak // _FIRST_REGION).bit_length()))
    regions = [int(size * min(rng.uniform(0.5, 1.5), 1.0)) // _GRAIN * _GRAIN for size in sizes]
    return _Allocator(regions).follow(event for event in events if min(event) >= 0).peak


class _Allocator:
    """Best fit with coalescing, over some regions and one more that has no end."""

    def __init__(self, regions: Sequence[int]) -> None:
        self._free: list[tuple[int, int]] = []  # the size and the address of each free block, in order
        self._size_at: dict[int, int] = {}
        self._start_of: dict[int, int] = {}  # by the address at which a free block ends
        self.peak = 0  # the most bytes that the latest events were handed at once
        self.extent = 0  # how far the last region must reach for them
        self.of_variables = 0  # the bytes that were asked for on their behalf
        self._blocks: dict[int, tuple[int, int]] = {}
        self._ending_at: dict[int, int] = {}  # the size of the block that was last handed out up to each address
        self._add(0, _ENDLESS)
        for number, size in enumerate(regions, 2):
            self._add(number * _ENDLESS, size)

    def _add(self, start: int, size: int) -> None:
        insort(self._free, (size, start))
        self._size_at[start], self._start_of[start + size] = size, start

    def _take(self, start: int) -> int:
        size = self._size_at.pop(start)
        del self._start_of[start + size], self._free[bisect_left(self._free, (size, start))]
        return size

    def follow(self, events: Iterable[Event]) -> _Allocator:
        blocks, ending_at = self._blocks, self._ending_at
        in_use = self.peak = self.extent = 0
        for key, wanted in events:
            if wanted < 0:
                blocks[key], blocks[wanted] = blocks[wanted], blocks[key]
            elif wanted:
                self.of_variables += wanted * (key < 0)
                wanted += -wanted % _GRAIN
                start = self._free[bisect_left(self._free, (wanted, 0))][1]
                size = self._take(start)
                if start + size == _ENDLESS:
                    # With less room, the block before this one would have been handed the rest of the region.
                    self.extent = max(self.extent, start + max(wanted, min(ending_at.get(start, 0), _MOST_WASTE)))
                if size - wanted >= min(wanted, _MOST_WASTE):
                    self._add(start + wanted, size - wanted)
                    size = wanted
                blocks[key], ending_at[start + size] = (start, size), size
                in_use += size
                self.peak = max(self.peak, in_use)
            else:
                start, size = blocks.pop(key)
                in_use -= size
                if start + size in self._size_at:
                    size += self._take(start + size)
                if start in self._start_of:
                    start = self._start_of[start]
                    size += self._take(start)
                self._add(start, size)
        return self
