"""`jax.jit` for a task's loss, with the compiler options that make its results reproducible."""

import functools

import jax

# Without this option a GPU autotunes its kernels and sums in any order, so runs do not reproduce.
_COMPILER_OPTIONS = {"xla_gpu_deterministic_ops": True}
if jax.__version_info__ < (0, 8, 2):
    # XNNPACK's matmul caches its weights by address, so it misses a donated step's updates.
    _COMPILER_OPTIONS["xla_cpu_use_xnnpack"] = False

jit_deterministic = functools.partial(jax.jit, compiler_options=_COMPILER_OPTIONS)
