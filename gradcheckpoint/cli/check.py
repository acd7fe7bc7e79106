"""Look for faults that break checkpointing or make it useless.

They are cycles, chains of repeated Switch ops, ops with no gradient on the gradient's path, scopes that save nothing,
and copies that Grappler merges back. The exit status is 1 if there is one.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gradcheckpoint.cli.step_arguments import add_step_arguments, as_flags
from gradcheckpoint.errors import ConfigError, CycleError, GradientError
from gradcheckpoint.files import paths
from gradcheckpoint.report.text import counted

if TYPE_CHECKING:
    from gradcheckpoint.cli.step import Step

_MOST_LINES = 20  # for one sort of fault


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_step_arguments(parser, configs=True)


def run(arguments: argparse.Namespace) -> int:
    path = paths.locate(arguments.file)
    data = paths.read_input(path)
    from gradcheckpoint.cli.step import open_step

    count = 0
    try:
        for title, faults in _checks(open_step(arguments, path, data)):
            count += len(faults)
            _show(title, faults)
    except CycleError as error:
        count += 1
        _show("cycles", [str(error)])
    except (ConfigError, GradientError) as error:
        if not count:
            raise
        # A fault that was found may be the very reason why the graph has no backward pass.
        print(f"skipped  the other checks: {error}")
    print(f"{counted(count, 'fault')} found" if count else "no faults found")
    return 1 if count else 0


def _show(title: str, faults: list[str]) -> None:
    print(f"{'FAULT' if faults else 'ok':<9}{title}")
    for fault in faults[:_MOST_LINES]:
        print(f"  {as_flags(fault)}")
    if len(faults) > _MOST_LINES:
        print(f"  and {len(faults) - _MOST_LINES} more")


def _checks(step: Step) -> Iterator[tuple[str, list[str]]]:
    """Yield each check's title and faults, those that need least first."""
    from gradcheckpoint.analysis.buffers import notable_size
    from gradcheckpoint.report import advice, faults
    from gradcheckpoint.report.merged import undone_copies
    from gradcheckpoint.tf import walk

    ops = walk.in_order(step.graph.get_operations())
    yield "cycles", []
    yield "repeated Switch ops", faults.repeated_switches(ops)

    try:
        target_ops = [getattr(target, "op", target) for target in step.targets]
    except (ConfigError, GradientError):
        target_ops = []  # raised again below, after this check has had its say
    if step.file:
        trainable = step.file.trainable_variables()
    else:
        trainable = [variable.name for variable in step.graph.get_collection("trainable_variables")]
    yield "ops with no gradient", faults.missing_gradients(step.losses, trainable, walk.ancestors(target_ops))

    analysis = step.analyze(step.memory)
    view, notable = analysis.view, notable_size(analysis.view)
    idle = advice.idle_scopes(step.graph, view, step.options.scopes, required=False)
    useless = faults.useless_scopes(view, analysis.before, analysis.after, step.originals, notable)
    yield "scopes that save nothing", idle + useless

    forward = [node for node in view.nodes if node in view.forward]
    large = {node.name for node in forward if any(view.nbytes(buffer) >= notable for buffer in view.uses[node].makes)}
    analysis.apply()
    fetches = [item.name for item in (*target_ops, *step.losses)]
    undone = undone_copies(step.graph.as_graph_def(), fetches, large, {node.name for node in forward})
    yield "copies that Grappler merges back or leaves ungated", undone
