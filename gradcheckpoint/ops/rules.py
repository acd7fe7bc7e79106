"""Which ops may be copied. Straight graphs, loop bodies and wrapped functions all ask here."""

from __future__ import annotations

from typing import NamedTuple

from gradcheckpoint.ops.facts import COPYABLE, UNORDERED, Kind, kind_of
from gradcheckpoint.ops.reasons import Reason, Why

_BY_KIND = {Kind.CHOICE: Reason.CHOICE, Kind.DRAW: Reason.DRAWN, Kind.FEED: Reason.FED, Kind.LOOP: Reason.LOOP}


class Op(NamedTuple):
    """All that the rules need to know of one op."""

    type: str
    kind: Kind
    device: str
    takes_float: bool  # as its first input
    gives_float: bool  # as its first output
    has_effect: bool = False

    @property
    def jumps(self) -> bool:
        """Whether a rounding error in a float input can change the result by more than rounding."""
        return kind_of(self.type) is Kind.STEP or (self.type == "Cast" and self.takes_float and not self.gives_float)


def obstacle(op: Op, inputs_are_exact: bool) -> Why | None:
    """Return why ``op`` may not be copied, or None if it may. An exact input is the same, bit for bit, for a copy."""
    if op.jumps and not inputs_are_exact:
        return Why(Reason.CHOICE)
    if op.type in UNORDERED and "CPU" not in op.device:
        return Why(Reason.UNORDERED)
    if op.kind in COPYABLE:
        return None
    if op.kind in _BY_KIND:
        return Why(_BY_KIND[op.kind])
    return Why(Reason.STATEFUL if op.has_effect else Reason.UNLISTED, (op.type,))


def is_exact(kind: Kind, inputs_are_exact: bool) -> bool:
    """Return whether a copy of an op gives its results bit for bit, whatever is fused with it."""
    return kind is Kind.NOISE or (inputs_are_exact and kind in (Kind.ALIAS, Kind.ELEMENTWISE, Kind.STEP))
