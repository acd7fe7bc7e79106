"""Read the part of a ``tf.Graph`` that the losses and the targets need into a view."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from gradcheckpoint.graph import cycles, marks, private, walk
from gradcheckpoint.graph.facts import EXITS, Kind, kind_of
from gradcheckpoint.graph.inline import CALLS, INLINED, Inliner
from gradcheckpoint.graph.shapes import Sizer
from gradcheckpoint.graph.view import Node, Tensor, View


class InsideLoopError(Exception):
    """A loss or a target is made inside a v1 loop, which the view shows as one node."""


def read(
    losses: Sequence[tf.Tensor], targets: Sequence[Any], shapes: dict[str, tuple[int, ...]], closed: bool = False
) -> View:
    """Return the view of ``losses`` and ``targets`` (tensors and ops). ``shapes`` is keyed by tensor name."""
    roots = [item if isinstance(item, tf.Operation) else item.op for item in (*losses, *targets)]
    ops = walk.in_order(roots)
    frames = walk.outer_frames(ops)
    for op in roots:
        if op in frames and op.type not in EXITS:
            raise InsideLoopError(marks.describe(op))
    reader = _Reader(ops, roots, shapes, closed)
    reader.read_all(ops, frames)
    return View(
        nodes=reader.nodes,
        losses=[reader.tensor(loss) for loss in losses],
        fetches=[reader.tensor(item) for item in targets if not isinstance(item, tf.Operation)],
        goals=[reader.by_op[t] if isinstance(t, tf.Operation) else reader.tensor(t).node for t in targets],
        size=len(reader.nodes),
        closed=closed,
        by_op=reader.by_op,
        inlined=reader.inlined,
        assumed=reader.sizer.assumed,
        unknown=reader.sizer.unknown,
    )


class _Reader:
    def __init__(
        self, ops: list[tf.Operation], roots: list[tf.Operation], given: dict[str, tuple[int, ...]], closed: bool
    ) -> None:
        self.nodes: list[Node] = []
        self.by_op: dict[tf.Operation, Node] = {}
        self.inlined: dict[tf.Operation, tuple[list[Tensor], Node]] = {}
        self._graph = roots[0].graph
        self._roots = set(roots)
        self._closed = closed
        self._outputs: dict[tf.Operation, list[Tensor]] = {}
        self._shapes = {op: [private.static_shape(tensor) for tensor in op.outputs] for op in ops}
        self._inliner = Inliner(self.nodes, self._add)
        self._devices: dict[str, str] = {}
        self._dtypes: dict[Any, tuple[str, int]] = {}
        self._default_device = "GPU:0" if tf.config.list_physical_devices("GPU") else "CPU:0"
        dynamic = any(
            (shape is None or None in shape) and tensor.dtype.is_floating
            for op, shapes in self._shapes.items()
            for shape, tensor in zip(shapes, op.outputs)
        )
        self.sizer = Sizer(given, dynamic)

    def tensor(self, real: tf.Tensor) -> Tensor:
        return self._outputs[real.op][real.value_index]

    def read_all(self, ops: list[tf.Operation], frames: dict[tf.Operation, str]) -> None:
        loops: dict[str, list[tf.Operation]] = {}
        for op, frame in frames.items():
            loops.setdefault(frame, []).append(op)

        def predecessors(unit: Any) -> list[Any]:
            members = loops.get(unit, [unit])
            earlier = [other for op in members for other in (*(t.op for t in op.inputs), *op.control_inputs)]
            return [frames.get(other, other) for other in earlier if frames.get(other, other) != unit]

        units = cycles.sort((frames.get(op, op) for op in ops), predecessors, str) if loops else ops
        for unit in units:
            if isinstance(unit, str):
                self._read_loop(unit, loops[unit])
                continue
            node = Node(unit.name, unit.type, kind_of(unit.type), [self.tensor(tensor) for tensor in unit.inputs])
            node.op, node.placed = unit, True
            node.controls = [self.by_op[op] for op in unit.control_inputs]
            if node.kind is not Kind.CONSTANT:
                node.scope = marks.read(unit, marks.SCOPE)
            self._outputs[unit], self.by_op[unit] = self._add(node)

    def _add(self, node: Node) -> tuple[list[Tensor], Node]:
        """Complete a node that has an op. Return the tensors that stand for its outputs, and the node for its end."""
        op = node.op
        node.device = self._device(op) if op.device or node.placed else node.device
        if node.type in INLINED and self._may_inline(node):
            result = self._inliner.inline(node)
            if node.placed:
                self.inlined[op] = result
            return result
        node.effect = walk.has_effect(op)
        self._finish(node, op.outputs)
        return node.outputs, node

    def _finish(self, node: Node, outputs: Sequence[tf.Tensor]) -> None:
        known = []
        for index, real in enumerate(outputs):
            dtype = real.dtype
            if dtype not in self._dtypes:
                base = dtype.base_dtype
                self._dtypes[dtype] = base.name, 0 if base.name in ("string", "resource", "variant") else base.size
            node.outputs.append(Tensor(node, index, *self._dtypes[dtype], (), real=real if node.placed else None))
            known.append(self._shapes[real.op][real.value_index] if node.placed else private.static_shape(real))
        self.sizer.size(node, known)
        self.nodes.append(node)

    def _read_loop(self, name: str, members: list[tf.Operation]) -> None:
        inside = set(members)
        ports = [(op, slot) for op in members for slot, tensor in enumerate(op.inputs) if tensor.op not in inside]
        node = Node(name, "Loop", Kind.LOOP, [self.tensor(op.inputs[slot]) for op, slot in ports])
        node.op, node.placed, node.ports, node.members = members[0], True, ports, members
        node.controls = [self.by_op[other] for op in members for other in op.control_inputs if other not in inside]
        node.device = self._device(members[-1])
        node.scope = next(filter(None, (marks.read(op, marks.SCOPE) for op in members)), None)
        node.effect = any(walk.has_effect(op) for op in members)
        exits = [op for op in members if op.type in EXITS]
        self._finish(node, [op.outputs[0] for op in exits])
        self._outputs.update((op, [tensor]) for op, tensor in zip(exits, node.outputs))
        self.by_op.update(dict.fromkeys(members, node))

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
        # Callers hold the outputs of a call, but only Identity ops after a cond, which can be rerouted.
        return not self._inliner.is_stateful(op) or (op.type not in CALLS and not self._session_is_open)

    @cached_property
    def _session_is_open(self) -> bool:
        return private.has_open_session(self._graph)

    def _device(self, op: tf.Operation) -> str:
        name = op.device
        if name not in self._devices:
            device = tf.DeviceSpec.from_string(name)
            task = f"/job:{device.job}/task:{device.task or 0}/" if device.job not in (None, "localhost") else ""
            local = f"{device.device_type}:{device.device_index or 0}" if device.device_type else self._default_device
            self._devices[name] = task + local
        return self._devices[name]
