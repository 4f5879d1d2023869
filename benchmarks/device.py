"""Checks and times the library on the device that JAX finds. It needs only JAX and Optax.

A failed check or a crash fails the command, after all other parts have run. Running out of memory
is recorded as a result.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import jax

from benchmarks import accuracy, hardware, optimizer_timing, peers, train_timing
from benchmarks.large_models import LARGE_RUNS, find_skip_reason, train_large_model
from benchmarks.memory_usage import GIB
from benchmarks.result_writer import RESULTS_DIRECTORY, Row, write_rows
from benchmarks.subprocesses import CRASHED, run_in_subprocess
from examples.llama.devices import HOST_LIMIT_VARIABLE, configure_gpu_memory

_TIMED_PARTS = {
    "step": optimizer_timing.time_all_trees,
    "training": train_timing.time_train_steps,
    "unjitted": optimizer_timing.time_unjitted_steps,
}
PARTS = ("accuracy", *_TIMED_PARTS, *LARGE_RUNS)
DEFAULT_PARTS = ("accuracy", "step", "training", *LARGE_RUNS)
# With --small, all large models are the same tiny one, and the last run uses every option.
SMALL_DEFAULT_PARTS = ("accuracy", "step", "training", "32.8B-offload")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="default: all but unjitted")
    parser.add_argument("--small", action="store_true", help="a smoke test at tiny sizes")
    parser.add_argument("--out", type=Path, help="default: experiments/results/benchmarks")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        configure_subprocesses(cache_directory=Path(temporary_directory, "compilation_cache"))
        (device,) = run_in_subprocess(hardware.describe_device)
        if "failure" in device:
            sys.exit(
                "JAX could not open a device. Check that no other process or notebook uses it."
            )
        workload = hardware.SMALL_WORKLOAD if args.small else device["workload"]
        default_directory = Path(temporary_directory) if args.small else RESULTS_DIRECTORY
        output_directory = (args.out or default_directory) / device["directory_name"]
        errors = []
        for part in args.parts or (SMALL_DEFAULT_PARTS if args.small else DEFAULT_PARTS):
            print(f"\n{device['description']}: {part}", flush=True)
            path = output_directory / f"{part}.json"
            rows = write_rows(path, run_part(part, workload), device["description"], peers.PACKAGES)
            errors += [f"Part {part} failed: {row}" for row in rows if is_error(row)]
    sys.exit("\n".join(errors) or None)


def run_part(part: str, workload: hardware.Workload) -> Iterable[Row]:
    # A pool that grows is fragmented, but PyTorch's optimizers need memory outside JAX's pool.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false" if part == "step" else "true"
    if part == "accuracy":
        return run_in_subprocess(accuracy.run_checks)
    if part in _TIMED_PARTS:
        return run_in_subprocess(_TIMED_PARTS[part], workload)
    host_bytes = int(os.environ[HOST_LIMIT_VARIABLE]) * GIB
    if reason := find_skip_reason(LARGE_RUNS[part], workload, host_bytes):
        print(f"Skipped: {reason}.", flush=True)
        return []
    return run_in_subprocess(train_large_model, LARGE_RUNS[part], workload)


def is_error(row: Row) -> bool:
    return row.get("failure") == CRASHED or not row.get("passed", True)


def configure_subprocesses(cache_directory: Path) -> None:
    # Subprocesses do not inherit this option. It keeps this process from opening the device.
    jax.config.update("jax_platforms", "cpu")
    configure_gpu_memory(is_offloading=True)
    # Later subprocesses reuse the kernels that earlier ones autotuned.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache_directory)


if __name__ == "__main__":
    main()
