"""Which files `predict` writes, keeps and refuses to replace."""

import os
import shutil
import signal

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from support import STORED_RUN, command, file_of, read_csv, save, voxels

from brats_jax.data.formats import files
from brats_jax.errors import UserError
from brats_jax.labels import SEQUENCES
from brats_jax.predict.output_kinds import PREDICTION
from brats_jax.predict.outputs import PredictionWriter
from brats_jax.runtime import threads
from brats_jax.runtime.output_directory import MANIFEST_PREFIX

CASE_ID = "BraTS2021_phantom00"


def run_predict(data, output_directory, *flags):
    paths = f"--run={STORED_RUN}", f"--data={data}", f"--output={output_directory}"
    return command("predict", *paths, *flags)


def read_volumes(directory):
    return {row["case"]: row for row in read_csv(directory / "volumes.csv")}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def case_directory(phantoms):
    return phantoms / CASE_ID


def test_failed_case_leaves_only_stale_files(own_phantoms, tmp_path, capsys):
    output = tmp_path / "out"
    assert run_predict(own_phantoms, output, "--uncertainty") == 0
    (output / "notes.txt").write_text("notes")
    rows, flair = read_volumes(output), file_of(own_phantoms, 0, "flair")
    content = flair.read_bytes()
    flair.write_bytes(content[:2000])

    assert run_predict(flair.parent, output) == 2
    assert "4 earlier files were not replaced" in capsys.readouterr().out
    assert [path.suffix for path in output.glob(f"{CASE_ID}*")] == [".stale"] * 4
    assert read_volumes(output) == {case: row for case, row in rows.items() if case != CASE_ID}

    flair.write_bytes(content)
    assert run_predict(flair.parent, output, "--uncertainty") == 0
    assert not list(output.glob("*.stale"))
    assert read_volumes(output) == rows
    assert (output / "notes.txt").read_text() == "notes"
    enhancing_count = np.count_nonzero(voxels(output / f"{CASE_ID}.nii.gz") == 4)
    assert float(rows[CASE_ID]["ET_ml"]) == pytest.approx(enhancing_count / 1000) != 0


@pytest.mark.parametrize("name", ["=1+1", "'quoted", os.fsdecode(b"M\xfcller")], ids=ascii)
def test_case_id_that_needs_escaping_keeps_one_row(name, phantoms, tmp_path):
    (case := tmp_path / name).mkdir()
    for sequence in SEQUENCES:
        shutil.copy(file_of(phantoms, 0, sequence), case / f"{name}_{sequence}.nii.gz")
    for _ in range(2):
        assert run_predict(case, tmp_path / "out", "--release=2021") == 0
    assert len(read_csv(tmp_path / "out/volumes.csv")) == 1


@pytest.mark.parametrize("name", ["volumes.csv", f"{CASE_ID}.nii.gz"])
def test_users_file_is_refused_before_anything_changes(name, phantoms, tmp_path, capsys):
    shutil.copy(file_of(phantoms, 0, "seg"), tmp_path / name)
    contents = read_files(tmp_path)
    assert run_predict(phantoms, tmp_path) == 2
    assert "would be replaced" in capsys.readouterr().err
    assert read_files(tmp_path) == contents


def test_directory_without_manifest_is_reused_unless_edited(case_directory, tmp_path):
    flags = "--probabilities", "--uncertainty", "--pictures"
    for _ in range(2):
        assert run_predict(case_directory, tmp_path, *flags) == 0
        for manifest in list(tmp_path.rglob(f"{MANIFEST_PREFIX}*")):
            manifest.unlink()
    labels = voxels(path := tmp_path / f"{CASE_ID}.nii.gz").copy()
    labels[0, 0, 0] = 1
    save(path, labels, nib.load(path).affine)
    contents = read_files(tmp_path)
    assert run_predict(case_directory, tmp_path, *flags) == 2
    assert read_files(tmp_path) == contents


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd"])
@pytest.mark.parametrize("note", ["", "Without t1ce: TC ET unreliable"])
def test_prediction_is_distinguished_from_another_tools_volume(suffix, note, tmp_path):
    labels = np.random.default_rng(0).integers(3, size=(6, 7, 8), dtype=np.uint8)
    truth, prediction = tmp_path / f"truth{suffix}", tmp_path / f"prediction{suffix}"
    sitk.WriteImage(sitk.GetImageFromArray(labels.T), truth, useCompression=True)
    files.write_volume_like(truth, labels, prediction, note=note)
    PREDICTION.claim_paths([prediction])
    with pytest.raises(UserError, match="not an unmodified output"):
        PREDICTION.claim_paths([truth])


def test_data_set_directory_is_refused_unchanged(case_directory, tmp_path):
    assert run_predict(case_directory, tmp_path / "out") == 0
    labels_directory = (tmp_path / "out").rename(tmp_path / "labelsTr")
    assert run_predict(case_directory, labels_directory) == 2
    assert list(read_volumes(labels_directory)) == [CASE_ID]


def test_sigterm_keeps_finished_cases_in_the_volume_table(phantoms, tmp_path, monkeypatch):
    write_case = PredictionWriter.write_case

    def write_and_signal(*args):
        write_case(*args)
        assert callable(signal.getsignal(signal.SIGTERM))  # Otherwise it would end pytest.
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(PredictionWriter, "write_case", write_and_signal)
    monkeypatch.setattr(threads, "MAX_THREADS", 1)
    assert run_predict(phantoms, tmp_path) == 75
    finished_ids = {path.name.removesuffix(".nii.gz") for path in tmp_path.glob("*.nii.gz")}
    assert set(read_volumes(tmp_path)) == finished_ids
    assert 0 < len(finished_ids) < 5
