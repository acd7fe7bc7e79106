"""A training step that was opened from a graph file or a network config. Importing this loads TensorFlow."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from gradcheckpoint.cli.configs import batch_of, load_config
from gradcheckpoint.cli.step_arguments import BATCH, CONFIG_SUFFIXES, TIME, errors_as_flags, refuse
from gradcheckpoint.errors import ConfigError, GradientError
from gradcheckpoint.files import load, parse, roles
from gradcheckpoint.front.options import Memory, Options, parse_memory, parse_options
from gradcheckpoint.front.pipeline import analyze_request
from gradcheckpoint.front.request import Analysis, Request
from gradcheckpoint.ops.facts import Kind
from gradcheckpoint.read.reader import InsideLoopError
from gradcheckpoint.tf import defs

if TYPE_CHECKING:
    from gradcheckpoint.hosts.returnn.building import ConfigFile


@dataclasses.dataclass(frozen=True)
class Step:
    """The loss and the targets are looked for on first use, as some questions can be answered without them."""

    arguments: argparse.Namespace
    graph: tf.Graph
    collections: roles.Collections
    memory: int | str | Memory | None
    options: Options  # all but the memory
    file: parse.GraphFile | None = None
    for_batch: Callable[[int], Options] | None = None  # for a config, the options for so many sequences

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

    @contextlib.contextmanager
    def planning(self) -> Iterator[None]:
        """Call the engine inside this block, so that its errors speak of flags."""
        try:
            # In eager mode, reading a function of the file would register it for the whole process.
            with errors_as_flags(), self.graph.as_default():
                yield
        except InsideLoopError as error:
            raise ConfigError(f"{error} is made inside a while_loop; name a loss and targets outside it") from None

    def analyze(self, memory: int | str | Memory | None) -> Analysis:
        targets = self.targets  # first, as a lack of gradients matters more than which loss is meant
        options = dataclasses.replace(self.options, memory=parse_memory(memory))
        with self.planning():
            analysis = analyze_request(Request(self.losses, targets, options))
        view = analysis.view
        read = (tensor.node for node in view.nodes if node not in view.forward for tensor in view.inputs[node])
        if not any(node in view.forward and node.kind not in (Kind.VARIABLE, Kind.CONSTANT) for node in read):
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
    collections = {**roles.returnn_collections(file.graph_def), **file.collections()}
    if roles.returnn_collections(file.graph_def) and importlib.util.find_spec("returnn"):
        _load_native_ops(file)
    return Step(arguments, load.load(file), collections, arguments.memory, _options(arguments), file)


def _options(
    arguments: argparse.Namespace,
    shapes: Mapping[Any, Any] | None = None,
    device: str | None = None,
    chunk: bool = True,
) -> Options:
    shapes = {**(shapes or {}), **dict(arguments.shape)}
    device, chunk = arguments.device or device, chunk and not arguments.no_chunk
    return parse_options(None, arguments.scopes, shapes, arguments.keep, device, chunk)


def _load_native_ops(file: parse.GraphFile) -> None:
    if missing := load.unknown_types(file):
        from gradcheckpoint.hosts.returnn import native

        with contextlib.redirect_stdout(sys.stderr):  # RETURNN tells of each op that it compiles.
            native.load(missing)


def _from_config(arguments: argparse.Namespace, path: Path) -> Step:
    from gradcheckpoint.network import Config, build

    config = load_config(str(path), arguments.memory)
    if not isinstance(config, Config):
        return _from_returnn(arguments, config)
    with contextlib.redirect_stdout(sys.stderr):  # Users' layer classes may print.
        network = build(config)
        train_op = network.minimize(tf.compat.v1.train.AdamOptimizer())
    assert network.loss is not None

    def for_batch(batch: int) -> Options:
        sized = network.shapes(batch, arguments.time or TIME)
        return _options(arguments, {tensor.name: shape for tensor, shape in sized.items()}, config.device, config.chunk)

    options = for_batch(arguments.batch or BATCH)
    collections = {"losses": [network.loss.name], "train_op": [train_op.name]}
    return Step(arguments, network.graph, collections, network.options.get("memory"), options, for_batch=for_batch)


def _from_returnn(arguments: argparse.Namespace, file: ConfigFile) -> Step:
    """Without ``--batch`` and ``--time``, the plan is the one that ``install`` makes."""
    from gradcheckpoint.hosts.returnn.building import build

    step, flags, own = build(file).step, _options(arguments), file.options
    is_sized = bool(arguments.batch or arguments.time)
    shapes = flags.shapes if is_sized else own.shapes + flags.shapes
    batch = batch_of(arguments, step.inputs) if is_sized or not (shapes or step.inputs.largest_batches()) else None
    options = Options(own.memory, own.scopes + flags.scopes, shapes, own.keep + flags.keep, flags.device or own.device)
    with errors_as_flags():
        request, batch = step.request(dataclasses.replace(options, chunk=own.chunk and flags.chunk), batch)
    if batch:
        print(f"gradcheckpoint: planning for {batch}", file=sys.stderr)
    with step.loss.graph.as_default():
        collections = {"losses": [step.loss.name], "train_op": [tf.group(*step.targets, name="train").name]}

    def for_batch(sequences: int) -> Options:
        return step.request(
            dataclasses.replace(request.options, shapes=flags.shapes), step.inputs.batch(sequences, length)
        )[0].options

    length = arguments.time or (max(batch.lengths.values(), default=TIME) if batch else TIME)
    return Step(arguments, step.loss.graph, collections, request.options.memory, request.options, for_batch=for_batch)
