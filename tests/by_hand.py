"""Graphs that are built by hand, for tests of one stage without TensorFlow. A tensor has 1 MiB by default."""

import dataclasses
from types import SimpleNamespace

import numpy as np

from gradcheckpoint.analysis.buffers import with_buffers
from gradcheckpoint.analysis.phases import find_forward
from gradcheckpoint.analysis.tables import Wishes, with_tables
from gradcheckpoint.analysis.view import View
from gradcheckpoint.ir.build import fill
from gradcheckpoint.ir.dump import dump
from gradcheckpoint.ir.graph import Graph, Node, Tensor
from gradcheckpoint.ir.lint import lint
from gradcheckpoint.ir.loops import CARRIED, INVARIANT, Held, Loop, Slot, Stack
from gradcheckpoint.machine.model import Machine
from gradcheckpoint.ops.facts import Kind, kind_of
from gradcheckpoint.plan.loops.memory import with_bodies

MIB = 2**20
CPU = Machine("CPU:0", has_onednn=True, threads=2, may_fuse_batch_norm=False)


class Op:
    """What the stages ask of a ``tf.Operation``."""

    graph = SimpleNamespace(building_function=False)
    control_inputs = ()

    def __init__(self, name, type_, inputs=(), value=0.0):
        self.name, self.type, self._value = name, type_, value
        self.inputs = [SimpleNamespace(op=tensor.node.op) for tensor in inputs]

    def get_attr(self, name):
        others = dict.fromkeys(("double_val", "half_val", "scomplex_val", "dcomplex_val"), ())
        return SimpleNamespace(float_val=[self._value], tensor_content=b"", **others)


class Builder:
    def __init__(self, device="CPU:0"):
        self.nodes, self._device = [], device

    def op(self, name, type_, *inputs, shape=(512, 512), dtype="float32", outputs=1, value=0.0, **fields):
        """Add a node, and return its first output. ``fields`` are those of ``Node``."""
        op = Op(name, type_, inputs, value)
        node = fill(Node(name, type_, kind_of(type_), inputs, device=self._device, op=op, placed=True), **fields)
        itemsize = 0 if dtype in ("resource", "variant") else np.dtype(dtype).itemsize
        tensors = [Tensor(node, i, dtype, itemsize, shape, is_reference=type_ == "VariableV2") for i in range(outputs)]
        self.nodes.append(fill(node, outputs=tuple(tensors)))
        return tensors[0]

    def feed(self, name, **arguments):
        return self.op(name, "Placeholder", **arguments)

    def scalar(self, name, value, **fields):
        return self.op(name, "Const", shape=(), value=value, **fields)

    def loss(self, *inputs):
        return self.op("loss", "L2Loss", *inputs, shape=())

    def graph(self, loss=None, *fetches):
        by_op = {node.op: node for node in self.nodes}
        return Graph(tuple(self.nodes), (loss,) if loss else (), fetches, [t.node for t in fetches], by_op=by_op)

    def view(self, loss, *fetches, machine=CPU, **wishes):
        graph = self.graph(loss, *fetches)
        lint(graph)
        view = View(graph, machine, find_forward(graph))
        return with_tables(with_bodies(view, Wishes(**wishes)), Wishes(**wishes))


def chain(depth, step=None, layer=lambda step, number, h: h):
    """Return the view of ``depth`` layers of ``Tanh``, each followed by ``layer``, and of their gradient."""
    step = step or Builder()
    h, stash = step.feed("x"), []
    for number in range(depth):
        stash.append(step.op(f"h{number}", "Tanh", h))
        h = layer(step, number, stash[-1])
        stash += h.node.inputs[1:]
    loss, gradient = step.loss(h), h
    for tensor in reversed(stash):
        gradient = step.op(f"d_{tensor.node.name}", "TanhGrad", tensor, gradient)
    return step.view(loss, gradient)


def loop_step(weight="Placeholder", extra="Sin", trips=8):
    """Return a builder, a loss and a gradient for a loop of ``h = extra(tanh(h @ w))`` that stacks all three inputs."""
    step, body, mirror = Builder(), Builder(), Builder()
    x, w = step.feed("x"), step.op("w", weight)
    h, inner_w = body.op("h", CARRIED, kind=Kind.LOOP), body.op("inner_w", INVARIANT, kind=Kind.READ)
    product = body.op("product", "MatMul", h, inner_w)
    active = body.op("active", "Tanh", product)
    following = body.op("following", extra, active)
    values = (h, product, active)
    pushes = [body.op(f"push_{t.node.name}", "StackPushV2", t, shape=()).node.op for t in values]
    result = step.op("forward", "Loop", x, w)
    held = [Held(result.node, 1 + i, "variant", 0, (trips, 512, 512), label=t.name) for i, t in enumerate(values)]
    slots = [Slot(x, h, following, result), Slot(w, inner_w)]
    forward = Loop(result.node, body.graph(), slots, trips=trips)
    fill(result.node, loop=forward, outputs=(result, *held))
    loss = step.loss(result)

    upstream = mirror.op("upstream", CARRIED, kind=Kind.LOOP)
    pops = [mirror.op(f"pop_{t.node.name}", "StackPopV2") for t in values]
    downstream = mirror.op("downstream", "AddN", upstream, *pops)
    gradient = step.op("backward", "Loop", result, *held, members=(Op("exit", "Exit"),))
    working = Held(gradient.node, 1, "variant", 0, (), label="working")
    slots = [Slot(result, upstream, downstream, gradient)]
    backward = Loop(gradient.node, mirror.graph(), slots, trips=trips, forward=forward, working=working)
    fill(gradient.node, loop=backward, outputs=(gradient, working))
    parts = zip(values, held, pushes, pops)
    fill(forward, stacks=[Stack(value, stack, push, pops={backward: pop.node.op}) for value, stack, push, pop in parts])
    return step, loss, gradient


def named(view, name):
    return next(node for node in view.nodes if node.name == name)


def names(parts):
    return [part.name.removesuffix(":0") for part in parts]


def inputs_of(view, name):
    return names(view.inputs[named(view, name)])


def contents(view):
    """Return all that a stage could change about a view."""
    tables = [getattr(view, field.name) for field in dataclasses.fields(view)]
    copied = [dict(table) for table in (*tables, *vars(view.loops).values()) if isinstance(table, dict)]
    return dump(view.graph, view.notes), copied, [contents(body) for body in view.bodies.values()]


def run_stage(stage, view, *arguments):
    """Return the view that a stage makes, having checked that it is well formed and that ``view`` is as it was."""
    before = contents(view)
    result = stage(view, *arguments)
    lint(result.graph)
    assert contents(view) == before
    afresh = with_buffers(result)
    assert all(result.uses[node] == afresh.uses[node] for node in result.nodes)
    return result
