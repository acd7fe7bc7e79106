"""Reads and checks a config, without making a graph."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Union

from gradcheckpoint.front.options import CHUNK_KEY, DEVICE_KEY, chunk_setting, device_setting, memory_setting
from gradcheckpoint.network import files, values
from gradcheckpoint.network.common_options import PARAMETER_NOISE
from gradcheckpoint.network.wiring import LayerSpec, check_name, wire


@dataclass(frozen=True)
class Input:
    """An entry of ``extern_data``: vectors of ``dim`` floats, or with ``sparse`` integers below ``dim``."""

    dim: int
    sparse: bool


@dataclass(frozen=True)
class Config:
    """A checked config, for ``build``."""

    inputs: Mapping[str, Input]
    layers: tuple[LayerSpec, ...]
    noise: Mapping[str, Any]
    memory: int | str | None
    device: str | None = None
    chunk: bool = True


Source = Union[Config, Mapping[str, Any], str, "os.PathLike[str]"]


_SETTINGS: dict[str, values.Check] = {
    "gradient_checkpoint": memory_setting,
    DEVICE_KEY: device_setting,
    CHUNK_KEY: chunk_setting,
    **PARAMETER_NOISE,
}
_TOP_LEVEL: dict[str, values.Check] = {"extern_data": values.table, "network": values.table, **_SETTINGS}
_INPUT: dict[str, values.Check] = {
    "dim": values.count,
    "sparse": values.flag,
    "shape": values.anything,
    "available_for_inference": values.flag,
}


def load(source: Source) -> Config:
    """Check a config: a dict, or the path of a ``.json`` file or of a Python file, which is executed.

    Raises ``ConfigError``. Sizes that do not fit from one layer to the next are found later, by ``build``.
    """
    if isinstance(source, Config):
        return source
    if not isinstance(source, (str, os.PathLike)):
        with values.blame("config"):
            return _parse(source)
    path = Path(source)
    with values.blame(str(path)):
        if path.suffix.lower() == ".json":
            return _parse(files.read_json(path))
        if path.suffix.lower() in files.PYTHON_SUFFIXES:
            return _parse(_pick_settings(files.run_python(path)))
        raise ValueError(f"the name of a config file ends in .json, {' or '.join(files.PYTHON_SUFFIXES)}")


def _pick_settings(names: Mapping[str, Any]) -> dict[str, Any]:
    """A Python config may set any other name, but one that is nearly a setting would switch nothing on."""
    unset = [key for key in _SETTINGS if key not in names]
    for name, value in names.items():
        if name not in _TOP_LEVEL and isinstance(value, (int, float, str)):
            for key in difflib.get_close_matches(name, unset, n=1, cutoff=0.9):
                raise ValueError(f"it sets {name!r}, which has no effect. Did you mean {key!r}?")
    return {key: names[key] for key in _TOP_LEVEL if key in names}


def _parse(entries: object) -> Config:
    options = values.check_options(entries, _TOP_LEVEL, required=("extern_data", "network"))
    inputs = {key: _parse_input(key, entry) for key, entry in options["extern_data"].items()}
    return Config(
        inputs,
        layers=wire(options["network"], {key: entry.dim for key, entry in inputs.items()}),
        noise={key: options[key] for key in PARAMETER_NOISE if key in options},
        memory=options.get("gradient_checkpoint"),
        device=options.get(DEVICE_KEY),
        chunk=options.get(CHUNK_KEY, True),
    )


def _parse_input(key: object, entries: object) -> Input:
    with values.blame(f"extern_data {values.show(key)}"):
        check_name(key)
        options = values.check_options(entries, _INPUT, required=("dim",))
        entry = Input(options["dim"], options.get("sparse", False))
        expected = [None] if entry.sparse else [None, entry.dim]
        shape = options.get("shape", expected)
        if not isinstance(shape, (list, tuple)) or list(shape) != expected:
            raise ValueError(f"'shape' must be {expected}, a time axis and the features, not {values.show(shape)}")
    return entry
