"""Checks for the values in a config.

A *check* takes a value as the user wrote it and returns it ready for use, or raises ``ValueError`` with the end of a
sentence that starts with the option's name: "must be a number".
"""

from __future__ import annotations

import contextlib
import difflib
import numbers
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from gradcheckpoint.errors import ConfigError
from gradcheckpoint.quoting import show

Check = Callable[[Any], Any]

_LARGEST_COUNT = 2**24
_LARGEST_FLOAT32 = 3.4e38
_LISTED_CHOICES = 25
_MISSPELLED = 0.8  # how alike two words are at least, by difflib's measure, if one is a slip for the other


@contextlib.contextmanager
def blame(place: str) -> Iterator[None]:
    """Turn a ``ValueError`` into a ``ConfigError`` that starts with ``place``."""
    try:
        yield
    except ValueError as error:
        raise ConfigError(f"{place}: {error}") from error


def suggest(word: object, choices: Collection[str]) -> str:
    """A sentence that offers the nearest spelling of ``word``, or else lists the choices."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word[:200].lower(), by_lower_case, n=1) if isinstance(word, str) else []
    if nearest:
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    listed = ", ".join(sorted(choices)[:_LISTED_CHOICES]) or "none"
    return f"Choices: {listed}{', ...' if len(choices) > _LISTED_CHOICES else ''}."


class _Unsupported(ValueError):
    """A word that is no misspelling of one that we know."""


def unknown(fault: str, word: object, choices: Collection[str]) -> ValueError:
    """Return the error for a class, an option or a keyword that is not among ``choices``."""
    is_new = isinstance(word, str) and not difflib.get_close_matches(word[:200].lower(), choices, cutoff=_MISSPELLED)
    return (_Unsupported if is_new else ValueError)(f"{fault}. {suggest(word, choices)}")


def is_unsupported(error: BaseException | None) -> bool:
    """Return whether a config was refused for a word that RETURNN may well know."""
    return error is not None and (isinstance(error, _Unsupported) or is_unsupported(error.__cause__))


def check_options(given: object, checks: Mapping[str, Check], required: Collection[str] = ()) -> dict[str, Any]:
    """Check each entry of the dict ``given``. An entry that is ``None`` counts as left out, as in RETURNN."""
    checked = {}
    for key, value in table(given).items():
        if key not in checks:
            raise unknown(f"unknown option {show(key)}", key, checks)
        if value is not None:
            try:
                checked[key] = checks[key](value)
            except ValueError as error:
                raise ValueError(f"{key!r} {error}") from error
    for key in required:
        if key not in checked:
            raise ValueError(f"the option {key!r} is missing")
    return checked


def nested(checks: Mapping[str, Check]) -> Check:
    """A check for a dict of options."""

    def check(value: object) -> dict[str, Any]:
        options = table(value)
        try:
            return check_options(options, checks)
        except ValueError as error:
            raise ValueError(f"is not valid: {error}") from error

    return check


def anything(value: Any) -> Any:
    return value


def table(value: object) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"must be a dict, not {show(value)}")
    return value


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"must be a string, not {show(value)}")
    return value


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"must be true or false, not {show(value)}")
    return value


def integer(least: int) -> Check:
    def check(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise ValueError(f"must be an integer, not {show(value)}")
        if not least <= int(value) <= _LARGEST_COUNT:
            raise ValueError(f"must be from {least} to {_LARGEST_COUNT}, not {show(value)}")
        return int(value)

    return check


count = integer(1)


def number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not abs(value) < _LARGEST_FLOAT32:  # type: ignore[operator]
        raise ValueError(f"must be a finite number, not {show(value)}")
    return float(value)


def non_negative(value: object) -> float:
    if number(value) < 0:
        raise ValueError(f"must not be negative, but is {show(value)}")
    return number(value)


def rate(value: object) -> float:
    if not 0 <= number(value) < 1:
        raise ValueError(f"must be at least 0 and less than 1, not {show(value)}")
    return number(value)


def keyword(choices: Collection[str]) -> Check:
    """A check for one of the lower-case ``choices``, written in any case."""

    def check(value: object) -> str:
        word = text(value).lower()
        if word not in choices:
            raise unknown(f"cannot be {show(value)}", word, choices)
        return word

    return check


def exactly(*choices: object) -> Check:
    def check(value: object) -> object:
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            raise ValueError(f"must be {' or '.join(map(repr, choices))}, not {show(value)}")
        return value

    return check
