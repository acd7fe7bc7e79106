"""The report, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradcheckpoint.report import notebook, text


@dataclass(frozen=True)
class Entry:
    """A tensor, and why it is kept or recomputed."""

    name: str
    shape: tuple[int, ...]
    bytes: int
    reason: str


@dataclass(frozen=True)
class Lifetime(Entry):
    """One computation of a tensor. It is in memory from ``ops[first]`` to ``ops[last]`` of its profile."""

    device: str
    first: int
    last: int
    is_copy: bool


@dataclass(frozen=True)
class Region(Entry):
    """Ops that run in pieces. It is named after its largest tensor, which is split along ``axis``."""

    axis: int
    pieces: int  # at the planned sizes
    ops: int


@dataclass(frozen=True, repr=False)
class Profile:
    """The predicted memory over one step.

    Attributes:
        ops: The names of the ops that allocate or free memory, in the order in which they are taken to run.
        memory: For each device, the bytes in use while each of ``ops`` runs.
        tensors: Every allocation, largest first.
        peak_at: The position in ``ops`` of the peak.
        at_peak: What is alive then on the fullest device, largest first.
    """

    ops: tuple[str, ...]
    memory: dict[str, tuple[int, ...]]
    tensors: tuple[Lifetime, ...]
    peak_at: int
    at_peak: tuple[Entry, ...]

    def __repr__(self) -> str:
        return f"<Profile: {len(self.ops)} ops, peak at {self.ops[self.peak_at]}>"


@dataclass(frozen=True)
class CurvePoint:
    """The predicted result of one value of ``memory=``."""

    memory: str
    peak: int
    extra_compute: float


@dataclass(frozen=True, repr=False)
class Report:
    """What a rewrite does to one step.

    A peak is the predicted bytes that the step allocates above what is resident before it, such as variables.

    Attributes:
        peak_before: The peak of the plain graph on its fullest device.
        peak_after: The peak of the rewritten graph on its fullest device.
        peaks_by_device: The peak of the rewritten graph on each device.
        extra_compute: The cost of the copies and of working in pieces; 1.0 is one more forward pass.
        recomputed: The tensors that are computed again, largest first.
        kept: The tensors that are held from the forward pass for the backward pass, largest first.
        before: Memory over the step of the plain graph.
        after: Memory over the step of the rewritten graph.
        unknown_sizes: The tensors whose size was assumed, with the size taken.
        notes: Why less is saved than might be expected.
        curve: Other plans, by rising peak. Only ``gradcheckpoint inspect --html`` searches for them.
        floor: Under ``memory=``, what is on the device at the peak, by kind. Each reason says what would lower it.
        floor_lines: The lines of code that made the tensors in ``floor``. A graph from a file has none.
        regions: The parts of the step that run in pieces, largest first.
        unsplit: The tensor that sets the floor, if it is large enough to be split, with why it is not.
    """

    peak_before: int
    peak_after: int
    peaks_by_device: dict[str, int]
    extra_compute: float
    recomputed: tuple[Entry, ...]
    kept: tuple[Entry, ...]
    before: Profile
    after: Profile
    unknown_sizes: tuple[Entry, ...] = ()
    notes: tuple[str, ...] = ()
    curve: tuple[CurvePoint, ...] = ()
    floor: tuple[Entry, ...] = ()
    floor_lines: tuple[str, ...] = field(default=(), compare=False)
    regions: tuple[Region, ...] = ()
    unsplit: tuple[Entry, ...] = ()

    def to_json(self) -> str:
        """Return the fields under their own names, with a format version."""
        from gradcheckpoint.report import stored

        return stored.dumps(self)

    @staticmethod
    def from_json(source: str | bytes) -> Report:
        """Return the report that this or an earlier release stored, or raise ``ConfigError``."""
        from gradcheckpoint.report import stored

        return stored.loads(source)

    def to_html(self) -> str:
        """Return an interactive page that works offline. Save it as UTF-8."""
        from gradcheckpoint.report import page

        return page.render(self)

    def _repr_html_(self) -> str:
        return notebook.render(self)

    def __str__(self) -> str:
        return text.render(self)

    def __repr__(self) -> str:
        return f"<Report: {text.headline(self)}>"
