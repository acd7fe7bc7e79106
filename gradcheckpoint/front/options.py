"""The engine's options, checked and put in one form. Imports no TensorFlow."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from gradcheckpoint.errors import ConfigError
from gradcheckpoint.quoting import one_line, show

NAMES = ("memory", "scopes", "shapes", "keep", "device", "chunk")
DEVICE_KEY = "gradient_checkpoint_device"  # in a config
CHUNK_KEY = "gradient_checkpoint_chunk"
DEVICES = ("cpu", "gpu")

_MOST_BYTES = 2**64  # a larger budget means the same, and might not fit in a float
MOST_ELEMENTS = 2**48  # far enough below 2**63, where TensorFlow's shapes end, for what follows from an input

_UNITS = {"": 1, "b": 1}
_UNITS.update({f"{prefix}b": 1000 ** (power + 1) for power, prefix in enumerate("kmgt")})
_UNITS.update({f"{prefix}ib": 1024 ** (power + 1) for power, prefix in enumerate("kmgt")})
_AMOUNT = re.compile(r"([0-9]{1,19}(?:\.[0-9]{1,19})?) ?([a-z]*|%)(?<!total)( total)?")
_ALLOWED = (
    '"auto", "min", "fit", a whole number of bytes, a size such as "6GiB" or "16GiB total", or a share of the plain '
    'peak such as "50%"'
)


@dataclass(frozen=True)
class Memory:
    """A checked ``memory=`` value. One of the first three fields is set, or for ``"fit"`` none."""

    goal: str | None = None
    nbytes: int | None = None
    share: float | None = None
    is_total: bool = False  # whether the budget includes what is on the device before the step
    is_unchecked: bool = False  # whether XLA will compile the plan, but its compiler could not be asked about it


@dataclass(frozen=True)
class Options:
    """All options of one call. Tensors are still as the caller gave them: objects or names."""

    memory: Memory | None = None
    scopes: tuple[re.Pattern[str], ...] = ()
    shapes: tuple[tuple[Any, tuple[int, ...]], ...] = ()
    keep: tuple[Any, ...] = ()
    device: str | None = None
    keys: tuple[tuple[str, str], ...] = ()  # by a tensor's name, the key that a host gives to it in shapes=
    chunk: bool = True


def parse_options(
    memory: Any = None, scopes: Any = None, shapes: Any = None, keep: Any = None, device: Any = None, chunk: Any = True
) -> Options:
    """Check the options that need no graph, and raise ``ConfigError`` for a bad one."""
    patterns = tuple(map(_parse_pattern, _listed(scopes)))
    if not isinstance(chunk, bool):
        raise ConfigError(f"chunk must be True or False; got {show(chunk)}")
    sized = _parse_shapes(shapes)
    return Options(parse_memory(memory), patterns, sized, _listed(keep), parse_device(device), chunk=chunk)


def parse_memory(value: Any) -> Memory | None:
    """Check a ``memory=`` value."""
    if value is None or isinstance(value, Memory):
        return value
    if _is_integer(value) and value > 0:
        return Memory(nbytes=min(int(value), _MOST_BYTES))
    text = value.strip().lower() if isinstance(value, str) else ""
    if text in ("auto", "min"):
        return Memory(goal=text)
    if text == "fit":
        return Memory(is_total=True)
    match = _AMOUNT.fullmatch(text)
    if match:
        amount, unit = Fraction(match[1]), match[2]
        if unit == "%" and amount > 0 and not match[3]:
            return Memory(share=float(amount / 100))
        # "0.5" is far more likely a share than half a byte.
        if unit in _UNITS and amount * _UNITS[unit] >= 1 and (_UNITS[unit] > 1 or "." not in match[1]):
            return Memory(nbytes=min(int(amount * _UNITS[unit]), _MOST_BYTES), is_total=bool(match[3]))
    raise ConfigError(f"memory must be {_ALLOWED}; got {show(value)}")


def memory_setting(value: Any) -> int | str | None:
    """Return the ``memory=`` value for a config's ``gradient_checkpoint``, or raise ``ValueError``."""
    if isinstance(value, bool):
        return "auto" if value else None
    try:
        parse_memory(value)
    except ConfigError as error:
        raise ValueError(f"must be true, false or a memory value: {error}") from error
    return value


def device_setting(value: Any) -> str | None:
    """Return the ``device=`` value for a config's ``gradient_checkpoint_device``, or raise ``ValueError``."""
    try:
        return parse_device(value)
    except ConfigError as error:
        raise ValueError(str(error).removeprefix("device ")) from error


def chunk_setting(value: Any) -> bool:
    """Return the ``chunk=`` value for a config's ``gradient_checkpoint_chunk``, or raise ``ValueError``."""
    if value is not None and not isinstance(value, bool):
        raise ValueError(f"must be true or false; got {show(value)}")
    return value is not False


def _is_integer(value: Any) -> bool:
    # NumPy calls a timedelta64 integral, but it is no index.
    return isinstance(value, numbers.Integral) and hasattr(value, "__index__") and not isinstance(value, bool)


def _listed(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, (list, tuple, set, frozenset)) else (value,)


def parse_device(device: Any) -> str | None:
    """Check a ``device=`` value."""
    name = device.strip().lower() if isinstance(device, str) else None
    if device is not None and name not in DEVICES:
        raise ConfigError(f'device must be "cpu" or "gpu"; got {show(device)}')
    return name


def _parse_pattern(pattern: Any) -> re.Pattern[str]:
    if not isinstance(pattern.pattern if isinstance(pattern, re.Pattern) else pattern, str):
        raise ConfigError(f"scopes must be a regular expression or a list of them; got {show(pattern)}")
    try:
        return re.compile(pattern)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise ConfigError(f"scopes: {show(pattern)} is not a regular expression: {one_line(error):.200}") from None


def with_size(shapes: Any, size: int) -> dict[Any, Any]:
    """Return a ``shapes=`` value with ``size`` in place of each None, of which it must have one."""
    given = shapes.items() if isinstance(shapes, Mapping) else ()
    listed = {key: shape.as_list() if getattr(shape, "rank", None) else shape for key, shape in given}
    open_ = {key: dims for key, dims in listed.items() if isinstance(dims, (list, tuple)) and None in dims}
    if not open_:
        raise ConfigError(
            f'shapes must have a None for the size to find, as in {{"ids": (None, 512)}}; got {show(shapes)}'
        )
    return {**listed, **{key: [size if dim is None else dim for dim in dims] for key, dims in open_.items()}}


def _parse_shapes(shapes: Any) -> tuple[tuple[Any, tuple[int, ...]], ...]:
    if shapes is None:
        return ()
    if not isinstance(shapes, Mapping):
        raise ConfigError(f'shapes must be a dict such as {{"ids": (8, 128)}}; got {show(shapes)}')
    return tuple((key, _parse_shape(show(getattr(key, "name", key)), shape)) for key, shape in shapes.items())


def _parse_shape(name: str, shape: Any) -> tuple[int, ...]:
    dims = shape.as_list() if hasattr(shape, "as_list") and getattr(shape, "rank", None) is not None else shape
    if not isinstance(dims, (list, tuple)) or not all(_is_integer(dim) and 0 <= dim < 2**40 for dim in dims):
        raise ConfigError(f"shapes: {name} must have whole sizes such as (8, 128); got {show(shape)}")
    if math.prod(int(dim) or 1 for dim in dims) > MOST_ELEMENTS:
        raise ConfigError(f"shapes: {name} is too large: {show(shape)} has over 2**48 elements")
    return tuple(map(int, dims))
