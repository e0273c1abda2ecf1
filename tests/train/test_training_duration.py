"""Extending a run, training for a given time, and early stopping."""

import json

import pytest
from support import TINY_SLICES, command, plan_of

from brats_jax.runs.directory import open_run
from brats_jax.runs.metrics import read_metrics
from brats_jax.train import recorder


def test_extended_cascade_does_not_resume_another_phases_mean_loss(tmp_path):
    """The run ended at step 90 in its third phase. With 300 steps, step 90 is in the first."""
    line = {"step": 90, "phase": "enhancing", "steps_averaged": 30, "loss/enhancing/dice": 0.5}
    (tmp_path / "metrics.jsonl").write_text(json.dumps(line) + "\n")
    plan = plan_of("mcnet:demo", {"train.steps": 300, "train.log_every": 50})
    interrupted_line = recorder.Recorder(tmp_path, plan, [], None, None).find_interrupted_record
    assert 90 in plan.phases[0].steps
    assert interrupted_line(90, plan.phases[0].name) is None
    assert interrupted_line(90, "enhancing") == line


@pytest.mark.slow
def test_minutes_sets_the_step_count_once_and_trains_on_all_cases(phantoms, tmp_path):
    flags = [flag for flag in TINY_SLICES if "train.steps" not in flag]
    flags += ["--config.data.fold=all", f"--data={phantoms}", f"--workdir={tmp_path}"]
    assert command("train", *flags, "--minutes=0.005") == 0
    run = open_run(tmp_path)
    assert (len(run.split["train"]), len(run.split["validation"])) == (5, 0)
    assert read_metrics(tmp_path)[-1]["step"] == run.settings.train.steps != 200
    assert command("train", *flags, "--minutes=0.005") == 0
    assert open_run(tmp_path).settings == run.settings


@pytest.mark.slow
def test_early_stopping_persists_after_a_restart(phantoms, tmp_path, monkeypatch):
    scores, validate = iter([0.5, 0.7, 0.6, 0.7]), recorder.validate
    monkeypatch.setattr(
        recorder,
        "validate",
        lambda *args, **kwargs: validate(*args, **kwargs) | {"score": next(scores)},
    )
    flags = "--config.train.validate_every=8", "--config.train.patience=2", f"--data={phantoms}"
    for _ in range(2):
        assert command("train", *TINY_SLICES, *flags, f"--workdir={tmp_path}") == 0
        assert read_metrics(tmp_path)[-1]["step"] == 32
