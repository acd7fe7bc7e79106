import importlib
import importlib.util
import sys
from pathlib import Path

import pytest


def import_example(name, needs=None):
    """Import ``examples/<name>.py`` as running it would, or skip the caller if the package ``needs`` is missing."""
    if needs and importlib.util.find_spec(needs) is None:  # The example must be the first to import the package.
        pytest.importorskip(needs)
    folder = str(Path(__file__).resolve().parents[1] / "examples")
    sys.path.append(folder)
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(folder)
