"""The `hadam-sweep` command."""

import concurrent.futures
import dataclasses
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from PIL import Image

from hadam_optax.demo import Sweep, SweepError, cli, load_results, run_sweep
from hadam_optax.demo.tasks import text
from hadam_optax.demo.tasks.networks import Transformer
from hadam_optax.demo.training import devices, progress

MAIN = "from _hadam_sweep import main; main()"
ONE_RUN = {"orders": [4], "optimizers": ["hadam"], "epochs": 2}
SHORT_EPOCH_OPTIONS = ["--orders", 4, "--optimizers", "hadam", "--validation", 0.8]


def make_command(*args, preamble="pass"):
    # A test run in the background would pass on an ignored SIGINT.
    reset_sigint = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    return [sys.executable, "-c", f"{reset_sigint}; {preamble}; {MAIN}", *map(str, args)]


def test_default_sweep_learns_digits_at_orders_2_and_9(tmp_path):
    assert {run.order for run in Sweep().list_runs()} == set(range(2, 10))
    process = subprocess.run(
        make_command("--orders", 2, 9), cwd=tmp_path, capture_output=True, check=True
    )
    out = tmp_path / "sweeps/digits"
    stored = json.loads((out / "results.json").read_text(), parse_constant=pytest.fail)
    assert len(stored["runs"]) == 4
    for run in stored["runs"]:
        last = run["epochs"][-1]
        if run["optimizer"] == "hadam":
            assert (len(run["epochs"]), run["diverged_at_step"]) == (5, None)
            assert last["test_accuracy"] > 0.9
        elif run["order"] % 2:
            assert (len(run["epochs"]), run["diverged_at_step"], last["test_loss"]) == (1, 1, None)
    assert (out / "table.md").read_bytes() in process.stdout
    assert b"4/4 runs" in process.stderr
    assert b"\r" not in process.stderr
    with Image.open(out / "curves.png") as image:
        assert image.size == (1110, 700)


def test_interrupted_and_killed_sweep_resumes_to_the_same_results(tmp_path):
    uninterrupted, interrupted = tmp_path / "uninterrupted", tmp_path / "interrupted"

    def count_saved_epochs():
        runs = load_results(interrupted).runs if (interrupted / "results.json").exists() else {}
        return sum(len(history.epochs) for history in runs.values())

    for signal_number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)):
        before = count_saved_epochs()
        # The sweep cannot finish before the signal arrives, however late that is.
        args = make_command(*SHORT_EPOCH_OPTIONS, "--epochs", 1000, "--out", interrupted)
        with subprocess.Popen(args) as process:
            while count_saved_epochs() == before and process.poll() is None:
                time.sleep(0.002)
            process.send_signal(signal_number)
        assert process.returncode == status
    assert count_saved_epochs() >= 2
    (log_path,) = interrupted.glob("checkpoints/*.jsonl")  # It can be ahead of results.json.
    epoch_count = len(log_path.read_text().splitlines()) + 1
    for out in (interrupted, uninterrupted):
        args = make_command(*SHORT_EPOCH_OPTIONS, "--epochs", epoch_count, "--out", out)
        subprocess.run(args, check=True)
    assert count_saved_epochs() == epoch_count
    assert load_results(interrupted) == load_results(uninterrupted)


def test_sigint_exits_where_exceptions_are_swallowed(tmp_path):
    """Python ignores what a garbage collector's callback raises, and JAX installs one."""
    callback = "lambda *_: 'jax' in sys.modules and signal.raise_signal(signal.SIGINT)"
    args = make_command("--epochs", 1, preamble=f"import gc, sys; gc.callbacks.append({callback})")
    process = subprocess.run(args, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert process.returncode == 130
    assert process.stderr.strip() == "hadam-sweep: interrupted. The same command resumes."


def test_cli_exits_on_broken_pipe(tmp_path):
    args = make_command(*SHORT_EPOCH_OPTIONS, "--seeds", 1000, "--epochs", 1, "--out", tmp_path)
    with subprocess.Popen(args, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            assert process.stdout.read(10)
            process.stdout.close()
            assert process.wait(60) != 0
        finally:
            process.kill()
    assert load_results(tmp_path).runs


def test_terminal_shows_a_progress_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    reporter = progress.Progress(run_count=2, steps_per_run=10)
    reporter.update(trained_steps=15, skipped_steps=5)
    reporter.show()
    reporter.close()
    assert "15/15" in capsys.readouterr().err.split("\r")[-1]


def test_keyboard_interrupt_while_polling_cancels_the_workers():
    cancelled_jobs = []

    def run_job(job, device, raise_if_cancelled):
        with pytest.raises(concurrent.futures.CancelledError):
            for _ in range(10_000):
                time.sleep(0.001)
                raise_if_cancelled()
        cancelled_jobs.append(job)

    def poll():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        devices.run_on_devices(range(5), ["a", "b"], run_job, poll)
    assert sorted(cancelled_jobs) == [0, 1]


def test_only_the_installed_command_configures_its_process(tmp_path, monkeypatch):
    changes = []
    monkeypatch.setattr(cli, "_configure_allocator", lambda: changes.append("allocator"))
    monkeypatch.setattr(cli.jax.config, "update", lambda *setting: changes.append(setting))
    monkeypatch.setattr(sys, "argv", ["hadam-sweep", "--devices", "1", "--batch-size", "5000"])
    for entry, expected in (
        (cli.main, []),
        (cli.run_command, [("jax_num_cpu_devices", 1), "allocator"]),
    ):
        with pytest.raises(SystemExit, match="batch-size"):
            entry()
        assert changes == expected


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_rejects_old_python_before_creating_an_environment(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(Path(__file__).parents[2] / name, tmp_path)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 9, 0)")
    process = subprocess.run(
        ["make", "sweep", f"PYTHON={sys.executable}"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
    )
    assert b"3.12 or later" in process.stderr
    assert not (tmp_path / ".venv").exists()


@pytest.mark.usefixtures("skip_plots")
def test_transformer_learns_text_and_its_schedule_fixes_the_epochs(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "Transformer", lambda: Transformer(layers=1, width=16, heads=2))
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 200)
    options = {"batch_size": 2, "learning_rates": 0.03, **ONE_RUN}
    sweep = Sweep("text", tmp_path / "text.txt", tmp_path / "out", **options)
    (history,) = run_sweep(sweep).runs.values()
    assert history.epochs[-1]["test_loss"] < 0.3 * math.log(256)
    with pytest.raises(SweepError, match="cosine_decay_epochs 2, not 3"):
        run_sweep(dataclasses.replace(sweep, epochs=3))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--orders 0.5", "orders must be from 1"),
        ("--b2 1", r"b2 must be in \[0, 1\)"),
        ("--b2 0.99999999", "float32 rounds it to 1"),
        ("--learning-rates 1e-50", "from 1e-30 to 1e38"),
        ("--orders 1e39", "to 1e38"),
        ("--seeds 1000000000", "at most 100,000"),
        ("--epochs 1000000000", "Lower --epochs"),
        ("--seeds 100000", "1,600,000 combinations; expected at most 100,000"),
        ("--weight-decays 0 -1", "weight_decays must be finite and at least 0"),
        ("--dataset text --data nowhere.txt --encoding hex", "--encoding must be a text encoding"),
        ("--devices 0", "devices must be a positive integer"),
        ("--encoding cp1252", "add --dataset text"),
        ("--learning-rates nan", "learning_rates must be positive"),
        ("--epochs 0", "epochs must be a positive integer"),
        ("--validation 1", "validation must be in"),
        ("--validation 1e-6", "leaves one split empty"),
        ("--batch-size 5000", "only 1438 examples"),
        ("--data cifar", "add --dataset cifar10"),
        ("--dataset text", "add --data FILE"),
        ("--dataset text --data nowhere.txt", "Cannot read nowhere.txt"),
        ("--optimizers textbook --orders inf", "Nothing to run"),
    ],
)
def test_invalid_option_prints_one_line_and_writes_nothing(args, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=f"^hadam-sweep: .*{message}.*$"):
        cli.main(args.split())
    assert not list(tmp_path.iterdir())


def test_missing_demo_extra_prints_the_install_command():
    program = f"import sys; sys.modules['flax'] = None; import hadam_optax; {MAIN}"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.returncode == 1
    assert 'pip install ".[demo]"' in process.stderr
