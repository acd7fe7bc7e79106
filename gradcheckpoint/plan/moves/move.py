"""The interface of a move: what it could take off the peak, what that costs, and how it is written."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from gradcheckpoint.analysis.scoped import Scoped, find_scoped
from gradcheckpoint.analysis.view import View
from gradcheckpoint.machine.allocator import Room
from gradcheckpoint.plan.timeline import Schedule, Timeline


@dataclass(frozen=True)
class Problem:
    """What every move of one search is told."""

    notable: int  # a buffer with fewer bytes is not worth a move
    scoped: Callable[[View], Scoped] = find_scoped  # what the user wants recomputed
    nested: bool = False  # whether the least memory may cost more than one more forward pass
    tick: Callable[[], object] = lambda: None  # is called now and then, to show progress
    room: Callable[[Timeline], Room] = lambda plan: Room(plan.peak, plan.peak)  # what a plan takes from the allocator
    must_hold: bool = False  # whether a plan is refused if its peak fits in the budget but its room does not
    may_split: bool = False


Made = TypeVar("Made", Schedule, Timeline)


class Move(ABC, Generic[Made]):
    """One way to lower the peak of one schedule. A move changes nothing that it is given.

    A move that changes the graph makes a new schedule. The last move chooses the copies, and so makes a timeline.
    """

    def __init__(self, schedule: Schedule, problem: Problem) -> None:
        self.schedule, self.problem = schedule, problem

    @abstractmethod
    def saving(self) -> int:
        """Return the most bytes that the move could take off the peak."""

    @abstractmethod
    def cost(self) -> float:
        """Return the time that saving all those bytes adds to a step, in the units of ``machine/costs.py``."""

    @abstractmethod
    def make(self, limit: int | None) -> Made | None:
        """Write the move, and return None if it cannot be made. It need not go below a peak of ``limit`` bytes."""
