"""Each move, the search over them, and the gates, on graphs that are built by hand. Nothing here needs TensorFlow."""

import dataclasses
import functools
import random
from pathlib import Path

import pytest
from by_hand import MIB, Builder, chain, contents, inputs_of, loop_step, names, run_stage

from gradcheckpoint.ir.dump import dump
from gradcheckpoint.machine.allocator import Room
from gradcheckpoint.machine.model import GPU
from gradcheckpoint.ops.reasons import Reason, Why
from gradcheckpoint.passes.fences import fence_products
from gradcheckpoint.plan import rehearsal, search
from gradcheckpoint.plan.gates import gated_plan
from gradcheckpoint.plan.loops.planner import LoopPlanner
from gradcheckpoint.plan.loops.restack import Effort
from gradcheckpoint.plan.moves.masks import PackMasks
from gradcheckpoint.plan.moves.move import Problem
from gradcheckpoint.plan.moves.recompute import Recompute
from gradcheckpoint.plan.moves.split import Split
from gradcheckpoint.plan.moves.sums import ForwardSums, RunningSums
from gradcheckpoint.plan.order import as_it_is, lean_order
from gradcheckpoint.plan.regions.finder import Finder
from gradcheckpoint.plan.rehearsal import room_needed
from gradcheckpoint.plan.steps import spell_out
from gradcheckpoint.plan.timeline import Schedule, Timeline

PROBLEM = Problem(notable=MIB // 16)


def offered(move, view):
    return move(Schedule.of(view, lean_order(view)), PROBLEM)


def made(move, view):
    return run_stage(lambda view: offered(move, view).make(None).view, view)


def peak(view):
    return Timeline(Schedule.of(view, lean_order(view))).peak


def with_dropout(step, number, h):
    mask = step.op(f"mask{number}", "Less", step.op(f"draw{number}", "RandomUniform"), dtype="bool")
    return step.op(f"dropped{number}", "SelectV2", h, mask)


def wide_sum(terms):
    step = Builder()
    gradient = h = step.op("h", "Tanh", step.feed("x"), shape=(512,))
    loss, parts = step.loss(h), []
    for number in range(terms):
        gradient = step.op(f"upstream{number}", "Sin", gradient, shape=(512,))
        parts.append(step.op(f"term{number}", "MatMul", gradient))
    return step.view(loss, step.op("update", "Neg", step.op("sum", "AddN", *parts)))


def test_a_running_sum_holds_two_terms():
    view = wide_sum(8)
    move, summed = offered(RunningSums, view), made(RunningSums, view)
    assert (move.saving(), move.cost()) == (6 * MIB, 0)
    assert (peak(view) // MIB, Timeline(Schedule.of(summed, summed.nodes)).peak // MIB) == (8, 2)
    assert inputs_of(summed, "update") == ["sum/total"]
    assert offered(RunningSums, wide_sum(2)).saving() == 0


def test_a_packed_mask_takes_an_eighth():
    view = chain(4, layer=with_dropout)
    move, packed = offered(PackMasks, view), made(PackMasks, view)
    assert move.saving() == 4 * (MIB // 4) * 7 // 8
    assert move.cost() > 0
    assert inputs_of(packed, "dropped0") == ["h0", "mask0/unpack"]
    assert {size for tensor, size in packed.sizes.items() if "/pack" in tensor.name} == {MIB // 32}
    assert offered(PackMasks, chain(4)).saving() == 0


def test_recomputing_meets_a_limit_or_says_that_it_cannot():
    view = chain(16)
    before, move = contents(view), offered(Recompute, view)
    assert move.peak == 16 * MIB
    loose, tight, least = (move.make(limit) for limit in (12 * MIB, 8 * MIB, None))
    assert (loose.peak, tight.peak) == (12 * MIB, 8 * MIB)
    assert 0 < loose.cost < tight.cost <= least.cost <= move.cost()
    assert least.peak == pytest.approx(move.peak - move.saving(), abs=2 * MIB)
    assert move.make(MIB) is None
    assert contents(view) == before


def test_the_search_packs_masks_only_where_that_pays():
    view = chain(32, layer=with_dropout)
    packs = lambda plan: any(node.type == "PackBits" for node in plan.view.nodes)  # noqa: E731
    assert packs(search.least_memory(view, PROBLEM))
    assert not packs(search.least_compute(view, PROBLEM, 30 * MIB, peak(view)))
    assert packs(search.least_compute(view, PROBLEM, 10 * MIB, peak(view)))
    assert not packs(search.follow_scopes(view, PROBLEM))


def test_a_budget_that_no_move_meets_names_one_that_is_met():
    view = chain(16)
    with pytest.raises(search.NoFitError) as caught:
        search.least_compute(view, PROBLEM, MIB, peak(view))
    assert search.least_compute(view, PROBLEM, caught.value.minimum, peak(view)).peak < caught.value.minimum


def test_the_first_copy_of_each_burst_waits_for_the_backward_pass():
    plan = gated_plan(search.least_memory(chain(16), PROBLEM), PROBLEM.notable)
    first = [step for step in plan.steps if step.is_copy and not any(source.is_copy for source in step.sources)]
    assert len(first) > 2
    assert all(step.gates and not any(gate.node in plan.view.forward for gate in step.gates) for step in first)


@pytest.mark.parametrize(
    ("effort", "stacked"),
    [(Effort.SCOPES, ["h", "product", "active"]), (Effort.LIGHT, ["h", "product"]), (Effort.ALL, ["h"])],
)
def test_a_loop_stacks_less_with_more_effort(effort, stacked):
    step, loss, gradient = loop_step(trips=8)
    view = step.view(loss, gradient)

    def plan_loops(view):
        planner = LoopPlanner(view, {gradient.node.loop: {}})
        planner.shrink(effort, None)
        return planner.finish(is_planned=True)[0]

    planned = run_stage(plan_loops, view)
    stacks = [stack.held for stack in gradient.node.loop.forward.stacks]
    assert names(filter(planned.nbytes, stacks)) == stacked
    assert planned.why_kept(stacks[0]) == Why(Reason.STACKED, ("forward",), Why(Reason.CARRIED))
    assert as_it_is(planned).peak // (8 * MIB) == len(stacked)


def test_the_dumps_in_the_docs_are_what_the_stages_give():
    step = Builder()
    first = step.op("first", "Tanh", step.feed("x"), mark="block")
    second = step.op("second", "Tanh", first)
    loss = step.loss(second)
    upstream = step.op("d_second", "TanhGrad", second, second)
    product = step.op("product", "Mul", upstream, first)
    scaled = step.op("scaled", "Mul", product, step.scalar("two", 2.0))
    view = step.view(loss, step.op("d_x", "Neg", scaled))
    fenced = fence_products(view)
    plan = gated_plan(search.follow_scopes(fenced, Problem(1)), 1)
    page = (Path(__file__).parents[1] / "docs" / "internals.md").read_text(encoding="utf-8")
    changed = [line for line in dump(fenced.graph).splitlines() if line not in dump(view.graph)]
    texts = dump(view.graph, view.notes), "\n".join(changed), plan.dump()
    assert all(f"```\n{text}\n```" in page for text in texts), "\n\n".join(texts)


def branches(count, total):
    """A trunk of small layers, each of which adds a large branch to one sum. The sum is written at the end."""
    step = Builder()
    trunk = [step.feed("x", shape=(512,))]
    for number in range(count):
        trunk.append(step.op(f"h{number}", "Tanh", trunk[-1], shape=(512,)))
    gradient = total(step, [step.op(f"branch{number}", "MatMul", h) for number, h in enumerate(trunk[1:])])
    loss = step.loss(gradient)
    for h in reversed(trunk):
        gradient = step.op(f"d_{h.node.name}", "TanhGrad", h, gradient, shape=(512,))
    return step.view(loss, gradient)


def test_a_forward_sum_of_branches_becomes_a_running_sum():
    view = branches(12, lambda step, terms: step.op("sum", "AddN", *terms))
    assert (offered(ForwardSums, view).saving(), offered(RunningSums, view).saving()) == (10 * MIB, 0)
    assert inputs_of(made(ForwardSums, view), "loss") == ["sum/total"]
    assert (peak(view) // MIB, search.least_memory(view, PROBLEM).peak // MIB) == (12, 2)
    assert search.follow_scopes(view, PROBLEM).peak // MIB == 12


def test_each_branch_is_added_as_soon_as_it_is_there():
    def one_by_one(step, terms):
        return functools.reduce(lambda total, term: step.op(f"plus_{term.node.name}", "AddV2", total, term), terms)

    assert peak(branches(12, one_by_one)) // MIB == 2


def test_a_rehearsal_counts_the_holes_between_kept_tensors():
    def room(sizes):
        step = Builder()
        h, kept = step.feed("x"), []
        for number, size in enumerate(sizes):
            passing = step.op(f"passing{number}", "MatMul", h, shape=(size, 2**18))
            kept.append(h := step.op(f"kept{number}", "MatMul", passing, shape=(size + 1, 2**18)))
        view = step.view(step.loss(h), step.op("gradient", "ConcatV2", *kept, shape=(2**8,)), machine=GPU)
        plan = Timeline(Schedule.of(view, lean_order(view)))
        return room_needed(gated_plan(plan, PROBLEM.notable), {}).needed / plan.peak

    assert room([8] * 8) < 1.15  # each passing tensor takes the hole of the one before
    assert room(range(8, 24, 2)) > 1.6  # none fits there


@pytest.mark.parametrize("seed", range(30))
def test_the_room_from_a_few_plays_is_enough_for_hundreds_on_a_full_device(seed, monkeypatch):
    monkeypatch.setattr(rehearsal.allocator, "peak_in_growing_regions", lambda *_: 0)  # A full device cannot grow.
    step, rng = Builder(), random.Random(seed)
    kept = [step.feed("x")]
    for number in range(40):
        sides = [step.op(f"{name}{number}", "MatMul", kept[-1], shape=(rng.randint(1, 8), 2**18)) for name in "abc"]
        kept.append(step.op(f"h{number}", "MatMul", *sides, shape=(rng.randint(1, 8), 2**18)))
    view = step.view(step.loss(kept[-1]), step.op("gradient", "ConcatV2", *kept, shape=(2**8,)))
    plan = spell_out(Timeline(Schedule.of(view, view.nodes)))
    room = room_needed(plan, {}).needed
    for name, value in {"_LEAST_PLAYS": 300, "_MOST_PLAYS": 300, "_SPREAD": 0, "_MOST_RARE": 0, "_UNSEEN": 1}.items():
        monkeypatch.setattr(rehearsal, name, value)
    worst = room_needed(plan, {}).needed
    assert worst <= room < 1.15 * worst


@pytest.mark.parametrize(("variable_mib", "more_mib"), [(1, 1), (8, 8), (64, 8)])
def test_the_room_allows_for_the_holes_between_variables(variable_mib, more_mib):
    def room(rows):
        step = Builder()
        handle = step.op("w", "VarHandleOp", shape=(), dtype="resource")
        h = step.op("h", "MatMul", step.op("read", "ReadVariableOp", handle, shape=(rows, 2**18)), shape=(8, 2**18))
        view = step.view(step.loss(h), step.op("gradient", "MatMul", h, shape=(8, 2**18)), machine=GPU)
        return room_needed(spell_out(Timeline(Schedule.of(view, view.nodes))), {}).needed

    assert room(variable_mib) - room(0) == pytest.approx(more_mib * MIB, rel=0.02)


def test_a_plan_is_made_again_until_its_room_fits():
    view = chain(32)
    wasteful = dataclasses.replace(PROBLEM, room=lambda plan: Room(plan.peak, 3 * plan.peak // 2))
    assert search.least_compute(view, PROBLEM, 24 * MIB, peak(view)).peak == 23 * MIB
    assert 14 * MIB < search.least_compute(view, wasteful, 24 * MIB, peak(view)).peak <= 16 * MIB


def test_only_a_total_is_refused_for_want_of_room():
    view = chain(32)
    wasteful = dataclasses.replace(PROBLEM, room=lambda plan: Room(plan.peak, plan.peak + 10 * MIB))
    assert search.least_compute(view, wasteful, 10 * MIB, peak(view)).peak < 5 * MIB
    strict = dataclasses.replace(wasteful, must_hold=True)
    with pytest.raises(search.NoFitError) as caught:
        search.least_compute(view, strict, 10 * MIB, peak(view))
    minimum = caught.value.minimum
    assert strict.room(search.least_compute(view, strict, minimum, peak(view))).needed <= minimum


def test_a_plan_is_refused_if_rounding_alone_takes_it_over_the_budget():
    view = chain(32)
    rounding = dataclasses.replace(PROBLEM, room=lambda plan: Room(plan.peak + 10 * MIB, plan.peak + 20 * MIB))
    with pytest.raises(search.NoFitError) as caught:
        search.least_compute(view, rounding, 10 * MIB, peak(view))
    minimum = caught.value.minimum
    assert rounding.room(search.least_compute(view, rounding, minimum, peak(view))).rounded <= minimum


@pytest.mark.parametrize("is_written_last", [False, True])
def test_an_update_waits_for_the_last_reader_of_the_old_value(is_written_last):
    step = Builder()
    handle = step.op("w", "VarHandleOp", shape=(), dtype="resource")
    weight = step.op("read", "ReadVariableOp", handle)
    h = step.op("h", "MatMul", first := step.op("first", "Tanh", step.feed("x")), weight)
    loss, upstream = step.loss(h), step.op("upstream", "Neg", h)
    downstream = None if is_written_last else step.op("d_first", "MatMul", upstream, weight)
    gradient = step.op("d_w", "MatMul", first, upstream)
    update = step.op("update", "AssignSubVariableOp", handle, gradient, shape=(), effect=True)
    downstream = downstream or step.op("d_first", "MatMul", upstream, weight)
    plan = gated_plan(search.least_memory(step.view(loss, downstream, update), PROBLEM), 2 * MIB)
    assert "update = AssignSubVariableOp(w, d_w, ^d_first)" in plan.dump()


def joint():
    """Return the view of a step that reduces the sums of all pairs of rows, which take 64 MiB, before a heavy op."""
    step, wide, row = Builder(), {"shape": (256, 256, 256)}, {"shape": (256,)}
    pairs = step.op("pairs", "AddV2", step.feed("x", shape=(256, 1, 256)), step.feed("y", shape=(256, 256)), **wide)
    active = step.op("active", "Tanh", pairs, **wide)
    h = step.op("h", "FFT", step.op("sum", "BiasAddGrad", active, **row), **row)
    loss, inner = step.loss(h), step.op("d_pairs", "TanhGrad", active, step.op("d_sum", "FFT", h, **row), **wide)
    return step.view(loss, step.op("gradient", "Neg", step.op("d_y", "BiasAddGrad", inner, **row), **row))


def test_a_split_replaces_a_region_by_a_loop_for_each_pass():
    view = joint()
    schedule = Schedule.of(view, view.nodes)
    finder = Finder(schedule, thrifty=True)
    move = Split(schedule, PROBLEM, finder, finder.next_regions(peak(view)))
    split = run_stage(lambda view: move.make(None).view, view)
    loops = [names(m.node for m in node.detail.sweep.members) for node in split.nodes if node.type == "Pieces"]
    assert loops == [["pairs", "active", "sum"], ["pairs", "active", "d_pairs", "d_y"]]
    assert move.saving() > 48 * MIB and move.cost() > 0
    assert peak(split) <= 4 * MIB


def test_the_search_splits_only_if_it_may_and_takes_the_fewest_pieces_that_fit():
    view, allowed = joint(), dataclasses.replace(PROBLEM, may_split=True)
    assert search.least_memory(view, PROBLEM).peak >= 64 * MIB
    assert search.least_memory(view, allowed).peak <= 4 * MIB
    counts = [search.least_compute(view, allowed, mib * MIB, peak(view)).schedule.pieces[0].count for mib in (8, 48)]
    assert counts[0] > counts[1] > 1
