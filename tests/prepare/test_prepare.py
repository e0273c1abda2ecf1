"""`prepare` and `predict --raw`, on scans whose motion is known."""

import dataclasses
import gzip
import hashlib
import json
import shutil
import sys

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image, ImageColor
from scanner import (
    AFFINE,
    POSITIONS,
    TUMOUR_CENTRE,
    acquire_scan,
    compute_centroid,
    compute_radius,
    make_motion,
    make_subject,
    measure_transform_error,
)
from scipy import ndimage
from support import STORED_RUN, command, file_of, read_csv, save, voxels

from brats_jax.data.checks.skull import is_skull_stripped
from brats_jax.data.grids import Grid
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.data.leakage import TrainingSet
from brats_jax.data.pseudonyms import hash_patient
from brats_jax.data.splits import split_by_patient
from brats_jax.labels import SEQUENCES
from brats_jax.prepare import brain_mask, pipeline, qc_image, registration
from brats_jax.prepare.dicom.studies import SeriesOverrides
from brats_jax.prepare.discovery import find_raw_cases
from brats_jax.prepare.images import to_image
from brats_jax.reporting.overlays import COLOURS

BRAIN_POINTS = POSITIONS[compute_radius() < 1][::200]
ONLY_T1CE = "--release=2024-men-rt"  # Nothing to register, so these tests are quick.


@pytest.fixture
def fewer_samples(monkeypatch):
    levels = tuple(level._replace(sample_count=8000) for level in registration.REFINEMENT_LEVELS)
    monkeypatch.setattr(registration, "REFINEMENT_LEVELS", levels)
    monkeypatch.setattr(
        registration, "SEARCH_LEVEL", registration.SEARCH_LEVEL._replace(sample_count=1500)
    )


def run_prepare(tmp_path, *flags, data="raw"):
    return command("prepare", f"--data={tmp_path / data}", f"--output={tmp_path / 'out'}", *flags)


def read_record(directory):
    return json.loads((directory / "prepared.json").read_text("utf-8"))


def test_known_motions_are_undone_and_another_patient_or_a_mirror_image_is_refused(
    tmp_path, capsys, fewer_samples
):
    images, labels = make_subject(0)
    motions = {
        "t1ce": make_motion(),
        "t1": make_motion((5, -4, 3), (3, -6, 2)),
        "t2": make_motion((0, 10, 20), (150, -90, 200)),
        "flair": make_motion((-12, 0, 6), (10, 12, -9)),
    }
    views = {
        "t1ce": {"tilt": (8, 0, 3)},
        "t1": {"slice_axis": 0, "thickness_mm": 5},
        "t2": {"slice_axis": 1, "thickness_mm": 5, "tilt": (-15, 0, 0)},
        "flair": {"thickness_mm": 4, "pixel_mm": 2.5},
    }
    scans = {name: acquire_scan(images[name], motions[name], **views[name]) for name in SEQUENCES}
    scans["t1"] = scans["t1"][0][..., None], scans["t1"][1]
    scans["t2"] = scans["t2"][0][:, :, :-10], scans["t2"][1]  # Without the front of the brain.
    for name, (array, affine) in scans.items():
        for case in ("ann", "bob"):
            (tmp_path / "raw" / case).mkdir(parents=True, exist_ok=True)
            scaled = nib.Nifti1Image(array, affine, dtype=np.int16 if name == "t1" else None)
            scaled.to_filename(tmp_path / "raw" / case / f"{name}.nii")
    save(
        tmp_path / "raw/ann/seg.nii",
        *acquire_scan(labels, motions["flair"], order=0, **views["flair"]),
    )
    other_patient, _ = make_subject(1, tumour=(-20, -35, 0), ventricle=(12, 18, 7))
    save(tmp_path / "raw/bob/flair.nii", scans["flair"][0][::-1], scans["flair"][1])
    save(tmp_path / "raw/bob/t2.nii", *acquire_scan(other_patient["t2"], make_motion()))

    assert command("check", f"--data={tmp_path / 'raw/ann'}", "--release=2021") == 2
    assert "register it with prepare or predict --raw" in capsys.readouterr().err
    assert run_prepare(tmp_path) == 2
    assert "Say so with --release" in capsys.readouterr().err
    assert run_prepare(tmp_path, "--release=2021") == 2
    flair, t2 = capsys.readouterr().err.split("1 of 2 cases were not prepared:\n")[1].splitlines()
    assert "bob: the registration of its flair to its t1ce has failed: its mirror image" in flair
    assert "bob: the registration of its t2 to its t1ce has failed: they agree by 0.0" in t2
    assert not (tmp_path / "out/bob").exists()
    assert "bob: refused" in (tmp_path / "out/report.html").read_text("utf-8")

    ann = tmp_path / "out/ann"
    for name in SEQUENCES:
        assert measure_transform_error(ann / f"{name}.tfm", motions[name], BRAIN_POINTS) < 1
        assert nib.load(ann / f"ann_{name}.nii.gz").header.get_zooms() == pytest.approx((1, 1, 1))
    assert set(np.unique(voxels(ann / "ann_seg.nii.gz"))) == {0, 2, 4}
    np.testing.assert_allclose(
        compute_centroid(ann / "ann_seg.nii.gz", [2, 4]), TUMOUR_CENTRE, atol=1
    )
    enhancing = voxels(ann / "ann_seg.nii.gz") == 4
    assert np.median(voxels(ann / "ann_t1ce.nii.gz")[enhancing]) > 900
    assert command("check", f"--data={tmp_path / 'out'}") == 0
    assert "Release 2021 (1)" in capsys.readouterr().out


def test_masks_are_used_or_refused_and_no_qc_image_has_the_nose(tmp_path, capsys, monkeypatch):
    images, labels = make_subject(0, has_skull=True)
    good = compute_radius() < 1.02
    masks = {
        "good": good,
        "shifted": np.roll(good, 5, 1),
        "head": images["t1ce"] > 40,
        "cut": good & (compute_radius(14, TUMOUR_CENTRE) > 1),
    }
    for case in [*masks, "none"]:
        save(tmp_path / "raw" / case / "t1ce.nii", images["t1ce"], AFFINE)
    for case, mask in masks.items():
        save(tmp_path / "raw" / case / "brain_mask.nii", mask.astype(np.uint8), AFFINE)
    save(tmp_path / "raw/cut/seg.nii", (labels > 0).astype(np.uint8), AFFINE)
    monkeypatch.setitem(sys.modules, "deepbet.bet", None)
    brain_mask._load_extractor.cache_clear()

    is_unchanged = []

    def render_image(sequences, *rest, render=qc_image.render_qc_image):
        """Anything that the nose adds to the image is a part of the face."""
        without_nose = {
            name: np.where(values > 1500, 0, values) for name, values in sequences.items()
        }
        assert (sequences["t1ce"] > 1500).sum() > 1000
        image = render(sequences, *rest)
        is_unchanged.append(image == render(without_nose, *rest))
        return image

    monkeypatch.setattr(qc_image, "render_qc_image", render_image)
    assert run_prepare(tmp_path, ONLY_T1CE) == 2
    lines = capsys.readouterr().err.split("were not prepared:\n")[1].splitlines()
    errors = dict(line.strip().split(": ", 1) for line in lines)
    assert errors.keys() == {"shifted", "head", "cut", "none"}
    assert "cuts through the brain" in errors["shifted"]
    assert "where a brain has" in errors["head"]
    assert "of its truth lies outside" in errors["cut"]
    assert 'pip install ".[strip]"' in errors["none"]
    assert is_unchanged == [True] * 4

    stripped = voxels(tmp_path / "out/good/good_t1ce.nii.gz")
    assert np.count_nonzero(stripped) == pytest.approx(27 * good.sum(), rel=0.02)
    pixels = np.asarray(Image.open(tmp_path / "out/good/picture.png").convert("RGB"))[50:]
    assert (pixels == ImageColor.getrgb(COLOURS[0])).all(-1).sum() > 1000  # The mask's outline.
    assert run_prepare(tmp_path, ONLY_T1CE, "--accept=cut", data="raw/cut") == 0
    assert "cut: Accepted, though" in capsys.readouterr().out


@pytest.mark.parametrize("t1ce_has_skull", [True, False])
def test_no_qc_image_has_the_face_of_another_sequence(tmp_path, monkeypatch, t1ce_has_skull):
    """Where the T1ce has no face to locate it by, or a failed registration moves it."""
    head = make_subject(0, has_skull=True)[0]
    save(tmp_path / "a/t1ce.nii", head["t1ce"] * (t1ce_has_skull or compute_radius() < 1), AFFINE)
    save(
        tmp_path / "a/t2.nii", np.where(compute_radius() > 1.25, 9 * head["t2"], head["t2"]), AFFINE
    )
    save(tmp_path / "a/brain_mask.nii", (compute_radius() < 1).astype(np.uint8), AFFINE)
    shift = sitk.Euler3DTransform((0, 0, 0), 0, 0, 0, (0, -70 * t1ce_has_skull, 0))
    result = registration.Registration(shift, 0.0 if t1ce_has_skull else 0.5, 0.0)
    monkeypatch.setattr(registration.FixedImage, "register_image", lambda *_: result)
    displayed = []

    def render_image(sequences, display_mask, mask, truth):
        displayed.append(sequences["t2"][display_mask])
        return b""

    monkeypatch.setattr(qc_image, "render_qc_image", render_image)
    (case,) = find_raw_cases(tmp_path, None, SeriesOverrides())
    pipeline.prepare_case(case, pipeline.PreparationOptions())
    assert 1000 < displayed[0].max() < 3000  # The ventricle, but neither skin nor nose.


def test_a_head_keeps_its_skull_and_its_truth_moves_with_the_named_sequence(
    tmp_path, capsys, fewer_samples
):
    images, labels = make_subject(0, has_skull=True)
    motion = make_motion(shift_mm=(6, -9, 3))
    save(tmp_path / "raw/a/t1ce.nii", images["t1ce"], AFFINE)
    for name, array in {"flair": images["flair"], "seg": (labels > 0).astype(np.uint8)}.items():
        save(tmp_path / f"raw/a/{name}.nii", np.roll(array, (2, -3, 1), (0, 1, 2)), AFFINE)
    assert run_prepare(tmp_path, ONLY_T1CE, "--keep_skull", "--truth_on=flair") == 0
    assert measure_transform_error(tmp_path / "out/a/flair.tfm", motion, BRAIN_POINTS) < 1
    np.testing.assert_allclose(
        compute_centroid(tmp_path / "out/a/a_seg.nii.gz", [1]), TUMOUR_CENTRE, atol=1
    )
    assert command("check", f"--data={tmp_path / 'out'}") == 0
    assert "not skull-stripped" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("similarity", "mirror_similarity", "residual_mm", "is_refused"),
    [
        (0.069, 0.039, 0.0, False),
        (0.025, 0.004, 0.9, False),
        (0.042, 0.006, 6.8, True),
        (0.030, 0.020, 0.9, True),
        (0.010, 0.002, 0.0, True),
    ],
)
def test_a_weak_similarity_needs_confirmation(
    similarity, mirror_similarity, residual_mm, is_refused
):
    transform = sitk.Euler3DTransform()
    result = registration.Registration(transform, similarity, 0, mirror_similarity, residual_mm)
    assert bool(result.failure) == is_refused


@pytest.mark.parametrize(
    ("t1ce_top", "t2_top", "message"),
    [(34, 64, "its t1ce covers only 5"), (34, 34, "its t1ce covers under 70%"), (44, 64, "")],
)
def test_the_reference_must_cover_the_brain(tmp_path, monkeypatch, t1ce_top, t2_top, message):
    images, _ = make_subject(0)
    save(tmp_path / "a/t1ce.nii", images["t1ce"][..., :t1ce_top], AFFINE)
    save(tmp_path / "a/t2.nii", images["t2"][..., :t2_top], AFFINE)
    result = registration.Registration(sitk.Euler3DTransform(), 0.5, 0.0)
    monkeypatch.setattr(registration.FixedImage, "register_image", lambda *_: result)
    (case,) = find_raw_cases(tmp_path, None, SeriesOverrides())
    failures = pipeline.prepare_case(case, pipeline.PreparationOptions()).failures
    assert message in failures[0] if message else not failures


def test_a_slab_of_a_head_is_not_taken_for_a_stripped_brain():
    stripped, head = (
        make_subject(0)[0]["t1ce"],
        make_subject(0, has_skull=True)[0]["t1ce"] * (compute_radius() < 1.27),
    )
    assert is_skull_stripped(stripped.T[36:], (3, 3, 3))
    assert not is_skull_stripped(head.T[36:], (3, 3, 3))


def test_a_tumour_that_one_sequence_keeps_is_kept_but_not_its_scalp(monkeypatch):
    images, labels = make_subject(0, has_skull=True, tumour=(45, 20, 12))
    inside, tumour = compute_radius() < 1, (labels > 0) & (compute_radius() < 1)
    notched = inside & ~(tumour & (compute_radius() > 0.85))
    masks = {"t1ce": inside & ~tumour, "t1": notched, "flair": compute_radius() < 1.27}
    by_image = {id(images[name]): name for name in images}
    monkeypatch.setattr(brain_mask, "_run_deepbet", lambda values, _: masks[by_image[id(values)]])
    mask, failures = brain_mask.extract_brain_mask(images, Grid(inside.shape, AFFINE))
    assert (notched != inside).any()
    assert (mask == inside).all()
    assert not failures
    masks["t1"] = inside & (POSITIONS[..., 0] > 0)
    assert (
        "overlap by only" in brain_mask.extract_brain_mask(images, Grid(inside.shape, AFFINE))[1][0]
    )


def test_deepbet_finds_a_real_brain_in_a_synthetic_skull(real_data, tmp_path):
    pytest.importorskip("deepbet")
    source = nib.load(next(real_data.glob("brats2018_8bit/val/*_ASG_1/*_t1ce*")))
    image = np.pad(source.get_fdata()[::2, ::2, ::2], [(0, 0), (0, 0), (0, 8)])
    outside = 2 * ndimage.distance_transform_edt(image == 0)
    head = np.select([outside == 0, outside < 7, outside < 13], [image, 3, 45], 0.5)
    save(tmp_path / "raw/a/t1ce.nii", head, source.affine @ np.diag([2, 2, 2, 1]))
    assert run_prepare(tmp_path, ONLY_T1CE) == 0
    figures = read_record(tmp_path / "out/a")["figures"]
    assert figures["mask"] == "deepbet"
    assert figures["brain_ml"] == pytest.approx(0.008 * np.count_nonzero(image), rel=0.1)


def test_a_rerun_resumes_detects_changes_and_loses_no_file(phantoms, tmp_path, capsys):
    scan = tmp_path / "raw/ann/t1ce.nii.gz"
    scan.parent.mkdir(parents=True)
    shutil.copy(file_of(phantoms, 0, "t1ce"), scan)
    result = tmp_path / "out/ann/ann_t1ce.nii.gz"
    assert run_prepare(tmp_path, ONLY_T1CE) == 0
    assert voxels(result).sum() == pytest.approx(voxels(scan).sum())  # Nothing was interpolated.
    mtime_ns = result.stat().st_mtime_ns
    scan.touch()
    assert run_prepare(tmp_path, ONLY_T1CE) == 0
    assert result.stat().st_mtime_ns == mtime_ns

    shutil.copy(file_of(phantoms, 1, "t1ce"), scan)
    user_file = save(result.with_name("ann_seg.nii.gz"), np.ones((2, 2, 2), np.uint8))
    assert run_prepare(tmp_path, ONLY_T1CE) == 2
    assert "is not an unmodified output of prepare" in capsys.readouterr().err
    user_file.unlink()
    assert run_prepare(tmp_path, ONLY_T1CE) == 0
    assert voxels(result).sum() == pytest.approx(voxels(scan).sum())

    assert command("prepare", f"--data={scan.parent}", f"--output={tmp_path / 'raw'}") == 2
    assert [path.name for path in scan.parent.iterdir()] == [scan.name]
    scan.write_bytes(scan.read_bytes()[:999])
    assert run_prepare(tmp_path, ONLY_T1CE) == 2
    assert not result.exists()


def test_a_table_keeps_its_patients_without_their_names(phantoms, tmp_path, capsys):
    patients = {"may": "Иванова", "june": "ИВАНОВА", "july": "7"}
    rows = [f"{case},{name},{file_of(phantoms, 0, 't1ce')}" for case, name in patients.items()]
    (tmp_path / "raw.csv").write_text("\n".join(["case,patient,t1ce", *rows]), "utf-8")
    assert run_prepare(tmp_path, ONLY_T1CE, data="raw.csv") == 0
    digest = "sha256:" + hashlib.sha256("иванова".encode()).hexdigest()[:32]
    cases = find_cases(tmp_path / "out")
    assert [case.patient for case in cases] == ["7", digest, digest]
    training_set = TrainingSet([{"patient": name, "images": ""} for name in ("Иванова", "7")])
    assert [*training_set.find_leaks(cases, ())] == ["june", "may"]

    legacy_record = read_record(tmp_path / "out/may") | {"patient": "иванова"}
    (tmp_path / "out/may/prepared.json").write_text(json.dumps(legacy_record))
    assert run_prepare(tmp_path, ONLY_T1CE, data="raw.csv") == 0
    assert "3 unchanged" in capsys.readouterr().out
    assert [case.patient for case in find_cases(tmp_path / "out")] == ["7", "иванова", "иванова"]


def test_names_and_their_digests_give_the_same_folds(phantoms):
    def list_validation_ids(patients):
        cases = [
            dataclasses.replace(template, id=str(i), patient=p) for i, p in enumerate(patients)
        ]
        return [case.id for case in split_by_patient(cases, 0, 3)[1]]

    template, names = find_cases(phantoms)[0], [f"jane doe {index}" for index in range(20)]
    assert list_validation_ids(names) == list_validation_ids(map(hash_patient, names))


@pytest.mark.slow
def test_raw_labels_lie_on_the_t1ce_as_it_was_scanned(phantoms, tmp_path, capsys, fewer_samples):
    view = {
        "slice_axis": 1,
        "thickness_mm": 1.5,
        "pixel_mm": 0.8,
        "tilt": (5, 0, 8),
        "extent_mm": 48,
    }
    source = nib.load(file_of(phantoms, 0, "seg")).affine
    files = {name: file_of(phantoms, 0, name) for name in SEQUENCES}
    array, affine = acquire_scan(
        voxels(files["t1ce"]) * 1.0, make_motion(), source_affine=source, **view
    )
    truth, _ = acquire_scan(
        voxels(file_of(phantoms, 0, "seg")), make_motion(), source_affine=source, order=0, **view
    )
    image = nib.Nifti1Image(array, affine)
    for field in ("descrip", "aux_file", "db_name", "intent_name"):
        image.header[field] = "Quenneville"
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"Quenneville"))
    image.to_filename(tmp_path / "post.nii")

    def run_predict(t1ce, output, *more):
        flags = [f"--{name}={path}" for name, path in (files | {"t1ce": t1ce}).items()]
        return command("predict", f"--run={STORED_RUN}", *flags, f"--output={output}", *more)

    assert run_predict(tmp_path / "post.nii", tmp_path / "a") == 2
    assert "--raw" in capsys.readouterr().err
    assert (
        run_predict(tmp_path / "post.nii", tmp_path / "a", "--raw", "--probabilities", "--pictures")
        == 0
    )
    path = tmp_path / "a/BraTS2021_phantom00.nii.gz"
    labels, header = voxels(path), nib.load(tmp_path / "post.nii").header
    for field in ("dim", "pixdim", "srow_x", "srow_y", "srow_z", "sform_code", "qform_code"):
        np.testing.assert_array_equal(nib.load(path).header[field], header[field])
    assert 2 * np.sum((labels > 0) & (truth > 0)) / (np.sum(labels > 0) + np.sum(truth > 0)) > 0.8
    (row,) = read_csv(tmp_path / "a/volumes.csv")
    assert float(row["WT_ml"]) == pytest.approx(np.sum(labels > 0) * 0.96e-3, abs=1e-5)
    assert voxels(next((tmp_path / "a").glob("probabilities/*WT*"))).shape == labels.shape
    assert (tmp_path / "a/pictures/BraTS2021_phantom00.png").exists()
    for written in (tmp_path / "a").rglob("*.gz"):
        assert b"Quenneville" not in gzip.decompress(written.read_bytes())

    prepared = f"--data={tmp_path / 'a/preparation'}", f"--output={tmp_path / 'c'}"
    assert command("predict", f"--run={STORED_RUN}", *prepared) == 0
    assert "names no release gets the numbering of 2021" in capsys.readouterr().out
    assert voxels(tmp_path / "c" / path.name).any()

    sitk.WriteImage(sitk.ReadImage(tmp_path / "post.nii"), tmp_path / "post.nrrd")
    assert run_predict(tmp_path / "post.nrrd", tmp_path / "b", "--raw") == 0
    nrrd, nifti = sitk.ReadImage(tmp_path / "b/BraTS2021_phantom00.nrrd"), sitk.ReadImage(path)
    assert np.mean(sitk.GetArrayFromImage(nrrd == nifti)) > 0.999  # ITK also compares the grids.

    save(tmp_path / "post.nii", array * 0, affine)
    assert run_predict(tmp_path / "post.nii", tmp_path / "a", "--raw") == 2
    assert "BraTS2021_phantom00: its t1ce is an empty image" in capsys.readouterr().err
    assert not path.exists()


def test_real_scans_in_noisy_thick_slices_pass_qc(real_data):
    case, rng = real_data / "brats2018_8bit/val/Brats18_CBICA_ASG_1", np.random.default_rng(0)

    def acquire_noisy_scan(name, slice_axis):
        source = nib.load(next(case.glob(f"*_{name}.*")))
        view = {
            "slice_axis": slice_axis,
            "thickness_mm": 7,
            "pixel_mm": 1.5,
            "source_affine": source.affine,
        }
        array, affine = acquire_scan(source.get_fdata(dtype=np.float32), make_motion(), **view)
        array += (array > 0) * rng.normal(0, 0.1 * np.median(array[array > 0]), array.shape)
        return to_image(array, Grid(array.shape, affine))

    t1ce = acquire_noisy_scan("t1ce", 2)
    fixed = registration.FixedImage(t1ce, sitk.Cast(t1ce != 0, sitk.sitkFloat32))
    result = fixed.register_image(acquire_noisy_scan("flair", 1))
    assert result.similarity < registration.GOOD_SIMILARITY
    assert result.displacement_mm < 1
    assert 0 < result.residual_mm < registration.MAX_RESIDUAL_MM
    assert not result.failure


def test_real_scans_are_registered_to_a_millimetre(real_data, tmp_path):
    case = real_data / "brats2018_8bit/val/Brats18_CBICA_ASG_1"
    source = nib.load(next(case.glob("*_t1ce*")))
    points = nib.affines.apply_affine(source.affine, np.argwhere(source.get_fdata())[::5000])
    rng = np.random.default_rng(0)
    motions = {"t1ce": make_motion()}
    for index, name in enumerate(SEQUENCES):
        motions.setdefault(
            name, make_motion(rng.uniform(-12, 12, 3), rng.uniform(-30, 30, 3), points[0])
        )
        array = voxels(next(case.glob(f"*_{name}.*"))).astype(np.float32)
        view = {
            "slice_axis": index % 3,
            "thickness_mm": 5,
            "pixel_mm": 1.5,
            "source_affine": source.affine,
        }
        save(tmp_path / f"raw/a/{name}.nii", *acquire_scan(array, motions[name], **view))
    assert run_prepare(tmp_path) == 0
    assert (
        max(
            measure_transform_error(tmp_path / f"out/a/{n}.tfm", motions[n], points)
            for n in SEQUENCES
        )
        < 1
    )
    assert read_record(tmp_path / "out/a")["figures"]["mask"] == "already stripped"
