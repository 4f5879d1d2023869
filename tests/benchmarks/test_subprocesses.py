"""A measurement in a subprocess keeps its rows, classifies its failure, and has its own peak."""

import sys

import pytest
from subprocess_targets import (
    kill_process,
    measure_peak_after_allocating,
    raise_resource_exhausted,
    raise_value_error,
    yield_row_then_call,
)

from benchmarks.memory_usage import MIB
from benchmarks.subprocesses import run_in_subprocess


@pytest.mark.parametrize(
    ("fail", "expected"),
    [
        (raise_resource_exhausted, "out of memory"),
        (kill_process, "out of memory"),
        (raise_value_error, "crashed"),
    ],
)
def test_failure_row_follows_completed_rows(fail, expected):
    rows = list(run_in_subprocess(yield_row_then_call, fail))
    assert rows == [{"planned": 1}, {"failure": expected}]


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_peak_memory_is_per_subprocess():
    byte_count = 256 * MIB
    (large_peak,) = run_in_subprocess(measure_peak_after_allocating, byte_count)
    (small_peak,) = run_in_subprocess(measure_peak_after_allocating, 0)
    assert large_peak - small_peak == pytest.approx(byte_count, rel=0.3)
