"""Read the part of a ``tf.Graph`` that the losses and the targets need."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import tensorflow as tf

from gradcheckpoint.errors import CycleError
from gradcheckpoint.ir import traversal
from gradcheckpoint.ir.build import fill
from gradcheckpoint.ir.graph import ASSUMED_SIZE, Graph, Node, Tensor
from gradcheckpoint.ir.loops import CARRIED, INVARIANT, Held, Iteration, Loop, Slot, all_loops, qualified
from gradcheckpoint.ir.sharing import references
from gradcheckpoint.machine.model import Machine
from gradcheckpoint.ops.facts import CALLS, EXITS, INLINED, WHILES, Kind, kind_of
from gradcheckpoint.read import stacks
from gradcheckpoint.read.fed_items import show_as_slices
from gradcheckpoint.read.inline import Inliner
from gradcheckpoint.read.machine import device_name
from gradcheckpoint.read.shapes import Sizer
from gradcheckpoint.read.trips import count_trips
from gradcheckpoint.tf import anatomy, marks, pins, private, walk


class InsideLoopError(Exception):
    """Some of the losses and targets are made inside a v1 loop, and others outside it."""


def read(
    losses: Sequence[tf.Tensor],
    targets: Sequence[Any],
    machine: Machine,
    shapes: dict[str, tuple[int, ...]],
    keep: Sequence[tf.Tensor] = (),
    closed: bool = False,
) -> Graph:
    """Return the graph of ``losses`` and ``targets`` (tensors and ops). ``shapes`` is keyed by tensor name.

    If they all lie in the body of one v1 loop, it is the graph of one iteration.
    """
    roots = [item if isinstance(item, tf.Operation) else item.op for item in (*losses, *targets)]
    ops = walk.in_order(roots)
    frames = walk.frames(ops)
    paths = {frames.get(op, ())[: -1 if op.type in EXITS else None]: op for op in roots}
    if len(paths) > 1:
        raise InsideLoopError(marks.describe(paths[max(paths, key=len)]))
    compiled = any(private.is_compiled(loss.op, ops) for loss in losses)
    reader = top = _Reader(ops, roots, frames, shapes, closed, replace(machine, compiles=compiled))
    reader.read_all(ops)
    around = []
    for _ in next(iter(paths)):
        around.append((reader.nodes, reader.by_op[roots[0]].loop))
        reader = reader.bodies[around[-1][1]]
    graph = Graph(
        nodes=tuple(reader.nodes),
        losses=tuple(reader.tensor(loss) for loss in losses),
        fetches=tuple(reader.tensor(item) for item in targets if not isinstance(item, tf.Operation)),
        goals=tuple(reader.by_op[t] if isinstance(t, tf.Operation) else reader.tensor(t).node for t in targets),
        size=len(reader.nodes),
        closed=closed,
        asks_for_xla=compiled,
        by_op=reader.by_op,
        inlined=reader.inlined,
        assumed=tuple(top.sizer.assumed),
        unknown=tuple(top.sizer.unknown),
        value_of=top.sizer.value_of,
    )
    graph = _iteration(graph, around) if around else graph
    show_as_slices(graph, graph.tensors_for(keep))
    for workspace in top.workspaces:
        fill(workspace, shape=())
    for loop in all_loops(graph):
        for stack in loop.stacks:
            fill(stack.held, shape=(loop.trips, *stack.value.shape))
    return graph


def _iteration(body: Graph, around: Sequence[tuple[Sequence[Node], Loop]]) -> Iteration:
    """Return what the goals of ``body`` need. ``around`` has each loop on the way in, with the nodes beside it."""
    known: dict[Tensor, Tensor] = {}
    for nodes, loop in around:
        known = references(nodes, known)
        known.update({slot.inside: known[slot.start] for slot in loop.slots if slot.start in known})
    variables = {slot.inside: known[slot.inside].node.op for slot in loop.slots if slot.inside in known}
    whole = Iteration(**vars(body), loop=loop, variables=variables)
    needed = dict.fromkeys(whole.needed())
    return replace(whole, nodes=tuple(needed), by_op={op: node for op, node in body.by_op.items() if node in needed})


class _Reader:
    """Reads the graph itself, or the body of one loop."""

    def __init__(
        self,
        ops: list[tf.Operation],
        roots: list[tf.Operation],
        frames: dict[tf.Operation, tuple[str, ...]],
        given: dict[str, tuple[int, ...]],
        closed: bool,
        machine: Machine,
    ) -> None:
        self._graph = roots[0].graph
        self._roots = set(roots)
        self._closed, self._machine = closed, machine
        self._frames = frames
        self._depth = 0  # the number of v1 loops around what it reads
        self._caller: Node | None = None  # the loop whose body it reads
        self._function = ""  # the name of the innermost functional loop around what it reads
        self._shapes = {op: [private.static_shape(tensor) for tensor in op.outputs] for op in ops}
        self._dtypes: dict[Any, tuple[str, int, bool]] = {}
        # A batch norm's workspace has an unknown shape. It is empty on a CPU, and is counted so.
        self.workspaces: list[Tensor] = []
        dynamic = any(
            (shape is None or None in shape) and tensor.dtype.is_floating
            for op, shapes in self._shapes.items()
            for shape, tensor in zip(shapes, op.outputs)
        )
        self.sizer = Sizer(given, dynamic or bool(frames) or any(op.type in WHILES for op in ops))
        self._stacks = stacks.Linker(self.sizer.arrays)
        self._start()

    def _start(self) -> None:
        self.nodes: list[Node] = []
        self.by_op: dict[tf.Operation, Node] = {}
        self.inlined: dict[tf.Operation, tuple[Sequence[Tensor], Node]] = {}
        self.calls: dict[Node, list[Node]] = {}
        self.bodies: dict[Loop, _Reader] = {}
        self._outputs: dict[tf.Operation, Sequence[Tensor]] = {}
        self._inliner = Inliner(self.nodes, self._add, self._pass_on, self._machine)

    def tensor(self, real: tf.Tensor) -> Tensor:
        return self._outputs[real.op][real.value_index]

    def read_all(self, ops: list[tf.Operation], plumbing: dict[tf.Operation, tf.Tensor] | None = None) -> None:
        depth, plumbing = self._depth, plumbing or {}
        frames = {op: path[depth] for op in ops if len(path := self._frames.get(op, ())) > depth}
        members: dict[str, list[tf.Operation]] = {}
        for op, frame in frames.items():
            members.setdefault(frame, []).append(op)

        def predecessors(unit: Any) -> list[Any]:
            if unit in plumbing:
                return [] if plumbing[unit].op in self.by_op else [frames.get(plumbing[unit].op, plumbing[unit].op)]
            inside = members.get(unit, [unit])
            earlier = [other for op in inside for other in walk.predecessors(op)]
            earlier = [other for other in earlier if other not in self.by_op and other not in late.get(unit, ())]
            return [frames.get(other, other) for other in earlier if frames.get(other, other) != unit]

        def sort() -> list[Any]:
            units = (frames.get(op, op) for op in ops)
            return traversal.sort(units, predecessors, lambda u: u if isinstance(u, str) else marks.describe(u))

        late: dict[str, set[tf.Operation]] = {}
        try:
            units = sort() if members else ops
        except CycleError:
            # Under control_dependencies, tf.gradients gives a forward loop a counter that waits for the loop's results.
            for frame, inside in members.items():
                late[frame] = walk.descendants(op for op in inside if op.type in EXITS)
            units = sort()
        for unit in units:
            if isinstance(unit, str):
                self._read_frame(unit, members[unit])
                continue
            if unit in plumbing:
                node = Node(unit.name, "Identity", Kind.ALIAS, (self.tensor(plumbing[unit]),), op=unit, placed=True)
            else:
                inputs, controls = tuple(map(self.tensor, unit.inputs)), [self.by_op[op] for op in walk.controls(unit)]
                node = Node(unit.name, unit.type, kind_of(unit.type), inputs, tuple(controls), op=unit, placed=True)
            if node.kind is not Kind.CONSTANT:
                fill(node, mark=marks.read(unit, marks.SCOPE))
            if self._caller is not None and unit.graph is not self._graph:
                # The names and the scopes that are open around a functional loop do not reach its body.
                mark = self._caller.mark if node.mark is None else node.mark
                fill(node, name=qualified(node.name, self._function), mark=mark)
            self._outputs[unit], self.by_op[unit] = self._add(node)

    def _add(self, node: Node) -> tuple[Sequence[Tensor], Node]:
        """Complete a node that has an op. Return the tensors that stand for its outputs, and the node for its end."""
        op = node.op
        if self._caller is not None and not op.device:
            fill(node, device=self._caller.device)
        elif op.device or node.placed:
            fill(node, device=device_name(op.device, self._machine))
        parts = None
        if node.type in INLINED and self._caller is not None and node.placed:
            parts = self._look_into(node)
        elif node.type in INLINED and self._may_inline(node):
            result = self._inliner.inline(node)
            if node.placed:
                self.inlined[op] = result
            return result
        fill(node, effect=walk.has_effect(op), hidden=tuple(self._inliner.functions.hidden_in(op)))
        self._declare(node, op.outputs)
        hands_out_lists = node.type in INLINED and any(tensor.dtype == "variant" for tensor in node.outputs)
        if hands_out_lists and self._inliner.functions.has_loop(op):
            self.sizer.unknown.append(Held(node, 0, "variant", 0, (), label=f"the stacks of a loop in {node.name}"))
        if node.type in WHILES:
            starts = {real.ref(): tensor for real, tensor in zip(op.inputs, node.inputs)}
            self._read_body(node, anatomy.of_while(op, self._machine.has_gpu), starts)
        elif parts:
            for part, tensor, known in zip(parts, node.outputs, self._known(op.outputs)):
                self.sizer.pass_on(part, tensor, None if tensor.dtype == "variant" else known, False)
                fill(tensor, itemsize=part.itemsize)
        else:
            self.sizer.size(node, self._known(op.outputs))
            if self.sizer.arrays:
                self._stacks.hold_contents(node, self._caller is None)
            if node.type == "OptionalFromValue" and self._caller is not None:
                fill(node.outputs[0], shape=node.inputs[0].shape, itemsize=node.inputs[0].itemsize)
            if node.type.endswith("BatchNormV3"):
                self.workspaces += node.outputs[5:]
        self.nodes.append(node)
        return node.outputs[: len(op.outputs)], node

    def _pass_on(self, source: Tensor, tensor: Tensor) -> None:
        self.sizer.pass_on(source, tensor, source.shape if source.static else None, True)

    def _declare(self, node: Node, outputs: Sequence[tf.Tensor]) -> None:
        tensors = []
        for index, real in enumerate(outputs):
            dtype = real.dtype
            if dtype not in self._dtypes:
                base = dtype.base_dtype
                itemsize = 0 if base.name in ("string", "resource", "variant") else base.size
                self._dtypes[dtype] = base.name, itemsize, base != dtype
            # A list that a loop hands out may be a stack, or full of items.
            kind = Held if node.type in WHILES and dtype == tf.variant else Tensor
            name, itemsize, is_reference = self._dtypes[dtype]
            tensor = kind(
                node, index, name, itemsize, (), True, real if node.placed else None, node.placed and is_reference
            )
            tensors.append(tensor)
        fill(node, outputs=tuple(tensors))

    def _known(self, tensors: Sequence[tf.Tensor]) -> list[Any]:
        shapes = self._shapes
        return [shapes[t.op][t.value_index] if t.op in shapes else private.static_shape(t) for t in tensors]

    def _look_into(self, node: Node) -> Sequence[Tensor] | None:
        """In a body, a cond or a call stays one op. Return what its outputs would be if it did not, for their sizes."""
        if self._inliner.is_opaque(node.op):
            return None
        count = len(self.nodes)
        outputs = self._inliner.inline(node)[0]
        self.calls[node] = self.nodes[count:]
        del self.nodes[count:]
        return outputs

    def _read_frame(self, name: str, members: list[tf.Operation]) -> None:
        by_op = self.by_op  # so far, this has only the ops before the loop
        own = [op for op in members if len(self._frames[op]) == self._depth + 1]
        ports = [(op, slot) for op in members for slot, tensor in enumerate(op.inputs) if tensor.op in by_op]
        node = Node(
            name,
            "Loop",
            Kind.LOOP,
            inputs=tuple(self.tensor(op.inputs[slot]) for op, slot in ports),
            controls=tuple(by_op[other] for op in members for other in walk.controls(op) if other in by_op),
            device=device_name(members[-1].device, self._machine),
            op=members[0],
            placed=True,
            near=next((t.op for op, slot in ports if (t := op.inputs[slot]).op.type not in EXITS), None),
            mark=next(filter(None, (marks.read(op, marks.SCOPE) for op in members)), None),
            effect=any(walk.has_effect(op) for op in members),
            ports=tuple(ports),
            members=tuple(members),
        )
        exits = [op for op in own if op.type in EXITS]
        self._declare(node, [op.outputs[0] for op in exits])
        self._outputs.update((op, [tensor]) for op, tensor in zip(exits, node.outputs))
        self.by_op.update(dict.fromkeys(members, node))
        starts = {op.inputs[slot].ref(): tensor for (op, slot), tensor in zip(ports, node.inputs)}
        self._read_body(node, anatomy.of_frame(members, own), starts)
        # With gated gradients, other ops may lie between a variable's Switch and its Exit.
        sized = {slot.result for slot in node.loop.slots}
        for op, tensor in zip(exits, node.outputs):
            if tensor not in sized:
                source = self.bodies[node.loop].tensor(op.inputs[0])
                self.sizer.pass_on(source, tensor, private.static_shape(op.outputs[0]), False)
        self.nodes.append(node)

    def _inside(self, node: Node, graph: Any, ops: list[tf.Operation]) -> _Reader:
        reader = copy.copy(self)
        reader._caller, reader._depth = node, self._depth + 1
        if graph is not None:
            reader._frames, reader._depth, reader._function = walk.frames(ops), 0, node.name
        reader._start()
        return reader

    def _read_body(self, node: Node, parts: anatomy.Anatomy, starts: dict[Any, Tensor]) -> None:
        """Set ``node.loop``, and size the node's outputs: a loop variable is taken to end as large as it starts."""
        sizer, unknown = self.sizer, len(self.sizer.unknown)
        sizer.follow_values()  # in case the loop lies in a cond or a call
        body = self._inside(node, parts.body, parts.ops)
        slots = []
        for entrance in parts.entrances:
            op = entrance.inside.op
            type_, kind = (CARRIED, Kind.LOOP) if entrance.is_carried else (INVARIANT, Kind.READ)
            way_in = Node(op.name, type_, kind, (), device=node.device, op=op, placed=True)
            body._declare(way_in, op.outputs)
            start = starts.get(entrance.start.ref(), way_in.outputs[0])
            sizer.pass_on(start, way_in.outputs[0], private.static_shape(entrance.inside), not entrance.is_carried)
            body.nodes.append(way_in)
            body._outputs[op], body.by_op[op] = way_in.outputs, way_in
            slots.append(Slot(start, way_in.outputs[0]))
            self._stacks.enter(slots[-1])
        body.read_all(parts.ops, parts.plumbing)
        results = {real.ref(): t for real, t in zip(self._real_outputs(node), node.outputs)}
        for slot, entrance in zip(slots, parts.entrances):
            following = None if entrance.following is None else body.tensor(entrance.following)
            fill(slot, following=following, result=None if entrance.result is None else results[entrance.result.ref()])
            if slot.result is not None:
                source = slot.start if slot.following is None or slot.start in sizer.arrays else slot.following
                sizer.pass_on(source, slot.result, private.static_shape(entrance.result), slot.following is None)
        inside = Graph(tuple(body.nodes), size=len(body.nodes), by_op=body.by_op)
        plumbing = frozenset(body.by_op[op] for op in parts.plumbing)
        loop = Loop(node, inside, tuple(slots), parts.body, self._caller, plumbing, calls=body.calls)
        self.bodies[loop] = body
        fill(node, loop=loop)
        self._stacks.find_forward(loop, self._depth)
        if loop.forward is not None:
            fill(loop, trips=loop.forward.trips)
            del sizer.unknown[unknown:]  # the forward loop has reported the same unknown sizes
        else:
            trips = self._count_trips(loop, parts, body)
            fill(loop, trips=ASSUMED_SIZE if trips is None else trips)
            if trips is None:
                sizer.unknown.append(Held(node, 0, "int32", 4, (loop.trips,), label=f"the iterations of {node.name}"))
            sizer.unknown += [s.result for s in slots if s.result and s.following and _grows(s.inside, s.following)]
        self._stacks.add(loop, self._depth)

    @staticmethod
    def _real_outputs(node: Node) -> Sequence[tf.Tensor]:
        return [tensor.real for tensor in node.outputs] if node.members else node.op.outputs

    def _count_trips(self, loop: Loop, parts: anatomy.Anatomy, body: _Reader) -> int | None:
        if parts.cond is not None:
            ops = anatomy.ops_of(parts.cond)
            body = self._inside(loop.node, parts.cond, ops)
            for argument, slot in zip(parts.cond.inputs, loop.slots):
                body._outputs[argument.op], body.by_op[argument.op] = [slot.inside], slot.inside.node
            body.read_all(ops)
        trips = None if parts.test is None else count_trips(loop.slots, body.tensor(parts.test), self.sizer.number)
        if trips is None:  # a loop cannot read more items than its inputs have
            arrays = (self.sizer.arrays.get(slot.start) for slot in loop.slots)
            trips = min((array.length for array in arrays if array and array.length), default=None)
        return trips

    def _may_inline(self, node: Node) -> bool:
        """The op stays in the graph, so it is inlined only where it will not run too, or where that does no harm."""
        op = node.op
        if self._inliner.is_opaque(op):
            return False
        if self._closed or not node.placed:
            return True
        if op in self._roots:
            return False
        if self._graph.building_function:
            # When the trace ends, TensorFlow makes every stateful op run, in the order of their making.
            return not private.is_stateful(op)
        if pins.has_loose_draw(op, lambda: self._sessions):  # the session may go on running the op beside its body
            return False
        # Callers hold the outputs of a call, but only Identity ops after a cond, which can be rerouted.
        return not self._inliner.functions.is_stateful(op) or (op.type not in CALLS and not self._sessions)

    @cached_property
    def _sessions(self) -> list[Any]:
        return private.open_sessions(self._graph)


def _grows(before: Tensor, after: Tensor) -> bool:
    return before.shape != after.shape and before.dtype != "variant"
