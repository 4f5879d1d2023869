"""Describes the device that JAX finds, and sizes the benchmarks for it."""

import dataclasses
import os
import platform
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax

from benchmarks.memory_usage import GIB
from benchmarks.models import MODELS, count_parameters, make_config
from benchmarks.result_writer import Row
from examples.llama.model import LlamaConfig

# The compared configurations are on the device at the same time. These are their bytes per
# parameter in total, with headroom for gradients and activations.
_OPTIMIZER_TIMING_BYTES_PER_PARAMETER = 256
_TRAIN_TIMING_BYTES_PER_PARAMETER = 48
_MAX_TREE_PARAMETER_COUNT = 2**28
_LARGE_DEVICE_BYTES = 32 * GIB
# XLA compiles a scan over one layer without a loop.
_MIN_LAYER_COUNT = 2
# An older NVIDIA GPU, such as a T4, cannot compile attention in bfloat16.
_MIN_BFLOAT16_COMPUTE_CAPABILITY = 8.0


class Workload(NamedTuple):
    parameter_count: int  # Of a tree of large leaves.
    small_leaf_count: int
    round_count: int
    timed_model: LlamaConfig
    sequence_length: int
    sequence_counts: tuple[int, ...]  # The batch sizes at which `timed_model` is timed.
    large_models: dict[str, LlamaConfig]
    device_bytes: int  # A large model whose weights and state exceed this is skipped.


def _with_float32_compute(model: LlamaConfig) -> LlamaConfig:
    return dataclasses.replace(model, compute_dtype="float32")


CPU_WORKLOAD = Workload(
    parameter_count=2**24,
    small_leaf_count=100,
    round_count=11,
    timed_model=_with_float32_compute(make_config(24, 512, 1280, 1024, kv_head_count=4)),
    sequence_length=128,
    sequence_counts=(1,),
    large_models=MODELS,
    device_bytes=0,  # One step of the smallest would take minutes.
)
_TINY_MODEL = _with_float32_compute(make_config(2, 128, 128, 64, kv_head_count=1))
SMALL_WORKLOAD = Workload(
    parameter_count=2**17,
    small_leaf_count=2,
    round_count=2,
    timed_model=_TINY_MODEL,
    sequence_length=8,
    sequence_counts=(1,),
    large_models=dict.fromkeys(MODELS, _TINY_MODEL),
    device_bytes=GIB,
)


def describe_device() -> Iterator[Row]:
    """Yields one row about the first device. It opens the device, so run it in a subprocess."""
    device = jax.devices()[0]
    if device.platform == "cpu":
        description = f"CPU, {os.cpu_count()} {platform.machine()} cores"
        workload = CPU_WORKLOAD
    else:
        description = device.device_kind
        is_nvidia = "cuda" in device.client.platform_version.lower()
        compute_capability = float(device.compute_capability) if is_nvidia else None
        workload = make_workload(device.memory_stats()["bytes_limit"], compute_capability)
    directory_name = re.sub(r"\W+", "-", device.device_kind.lower())
    yield {"description": description, "directory_name": directory_name, "workload": workload}


def make_workload(device_bytes: int, compute_capability: float | None) -> Workload:
    """Returns the workload of an accelerator. Only an NVIDIA GPU has a `compute_capability`."""

    def adapt_model(model: LlamaConfig) -> LlamaConfig:
        if compute_capability is None:
            return model
        if compute_capability < _MIN_BFLOAT16_COMPUTE_CAPABILITY:
            return _with_float32_compute(model)
        return dataclasses.replace(model, attention_implementation="cudnn")

    parameter_count = device_bytes // _OPTIMIZER_TIMING_BYTES_PER_PARAMETER
    return CPU_WORKLOAD._replace(
        parameter_count=min(parameter_count, _MAX_TREE_PARAMETER_COUNT),
        timed_model=adapt_model(_choose_timed_model(device_bytes)),
        sequence_length=1024,
        sequence_counts=(1, 16),
        large_models={name: adapt_model(model) for name, model in MODELS.items()},
        device_bytes=device_bytes,
    )


def _choose_timed_model(device_bytes: int) -> LlamaConfig:
    """Returns as many layers as fit. A small vocabulary keeps the layers' usual share of time."""
    base_model = MODELS["8B" if device_bytes > _LARGE_DEVICE_BYTES else "0.9B"]

    def with_layer_count(layer_count: int) -> LlamaConfig:
        vocab_size = MODELS["0.9B"].vocab_size
        return dataclasses.replace(base_model, num_hidden_layers=layer_count, vocab_size=vocab_size)

    outer_size = count_parameters(with_layer_count(0))
    layer_size = count_parameters(with_layer_count(1)) - outer_size
    layer_count = (device_bytes // _TRAIN_TIMING_BYTES_PER_PARAMETER - outer_size) // layer_size
    return with_layer_count(max(layer_count, _MIN_LAYER_COUNT))
