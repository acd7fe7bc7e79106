"""The benchmark's rows as Markdown tables and as a plot."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tabulate import tabulate

from gradcheckpoint.sizes import format_bytes
from tools.benchmarks.ruler import MIB, Row
from tools.benchmarks.targets import Check

Cell = Callable[[Row], str]


def _grouped(items: Sequence[Any], key: Callable[[Any], Any]) -> dict[Any, list[Any]]:
    groups: dict[Any, list[Any]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _table(cells: Sequence[Sequence[str]], headers: Sequence[str]) -> str:
    return tabulate(cells, headers, tablefmt="github", disable_numparse=True)


def _by_mode(cell: Cell, rows: Sequence[Row]) -> str:
    """Return a table with a line for each model and variant, and a column for each mode."""
    keys = ["model", "variant"] if len({row["variant"] for row in rows}) > 1 else ["model"]
    texts = [(row, row["raises"].partition(":")[0] if "raises" in row else cell(row)) for row in rows]
    modes = list(dict.fromkeys(row["mode"] for row, text in texts if text))
    lines = []
    for names, group in _grouped(texts, lambda pair: tuple(pair[0][key] for key in keys)).items():
        by_mode = {row["mode"]: text for row, text in group}
        lines.append([*names, *(by_mode.get(mode, "") for mode in modes)])
    return _table(lines, [*keys, *modes])


def _by_row(columns: Mapping[str, str], rows: Sequence[Row]) -> str:
    """Return a table with a line for each row. A column is a format string over the row, with bytes shown as MiB."""
    lines = []
    for row in (row for row in rows if "raises" not in row):
        fields = {key: value / MIB if key.endswith("_bytes") else value for key, value in row.items()}
        lines.append([text.format(**fields) for text in columns.values()])
    return _table(lines, [*columns])


def _share(row: Row) -> str:
    if row["mode"] == "plain":
        return _mib(row)
    return f"{row['peak_share']:.2f}" + (f" at {row['time_ratio']:.2f}x" if "time_ratio" in row else "")


def _mib(row: Row) -> str:
    return f"{row['peak_bytes'] / MIB:.0f} MiB"


def _mib_and_share(row: Row) -> str:
    return _mib(row) + ("" if row["mode"] == "plain" else f", {_share(row)}")


def _predicted(row: Row) -> str:
    return f"{row['predicted_bytes'] / MIB:.0f}, {row['peak_bytes'] / MIB:.0f}" if "predicted_bytes" in row else ""


def _with_plain_predictions(rows: Sequence[Row]) -> list[Row]:
    plain = {row["model"]: row["predicted_plain_bytes"] for row in rows if "predicted_plain_bytes" in row}
    return [
        {"predicted_bytes": plain[r["model"]], **r} if r["mode"] == "plain" else r for r in rows if r["model"] in plain
    ]


def _first_and_later(row: Row) -> str:
    predicted = f", predicted {row['predicted_bytes'] / MIB:.0f}" if "predicted_bytes" in row else ""
    return f"{row['first_bytes'] / MIB:.0f}, then {row['peak_bytes'] / MIB:.0f}{predicted}"


def _under_cap(row: Row) -> str:
    figures = (f"{row[key] / MIB:.0f}" for key in ("budget_bytes", "predicted_bytes", "peak_bytes"))
    return ", ".join(figures) + ", warned" * bool(row["warned"]) + ", runs out" * (not row["fits"])


def _growth(row: Row) -> str:
    cost = f"{row['cost']:.3f} s" if row["variant"] == "time" else format_bytes(row["cost"])
    return f"{cost}, {row['growth']:.1f}x"


_PLANS = {"model": "{model}", "mode": "{mode}", "ops": "{ops:,}"}
_ZOO = {"model": "{model}", "batch": "{size}", "variant": "{variant}", "plain, MiB": "{plain_bytes:.0f}"}
_ZOO |= {"enabled, MiB": "{peak_bytes:.0f}", "of plain": "{peak_share:.2f}"}
_ZOO |= {"difference": "{difference:.0e}", "one ulp": "{one_ulp:.0e}"}
_SECONDS = {"`tf.gradients`": "{gradients_seconds:.1f} s", "`rewrite`": "{rewrite_seconds:.1f} s"}
_PREDICTED = {"predicted, MiB": "{predicted_bytes:.0f}"}
_PREDICTIONS = {"predicted, MiB": "{predicted_bytes:.1f}", "extra compute": "{extra_compute:.3f}", "checksum": "{plan}"}
# Each table by its name in docs/benchmarks.md, with the suite whose rows it shows.
TABLES: dict[str, tuple[str, Callable[[Sequence[Row]], str]]] = {
    "models": ("models", partial(_by_mode, _share)),
    "prediction": ("models", lambda rows: _by_mode(_predicted, _with_plain_predictions(rows))),
    **{suite: (suite, partial(_by_mode, _mib_and_share)) for suite in ("functions", "keras", "loops", "scan")},
    "pieces": ("pieces", partial(_by_mode, _mib_and_share)),
    "lengths": ("lengths", partial(_by_row, {"model": "{model}", **_PREDICTED, "measured, MiB": "{peak_bytes:.0f}"})),
    "longest": ("longest", partial(_by_row, {"step": "{mode}", "tokens": "{length:,}"})),
    "depth": ("depth", partial(_by_mode, lambda row: f"{row['peak_bytes'] / MIB:.1f} MiB" * (row["mode"] != "plain"))),
    "build": ("build", partial(_by_row, _PLANS | _SECONDS)),
    "plans": ("plans", partial(_by_row, _PLANS | _PREDICTIONS | _SECONDS)),
    "zoo": ("zoo", partial(_by_row, _ZOO)),
    **{suite: (suite, partial(_by_mode, _under_cap)) for suite in ("caps", "pieces-caps", "zoo-caps")},
    "gpu-passes": ("gpu-passes", partial(_by_mode, _share)),
    "returnn": ("returnn", partial(_by_mode, _first_and_later)),
    "bert": ("bert", partial(_by_row, {"step": "{mode}", "batch": "{batch}", "steps that ran": "{steps}"})),
    "scaling": ("scaling", partial(_by_mode, _growth)),
}


def tables(rows: Sequence[Row]) -> dict[str, str]:
    """Return each table that ``rows`` have figures for."""
    suites = _grouped([row for row in rows if "error" not in row], lambda row: row["suite"])
    return {name: make(suites[suite]) for name, (suite, make) in TABLES.items() if suite in suites}


def with_tables(page: str, rows: Sequence[Row]) -> str:
    """Return ``page`` with a new table after each comment ``<!-- table: NAME -->`` that ``rows`` have figures for."""
    new = tables(rows)
    return re.sub(
        r"(<!-- table: ([\w-]+) -->\n\n)(?:\|.*\n)*",
        lambda old: f"{old[1]}{new[old[2]]}\n" if old[2] in new else old[0],
        page,
    )


def _target_table(results: Sequence[Check]) -> str:
    cells = []
    for target, group in _grouped(results, lambda check: check.target).items():
        missed = [check for check in group if not check.met]
        shown = missed or [max(group, key=lambda check: check.value / check.limit)]
        figures = "; ".join(f"{check.subject}: {check.value:.3g} against {check.limit:g}" for check in shown)
        cells.append([target, "MISSED" if missed else "met", f"{len(group) - len(missed)} of {len(group)}", figures])
    return _table(cells, ["target", "result", "met by", "the misses, or the closest"])


def markdown(rows: Sequence[Row], checks: Sequence[Check]) -> str:
    sections = {**tables(rows), **({"targets": _target_table(checks)} if checks else {})}
    return "\n\n".join(f"## {name}\n\n{table}" for name, table in sections.items())


def plot(rows: Sequence[Row], path: Path) -> None:
    """One panel for each timed model: memory against time, with a line through the plans of ``memory=``."""
    from matplotlib.figure import Figure

    timed = [row for row in rows if "time_ratio" in row]
    models = _grouped(timed, lambda row: row["model"])
    modes = list(dict.fromkeys(row["mode"] for row in timed))
    columns = min(4, len(models))
    lines = math.ceil(len(models) / columns)
    figure = Figure(figsize=(max(3 * columns, 6), 2.6 * lines + 0.9), layout="constrained")
    panels = figure.subplots(lines, columns, sharex=True, sharey=True, squeeze=False).ravel()
    handles = {}
    for panel, (model, group) in zip(panels, models.items()):
        planned = [row for row in group if row["mode"] != "scopes" and not row["mode"].endswith("recompute_grad")]
        panel.plot(*zip(*sorted((row["peak_share"], row["time_ratio"]) for row in planned)), color="0.75", zorder=1)
        for row in group:
            index = modes.index(row["mode"])
            style = {"color": f"C{index}", "marker": "ox+sD^v*"[index % 8]}
            handles[row["mode"]] = panel.scatter(row["peak_share"], row["time_ratio"], **style)
        panel.set_title(f"{model} ({group[0]['peak_bytes'] / MIB:.0f} MiB plain)", fontsize=10)
        panel.tick_params(labelbottom=True)
        panel.grid(alpha=0.3)
    panels[0].set_xlim(0, 0.08 + max(row["peak_share"] for row in timed))
    for panel in panels[len(models) :]:
        panel.set_visible(False)
    figure.supxlabel("measured peak / plain")
    figure.supylabel("step time / plain")
    figure.legend(handles.values(), handles.keys(), loc="outside upper center", ncols=2 * columns, frameon=False)
    figure.savefig(path, dpi=110)
