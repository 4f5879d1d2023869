"""Builds and compiles whole training steps. All of them rematerialize each layer."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

import hadam_optax
from benchmarks.optimizer_configs import OPTIMIZER_CONFIGS
from benchmarks.optimizer_step import make_optimizer_step
from examples.llama import model as llama
from examples.llama import train_step as example
from examples.llama.compilation import compile_train_step
from examples.llama.model import Batch, LlamaConfig

# (microbatch count, sequences per microbatch, sequence length)
type BatchShape = tuple[int, int, int]
# (params, state, batch) -> (params, state, loss or metrics)
type TrainStep = Callable[[Any, optax.OptState, Batch], tuple[Any, optax.OptState, Any]]

# Adam's first steps move every weight by the learning rate. At the example's default, that
# overshoots in a randomly initialized model of billions of parameters.
_EXAMPLE_LEARNING_RATE = 2e-6


class TrainConfig(NamedTuple):
    """How a model is trained.

    Attributes:
        step: "ordinary" scans over the layers, "fused" adds `fuse_layer_updates` to it, and
            "unrolled" has a Python loop over them. "example" is the fine-tuning example's fused
            step and optimizer, which replaces `chain`: global clipping and `apply_if_finite`.
        optimizer: A key of `OPTIMIZER_CONFIGS`.
        chain: A key of `CHAINS`.
        offload_state: Whether the layers' optimizer state is in pinned host memory.
        offload_layer_inputs: Whether the layers' inputs are saved in pinned host memory.
    """

    step: Literal["ordinary", "fused", "unrolled", "layerwise", "example"]
    optimizer: str = "master_weights"
    chain: str = "global_clipping"
    offload_state: bool = False
    offload_layer_inputs: bool = False


class Trainer(NamedTuple):
    init_params: Callable[[], Any]
    init_state: Callable[[Any], optax.OptState]
    step: TrainStep


def make_trainer(config: TrainConfig, model: LlamaConfig) -> Trainer:
    model = dataclasses.replace(model, offload_layer_inputs=config.offload_layer_inputs)
    tx = _make_optimizer(config)
    # `with_host_offload` compiles its own `init`.
    init_state = tx.init if config.offload_state else jax.jit(tx.init)
    compute_loss = functools.partial(llama.compute_loss, model)

    def init_params() -> Any:
        dtype = OPTIMIZER_CONFIGS[config.optimizer].param_dtype
        return llama.init_params(model, jax.random.key(0), dtype)

    match config.step:
        case "ordinary":
            return Trainer(init_params, init_state, _make_train_step(compute_loss, tx))
        case "fused":
            step = hadam_optax.fuse_layer_updates(_make_train_step(compute_loss, tx))
            return Trainer(init_params, init_state, step)
        case "example":
            return Trainer(init_params, init_state, example.make_train_step(model, tx))
        case "unrolled":
            step = _make_train_step(functools.partial(_compute_unrolled_loss, model), tx)
            return Trainer(lambda: _unstack_layers(init_params()), init_state, step)
        case "layerwise":
            trainer = hadam_optax.layerwise(
                tx,
                functools.partial(llama.embed_tokens, model),
                functools.partial(llama.apply_layer, model),
                functools.partial(llama.compute_head_loss, model),
                per_layer_reductions=True,
            )
            return Trainer(init_params, jax.jit(trainer.init), trainer.step)


def generate_batch(model: LlamaConfig, shape: BatchShape) -> Batch:
    """Returns uniformly random tokens."""
    tokens = jax.random.randint(jax.random.key(0), shape, 0, model.vocab_size)
    return Batch(tokens, jnp.roll(tokens, -1, axis=-1), jnp.ones(shape, bool))


def compile_trainer(trainer: Trainer, batch: Batch) -> jax.stages.Compiled:
    """Compiles the step for the first device without allocating `params` or `state`."""
    params = jax.eval_shape(trainer.init_params)
    return compile_train_step(trainer.step, trainer.init_state, params, batch)


def _make_optimizer(config: TrainConfig) -> optax.GradientTransformation:
    if config.step == "example":
        options = example.OptimizerConfig(
            learning_rate=_EXAMPLE_LEARNING_RATE,
            warmup_fraction=0.0,
            offload_state=config.offload_state,
        )
        return example.make_optimizer(options)
    tx = OPTIMIZER_CONFIGS[config.optimizer].build(config.chain)
    return hadam_optax.with_host_offload(tx, example.select_layers) if config.offload_state else tx


def _make_train_step(
    compute_loss: Callable[[Any, Batch], jax.Array], tx: optax.GradientTransformation
) -> TrainStep:
    def step(params: Any, state: optax.OptState, batch: Batch) -> tuple[Any, optax.OptState, Any]:
        loss, grads = jax.value_and_grad(compute_loss)(params, batch)
        return *make_optimizer_step(tx)(params, state, grads), loss

    return step


def _unstack_layers(params: llama.Params) -> tuple[llama.Weights, list[llama.Weights]]:
    outer, stacks = params
    layers = zip(*map(jnp.unstack, stacks.values()), strict=True)
    return outer, [dict(zip(stacks, weights, strict=True)) for weights in layers]


def _compute_unrolled_loss(
    model: LlamaConfig, params: tuple[llama.Weights, list[llama.Weights]], batch: Batch
) -> jax.Array:
    outer, layers = params
    apply_layer = jax.checkpoint(functools.partial(llama.apply_layer, model))
    x = llama.embed_tokens(model, outer, batch)
    for weights in layers:
        x = apply_layer(weights, x, batch)
    return llama.compute_head_loss(model, outer, x, batch)
