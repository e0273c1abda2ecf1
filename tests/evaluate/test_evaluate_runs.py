"""Evaluating trained runs and ensembles."""

import json

import numpy as np
import pytest
from support import TINY_OMNET, TINY_SLICES, command, file_of, read_csv, save, train, voxels

from brats_jax.runs.metrics import read_metrics


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


def test_ensemble_evaluation_scores_each_member_and_the_mean(
    omnet_run, slice_run, phantoms, tmp_path, capsys
):
    runs, data = [f"--run={omnet_run}", f"--run={slice_run}"], f"--data={phantoms}"
    assert (
        command("evaluate", *runs, "--weight=0", "--weight=2", data, f"--output={tmp_path}/runs")
        == 0
    )
    assert "4 cases are of patients in a run's training set" in capsys.readouterr().out
    first, second, ensemble, postprocessed = read_summary(tmp_path / "runs")["table"]
    assert (first["source"], second["source"]) == (omnet_run.name, slice_run.name)
    assert first["mean Dice"] != second["mean Dice"] == ensemble["mean Dice"] > 0.7
    assert "post-processing" in postprocessed["source"]
    assert (
        command(
            "evaluate",
            f"--predictions={tmp_path}/runs/predictions",
            data,
            f"--output={tmp_path}/files",
        )
        == 0
    )
    tables = [read_csv(tmp_path / name / "cases.csv") for name in ("files", "runs")]
    assert all(a.items() < b.items() for a, b in zip(*tables, strict=True))
    assert read_csv(tmp_path / "files/lesions.csv") == read_csv(tmp_path / "runs/lesions.csv")

    assert command("evaluate", runs[0], data, "--held_out", f"--output={tmp_path}/held") == 0
    held_out = read_summary(tmp_path / "held")
    assert held_out["cases"] == 1
    assert held_out["table"][0]["mean Dice"] == pytest.approx(
        read_metrics(omnet_run)[-1]["validation/dice"], abs=2e-3
    )


@pytest.mark.slow
def test_custom_channels_and_labels_work_with_a_missing_sequence(phantoms, tmp_path, capsys):
    data, run = tmp_path / "data", tmp_path / "run"
    for i in range(4):
        for channel, name in enumerate(["flair", "t2"]):
            save(data / f"imagesTr/c{i}_000{channel}.nii.gz", voxels(file_of(phantoms, i, name)))
        save(
            data / f"labelsTr/c{i}.nii.gz", np.uint8(7) * (voxels(file_of(phantoms, i, "seg")) > 0)
        )
    description = {
        "channel_names": {"0": "ADC", "1": "DWI"},
        "labels": {"background": 0, "stroke": 7},
    }
    (data / "dataset.json").write_text(json.dumps(description))
    assert command("train", *TINY_OMNET, f"--data={data}", f"--workdir={run}") == 2
    assert "one head" in capsys.readouterr().err
    train(TINY_SLICES, data, run, "--config.augment.drop_sequences=0.3")
    (data / "imagesTr/c0_0001.nii.gz").unlink()
    assert command("evaluate", f"--run={run}", f"--data={data}", f"--output={tmp_path}/out") == 0
    assert read_summary(tmp_path / "out")["regions"]["stroke"]["dice"]["mean"] > 0.7
    assert set(np.unique(voxels(tmp_path / "out/predictions/c0.nii.gz"))) == {0, 7}
    assert command("predict", f"--run={run}", f"--data={data}", f"--output={data}/labelsTr") == 2
    assert "would be replaced" in capsys.readouterr().err
