"""Keras picks its backend on import, and bert4keras3 patches Keras, so each backend has a process of its own."""

import importlib.metadata
import os
import pathlib
import subprocess
import sys

import pytest

from tests.dependencies import needs

if int(importlib.metadata.version("keras").partition(".")[0]) < 3:
    pytest.skip("needs Keras 3", allow_module_level=True)

TESTS = pathlib.Path(__file__).parent

# A None in sys.modules makes the import fail, as it would where TensorFlow is not installed.
WITHOUT_TENSORFLOW = "import sys, pytest; sys.modules['tensorflow'] = None; sys.exit(pytest.main(sys.argv[1:]))"


@pytest.mark.parametrize("backend", [pytest.param(name, marks=needs(name)) for name in ("tensorflow", "jax", "torch")])
def test_backend(backend):
    start = ["-m", "pytest"] if backend == "tensorflow" else ["-c", WITHOUT_TENSORFLOW]
    result = subprocess.run(
        [sys.executable, *start, "-q", str(TESTS / "keras_recompute_cases.py")],
        cwd=TESTS.parent,
        env={**os.environ, "KERAS_BACKEND": backend, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
