"""The benchmark's targets, and which of them a run has met."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tools.benchmarks.ruler import Row
from tools.benchmarks.scaling import FACTOR
from tools.benchmarks.zoo_models import APPLICATIONS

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
MEAN_TIME_TARGETS = {"scopes": 1.35, "auto": 1.35, "50%": 1.10}
PREDICTION_TARGET, MEDIAN_PREDICTION_TARGET = 0.10, 0.05
REWRITE_TARGET = 2.0
PEER_TARGET = 1.1
GRADIENT_TOLERANCE = 1e-3
LOOP_TARGET = ZOO_TARGET = 0.5  # of the plain peak
SCAN_TARGETS = {"peak_share": 0.05, "time_ratio": 1.5}
MOST_GROWTH = 2 * FACTOR  # n log n grows about 15 times, and n squared 100 times


class Check(NamedTuple):
    target: str
    subject: str
    value: float
    limit: float
    is_required: bool = False  # whether a miss makes the exit status 1

    @property
    def met(self) -> bool:
        return self.value <= self.limit


def checks(rows: Sequence[Row]) -> Iterator[Check]:
    """Yield each target that ``rows`` can decide."""
    for row in rows:
        yield from _required(row)
    ours = [row for row in rows if not (row.get("small") or row["mode"] in ("plain", "tf.recompute_grad"))]
    for row in ours:
        yield from _row_checks(row)
    for mode, limit in MEAN_TIME_TARGETS.items():
        ratios = [r["time_ratio"] for r in ours if (r["suite"], r["mode"]) == ("models", mode) and "time_ratio" in r]
        if ratios:
            mean = statistics.geometric_mean(ratios)
            yield Check(f"{mode}: step time, geometric mean", f"{len(ratios)} models", mean, limit)
    peers = {row["model"]: row for row in ours if (row["suite"], row["mode"]) == ("pieces", "by hand")}
    for row in (row for row in ours if (row["suite"], row["mode"]) == ("pieces", "auto")):
        for key in ("peak_bytes", "step_seconds"):
            if key in row:
                yield Check(
                    f"pieces: {key} / the peer's", row["model"], row[key] / peers[row["model"]][key], PEER_TARGET
                )
    if errors := [_prediction_error(row) for row in ours if "budget_bytes" in row]:
        median = statistics.median(errors)
        yield Check("under a cap: median prediction error", f"{len(errors)} runs", median, MEDIAN_PREDICTION_TARGET)
    per_level = {
        depth: row["peak_bytes"] / math.log(depth)
        for row in ours
        if row["suite"] == "depth" and (depth := int(row["model"].rpartition("-")[2]))
    }
    for depth in sorted(per_level)[1:]:
        growth = per_level[depth] / per_level[min(per_level)]
        yield Check(f"min: peak / log(depth), against {min(per_level)} layers", f"{depth} layers", growth, 1.25)


def _prediction_error(row: Row) -> float:
    return abs(row["predicted_bytes"] / row["peak_bytes"] - 1)


def _required(row: Row) -> Iterator[Check]:
    subject = f"{row['model']}, {row['variant']}, {row['mode']}"
    if "error" in row:
        yield Check("runs that fail", f"{subject} ({row['error']})", 1, 0.5, True)
    if "fits" in row and not row.get("warned"):
        yield Check("budgets that are exceeded without a warning", subject, not row["fits"], 0.5, True)
    if "gradient_error" in row and row["mode"] != "tf.recompute_grad":
        yield Check("gradient error", subject, row["gradient_error"], GRADIENT_TOLERANCE, True)
    if "agrees" in row:
        yield Check("updates that differ by more than rounding", subject, not row["agrees"], 0.5, True)
        yield Check("steps that Keras did not compile", subject, row["variant"] == "xla" and not row["xla"], 0.5, True)
    if "growth" in row:
        yield Check(f"growth at {FACTOR} times the size", subject, row["growth"], MOST_GROWTH, True)


def _row_checks(row: Row) -> Iterator[Check]:
    suite, model, mode = row["suite"], row["model"], row["mode"]
    if "rewrite_seconds" in row and (suite == "build" or (suite, mode) == ("models", "scopes")):
        ratio = row["rewrite_seconds"] / row["gradients_seconds"]
        yield Check("rewrite time / tf.gradients", f"{model}, {mode}", ratio, REWRITE_TARGET)
    if suite == "loops" or (suite == "zoo" and model in APPLICATIONS and row["variant"] != "xla"):
        limit = LOOP_TARGET if suite == "loops" else ZOO_TARGET
        yield Check(f"{suite}: peak / plain", f"{model}, {mode}", row.get("peak_share", math.inf), limit)
    if suite == "scan":
        yield from (Check(f"scan: {key}", model, row[key], limit) for key, limit in SCAN_TARGETS.items() if key in row)
    if "budget_bytes" in row:
        subject = f"{model}, {row['variant']}, {mode}"
        yield Check("under a cap: steps that run out of memory", subject, not row["fits"], 0.5)
        yield Check("under a cap: prediction error", subject, _prediction_error(row), PREDICTION_TARGET)
    if suite == "gpu-passes" and "peak_share" in row:
        yield Check(
            "after Grappler's passes for a GPU: peak / plain",
            f"{model}, {mode}",
            row["peak_share"],
            float(mode[:-1]) / 100,
        )
    if suite != "models":
        return
    limit = float(mode[:-1]) / 100 if mode.endswith("%") else PEAK_TARGETS.get(model, {}).get(mode)
    if limit is not None:
        yield Check(f"{mode}: peak / plain", model, row.get("peak_share", math.inf), limit)
    if mode.endswith("%") and "peak_bytes" in row:
        yield Check(f"{mode}: prediction error", model, _prediction_error(row), PREDICTION_TARGET)
    if mode in TIME_TARGETS and "time_ratio" in row:
        yield Check(f"{mode}: step time / plain", model, row["time_ratio"], TIME_TARGETS[mode])
