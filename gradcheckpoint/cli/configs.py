"""Opens a config file with our own builder, or with RETURNN if it is beyond that."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from gradcheckpoint.cli.step_arguments import BATCH, TIME
from gradcheckpoint.errors import ConfigError
from gradcheckpoint.files import paths
from gradcheckpoint.front.options import parse_memory
from gradcheckpoint.report import stored

if TYPE_CHECKING:
    from gradcheckpoint.hosts.returnn.batches import Batch, Inputs
    from gradcheckpoint.hosts.returnn.building import ConfigFile
    from gradcheckpoint.network import Config

# Our builder would pass over these in silence, and build another network than RETURNN does.
_ONLY_RETURNN = {"returnn", "gradcheckpoint.hosts.returnn", "get_model", "get_network"}
# A config with one of these was written for RETURNN, so what our builder refuses in it need not be a mistake.
_RETURNN_SETTINGS = {"backend", "batch_size", "behavior_version", "config", "num_outputs", "task", "use_tensorflow"}


def load_config(path: str, memory: int | str | None) -> Config | ConfigFile:
    """Load a config file, with ``--memory`` in place of its own setting."""
    from gradcheckpoint.network import load, values

    names = _names_in(Path(path))
    reason = next((f"{path} uses {name}" for name in sorted(names & _ONLY_RETURNN)), None)
    if reason is None:
        try:
            with contextlib.redirect_stdout(sys.stderr):  # What a Python config prints must not get into a result.
                config = load(path)
            return config if memory is None else dataclasses.replace(config, memory=memory)
        except ConfigError as error:
            if (
                path.lower().endswith(".json")
                and os.path.isfile(path)
                and stored.is_report(paths.read_bytes(Path(path)))
            ):
                raise ConfigError(f"{path} is a stored report, which only `inspect` reads") from None
            if not (names & _RETURNN_SETTINGS or values.is_unsupported(error)):
                raise
            reason = str(error).rstrip(".")
    if importlib.util.find_spec("returnn") is None:
        raise ConfigError(f"{reason}. This config needs RETURNN, which is missing: pip install returnn h5py dm-tree")
    from gradcheckpoint.hosts.returnn import building

    file = building.load(Path(path))
    options = dataclasses.replace(file.options, memory=parse_memory(memory) or file.options.memory)
    return dataclasses.replace(file, options=options)


def batch_of(arguments: argparse.Namespace, inputs: Inputs) -> Batch:
    """Return the batch that the flags ask of a RETURNN config. Its limits set what they leave open."""
    sequences = arguments.batch or min(BATCH, inputs.most_sequences or BATCH)
    batch = inputs.batch(sequences, arguments.time) or inputs.batch(sequences, TIME)
    assert batch is not None
    return batch


def _names_in(path: Path) -> set[str]:
    """Return the names and modules that a Python file uses at its top level, without running it."""
    try:
        used = compile(path.read_bytes(), str(path), "exec", dont_inherit=True).co_names
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return set()  # Whoever reads the file will say what is wrong with it.
    return {*used, *(name.partition(".")[0] for name in used)}
