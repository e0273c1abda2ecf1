import gzip
import shutil

import nibabel as nib
import numpy as np
import pytest
import SimpleITK
from support import LPS, STORED_RUN, TINY_SLICES, command, file_of, read_csv, save, voxels

from brats_jax.data.formats import files
from brats_jax.data.layouts.discovery import find_cases, select_labelled_cases
from brats_jax.data.scans import read_scan
from brats_jax.errors import UserError


@pytest.fixture(autouse=True)
def hide_progress_bars(monkeypatch):
    """A bar appears after a second, so on a slow machine it would be among the error lines."""
    monkeypatch.setattr("brats_jax.data.parallel.tqdm", lambda items, *_, **__: items)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:2000])


def flip_bit(path):
    """Stored without compression, so only the checksum can tell."""
    content = bytearray(gzip.compress(gzip.decompress(path.read_bytes()), 0))
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def declare_huge_shape(path):
    header = nib.load(path).header
    header.set_data_shape((30_000, 30_000, 30_000))
    path.write_bytes(gzip.compress(header.binaryblock + bytes(1000)))


CORRUPTIONS = {
    "truncated": ("t1", truncate_file, "truncated"),
    "bit flip": ("t1", flip_bit, "corrupt"),
    "placeholder": (
        "flair",
        lambda p: p.write_text("version https://git-lfs.example\n"),
        "placeholder",
    ),
    "no bytes": ("t2", lambda p: p.write_bytes(b""), "placeholder"),
    "huge shape": ("t2", declare_huge_shape, "268,435,456"),
    "other shape": ("t2", lambda p: save(p, voxels(p)[1:]), "has the shape"),
    "shifted": ("seg", lambda p: save(p, voxels(p), LPS + np.eye(4, k=3)), "1.00 mm off"),
    "mirrored": ("t1", lambda p: save(p, voxels(p), np.eye(4)), "mm off"),
    "nan": ("t1ce", lambda p: save(p, np.where(voxels(p) > 500, np.nan, 1)), "NaN"),
    "empty": ("t1ce", lambda p: save(p, 0 * voxels(p)), "empty image"),
    "label 3": ("seg", lambda p: save(p, voxels(p).clip(max=3)), "labels 3, but release 2021"),
    "soft labels": ("seg", lambda p: save(p, voxels(p) * 0.9), "labels 0.9"),
    "brain mask": (
        "seg",
        lambda p: save(p, voxels(str(p).replace("_seg.", "_t1.")).clip(max=1)),
        "labels the whole brain",
    ),
    "broken link": ("t2", lambda p: (p.unlink(), p.symlink_to("gone")), "broken link"),
    "same twice": ("t1ce", lambda p: shutil.copy(str(p).replace("t1ce.", "t1."), p), "same image"),
    "two files": ("t2", lambda p: save(p.with_suffix(""), voxels(p)), "duplicate"),
}


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_each_error_names_its_case_and_file(name, own_phantoms, capsys):
    suffix, corrupt_file, message = CORRUPTIONS[name]
    corrupt_file(path := file_of(own_phantoms, 1, suffix))
    assert command("check", f"--data={own_phantoms}") == 2
    _, line = capsys.readouterr().err.splitlines()
    assert line.startswith("  BraTS2021_phantom01: ")
    assert message in line
    assert str(path) in line


@pytest.mark.parametrize("name", ["check", "train"])
def test_all_errors_are_reported_in_one_pass(name, own_phantoms, tmp_path, capsys):
    truncate_file(file_of(own_phantoms, 0, "t1"))
    file_of(own_phantoms, 0, "t2").unlink()
    file_of(own_phantoms, 1, "seg").unlink()
    for suffix in ("flair", "t1", "t1ce", "t2"):
        shutil.copy(file_of(own_phantoms, 2, suffix), file_of(own_phantoms, 3, suffix))
    extra_flags = [*TINY_SLICES, f"--workdir={tmp_path / 'run'}"] if name == "train" else []
    assert command(name, f"--data={own_phantoms}", *extra_flags) == 2
    error = capsys.readouterr().err
    assert all(
        text in error
        for text in ("truncated", "no t2 image", "no segmentation", "duplicate of case")
    )


def test_rounding_noise_and_headers_without_a_position_are_fine(own_phantoms, capsys):
    save(
        path := file_of(own_phantoms, 0, "t1"),
        voxels(path),
        LPS + 1e-5 * np.eye(4, k=1) + 1e-4 * np.eye(4, k=3),
    )
    save(path := file_of(own_phantoms, 0, "seg"), voxels(path), None)
    assert command("check", f"--data={own_phantoms}") == 0
    assert "No problems in 5 cases from 5 patients" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["a.mha", "a.nrrd"])
def test_a_corrupt_stream_is_refused_in_itks_formats(name, tmp_path):
    array = np.random.default_rng(0).integers(50, size=(20, 20, 20), dtype=np.int16)
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(array), str(path := tmp_path / name), True)
    content = path.read_bytes()
    path.write_bytes(content[:3000] + bytes(50) + content[3050:])
    with pytest.raises(UserError, match="corrupt"):
        files.read_volume(path)


def test_an_invalid_case_does_not_stop_the_others(own_phantoms, tmp_path, capsys):
    truncate_file(file_of(own_phantoms, 0, "t1"))
    file_of(own_phantoms, 2, "t2").unlink()
    assert (
        command(
            "predict", f"--run={STORED_RUN}", f"--data={own_phantoms}", f"--output={tmp_path}/out"
        )
        == 2
    )
    assert "2 of 5 cases were not predicted" in capsys.readouterr().err
    assert (
        len(list(tmp_path.glob("out/*.nii.gz"))) == len(read_csv(tmp_path / "out/volumes.csv")) == 3
    )


def test_a_corrupt_image_removes_no_case_from_the_scores(own_phantoms, tmp_path):
    def compute_dice(source, output, status):
        arguments = source, f"--data={own_phantoms}", f"--output={tmp_path / output}"
        assert command("evaluate", *arguments) == status
        return [float(row["dice"]) for row in read_csv(tmp_path / output / "cases.csv")]

    baseline = compute_dice(f"--run={STORED_RUN}", "baseline", 0)
    file_of(own_phantoms, 0, "flair").write_bytes(b"")
    assert compute_dice(f"--run={STORED_RUN}", "run", 2) == [0, 0, 0, *baseline[3:]] != baseline
    assert compute_dice(f"--predictions={tmp_path}/baseline/predictions", "files", 0) == baseline


def test_unrelated_files_and_empty_directories_are_separate_errors(own_phantoms, capsys):
    shutil.copy(file_of(own_phantoms, 0, "t1"), own_phantoms / "template_t1.nii.gz")
    (own_phantoms / "BraTS2021_phantom09").mkdir()
    (own_phantoms / "notes").mkdir()
    assert command("check", f"--data={own_phantoms}") == 2
    error = capsys.readouterr().err
    assert {line.split(":")[0].strip() for line in error.splitlines()[1:]} == {
        "template",
        "BraTS2021_phantom09",
    }
    assert command("check", f"--data={file_of(own_phantoms, 0, 't1').parent}") == 0


@pytest.mark.parametrize("name", ["BraTS2021_phantom09", "LGG"])
def test_a_directory_that_is_a_broken_link_is_reported(name, own_phantoms, capsys):
    (own_phantoms / name).symlink_to(own_phantoms / "unmounted")
    assert command("check", f"--data={own_phantoms}") == 2
    _, line = capsys.readouterr().err.splitlines()[:2]
    assert f"{own_phantoms / name} is a broken link" in line
    assert name in [
        case.id for case in select_labelled_cases(find_cases(own_phantoms), own_phantoms)
    ]


@pytest.mark.parametrize(("name", "table"), [("predict", "volumes.csv"), ("evaluate", "cases.csv")])
def test_a_table_of_cases_is_never_replaced(name, table, phantoms, tmp_path, capsys):
    columns = ["flair", "t1", "t1ce", "t2", "seg"]
    paths = [str(file_of(phantoms, 0, column)) for column in columns]
    text = f"case,{','.join(columns)}\nBraTS2021_0,{','.join(paths)}\n"
    (tmp_path / table).write_text(text)
    flags = f"--run={STORED_RUN}", f"--data={tmp_path / table}", f"--output={tmp_path}"
    assert command(name, *flags) == 2
    assert "would be replaced" in capsys.readouterr().err
    assert (tmp_path / table).read_text() == text


def test_a_first_image_without_a_position_cannot_set_another_spacing(tmp_path):
    image = np.arange(64, dtype=np.int16).reshape(4, 4, 4)
    save(tmp_path / "a_flair.nii", image, None)
    save(tmp_path / "a_t1.nii", image.T, np.diag([-0.5, -0.5, 3, 1]))
    with pytest.raises(UserError, match=r"spacing \[0.5, 0.5, 3.0\] mm, not \[1.0, 1.0, 1.0\]"):
        read_scan(find_cases(tmp_path, "2021")[0], ["flair", "t1"], with_ground_truth=False)
