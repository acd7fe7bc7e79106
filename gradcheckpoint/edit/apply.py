"""Make a graph agree with a plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf

from gradcheckpoint.analysis.fused_norms import fused_norms
from gradcheckpoint.analysis.view import View
from gradcheckpoint.edit.copier import Copier, Made
from gradcheckpoint.edit.data_gates import DataGates
from gradcheckpoint.edit.exact import pin_originals
from gradcheckpoint.edit.journal import Journal
from gradcheckpoint.edit.pieces import stand_ins
from gradcheckpoint.edit.verify import verify_graph, verify_plan
from gradcheckpoint.ir.graph import Graph, Node
from gradcheckpoint.ir.pieces import Sweep
from gradcheckpoint.plan.steps import Plan, Step
from gradcheckpoint.tf import barriers, pins, private, walk

# The ops that a plan adds between a tensor and its readers, such as a gate or a partial sum.
_PASS_ON = frozenset({"AddV2", "DeepCopy", "EnsureShape", "Identity", "PackBits"})


def apply_plan(graph: tf.Graph, plan: Plan, then: Callable[[Callable[[Node], tf.Operation]], None]) -> list[tf.Tensor]:
    """Edit ``graph``, all or nothing. Return the tensors that can no longer be fed, as copies would not see it.

    ``then`` makes the edits that need the ops of inlined functions. It is given the means to find a node's op.
    """
    verify_plan(plan)
    view, read, compiles = plan.view, plan.view.graph, plan.view.machine.compiles
    sweeps = [step.node.detail.sweep for step in plan.steps if step.node.type == "Pieces"]
    in_pieces, version = [member.node for sweep in sweeps for member in sweep.members], graph.version
    with private.bare(graph), Journal() as journal:
        if not compiles:
            pin_originals({view: [*(step.node for step in plan.steps if step.is_copy), *in_pieces]}, journal)
        for norm in fused_norms(view):
            pins.preserve(norm.op, journal.set_attr)
        copier = Copier(graph, view, len(plan.steps) + read.size + len(view.nodes))
        editor = _Editor(view, copier, journal)
        for step in plan.steps:
            editor.realize(step)
        for op, readers in plan.outside_guards.items():
            journal.add_controls(op, editor.guards(readers, 0))
        editor.replace_inlined(read)
        then(lambda node: copier.original(node).op)
        editor.copier.join_branches()
        verify_graph([*(editor.made[step].op for step in plan.steps), *plan.outside_guards], read)
        if read.closed and sweeps:  # Grappler inlines no function that has a stateful op which need not run.
            added = (op for op in graph.get_operations() if private.serial(op) > version)
            graph.control_outputs += [op for op in added if op.type == "Empty"]
        if read.closed and read.inlined:
            private.drop_ops(graph, {op: copier.original(end).op for op, (_, end) in read.inlined.items()})
    copied = [t.real for step in plan.steps if step.is_copy and step.node.placed for t in step.node.outputs]
    copied += _unseen_by(sweeps)
    # A feed still reaches the readers of a tensor that only passes through an added op.
    passing = [step.node for step in plan.steps if step.node.type in _PASS_ON and not step.node.placed]
    # Packing would not keep the values of a fed float.
    passed_on = {t.name for node in passing for t in view.inputs[node] if not (node.type == "PackBits" and t.is_float)}
    passed_on.update(tensor.name for sweep in sweeps for tensor in sweep.reads)
    bypassed = [tensor for tensor in journal.bypassed if tensor.name not in passed_on]
    return list({tensor.name: tensor for tensor in (*copied, *bypassed)}.values())


def _unseen_by(sweeps: Sequence[Sweep]) -> list[tf.Tensor]:
    """Return the tensors that loops over pieces make for themselves."""
    sites = [member.site for sweep in sweeps for member in sweep.members]
    inlined = [site.inputs[slot] for site in sites for slot in site.fixed]
    made = [tensor for site in sites for tensor in site.node.outputs]
    return [t.real for t in (*made, *inlined, *(t for sweep in sweeps for t in sweep.constants)) if t.node.placed]


class _Editor:
    def __init__(self, view: View, copier: Copier, journal: Journal) -> None:
        self.copier, self._journal, self._conditions = copier, journal, view.conditions
        self._data_gates = DataGates(view) if view.machine.compiles else None
        self.made: dict[Step, Made] = {}

    def realize(self, step: Step) -> None:
        node, made = step.node, self.made
        # A source that is not the tensor's own node is a gate, which has one output.
        pairs = zip(step.sources, self.copier.wired_inputs(node))
        inputs = [made[source].outputs[tensor.index if source.node is tensor.node else 0] for source, tensor in pairs]
        if self._data_gates:
            inputs = self._data_gates.gated(step, inputs, made)
        waits = [made[gate].op for gate in step.gates]
        if step.guards:
            waits += self.guards(step.guards, step.needs)
        if step.is_copy or not node.placed:
            made[step] = self.copier.make(node, inputs, self.copier.controls(node) + waits, step.is_copy)
            return
        made[step] = self.copier.original(node)
        for (op, slot), tensor in zip(node.ports or ((node.op, slot) for slot in range(len(inputs))), inputs):
            self._journal.set_input(op, slot, tensor)
        for old in set(node.controls).difference(step.controls):
            self._journal.replace_control(node.op, old.op)
        waits += [self.copier.original(other).op for other in step.controls if other not in node.controls]
        if step.sources and step.sources[0].node.type == "StandIn":
            for name, value in stand_ins.attributes(node).items():
                self._journal.set_attr(node.op, name, value)
        if waits:
            self._journal.add_controls(node.op, waits)

    def guards(self, readers: Sequence[Step], needs: int) -> list[tf.Operation]:
        """Return ops that finish after ``readers`` and are alive whenever an op with ``needs`` is."""
        ops = [self.made[reader].op for reader in readers]
        if not any(reader.needs & self._conditions & ~needs for reader in readers):
            return ops
        return [barriers.after_either_branch(ops, f"{ops[0].name}/guard")]

    def replace_inlined(self, read: Graph) -> None:
        """Leave each inlined op without readers, those that the targets do not need included, so it never runs."""
        for op, (outputs, end) in read.inlined.items():
            for old, new in zip(op.outputs, outputs):
                for reader, slot in walk.places_of(old):
                    if reader not in read.inlined:
                        self._journal.set_input(reader, slot, self.copier.tensor(new))
            for reader in private.control_readers(op):
                if reader not in read.inlined:
                    self._journal.replace_control(reader, op, self.copier.original(end).op)
