"""The training loop: one run on one device, one epoch at a time."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from hadam_optax.demo.compilation import jit_deterministic
from hadam_optax.demo.errors import SweepError
from hadam_optax.demo.examples import Examples, count_examples
from hadam_optax.demo.settings import PARAM_DTYPES, Run
from hadam_optax.demo.task import Task
from hadam_optax.demo.training.optimizers import build_transformation

# Receives the number of steps since its last call, which is 0 in evaluation. It may raise to stop.
type StepCallback = Callable[[int], object]

# Looping on the device saves dispatches, but on CPU it slows convolution gradients 20-fold.
_STEPS_PER_CALL = {"cpu": 1, "gpu": 128, "tpu": 128}


class TrainState(NamedTuple):
    params: optax.Params
    optimizer: optax.OptState

    def compute_bytes_per_parameter(self) -> float:
        """Counts the weights, their gradients and the optimizer state."""
        arrays = jax.tree.leaves((self.params, self.params, self.optimizer))
        return float(sum(x.size * x.dtype.itemsize for x in arrays) / optax.tree.size(self.params))


class _EpochTotals(NamedTuple):
    step_count: Any
    loss: Any
    accuracy: Any
    largest_step: Any
    is_finite: Any


class Trainer:
    """Holds a task's compiled functions, and its data on each of `devices`. It is thread-safe."""

    def __init__(
        self, task: Task, batch_size: int, epoch_count: int, devices: Sequence[Any]
    ) -> None:
        self._task, self._batch_size = task, batch_size
        self.epoch_count, self.devices = epoch_count, devices
        self.steps_per_epoch = math.ceil(count_examples(task.train) / batch_size)
        self.step_count = epoch_count * self.steps_per_epoch
        if self.step_count >= 2**31:
            raise SweepError(
                f"A run would take {self.step_count} steps; expected under 2**31. Lower --epochs."
            )
        self._schedule = task.make_schedule(self.step_count)
        self._splits_by_device = {device: jax.device_put(task.splits, device) for device in devices}
        self._steps_per_call = _STEPS_PER_CALL.get(devices[0].platform, 1)
        # Traced for each sweep, since the values that a loss closes over may have changed.
        self._jitted_init = jit_deterministic(self._build_state)
        self._jitted_train = jit_deterministic(self._train_steps, donate_argnums=1)
        self._jitted_evaluate = jit_deterministic(
            lambda params, split, indices: task.compute_metrics(params, split, indices, None)[1]
        )

    def init_state(self, run: Run, device: Any) -> TrainState:
        arguments = _cast_order(run), self._task.init_params(run.seed)
        state: TrainState = self._jitted_init(*jax.device_put(arguments, device))
        return state

    def get_abstract_state(self, run: Run) -> TrainState:
        """Returns the shapes and dtypes of `init_state`, without allocating the optimizer state."""
        params = self._task.init_params(run.seed)
        state: TrainState = self._jitted_init.eval_shape(_cast_order(run), params)
        return state

    def compute_initial_loss(
        self, dtype: str, seed: int, device: Any, on_steps: StepCallback
    ) -> float:
        """Returns the test loss of the seed's initial weights, cast to `dtype`."""
        params = jax.device_put(self._task.init_params(seed), device)
        metrics_by_split = self._evaluate(optax.tree.cast(params, dtype), device, on_steps)
        for name, metrics in metrics_by_split.items():
            if not math.isfinite(metrics["loss"]):
                raise SweepError(
                    f"The {name} split's loss is {metrics['loss']} before training; expected a "
                    "finite value."
                )
        return metrics_by_split["test"]["loss"]

    def train_epoch(
        self, run: Run, state: TrainState, epoch_index: int, on_steps: StepCallback
    ) -> tuple[TrainState, dict[str, float], int | None]:
        """Returns the new state, the epoch's metrics, and the step at which it diverged, if any."""
        (device,) = jax.tree.leaves(state)[0].devices()
        train = self._splits_by_device[device]["train"]
        example_count = count_examples(train)
        permutation = np.random.RandomState([run.seed, epoch_index]).permutation(example_count)
        traced_run, batches = jax.device_put(
            (_cast_order(run), _split_into_batches(permutation, self._batch_size)), device
        )
        zero, first_step = np.float32(0), epoch_index * self.steps_per_epoch
        totals = _EpochTotals(np.int32(0), zero, zero, zero, np.True_)
        while totals.is_finite and (previous_count := int(totals.step_count)) < len(batches):
            state, totals = self._jitted_train(
                traced_run, state, totals, train, batches, first_step
            )
            totals = jax.device_get(totals)
            on_steps(int(totals.step_count) - previous_count)
        held_out_metrics = self._evaluate(state.params, device, on_steps)
        trained_count = min(int(totals.step_count) * self._batch_size, example_count)
        train_metrics = {
            name: float(getattr(totals, name)) / trained_count for name in held_out_metrics["test"]
        }
        metrics = {
            f"{split}_{name}": value
            for split, means in ({"train": train_metrics} | held_out_metrics).items()
            for name, value in means.items()
        } | {"largest_step": float(totals.largest_step)}
        return state, metrics, None if totals.is_finite else first_step + int(totals.step_count)

    def _evaluate(
        self, params: optax.Params, device: Any, on_steps: StepCallback
    ) -> dict[str, dict[str, float]]:
        """Returns the mean of each metric on each held-out split."""

        def evaluate_split(split: Examples) -> dict[str, float]:
            count, sums = count_examples(split), []
            batch_size = min(count, self._task.evaluation_batch_size)
            for indices in _split_into_batches(np.arange(count), batch_size):
                sums.append(jax.device_get(self._jitted_evaluate(params, split, indices)))
                on_steps(0)
            return {name: sum(float(batch[name]) for batch in sums) / count for name in sums[0]}

        splits = self._splits_by_device[device]
        return {name: evaluate_split(split) for name, split in splits.items() if name != "train"}

    def _build_state(self, run: Run, params: optax.Params) -> TrainState:
        # Copied, since the steps donate their state and `params` may be pretrained weights.
        dtype = PARAM_DTYPES[run.param_dtype]
        params = jax.tree.map(lambda x: jnp.array(x, dtype, copy=True), params)
        tx = build_transformation(run, self._task, run.learning_rate)
        return TrainState(params, tx.init(params))

    def _train_steps(
        self,
        run: Run,
        state: TrainState,
        totals: _EpochTotals,
        split: Examples,
        batches: jax.Array,
        first_step: jax.Array,
    ) -> tuple[TrainState, _EpochTotals]:
        """Takes up to `_steps_per_call` steps, and stops after a non-finite loss or update."""

        def train_step(carry: tuple[TrainState, _EpochTotals]) -> tuple[TrainState, _EpochTotals]:
            (params, optimizer_state), totals = carry
            step = first_step + totals.step_count
            key = jax.random.fold_in(jax.random.key(run.seed), step)
            grads, sums = jax.grad(self._task.compute_metrics, has_aux=True)(
                params, split, batches[totals.step_count], key
            )
            learning_rate = run.learning_rate * self._schedule(step)
            tx = build_transformation(run, self._task, learning_rate)
            updates, optimizer_state = tx.update(grads, optimizer_state, params)
            max_update = _compute_max_abs(updates)
            relative_update = max_update / jnp.where(learning_rate == 0, 1, learning_rate)
            return TrainState(optax.apply_updates(params, updates), optimizer_state), _EpochTotals(
                totals.step_count + 1,
                totals.loss + sums["loss"],
                totals.accuracy + sums.get("accuracy", 0),
                jnp.maximum(totals.largest_step, relative_update.astype(jnp.float32)),
                jnp.isfinite(sums["loss"]) & jnp.isfinite(max_update),
            )

        if self._steps_per_call == 1:
            return train_step((state, totals))
        stop = jnp.minimum(totals.step_count + self._steps_per_call, len(batches))
        return jax.lax.while_loop(
            lambda carry: carry[1].is_finite & (carry[1].step_count < stop),
            train_step,
            (state, totals),
        )


def _compute_max_abs(updates: optax.Updates) -> jax.Array:
    """Returns the largest magnitude. NaN counts as infinity, since `max` on CPU can drop it."""
    magnitudes = (jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x)) for x in jax.tree.leaves(updates))
    return jnp.stack([x.max(initial=0).astype(jnp.float32) for x in magnitudes]).max()


def _cast_order(run: Run) -> Run:
    """Casts an integer order to int32, so that `textbook` computes a signed power."""
    is_integer = run.order.is_integer() and run.order < 2**31
    order: Any = np.int32(run.order) if is_integer else np.float32(run.order)
    return dataclasses.replace(run, order=order)


def _split_into_batches(indices: np.ndarray, batch_size: int) -> np.ndarray:
    """Returns one row per batch. The last row is padded with -1."""
    padding = -len(indices) % batch_size
    return np.pad(indices, (0, padding), constant_values=-1).reshape(-1, batch_size)
