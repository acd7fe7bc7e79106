"""The parts of ``tools/benchmark.py``. ``registry.py`` lists the models and the suites."""
