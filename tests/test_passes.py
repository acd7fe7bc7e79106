"""Each pass, with a graph that it changes and a near miss. Nothing here needs TensorFlow."""

from dataclasses import replace

import pytest
from by_hand import CPU, Builder, inputs_of, named, run_stage

from gradcheckpoint.analysis.regrouping import regrouped_products
from gradcheckpoint.analysis.variables import Surroundings, with_watches
from gradcheckpoint.ir.build import fill
from gradcheckpoint.ops.reasons import Reason, Why
from gradcheckpoint.passes.bundles import unbundle_gradients
from gradcheckpoint.passes.comparisons import keep_compared, retake_maxima
from gradcheckpoint.passes.constants import free_constants
from gradcheckpoint.passes.early_shapes import read_shapes_early
from gradcheckpoint.passes.fences import fence_products
from gradcheckpoint.passes.snapshots import take_snapshots


def one_layer():
    step = Builder()
    return step, step.op("h", "Tanh", step.feed("x"))


@pytest.mark.parametrize("is_kept", [False, True])
def test_the_backward_pass_takes_a_maximum_again(is_kept):
    step, h = one_layer()
    largest = step.op("largest", "Max", h, shape=(512,))
    loss, found = step.loss(largest), step.op("found", "Equal", h, largest, dtype="bool")
    view = run_stage(retake_maxima, step.view(loss, found, asked=[largest] * is_kept))
    assert inputs_of(view, "found") == ["h", "largest" if is_kept else "largest/again"]
    assert (view.tied, view.why_kept(h)) == ((set(), Why(Reason.EXTREME_KEPT)) if is_kept else ({h}, None))
    assert inputs_of(view, "loss") == ["largest"]


@pytest.mark.parametrize(("test", "why"), [("Equal", Why(Reason.EQUALITY)), ("Less", None)])
def test_forward_values_that_a_gradient_tests_for_equality_are_kept(test, why):
    step, h = one_layer()
    other = step.op("other", "Sin", h)
    loss, spread = step.loss(other), step.op("spread", "Tile", other, shape=(2, 512, 512))
    view = run_stage(keep_compared, step.view(loss, step.op("test", test, h, spread, dtype="bool")))
    assert view.why_kept(h) == view.why_kept(other) == why


@pytest.mark.parametrize("needs_the_feed", [False, True])
def test_a_constant_stops_waiting_for_a_tensor_that_is_made_of_constants(needs_the_feed):
    step, h = one_layer()
    loss = step.loss(h)
    large = step.op("large", "Tile", h if needs_the_feed else step.scalar("one", 1.0), shape=(16, 512, 512))
    two = step.scalar("two", 2.0, controls=(large.node,))
    view = run_stage(free_constants, step.view(loss, step.op("gradient", "AddN", h, two, large)))
    assert inputs_of(view, "gradient") == ["h", "two" if needs_the_feed else "two/free", "large"]


@pytest.mark.parametrize("is_static", [False, True])
def test_zeros_like_a_forward_tensor_need_only_its_shape(is_static):
    step, h = one_layer()
    fill(h, static=is_static)
    loss, zeros = step.loss(h), step.op("zeros", "ZerosLike", h)
    view = run_stage(read_shapes_early, step.view(loss, step.op("gradient", "Sin", zeros)))
    assert inputs_of(view, "gradient") == ["zeros" if is_static else "zeros/early"]
    assert [node.name for node in view.nodes if h in view.uses[node].reads] == ["loss"]


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_zeros_that_a_cond_ties_to_a_forward_tensor_are_set_free(value):
    step, h = one_layer()
    loss, shape = step.loss(h), step.op("shape", "Const", shape=(2,), dtype="int32")
    filled = step.op("filled", "Fill", shape, step.scalar("value", value, controls=(h.node,)))
    view = run_stage(read_shapes_early, step.view(loss, step.op("gradient", "AddV2", filled, h)))
    assert inputs_of(view, "gradient") == ["filled" if value else "filled/free", "h"]


@pytest.mark.parametrize("type_", ["Mul", "RealDiv"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_backward_product_with_a_scalar_is_fenced(type_, order):
    step, h = one_layer()
    loss, inner = step.loss(h), step.op("inner", "Mul", step.op("upstream", "Sin", h), h)
    outer = step.op("outer", type_, *(inner, step.scalar("half", 0.5))[::order])
    view = run_stage(fence_products, step.view(loss, step.op("gradient", "Sin", outer)))
    if (type_, order) == ("RealDiv", -1):  # Grappler leaves a quotient alone if only its dividend is a constant.
        assert inputs_of(view, "gradient") == ["outer"]
    else:
        assert inputs_of(view, "gradient") == ["outer/fenced"]
        assert inputs_of(view, "outer/fenced") == ["inner", "half"]
    assert not [*regrouped_products(view)]


@pytest.mark.parametrize("hindrance", [None, "session", "xla", "fetched", "control"])
def test_updates_do_not_wait_for_each_others_gradients(hindrance):
    step, h = one_layer()
    loss, w = step.loss(h), step.feed("w", dtype="resource")
    first = step.op("first", "Sin", h)
    second, controls = step.op("second", "AddV2", first, h), [loss.node] * (hindrance == "control")
    tied = step.op("tied", "IdentityN", first, second, outputs=2, controls=controls).node.outputs
    updates = [step.op(f"update{t.index}", "AssignSubVariableOp", w, t, effect=True) for t in tied]
    view = step.view(loss, *updates)
    graph = replace(view.graph, closed=hindrance != "session", fetches=tied[:1] * (hindrance == "fetched"))
    view = run_stage(unbundle_gradients, replace(view, graph=graph, machine=replace(CPU, compiles=hindrance == "xla")))
    gradients = [inputs_of(view, update.node.name)[1].partition(":")[0] for update in updates]
    assert gradients == (["tied", "tied"] if hindrance else ["first", "second"])


def test_the_forward_pass_reads_a_snapshot_of_a_variable_whose_update_is_unknown():
    step = Builder()
    w = step.op("w", "VariableV2")
    h = step.op("h", "MatMul", step.feed("x"), step.op("read", "Identity", w))
    loss, gradient = step.loss(h), step.op("gradient", "Sin", h)
    watched, unpaired = with_watches(step.view(loss, gradient), Surroundings(lambda op: [], set))
    assert run_stage(take_snapshots, watched, []) is watched
    view = run_stage(take_snapshots, watched, unpaired)
    snapshot = named(view, "read/snapshot")
    assert inputs_of(view, "h") == ["x", "read/snapshot"]
    assert (view.kept[snapshot], view.watches[h.node]) == (Why(Reason.SNAPSHOT), ())
    assert view.waiters[w.node] == [gradient.node.op]
