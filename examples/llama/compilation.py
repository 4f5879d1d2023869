"""Compiles a training step before the model is loaded, since XLA's autotuner needs free memory."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from examples.llama.model import Batch

type InitState = Callable[[optax.Params], optax.OptState]


def compile_train_step(
    train_step: Callable[..., Any], init_state: InitState, params: optax.Params, batch: Batch
) -> jax.stages.Compiled:
    """Compiles for the first device, with donated weights and state. `params` may be abstract."""
    state = get_abstract_state(init_state, params)
    return jax.jit(train_step, donate_argnums=(0, 1)).lower(params, state, batch).compile()


def get_abstract_state(init_state: InitState, params: optax.Params) -> optax.OptState:
    """Returns `jax.eval_shape(init_state, params)`, with the memory kind of each array."""
    jaxpr, state = jax.make_jaxpr(init_state, return_shape=True)(params)
    # Of the shardings of a ShapeDtypeStruct, only a NamedSharding's memory kind is traced.
    mesh = jax.sharding.Mesh(jax.devices()[:1], "device")

    def describe_array(aval: jax.core.ShapedArray) -> jax.ShapeDtypeStruct:
        memory_kind = "pinned_host" if aval.memory_space == jax.memory.Space.Host else "device"
        sharding = jax.NamedSharding(mesh, jax.P(), memory_kind=memory_kind)
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding)

    return jax.tree.unflatten(jax.tree.structure(state), map(describe_array, jaxpr.out_avals))
