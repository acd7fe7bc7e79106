"""The networks of ``tools/benchmark_scaling.py``, with calls counted in place of time."""

import cProfile
import pstats

import pytest

from tools import benchmark_scaling


def calls(layers, stage):
    for _, work in benchmark_scaling.works(layers, [stage]):
        profile = cProfile.Profile()
        profile.runcall(work)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("name", benchmark_scaling.NETWORKS)
def test_parsing_takes_linear_work(name):
    make, size = benchmark_scaling.NETWORKS[name]
    assert calls(make(10 * size), "parse") < 11 * calls(make(size), "parse")


@pytest.mark.parametrize(("power", "status"), [(1, 0), (2, 1)])
def test_the_exit_status_tells_linear_from_quadratic(monkeypatch, capsys, power, status):
    monkeypatch.setattr(benchmark_scaling, "works", lambda layers, _: [("parse", lambda: bytes(len(layers) ** power))])
    monkeypatch.setattr(benchmark_scaling, "_in_fork", lambda work: work())
    assert benchmark_scaling.main(["--networks", "chain", "--only", "memory"]) == status
    assert ("ABOVE LINEAR" in capsys.readouterr().out) == bool(status)
