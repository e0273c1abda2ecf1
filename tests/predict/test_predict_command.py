"""Predicting with the command and the API."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from support import LPS, STORED_RUN, command, file_of, read_csv, save, voxels

from brats_jax import api
from brats_jax.data.layouts.single_case import create_single_case, find_model_release
from brats_jax.labels import RELEASES, SEQUENCES

CASE_ID = "BraTS2021_phantom00"


def run_predict(data, output, *flags, run=STORED_RUN):
    return command("predict", f"--run={run}", f"--data={data}", f"--output={output}", *flags)


def read_volumes(directory):
    return {row["case"]: row for row in read_csv(directory / "volumes.csv")}


def copy_run_with_overrides(directory, section, **values):
    shutil.copytree(STORED_RUN, directory)
    config = json.loads((directory / "config.json").read_text())
    config[section] |= values
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def copy_case(phantoms, directory, name):
    (directory / name).mkdir(parents=True)
    for sequence in SEQUENCES:
        shutil.copy(file_of(phantoms, 0, sequence), directory / name / f"{name}_{sequence}.nii.gz")
    return directory / name


def test_predictions_have_the_input_header_and_consistent_maps(slice_run, phantoms, tmp_path):
    source, name = file_of(phantoms, 0, "flair"), "BraTS2021_phantom00"
    options = "--probabilities", "--uncertainty", "--flips", "--postprocess=none"
    assert (
        command(
            "predict",
            f"--run={slice_run}",
            f"--data={source.parent}",
            f"--output={tmp_path}",
            *options,
        )
        == 0
    )
    written = nib.load(tmp_path / f"{name}.nii.gz")
    for field in ("dim", "pixdim", "qform_code", "sform_code", "srow_x", "quatern_d"):
        np.testing.assert_array_equal(written.header[field], nib.load(source).header[field])
    labels = np.asarray(written.dataobj)
    assert set(np.unique(labels)) == {0, 1, 2, 4}
    p = voxels(tmp_path / f"probabilities/{name}_prob_WT.nii.gz")
    np.testing.assert_array_equal(p > 0.5, labels > 0)
    np.testing.assert_allclose(
        voxels(tmp_path / f"{name}_unc_whole.nii.gz"), 100 - abs(200 * p - 100), atol=0.51
    )
    (row,) = read_csv(tmp_path / "volumes.csv")
    assert float(row["ET_ml"]) == (labels == 4).sum() / 1000


def test_api_averages_probabilities_and_accepts_arrays(omnet_run, slice_run, phantoms):
    case = file_of(phantoms, 0, "seg").parent
    a, b = (api.segment(api.load(run), case).probabilities["TC"] for run in (omnet_run, slice_run))
    both = api.load(omnet_run, slice_run, weights=[3, 1])
    images = {name: voxels(file_of(phantoms, 0, name)) for name in SEQUENCES}
    result = api.segment_arrays(both, images, LPS, release="2023-gli")
    np.testing.assert_allclose(result.probabilities["TC"], 0.75 * a + 0.25 * b, atol=1e-6)
    assert api.score(result.labels == 3, voxels(file_of(phantoms, 0, "seg")) == 4)["dice"] > 0.7


def test_missing_t1ce_needs_the_flag_and_is_recorded(own_phantoms, tmp_path, capsys):
    run = copy_run_with_overrides(tmp_path / "run", "augment", drop_sequences=0.1)
    t1ce, output = file_of(own_phantoms, 0, "t1ce"), tmp_path / "out"
    t1ce.unlink()
    assert (
        run_predict(t1ce.parent, output, "--without_t1ce") == 2
    )  # It never trained to do without.
    assert run_predict(t1ce.parent, output, run=run) == 2
    assert "--without_t1ce" in capsys.readouterr().err
    assert run_predict(t1ce.parent, output, "--without_t1ce", "--probabilities", run=run) == 0
    row = read_volumes(output)[CASE_ID]
    assert (row["missing"], row["unreliable"]) == ("t1ce", "TC ET")
    notes = [nib.load(path).header["descrip"].item() for path in output.rglob("*.nii.gz")]
    assert notes == [b"Without t1ce: TC ET unreliable"] * 4


def test_nonzero_background_gives_the_same_labels(phantoms, tmp_path):
    ensemble, affine = api.load(STORED_RUN), nib.load(file_of(phantoms, 0, "t1")).affine
    clean = {name: voxels(file_of(phantoms, 0, name)) for name in SEQUENCES}
    for name, image in clean.items():
        save(tmp_path / f"{CASE_ID}_{name}.nii.gz", np.float32(image) / 4 - 100, affine)
    expected = api.segment_arrays(ensemble, clean, affine, release="2021").labels
    assert expected.any()
    np.testing.assert_array_equal(api.segment(ensemble, tmp_path).labels, expected)


def test_model_trained_with_skulls_refuses_a_skull_stripped_scan(real_data, tmp_path, capsys):
    run = copy_run_with_overrides(tmp_path / "run", "run", anatomy="head")
    case = real_data / "brats2018_8bit/val/Brats18_2013_11_1"
    assert run_predict(case, tmp_path / "out", run=run) == 2
    assert "it is skull-stripped, but run was trained on" in capsys.readouterr().err
    assert not list((tmp_path / "out").iterdir())


def test_default_postprocessing_applies_only_to_known_tumour_types(phantoms, tmp_path):
    glioma, metastasis = "BraTS-GLI-00001-000", "BraTS-MET-00001-000"
    for name in (glioma, metastasis):
        copy_case(phantoms, tmp_path / "data", name)

    def get_postprocessing(*flags):
        assert run_predict(tmp_path / "data", tmp_path / "out", *flags) == 0
        return [row["postprocess"] for row in read_volumes(tmp_path / "out").values()]

    assert get_postprocessing() == ["unsure", "none"]
    assert get_postprocessing("--postprocess=components") == ["components", "components"]


def test_weighted_majority_selects_the_postprocessing(tmp_path):
    other = copy_run_with_overrides(tmp_path / "run", "predict", postprocess="both")
    chosen = [
        api.load(STORED_RUN, other, weights=weights).select_postprocessing("glioma")
        for weights in ([2, 1], [1, 1], [1, 2])
    ]
    assert chosen == ["unsure", "none", "both"]


def test_single_case_needs_no_table_and_no_release(phantoms, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("BRATS_DATA", str(tmp_path / "elsewhere"))
    case = copy_case(phantoms, tmp_path, "anna")
    flags = [f"--{name}={case}/anna_{name}.nii.gz" for name in SEQUENCES]
    start = "predict", f"--run={STORED_RUN}", f"--output={tmp_path}/out"
    assert command(*start, *flags) == 0
    assert "numbering of 2021: 0 background, 1 non_enhancing" in capsys.readouterr().out
    expected = api.segment(api.load(STORED_RUN), case, "2021").labels
    np.testing.assert_array_equal(voxels(tmp_path / "out/anna.nii.gz"), expected)

    assert command(*start, *flags, "--release=2023-gli") == 0
    assert set(np.unique(voxels(tmp_path / "out/anna.nii.gz"))) == {0, 1, 2, 3}
    for invalid_flags, message in [
        (flags[1:], "needs --flair"),
        ([*flags, f"--data={phantoms}"], "exclude each other"),
        ([*flags, f"--t2={case}/anna_t1.nii.gz"], "are the same image"),
        ([*flags, f"--t2={case}/absent.nii.gz"], "does not exist"),
    ]:
        assert command(*start, *invalid_flags) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "labels", "trained_on", "expected"),
    [
        ("scan", "2021", ["2018"], "2018"),
        ("scan", "2021", [], "2023-gli"),
        ("scan", "2024-ped", [], "2024-ped"),
        ("scan", "2024-men-rt", [], "2024-men-rt"),
        ("BraTS2021_00001", "2021", ["2023-gli"], "2021"),
        ("BraTS-MET-00001-000", "2025-met", ["2025-met"], "2025-met"),
    ],
)
def test_single_case_label_mapping(name, labels, trained_on, expected, tmp_path):
    fallback = find_model_release(RELEASES[labels].scheme, trained_on)
    case = create_single_case({"t1ce": tmp_path / f"{name}_t1ce.nii.gz"}, None, fallback)
    assert (case.id, case.release.name) == (name, expected)


def test_api_scores_by_the_rules_of_a_year():
    truth = np.zeros((30, 12, 12), bool)
    truth[2:8, 2:8, 2:8] = True
    predicted = truth.copy()
    predicted[28, 10, 10] = True
    scores = [api.score(predicted, truth, rules=year, region="ET") for year in ("2023", "2024")]
    assert [score["lesion_dice"] for score in scores] == [0.5, 1.0]
