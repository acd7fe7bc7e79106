"""Peaks for tests, which must be marked ``allocator`` so that they run in a fresh process."""

from gradcheckpoint import measure


def peak_of(step, repeats=1):
    return measure.peak_bytes(step, device="CPU:0", repeats=repeats)
