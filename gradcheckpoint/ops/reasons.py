"""Why a tensor is kept. The stages decide by these values, and ``report/reasons.py`` puts them in words."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple


class Reason(Enum):
    # What the user asked for, and what the step hands out.
    ASKED = auto()
    EXCLUDED = auto()
    FED = auto()
    FETCHED = auto()
    DIFFERENTIATED = auto()
    BACKWARD = auto()

    # What the op is.
    DRAWN = auto()
    LOOSE_DRAW = auto()
    CHOICE = auto()
    BOX = auto()
    UNORDERED = auto()
    STATEFUL = auto()
    UNLISTED = auto()
    LOOP = auto()

    # What a gradient compares.
    EXTREME_KEPT = auto()
    EQUALITY = auto()
    MAY_TEST_EQUALITY = auto()
    COMPARED = auto()
    TAKES_EXTREME = auto()
    MAY_TAKE_EXTREME = auto()

    # Variables.
    SNAPSHOT = auto()
    OVERWRITTEN = auto()
    SPARSE_VARIABLE = auto()
    CALLER_UPDATES = auto()
    UPDATES_UNKNOWN = auto()
    UPDATED_IN_STEP = auto()
    UPDATE_MISSING = auto()
    UPDATE_UNORDERED = auto()
    READS_VARIABLE = auto()
    LOOP_MAY_UPDATE = auto()
    LOOP_MAY_UPDATE_REFERENCE = auto()

    # Loops, and the conds and calls in them.
    WAITS_FOR_BRANCH = auto()
    WAITS_FOR_EFFECT = auto()
    HANDED_ON = auto()
    READ_BY_COPIES = auto()
    IN_CALL = auto()
    STACKED = auto()
    GRADIENT_HIDDEN = auto()
    LOOP_LEFT = auto()
    CARRIED = auto()
    ITEM = auto()
    SESSION_OPEN = auto()

    # Pieces. All but the first say why a tensor is not split.
    PIECES = auto()
    NO_AXIS_RULE = auto()
    NEEDS_WHOLE = auto()
    HELD_WHOLE = auto()
    IN_BRANCH = auto()
    TARGET = auto()
    ROUNDS_APART = auto()
    CHANGES_FETCH = auto()
    REPEATS_OFTEN = auto()
    NO_LOWER = auto()

    # The tensor could be recomputed, but the plan does not.
    CHECKPOINT = auto()
    OUTSIDE_SCOPES = auto()
    CHEAPER = auto()
    CHECKPOINT_OR_CHEAPER = auto()
    NO_SMALLER = auto()


class Why(NamedTuple):
    """A reason, with the names of the ops that it speaks of, and the reason behind it if there is one."""

    reason: Reason
    names: tuple[str, ...] = ()
    cause: Why | None = None
