"""Tensors grouped by name scope, at the depth where the groups tell them apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradcheckpoint.report.data import Entry

_NO_SCOPE = "(no name scope)"


def total(entries: Sequence[Entry]) -> int:
    return sum(entry.bytes for entry in entries)


def by_name_scope(entries: Sequence[Entry]) -> list[tuple[str, list[Entry]]]:
    """Return the groups, largest first. A scope that holds most of the bytes is shown as its inner scopes."""
    groups: dict[str, list[Entry]] = {}
    half = total(entries) / 2
    prefix, crowd = "", list(entries)
    while crowd:
        inner: dict[str, list[Entry]] = {}
        for entry in crowd:
            head, slash, _ = entry.name[len(prefix) :].partition("/")
            inner.setdefault(prefix + head + slash if slash else prefix, []).append(entry)
        crowded = next((scope for scope, group in inner.items() if scope != prefix and total(group) > half), "")
        prefix, crowd = crowded, inner.pop(crowded) if crowded else []
        groups.update(inner)
    ordered = sorted(groups.items(), key=lambda item: -total(item[1]))
    return [(scope or _NO_SCOPE, group) for scope, group in ordered]
