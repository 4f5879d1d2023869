"""Times the fused training step, with and without clipping and offload, beside float32 AdamW's."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from benchmarks.hardware import Workload
from benchmarks.memory_usage import GIB, get_planned_device_bytes
from benchmarks.models import count_parameters
from benchmarks.optimizer_configs import BASELINE
from benchmarks.result_writer import Row
from benchmarks.subprocesses import report_failure
from benchmarks.timing import Runner, compare_runners, make_runner
from benchmarks.train_steps import (
    TrainConfig,
    Trainer,
    compile_trainer,
    generate_batch,
    make_trainer,
)
from examples.llama.model import Batch

TRAIN_CONFIGS = {
    BASELINE: TrainConfig("ordinary", BASELINE, "none"),
    "ordinary_clipped": TrainConfig("ordinary"),
    "fused": TrainConfig("fused", chain="none"),
    "fused_clipped": TrainConfig("fused"),
    "fused_offloaded": TrainConfig("fused", chain="none", offload_state=True),
    "fused_clipped_offloaded": TrainConfig("fused", offload_state=True),
}
# Whole steps are long, and vary less than the optimizer step alone.
MAX_ROUND_COUNT = 5


def time_train_steps(workload: Workload) -> Iterator[Row]:
    model = workload.timed_model
    trainers = {name: make_trainer(config, model) for name, config in TRAIN_CONFIGS.items()}
    batches = [
        generate_batch(model, (1, sequence_count, workload.sequence_length))
        for sequence_count in workload.sequence_counts
    ]
    with ThreadPoolExecutor() as executor:  # XLA releases the GIL while it compiles.
        programs_by_batch = [
            {name: executor.submit(compile_trainer, trainers[name], batch) for name in trainers}
            for batch in batches
        ]
    for batch, programs in zip(batches, programs_by_batch, strict=True):
        label = {
            "layer_count": model.num_hidden_layers,
            "width": model.hidden_size,
            "parameter_count": count_parameters(model),
            "token_count": batch.inputs.size,
        }
        round_count = min(workload.round_count, MAX_ROUND_COUNT)
        for row in time_programs(trainers, programs, batch, round_count):
            yield label | row


def time_programs(
    trainers: dict[str, Trainer],
    programs: dict[str, Future[jax.stages.Compiled]],
    batch: Batch,
    round_count: int,
) -> Iterator[Row]:
    def start_runner(name: str) -> Runner:
        program, params = programs[name].result(), trainers[name].init_params()
        runner = make_runner(program, params, trainers[name].init_state(params), batch)
        runner(1)
        return runner

    runners = {}
    for name in trainers:
        try:
            runners[name] = start_runner(name)
        except Exception as error:  # The other configurations are still timed.
            yield {"name": name} | report_failure(error)
    for row in compare_runners(runners, round_count):
        yield row | {
            "tokens_per_second": batch.inputs.size / row["seconds"],
            "planned_gib": get_planned_device_bytes(programs[row["name"]].result()) / GIB,
        }
