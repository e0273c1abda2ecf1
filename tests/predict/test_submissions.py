"""The archive for a portal, and the container's command."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import nibabel as nib
import numpy as np
import pytest
from support import ROOT, STORED_RUN, command, file_of, voxels

from brats_jax import api
from brats_jax.data.formats import nifti
from brats_jax.data.grids import Grid
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.errors import UserError
from brats_jax.labels import RELEASES
from brats_jax.predict import submission
from brats_jax.predict.outputs import PredictionWriter
from brats_jax.predict.submission import write_archive

EXPORTED = ROOT / "tests/fixtures/export1.zip"
IDS = ["BraTS-PED-00001-000", "BraTS-PED-00002-000"]
NAMES = [f"{case}.nii.gz" for case in IDS]


@pytest.fixture
def download(phantoms, tmp_path):
    """Its directory's name has no year, as under a container's /input."""
    for index, case in enumerate(IDS):
        (tmp_path / "input" / case).mkdir(parents=True)
        for sequence, suffix in dict(flair="t2f", t1="t1n", t1ce="t1c", t2="t2w").items():
            target = tmp_path / "input" / case / f"{case}-{suffix}.nii.gz"
            shutil.copy(file_of(phantoms, index, sequence), target)
    return tmp_path / "input"


def run_submission(data, archive, *extra_flags):
    flags = f"--run={STORED_RUN}", f"--data={data}", "--release=2023-ped"
    return command("predict", *flags, f"--submission={archive}", *extra_flags)


def test_a_submission_holds_the_labels_alone_and_only_if_all_are_there(download, tmp_path):
    archive, output = tmp_path / "send/it.zip", tmp_path / "out"
    assert run_submission(download, archive, f"--output={output}", "--uncertainty") == 0
    assert run_submission(download, archive) == 0
    assert [path.name for path in archive.parent.glob("[!.]*")] == ["it.zip"]
    with zipfile.ZipFile(archive) as zip_file:
        contents = {name: zip_file.read(name) for name in zip_file.namelist()}
    assert contents == {name: (output / name).read_bytes() for name in NAMES}
    assert set(np.unique(voxels(output / NAMES[0]))) == {0, 1, 2, 3}

    next(download.glob("*/*t1n*")).unlink()
    assert run_submission(download, archive) == 2
    assert [path.name for path in archive.parent.glob("[!.]*")] == ["it.zip.stale"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("anna", "is not named like"),
        ("BraTS.PED-00002-000", "is not named like"),
        ("BraTS-GLI-00001-000", "also known as 00001-000"),
    ],
)
def test_names_that_the_portal_would_refuse(name, message, download, tmp_path, capsys):
    directory = (download / IDS[1]).rename(download / name)
    for path in list(directory.iterdir()):
        path.rename(directory / path.name.replace(IDS[1], name))
    assert run_submission(download, tmp_path / "it.zip") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "it.zip").exists()


def test_a_model_is_not_replaced_by_a_submission(download, tmp_path):
    model = shutil.copy(EXPORTED, tmp_path / "model.zip")
    assert run_submission(download, model) == 2
    assert model.read_bytes() == EXPORTED.read_bytes()


@pytest.mark.parametrize(
    ("label", "field", "message"),
    [(4, None, "the label 4"), (1, "qoffset_x", "its qform"), (1, "srow_x", "its sform")],
)
def test_a_file_that_the_portal_would_drop(label, field, message, download, tmp_path):
    (case,), archive = find_cases(download / IDS[0], "2023-ped"), tmp_path / "it.zip"
    with pytest.raises(UserError, match="does not exist"):
        write_archive([case], PredictionWriter(tmp_path), archive)
    header = nib.load(case.files[0]).header
    if field:
        header[field] += 1e-4
    labels = np.full(header.get_data_shape(), label, np.uint8)
    nib.Nifti1Image(labels, None, header).to_filename(tmp_path / NAMES[0])
    with pytest.raises(UserError, match=message):
        write_archive([case], PredictionWriter(tmp_path), archive)
    assert not archive.exists()


def test_sequences_in_different_voxel_orders_are_refused(download, tmp_path, capsys):
    flair = next(download.glob("*/*t2f*"))
    nib.as_closest_canonical(nib.load(flair)).to_filename(flair)
    assert run_submission(download, tmp_path / "it.zip") == 2
    assert "are on different grids" in capsys.readouterr().err


def test_gliomas_of_2023_and_2024_go_to_the_portal_of_2025(download, tmp_path):
    cases = [
        dataclasses.replace(case, release=RELEASES[name])
        for case, name in zip(
            find_cases(download, "2023-gli"), ("2023-gli", "2024-gli"), strict=True
        )
    ]
    archive = tmp_path / "it.zip"
    submission.create_submission(
        api.load(STORED_RUN), cases, PredictionWriter(tmp_path / "out"), archive
    )
    with zipfile.ZipFile(archive) as zip_file:
        assert zip_file.namelist() == NAMES


@pytest.mark.skipif(sys.platform != "linux", reason="containers run Linux")
def test_the_containers_command_with_a_read_only_input_and_home(phantoms, download, tmp_path):
    home, output = tmp_path / "home", tmp_path / "output"
    for directory in (home, output):
        directory.mkdir()
    nifti.write_volume(np.zeros((2, 2, 2), np.uint8), Grid((2, 2, 2), np.eye(4)), output / NAMES[0])
    for path in [home, download, *download.rglob("*")]:
        path.chmod(0o555)
    # Without this capability, root obeys permissions too.
    as_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    assert subprocess.run([*as_user, "touch", home / "file"], capture_output=True).returncode

    _, *entry = json.loads(re.search("ENTRYPOINT (.*)", (ROOT / "Dockerfile").read_text())[1])
    entry = [w.replace("=/", f"={tmp_path}/") for w in entry]
    shutil.copy(EXPORTED, tmp_path / "model.zip")
    inherited = {k: v for k, v in os.environ.items() if k in ("PATH", "XLA_FLAGS", "JAX_PLATFORMS")}
    overrides = {"HOME": str(home), "PYTHONPATH": str(ROOT), "BRATS_RELEASE": "2025-ped"}
    # The arguments of an MLCube runner, which override the entry point's.
    entry += ["infer", f"--data_path={download}", f"--output_path={output}", "--parameters_file=a"]
    result = subprocess.run(
        [*as_user, sys.executable, *entry],
        env=inherited | overrides,
        cwd=home,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert not re.search("warn|error|cache", result.stderr, re.IGNORECASE)
    assert sorted(os.listdir(output)) == NAMES
    enhancing = voxels(file_of(phantoms, 0, "seg")) == 4
    assert np.median(voxels(output / NAMES[0])[enhancing]) == 1  # The paediatric label mapping.
