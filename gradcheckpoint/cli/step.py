"""A training step that was opened from a graph file or a network config. Importing this loads TensorFlow."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

import tensorflow as tf

from gradcheckpoint.cli.arguments import load_config
from gradcheckpoint.cli.step_arguments import BATCH, CONFIG_SUFFIXES, TIME, errors_as_flags, refuse
from gradcheckpoint.engine import Analysis, Request, analyze_request
from gradcheckpoint.errors import ConfigError, GradientError
from gradcheckpoint.files import load, parse, roles
from gradcheckpoint.graph import defs
from gradcheckpoint.graph.facts import Kind
from gradcheckpoint.graph.read import InsideLoopError
from gradcheckpoint.options import parse_options


@dataclasses.dataclass(frozen=True)
class Step:
    """The loss and the targets are looked for on first use, as some questions can be answered without them."""

    arguments: argparse.Namespace
    graph: tf.Graph
    collections: roles.Collections
    memory: int | str | None
    shapes: dict[str, tuple[int, ...]]
    file: parse.GraphFile | None = None

    @cached_property
    def losses(self) -> list[tf.Tensor]:
        return roles.find_losses(self.graph, self.collections, self.arguments.loss)

    @cached_property
    def targets(self) -> list[Any]:
        return roles.find_targets(self.graph, self.collections, self.arguments.target)

    @cached_property
    def originals(self) -> dict[str, str]:
        """For each copy that the file holds already, the op that it recomputes."""
        return defs.originals(self.file.graph_def) if self.file else {}

    def analyze(self, memory: int | str | None) -> Analysis:
        targets = self.targets  # first, as a lack of gradients matters more than which loss is meant
        options = parse_options(memory, self.arguments.scopes, self.shapes, self.arguments.keep)
        try:
            # In eager mode, reading a function of the file would register it for the whole process.
            with errors_as_flags(), self.graph.as_default():
                analysis = analyze_request(Request(self.losses, targets, options))
        except InsideLoopError as error:
            raise ConfigError(f"{error} is made inside a while_loop; name a loss and targets outside it") from None
        read = (tensor.node for node in analysis.view.nodes if not node.forward for tensor in node.inputs)
        if not any(node.forward and node.kind not in (Kind.VARIABLE, Kind.CONSTANT) for node in read):
            raise GradientError(
                f"{targets[0].name} reads nothing from the forward pass of {self.losses[0].name}, so there is no "
                "backward pass. Name the train op or the gradients with --target"
            )
        return analysis

    def without_copies(self) -> Step:
        """Return the step as it was before it was rewritten and saved."""
        assert self.file is not None
        file = dataclasses.replace(self.file, proto=defs.without_copies(self.file.graph_def))
        return dataclasses.replace(self, graph=load.load(file), file=file)


def open_step(arguments: argparse.Namespace, path: Path, data: bytes) -> Step:
    """Return the step in ``data``, which was read from ``path``."""
    load.load_op_libraries(arguments.load_op_library)
    if path.suffix.lower() in CONFIG_SUFFIXES:
        return _from_config(arguments, path)
    refuse(arguments, ("batch", "time"), "is for network configs; size the inputs of a graph with --shape")
    file = parse.parse(path, data)
    return Step(arguments, load.load(file), file.collections(), arguments.memory, dict(arguments.shape), file)


def _from_config(arguments: argparse.Namespace, path: Path) -> Step:
    from gradcheckpoint.network import build

    config = load_config(str(path), arguments.memory)
    with contextlib.redirect_stdout(sys.stderr):  # Users' layer classes may print.
        network = build(config)
        train_op = network.minimize(tf.compat.v1.train.AdamOptimizer())
    assert network.loss is not None
    sized = network.shapes(arguments.batch or BATCH, arguments.time or TIME)
    shapes = {**{tensor.name: shape for tensor, shape in sized.items()}, **dict(arguments.shape)}
    collections = {"losses": [network.loss.name], "train_op": [train_op.name]}
    return Step(arguments, network.graph, collections, network.options.get("memory"), shapes)
