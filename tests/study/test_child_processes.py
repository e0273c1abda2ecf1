"""The child processes of studies and cross-validations, with simulated GPUs and mock commands."""

import os
import signal
import subprocess
import sys
import threading

import pytest
from support import SLICES, command

from brats_jax.errors import UserError
from brats_jax.runtime.subprocesses import Worker, partition_gpus
from brats_jax.study import estimates
from brats_jax.study import run as study_run

# It holds a lock on its GPUs until two processes have started.
MOCK_COMMAND = """
import os, sys, time
from pathlib import Path
root, module, *flags = sys.argv[1:]
root, flags = Path(root), dict(flag.partition("=")[::2] for flag in flags)
directory = Path(flags.get("--workdir") or flags["--output"])
lock = root / f"gpu{os.environ['CUDA_VISIBLE_DEVICES']}"
lock.touch(exist_ok=False)
directory.mkdir(exist_ok=True)
(directory / "gpus").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
deadline = time.time() + 60
while len([*root.glob("*/**/gpus")]) < 2:
    assert time.time() < deadline
    time.sleep(0.01)
(directory / "summary.json").touch()
lock.unlink()
"""


@pytest.fixture
def two_gpus(monkeypatch, tmp_path):
    popen = subprocess.Popen

    def start_mock(argv, **options):
        return popen([sys.executable, "-S", "-c", MOCK_COMMAND, tmp_path, *argv[3:]], **options)

    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr(subprocess, "Popen", start_mock)


def write_study(directory, data, arms, fields=""):
    """Returns the arguments that run it."""
    (directory / "mine.py").write_text(
        "from brats_jax.config.studies import Arm, Study\n"
        "def get_study(preset):\n"
        f"    return Study({{name: Arm('fen_msffn', o) for name, o in {arms}.items()}}, {fields})"
    )
    return "study", f"--config={directory}/mine.py:demo", f"--data={data}", f"--workdir={directory}"


def test_study_runs_one_trial_per_gpu_and_ensembles_last(two_gpus, phantoms, tmp_path, monkeypatch):
    monkeypatch.setattr(study_run, "compare_methods", lambda *_: "")
    arms = {name: {} for name in "abc"}
    assert command(*write_study(tmp_path, phantoms, arms, "ensembles={'all': 'abc'}")) == 0
    assert {(tmp_path / arm / "seed0/gpus").read_text() for arm in "ab"} == {"3", "5"}
    assert (tmp_path / "c/seed0/gpus").read_text() in ("3", "5")
    assert (tmp_path / "all/seed0/evaluation/gpus").read_text() == "3,5"


def test_cross_validation_trains_one_fold_per_gpu(two_gpus, phantoms, tmp_path):
    flags = "--config=fen_msffn:demo", "--config.data.folds=2", f"--data={phantoms}"
    assert command("crossval", *flags, f"--workdir={tmp_path}") == 2  # The mocks wrote no runs.
    assert {path.read_text() for path in tmp_path.glob("*/gpus")} == {"3", "5"}


def test_gpus_are_divided_evenly(tmp_path, monkeypatch):
    (smi := tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf '0\\n1\\n2\\n3\\n4\\n'")
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert partition_gpus(9) == [None]  # JAX_PLATFORMS is cpu.
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    assert partition_gpus(9) == ["0", "1", "2", "3", "4"]
    assert partition_gpus(2) == partition_gpus(9, 2) == ["0,1", "2,3"]
    assert partition_gpus(1) == partition_gpus(9, 5) == [None]
    with pytest.raises(UserError, match="5 GPUs"):
        partition_gpus(9, 6)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert partition_gpus(9) == [None]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("", None),
        ("exit('error: Two cases:\\n  a\\n  b')", "exited with status 1: Two cases:\n  a\n  b"),
        ("{}[0]", "exited with status 1: KeyError: 0"),
        ("import os; os.kill(os.getpid(), 9)", "was killed by signal 9 (Killed)"),
    ],
)
def test_failure_is_described_from_this_attempt(source, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "child.py").write_text(source)
    (log_path := tmp_path / "log.txt").write_text("error: An earlier attempt.\n")
    assert Worker(threading.Event()).run_module("child", [], log_path) == expected


@pytest.mark.parametrize("output", ["", "Шаг 1\n"])
def test_a_user_error_is_returned_and_removed_from_the_log(output, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = f"{output}error: Cases:\n  Иванов: no file"
    (tmp_path / "child.py").write_text(f"print({text!r}); exit(2)", "utf-8")
    (log_path := tmp_path / "log.txt").write_text("An earlier attempt.\n")
    failure = Worker(threading.Event()).run_module("child", [], log_path)
    assert failure == "exited with status 2: Cases:\n  Иванов: no file"
    expected = f"An earlier attempt.\n{output}error: The parent process reported the cause.\n"
    assert log_path.read_text("utf-8") == expected


@pytest.mark.parametrize("arguments", ["study --config=five_folds", "crossval --config=omnet"])
def test_stop_signal_gives_status_75(arguments, phantoms, tmp_path, monkeypatch, capsys):
    def send_stop_signal(worker, *_):
        os.kill(os.getpid(), signal.SIGUSR1)
        assert worker.stop.wait(30)
        return "exited with status 75"

    monkeypatch.setattr(Worker, "run_module", send_stop_signal)
    assert command(*arguments.split(), f"--data={phantoms}", f"--workdir={tmp_path}") == 75
    assert "Run the same command to continue" in capsys.readouterr().out


def test_list_sums_remaining_cost_and_prints_only_trials_to_stdout(
    phantoms, tmp_path, monkeypatch, capsys
):
    def measure_cost(settings, *_):
        steps = settings.train.steps
        return "ran out of memory." if steps == 7 else estimates.RunCost(steps, 2e9, "a GPU")

    monkeypatch.setattr(estimates, "_measure_cost", measure_cost)
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    (tmp_path / "a/seed1/checkpoints/86400").mkdir(parents=True)
    arms = {"a": {"train.steps": 864_000}, "b": {"train.steps": 7}}
    fields = "seeds=(0, 1), ensembles={'of_folds': ['a']}"
    assert command(*write_study(tmp_path, phantoms, arms, fields), "--list") == 0
    output = capsys.readouterr()
    assert "Leaving out of_folds" in output.err
    assert output.out == "0 a/seed0 \n1 b/seed0 \n2 a/seed1 \n3 b/seed1 \n"
    text = " ".join(output.err.split())
    assert "a 2 864,000 1,641,600 10.0 days 19.0 days 2.0 GB b 2 7 14 b is not in the total" in text
    assert "about 9.5 days more" in text


@pytest.mark.slow
def test_list_times_training_steps_and_writes_nothing(phantoms, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    assert command(*write_study(tmp_path, phantoms, {"a": SLICES}), "--list") == 0
    *_, row, total = capsys.readouterr().err.splitlines()
    assert "on 2 cpu devices" in total
    assert 0.1 < float(row.split()[-2]) < 10
    assert not (tmp_path / "a").exists()
