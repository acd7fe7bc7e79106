"""The engine's options, checked and put in one form. Imports no TensorFlow."""

from __future__ import annotations

import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from gradcheckpoint.errors import ConfigError

NAMES = ("memory", "scopes", "shapes", "keep")

_UNITS = {"": 1, "b": 1}
_UNITS.update({f"{prefix}b": 1000 ** (power + 1) for power, prefix in enumerate("kmgt")})
_UNITS.update({f"{prefix}ib": 1024 ** (power + 1) for power, prefix in enumerate("kmgt")})
_AMOUNT = re.compile(r"([0-9]{1,19}(?:\.[0-9]{1,19})?) ?([a-z]*|%)")
_ALLOWED = '"auto", "min", a whole number of bytes, a size such as "6GiB", or a share of the plain peak such as "50%"'


@dataclass(frozen=True)
class Memory:
    """A checked ``memory=`` value. Exactly one field is set."""

    goal: str | None = None
    nbytes: int | None = None
    share: float | None = None

    def budget(self, plain_peak: int) -> int | None:
        """Return the budget in bytes, or None for ``"auto"`` and ``"min"``."""
        return self.nbytes if self.share is None else int(self.share * plain_peak)


@dataclass(frozen=True)
class Options:
    """All options of one call. Tensors are still as the caller gave them: objects or names."""

    memory: Memory | None = None
    scopes: tuple[re.Pattern[str], ...] = ()
    shapes: tuple[tuple[Any, tuple[int, ...]], ...] = ()
    keep: tuple[Any, ...] = ()


def parse_options(memory: Any = None, scopes: Any = None, shapes: Any = None, keep: Any = None) -> Options:
    """Check the options that need no graph, and raise ``ConfigError`` for a bad one."""
    return Options(
        parse_memory(memory), tuple(map(_parse_pattern, _listed(scopes))), _parse_shapes(shapes), _listed(keep)
    )


def parse_memory(value: Any) -> Memory | None:
    """Check a ``memory=`` value."""
    if value is None:
        return None
    if _is_integer(value) and value > 0:
        return Memory(nbytes=int(value))
    text = value.strip().lower() if isinstance(value, str) else ""
    if text in ("auto", "min"):
        return Memory(goal=text)
    match = _AMOUNT.fullmatch(text)
    if match:
        amount, unit = Decimal(match[1]), match[2]
        if unit == "%" and amount > 0:
            return Memory(share=float(amount / 100))
        # "0.5" is far more likely a share than half a byte.
        if unit in _UNITS and amount * _UNITS[unit] >= 1 and (_UNITS[unit] > 1 or "." not in match[1]):
            return Memory(nbytes=int(amount * _UNITS[unit]))
    raise ConfigError(f"memory must be {_ALLOWED}; got {value!r:.80}")


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _listed(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, (list, tuple, set, frozenset)) else (value,)


def _parse_pattern(pattern: Any) -> re.Pattern[str]:
    if not isinstance(getattr(pattern, "pattern", pattern), str):
        raise ConfigError(f"scopes must be a regular expression or a list of them; got {pattern!r:.80}")
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ConfigError(f"scopes: {pattern!r:.80} is not a regular expression: {error}") from None


def _parse_shapes(shapes: Any) -> tuple[tuple[Any, tuple[int, ...]], ...]:
    if shapes is None:
        return ()
    if not isinstance(shapes, Mapping):
        raise ConfigError(f'shapes must be a dict such as {{"ids": (8, 128)}}; got {shapes!r:.80}')
    parsed = []
    for key, shape in shapes.items():
        dims = shape.as_list() if getattr(shape, "rank", None) is not None else shape
        if not isinstance(dims, (list, tuple)) or not all(_is_integer(dim) and 0 <= dim < 2**40 for dim in dims):
            name = getattr(key, "name", key)
            raise ConfigError(f"shapes[{name!r}] must be whole sizes such as (8, 128); got {shape!r:.80}")
        parsed.append((key, tuple(map(int, dims))))
    return tuple(parsed)
