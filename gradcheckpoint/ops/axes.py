"""How the axes of an op's outputs follow from those of its inputs. ``axis_rules.py`` has the rule for each type.

Every axis has a *label*, as in an einsum. Axes with one label run side by side, so an op that is given some rows of
each makes the same rows of its output. An input may have the size 1 there, and then meets every row.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

Label = Hashable
Labels = Sequence[Label]
Shape = tuple[int, ...]
Dim = Any  # a size: an int, or a scalar tensor that holds it when the step runs


class Call(NamedTuple):
    """All that a rule may know of one op. The shapes are those of the plan, and a step may have others."""

    type: str
    inputs: Sequence[Shape]
    outputs: Sequence[Shape]
    attribute: Callable[[str], Any]
    planned: Callable[[int], list[int] | None]  # the integers in an input, at the plan's sizes
    fixed: Callable[[int], list[int] | None]  # the same, but only if every step has them


class Step(Protocol):
    """The sizes of one op's inputs in a step that runs."""

    def dims(self, slot: int) -> Sequence[Dim]:
        """Return the shape of an input."""

    def values(self, slot: int) -> Sequence[Dim]:
        """Return the integers in an input."""

    def listed(self, slot: int, rank: int) -> Sequence[Dim]:
        """Return, for each of ``rank`` axes, 1 if an input lists it and otherwise 0."""

    def maximum(self, one: Dim, other: Dim) -> Dim: ...

    def minimum(self, one: Dim, other: Dim) -> Dim: ...


Size = Callable[[Step], Dim]


class Total(Enum):
    """How the results of the pieces give the whole, if the op's output lacks the label that is split."""

    SUM = auto()
    MEAN = auto()


@dataclass(frozen=True)
class Axes:
    """The labels of one op. An input that has None is an *operand*: it holds sizes or axes, and is never split."""

    inputs: Sequence[Labels | None]
    outputs: Sequence[Labels]
    free: Collection[Label]  # the labels along which the op can be split
    total: Total | None = None
    sizes: Mapping[Label, Size] = field(default_factory=dict)  # for an output's axis that is not as long as an input's
    shape_slot: int | None = None  # the operand that holds the shape of the output
    # The labels whose rows an input names by number, each with the slot of that input and its column, if it has any.
    indexed: Mapping[Label, tuple[int, int | None]] = field(default_factory=dict)
    is_reshape: bool = False  # Its axes are matched by the elements before them, and not by labels.
    # Which axes this reduction takes is known only in the step, so its pieces keep them all, with the size 1.
    keeps_dims: bool = False
