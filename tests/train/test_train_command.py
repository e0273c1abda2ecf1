"""What `train` writes to a run directory, and what it refuses to replace."""

import json
import shutil

import pytest
from support import TINY_SLICES, command, file_of, save, train, voxels

from brats_jax.runs.metrics import read_metrics


def test_run_directory_has_the_documented_files(omnet_run):
    config = json.loads((omnet_run / "config.json").read_text())
    assert (config["format_version"], config["train"]["steps"]) == (3, 240)
    assert {"data_fingerprint", "versions"} < config["run"].keys()
    split = json.loads((omnet_run / "split.json").read_text())
    assert (len(split["train"]), len(split["validation"])) == (4, 1)
    *_, last = lines = read_metrics(omnet_run)
    assert all(
        {"step", "loss", "samples_per_second", "input_wait_seconds"} < li.keys() for li in lines
    )
    assert last["loss"] == pytest.approx(sum(v for k, v in last.items() if k.startswith("loss/")))
    assert last["validation/dice"] > 0.7


def test_validation_loss_is_logged_ten_times_and_decreases(slice_run):
    losses = [
        line["validation_loss"] for line in read_metrics(slice_run) if "validation_loss" in line
    ]
    assert len(losses) == 10
    assert losses[-1] < 0.5 * losses[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--config.seed=1", "seed was 0, and is now 1"),
        ("--config.train.steps=5", "cannot shrink"),
        ("--config.seed=0", "data"),
    ],
)
def test_different_experiment_is_not_overwritten(
    change, message, slice_run, own_phantoms, tmp_path, capsys
):
    slice_run = shutil.copytree(slice_run, tmp_path / "run")
    if message == "data":
        save(path := file_of(own_phantoms, 0, "seg"), 0 * voxels(path))
    before = (slice_run / "config.json").read_bytes()
    assert (
        command("train", *TINY_SLICES, change, f"--data={own_phantoms}", f"--workdir={slice_run}")
        == 2
    )
    assert message in capsys.readouterr().err.partition("different experiment")[2]
    assert (slice_run / "config.json").read_bytes() == before


def test_config_json_reproduces_the_run(slice_run, phantoms, tmp_path):
    config = f"--config={slice_run}/config.json"
    train([config], phantoms, tmp_path)
    losses = [[line["loss"] for line in read_metrics(run)] for run in (tmp_path, slice_run)]
    assert losses[0] == losses[1]
