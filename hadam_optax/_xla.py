"""Workarounds that control how XLA compiles an update. No function here changes a result."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from numpy.typing import NDArray

from hadam_optax._numerics import hash_rng
from hadam_optax._sharding import get_varying_axes

_MAX_TABLE_SIZE = 2**19  # Larger than any vocabulary, and only 2 MB of constants.


def insert_fusion_barrier[T](values: T) -> T:
    """Returns `values` unchanged, behind a fusion barrier on CPU.

    Without it, XLA recomputes them in each fusion that reads them, or allocates float32 temporaries
    to avoid that. On a GPU or TPU, a leaf's update is fastest as a single fusion.
    """
    result: T = lax.platform_dependent(values, cpu=_insert_barriers, default=lambda values: values)
    return result


def _insert_barriers[T](values: T) -> T:
    """Under `shard_map`, a barrier of JAX 0.7 makes all of its operands vary over the same axes."""
    leaves, structure = jax.tree.flatten(values)
    groups: dict[frozenset[str], dict[int, jax.Array]] = {}
    for index, leaf in enumerate(leaves):
        groups.setdefault(get_varying_axes(leaf), {})[index] = leaf
    results = collections.ChainMap(*map(lax.optimization_barrier, groups.values()))
    result: T = jax.tree.unflatten(structure, [results[index] for index in range(len(leaves))])
    return result


def hash_indices(array: jax.Array) -> jax.Array:
    """Returns `1 + sum((index[axis] + 1) * stride[axis])` at each index of `array`, on any mesh."""
    if array.ndim == 0:
        return jnp.ones([], jnp.uint32)
    index_hashes = jnp.zeros([], jnp.uint32)
    for axis, size in enumerate(array.shape):
        stride = hash_rng.get_axis_stride(axis)
        start = stride + 1 if axis == 0 else stride  # Here, adding the 1 costs no instruction.
        axis_terms = _make_progression(start, stride, size, array)
        index_hashes = index_hashes + lax.broadcast_in_dim(axis_terms, array.shape, (axis,))
    return index_hashes


def _make_progression(start: int, stride: int, size: int, array: jax.Array) -> jax.Array:
    """Returns `start + stride * arange(size)` in uint32, for an axis of `array`.

    An accelerator reads it from a constant table. An `iota` would keep XLA from converting a `cond`
    around the update to a select, and under `optax.apply_if_finite` a GPU would copy the state.
    """

    def compute_from_iota() -> jax.Array:
        return np.uint32(start) + np.uint32(stride) * lax.iota(jnp.uint32, size)

    # Reshaping a large table would require communication between devices.
    if size > _MAX_TABLE_SIZE and jax.typeof(array).sharding.mesh.size > 1:
        return compute_from_iota()
    progression: jax.Array = lax.platform_dependent(
        cpu=compute_from_iota, default=lambda: _make_progression_table(start, stride, size)
    )
    return progression


def _make_progression_table(start: int, stride: int, size: int) -> jax.Array:
    """Returns the progression as a constant, or as the outer sum of two smaller constants.

    No table starts at 0, since XLA would recognize it and replace it with an `iota`.
    """
    if size <= _MAX_TABLE_SIZE:
        table: jax.Array = _progression_p.bind(start=start, stride=stride % 2**32, size=size)
        return table
    row_count = -(-size // _MAX_TABLE_SIZE)
    rows = _make_progression_table(1, stride * _MAX_TABLE_SIZE, row_count)
    columns = _make_progression_table(start - 1, stride, _MAX_TABLE_SIZE)
    return (rows[:, None] + columns[None, :]).ravel()[:size]


def _compute_progression(*, start: int, stride: int, size: int) -> NDArray[np.uint32]:
    return start + np.uint32(stride) * np.arange(size, dtype=np.uint32)


# JAX 0.12 passes a large closed-over array to XLA as an argument. XLA then merges all leaves that
# read it into one kernel, which spills registers and keeps their gradients alive together. This
# primitive always lowers to an HLO constant.
_progression_p = Primitive("hadam_progression")
_progression_p.def_impl(lambda **params: jnp.asarray(_compute_progression(**params)))
_progression_p.def_abstract_eval(lambda *, size, **_: jax.core.ShapedArray((size,), jnp.uint32))
mlir.register_lowering(
    _progression_p, lambda _, **params: [mlir.ir_constant(_compute_progression(**params))]
)
