"""The API and the commands give a case the same labels, and each model its own normalisation."""

import json

import numpy as np
import pytest
from support import STORED_RUN, TINY_SLICES, command, file_of, save, voxels

from brats_jax import api
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.labels import SEQUENCES
from brats_jax.predict.segmentation import read_case_input


def test_a_case_that_names_no_release_gets_the_models_label_values(phantoms, tmp_path):
    directory = tmp_path / "case7"
    for sequence in SEQUENCES:
        save(directory / f"case7_{sequence}.nii.gz", voxels(file_of(phantoms, 0, sequence)))
    record = {"patient": "case7", "release": "unstated", "trust_names": False}
    (directory / "prepared.json").write_text(json.dumps(record))
    flags = f"--run={STORED_RUN}", f"--data={directory}", f"--output={tmp_path / 'output'}"
    assert command("predict", *flags) == 0
    labels = api.segment(api.load(STORED_RUN), directory).labels
    assert labels.max() == 4
    np.testing.assert_array_equal(labels, voxels(tmp_path / "output" / "case7.nii.gz"))


@pytest.mark.slow
def test_ct_statistics_of_the_training_cases_reach_runs_and_exports(tmp_path):
    """Each case's labelled voxels are 20 HU below and above 100 times its index."""
    data, run, export = tmp_path / "data", tmp_path / "run", tmp_path / "model.zip"
    for index in range(3):
        image = np.random.default_rng(index).integers(-1000, 1000, (20, 20, 6), np.int16)
        labels = np.zeros(image.shape, np.uint8)
        labels[4:12], image[4:8], image[8:12] = 1, 100 * index - 20, 100 * index + 20
        save(data / "imagesTr" / f"case{index}_0000.nii.gz", image)
        save(data / "labelsTr" / f"case{index}.nii.gz", labels)
    description = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "mass": 1}}
    (data / "dataset.json").write_text(json.dumps(description))
    flags = "--config.train.steps=2", "--config.data.fold=all", f"--workdir={run}"
    assert command("train", *TINY_SLICES, f"--data={data}", *flags) == 0
    assert command("export", f"--run={run}", f"--output={export}") == 0

    expected = (image.T.clip(-20, 220) - 100) / np.std([-20, 20, 80, 120, 180, 220])
    for path in (run, export):
        (volume,) = read_case_input(find_cases(data)[2], api.load(path)).volumes.values()
        np.testing.assert_allclose(volume.fetch_unpadded(volume.image)[..., 0], expected, atol=1e-3)

    # A run that stores no normalisation is z-scored, also beside one that does.
    config = json.loads((run / "config.json").read_text())
    del config["run"]["normalisations"]
    (run / "config.json").write_text(json.dumps(config))
    probabilities = []
    for paths in ([run], [export], [run, export]):
        ensemble = api.load(*paths)
        prediction = ensemble(read_case_input(find_cases(data)[2], ensemble).volumes)
        probabilities.append(prediction.fetch_probability("mass"))
    zscored, standardised, mean = probabilities
    assert np.abs(zscored - standardised).max() > 1e-3
    np.testing.assert_allclose(mean, (zscored + standardised) / 2, atol=1e-6)
