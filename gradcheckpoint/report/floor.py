"""Say what sets the least memory that a step can take, and what would lower it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace

from gradcheckpoint.analysis.view import View
from gradcheckpoint.errors import BudgetError
from gradcheckpoint.machine.allocator import Resident
from gradcheckpoint.ops.reasons import Reason, Why
from gradcheckpoint.plan.timeline import Timeline, Value
from gradcheckpoint.report.data import Entry, Report
from gradcheckpoint.report.reasons import in_words
from gradcheckpoint.report.text import floor_rows, unsplit_in_words
from gradcheckpoint.sizes import format_bytes
from gradcheckpoint.tf import marks

# Each part of the floor, with what lowers it.
_Part = tuple[str, str]
_RESIDENT = (
    ("weights", "Store the weights in a narrower type, or spread them over several devices"),
    ("optimizer slots and other variables", "Train fewer weights, or use an optimizer with fewer slots"),
    ("inputs and constants", "Use a smaller batch"),
    ("initial values", "A session keeps each constant that it has initialized a variable with. A tf.function does not"),
)
_FETCHED = "fetched results", "Fetch less. With the train op as the target, each gradient is freed once it is applied"
_OF_WEIGHTS = (
    "gradients of weights, and temporaries of their size",
    "Train fewer weights. Clipping by the global norm holds all gradients at once, and Adam copies an embedding",
)
_KEPT = "tensors that cannot be recomputed", "The reason beside each tensor above says what keeps it"
_IN_USE = "checkpoints and tensors in use", "Use a smaller batch or shorter sequences"


def resident_in_words(resident: Resident) -> str:
    """Return what is on the device before the step, as in "2.0 GiB of weights, 4.0 GiB of ..."."""
    return (
        ", ".join(f"{format_bytes(nbytes)} of {name}" for (name, _), nbytes in zip(_RESIDENT, resident) if nbytes)
        or "no variables"
    )


def budget_error(
    least: Timeline, budget: int, minimum: int, resident: Resident | None = None, unsplit: Sequence[Entry] = ()
) -> BudgetError:
    """Say that no plan fits in ``budget``, and what is alive at the peak of ``least``, which would meet ``minimum``.

    Both figures are for the step alone. ``resident`` is given if the user's budget is a total.
    """
    view, values = least.view, _at_peak(least)
    if resident is None:
        asked, needed = format_bytes(budget), f"{format_bytes(minimum)} (memory={minimum})"
    else:
        total = minimum + sum(resident)
        asked = f"a total of {format_bytes(budget + sum(resident))}"
        needed = f'a total of {format_bytes(total)} (memory="{total} total")'
    largest = "".join(_line(view, value) for value in values[:8])
    floor = [Entry(name, (), nbytes, remedy) for (name, remedy), nbytes, _ in _parts(least, resident or Resident())]
    return BudgetError(
        f"no plan fits in {asked}: the least budget that can be met is {needed}. The largest of the {len(values)} "
        f"tensors that are alive at that plan's peak:{largest}\n"
        + "\n".join([*floor_rows(floor), *map(unsplit_in_words, unsplit)]),
        minimum,
    )


def with_floor(report: Report, plan: Timeline, resident: Resident, is_least: bool) -> Report:
    """Add what is on the device at the peak of ``plan``, by kind, each with what would lower it."""
    entries, lines = [], []
    for part, nbytes, largest in _parts(plan, resident):
        name, remedy = part
        if part in _RESIDENT:
            remedy = f"These are there before the step, and are not part of its peak. {remedy}"
        elif part == _IN_USE and not is_least:
            remedy = 'Ask for less memory, down to memory="min", or use a smaller batch'
        if largest is not None:
            why = plan.view.why_kept(largest.buffer) if part == _KEPT else None
            example = f"The largest is {largest.buffer.name}"
            remedy = f"{example}: {in_words(why)}" if why else f"{example}. {remedy}"
        entries.append(Entry(name, (), nbytes, remedy))
        if largest is not None and (source := _source(largest)):
            lines.append(f"{largest.buffer.name} is made at {source}")
    return replace(report, floor=tuple(entries), floor_lines=tuple(lines))


def _at_peak(plan: Timeline) -> list[Value]:
    device, slot = plan.peak_place()
    values = (value for value in plan.alive_at(plan.time_of(slot)) if plan.device(value.buffer.node) == device)
    return sorted(values, key=lambda value: -value.size)


def _parts(plan: Timeline, resident: Resident) -> list[tuple[_Part, int, Value | None]]:
    """Return each part of the floor with its bytes and its largest tensor, the largest part first."""
    view, sizes, largest = plan.view, Counter(dict(zip(_RESIDENT, resident))), dict[_Part, Value]()
    variables = (node for node in view.nodes if node.type in ("ReadVariableOp", "Variable", "VariableV2"))
    weights = {node.outputs[0].shape for node in variables if node not in view.overwritten}
    for value in _at_peak(plan):
        part = _part_of(view, value, weights)
        sizes[part] += value.size
        largest.setdefault(part, value)
    return [(part, nbytes, largest.get(part)) for part, nbytes in sizes.most_common() if nbytes]


def _part_of(view: View, value: Value, weights: Container[tuple[int, ...]]) -> _Part:
    """``weights`` has the shapes of the weights, by which their gradients are known."""
    node = value.buffer.node
    if value.fetched:
        return _FETCHED
    if not view.copying.isdisjoint([node, *(buffer.node for buffer in view.uses[node].reads)]):
        return _OF_WEIGHTS
    if node not in view.forward:
        return _OF_WEIGHTS if value.buffer.shape in weights else _IN_USE
    return _KEPT if view.why_kept(value.buffer) else _IN_USE


def _line(view: View, value: Value) -> str:
    why = Why(Reason.FETCHED) if value.fetched else view.why_kept(value.buffer)
    reason = in_words(why) if why else "is in use or a checkpoint"
    place = f" (made at {source})" if (source := _source(value)) else ""
    return f"\n  {format_bytes(value.size):>10}  {value.buffer.name}: {reason}{place}"


def _source(value: Value) -> str | None:
    node = value.buffer.node
    return marks.source_line(node.op if node.placed else node.near)
