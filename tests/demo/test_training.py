"""The networks, the textbook baseline, the training loop and the analysis."""

import json
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
import scipy.stats
import tokenizers
from helpers import compute_relative_error, compute_updates, sample_normal
from line_task import NETWORK

from hadam_optax import hadam
from hadam_optax.demo import Task, analysis, tasks
from hadam_optax.demo.settings import Run, Sweep
from hadam_optax.demo.tasks import gpt2
from hadam_optax.demo.tasks.networks import CNN, Transformer
from hadam_optax.demo.textbook import textbook
from hadam_optax.demo.training import loop

KEY = jax.random.key(0)


def test_cnn_matches_the_papers_architecture():
    pixels = np.random.RandomState(0).randint(0, 256, (2, 32, 32, 3), np.uint8)
    variables = jax.jit(lambda key: CNN(255).init(key, pixels, False))(KEY)
    assert sum(x.size for x in jax.tree.leaves(variables)) == 2_117_962

    def apply_layer(module, name, x):
        return module.apply({"params": variables["params"][name]}, x)

    x = nn.relu(apply_layer(nn.Conv(32, (3, 3)), "Conv_0", pixels / 255))
    x = nn.max_pool(nn.relu(apply_layer(nn.Conv(64, (3, 3)), "Conv_1", x)), (2, 2), (2, 2))
    x = nn.relu(apply_layer(nn.Dense(128), "Dense_0", x.reshape(2, -1)))
    expected = apply_layer(nn.Dense(10), "Dense_1", x)
    np.testing.assert_allclose(CNN(255).apply(variables, pixels, False), expected, atol=1e-5)


@pytest.mark.parametrize("rate", [0.25, 0.5])
def test_dropout_has_its_rate_and_preserves_the_mean(rate):
    ones = jnp.ones((1000, 1000))
    x = CNN(255).apply({}, ones, rate, True, method="_apply_dropout", rngs={"dropout": KEY})
    assert float((x == 0).mean()) == pytest.approx(rate, abs=0.002)
    assert float(x.mean()) == pytest.approx(1, abs=0.004)


def test_transformer_is_causal():
    tokens = np.array([list(b"same start"), list(b"same ends!")], np.uint8)
    logits, _ = jax.jit(lambda: Transformer().init_with_output(KEY, tokens, False))()
    np.testing.assert_allclose(logits[0, :5], logits[1, :5], atol=1e-6)
    assert not np.allclose(logits[0, 7], logits[1, 7], atol=1e-3)


def test_textbook_matches_hadam_at_even_order_until_underflow():
    grads = sample_normal(100, 8)
    assert (
        compute_relative_error(
            compute_updates(textbook(order=8), grads), compute_updates(hadam(order=8), grads)
        )
        < 1e-5
    )
    assert np.abs(compute_updates(textbook(1.0, order=8), 1e-6 * grads)).max() > 50


def test_textbook_is_nan_at_odd_order_where_the_moment_is_negative():
    updates = compute_updates(textbook(order=3), np.array([[1, -1]], np.float32))
    np.testing.assert_array_equal(np.isnan(updates), [[False, True]])


def test_partial_last_batch_counts_once():
    task = tasks.load_task(Sweep())
    trainer = loop.Trainer(task, 32, 1, jax.devices()[:1])
    run = Run("hadam", 4.0, 1e-3, 0.999, "float32", 0)
    state, metrics, _ = trainer.train_epoch(
        run, trainer.init_state(run, jax.devices()[0]), 0, lambda steps: None
    )
    assert state.optimizer[0].count == 45  # 1,438 examples are 44 batches and 30 more.
    inputs, targets = task.splits["test"]
    logits = np.asarray(CNN(16).apply({"params": state.params}, inputs, False))
    losses = -scipy.special.log_softmax(logits, 1)[np.arange(len(targets)), targets]
    assert metrics["test_loss"] == pytest.approx(losses.mean(), rel=1e-5)
    assert metrics["test_accuracy"] == pytest.approx((logits.argmax(1) == targets).mean())


def test_training_and_evaluation_read_the_updated_weights():
    """The matrices are large enough for XNNPACK, which JAX 0.7.2 lets cache the weights."""
    x, y = sample_normal(128, 1024), sample_normal(128, 128, seed=1)
    initial = sample_normal(1024, 128, seed=2)

    def compute_loss(params, batch, key=None):
        return ((batch[0] @ params["w"] - batch[1]) ** 2).mean(1)

    task = Task("matrix", lambda key: {"w": initial}, compute_loss, (x, y), (x, y))
    run, device = Run("hadam", 4.0, 0.1, 0.999, "float32", 0), jax.devices()[0]
    trainer = loop.Trainer(task, 128, 3, [device])
    state, previous_loss = trainer.init_state(run, device), compute_loss({"w": initial}, (x, y))
    for epoch_index in range(3):
        state, metrics, _ = trainer.train_epoch(run, state, epoch_index, lambda steps: None)
        # A view of the weights would prevent their donation, and so move them to a new address.
        loss = compute_loss({"w": np.asarray(jnp.copy(state.params["w"]))}, (x, y))
        assert metrics["train_loss"] == pytest.approx(previous_loss.mean(), rel=1e-5)
        assert metrics["test_loss"] == pytest.approx(loss.mean(), rel=1e-5)
        previous_loss = loss


@pytest.mark.parametrize(("optimizer", "diverged"), [("hadam", None), ("textbook", 1)])
def test_device_loop_matches_host_loop(monkeypatch, optimizer, diverged):
    task, run = NETWORK, Run(optimizer, 3.0, 1e-3, 0.999, "float32", 0)
    device, outcomes = jax.devices()[0], []
    for count in (1, 2):
        monkeypatch.setitem(loop._STEPS_PER_CALL, device.platform, count)
        trainer = loop.Trainer(task, 32, 1, [device])
        outcomes.append(
            trainer.train_epoch(run, trainer.init_state(run, device), 0, lambda steps: None)[1:]
        )
    assert outcomes[0][0] == pytest.approx(outcomes[1][0], rel=1e-4, nan_ok=True)
    assert outcomes[0][1] == outcomes[1][1] == diverged


def test_built_in_task_computes_in_float32_from_bfloat16_weights():
    task = tasks.load_task(Sweep())
    half = optax.tree.cast(task.init_params(0), jnp.bfloat16)
    full = optax.tree.cast(half, jnp.float32)
    losses = [jax.jit(task.loss)(params, task.test, None)[0] for params in (half, full)]
    np.testing.assert_allclose(*losses, rtol=1e-6)


def test_metric_is_at_most_1_only_at_even_orders():
    grads = analysis.sample_gradients(Sweep(), batch_count=32)
    assert all(analysis.metric(grads, k).max() <= 1 for k in (2, 4, 6, 8))
    assert analysis.metric(grads, 3).max() > 1
    np.testing.assert_allclose(analysis.skewness(grads), scipy.stats.skew(grads), atol=1e-9)


def test_metric_matches_closed_form():
    grads = np.array([[-2.0], [1.0], [1.0], [1.0], [1.0]])
    assert analysis.metric(grads, 3) == pytest.approx(0.4 / 0.8 ** (1 / 3))
    assert analysis.metric(grads, 4) == pytest.approx(0.4 / 4**0.25)


def test_gpt2_tokenized_encodes_with_the_installed_tokenizers(monkeypatch):
    vocabulary = {"a": 0, "b": 1, "ab": 2}
    model = {"type": "BPE", "vocab": vocabulary, "merges": [["a", "b"]]}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps({"version": "1.0", "model": model}))
    stub = types.SimpleNamespace(from_pretrained=lambda name, revision: tokenizer)
    monkeypatch.setattr(gpt2, "Tokenizer", stub)
    assert gpt2.tokenized("babb") == [1, 2, 1]
