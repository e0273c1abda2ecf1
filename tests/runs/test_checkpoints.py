"""Retention, best tracking and integrity checks, on small arrays."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import STORED_RUN

from brats_jax.errors import UserError
from brats_jax.runs import checkpoints, orbax_io

ARRAYS = {"params.kernel": np.arange(6, dtype=np.float32), "optimizer.count": np.array(3)}


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.fixture
def run(tmp_path):
    for step in (1, 2, 10):
        checkpoints.save_state(tmp_path, step, ARRAYS, {})
    return tmp_path


def test_the_two_newest_states_are_kept_and_an_uncommitted_one_is_removed(run):
    assert list_names(run / "checkpoints") == ["10", "2"]
    (run / "checkpoints/11.orbax-checkpoint-tmp").mkdir()
    assert checkpoints.load_latest(run).step == 10
    checkpoints.save_state(run, 12, ARRAYS, {})
    assert list_names(run / "checkpoints") == ["10", "12"]


def test_only_the_best_weights_are_kept(tmp_path):
    scores = {1: 0.5, 2: 0.7, 3: 0.6}
    infos = {step: {"score": score, "dice": {"WT": score}} for step, score in scores.items()}
    outcomes = [checkpoints.save_if_best(tmp_path, s, ARRAYS, info) for s, info in infos.items()]
    assert outcomes == [True, True, False]
    assert list_names(tmp_path / "best") == ["2"]
    assert list(checkpoints.load_best(tmp_path).arrays) == ["params.kernel"]


def test_a_step_of_an_earlier_format_counts_for_retention(tmp_path):
    run = shutil.copytree(STORED_RUN, tmp_path / "run")
    checkpoints.save_state(run, 90, ARRAYS, {})
    assert list_names(run / "checkpoints") == ["80", "90"]
    checkpoints.save_state(run, 100, ARRAYS, {})
    assert list_names(run / "checkpoints") == ["100", "90"]


@pytest.mark.parametrize("corrupt", [Path.unlink, lambda f: f.write_bytes(f.read_bytes()[:10])])
def test_no_corrupt_file_changes_a_value_or_stops_the_run(corrupt, run, tmp_path_factory):
    for path in [path for path in (run / "checkpoints/10").rglob("*") if path.is_file()]:
        copy = shutil.copytree(run, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)
        corrupt(copy / path.relative_to(run))
        checkpoint = checkpoints.load_latest(copy, quarantine=True)
        is_unread = path.name in ("commit_success.txt", "_CHECKPOINT_METADATA")
        assert checkpoint.step == 2 or is_unread, path
        np.testing.assert_array_equal(checkpoint.arrays["params.kernel"], range(6))
        checkpoints.save_state(copy, 11, ARRAYS, {})
        assert (copy / f"checkpoints/{checkpoint.step}").exists()


def test_corruption_of_format_1_is_detected(tmp_path):
    run = shutil.copytree(STORED_RUN, tmp_path / "run")
    (run / "checkpoints/80/arrays/_METADATA").write_text("{")
    with pytest.raises(UserError, match="Every checkpoint"):
        checkpoints.load_latest(run)


@pytest.mark.parametrize("error_type", [ImportError, MemoryError, PermissionError])
@pytest.mark.parametrize("is_format_1", [False, True])
def test_a_local_failure_is_not_taken_for_corruption(error_type, is_format_1, run, monkeypatch):
    def raise_error(*_):
        raise Exception("Orbax wraps what it catches") from error_type()

    monkeypatch.setattr(orbax_io, "restore_arrays", raise_error)
    with pytest.raises(Exception, match="Orbax wraps"):
        checkpoints.load_latest(STORED_RUN if is_format_1 else run)


def test_a_failed_save_keeps_the_earlier_states(run, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(checkpoints, "write_json", raise_disk_full)
    with pytest.raises(UserError, match="No space left"):
        checkpoints.save_state(run, 11, ARRAYS, {})
    assert list_names(run / "checkpoints") == ["10", "2"]
