"""Run the steps that tools/gpu_export.py wrote, and print a Markdown table. This needs JAX, but not TensorFlow.

    python tools/gpu_run.py exported/*.json.gz

The steps run on JAX's default device, from the same random weights and batch. The exit status is 1 if an update differs
from the plain one by more than rounding.
"""

from __future__ import annotations

import argparse
import gzip
import json
import sys
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_backend, get_compile_options
from jax.interpreters import mlir
from tabulate import tabulate

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gradcheckpoint.report.comparison import Comparison, Cost, all_finite, one_ulp_off, relative_error

TIMED_STEPS = 10


def module_of(program: Mapping[str, Any], batch_parts: int) -> str:
    """Return a step as text. As in TensorFlow, it writes each variable's new value over the old one."""
    results = [each for each in program["captures"] if isinstance(each, int)]
    aliases = ["{}"] * batch_parts + [
        f"{{tf.aliasing_output = {results.index(each)} : i32}}" if isinstance(each, int) else "{}"
        for each in program["captures"]
    ]
    with mlir.make_ir_context():
        module = mlir.ir.Module.parse(program["stablehlo"])
        attributes = mlir.ir.Attribute.parse(f"[{', '.join(aliases)}]")
        mlir.ir.SymbolTable(module.operation)["main"].attributes["arg_attrs"] = attributes
        return str(module)


def allocated_bytes(compiled: Any) -> int:
    """Return the bytes that XLA allocates for a step beside its arguments."""
    sizes = compiled.get_compiled_memory_stats()
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes


class Step:
    """A step that is compiled for JAX's default device."""

    def __init__(self, program: Mapping[str, Any], batch_parts: int) -> None:
        self._captures = program["captures"]
        self._results = [each for each in self._captures if isinstance(each, int)]  # the numbers of the variables
        module = module_of(program, batch_parts)
        self._compiled = get_backend().compile_and_load(module, jax.devices()[:1], get_compile_options(1, 1))

    def _arguments(self, batch: Sequence[np.ndarray], start: Sequence[np.ndarray]) -> list[Any]:
        captured = [start[each] if isinstance(each, int) else np.array(**each) for each in self._captures]
        return jax.block_until_ready([jax.numpy.array(value) for value in (*batch, *captured)])

    def update(self, batch: Sequence[np.ndarray], start: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return what one step adds to each variable."""
        after = dict(zip(self._results, self._compiled.execute(self._arguments(batch, start))))
        return [np.subtract(np.asarray(after[number]), value, dtype=np.float64) for number, value in enumerate(start)]

    def cost(self, batch: Sequence[np.ndarray], start: Sequence[np.ndarray]) -> Cost:
        """Return the memory and the least time of a step."""
        seconds = []
        for _ in range(TIMED_STEPS):
            arguments = self._arguments(batch, start)
            began = time.perf_counter()
            jax.block_until_ready(self._compiled.execute(arguments))
            seconds.append(time.perf_counter() - began)
        return Cost(allocated_bytes(self._compiled), min(seconds))


def _drawn(described: Mapping[str, Any], random: np.random.Generator) -> np.ndarray:
    shape, low, high = described["shape"], described["min"], described["max"]
    if described["dtype"].startswith("float"):
        values = np.clip(described["mean"] + described["std"] * random.standard_normal(shape, np.float32), low, high)
    else:
        values = random.integers(int(low), int(high), shape, endpoint=True)
    return np.asarray(values, described["dtype"])


def compare(exported: Mapping[str, Any], steps: Mapping[str, Step]) -> dict[str, Comparison]:
    """Compare the step of each value of ``memory=`` with the plain step."""
    random = np.random.default_rng(0)
    batch, start = ([_drawn(each, random) for each in exported[part]] for part in ("batch", "variables"))
    expected = steps["plain"].update(batch, start)
    # Each group has its own scale, so that large gradients do not hide a wrong moving average or random state.
    groups = defaultdict(list)
    for number, variable in enumerate(exported["variables"]):
        groups[variable["role"], variable["dtype"]].append(number)
    weights = groups["weight", "float32"]
    if not all_finite(expected) or not any(expected[number].any() for number in weights):
        raise ValueError(f"the plain update of {exported['model']} is zero or not finite, so it cannot be compared")

    def error(update: Sequence[np.ndarray]) -> float:
        return max(
            relative_error([update[n] for n in group], [expected[n] for n in group]) for group in groups.values()
        )

    precision = np.dtype(exported["precision"])
    moved = [one_ulp_off(value, precision, random) if n in weights else value for n, value in enumerate(start)]
    rounding = error(steps["plain"].update(batch, moved))
    plain = steps["plain"].cost(batch, start)
    return {
        mode: Comparison(plain, step.cost(batch, start), error(step.update(batch, start)), rounding)
        for mode, step in steps.items()
        if mode != "plain"
    }


def _cells(exported: Mapping[str, Any], mode: str, result: Comparison) -> dict[str, str]:
    plain, ours = result.plain, result.checkpointed
    return {
        "model": exported["model"],
        "batch": exported["size"],
        "`memory=`": mode,
        "plain, MiB": f"{plain.peak_bytes / 2**20:.0f}",
        "enabled, MiB": f"{ours.peak_bytes / 2**20:.0f}",
        "of plain": f"{ours.peak_bytes / plain.peak_bytes:.2f}",
        "plain, ms": f"{plain.step_seconds * 1000:.1f}",
        "time, of plain": f"{ours.step_seconds / plain.step_seconds:.2f}",
        "difference": f"{result.max_gradient_error:.0e}" if result.max_gradient_error else "0",
        "one ulp": f"{result.rounding_error:.0e}",
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, help="files that tools/gpu_export.py wrote")
    models = [json.loads(gzip.decompress(path.read_bytes())) for path in parser.parse_args(argv).files]
    jax.config.update("jax_enable_x64", True)  # Keras keeps its seeds and its step count in 64 bits.
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}", flush=True)
    # Compiling takes most of the time. It ends before the first step is timed.
    with ThreadPoolExecutor() as threads:
        compiling = [
            {mode: threads.submit(Step, program, len(each["batch"])) for mode, program in each["programs"].items()}
            for each in models
        ]
    rows, status = [], 0
    for exported, steps in zip(models, compiling):
        for mode, result in compare(exported, {mode: step.result() for mode, step in steps.items()}).items():
            rows.append(_cells(exported, mode, result))
            verdict = "" if result.agrees else "the update differs from the plain one by more than rounding"
            print(*rows[-1].values(), verdict, sep=" | ", file=sys.stderr)
            status |= not result.agrees
    print(tabulate(rows, "keys", "github", disable_numparse=True))
    return status


if __name__ == "__main__":
    sys.exit(main())
