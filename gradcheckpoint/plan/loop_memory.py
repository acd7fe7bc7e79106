"""The memory and the time that loops take: each body is simulated once, and its stacks are multiplied by its trips."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from gradcheckpoint.graph.loops import CARRIED, Held, Loop, all_loops, unwrapped
from gradcheckpoint.graph.view import Tensor, View
from gradcheckpoint.plan import buffers, keeps, needs, scoped
from gradcheckpoint.plan.loop_calls import classify_calls
from gradcheckpoint.plan.timeline import Schedule, Timeline


def classify_bodies(view: View, patterns: Sequence[re.Pattern[str]], asked: Collection[int]) -> dict[Loop, int]:
    """Run the planner's first stages on each body. Return, for each loop, the needs that are conditions.

    ``asked`` has the ids of the ``tf.Tensor`` objects that are listed in ``keep=``.
    """
    loops = all_loops(view)
    if not loops:
        return {}
    # TensorFlow prunes a list that nothing reads.
    read = {t for part in (view, *(loop.body for loop in loops)) for node in part.nodes for t in node.inputs}
    conditions = {}
    for loop in loops:
        body = loop.body
        for node in body.nodes:
            node.forward = True
        scoped.apply_patterns(body, patterns if loop.forward is None else ())
        conditions[loop] = needs.find_needs(body, ())
        buffers.find_buffers(body)
        keeps.find_keeps(body, [t for node in body.nodes for t in node.outputs if id(t.real) in asked], ())
        classify_calls(loop, patterns if loop.forward is None else ())
        loop.cost = loop.trips * sum(map(loop.cost_of, body.nodes))
        for stack in loop.stacks:
            stack.dropped = stack.index is not None and stack.held not in read
        size_stacks(loop)
        if loop.working is not None:
            loop.working.held_bytes = _working_bytes(loop)
    return conditions


def _working_bytes(loop: Loop) -> int:
    """Return the peak of one iteration, without what the loop's inputs and its stacks account for."""
    pushes = {stack.push for stack in loop.stacks}
    nodes = [node for node in loop.body.nodes if node.op not in pushes]
    given = [t for node in nodes if node.type in (CARRIED, "StackPopV2", "TensorListPopBack") for t in node.makes]
    given += [buffer for stack in loop.stacks for buffer in stack.value.buffers if isinstance(buffer, Held)]
    sizes = {tensor: tensor.size for tensor in given}
    for tensor in given:
        tensor.size = 0
    peak = Timeline(Schedule.of(nodes, ())).peak
    for tensor, size in sizes.items():
        tensor.size = size
    return peak


def twins(loop: Loop) -> dict[Tensor, Tensor]:
    """Return, for each buffer that the next iteration starts with, the loop variable that it then is."""
    return {
        slot.following.buffers[0]: slot.inside
        for slot in loop.slots
        if slot.following is not None and len(slot.following.buffers) == 1 and slot.inside.buffers
    }


def size_stacks(loop: Loop) -> None:
    """Set the bytes of each stack. A stack holds its values without copying them, so each buffer counts once."""
    twin = twins(loop)
    counted = {slot.inside for slot in loop.slots if slot.following and unwrapped(slot.following) is slot.inside}
    for stack in loop.stacks:
        fresh = {twin.get(buffer, buffer) for buffer in stack.value.buffers if not stack.dropped} - counted
        counted |= fresh
        stack.held.shape = (loop.trips, *stack.value.shape)
        stack.held.held_bytes = loop.trips * sum(buffer.size for buffer in fresh)


def stacked_bytes(loop: Loop) -> int:
    return sum(stack.held.held_bytes for stack in loop.stacks)
