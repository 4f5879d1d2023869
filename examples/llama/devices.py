"""Chooses the settings that depend on the device."""

import os
from typing import Literal

import jax

from examples.llama.errors import FinetuneError

MEMORY_FRACTION = 0.95
HOST_LIMIT_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
_UNPINNED_HOST_GIB = 16  # For the operating system, Python, and one part of a checkpoint.


def configure_gpu_memory(*, is_offloading: bool) -> None:
    """Raises JAX's memory limits, unless the user has set them. Call it before JAX computes."""
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX rejects both names together.
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(MEMORY_FRACTION))
    if is_offloading:
        # XLA pins at most 64 GiB by default. Its pool doubles, so a larger limit must still fit.
        host_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**30
        limit_gib = max(host_gib - _UNPINNED_HOST_GIB, host_gib // 2)
        os.environ.setdefault(HOST_LIMIT_VARIABLE, str(limit_gib))


def select_compute_dtype(device: jax.Device) -> str:
    """Returns float32 on a CPU, which emulates bfloat16 matmuls, and bfloat16 elsewhere."""
    return "float32" if device.platform == "cpu" else "bfloat16"


def select_attention(
    device: jax.Device, compute_dtype: str, head_dim: int, requested: str | None = None
) -> Literal["cudnn", "xla"]:
    """Returns the requested implementation, or by default cuDNN's wherever it is supported."""
    is_supported = (
        "cuda" in device.client.platform_version
        and float(device.compute_capability) >= 8
        and compute_dtype == "bfloat16"
        and head_dim in range(8, 129, 8)
    )
    if requested == "cudnn" and not is_supported:
        raise FinetuneError(
            f"--attention cudnn got the device {device.device_kind}, {compute_dtype} and head_dim "
            f"{head_dim}; expected an NVIDIA GPU of compute capability 8.0 or later, bfloat16, "
            "and a multiple of 8 up to 128."
        )
    return "cudnn" if is_supported and requested != "xla" else "xla"
