"""The graph and each analysis, on graphs that are built by hand. Nothing here needs TensorFlow."""

import dataclasses
import re
from types import SimpleNamespace

import pytest
from by_hand import CPU, MIB, Builder, Op, chain, loop_step, named, names, run_stage

from gradcheckpoint.analysis.buffers import notable_size
from gradcheckpoint.analysis.calls import with_calls
from gradcheckpoint.analysis.cuts import Cuts
from gradcheckpoint.analysis.fused_norms import fused_norms
from gradcheckpoint.analysis.keeps import keep_loose_draws
from gradcheckpoint.analysis.loop_inputs import keep_loop_inputs
from gradcheckpoint.analysis.loop_variables import watched_inputs, with_outer_watches
from gradcheckpoint.analysis.regrouping import regroupable, regrouped_products
from gradcheckpoint.analysis.scoped import all_but_kept, find_scoped
from gradcheckpoint.analysis.tables import Wishes, with_tables
from gradcheckpoint.analysis.variable_buffers import with_variable_buffers
from gradcheckpoint.analysis.variables import Surroundings, with_watches
from gradcheckpoint.errors import CheckpointError
from gradcheckpoint.ir.graph import Graph
from gradcheckpoint.ir.lint import lint
from gradcheckpoint.ir.loops import INVARIANT, Iteration, Loop
from gradcheckpoint.ir.pieces import Cut
from gradcheckpoint.machine import costs
from gradcheckpoint.machine.allocator import Allocations, Region
from gradcheckpoint.machine.model import GPU
from gradcheckpoint.ops.facts import Kind
from gradcheckpoint.ops.reasons import Reason, Why
from gradcheckpoint.report.reasons import in_words


def test_nothing_in_a_graph_can_be_assigned():
    view = chain(1)
    for part, name in (
        (view, "kept"),
        (view.graph, "nodes"),
        (view.nodes[0], "inputs"),
        (view.graph.losses[0], "shape"),
    ):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(part, name, ())


def test_the_lint_names_the_node_at_fault():
    step = Builder()
    x, mask = step.feed("x"), step.feed("mask", dtype="bool")
    h = step.op("h", "Tanh", x)
    faults = {
        "h .Tanh. needs x, which does not come before it": Graph([h.node, x.node]),
        "x .Placeholder. stands in the graph twice": Graph([x.node, x.node]),
        "h .Tanh. is a loss or a target, but is not": Graph([x.node], losses=[h]),
        "h .Tanh. reads the bool mask:0 in place of": Graph(step.nodes, rerouted={h.node: [mask]}),
        "h .Tanh. has 0 inputs": Graph(step.nodes, rerouted={h.node: []}),
    }
    lint(step.graph(h))
    for message, graph in faults.items():
        with pytest.raises(CheckpointError, match=message):
            lint(graph)


def test_the_forward_pass_is_what_the_loss_needs_and_its_side_work():
    step = Builder()
    h = step.op("h", "Tanh", step.feed("x"))
    mean = step.op("mean", "Mean", h, shape=(512,))
    update = step.op("update", "AssignVariableOp", step.op("average", "VarHandleOp"), mean, effect=True, shape=())
    loss, gradient = step.loss(h), h
    for number in range(5):
        gradient = step.op(f"d{number}", "TanhGrad", h, gradient)
    assert set(names(step.view(loss, gradient, update).forward)) == {"x", "h", "loss", "mean", "average", "update"}


def test_needs_tell_feeds_from_branches():
    step = Builder()
    x, flag = step.feed("x"), step.feed("flag", dtype="bool", shape=())
    if_false, if_true = step.op("switch", "Switch", x, flag, outputs=2).node.outputs
    merged = step.op("merge", "Merge", if_false, step.op("taken", "Tanh", if_true))
    view = step.view(step.loss(merged))
    needs = view.needs
    assert needs[x] and needs[flag] and not needs[x] & needs[flag]
    assert needs[named(view, "taken")] & view.conditions == needs[if_true] & ~needs[if_false] != 0
    assert needs[merged] == needs[x] | needs[flag]


def test_buffers_are_told_from_aliases_constants_and_trifles():
    step = Builder()
    h = step.op("h", "Tanh", step.feed("x"))
    flat = step.op("flat", "Reshape", h, shape=(2**18,))
    folded = step.op("folded", "Exp", step.op("table", "Const"))
    too_large = step.op("too_large", "Tile", folded, shape=(16, 512, 512))
    total = step.op("total", "AddV2", flat, folded)
    view = step.view(loss := step.loss(total, too_large))
    assert view.sizes == {h: MIB, too_large: 16 * MIB, total: MIB}
    assert (view.behind[flat], view.behind[folded], view.behind[loss]) == ((h,), (), ())
    assert view.uses[total.node].reads == view.uses[total.node].reuses == (h,)
    assert notable_size(view) == MIB


def test_only_the_heavier_side_of_a_cond_counts():
    step = Builder()
    switch = step.op("switch", "Switch", step.feed("x"), step.feed("flag", dtype="bool", shape=()), outputs=2)
    light = step.op("light", "Tanh", switch)
    heavy = step.op("heavy", "Sin", step.op("first", "Sin", switch.node.outputs[1]))
    sizes = step.view(step.loss(step.op("merge", "Merge", light, heavy))).sizes
    assert (sizes[light], sizes[heavy]) == (0, MIB)


@pytest.mark.parametrize(
    ("machine", "scratch"),
    [
        (CPU, 0),
        (dataclasses.replace(CPU, has_onednn=False), 32 * 32 * 9 * 16 * 4),  # the patches of one image
        (GPU, 2 * MIB // 2 + 9 * 16 * 16 * 4 + 16),  # the operands and the result once more
    ],
)
def test_a_workspace_depends_on_the_machine_alone(machine, scratch):
    step = Builder(machine.device)
    image, kernel = step.feed("image", shape=(8, 32, 32, 16)), step.feed("kernel", shape=(3, 3, 16, 16))
    sizes = step.op("sizes", "Const", shape=(4,), dtype="int32")
    gradient = step.op("gradient", "Conv2DBackpropInput", sizes, kernel, image, shape=image.shape)
    assert step.view(step.loss(image), gradient, machine=machine).uses[gradient.node].scratch == scratch


@pytest.mark.parametrize("largest", [1, 3 * MIB, 50 * MIB])
def test_the_least_budget_for_a_peak_is_accepted(largest):
    allocations = Allocations(largest, 0)
    assert allocations.limit(allocations.least_budget(100 * MIB)) >= 100 * MIB
    assert allocations.limit(allocations.least_budget(100 * MIB) - 3) < 100 * MIB


@pytest.mark.parametrize(
    ("type_", "device", "reason"),
    [
        ("Sin", "CPU:0", None),
        ("Floor", "CPU:0", Reason.CHOICE),
        ("TopKV2", "CPU:0", Reason.CHOICE),
        ("RandomShuffle", "CPU:0", Reason.DRAWN),
        ("MyOp", "CPU:0", Reason.UNLISTED),
        ("TensorScatterUpdate", "CPU:0", None),
        ("TensorScatterUpdate", "GPU:0", Reason.UNORDERED),
    ],
)
def test_one_rule_keeps_an_op_in_a_graph_and_in_a_call(type_, device, reason):
    step = Builder(device)
    h = step.op("h", "MatMul", step.feed("x"))
    part, call = step.op("part", type_, h), step.op("call", "PartitionedCall", h)
    view = step.view(step.loss(part, call))
    assert (view.why_kept(part) or Why(None)).reason is reason
    body = run_stage(with_calls, view, {call.node: [part.node]})
    assert body.why_kept(call) == (reason and Why(Reason.IN_CALL, ("call", "part"), view.why_kept(part)))
    assert (call.node in body.pure_calls) == (reason is None)


def test_a_draw_is_kept_up_to_its_mask_and_a_seeded_one_is_not():
    step = Builder()
    drawn = step.op("mask", "Less", step.op("draw", "RandomUniform"), step.scalar("rate", 0.1), dtype="bool")
    seeded = step.op("seeded_mask", "Less", step.op("noise", "StatelessRandomUniform"), dtype="bool")
    scale = step.op("scale", "Cast", drawn)
    view = step.view(step.loss(scale, seeded))
    assert [view.why_kept(tensor) for tensor in (drawn, scale, seeded)] == [Why(Reason.DRAWN), None, None]
    loose = keep_loose_draws(view, lambda node: node.name == "noise")
    assert loose.keys() - view.kept.keys() == {named(view, "noise")}


def test_asking_for_an_alias_keeps_its_buffer():
    step = Builder()
    h = step.op("h", "Tanh", step.feed("x"))
    alias = step.op("alias", "Identity", h)
    view = step.view(step.loss(alias), asked=[alias])
    assert view.why_kept(h) == Why(Reason.ASKED)
    assert not all_but_kept(view).recomputed


@pytest.mark.parametrize("reason", Reason)
def test_every_reason_has_words(reason):
    assert "{" not in in_words(Why(reason, ("first", "second"), Why(Reason.DRAWN)))


def test_what_one_scope_reads_from_another_is_a_checkpoint():
    step = Builder()
    h = step.feed("x")
    for name in ("block_0/a", "block_0/b", "block_1/a", "block_1/skipped", "head"):
        h = step.op(name, "Tanh", h, mark="" if "skipped" in name else None)
    scoped = find_scoped(step.view(step.loss(h), patterns=[re.compile(r"block_\d")]))
    assert names(scoped.recomputed) == ["block_0/a", "block_1/a"]
    assert names(scoped.checkpoints) == ["block_0/b"]


@pytest.mark.parametrize(("factor", "is_regrouped"), [("Const", True), ("Placeholder", False)])
def test_a_product_with_a_constant_is_regrouped(factor, is_regrouped):
    step = Builder()
    y = step.op("y", "Tanh", step.feed("x"))
    loss, inner = step.loss(y), step.op("inner", "Mul", step.op("gradient", "Sin", y), y)
    view = step.view(loss, step.op("outer", "Mul", inner, step.op("factor", factor, shape=())))
    assert [names(found) for found in regrouped_products(view)] == [["inner", "outer", "factor"]] * is_regrouped
    assert names(regroupable(view)) == ["inner"] * is_regrouped


@pytest.mark.parametrize("update", ["after the gradient", "after the loss", None])
def test_a_reader_of_a_reference_variable_is_copied_only_before_its_update(update):
    step = Builder()
    w = step.op("w", "VariableV2")
    h = step.op("h", "MatMul", step.feed("x"), step.op("read", "Identity", w))
    loss, gradient = step.loss(h), step.op("gradient", "Sin", h)
    writers = [Op("assign", "Assign", [w, gradient if "gradient" in update else loss])] if update else []
    view, unpaired = with_watches(step.view(loss, gradient), Surroundings(lambda op: writers, set))
    assert view.watches == {h.node: (w.node,)}
    assert view.waiters[w.node] == (writers if update == "after the gradient" else [])
    assert view.why_kept(h) == (Why(Reason.UPDATED_IN_STEP, ("w", "assign")) if update == "after the loss" else None)
    assert unpaired == ([] if update else [w.node])


def test_a_loop_holds_its_stacks_and_one_iteration():
    step, loss, gradient = loop_step(trips=8)
    view = step.view(loss, gradient)
    assert {t.name: size for t, size in view.loops.nbytes.items()} == {
        **dict.fromkeys(("h:0", "product:0", "active:0"), 8 * MIB),
        "working": MIB,
    }
    assert view.uses[named(view, "forward")].cost > 8 * 2 * 512**3


@pytest.mark.parametrize("is_ordered", [True, False])
def test_a_backward_loop_reads_a_reference_variable_only_if_the_update_follows_it(is_ordered):
    step, loss, gradient = loop_step(weight="VariableV2")
    update = Op("assign", "Assign", [gradient])
    around = Surroundings(lambda op: [update], lambda ops: {update} if is_ordered else set())
    ((tensor, why),) = watched_inputs(step.view(loss, gradient), around)[gradient.node.loop].items()
    assert (tensor.name, why) == ("inner_w:0", None if is_ordered else Why(Reason.UPDATE_UNORDERED, ("w",)))


@pytest.mark.parametrize("reader", ["Enter", "RefEnter"])
def test_a_step_inside_a_loop_watches_the_reference_variables_outside_it(reader):
    step = Builder()
    w = step.op("w", INVARIANT, kind=Kind.READ)
    product = step.op("product", "MatMul", step.feed("x"), w)
    active = step.op("active", "Tanh", product)
    loss = step.loss(active)
    gradient = step.op("gradient", "TanhGrad", active, active)
    end = step.op("end", "NextIteration", gradient).node.op
    view, variable = step.view(loss, gradient), Op("variable", "VariableV2")
    variable.outputs = [SimpleNamespace(consumers=lambda: [Op("way_in", reader)])]
    fields = {field.name: getattr(view.graph, field.name) for field in dataclasses.fields(Graph)}
    iteration = Iteration(**fields, loop=Loop(None, view.graph, ()), variables={w: variable})
    around = Surroundings(lambda op: [], lambda ops: set())
    assert with_outer_watches(view, around) is view

    watched = with_outer_watches(dataclasses.replace(view, graph=iteration), around)
    assert (dict(watched.watches), watched.waiters[w.node]) == ({product.node: (w.node,)}, [end])
    # A loop that takes the reference itself may update the variable.
    assert watched.why_kept(product) == (Why(Reason.LOOP_MAY_UPDATE_REFERENCE) if reader == "RefEnter" else None)
    assert watched.why_kept(active) is None


@pytest.mark.parametrize(
    ("other", "reason", "scratch"),
    [
        ("VariableShape", None, 0),
        ("AssignVariableOp", Reason.OVERWRITTEN, 0),
        ("ResourceGather", Reason.SPARSE_VARIABLE, MIB),
    ],
)
def test_a_read_takes_memory_if_its_variable_is_overwritten_or_sparse(other, reason, scratch):
    step = Builder()
    handle = step.op("w", "VarHandleOp", dtype="resource", shape=())
    value = step.op("value", "ReadVariableOp", handle)
    h = step.op("h", "Tanh", value)
    loss = step.loss(h, step.op("other", other, handle, shape=()))
    gradient = step.op("gradient", "TanhGrad", h, h)
    update = step.op("update", "AssignSubVariableOp", handle, gradient, shape=(), effect=True)
    view = with_tables(with_variable_buffers(step.view(loss, update)), Wishes())
    assert (view.sizes[value], view.uses[update.node].scratch) == (MIB if reason else 0, scratch)
    assert reason is None or view.why_kept(value) == Why(reason)
    # Until the update, an overwritten value is the variable's own buffer, which no op may work in.
    assert view.uses[h.node].reuses == ((value,) if reason is Reason.SPARSE_VARIABLE else ())


def test_an_input_whose_maximum_a_loop_takes_is_kept():
    step, loss, gradient = loop_step()
    view = step.view(loss, gradient)
    assert keep_loop_inputs(view) == view.kept
    loop = named(view, "forward").loop
    body = Builder()
    body.nodes = list(loop.body.nodes)
    body.op("largest", "Max", loop.slots[1].inside, shape=())
    bodies = {**view.bodies, loop: body.view(loop.slots[0].following)}
    assert (
        keep_loop_inputs(dataclasses.replace(view, bodies=bodies))[loop.slots[1].start].reason is Reason.TAKES_EXTREME
    )


def room_in_one_region(events):
    return Region().room_for(events).needed


def test_a_variable_that_is_assigned_splits_the_memory_of_the_next_step():
    variable = -1
    step = [(0, 8 * MIB), (1, MIB), (0, 0), (1, variable), (1, 0)]
    region = Region([(variable, MIB)])
    assert region.room_for(step) == (9 * MIB, 16 * MIB)  # With less, the first tensor would be handed all of it.
    assert region.room_for([(0, 9 * MIB), (0, 0)]).needed == 18 * MIB


@pytest.mark.parametrize(("dtype", "has_workspace"), [("float32", False), ("float16", True), ("float64", True)])
def test_onednn_spares_a_convolution_its_workspace_only_in_float32(dtype, has_workspace):
    step = Builder()
    image, result = (step.op(name, "Placeholder", shape=(4, 16, 16, 8), dtype=dtype) for name in "xy")
    sizes = step.op("sizes", "Const", shape=(4,), dtype="int32")
    gradient = step.op("gradient", "Conv2DBackpropFilter", image, sizes, result, shape=(3, 3, 8, 8), dtype=dtype)
    assert bool(costs.scratch(gradient.node, dataclasses.replace(CPU, has_onednn=True))) == has_workspace


def test_the_allocator_hands_out_a_whole_hole_that_nearly_fits():
    allocate = [(0, 3 * MIB), (1, MIB), (0, 0), (2, 2 * MIB), (3, MIB)]  # The last cannot have the rest of the hole.
    assert room_in_one_region(allocate[:4]) == 6 * MIB  # With less, the first tensor would be handed all of it.
    assert room_in_one_region([(0, MIB), (1, MIB), (0, 0), (1, 0), (2, 2 * MIB)]) == 2 * MIB
    assert room_in_one_region([(0, MIB), (1, MIB), (0, 0), (2, 2 * MIB)]) == 4 * MIB
    assert room_in_one_region([(4, 8 * MIB), (4, 0), *allocate, (5, 3 * MIB)]) == 8 * MIB
    assert room_in_one_region([(4, 8 * MIB), (4, 0), *allocate, (5, 4 * MIB)]) == 9 * MIB


@pytest.mark.parametrize(("has_onednn", "channels", "share"), [(False, 12, None), (True, 12, 1), (True, 16, 8)])
def test_a_fused_batch_norm_has_a_workspace(has_onednn, channels, share):
    step = Builder()
    norm = step.op("norm", "FusedBatchNormV3", step.feed("x"), shape=(8, 8, 8, channels), outputs=6)
    view = step.view(step.loss(step.op("relu", "Relu", norm)), machine=dataclasses.replace(CPU, has_onednn=has_onednn))
    assert fused_norms(view) == ({norm.node: norm.nbytes // share} if share else {})


@pytest.mark.parametrize(("images", "mebibytes"), [(2**15, 30), (2**10, 0)])
def test_a_3d_gradient_fills_the_cache_with_patches_unless_its_tensors_are_small(images, mebibytes):
    step = Builder()
    image, upstream = step.feed("image", shape=(images, 7, 1, 1, 4)), step.feed("upstream", shape=(images, 5, 1, 1, 4))
    sizes = step.op("sizes", "Const", shape=(5,), dtype="int32")
    gradient = step.op("gradient", "Conv3DBackpropFilterV2", image, sizes, upstream, shape=(3, 1, 1, 4, 4))
    view = step.view(step.loss(image), gradient, machine=dataclasses.replace(CPU, has_onednn=False))
    assert view.uses[gradient.node].scratch == mebibytes * MIB


def test_a_cut_follows_the_rows_through_a_broadcast_and_a_reshape_but_not_through_a_softmax():
    step = Builder()
    x, bias = step.feed("x", shape=(4, 6, 8)), step.feed("bias", shape=(6, 1))
    total = step.op("total", "AddV2", x, bias, shape=(4, 6, 8))
    flat = step.op("flat", "Reshape", total, step.feed("shape", shape=(2,), dtype="int32"), shape=(24, 8))
    weights = step.op("weights", "Softmax", flat, shape=(24, 8))
    cuts = Cuts(step.view(step.loss(weights), step.op("gradient", "Neg", weights, shape=(24, 8))))
    assert cuts.join(x, Cut(1, 1), 6, total.node).cuts_in == [Cut(1, 1), Cut(0, 1)]
    assert cuts.join(x, Cut(2, 1), 8, total.node).cuts_in == [Cut(2, 1), None]
    assert cuts.join(total, Cut(1, 1), 6, flat.node).cuts_out == [Cut(0, 4)]
    assert cuts.join(flat, Cut(0, 4), 6, weights.node).cuts_out == [Cut(0, 4)]
    assert cuts.join(flat, Cut(1, 1), 8, weights.node) is None
