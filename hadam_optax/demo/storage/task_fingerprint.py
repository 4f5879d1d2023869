"""Detects whether a task differs from the one that produced an output directory's results.

The data is hashed. Everything else is computed, so it is compared within a tolerance that allows
for differences between machines. All section and entry names are stored, and must not change.
"""

import hashlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from hadam_optax.demo.compilation import jit_deterministic
from hadam_optax.demo.errors import SweepError, format_one_line
from hadam_optax.demo.examples import Examples, count_examples, select_examples
from hadam_optax.demo.storage import migration, transform_fingerprint
from hadam_optax.demo.storage.array_fingerprint import (
    FingerprintSection,
    fingerprint_array,
    fingerprint_tree,
    get_noise_like,
)
from hadam_optax.demo.task import Task

type Fingerprint = dict[str, FingerprintSection]

_DEFAULT_TOLERANCE = 1e-4
# A ReLU that switches on another machine changes the gradient, most of all that of a single leaf.
_TOLERANCES = {"gradient": 1e-3, "gradient of each leaf": 1e-2}
# Each candidate for an unrecorded batch size costs one compilation.
_MAX_CANDIDATE_BATCH_SIZES = 8


def hash_data(task: Task) -> str:
    digest = hashlib.sha256()
    for array in jax.tree.leaves(list(task.splits.values())):
        digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.hexdigest()[:16]


def fingerprint_task(
    task: Task,
    batch_size: int,
    step_count: int,
    stored: Fingerprint,
    uses_weight_decay: bool = False,
) -> Fingerprint:
    """Fingerprints seed 0's weights, their loss and gradient, the schedule, the mask and `wrap`.

    Args:
        task: The task, after its validation split has been held out.
        batch_size: The training batch size.
        step_count: The number of steps that the schedule spans.
        stored: The output directory's fingerprint, which may be empty. The result is comparable
            with it: it has all of the stored sections, and uses the same examples.
        uses_weight_decay: Whether any run applies `task.decay_mask`.
    """
    params = optax.tree.cast(task.init_params(0), jnp.float32)
    perturbed_params = jax.tree.map(_perturb_weights, params)
    steps = np.linspace(0, step_count - 1, 1000, dtype=int)
    factors = jax.jit(jax.vmap(task.make_schedule(step_count)))(steps)
    fingerprint = {
        "initial weights": fingerprint_tree(params),
        **_fingerprint_loss_like_stored(task, params, perturbed_params, batch_size, stored),
        "schedule": {"factors": fingerprint_array(factors)},
    }
    if uses_weight_decay or "decay_mask" in stored:
        fingerprint["decay_mask"] = _fingerprint_decay_mask(task, perturbed_params)
    fingerprint["wrap"] = transform_fingerprint.fingerprint_wrap(task, perturbed_params)
    if migration.FORMAT_3_WRAP_SECTION in stored:
        fingerprint[migration.FORMAT_3_WRAP_SECTION] = (
            transform_fingerprint.fingerprint_wrap_in_format_3(task, perturbed_params)
        )
    for name, section in fingerprint.items():
        if not all(math.isfinite(x) for values in section.values() for x in values):
            raise SweepError(
                f"Before training, the task has NaN or infinity in its {name}. "
                "Check its functions and its train split."
            )
    return fingerprint


def find_changed_section(stored: Fingerprint, actual: Fingerprint) -> str | None:
    """Returns the first stored section that `actual` lacks or has with other entries, if any."""
    for name, stored_section in stored.items():
        section, tolerance = actual.get(name), _TOLERANCES.get(name, _DEFAULT_TOLERANCE)
        if section is None or section.keys() != stored_section.keys():
            return name
        if not all(_is_close(stored_section[key], section[key], tolerance) for key in section):
            return name
    return None


def _is_close(stored: list[float], actual: list[float], tolerance: float) -> bool:
    return np.allclose(stored, actual, rtol=0, atol=tolerance * abs(actual[0]))


def _fingerprint_loss_like_stored(
    task: Task,
    params: optax.Params,
    perturbed_params: optax.Params,
    batch_size: int,
    stored: Fingerprint,
) -> Fingerprint:
    """Returns the first candidate that matches `stored`, or else the most likely one."""
    candidates = []
    sizes = _generate_candidate_batch_sizes(task, params, batch_size, stored)
    for size in itertools.islice(sizes, _MAX_CANDIDATE_BATCH_SIZES):
        candidates.append(candidate := _fingerprint_loss(task, params, perturbed_params, size))
        stored_sections = {name: stored[name] for name in candidate if name in stored}
        if find_changed_section(stored_sections, candidate) is None:
            return candidate
    return candidates[0]


def _generate_candidate_batch_sizes(
    task: Task, params: optax.Params, batch_size: int, stored: Fingerprint
) -> Iterator[int]:
    """Yields the numbers of examples that `stored` may have been computed on, most likely first.

    The number depends on `evaluation_batch_size`, which may have changed since. Formats 2 to 4 did
    not record it, so it is inferred from the stored mean loss of the first examples.
    """
    max_size = min(batch_size, count_examples(task.train))
    if "batch" in stored:
        yield min(max_size, int(stored["batch"]["size"][0]))
        return
    likely_sizes = dict.fromkeys([min(max_size, task.evaluation_batch_size), max_size])
    yield from likely_sizes
    compute_loss = jax.jit(lambda p, batch: task.compute_metrics(p, batch, jnp.arange(1), None)[0])
    with jax.default_matmul_precision("highest"):
        losses = [compute_loss(params, select_examples(task.train, [i])) for i in range(max_size)]
    mean_losses = np.cumsum(losses, dtype=float) / np.arange(1, max_size + 1)
    sizes = [
        size
        for size, mean_loss in enumerate(mean_losses, start=1)
        if size not in likely_sizes
        and _is_close(stored["loss"]["loss"], [mean_loss], _DEFAULT_TOLERANCE)
    ]
    # A constant initial loss matches every size. Large powers of two are the most common.
    yield from sorted(sizes, key=lambda size: (size.bit_count(), -size))


def _fingerprint_loss(
    task: Task, params: optax.Params, perturbed_params: optax.Params, batch_size: int
) -> Fingerprint:
    batch, indices = select_examples(task.train, slice(batch_size)), jnp.arange(batch_size)

    @jit_deterministic
    def evaluate(params: optax.Params, batch: Examples) -> Any:
        # An untrained network's loss is near chance level after most edits. Its gradient is not.
        compute_grads = jax.grad(task.compute_metrics, has_aux=True)
        grads, training_sums = compute_grads(params, batch, indices, jax.random.key(0))
        _, sums = task.compute_metrics(params, batch, indices, None)
        return sums | {"loss with a key": training_sums["loss"]}, optax.tree.norm(grads), grads

    with jax.default_matmul_precision("highest"):
        sums, gradient_norm = evaluate(params, batch)[:-1]
        leaves = fingerprint_tree(evaluate(perturbed_params, batch)[-1])
    # A gradient that is 0 in exact arithmetic is pure rounding error, and cannot set its own scale.
    min_norm = 1e-3 * max(norm for norm, _ in leaves.values())
    return {
        "loss": {name: [float(value) / batch_size] for name, value in sums.items()},
        "gradient": {"norm": [float(gradient_norm)]},
        "gradient of each leaf": {
            name: [max(norm, min_norm), projection] for name, (norm, projection) in leaves.items()
        },
        "batch": {"size": [float(batch_size)]},
    }


def _perturb_weights(weights: Any) -> np.ndarray:
    """Perturbs the weights by about 1%, and makes zeros nonzero so that they pass gradients."""
    x = np.asarray(weights)
    return np.asarray(x + 0.01 * abs(get_noise_like(x)) * np.where(x == 0, 1, -x), np.float32)


def _fingerprint_decay_mask(task: Task, params: optax.Params) -> FingerprintSection:
    tx = optax.add_decayed_weights(1.0, task.decay_mask)
    try:
        return fingerprint_tree(tx.update(params, tx.init(params), params)[0])
    except (ValueError, TypeError) as error:
        raise SweepError(
            f"decay_mask does not match the structure of params ({format_one_line(error)[:160]})."
        ) from error
