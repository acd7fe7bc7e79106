"""The table of op facts, held against TensorFlow's own registries."""

import pytest
import tensorflow as tf
from by_hand import CPU, Builder
from support import Setting, copies, feed, mean_square, session, v1
from tensorflow.python.framework import op_def_registry, ops

import gradcheckpoint
from gradcheckpoint.analysis.keeps import find_keeps
from gradcheckpoint.analysis.view import View
from gradcheckpoint.edit import synthetic
from gradcheckpoint.edit.replay import TWINS
from gradcheckpoint.ops import facts
from gradcheckpoint.ops.facts import KINDS, PURE, Kind, kind_of

DIFFERENTIABLE = {name for name in ops._gradient_registry.list() if ops._gradient_registry.lookup(name)}
NAMES = {*dir(tf.raw_ops), *ops._gradient_registry.list(), *KINDS}
DEFINITIONS = {name: definition for name in sorted(NAMES) if (definition := op_def_registry.get(name))}


def may_be_copied(type_):
    """Ask the planner, not the table."""
    step = Builder()
    result = step.op("op", type_, step.feed("x"))
    return result.node not in find_keeps(View(step.graph(), CPU, frozenset(step.nodes)))


def holds_state(definition):
    arguments = (*definition.input_arg, *definition.output_arg)
    return (
        definition.is_stateful
        or any(argument.is_ref or argument.type == tf.resource.as_datatype_enum for argument in arguments)
        or any(attribute.name == "seed" or "func" in attribute.type for attribute in definition.attr)
    )


def test_no_op_with_state_may_be_copied():
    with_state = {name for name, definition in DEFINITIONS.items() if holds_state(definition)}
    assert len(with_state) > 400
    assert len(with_state & DIFFERENTIABLE) > 30
    # These only read or hand on a variable, and their copies are ordered before its updates.
    assert set(filter(may_be_copied, with_state)) == {"RefSwitch", "ResourceGather", "ResourceGatherNd"}


def test_a_differentiable_op_is_copied_only_if_the_table_says_so():
    unlisted = DIFFERENTIABLE - KINDS.keys()
    assert {"EagerPyFunc", "FractionalMaxPool", "CudnnRNN"} <= unlisted
    assert not list(filter(may_be_copied, unlisted))
    assert {"Conv2D", "MatMul", "Softmax", "Tanh"} <= set(filter(may_be_copied, DIFFERENTIABLE))


def test_every_listed_op_exists():
    listed = {*KINDS, *facts.PASSES_ON, *facts.COMPARES, *facts.SUMS, *facts.OVERWRITES, *facts.ALIAS_IF_SAME_SIZE}
    newer = {"Conv"} if tf.__version__.startswith("2.13.") else set()
    assert listed - DEFINITIONS.keys() <= {*synthetic._BUILDERS, "Loop", *newer}


def test_no_op_is_listed_under_two_kinds():
    assert sum(len(types.split()) for types in facts._TYPES.values()) == len(KINDS)


def test_random_ops_are_classed_as_random():
    for name in DEFINITIONS.keys() & KINDS.keys():
        assert (KINDS[name] is Kind.DRAW) == any(attribute.name == "seed" for attribute in DEFINITIONS[name].attr), name
    assert set(map(kind_of, TWINS)) == {Kind.DRAW}


def test_every_maximum_that_may_be_copied_is_known_to_compare():
    extremes = {name for name in DIFFERENTIABLE if name.endswith(("Max", "Min")) or name.startswith("MaxPool")}
    assert {name for name in extremes if kind_of(name) in PURE and "Grad" not in name} <= facts.COMPARES


@pytest.mark.parametrize("memory", [None, "min"])
def test_an_unlisted_op_runs_once_while_its_neighbours_are_copied(memory):
    calls = []

    def count(value):
        calls.append(1)
        return value

    setting = Setting(memory=memory)
    with setting.graph() as graph:
        h, values = feed(32, 8)
        with setting.scope():
            h = tf.ensure_shape(tf.numpy_function(count, [h], tf.float32, stateful=False), h.shape)
            for _ in range(8):
                h = tf.tanh(h @ setting.variable(8, 8))
        grads = gradcheckpoint.gradients(mean_square(h), v1.trainable_variables(), memory=memory)
        assert "Tanh" in {op.type for op in copies(graph)}
        with session() as opened:
            opened.run(grads, values)
    assert calls == [1]


@pytest.mark.parametrize("dtype", [tf.int32, tf.bool])
def test_a_cast_that_rounding_could_flip_is_kept(dtype):
    with Setting().graph():
        x, _ = feed(32, 8)
        kernel = Setting().variable(8, 8)
        with gradcheckpoint.scope():
            h = tf.tanh(x @ kernel)
            level = tf.cast(4 * h, dtype)
            loss = mean_square(h * tf.cast(level, tf.float32))
        report = gradcheckpoint.analyze(loss, tf.gradients(loss, kernel))
    assert h.name in {entry.name for entry in report.recomputed}
    assert "rounding" in {entry.name: entry.reason for entry in report.kept}[level.name]
