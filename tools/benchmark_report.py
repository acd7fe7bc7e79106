"""The benchmark's targets, and its rows as Markdown tables and as a plot."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

Row = dict[str, Any]

MIB = 2**20

#: The most memory, as a share of plain, for scopes and for "auto". The other models guard against tuning to these.
PEAK_TARGETS = {
    "chain": {"scopes": 0.28, "auto": 0.23},
    "transformer": {"scopes": 0.14, "auto": 0.10},
    "resnet": {"scopes": 0.33, "auto": 0.25},
    "unet": {"scopes": 0.38, "auto": 0.30},
    "densenet": {"scopes": 0.33, "auto": 0.25},
    "noise": {"scopes": 0.21, "auto": 0.20},
    "noise-if": {"scopes": 0.21, "auto": 0.20},
}
TIME_TARGETS = {"scopes": 1.5, "auto": 1.5}
MEAN_TIME_TARGETS = {"scopes": 1.35, "auto": 1.35, "50%": 1.15}
PREDICTION_TARGET = 0.10
REWRITE_TARGET = 2.0
GRADIENT_TOLERANCE = 1e-3


class Check(NamedTuple):
    target: str
    subject: str
    value: float
    limit: float

    @property
    def met(self) -> bool:
        return self.value <= self.limit


def checks(rows: Sequence[Row]) -> Iterator[Check]:
    """Each target that ``rows`` can decide."""
    ours = [row for row in rows if row["mode"] != "plain" and not row["mode"].startswith("recompute_grad")]
    for row in ours:
        yield from _row_checks(row)
    for mode, limit in MEAN_TIME_TARGETS.items():
        ratios = [row["time_ratio"] for row in ours if row["mode"] == mode and "time_ratio" in row]
        if ratios:
            mean = statistics.geometric_mean(ratios)
            yield Check(f"{mode}: step time, geometric mean", f"{len(ratios)} models", mean, limit)
    by_depth = sorted(_suite(rows, "depth"), key=lambda row: row["depth"])
    for row in by_depth[1:]:
        first = by_depth[0]
        growth = (row["peak_bytes"] / math.log(row["depth"])) / (first["peak_bytes"] / math.log(first["depth"]))
        yield Check(f"min: peak / log(depth), against {first['depth']} layers", f"{row['depth']} layers", growth, 1.25)


def _row_checks(row: Row) -> Iterator[Check]:
    model, mode = row["model"], row["mode"]
    if "gradient_error" in row:
        yield Check("gradient error", f"{model}, {mode}", row["gradient_error"], GRADIENT_TOLERANCE)
    if row["suite"] == "build" or (mode == "scopes" and "rewrite_seconds" in row):
        yield Check("rewrite time / tf.gradients", f"{model}, {mode}", _rewrite_ratio(row), REWRITE_TARGET)
    if row["suite"] != "models":
        return
    limit = float(mode[:-1]) / 100 if mode.endswith("%") else PEAK_TARGETS.get(model, {}).get(mode)
    if limit is not None:
        yield Check(f"{mode}: peak / plain", model, row.get("peak_share", math.inf), limit)
    if mode.endswith("%") and "peak_bytes" in row:
        error = abs(row["predicted_bytes"] / row["peak_bytes"] - 1)
        yield Check(f"{mode}: prediction error", model, error, PREDICTION_TARGET)
    if mode in TIME_TARGETS and "time_ratio" in row:
        yield Check(f"{mode}: step time / plain", model, row["time_ratio"], TIME_TARGETS[mode])


def _suite(rows: Sequence[Row], name: str) -> list[Row]:
    return [row for row in rows if row["suite"] == name]


def _rewrite_ratio(row: Row) -> float:
    return row["rewrite_seconds"] / row["gradients_seconds"]


def _grouped(items: Sequence[Any], key: Callable[[Any], str]) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


#: A column's heading, the field that a row needs to have a cell in it, and that cell.
_COLUMNS: dict[str, tuple[str, Callable[[Row], str]]] = {
    "model": ("model", lambda row: row["model"]),
    "mode": ("mode", lambda row: row["mode"]),
    "layers": ("depth", lambda row: str(row["depth"])),
    "ops": ("ops", lambda row: f"{row['ops']:,}"),
    "peak, MiB": ("peak_bytes", lambda row: f"{row['peak_bytes'] / MIB:.1f}"),
    "activations": ("activations", lambda row: f"{row['activations']:.1f}"),
    "of plain": ("peak_share", lambda row: f"{row['peak_share']:.3f}"),
    "predicted, MiB": ("predicted_bytes", lambda row: f"{row['predicted_bytes'] / MIB:.1f}"),
    "predicted plain, MiB": ("predicted_plain_bytes", lambda row: f"{row['predicted_plain_bytes'] / MIB:.1f}"),
    "extra compute": ("extra_compute", lambda row: f"{row['extra_compute']:.2f}"),
    "step, s": ("step_seconds", lambda row: f"{row['step_seconds']:.3f}"),
    "time": ("time_ratio", lambda row: f"{row['time_ratio']:.2f}x"),
    "gradient error": ("gradient_error", lambda row: f"{row['gradient_error']:.0e}"),
    "rewrite, s": ("rewrite_seconds", lambda row: f"{row['rewrite_seconds']:.2f}"),
    "of tf.gradients": ("rewrite_seconds", lambda row: f"{_rewrite_ratio(row):.2f}x"),
    "raises": ("raises", lambda row: row["raises"][:80].replace("|", "\\|")),
}


def _table(cells: Sequence[Sequence[str]], headers: Sequence[str]) -> str:
    return tabulate(cells, headers, tablefmt="github", disable_numparse=True)


def _detail_table(rows: Sequence[Row]) -> str:
    columns = {title: column for title, column in _COLUMNS.items() if any(column[0] in row for row in rows)}
    return _table([[cell(row) if field in row else "" for field, cell in columns.values()] for row in rows], [*columns])


def _summary_cell(row: Row) -> str:
    if "raises" in row:
        return "raises"
    if row["mode"] == "plain":
        return f"{row['peak_bytes'] / MIB:.0f} MiB"
    return f"{row['peak_share']:.2f}" + (f" at {row['time_ratio']:.2f}x" if "time_ratio" in row else "")


def _summary_table(rows: Sequence[Row]) -> str:
    modes = list(dict.fromkeys(row["mode"] for row in rows))
    cells = []
    for model, group in _grouped(rows, lambda row: row["model"]).items():
        by_mode = {row["mode"]: _summary_cell(row) for row in group}
        cells.append([model, *(by_mode.get(mode, "") for mode in modes)])
    return _table(cells, ["model", *modes])


def _target_table(results: Sequence[Check]) -> str:
    cells = []
    for target, group in _grouped(results, lambda check: check.target).items():
        missed = [check for check in group if not check.met]
        shown = missed or [max(group, key=lambda check: check.value / check.limit)]
        figures = "; ".join(f"{check.subject}: {check.value:.3g} against {check.limit:g}" for check in shown)
        cells.append([target, "MISSED" if missed else "met", f"{len(group) - len(missed)} of {len(group)}", figures])
    return _table(cells, ["target", "result", "met by", "the misses, or the closest"])


def markdown(rows: Sequence[Row]) -> str:
    sections = [
        ("Models", _detail_table, _suite(rows, "models")),
        ("Peak as a share of plain, and step time", _summary_table, _suite(rows, "models")),
        ("The least memory, by depth", _detail_table, _suite(rows, "depth")),
        ("Time to plan and rewrite", _detail_table, _suite(rows, "build")),
        ("Targets", _target_table, list(checks(rows))),
    ]
    return "\n\n".join(f"## {title}\n\n{table(items)}" for title, table, items in sections if items)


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
        planned = [row for row in group if row["mode"] != "scopes" and not row["mode"].startswith("recompute_grad")]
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
