"""What release 0.1.0 (commit 2921cb0) stored on phantoms, and its predictions. Never regenerate it.

The study's trial "stopped" ends at its checkpoint of step 50. `expected/` has the labels of the
first phantom without post-processing, and that trial's metrics without the interruption.
"""

import json
import runpy
import shutil

import numpy as np
import pytest
from support import STORED_RUN, command, file_of, flags, read_csv, voxels

from brats_jax import api
from brats_jax.runs import checkpoints
from brats_jax.runs.directory import compute_fingerprint, open_run
from brats_jax.runs.metrics import read_metrics

pytestmark = pytest.mark.slow

FIXTURES = STORED_RUN.with_name("format2")
CONFIG = flags("unet2d:demo", runpy.run_path(FIXTURES / "study.py")["OVERRIDES"])


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    return shutil.copytree(FIXTURES, tmp_path / "stored")


def assert_same_training(run, expected_run):
    """Another device count or processor changes the last digits."""
    actual, expected = read_metrics(run), read_metrics(expected_run)
    assert [record["step"] for record in actual] == [record["step"] for record in expected]
    assert actual[-1]["time"] > expected[-1]["time"]
    assert actual[-1]["loss"] == pytest.approx(expected[-1]["loss"], rel=1e-3)
    assert actual[-1]["validation/dice"] == pytest.approx(expected[-1]["validation/dice"], abs=0.01)


def read_dice(evaluation):
    return {(r["case"], r["region"]): float(r["dice"]) for r in read_csv(evaluation / "cases.csv")}


@pytest.mark.parametrize("name", ["run", "crossval", "export.zip", "study/done/seed0"])
def test_a_stored_model_predicts_the_same_labels(name, phantoms):
    expected = voxels(FIXTURES / "expected" / f"{name.split('/')[0].split('.')[0]}.nii.gz")
    ensemble = api.load(FIXTURES / name, postprocessing="none")
    labels = api.segment(ensemble, file_of(phantoms, 0, "t1").parent).labels
    assert len(np.unique(expected)) > 2
    np.testing.assert_array_equal(labels, expected)


def test_a_stored_run_resumes_with_its_fingerprint_and_without_names(stored, phantoms):
    run = stored / "run"
    fingerprint = compute_fingerprint(json.loads((run / "split.json").read_text()))
    shutil.rmtree(run / "checkpoints/60")
    assert command("train", *CONFIG, f"--data={phantoms}", f"--workdir={run}") == 0
    assert_same_training(run, FIXTURES / "run")
    assert open_run(run).fingerprint == open_run(FIXTURES / "run").fingerprint == fingerprint
    assert '"patient": "brats' not in (run / "split.json").read_text()
    assert command("train", *CONFIG, f"--data={phantoms}", f"--workdir={run}") == 0


def test_a_stored_evaluation_is_reproduced_compared_and_replaced(stored, phantoms):
    arguments = "evaluate", f"--run={stored}/run", f"--data={phantoms}", "--held_out"
    assert command(*arguments, "--pictures=0", f"--output={stored}/evaluation") == 0
    expected = read_dice(FIXTURES / "evaluation")
    assert read_dice(stored / "evaluation") == pytest.approx(expected, abs=0.01)
    evaluations = stored / "evaluation", FIXTURES / "evaluation"
    assert command("compare", *evaluations, f"--output={stored}/comparison") == 0


def test_a_half_finished_study_continues(stored, phantoms):
    study = stored / "study"
    arguments = f"--config={stored}/study.py:demo", f"--data={phantoms}", f"--workdir={study}"
    assert command("study", *arguments) == 0
    assert read_metrics(study / "done/seed0") == read_metrics(FIXTURES / "study/done/seed0")
    assert "Resuming from step 50" in (study / "stopped/seed0/log.txt").read_text()
    assert_same_training(study / "stopped/seed0", FIXTURES / "expected")
    assert (study / "comparison/report.html").exists()


def test_a_stored_cross_validation_is_scored_again_without_training(stored, phantoms):
    crossval = stored / "crossval"
    assert command("crossval", *CONFIG, f"--data={phantoms}", f"--workdir={crossval}") == 0
    for fold in ("fold0", "fold1"):
        assert checkpoints.read_best_info(crossval / fold) == checkpoints.read_best_info(
            FIXTURES / "crossval" / fold
        )
    expected = read_dice(FIXTURES / "crossval/evaluation")
    assert read_dice(crossval / "evaluation") == pytest.approx(expected, abs=0.01)
