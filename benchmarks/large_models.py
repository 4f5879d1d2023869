"""Trains a large model with random weights for a few steps of the fine-tuning example."""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import jax

from benchmarks import memory_usage
from benchmarks.hardware import Workload
from benchmarks.memory_usage import GIB
from benchmarks.models import count_parameters
from benchmarks.result_writer import Row
from benchmarks.train_steps import TrainConfig, compile_trainer, generate_batch, make_trainer

STEP_COUNT = 4
_BFLOAT16_BYTES = 2
_STATE_BYTES_PER_PARAMETER = 3


class LargeRun(NamedTuple):
    model: str
    config: TrainConfig = TrainConfig("example")
    microbatch_count: int = 1  # Each microbatch is one sequence.


LARGE_RUNS = {
    "0.9B": LargeRun("0.9B"),
    "8B": LargeRun("8B"),
    "14.8B": LargeRun("14.8B"),
    "14.8B-microbatches": LargeRun("14.8B", TrainConfig("example", offload_layer_inputs=True), 32),
    "32.8B-offload": LargeRun(
        "32.8B", TrainConfig("example", offload_state=True, offload_layer_inputs=True), 16
    ),
}


def find_skip_reason(run: LargeRun, workload: Workload, host_bytes: int) -> str | None:
    """Returns why the weights, state and layer inputs of `run` do not fit, or None if they do."""
    model = workload.large_models[run.model]
    parameter_count = count_parameters(model)
    token_count = run.microbatch_count * workload.sequence_length
    layer_input_size = model.num_hidden_layers * token_count * model.hidden_size
    required = {"device": _BFLOAT16_BYTES * parameter_count, "host": 0}
    for byte_count, is_offloaded in (
        (_STATE_BYTES_PER_PARAMETER * parameter_count, run.config.offload_state),
        (_BFLOAT16_BYTES * layer_input_size, run.config.offload_layer_inputs),
    ):
        required["host" if is_offloaded else "device"] += byte_count
    for memory, limit in (("device", workload.device_bytes), ("host", host_bytes)):
        if required[memory] > limit:
            return (
                f"it needs at least {required[memory] / GIB:.1f} GiB of {memory} memory, "
                f"and the limit is {limit / GIB:.1f} GiB"
            )
    return None


def train_large_model(run: LargeRun, workload: Workload) -> Iterator[Row]:
    """Yields the plan, a row for each step on one repeated batch, and the measurements."""
    model = workload.large_models[run.model]
    trainer = make_trainer(run.config, model)
    batch = generate_batch(model, (run.microbatch_count, 1, workload.sequence_length))
    start_time = time.perf_counter()
    program = compile_trainer(trainer, batch)
    yield {
        "parameter_count": count_parameters(model),
        "token_count": batch.inputs.size,
        "attention": model.attention_implementation,
        "compile_seconds": time.perf_counter() - start_time,
        "planned_gib": memory_usage.get_planned_device_bytes(program) / GIB,
        "planned_host_gib": memory_usage.get_planned_host_bytes(program) / GIB,
    }

    start_time = time.perf_counter()
    params = jax.block_until_ready(trainer.init_params())
    state = jax.block_until_ready(trainer.init_state(params))
    yield {
        "init_seconds": time.perf_counter() - start_time,
        "peak_after_init_gib": memory_usage.get_peak_device_bytes() / GIB,
    }

    losses, seconds = [], []
    for step in range(STEP_COUNT):
        start_time = time.perf_counter()
        params, state, metrics = jax.block_until_ready(program(params, state, batch))
        seconds.append(time.perf_counter() - start_time)
        losses.append(float(metrics.loss))
        yield {"step": step, "loss": losses[-1], "seconds": seconds[-1]}
    timed_seconds = seconds[1:]  # The first step allocates.
    yield {
        "peak_gib": memory_usage.get_peak_device_bytes() / GIB,
        "peak_host_gib": memory_usage.get_peak_resident_bytes() / GIB,
        "tokens_per_second": len(timed_seconds) * batch.inputs.size / sum(timed_seconds),
        "passed": all(map(math.isfinite, losses)) and losses[-1] < losses[0],
    }
