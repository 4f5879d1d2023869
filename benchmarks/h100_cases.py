"""The kinds of program that `make bench-gpu` compiles, and what it reads from each."""

import dataclasses
import os
from typing import Any, NamedTuple

import jax
import optax

from benchmarks import h100, hlo_analysis, memory_usage
from benchmarks.memory_usage import GIB
from benchmarks.models import MODELS, count_parameters
from benchmarks.optimizer_configs import OPTIMIZER_CONFIGS
from benchmarks.optimizer_step import make_optimizer_step
from benchmarks.result_writer import Row
from benchmarks.train_steps import TrainConfig, generate_batch, make_trainer
from examples.llama.devices import MEMORY_FRACTION
from examples.llama.model import LlamaConfig, get_param_shapes

USABLE_BYTES = MEMORY_FRACTION * h100.MEMORY_BYTES
SEQUENCE_LENGTH = 1024
LEAF_SHAPES = {
    "matrix": (4096, 11_008),
    "embedding": (128_256, 4096),
    "odd": (7, 331, 10_009),
    "flat": (1_000_000_004,),
}


class TrainStepCase(NamedTuple):
    """A whole training step. Each microbatch has one sequence per device."""

    model: str
    config: TrainConfig
    device_count: int = 1
    microbatch_count: int = 1

    def measure(self) -> Row:
        return _measure_train_step(self, MODELS[self.model])


class InitCase(NamedTuple):
    """The optimizer's `init`, with the weights on the device."""

    model: str
    config: TrainConfig

    def measure(self) -> Row:
        program = h100.compile_init(make_trainer(self.config, MODELS[self.model]))
        return {
            "device_gib": memory_usage.get_planned_device_bytes(program) / GIB,
            "host_gib": memory_usage.get_planned_host_bytes(program) / GIB,
        }


class DepthScalingCase(NamedTuple):
    """A training step, and the growth of its program from half of the model's depth."""

    case: TrainStepCase

    def measure(self) -> Row:
        model = MODELS[self.case.model]
        half_model = dataclasses.replace(model, num_hidden_layers=model.num_hidden_layers // 2)
        row, half_row = self.case.measure(), _measure_train_step(self.case, half_model)
        return row | {"growth": row["hlo_instruction_count"] / half_row["hlo_instruction_count"]}


class OptimizerStepCase(NamedTuple):
    """The optimizer step alone, on a leaf of `LEAF_SHAPES` or an unrolled model of `MODELS`."""

    tree: str
    optimizer: str
    chain: str = "none"

    def measure(self) -> Row:
        tx = OPTIMIZER_CONFIGS[self.optimizer].build(self.chain)
        params = self._get_abstract_params()
        state = jax.eval_shape(tx.init, params)
        start_seconds = _get_cpu_seconds()
        program, ptx = h100.compile_optimizer_step(make_optimizer_step(tx), params, state)
        compile_seconds = _get_cpu_seconds() - start_seconds
        traffic = hlo_analysis.get_kernel_traffic(program.as_text() or "")
        size = optax.tree.size(params)
        return {
            "traffic_per_parameter": sum(traffic) / size,
            "temporaries_per_parameter": memory_usage.get_temporary_bytes(program) / size,
            "kernel_count": len(traffic),
            "instructions_per_element": h100.count_instructions_per_element(ptx),
            "compile_cpu_seconds": compile_seconds,
        }

    def _get_abstract_params(self) -> Any:
        if self.tree in LEAF_SHAPES:
            dtype = OPTIMIZER_CONFIGS[self.optimizer].param_dtype
            return jax.ShapeDtypeStruct(LEAF_SHAPES[self.tree], dtype)
        trainer = make_trainer(TrainConfig("unrolled", self.optimizer), MODELS[self.tree])
        return jax.eval_shape(trainer.init_params)


def _measure_train_step(case: TrainStepCase, model: LlamaConfig) -> Row:
    batch_shape = case.microbatch_count, case.device_count, SEQUENCE_LENGTH
    batch = jax.eval_shape(lambda: generate_batch(model, batch_shape))
    program = h100.compile_train_step(make_trainer(case.config, model), batch, case.device_count)
    device_bytes, hlo = memory_usage.get_planned_device_bytes(program), program.as_text() or ""
    stack_shapes = [
        (*shape[:2], shape[2] // case.device_count)
        for shape in get_param_shapes(model)[1].values()
        if len(shape) == 3
    ]
    return {
        "device_count": case.device_count,
        "token_count": batch.inputs.size,
        "device_gib": device_bytes / GIB,
        "host_gib": memory_usage.get_planned_host_bytes(program) / GIB,
        "bytes_per_parameter": device_bytes * case.device_count / count_parameters(model),
        "fits": device_bytes <= USABLE_BYTES,
        "stack_copy_count": hlo_analysis.count_copies_in_loops(hlo, stack_shapes),
        "hlo_instruction_count": hlo_analysis.count_instructions(hlo),
    }


def _get_cpu_seconds() -> float:
    """Returns the CPU time of this process and of its children, which include `ptxas`."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system
