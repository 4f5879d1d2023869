"""Compiles programs for H100s on a machine with no GPU."""

import re
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.optimizer_step import OptimizerStep, jit_with_donation
from benchmarks.train_steps import Trainer
from examples.llama.compilation import get_abstract_state
from examples.llama.model import Batch

MEMORY_BYTES = 84_929_347_584
# An H100 SXM with 80 GB, as XLA describes a device.
_DEVICE_INFO = {
    "cuda_compute_capability": "{ major: 9 }",
    "device_memory_size": MEMORY_BYTES,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "clock_rate_ghz": 1.98,
    "core_count": 132,
    "fpus_per_core": 128,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
_TARGET_CONFIG = f"""
    platform_name: "CUDA"
    device_description_str: "NVIDIA H100 80GB HBM3"
    runtime_version {{ major: 13 }}
    dnn_version_info {{ major: 9 minor: 12 }}
    gpu_device_info {{ {" ".join(f"{key}: {value}" for key, value in _DEVICE_INFO.items())} }}
"""
# Autotuning would need the device.
_COMPILER_OPTIONS: dict[str, Any] = {"xla_gpu_autotune_level": 0}
_AXIS_NAME = "devices"
_PINNED_HOST = "pinned_host"
ELEMENTS_PER_THREAD = 4


def compile_train_step(trainer: Trainer, batch: Batch, device_count: int) -> jax.stages.Compiled:
    """Compiles with FSDP: the sequences and the last axis of each matrix are sharded."""
    mesh = _make_mesh(device_count)
    params = jax.eval_shape(trainer.init_params)
    params, state = _shard_tree((params, get_abstract_state(trainer.init_state, params)), mesh)
    batch_sharding = NamedSharding(mesh, PartitionSpec(None, _AXIS_NAME))
    batch = jax.tree.map(lambda leaf: leaf.update(sharding=batch_sharding), batch)
    out_shardings = *jax.tree.map(lambda leaf: leaf.sharding, (params, state)), None
    options = {"out_shardings": out_shardings} if device_count > 1 else {}
    lowered = jit_with_donation(trainer.step, **options).lower(params, state, batch)
    return lowered.compile(_COMPILER_OPTIONS)


def compile_init(trainer: Trainer) -> jax.stages.Compiled:
    """Compiles the optimizer's `init` for one device."""
    params = _shard_tree(jax.eval_shape(trainer.init_params), _make_mesh(1))
    # `keep_unused`, since all weights are on the device whether or not `init` reads them.
    return jax.jit(trainer.init_state, keep_unused=True).lower(params).compile(_COMPILER_OPTIONS)


def compile_optimizer_step(
    step: OptimizerStep, params: optax.Params, state: optax.OptState
) -> tuple[jax.stages.Compiled, str]:
    """Returns the program for one device, and its PTX."""
    params, state = _shard_tree((params, state), _make_mesh(1))
    lowered = jit_with_donation(step).lower(params, state, params)
    with tempfile.TemporaryDirectory() as directory:
        dump_options = {"xla_dump_to": directory, "xla_dump_emitter_re": ".*"}
        program = lowered.compile(_COMPILER_OPTIONS | dump_options)
        return program, "".join(path.read_text() for path in Path(directory).glob("*.ptx"))


def count_instructions_per_element(ptx: str) -> float | None:
    """Counts the PTX instructions of the longest vectorized kernel, or returns None without one.

    XLA does not vectorize a leaf whose size is not a multiple of `ELEMENTS_PER_THREAD`.
    """
    kernels = [kernel for kernel in ptx.split(".entry ")[1:] if "st.global.v" in kernel]
    counts = (len(re.findall(r"^\t[a-z@].*;$", kernel, re.M)) for kernel in kernels)
    return max((count / ELEMENTS_PER_THREAD for count in counts), default=None)


def _make_mesh(device_count: int) -> Mesh:
    topology = topologies.get_topology_desc(
        platform="cuda", topology=f"1x1x{device_count}", target_config=_TARGET_CONFIG
    )
    return Mesh(np.array(topology.devices), (_AXIS_NAME,))


def _shard_tree(tree: Any, mesh: Mesh) -> Any:
    def shard_leaf(leaf: jax.ShapeDtypeStruct) -> Any:
        axes = [*[None] * (leaf.ndim - 1), _AXIS_NAME] if leaf.ndim > 1 else []
        spec = PartitionSpec(*axes)
        if leaf.sharding and leaf.sharding.memory_kind == _PINNED_HOST:
            # A compile-only device has no memory kinds, but an abstract mesh accepts any.
            sharding = NamedSharding(mesh.abstract_mesh, spec, memory_kind=_PINNED_HOST)
            return leaf.update(sharding=sharding)
        return leaf.update(sharding=NamedSharding(mesh, spec))

    return jax.tree.map(shard_leaf, tree)
