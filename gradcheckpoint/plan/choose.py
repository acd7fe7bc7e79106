"""From a prepared view and the ``memory=`` option to one timeline."""

from __future__ import annotations

from collections.abc import Callable
from math import ceil

from gradcheckpoint.errors import BudgetError
from gradcheckpoint.graph.view import View
from gradcheckpoint.options import Memory
from gradcheckpoint.plan import order
from gradcheckpoint.plan.keeps import why_kept
from gradcheckpoint.plan.masks import pack_masks, packable_masks
from gradcheckpoint.plan.regrouping import fence_products
from gradcheckpoint.plan.scoped import Scoped
from gradcheckpoint.plan.search import Search
from gradcheckpoint.plan.sums import split_sums
from gradcheckpoint.plan.timeline import Schedule, Timeline
from gradcheckpoint.sizes import format_bytes

# The allocator may hand out a block up to twice the size asked for. So a plan must leave room for one more of its
# largest allocation, but no less and no more than these shares of the budget.
_LEAST_MARGIN, _MOST_MARGIN = 0.03, 0.15
_WIDEST_MARGIN = 1 / 3  # it leaves more, up to this share, as long as one more forward pass pays for that
_PACKING_PAYS = 0.03  # the share of the peak that packing the masks must save


def lean_schedule(view: View, notable: int) -> Schedule:
    """Return the order that gates will enforce, with wide sums split to suit it."""
    return Schedule.of(split_sums(view, order.lean_order(view), notable), view.fetches)


def choose(
    view: View,
    scoped: Callable[[], Scoped],
    memory: Memory | None,
    budget: int | None,
    unplanned_peak: int,
    notable: int,
    tick: Callable[[], object],
) -> Timeline:
    """Return the plan that ``memory`` asks for, or raise ``BudgetError``. ``budget`` is in bytes."""
    fence_products(view)
    if memory is None:
        return Timeline(lean_schedule(view, notable), dict.fromkeys(scoped().recomputed, 0.0))

    def search() -> Search:
        return Search(lean_schedule(view, notable), scoped().recomputed, notable, tick)

    masks = packable_masks(view, notable)
    saved = sum(mask.size for mask in masks) * 7 // 8
    current = search()
    if budget is None:
        if saved > _PACKING_PAYS * current.least_room(nested=memory.goal == "min"):
            pack_masks(view, masks)
            current = search()
        return current.least_memory(nested=memory.goal == "min")

    largest = max((max(node.scratch, buffer.size) for node in view.nodes for buffer in node.makes), default=0)
    limit = int(budget - min(max(largest, _LEAST_MARGIN * budget), _MOST_MARGIN * budget))
    rounding = max(max([node.scratch, *(2 * buffer.size for buffer in node.makes)]) for node in view.nodes)
    safer = max(budget - min(rounding, _WIDEST_MARGIN * budget), current.least_room(nested=False))
    plan = current.least_compute(int(safer)) if safer < limit else None
    plan = plan or current.least_compute(limit)
    # Unpacking a mask costs far less than computing an op for a second time.
    if masks and (plan is None or (plan.extra_compute > 1 and saved > _PACKING_PAYS * limit)):
        pack_masks(view, masks)
        current = search()
        plan = current.least_compute(limit)
    plan = plan or current.least_memory(nested=True)
    # The peak without a plan needs no margin. But scopes are always followed, and they may raise the peak.
    enough = max(unplanned_peak, plan.peak) if scoped().recomputed else unplanned_peak
    if plan.peak > limit and budget < enough:
        need = plan.peak + 1
        minimum = min(max(need + largest, need / (1 - _LEAST_MARGIN)), need / (1 - _MOST_MARGIN))
        raise _budget_error(plan, budget, min(ceil(minimum), enough))
    return plan


def _budget_error(least: Timeline, budget: int, minimum: int) -> BudgetError:
    device, slot = least.peak_place()
    values = [value for value in least.alive_at(least.time_of(slot)) if least.device(value.buffer.node) == device]
    lines = []
    for value in sorted(values, key=lambda value: -value.buffer.size)[:8]:
        reason = "is fetched" if value.fetched else why_kept(value.buffer) or "is in use or a checkpoint"
        lines.append(f"\n  {format_bytes(value.buffer.size):>10}  {value.buffer.name}: {reason}")
    return BudgetError(
        f"no plan fits in {format_bytes(budget)}: the least budget that can be met is {format_bytes(minimum)} "
        f"(memory={minimum}). Ask for that, or use a smaller batch. The largest of the {len(values)} tensors that are "
        f"alive at that plan's peak:{''.join(lines)}",
        minimum,
    )
