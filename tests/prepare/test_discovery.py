"""Raw volumes are grouped into cases by their names, and Slicer segments by theirs."""

import numpy as np
import pytest
import SimpleITK as sitk

from brats_jax.data.formats.slicer import read_segment_labels
from brats_jax.errors import UserError
from brats_jax.labels import RELEASES
from brats_jax.prepare.dicom.studies import SeriesOverrides
from brats_jax.prepare.discovery import find_raw_cases


def find_cases_in(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return find_raw_cases(root, "2021", SeriesOverrides())


def get_file_names(case):
    return {name: source.path.name for name, source in case.images.items()}


def write_segmentation(path, layers, segments):
    """`layers` has the values along x of each layer, and `segments` each (name, layer, value)."""
    array = np.tile(np.array(layers, np.uint8).T, (2, 2, 1, 1))
    image = sitk.GetImageFromArray(array if len(layers) > 1 else array[..., 0], len(layers) > 1)
    for index, fields in enumerate(segments):
        for key, value in zip(("Name", "Layer", "LabelValue"), fields, strict=True):
            image.SetMetaData(f"Segment{index}_{key}", str(value))
    sitk.WriteImage(image, path)
    return path


def test_files_named_after_their_series(tmp_path):
    expected = {
        "flair": "AXIAL_IR_7_fla.nii.gz",
        "t1": "t1_mprage_sag_postop_4.nii.gz",
        "t1ce": "AX_T1_POST_GD_FLAIR.nii.gz",
        "t2": "SE_2_tse2d1_11_t2.nrrd",
    }
    unused = ["DWI_9.nii", "T1_5_imaginary.nii", "results/a_t1_bet.nii", "results/a_t2_bet.nii"]
    names = [f"ann/{name}" for name in [*expected.values(), *unused]]
    for case_id in ("bob", "cy"):
        names += [f"{case_id}/{s}.nii" for s in ("AX_T1", "AX_T2", "AX_FLAIR", "SAG_T1_POST")]
    ann, *others = find_cases_in(tmp_path, names)
    assert get_file_names(ann) == expected
    assert [(c.id, len(c.images), c.errors) for c in others] == [("bob", 4, ()), ("cy", 4, ())]


@pytest.mark.parametrize(
    ("t1", "t1ce"),
    [
        ("acq-mprage", "acq-mprage_ce-gd"),
        ("run-1_part-mag", "ce-gadovist_run-2"),
        ("ce-none", "ce-GADOLINIUM_rec-norm"),
        ("acq-pre", "acq-mpragePost"),
    ],
)
def test_bids_files_are_grouped_by_subject_and_session(tmp_path, t1, t1ce):
    suffixes = {"t1": f"{t1}_T1w", "t1ce": f"{t1ce}_T1w", "t2": "acq-tse_T2w", "flair": "FLAIR"}
    case_ids, names = ["sub-01_ses-1", "sub-01_ses-2"], []
    for case_id in case_ids:
        directory = f"{case_id.replace('_', '/')}/anat"
        names += [f"{directory}/{case_id}_{s}.nii" for s in [*suffixes.values(), "part-phase_T1w"]]
        names += [f"derivatives/{case_id}_{s}.nii" for s in ("desc-tumor_dseg", "space-MNI_T1w")]
    cases = find_cases_in(tmp_path, names)
    assert [(case.id, case.patient, case.errors) for case in cases] == [
        (case_id, "sub-01", ()) for case_id in case_ids
    ]
    for case in cases:
        assert get_file_names(case) == {name: f"{case.id}_{s}.nii" for name, s in suffixes.items()}
        assert case.ground_truth.name == f"{case.id}_desc-tumor_dseg.nii"


def test_two_bids_runs_of_one_sequence_are_refused(tmp_path):
    (case,) = find_cases_in(tmp_path, [f"sub-01/anat/sub-01_run-{n}_T1w.nii" for n in (1, 2)])
    assert "its t1 could be sub-01_run-1_T1w.nii or sub-01_run-2_T1w.nii" in case.errors[0]


def test_a_slicer_file_is_the_truth_of_the_case_beside_it_or_named_in_it(tmp_path):
    truths = ["a/Segmentation_1.seg.nrrd", "b/labels/reader.seg.nrrd", "drawn/c.seg.nrrd"]
    scans = [f"{case_id}/{name}.nii" for case_id in "abcd" for name in ("t1ce", "t2")]
    others = ["a/brain_mask.seg.nrrd", "d/seg.nii", "d/d.seg.nrrd"]
    *cases, with_two_truths = find_cases_in(tmp_path, scans + truths + others)
    assert [case.ground_truth for case in cases] == [tmp_path / name for name in truths]
    assert cases[0].mask == tmp_path / others[0]
    assert "2 files could be its truth" in with_two_truths.ambiguities["truth"]


@pytest.mark.parametrize(
    ("layers", "segments", "expected"),
    [
        (
            [[0, 1, 2, 3]],
            [("Enhancing tumor (ET)", 0, 1), ("Necrosis", 0, 2), ("edema", 0, 3), ("x", 0, 4)],
            [0, 4, 1, 2],
        ),
        (
            [[0, 0, 0, 1], [0, 1, 1, 1], [0, 0, 1, 1]],
            [("ET", 0, 1), ("Whole tumour", 1, 1), ("tumor_core", 2, 1)],
            [0, 2, 1, 4],
        ),
        ([[0, 1, 2, 0]], [("non-enhancing tumor", 0, 1), ("label 4", 0, 2)], [0, 1, 4, 0]),
        (
            [[0, 1, 2, 3]],
            [(f"Segment_{v}", 0, i + 1) for i, v in enumerate((1, 2, 4))],
            [0, 1, 2, 4],
        ),
    ],
)
def test_slicer_segments_are_read_by_name(tmp_path, layers, segments, expected):
    path = write_segmentation(tmp_path / "a.seg.nrrd", layers, segments)
    values, _ = read_segment_labels(path, RELEASES["2021"])
    assert values[:, 0, 0].tolist() == expected


@pytest.mark.parametrize("name", ["Segment_2", "tumour", "Quenneville"])
def test_a_segment_without_a_tissue_name_is_refused(tmp_path, name):
    path = write_segmentation(tmp_path / "a.seg.nrrd", [[0, 1, 2]], [("ED", 0, 1), (name, 0, 2)])
    with pytest.raises(UserError, match="number 2 of 2") as error:
        read_segment_labels(path, RELEASES["2021"])
    assert name not in str(error.value).removeprefix(str(path))
