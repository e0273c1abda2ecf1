import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import SimpleITK
from support import LPS, SMALL, STORED_RUN, command, save, voxels

from brats_jax.data.cases import parse_patient
from brats_jax.data.formats import files
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.data.phantoms import make_phantom
from brats_jax.data.scans import read_labels, read_scan
from brats_jax.data.volumes import preprocess_scan
from brats_jax.errors import UserError
from brats_jax.labels import RELEASES, SEQUENCES

IMAGE, TISSUES = make_phantom(7, SMALL)
FLAIR, T1, T1CE, T2 = np.moveaxis(IMAGE, -1, 0)
SUFFIXES_2017, SUFFIXES_2023 = (
    ("_flair", "_t1", "_t1ce", "_t2", "_seg"),
    ("-t2f", "-t1n", "-t1c", "-t2w", "-seg"),
)


def make_labels(oedema, core, enhancing, dtype=np.uint8):
    return np.array([0, oedema, core, enhancing], dtype)[TISSUES]


def write_case(directory, name, suffixes, labels, extension=".nii.gz"):
    for suffix, array in zip(suffixes, [FLAIR, T1, T1CE, T2, labels], strict=True):
        save(directory / name / f"{name}{suffix}{extension}", array)


def write_vsd(directory, numbered_directories=True):
    names = [f"Brain.XX.O.MR_{s}" for s in ("Flair", "T1", "T1c", "T2")] + ["Brain_3more.XX.O.OT"]
    for i, (name, array) in enumerate(
        zip(names, [FLAIR, T1, T1CE, T2, make_labels(2, 3, 4)], strict=True)
    ):
        wrapper = f"VSD.{name}.{50 + i}" if numbered_directories else f"VSD.{name}"
        path = directory / wrapper / f"VSD.{name}.{50 + i}.mha"
        path.parent.mkdir(parents=True)
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(array.T), str(path), useCompression=True)


def write_decathlon(root):
    save(root / "imagesTr/BRATS_001.nii.gz", IMAGE[::-1, ::-1], np.eye(4))
    save(root / "labelsTr/BRATS_001.nii.gz", make_labels(1, 2, 3)[::-1, ::-1], np.eye(4))
    (root / "imagesTr/._BRATS_001.nii.gz").write_text("resource fork")
    labels = ["background", "edema", "non-enhancing tumor", "enhancing tumour"]
    description = {
        "modality": dict(enumerate(["FLAIR", "T1w", "t1gd", "T2w"])),
        "labels": dict(enumerate(labels)),
    }
    (root / "dataset.json").write_text(json.dumps(description), "utf-8-sig")


def write_nnunet(root, labels=None):
    for i, array in enumerate([T1, T1CE, T2, FLAIR]):
        save(root / f"imagesTr/case_1_000{i}.nii.gz", array)
    save(root / "labelsTr/case_1.nii.gz", make_labels(1, 2, 3))
    regions = {"whole tumor": [1, 2, 3], "tumor core": [2, 3], "enhancing tumor": [3]}
    description = {
        "channel_names": dict(enumerate(["T1", "T1ce", "T2", "Flair"])),
        "labels": {"background": 0} | (labels or regions),
    }
    (root / "dataset.json").write_text(json.dumps(description))


def write_kaggle_355(root):
    name = "BraTS20_Training_355"
    write_case(root / "outer", name, SUFFIXES_2017, make_labels(2, 1, 4), ".nii")
    (root / "outer" / name / f"{name}_seg.nii").rename(
        root / "outer" / name / "W39_1998.09.19_Segm.nii"
    )


def write_kaggle_2021(root):
    write_case(root / "training", "BraTS2021_00495", SUFFIXES_2017, make_labels(2, 1, 4))
    shutil.copytree(root / "training/BraTS2021_00495", root, dirs_exist_ok=True)


def write_tcia(root):
    write_case(
        root,
        "TCGA-02-0006_1996.08.23",
        ("_flair", "_t1", "_t1Gd", "_t2", "_GlistrBoost_ManuallyCorrected"),
        make_labels(2, 1, 4),
    )
    save(
        root / "TCGA-02-0006_1996.08.23/TCGA-02-0006_1996.08.23_GlistrBoost.nii.gz",
        make_labels(1, 1, 1),
    )


def write_kaggle_directories(root):
    name = "BraTS-GLI-00000-000"
    inner = ["57_brain_flair", "57_brain_t1", "57_brain_t1ce", "57_brain_t2", "57_final_seg_new"]
    arrays = [FLAIR, T1, T1CE, T2, make_labels(2, 1, 3)]
    for suffix, file, array in zip(SUFFIXES_2023, inner, arrays, strict=True):
        save(root / name / f"{name}{suffix}.nii" / f"{file}.nii", array)


def write_upenn(root, name="UPENN-GBM-00001_11", expert=True):
    for suffix, array in zip(("FLAIR", "T1", "T1GD", "T2"), [FLAIR, T1, T1CE, T2], strict=True):
        save(root / "images_structural" / name / f"{name}_{suffix}.nii.gz", array)
    save(root / "automated_segm" / f"{name}_automated_approx_segm.nii.gz", make_labels(1, 1, 1))
    if expert:
        save(root / "images_segm" / f"{name}_segm.nii.gz", make_labels(2, 1, 4))


def write_ucsf(root, name="UCSF-PDGM-0004", tumour=True):
    mask = (T1 > 0).astype(np.uint8)
    arrays = {"FLAIR": FLAIR, "T1": T1, "T1c": T1CE, "T2": T2, "T1c_bias": T1CE, "DTI_eddy_L1": T2}
    arrays |= {"brain_segmentation": mask, "brain_parenchyma_segmentation": mask}
    arrays |= {"tumor_segmentation": make_labels(2, 1, 4)} if tumour else {}
    for suffix, array in arrays.items():
        save(root / f"{name}_nifti" / f"{name}_{suffix}.nii.gz", array)


def write_nnunet_in_nrrd(root):
    write_nnunet(root)
    for path in list(root.glob("*/*.nii.gz")):
        image = SimpleITK.GetImageFromArray(voxels(path).T)
        image.SetOrigin((3, -4, 5))
        SimpleITK.WriteImage(image, str(path).replace(".nii.gz", ".nrrd"), useCompression=True)
        path.unlink()


def write_decathlon_in_mha(root, is_vector):
    write_decathlon(root)
    images = {
        "imagesTr": SimpleITK.GetImageFromArray(
            IMAGE.swapaxes(0, 2) if is_vector else IMAGE.T, isVector=is_vector
        ),
        "labelsTr": SimpleITK.GetImageFromArray(make_labels(1, 2, 3).T),
    }
    for directory, image in images.items():
        image.SetOrigin((3, -4, 5, 0)[: image.GetDimension()])
        SimpleITK.WriteImage(image, str(root / directory / "BRATS_001.mha"), useCompression=True)
        (root / directory / "BRATS_001.nii.gz").unlink()


def make_layout(directory, name, labels, release):
    return (
        lambda r: write_case(r / directory, name, SUFFIXES_2023, labels),
        release,
        f"{name}.nii.gz",
    )


def write_other_voxel_order(root):
    name = "BraTS2021_00001"
    for suffix, array in zip(
        SUFFIXES_2017, [FLAIR, T1, T1CE, T2, make_labels(2, 1, 4)], strict=True
    ):
        # The truth is stored in yet another order than the images.
        order = [[1, 1], [0, -1], [2, 1]] if suffix == "_seg" else [[2, -1], [0, 1], [1, -1]]
        image = nib.Nifti1Image(array, LPS).as_reoriented(np.array(order))
        save(root / name / f"{name}{suffix}.nii.gz", image.dataobj, image.affine)


LAYOUTS = {
    "2013": (
        lambda r: write_vsd(r / "HG/0001", numbered_directories=False),
        "2013",
        "VSD.HG_0001.50.mha",
    ),
    "2015": (
        lambda r: write_vsd(r / "HGG/brats_tcia_pat118_0001"),
        "2015",
        "VSD.brats_tcia_pat118_0001.50.mha",
    ),
    "2018": (
        lambda r: write_case(
            r / "HGG", "Brats18_X_1", SUFFIXES_2017, make_labels(2, 1, 4, np.int16)
        ),
        "2018",
        "Brats18_X_1.nii.gz",
    ),
    "upper case": (
        lambda r: write_case(
            r, "BRATS19_X_1", [s.upper() for s in SUFFIXES_2017], make_labels(2, 1, 4), ".NII.GZ"
        ),
        "2019",
        "BRATS19_X_1.nii.gz",
    ),
    "tcia": (write_tcia, "2017", "TCGA-02-0006_1996.08.23.nii.gz"),
    "case 355": (write_kaggle_355, "2020", "BraTS20_Training_355.nii.gz"),
    "loose copies": (write_kaggle_2021, "2021", "BraTS2021_00495.nii.gz"),
    "voxel order": (write_other_voxel_order, "2021", "BraTS2021_00001.nii.gz"),
    "2023": (
        lambda r: write_case(
            r, "BraTS-GLI-00001-000", SUFFIXES_2023, make_labels(2, 1, 3, np.float32)
        ),
        "2023-gli",
        "BraTS-GLI-00001-000.nii.gz",
    ),
    "2023 PED": (
        lambda r: write_case(
            r / "ASNR-MICCAI-BraTS2023-PED",
            "BraTS-PED-00001-000",
            SUFFIXES_2023,
            make_labels(2, 1, 3),
        ),
        "2023-ped",
        "BraTS-PED-00001-000.nii.gz",
    ),
    "2024 PED": (
        lambda r: write_case(
            r / "BraTS-PEDs2024_Training",
            "BraTS-PED-00001-000",
            SUFFIXES_2023,
            make_labels(4, 2, 1),
        ),
        "2024-ped",
        "BraTS-PED-00001-000.nii.gz",
    ),
    "2025 MET": (
        lambda r: write_case(
            r / "BraTS2025-MET", "BraTS-MET-00001-000", SUFFIXES_2023, make_labels(2, 1, 3)
        ),
        "2025-met",
        "BraTS-MET-00001-000.nii.gz",
    ),
    "decathlon": (write_decathlon, "dataset.json", "BRATS_001.nii.gz"),
    "nnunet": (write_nnunet, "dataset.json", "case_1.nii.gz"),
    "nnunet in nrrd": (write_nnunet_in_nrrd, "dataset.json", "case_1.nrrd"),
    "4-D mha": (lambda r: write_decathlon_in_mha(r, False), "dataset.json", "BRATS_001.mha"),
    "vector mha": (lambda r: write_decathlon_in_mha(r, True), "dataset.json", "BRATS_001.mha"),
    "nii directories": (write_kaggle_directories, "2023-gli", "BraTS-GLI-00000-000.nii.gz"),
    "upenn": (write_upenn, "2021", "UPENN-GBM-00001_11.nii.gz"),
    "ucsf": (write_ucsf, "2021", "UCSF-PDGM-0004.nii.gz"),
    "GoAT": make_layout("training", "BraTS-GoAT-00000", make_labels(2, 1, 3), "2024-goat"),
    "2024 SSA": make_layout(
        "BraTS2024-SSA", "BraTS-SSA-00002-000", make_labels(2, 1, 3), "2024-ssa"
    ),
    "2026 GoAT": make_layout("BraTS2026", "BraTS-GoAT-00000", make_labels(2, 1, 3), "2026-goat"),
    "2026 MET": make_layout("BraTS2026", "BraTS-MET-00001-000", make_labels(2, 1, 3), "2026-met"),
    "2026 PED": make_layout("BraTS2026", "BraTS-PED-00001-000", make_labels(4, 2, 1), "2026-ped"),
    "2025 GLI": make_layout(
        "BraTS2025-GLI", "BraTS-GLI-00001-000", make_labels(2, 1, 3), "2025-gli"
    ),
    "2025 MEN": make_layout(
        "BraTS2025-MEN", "BraTS-MEN-00001-000", make_labels(2, 1, 3), "2025-men"
    ),
    "2025 SSA": make_layout(
        "BraTS2025-SSA", "BraTS-SSA-00001-000", make_labels(2, 1, 3), "2025-ssa"
    ),
    "2025 PED": make_layout(
        "BraTS2025-PED", "BraTS-PED-00001-000", make_labels(4, 2, 1), "2025-ped"
    ),
    "26 PED": make_layout("BraTS26_PED", "BraTS-PED-00001-000", make_labels(4, 2, 1), "2026-ped"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_loads_the_same_phantom_and_round_trips(layout, tmp_path):
    write, release, submission = LAYOUTS[layout]
    root = tmp_path / "mes données (copie)"
    write(root)
    shutil.copytree(root, tmp_path / ".Trash")
    (case,) = find_cases(tmp_path)
    assert (case.release.name, case.submission_name) == (release, submission)

    assert case.release.scheme.sequences == SEQUENCES
    scan, schema = read_scan(case, SEQUENCES, with_ground_truth=True), RELEASES["2021"].scheme
    np.testing.assert_array_equal(np.stack([scan.images[s].T for s in SEQUENCES], -1), IMAGE)
    labels = schema.get_label_lookup(case.release.scheme.tissues)[scan.ground_truth]
    np.testing.assert_array_equal(labels.T, TISSUES)

    _, transform = preprocess_scan(scan, SEQUENCES, 1.0)
    values = case.release.get_value_lookup(schema)[transform.restore_labels(labels[transform.box])]
    files.write_volume_like(case.files[0], scan.grid.unorient_array(values), tmp_path / submission)
    np.testing.assert_array_equal(
        read_labels(tmp_path / submission, case.release, scan.grid), scan.ground_truth
    )
    assert files.read_grid(tmp_path / submission).shape == scan.grid.shape[:3]


def test_only_a_manual_tumour_segmentation_is_ground_truth(tmp_path):
    write_upenn(tmp_path / "upenn")
    write_upenn(tmp_path / "upenn", "UPENN-GBM-00001_21", expert=False)
    write_ucsf(tmp_path / "ucsf", tumour=False)
    save(tmp_path / "ucsf/UCSF-PDGM-0004_nifti/UCSF-PDGM-0004_gtv.nii.gz", make_labels(1, 1, 1))
    assert [
        (c.id, bool(c.ground_truth or c.expects_ground_truth)) for c in find_cases(tmp_path)
    ] == [("UCSF-PDGM-0004", False), ("UPENN-GBM-00001_11", True), ("UPENN-GBM-00001_21", False)]
    write_ucsf(tmp_path / "ucsf", "UCSF-PDGM-0005")
    assert find_cases(tmp_path)[0].expects_ground_truth


def test_radiotherapy_has_one_sequence_and_one_region(tmp_path):
    name = "BraTS-MEN-RT-0002-1"
    save(tmp_path / name / f"{name}_t1c.nii.gz", T1CE)
    save(tmp_path / name / f"{name}_gtv.nii.gz", make_labels(0, 1, 1))
    (case,) = find_cases(tmp_path)
    schema = case.release.scheme
    assert (case.release.name, schema.sequences) == ("2024-men-rt", ("t1ce",))
    truth = read_scan(case, schema.sequences, with_ground_truth=True).ground_truth
    np.testing.assert_array_equal(schema.get_mask(truth, "GTV").T, TISSUES > 1)


@pytest.mark.parametrize("prefix", ["", "a_", "a_t2_", "a_post-"])
@pytest.mark.parametrize(
    "suffixes",
    [
        ("flair", "t1", "t1_ce", "t2"),
        ("t2_flair", "T1w", "t1-ce", "T2w"),
        ("T2-FLAIR", "t1_pre", "t1_post", "t2"),
        ("flair", "t1_native", "T1_gd", "t2"),
        ("FLAIR", "T1w", "ce-gd_T1w", "T2w"),
        ("flair", "t1", "T1+C", "t2"),
    ],
)
def test_common_sequence_suffixes(prefix, suffixes, tmp_path):
    (tmp_path / "a").mkdir()
    paths = [tmp_path / "a" / f"{prefix}{suffix}.nii.gz" for suffix in suffixes]
    for path in paths:
        path.touch()
    (case,) = find_cases(tmp_path, "2021")
    assert case.id == (prefix[:-1] or "a")
    assert [case.images[name].path for name in SEQUENCES] == paths


def test_the_2024_gliomas_are_recognised_by_their_grid(tmp_path):
    save(tmp_path / "BraTS-GLI-00005-100-seg.nii.gz", np.zeros((182, 218, 182), np.uint8))
    assert find_cases(tmp_path)[0].release.name == "2024-gli"


@pytest.mark.parametrize(
    ("name", "candidates"), [("BraTS-PED-00001-000", "2023-ped, 2024-ped"), ("mine", "2021")]
)
def test_an_ambiguous_release_is_never_guessed(name, candidates, tmp_path):
    tmp_path /= "brats2024_unzipped"
    write_case(tmp_path, name, SUFFIXES_2023, make_labels(2, 1, 3))
    with pytest.raises(UserError, match=f"--release.*{candidates}"):
        find_cases(tmp_path)
    assert find_cases(tmp_path / name, "2024-PED")[0].release.name == "2024-ped"


def test_a_directory_name_under_both_grades_makes_two_cases(tmp_path):
    for grade in ("HGG", "LGG"):
        write_vsd(tmp_path / grade / "brats_2013_pat0001_1")
    assert [c.id for c in find_cases(tmp_path)] == [
        "HGG_brats_2013_pat0001_1",
        "LGG_brats_2013_pat0001_1",
    ]


@pytest.mark.parametrize(
    ("a", "b", "is_same_patient"),
    [
        ("BraTS-GLI-00008-000", "BraTS-GLI-00008-001", True),
        ("BraTS-GLI-00008-000", "BraTS-MET-00008-000", False),
        ("brats_tcia_pat153_0002", "brats_tcia_pat153_0109", True),
        ("Brats18_CBICA_ATX_1", "BraTS19_CBICA_ATX_1", True),
        ("Brats17_TCIA_131_1", "Brats18_TCIA01_131_1", True),
        ("Brats18_2013_2_1", "Brats18_2013_20_1", False),
        ("BraTS20_Training_001", "BraTS20_Training_002", False),
        ("UPENN-GBM-00001_11", "UPENN-GBM-00001_21", True),
        ("UPENN-GBM-00001_11", "UPENN-GBM-00002_11", False),
        ("UCSF-PDGM-0429", "UCSF-PDGM-0429_FU003d", True),
        ("BraTS-MEN-RT-0002-1", "BraTS-MEN-RT-0002-2", True),
        ("BraTS-GoAT-00001", "BraTS-GoAT-00002", False),
        ("sub-01_ses-pre", "sub-01_ses-post", True),
    ],
)
def test_repeat_scans_are_one_patient(a, b, is_same_patient):
    assert (parse_patient(a) == parse_patient(b)) == is_same_patient


def test_the_name_mapping_of_2020_links_the_years(tmp_path):
    write_kaggle_355(tmp_path)
    (tmp_path / "name_mapping.csv").write_text(
        "Grade,BraTS_2019_subject_ID,BraTS_2020_subject_ID\nHGG,BraTS19_X_1,BraTS20_Training_355\n"
    )
    assert find_cases(tmp_path)[0].patient == parse_patient("Brats18_X_1")


def test_other_labels_become_their_own_regions(tmp_path):
    write_nnunet(tmp_path, {"liver": [1, 2, 3], "lesion": 3})
    schema = find_cases(tmp_path)[0].release.scheme
    assert schema.regions == (("liver", ("label 1", "label 2", "lesion")), ("lesion", ("lesion",)))


def test_a_release_never_renumbers_a_dataset_json(tmp_path):
    LAYOUTS["decathlon"][0](tmp_path)
    assert find_cases(tmp_path, "decathlon")[0].release.name == "decathlon"
    with pytest.raises(UserError, match="release 2023-gli does not"):
        find_cases(tmp_path, "2023-gli")


def test_a_test_sets_labels_are_read_only_when_it_is_named(tmp_path, capsys):
    write_nnunet(tmp_path, {"liver": [1, 2, 3]})
    for kind in ("images", "labels"):
        for path in (tmp_path / f"{kind}Tr").glob("case_1*"):
            save(tmp_path / f"{kind}Ts" / path.name.replace("case_1", "case_2"), voxels(path))
    assert [(c.id, bool(c.ground_truth)) for c in find_cases(tmp_path)] == [
        ("case_1", True),
        ("case_2", False),
    ]
    assert find_cases(tmp_path / "imagesTs")[0].ground_truth == tmp_path / "labelsTs/case_2.nii.gz"
    output = f"--output={tmp_path}/labelsTs"
    assert command("predict", f"--run={STORED_RUN}", f"--data={tmp_path}", output) == 2
    assert "--output" in capsys.readouterr().err


def test_another_spacing_is_resampled_for_the_model_and_restored(tmp_path):
    name, affine = "BraTS2021_00001", LPS @ np.diag([0.5, 0.5, 1, 1])
    affine[:3, 3] = 10, -20, 30
    for suffix, array in zip(
        SUFFIXES_2017, [FLAIR, T1, T1CE, T2, make_labels(2, 1, 4)], strict=True
    ):
        image = nib.Nifti1Image(array.repeat(2, 0).repeat(2, 1), None)
        image.set_qform(affine, 1)
        (tmp_path / name).mkdir(exist_ok=True)
        image.to_filename(tmp_path / name / f"{name}{suffix}.nii.gz")
    assert (
        command("predict", f"--run={STORED_RUN}", f"--data={tmp_path}", f"--output={tmp_path}/out")
        == 0
    )
    written = nib.load(tmp_path / "out" / f"{name}.nii.gz")
    assert (written.header["qform_code"], written.header["sform_code"]) == (1, 0)
    np.testing.assert_array_equal(written.header.get_qform(), image.header.get_qform())
    predicted, truth = voxels(written.get_filename()) > 0, image.get_fdata() > 0
    assert 2 * (predicted & truth).sum() / (predicted.sum() + truth.sum()) > 0.85


def test_the_2015_and_decathlon_copies_of_one_patient_agree(real_data):
    cases = [
        find_cases(real_data / "as_distributed" / name)[0] for name in ("brats2015", "nnunet_raw")
    ]
    scans = [read_scan(case, SEQUENCES, with_ground_truth=True) for case in cases]
    for region in ("WT", "TC", "ET"):
        a, b = (
            c.release.scheme.get_mask(s.ground_truth, region)
            for c, s in zip(cases, scans, strict=True)
        )
        assert a.any()
        np.testing.assert_array_equal(a, b)


def test_real_downloads_are_predicted_and_read_back(real_data, tmp_path):
    data = f"--data={real_data / 'as_distributed'}"
    assert command("predict", f"--run={STORED_RUN}", data, f"--output={tmp_path}") == 0
    for case in find_cases(real_data / "as_distributed"):
        grid = files.read_grid(case.ground_truth)
        assert read_labels(tmp_path / case.submission_name, case.release, grid).any()


def test_the_2025_gliomas_are_one_release_on_both_grids(tmp_path):
    for name, shape in (("00001-000", (240, 240, 155)), ("00002-100", (182, 218, 182))):
        save(tmp_path / f"BraTS2025-GLI/BraTS-GLI-{name}-seg.nii", np.zeros(shape, np.uint8))
    releases = {case.release for case in find_cases(tmp_path)}
    assert [(r.name, r.numbers[r.scheme.tissues.index("cavity")]) for r in releases] == [
        ("2025-gli", 4)
    ]


@pytest.mark.parametrize(
    "name", ["a.seg.nrrd", "Segmentation.seg.nrrd", "a_Segmentation_1.seg.nrrd"]
)
def test_a_slicer_segmentation_is_ground_truth(name, tmp_path):
    for path in (tmp_path / "a_t1.nii", tmp_path / name):
        path.touch()
    (case,) = find_cases(tmp_path, "2021")
    assert (case.id, case.ground_truth) == ("a", tmp_path / name)


def find_described_case(root, description):
    (root / "imagesTr").mkdir()
    (root / "imagesTr/a.nii.gz").touch()
    defaults = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "liver": 1}}
    is_text = isinstance(description, str)
    (root / "dataset.json").write_text(
        description if is_text else json.dumps(defaults | description)
    )
    return find_cases(root)[0]


def test_channel_names_select_normalisations(tmp_path):
    names = ["CT", "CT", "noNorm", "rescale_to_0_1", "rgb_to_0_1", "T2w", "ADC"]
    case = find_described_case(tmp_path, {"channel_names": dict(enumerate(names))})
    expected = ["ct", "ct", "nonorm", "rescale_to_0_1", "rgb_to_0_1", "zscore", "zscore"]
    assert list(case.normalisations.values()) == expected


@pytest.mark.parametrize("labels", [{"liver": "2"}, {"liver": 2.0}, {"0": "air", "2": "liver"}])
def test_spellings_of_a_label_value(labels, tmp_path):
    release = find_described_case(tmp_path, {"labels": labels}).release
    assert (release.scheme.tissues, release.numbers) == (("background", "liver"), (0, 2))


@pytest.mark.parametrize(
    ("description", "message"),
    [
        pytest.param("[" * 100_000 + "]" * 100_000, "", id="deep"),
        ("[]", "JSON object"),
        ({"channel_names": {"1": "CT"}}, "each index from 0"),
        ({"channel_names": {"0": 7}}, "each index from 0"),
        ({"labels": ["liver"]}, "must map names"),
        ({"labels": {"liver": 1.5}}, "got 1.5"),
        ({"labels": {"liver": -1}}, "got -1"),
        ({"labels": {"liver": [[1]]}}, "integers from 0"),
        ({"labels": {"background": 0}}, "got 0"),
        ({"labels": {"liver": list(range(300))}}, "got 299"),
        ({"labels": {"liver": [1, 2], "Ignore": 2}}, "needs one value"),
    ],
)
def test_an_invalid_dataset_json_is_explained(description, message, tmp_path):
    with pytest.raises(UserError, match=rf"dataset\.json.*{message}"):
        find_described_case(tmp_path, description)
