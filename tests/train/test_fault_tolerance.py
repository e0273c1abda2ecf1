"""Kills, signals and failures lose nothing but the steps since the last checkpoint."""

import errno
import json
import os
import random
import shutil
import signal
import socket
import time

import numpy as np
import pytest
from support import STORED_RUN, TINY_SLICES, command, file_of, finish, read_csv, start, train

from brats_jax import api
from brats_jax.runs import checkpoints
from brats_jax.runs.directory import lock_run_directory, open_run
from brats_jax.runs.metrics import read_metrics
from brats_jax.runtime.distributed import HEARTBEAT_TIMEOUT_SECONDS
from brats_jax.train.validation import validate

pytestmark = pytest.mark.slow


def start_training(data, workdir, *arguments, **options):
    return start(
        "train", *TINY_SLICES, f"--data={data}", f"--workdir={workdir}", *arguments, **options
    )


def wait_for_output(process, text):
    return any(text in line for line in process.stdout)


def assert_identical(run, reference):
    for load in (checkpoints.load_latest, checkpoints.load_best):
        assert load(run).info["checksum"] == load(reference).info["checksum"]
    steps = [
        [(line["step"], line["loss"], line.get("validation/dice")) for line in read_metrics(r)]
        for r in (run, reference)
    ]
    assert steps[0] == steps[1]


@pytest.fixture
def copied_run(slice_run, tmp_path):
    return shutil.copytree(slice_run, tmp_path / "moved")


def test_kills_at_random_times_change_nothing(slice_run, own_phantoms, tmp_path):
    """BRATS_TEST_KILLS=20 is the long version."""
    rng, run, kill_count = random.Random(0), tmp_path / "run", 0
    conditions = {
        "in a save": lambda: any(run.glob("checkpoints/*tmp*")),
        "in a cache build": lambda: (run / ".lock").exists(),
        "in training": lambda: len(read_metrics(run)) != record_count,
    }
    while kill_count < int(os.getenv("BRATS_TEST_KILLS", 3)):
        name, is_met = list(conditions.items())[kill_count % 3]
        if "cache" in name:
            file_of(own_phantoms, 0, "t1").touch()
            (run / ".lock").unlink(missing_ok=True)
        record_count, process = len(read_metrics(run)), start_training(own_phantoms, run)
        while process.poll() is None and not is_met():
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.6 if "training" in name else 0.02))
        process.kill()
        process.communicate()
        kill_count += process.returncode == -signal.SIGKILL
        if process.returncode != -signal.SIGKILL:
            assert_identical(run, slice_run)
            shutil.rmtree(run)
    assert_identical(train(TINY_SLICES, own_phantoms, run), slice_run)


def test_signals_save_and_exit_cleanly(slice_run, phantoms, tmp_path):
    for number in (signal.SIGTERM, signal.SIGINT):
        process = start_training(phantoms, tmp_path)
        assert wait_for_output(process, "samples/s")
        process.send_signal(number)
        assert "Run the same command to continue" in finish(process, status=75)
        assert checkpoints.load_latest(tmp_path).step >= read_metrics(tmp_path)[-1]["step"]
    assert_identical(train(TINY_SLICES, phantoms, tmp_path), slice_run)


def test_a_signal_during_validation_loses_neither_it_nor_a_step(phantoms, tmp_path, monkeypatch):
    def validate_after_signal(*arguments, **options):
        signal.raise_signal(signal.SIGTERM)
        return validate(*arguments, **options)

    arguments = "train", *TINY_SLICES, f"--data={phantoms}", f"--workdir={tmp_path}"
    with monkeypatch.context() as patch:
        patch.setattr("brats_jax.train.recorder.validate", validate_after_signal)
        assert command(*arguments) == 75
    assert checkpoints.get_latest_step(tmp_path) == 40
    assert command(*arguments) == 0
    assert [line["step"] for line in read_metrics(tmp_path) if "validation/dice" in line] == [
        40,
        80,
    ]


def test_a_corrupt_checkpoint_falls_back_to_the_one_before(copied_run, slice_run, phantoms):
    files = [
        f
        for f in (copied_run / "checkpoints/80").rglob("*")
        if f.is_file() and f.parent.name == "d"
    ]
    for file in files:
        file.write_bytes(file.read_bytes()[:-40] + bytes(40))
    output = finish(start_training(phantoms, copied_run))
    assert "is corrupt" in output
    assert "Resuming from step 60" in output
    assert_identical(copied_run, slice_run)


def test_a_finished_run_is_extended_on_other_devices(copied_run, slice_run, phantoms):
    output = finish(
        start_training(phantoms, copied_run, "--config.train.steps=85", "--profile", devices=1)
    )
    assert "Extending the run from 80 to 85" in output
    assert [line["step"] for line in read_metrics(copied_run)] == [*range(1, 86)]
    assert (
        checkpoints.read_best_info(copied_run)["score"]
        >= checkpoints.read_best_info(slice_run)["score"]
    )
    assert list(copied_run.glob("profile/**/*.xplane.pb"))


def test_a_run_gives_another_its_initial_weights(slice_run, phantoms, tmp_path):
    train(
        TINY_SLICES,
        phantoms,
        tmp_path,
        f"--config.train.init_from={slice_run}",
        "--config.train.steps=1",
    )
    assert read_metrics(tmp_path)[0]["loss"] < 0.5 * read_metrics(slice_run)[0]["loss"]
    assert open_run(tmp_path).trained_on == 2 * open_run(slice_run).split["train"]


def test_initial_weights_that_saw_the_validation_cases_are_refused(slice_run, phantoms, tmp_path):
    other_fold = f"--config.train.init_from={slice_run}", "--config.data.fold=1"
    assert "trained on 1 of the validation" in finish(
        start_training(phantoms, tmp_path, *other_fold), 2
    )


def test_a_run_without_its_checkpoints_keeps_its_history(copied_run, phantoms):
    shutil.rmtree(copied_run / "checkpoints")
    assert command("train", *TINY_SLICES, f"--data={phantoms}", f"--workdir={copied_run}") == 2
    assert len(read_metrics(copied_run)) == 80


def test_a_non_finite_loss_stops_the_run(copied_run, phantoms):
    latest = checkpoints.load_latest(copied_run)
    overflowing = {
        name: a * np.float32(1e30) if name.endswith("kernel") and name.startswith("params") else a
        for name, a in latest.arrays.items()
    }
    checkpoints.save_state(copied_run, 80, overflowing, latest.info)
    assert "non-finite" in finish(
        start_training(phantoms, copied_run, "--config.train.steps=90"), status=2
    )
    assert checkpoints.load_latest(copied_run).step == 80


def test_a_failed_loader_stops_the_run(copied_run, phantoms, monkeypatch, capsys):
    def raise_error(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr("brats_jax.data.sampling.Sampler.extract_patches", raise_error)
    assert (
        command(
            "train",
            *TINY_SLICES,
            "--config.train.steps=90",
            f"--data={phantoms}",
            f"--workdir={copied_run}",
        )
        == 2
    )
    assert "loader could not read the cache: [Errno 5]" in capsys.readouterr().err
    assert checkpoints.load_latest(copied_run).step == 80


def test_a_second_process_is_refused(phantoms, tmp_path):
    with lock_run_directory(tmp_path):
        assert "Another process" in finish(start_training(phantoms, tmp_path), status=2)


def edit_config(run, change):
    config = json.loads((run / "config.json").read_text())
    change(config)
    (run / "config.json").write_text(json.dumps(config))


def test_a_run_directory_cannot_make_code_run(tmp_path):
    run = shutil.copytree(STORED_RUN, tmp_path / "run")
    (run / "model.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(run, lambda config: config["model"].update(name=f"{run}/model.py:Net"))
    with pytest.raises(api.UserError, match=r"--model=FILE\.py:Net"):
        api.load(run)
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_is_refused(tmp_path):
    run = shutil.copytree(STORED_RUN, tmp_path / "run")
    edit_config(run, lambda config: config.update(format_version=99))
    with pytest.raises(api.UserError, match="Upgrade brats-jax"):
        open_run(run)


def start_two_processes(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        flags = f"--coordinator=127.0.0.1:{server.getsockname()[1]}", "--num_processes=2"
    return [start(*arguments, *flags, f"--process_id={i}", devices=1) for i in range(2)]


def test_two_processes_train_and_evaluate_like_one(slice_run, phantoms, tmp_path):
    run, data = tmp_path / "run", f"--data={phantoms}"
    arguments = "train", *TINY_SLICES, data, f"--workdir={run}"
    first, second = start_two_processes(*arguments)
    assert wait_for_output(first, "samples/s")
    second.terminate()
    assert "Stopped and saved" in finish(first, status=75)
    assert "samples/s" not in finish(second, status=75)

    first, second = start_two_processes(*arguments)
    assert wait_for_output(first, "samples/s")
    second.kill()
    second.communicate()
    first.communicate(timeout=3 * HEARTBEAT_TIMEOUT_SECONDS)
    assert first.returncode != 0

    for process in start_two_processes(*arguments):
        finish(process)
    losses = [[line["loss"] for line in read_metrics(directory)] for directory in (run, slice_run)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)

    for process in start_two_processes(
        "evaluate", f"--run={run}", data, f"--output={tmp_path}/two"
    ):
        finish(process)
    assert (
        command(
            "evaluate",
            f"--predictions={tmp_path}/two/predictions",
            data,
            f"--output={tmp_path}/one",
        )
        == 0
    )
    actual, expected = (read_csv(tmp_path / name / "cases.csv") for name in ("two", "one"))
    for row in actual:  # Label files have no calibration.
        assert all(0 < float(row.pop(metric)) < 1 for metric in ("ece", "ace", "brier", "nll"))
    assert actual == expected
