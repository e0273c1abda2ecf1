"""DICOM series are grouped, classified and read, and no patient identifier is written."""

import gzip
import os
import shutil
from collections import defaultdict
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid
from pydicom.data import get_testdata_file
from scanner import (
    IDENTIFIERS,
    TUMOUR_CENTRE,
    acquire_scan,
    compute_centroid,
    make_dataset,
    make_motion,
    make_subject,
    write_dicom,
    write_enhanced_dicom,
)
from support import command, read_csv, save

from brats_jax.errors import UserError
from brats_jax.prepare.dicom import classification, identities
from brats_jax.prepare.dicom.conversion import read_series
from brats_jax.prepare.dicom.headers import Frame
from brats_jax.prepare.dicom.series import Series, find_series
from brats_jax.prepare.dicom.studies import SeriesOverrides
from brats_jax.prepare.discovery import find_raw_cases

BLOCK = np.random.default_rng(0).integers(1, 999, (6, 5, 12))
OBLIQUE = make_motion((20, -70, 10), (5, 6, 7)) @ np.diag([0.5, 0.8, 4, 1])
AGENT = {"ContrastBolusAgent": "Gadovist"}
DERIVED = {"ImageType": ["DERIVED", "PRIMARY", "MPR"]}


def make_series(**tags):
    return Series([Frame(Path(), 0, defaultdict(str, tags))] * 20)


def write_study(directory, descriptions=("T1", "T1 +C", "T2", "FLAIR"), first_number=1, **tags):
    for number, description in enumerate(descriptions, start=first_number):
        write_dicom(directory, BLOCK, OBLIQUE, number, description, **tags)


def find_cases(directory, release=None):
    return find_raw_cases(directory, release, SeriesOverrides())


def get_series_numbers(case):
    return {name: series.number for name, series in case.series.items()}


def assert_reads_as(paths, expected_array, expected_affine=OBLIQUE, tolerance=0):
    (series,) = find_series(paths)
    array, grid = read_series(series)
    np.testing.assert_allclose(array, expected_array, atol=tolerance)
    np.testing.assert_allclose(grid.affine, expected_affine, atol=1e-3)


@pytest.mark.parametrize(
    ("description", "timings_ms", "tags", "expected"),
    [
        ("AX T1 POST GD FLAIR", (2800, 13, 1238), {}, "t1ce"),
        ("AX T1 pre gd", (), AGENT, "t1"),
        ("t1_mprage_sag_p2_iso", (2300, 2.3, 900), AGENT, "t1ce"),
        ("t1_mprage_sag_p2_iso", (2300, 2.3), {"ContrastBolusAgent": "NONE"}, "t1"),
        ("AX T1", (), {"ContrastBolusVolume": "7.5"}, "t1ce"),
        ("AX T1", (), {"ContrastBolusVolume": "0.0"}, "t1"),
        ("AX T1", (), AGENT | {"ContrastBolusAgentAdministered": "NO"}, "t1"),
        ("AX T1 POST-OP", (), {}, "t1"),
        ("T1 post RT 24 cm", (), {}, "t1"),
        ("T1 pre-op +C", (), {}, "t1ce"),
        ("T1 vor KM", (), {}, "t1"),
        ("sT1W_3D_TFE KM", (), {}, "t1ce"),
        ("Ax FSPGR BRAVO+C", (), {}, "t1ce"),
        ("t2_tse_dark-fluid_tra", (), {}, "flair"),
        ("3DFLAIR post", (), AGENT, "flair"),
        ("AX T2 FR-FSE", (3000, 102), {}, "t2"),
        ("t2_spc_ir", (5000, 390, 1800), {}, "flair"),
        ("", (4000, 100), {}, "t2"),
        ("", (550, 12), {}, "t1"),
        ("pd+t2_tse", (3000, 14), {}, None),
        ("Ax T2 GRE", (600, 20), {}, None),
        ("AX GRE", (600, 20), {"ScanningSequence": "GR\\RM"}, None),
        ("AX", (600, 20), {"EchoPulseSequence": "GRADIENT"}, None),
        ("AX", (600, 13), {"ScanningSequence": "RM", "FlipAngle": "20"}, None),
        ("gre_field_mapping", (400, 5), {"ScanningSequence": "GR"}, None),
        ("AX FFE", (256, 4), {"ScanningSequence": "GR"}, "t1"),
        ("T1", (), {"ImageType": "ORIGINAL\\PRIMARY\\M_FFE\\M\\FFE"}, "t1"),
        ("T1", (), {"ImageType": "ORIGINAL\\PRIMARY\\I_FFE\\I\\FFE"}, None),
        ("T1", (), {"ComplexImageComponent": "IMAGINARY"}, None),
        ("T1", (), {"Manufacturer": "GE MEDICAL SYSTEMS", "GEImageType": "3"}, None),
        ("AX T1 C-", (), AGENT, "t1"),
        ("AX_T1_-C", (), {}, "t1"),
        ("AX-T1-C", (), {}, "t1ce"),
        ("T1 senza mdc", (), {}, "t1"),
        ("T1 tra Dotarem", (), {}, "t1ce"),
        ("Ax T2*", (), {}, None),
        ("", (5000, 90), {"ScanningSequence": "EP\\SE"}, None),
        ("Ax DWI", (8000, 80), {}, None),
        ("3-pl T2 loc", (), {}, None),
        ("T1 post", (), {"ImageType": "DERIVED\\SECONDARY\\SUB"}, None),
        ("T2 STIR", (4000, 70, 180), {}, None),
    ],
)
def test_series_are_classified_by_their_headers(description, timings_ms, tags, expected):
    keywords = "RepetitionTime", "EchoTime", "InversionTime"
    timings = dict(zip(keywords, map(str, timings_ms), strict=False))
    series = make_series(SeriesDescription=description, **timings, **tags)
    assert classification.classify_visit([series]) == [expected]


@pytest.mark.parametrize(
    ("visit", "expected", "ambiguous"),
    [
        ([("T2", AGENT), ("T1", AGENT), ("T1 POST", AGENT)], {"t1": 2, "t1ce": 3}, set()),
        ([("T2", AGENT), ("T1", AGENT), ("T1 POST", AGENT | DERIVED)], {"t1ce": 3}, {"t1"}),
        ([("T2", AGENT), ("T1", AGENT)], {}, {"t1", "t1ce"}),
        ([("T2", {}), ("T1", AGENT)], {"t1ce": 2}, set()),
        (
            [("T2", {}), ("T1", {}), ("T1", AGENT), ("T1 POST", AGENT | DERIVED)],
            {"t1": 2, "t1ce": 3},
            set(),
        ),
        (
            [("T2", {}), ("T1", {"ContrastBolusAgentSequence": [make_dataset(CodeValue="1")]})],
            {"t1ce": 2},
            set(),
        ),
    ],
)
def test_the_contrast_tag_counts_only_if_it_distinguishes_series(
    tmp_path, visit, expected, ambiguous
):
    for number, (description, tags) in enumerate(visit, start=1):
        write_dicom(tmp_path, BLOCK, OBLIQUE, number, description, **tags)
    (case,) = find_cases(tmp_path)
    assert get_series_numbers(case) == {"t2": 1, **expected}
    assert case.ambiguities.keys() == ambiguous


@pytest.mark.parametrize(
    ("directory_name", "is_kept"),
    [
        *[(name, True) for name in ("glioma-12", "Patient 7", "Brats18_2013_11_1", "UKX_12")],
        *[(name, False) for name in ("MUELLER_A", "annamüller", "7731902", "mri 17.06.2024")],
        *[(name, False) for name in ("2024-06-17", "1.3.6.1.4.1", "brain-01234", "b_570314")],
        ("Мюллер", False),
    ],
)
def test_a_directory_names_its_case_unless_it_repeats_the_header(directory_name, is_kept):
    series = make_series(**IDENTIFIERS | {"PatientName": "Müller^Anna"})
    case_id = identities.make_case_id(directory_name, [series])
    assert case_id == directory_name if is_kept else case_id.startswith("case-")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "encoding", "character_set", "directory_names"),
    [
        ("Щукин^Юрий", "iso8859_5", "ISO_IR 144", ["Щукин", "Schtschukin_J"]),
        ("Щукин^Юрий", "cp1251", None, ["Щукин", "shchukin"]),
        ("Παπάς^Νίκος", "iso8859_7", "ISO_IR 126", ["ΠΑΠΑΣ", "papas"]),
        ("Wałęsa^Łucja", "iso8859_2", "ISO_IR 100", ["Wałęsa", "walesa"]),
        ("山田^太郎", "utf-8", "ISO_IR 192", ["山田太郎", "yamada"]),
        ("山田^太郎", "iso2022_jp", None, ["山田太郎様", "yamada"]),
        ("홍^길동", "euc_kr", None, ["홍길동", "hong"]),
        ("Li^Wei", "ascii", None, ["李伟", "liwei01", "WeiL"]),
    ],
)
def test_no_script_or_encoding_lets_a_name_into_a_case_id(
    tmp_path, name, encoding, character_set, directory_names
):
    tags = {"PatientName": name.encode(encoding), "SpecificCharacterSet": character_set}
    visit = find_series(write_dicom(tmp_path, BLOCK[..., :2], OBLIQUE, 1, "T2", **tags))
    for directory_name in directory_names:
        assert identities.make_case_id(directory_name, visit).startswith("case-")
    assert identities.make_case_id("glioma-12", visit) == "glioma-12"


def test_slices_lie_where_their_headers_say(tmp_path):
    paths = write_dicom(tmp_path, BLOCK, OBLIQUE, 1, "T2")
    assert_reads_as([*paths, Path(shutil.copy(paths[3], tmp_path / "a copy"))], BLOCK)
    with pytest.raises(UserError, match="lacks 1 of its slices"):
        assert_reads_as(paths[:5] + paths[6:], BLOCK)
    later_paths = write_dicom(tmp_path / "later", BLOCK + 1, OBLIQUE, 1, "T2")
    with pytest.raises(UserError, match="different images at one position"):
        assert_reads_as(paths + later_paths, BLOCK)
    with pytest.raises(UserError, match="has no valid PixelSpacing"):
        assert_reads_as(write_dicom(tmp_path, BLOCK, OBLIQUE, 2, "T2", PixelSpacing=None), BLOCK)


def test_per_slice_uids_echo_times_and_scales_do_not_split_a_series(tmp_path):
    def edit(dataset, index):
        dataset.SeriesInstanceUID = dataset.StudyInstanceUID = f"2.25.{index + 1}"
        dataset.EchoTime, dataset.RescaleSlope = 98.304 + index % 2 / 1000, index + 1
        dataset.RescaleIntercept = 0

    assert_reads_as(write_dicom(tmp_path, BLOCK, OBLIQUE, 1, "T2", edit=edit), BLOCK * range(1, 13))


@pytest.mark.parametrize("is_compressed", [False, True])
def test_an_enhanced_file_is_split_by_echo(tmp_path, is_compressed):
    path = tmp_path / "1.dcm"
    dataset = write_enhanced_dicom(path, {15: BLOCK + 7, 100: BLOCK}, OBLIQUE, repetition_ms=4000)
    if is_compressed:
        dataset.compress(uid.RLELossless)
        dataset.save_as(path, enforce_file_format=True)
    (case,) = find_cases(tmp_path)
    assert case.images.keys() == {"t2"}
    array, grid = read_series(case.images["t2"])
    np.testing.assert_array_equal(array, 2 * BLOCK)
    np.testing.assert_allclose(grid.affine, OBLIQUE, atol=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"MR_small_{s}.dcm"
            for s in ("implicit", "bigendian", "jp2klossless", "jpeg_ls_lossless")
        ),
        "JPGExtended.dcm",
        "image_dfl.dcm",
    ],
)
def test_transfer_syntaxes_decode_as_in_gdcm(tmp_path, name):
    source_path = get_testdata_file(name, download=False)
    dataset = pydicom.dcmread(source_path)
    dataset.update({"Modality": "MR", "PixelSpacing": [1, 1]})
    dataset.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
    for index in range(3):
        dataset.ImagePositionPatient = [0, 0, index]
        dataset.save_as(tmp_path / f"{index}.dcm")
    expected = sitk.GetArrayFromImage(sitk.ReadImage(source_path)).T.repeat(3, axis=2)
    tolerance = 1 if name == "JPGExtended.dcm" else 0  # Lossy decoders round differently.
    assert_reads_as(sorted(tmp_path.iterdir()), expected, np.diag([-1, -1, 1, 1]), tolerance)


@pytest.mark.parametrize("is_stored_inverted", [False, True])
def test_monochrome1_has_a_dark_background(tmp_path, is_stored_inverted):
    array = np.pad(BLOCK, [(1, 1), (1, 1), (0, 0)])
    stored = 1000 - array if is_stored_inverted else array
    paths = write_dicom(tmp_path, stored, OBLIQUE, 1, "T2", PhotometricInterpretation="MONOCHROME1")
    assert_reads_as(paths, array)


def test_a_sheared_series_is_prepared_onto_orthogonal_grids(tmp_path):
    images, _ = make_subject(0)
    array, affine = acquire_scan(images["t1ce"], make_motion(), thickness_mm=5)
    shear = np.array([[1, 0, 0.1, 0], [0, 1, 0.2, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    paths = write_dicom(tmp_path / "raw/a", array, shear @ affine, 1, "T1 post")
    assert_reads_as(paths, np.rint(array), shear @ affine)
    flags = f"--data={tmp_path / 'raw'}", f"--output={tmp_path / 'out'}", "--release=2024-men-rt"
    assert command("prepare", *flags) == 0
    for name in ("original_grid", "a_t1ce"):
        image = nib.load(tmp_path / f"out/a/{name}.nii.gz")
        np.testing.assert_allclose(image.get_qform(coded=True)[0], image.get_sform(), atol=1e-3)
    centroid = nib.affines.apply_affine(image.affine, np.argwhere(image.get_fdata() > 800).mean(0))
    np.testing.assert_allclose(centroid, shear[:3, :3] @ TUMOUR_CENTRE, atol=1)


@pytest.mark.parametrize("size", [0, 200, 560, -10])
def test_truncated_files_at_the_end_of_a_series_are_counted(tmp_path, size):
    paths = write_dicom(tmp_path, BLOCK, OBLIQUE, 1, "T2")
    for path in paths[-2:]:
        os.truncate(path, size % path.stat().st_size)
    (case,) = find_cases(tmp_path)
    assert case.images["t2"].corrupt_file_count == 2


def test_truncated_files_within_the_brain_refuse_the_case(tmp_path, capsys):
    array, affine = acquire_scan(make_subject(0)[0]["t1ce"], make_motion(), thickness_mm=5)
    for path in write_dicom(tmp_path / "raw/a", array, affine, 1, "T1 post")[-10:]:
        os.truncate(path, 2000)
    flags = f"--data={tmp_path / 'raw'}", f"--output={tmp_path / 'out'}", "--release=2024-men-rt"
    assert command("prepare", *flags) == 2
    assert "a: 10 DICOM files of its t1ce" in capsys.readouterr().err


def test_patients_and_visits_in_one_directory_stay_separate(tmp_path):
    write_study(tmp_path, ("loc", "T1", "T1 +C", "T2", "FLAIR", "DWI"))
    write_study(tmp_path, first_number=11, StudyInstanceUID="1.2.3.4", StudyDate="20250101")
    other = {"PatientID": "another", "PatientName": "Other^Person"}
    write_study(tmp_path, ("T1", "T2", "FLAIR"), 21, StudyInstanceUID="1.2.3.5", **other)
    write_study(tmp_path, ("T1 +C",), 31, StudyInstanceUID="1.2.3.6", **other)
    write_dicom(tmp_path, BLOCK, OBLIQUE, 40, "T2 MPR", **DERIVED)
    cases = sorted(find_cases(tmp_path), key=lambda case: case.images["t1"].number)
    assert list(map(get_series_numbers, cases)) == [
        {"t1": 2, "t1ce": 3, "t2": 4, "flair": 5},
        {"t1": 11, "t1ce": 12, "t2": 13, "flair": 14},
        {"t1": 21, "t1ce": 31, "t2": 22, "flair": 23},
    ]
    assert len({case.id for case in cases}) == 3
    assert cases[0].patient == cases[1].patient != cases[2].patient


def test_patients_with_a_placeholder_name_are_not_merged(tmp_path):
    tags = {"PatientID": "ANON", "PatientName": "Anonymous^Patient", "PatientBirthDate": "19000101"}
    for name, study_uid in (("a", "1.2.3.4"), ("b", "1.2.3.5")):
        write_study(tmp_path / name, ["T2"], StudyInstanceUID=study_uid, **tags)
    assert [case.patient for case in find_cases(tmp_path)] == ["a", "b"]


def test_an_export_takes_its_own_truth_and_not_the_cases_beside_it(tmp_path):
    write_study(tmp_path / "a/DICOM/1")
    for name in ("a/t1ce", "a/t2", "a/labels/seg", "b/t1ce", "b/seg"):
        save(tmp_path / f"{name}.nii", BLOCK.astype(np.int16))
    a, b = find_cases(tmp_path, "2021")
    assert (a.id, len(a.series), a.ground_truth) == ("a", 4, tmp_path / "a/labels/seg.nii")
    assert (b.id, b.ground_truth) == ("b", tmp_path / "b/seg.nii")


def test_an_ambiguous_series_is_listed_and_no_identifier_is_written(tmp_path, capfd):
    images, labels = make_subject(0)
    directory = tmp_path / "raw" / "Quenneville_20240617"
    view = {"slice_axis": 1, "thickness_mm": 5, "tilt": (10, 0, 5)}
    array, affine = acquire_scan(images["t1ce"], make_motion(), **view)
    write_dicom(directory / "a", BLOCK, OBLIQUE, 3, "T1 post Odalys")
    write_dicom(directory / "b", array, affine, 7, "T1 post QX7731902")
    save(directory / "seg.nii", *acquire_scan((labels > 0) * 1, make_motion(), order=0, **view))
    output = tmp_path / "out"
    flags = f"--data={tmp_path / 'raw'}", f"--output={output}", "--release=2024-men-rt"

    assert command("prepare", *flags) == 2
    message = capfd.readouterr().err
    assert "its t1ce could be series 3 or 7; choose with --series=case-" in message
    assert "series 7: t1ce (coronal 64x60x50" in message
    texts = [message, (output / "report.html").read_text("utf-8")]

    assert command("prepare", *flags, "--series=t1ce=7", f"--key={tmp_path / 'key.csv'}") == 0
    (row,) = read_csv(tmp_path / "key.csv")
    assert row["folder"] == str(directory)
    original = nib.load(output / row["case"] / "original_grid.nii.gz")
    assert original.shape == array.shape
    along_normal = affine @ make_motion(shift_mm=(0, 0, 49)) @ np.diag([1, 1, -1, 1])
    np.testing.assert_allclose(original.affine, along_normal, atol=1e-3)
    truth_path = output / row["case"] / f"{row['case']}_seg.nii.gz"
    np.testing.assert_allclose(compute_centroid(truth_path, [1]), TUMOUR_CENTRE, atol=1)

    texts += capfd.readouterr()
    for path in output.rglob("*.*"):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        texts += [str(path), content.decode("latin-1")]
    for identifier in ("Quenneville", "Odalys", *IDENTIFIERS.values()):
        assert not any(identifier in text for text in texts), identifier
