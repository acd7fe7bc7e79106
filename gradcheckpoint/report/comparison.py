"""What a plain and a checkpointed training step cost, and whether their gradients agree."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# A copy may round differently from its original, which can also tip a ReLU. A wrong mask or weight is far larger.
_TOLERANCE = 1e-3
# The effect of rounding is known from a single sample, and a second sample can be a few times larger.
_ROUNDING_MARGIN = 4


@dataclass(frozen=True)
class Cost:
    peak_bytes: int
    step_seconds: float  # NaN if the step was not timed.


@dataclass(frozen=True)
class Comparison:
    plain: Cost
    checkpointed: Cost
    max_gradient_error: float  # Relative to the largest entry of the plain gradients; infinite if ours are not finite.
    rounding_error: float = 0.0  # The same figure for a plain step whose input is one ulp off, if that was measured.

    @property
    def tolerance(self) -> float:
        """The largest ``max_gradient_error`` that rounding explains."""
        return max(_TOLERANCE, _ROUNDING_MARGIN * self.rounding_error)

    @property
    def agrees(self) -> bool:
        return self.max_gradient_error <= self.tolerance


def all_finite(arrays: Sequence[np.ndarray]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


def relative_error(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The largest difference, as a share of the largest expected entry. It is infinite if ``actual`` is not finite."""
    if not all_finite(actual):
        return math.inf
    difference = max(float(np.abs(ours - theirs).max(initial=0)) for ours, theirs in zip(actual, expected))
    largest = max(float(np.abs(array).max(initial=0)) for array in expected)
    return difference / (largest or 1.0)


def one_ulp_off(values: np.ndarray, precision: np.dtype, random: np.random.Generator) -> np.ndarray:
    """Move each value but zero up or down by one unit in the last place, of ``precision`` if that is the coarser."""
    # A change that is finer than the layers' dtype would be rounded away when they cast their input.
    dtype = min(values.dtype, precision, key=lambda option: option.itemsize)
    directions = np.where(random.random(values.shape, np.float32) < 0.5, -np.inf, np.inf).astype(dtype)
    return np.where(values == 0, values, np.nextafter(values.astype(dtype), directions).astype(values.dtype))
