"""Measures a CPU's peak memory in training steps, and in compiling a step for many leaves."""

import os
import sys
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import optax

from benchmarks import hardware, memory_usage
from benchmarks.memory_usage import MIB
from benchmarks.optimizer_configs import BASELINE, OPTIMIZER_CONFIGS
from benchmarks.optimizer_step import jit_with_donation, make_optimizer_step
from benchmarks.optimizer_timing import make_small_shapes
from benchmarks.result_writer import RESULTS_DIRECTORY, Row, write_rows
from benchmarks.subprocesses import CRASHED, run_in_subprocess
from benchmarks.timing import make_runner
from benchmarks.train_steps import compile_trainer, generate_batch, make_trainer
from benchmarks.train_timing import TRAIN_CONFIGS
from hadam_optax.demo.tasks import gpt2

SEQUENCE_COUNT = 2
STEP_COUNT = 2
LEAF_COUNT = 200


def measure_unrolled_model(name: str) -> Iterator[Row]:
    """Trains distilgpt2, whose layers are unrolled, with `OPTIMIZER_CONFIGS[name]`."""
    config = OPTIMIZER_CONFIGS[name]
    tx = config.build()

    def step(
        params: optax.Params, state: optax.OptState, batch: jax.Array
    ) -> tuple[optax.Params, optax.OptState]:
        grads = jax.grad(lambda params: gpt2.loss(params, batch).mean())(params)
        return make_optimizer_step(tx)(params, state, grads)

    # The values do not affect memory, and loading the pretrained ones has a peak of its own.
    shapes = gpt2.shapes()
    params = {path: jnp.full(shape, 0.01, config.param_dtype) for path, shape in shapes.items()}
    state = tx.init(params)
    batch = jnp.zeros((SEQUENCE_COUNT, gpt2.CONTEXT_LENGTH + 1), jnp.int32)
    program = jit_with_donation(step).lower(params, state, batch).compile()
    make_runner(program, params, state, batch)(STEP_COUNT)
    yield _get_planned_and_peak_memory(program)


def measure_scanned_model(name: str) -> Iterator[Row]:
    """Trains the Llama that `make bench-device` times on a CPU, with `TRAIN_CONFIGS[name]`."""
    workload = hardware.CPU_WORKLOAD
    trainer = make_trainer(TRAIN_CONFIGS[name], workload.timed_model)
    batch = generate_batch(workload.timed_model, (1, 1, workload.sequence_length))
    program, params = compile_trainer(trainer, batch), trainer.init_params()
    make_runner(program, params, trainer.init_state(params), batch)(STEP_COUNT)
    yield _get_planned_and_peak_memory(program)


def measure_compilation(name: str) -> Iterator[Row]:
    config = OPTIMIZER_CONFIGS[name]
    tx = config.build()
    shapes = make_small_shapes(LEAF_COUNT)
    params = [jax.ShapeDtypeStruct(shape, config.param_dtype) for shape in shapes]
    state = jax.eval_shape(tx.init, params)
    start_time = time.perf_counter()
    jit_with_donation(make_optimizer_step(tx)).lower(params, state, params).compile()
    yield {
        "leaf_count": LEAF_COUNT,
        "seconds": time.perf_counter() - start_time,
        "peak_mib": memory_usage.get_peak_resident_bytes() / MIB,
    }


def _get_planned_and_peak_memory(program: jax.stages.Compiled) -> Row:
    return {
        "planned_mib": memory_usage.get_planned_device_bytes(program) / MIB,
        "temporaries_mib": memory_usage.get_temporary_bytes(program) / MIB,
        "peak_mib": memory_usage.get_peak_resident_bytes() / MIB,
    }


CASES = {
    "unrolled": (measure_unrolled_model, (BASELINE, "quantized_state", "master_weights")),
    "scanned": (measure_scanned_model, (BASELINE, "ordinary_clipped", "fused_clipped")),
    "compilation": (measure_compilation, (BASELINE, "hadamw", "quantized_state", "master_weights")),
}


def main() -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"
    (cpu,) = run_in_subprocess(hardware.describe_device)
    rows = (
        {"case": case, "name": name} | row
        for case, (measure, names) in CASES.items()
        for name in names
        for row in run_in_subprocess(measure, name)
    )
    path = RESULTS_DIRECTORY / cpu["directory_name"] / "memory.json"
    sys.exit(
        any(row.get("failure") == CRASHED for row in write_rows(path, rows, cpu["description"]))
    )


if __name__ == "__main__":
    main()
