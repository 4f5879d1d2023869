"""Functions that a spawned subprocess unpickles, and so imports by this module's name.

A test module's name starts with `tests`, which IPython 7 shadows with a package of its own.
"""

import os
import signal

import jax
import numpy as np

from benchmarks.memory_usage import get_peak_resident_bytes


def raise_resource_exhausted():
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def raise_value_error():
    raise ValueError


def yield_row_then_call(fail):
    yield {"planned": 1}
    fail()


def measure_peak_after_allocating(byte_count):
    np.ones(byte_count, np.uint8)
    yield get_peak_resident_bytes()
