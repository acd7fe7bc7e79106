"""Trains the RETURNN examples through ``python -m returnn``, with and without gradcheckpoint, and measures them."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tools.benchmarks.ruler import Row, Settings

ROOT = Path(__file__).resolve().parents[2]
CONFIGS = {name: f"returnn_{name}.py" for name in ("conformer", "blstm", "attention", "frontend")}
CONFIGS["linear"] = "returnn_config.py"
# What stands in place of a config's call of install().
MODES = {
    "plain": "reports = without_install()",
    "install": r"reports = \g<0>",
    "auto": 'reports = install(memory="auto")',
}
PROLOGUE = f"""import sys
sys.path.append({str(ROOT)!r})
from tools.benchmarks.returnn_runs import without_install, watch
watch(config)
"""


def without_install() -> list[Any]:
    """RETURNN's TensorFlow backends refuse the frontend's scopes, so its own run goes without them."""
    from returnn.frontend._backend import Backend

    Backend.gradient_checkpoint_scope = staticmethod(contextlib.nullcontext)
    return []


def watch(config: Any, held: contextlib.ExitStack = contextlib.ExitStack()) -> None:  # noqa: B008
    """Make the draws repeatable, and write the figures of each training step to ``steps.jsonl``."""
    import tensorflow as tf

    from gradcheckpoint.hosts.returnn.comparison import repeatable_draws

    held.enter_context(repeatable_draws())
    run: Callable[..., Any] = tf.compat.v1.Session.run

    def measured(session: Any, fetches: Any, *arguments: Any, **keywords: Any) -> Any:
        if not (isinstance(fetches, dict) and {"optim_op", "optim"} & fetches.keys()):
            return run(session, fetches, *arguments, **keywords)
        tf.config.experimental.reset_memory_stats("CPU:0")
        resident, start = tf.config.experimental.get_memory_info("CPU:0")["current"], time.perf_counter()
        results = run(session, fetches, *arguments, **keywords)
        step = {
            "loss": float(results["loss"]),
            "seconds": time.perf_counter() - start,
            "peak": tf.config.experimental.get_memory_info("CPU:0")["peak"] - resident,
            "predicted": [(report.peak_before, report.peak_after) for report in config.typed_dict["reports"]],
        }
        with open("steps.jsonl", "a") as file:
            print(json.dumps(step), file=file)
        return results

    tf.compat.v1.Session.run = measured


def train(source: str, mode: str, folder: Path) -> list[dict[str, Any]]:
    """Return the figures of each step of a config, trained in ``folder``."""
    (folder / "config.py").write_text(PROLOGUE + re.sub(r"(?m)^install\(.*\)$", MODES[mode], source))
    environment = {**os.environ, "TF_CPU_ALLOCATOR_USE_BFC": "true"}
    command = [sys.executable, "-m", "returnn", "config.py"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    (folder / "log").write_text(done.stdout + done.stderr)
    if done.returncode:
        raise RuntimeError(f"RETURNN failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return [json.loads(line) for line in (folder / "steps.jsonl").read_text().splitlines()]


def source_of(name: str, small: bool) -> str:
    return (ROOT / "examples" / CONFIGS[name]).read_text(encoding="utf-8")


def measure(source: str, variant: str, settings: Settings) -> list[Row]:
    """Return a row for RETURNN's own run, one for the config's call of ``install``, and one for ``auto`` if asked."""
    rows = []
    for mode in ["plain", "install", *{"auto"}.intersection(settings.modes or ())]:
        with tempfile.TemporaryDirectory() as folder:
            first, *later = steps = train(source, mode, Path(folder))
        row = {"mode": mode, "first_bytes": first["peak"], "peak_bytes": max(step["peak"] for step in later)}
        row.update(step_seconds=min(step["seconds"] for step in steps), losses=[step["loss"] for step in steps[:6]])
        rows.append({**row, "predicted_bytes": first["predicted"][0][1]} if first["predicted"] else row)
    return rows
