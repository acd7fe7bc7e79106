"""The networks of ``tools/benchmarks/scaling.py``, with calls counted in place of time."""

import cProfile
import pstats

import pytest

from tools.benchmarks import scaling, targets
from tools.benchmarks.ruler import Settings


def calls(layers, stage):
    for _, work in scaling.works(layers, [stage]):
        profile = cProfile.Profile()
        profile.runcall(work)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("name", scaling.NETWORKS)
def test_parsing_takes_linear_work(name):
    make, size = scaling.NETWORKS[name]
    assert calls(make(10 * size), "parse") < 11 * calls(make(size), "parse")


@pytest.mark.parametrize("power", [1, 2])
def test_the_target_tells_linear_from_quadratic(monkeypatch, power):
    monkeypatch.setattr(scaling, "works", lambda layers, _: [("parse", lambda: bytes(len(layers) ** power))])
    monkeypatch.setattr(scaling, "_in_fork", lambda work: work())
    (row,) = scaling.measure(scaling.network("chain", False), "memory", Settings())
    (check,) = targets.checks([{"suite": "scaling", "model": "chain", "variant": "memory", **row}])
    assert check.is_required and check.met == (power == 1)
