"""The training loop, with logging, evaluation, checkpoints and the export."""

import dataclasses
import time

import jax
import jax.numpy as jnp
from tqdm import tqdm

from examples.llama.checkpoints import TrainState
from examples.llama.compilation import compile_train_step
from examples.llama.data import get_training_batch, iterate_evaluation_batches
from examples.llama.errors import FinetuneError
from examples.llama.hf_weights import PretrainedWeights
from examples.llama.model import Batch, LlamaConfig, Params, compute_loss, get_param_shapes
from examples.llama.output_directory import OutputDirectory, create_directory_atomically
from examples.llama.train_step import (
    OptimizerConfig,
    make_optimizer,
    make_schedule,
    make_train_step,
)

MAX_CONSECUTIVE_SKIPS = 10

_compute_loss = jax.jit(compute_loss, static_argnums=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    weights: PretrainedWeights
    model: LlamaConfig
    optimizer: OptimizerConfig
    training_sequences: Batch
    held_out_sequences: Batch
    batch_shape: tuple[int, int]  # The number of microbatches, and of sequences in each.
    seed: int
    evaluation_interval: int
    checkpoint_interval: int


def train_model(run: Run, output: OutputDirectory) -> None:
    """Trains from the latest checkpoint in `output`, or from the start, and exports the model."""
    tx, schedule = make_optimizer(run.optimizer), make_schedule(run.optimizer)

    def log_evaluation(step: int, params: Params) -> None:
        loss = evaluate_loss(run.model, params, run.held_out_sequences, run.batch_shape[1])
        output.append_log(step, held_out_loss=loss)
        tqdm.write(f"Step {step}: held-out loss {loss:.4f}")

    def get_batch(index: int) -> Batch:
        return get_training_batch(run.training_sequences, run.batch_shape, run.seed, index)

    params = jax.eval_shape(lambda: _allocate_params(run.model))
    train_step = compile_train_step(make_train_step(run.model, tx), tx.init, params, get_batch(0))
    first_step, last_step = output.get_latest_step(), run.optimizer.steps
    if first_step:
        tqdm.write(f"Resuming from step {first_step}.")
        params = _allocate_params(run.model)
        params, state = output.restore_checkpoint(TrainState(params, tx.init(params)))
    else:
        params = run.weights.load_params()
        state = tx.init(params)
        log_evaluation(0, params)

    with tqdm(initial=first_step, total=last_step, unit="step") as progress:
        for step in range(first_step + 1, last_step + 1):
            start_time = time.perf_counter()
            # A skipped step does not advance the schedule.
            learning_rate = float(schedule(step - 1 - int(state.total_notfinite)))
            batch = get_batch(step - 1)
            params, state, metrics = jax.block_until_ready(train_step(params, state, batch))
            record = {
                "loss": float(metrics.loss),
                "gradient_norm": float(metrics.gradient_norm),
                "learning_rate": learning_rate,
                "tokens_per_second": int(batch.mask.sum()) / (time.perf_counter() - start_time),
            }
            output.append_log(step, **record, skipped=not state.last_finite)
            progress.set_postfix(record, refresh=False)
            progress.update()

            if not state.last_finite:
                _report_skipped_step(step, int(state.notfinite_count), last_step)
            if step % run.evaluation_interval == 0 or step == last_step:
                log_evaluation(step, params)
            if step % run.checkpoint_interval == 0 or step == last_step:
                output.save_checkpoint(step, TrainState(params, state))

    # The bfloat16 weights are an unbiased rounding of the master weights, so they are the export.
    with create_directory_atomically(output.export_path) as directory:
        run.weights.export_params(params, directory)


def evaluate_loss(
    config: LlamaConfig, params: Params, sequences: Batch, microbatch_size: int
) -> float:
    """Returns the mean loss per unmasked token of `sequences`."""
    total_loss = sum(
        float(_compute_loss(config, params, batch)) * int(batch.mask.sum())
        for batch in iterate_evaluation_batches(sequences, microbatch_size)
    )
    return total_loss / int(sequences.mask.sum())


def _allocate_params(config: LlamaConfig) -> Params:
    outer, layers = (
        {name: jnp.zeros(shape, jnp.bfloat16) for name, shape in shapes.items()}
        for shapes in get_param_shapes(config)
    )
    return outer, layers


def _report_skipped_step(step: int, consecutive_count: int, last_step: int) -> None:
    tqdm.write(f"Step {step}: skipped, since the gradient is not finite.")
    if consecutive_count >= min(MAX_CONSECUTIVE_SKIPS, last_step):
        raise FinetuneError(
            f"The gradient was not finite in {consecutive_count} consecutive steps, up to step "
            f"{step}. Check the model's weights, or start again with a lower --learning-rate."
        )
