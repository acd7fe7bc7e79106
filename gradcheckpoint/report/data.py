"""The report, as plain data."""

from __future__ import annotations

from dataclasses import dataclass

from gradcheckpoint.report import text


@dataclass(frozen=True)
class Entry:
    """A forward tensor that the backward pass needs, and why it is kept or recomputed."""

    name: str
    shape: tuple[int, ...]
    bytes: int
    reason: str


@dataclass(frozen=True, repr=False)
class Report:
    """What a rewrite does to one step.

    A peak is the predicted bytes that the step allocates above what is resident before it, such as variables.

    Attributes:
        peak_before: The peak of the plain graph on its fullest device.
        peak_after: The peak of the rewritten graph on its fullest device.
        peaks_by_device: The peak of the rewritten graph on each device.
        extra_compute: The cost of the copies; 1.0 is one more forward pass.
        recomputed: The tensors that are computed again, largest first.
        kept: The tensors that are held from the forward pass for the backward pass, largest first.
        unknown_sizes: The tensors whose size was assumed, with the size taken.
        notes: Why less is saved than might be expected.
    """

    peak_before: int
    peak_after: int
    peaks_by_device: dict[str, int]
    extra_compute: float
    recomputed: tuple[Entry, ...]
    kept: tuple[Entry, ...]
    unknown_sizes: tuple[Entry, ...] = ()
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return text.render(self)

    def __repr__(self) -> str:
        return f"<Report: {text.headline(self)}>"
