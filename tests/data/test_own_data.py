"""A researcher's own data: anisotropic voxels, partial labels, own CSVs and numbered channels."""

import dataclasses
import itertools
import json

import numpy as np
import pytest
from support import LPS, SMALL, STORED_RUN, command, file_of, save, voxels

from brats_jax.config import load_settings
from brats_jax.config.data_settings import DataSettings
from brats_jax.config.schema import dump_section
from brats_jax.data.cache import cache_cases
from brats_jax.data.grids import resize_labels, resize_volume
from brats_jax.data.layouts.discovery import find_cases, select_labelled_cases
from brats_jax.data.own_release import find_own_release, parse_release
from brats_jax.data.patch_centres import VOXEL_REGIONS, sample_centres
from brats_jax.data.phantoms import make_phantom
from brats_jax.data.sampling import Sampler
from brats_jax.data.scans import read_scan
from brats_jax.errors import UserError
from brats_jax.inference.ensemble import Ensemble
from brats_jax.labels import IGNORE_INDEX, RELEASES, SAMPLING_REGIONS, SEQUENCES
from brats_jax.predict.input_release import find_input_release
from brats_jax.runs.members import TrainingSummary
from brats_jax.train.case_selection import select_cases

THICK = LPS * [2, 2, 6, 1]
LABELS = {"background": 0, "edema": 1, "non-enhancing": 2, "enhancing": 3, "ignore": 4}
SCHEMA = RELEASES["2021"].scheme


@pytest.fixture
def partial_data(tmp_path):
    """One case of T1ce and FLAIR at 6x2x2 mm, whose odd slices are ignored."""
    image, labels = make_phantom(0, SMALL)
    labels[..., 1::2] = LABELS["ignore"]
    save(tmp_path / "labelsTr/a.nii.gz", labels, THICK)
    for index, channel in enumerate([2, 0]):
        save(tmp_path / f"imagesTr/a_{index:04d}.nii.gz", image[..., channel], THICK)
    description = {"channel_names": {"0": "T1ce", "1": "FLAIR"}, "labels": LABELS}
    (tmp_path / "dataset.json").write_text(json.dumps(description))
    return tmp_path


def cache_case(root, spacing):
    cases = find_cases(root)
    return cache_cases(cases, cases[0].release.scheme, spacing)[0]


@pytest.mark.parametrize(
    ("value", "stored", "voxel_size"),
    [(2, 2.0, (2, 2, 2)), ((2, 2, 2), 2.0, (2, 2, 2)), ([6, 2, 1.5], (6, 2, 1.5), (6, 2, 1.5))],
)
def test_an_isotropic_spacing_is_stored_as_one_number(value, stored, voxel_size):
    settings = load_settings("recommended", {"data.spacing": value}).data
    assert (dump_section(settings)["spacing"], settings.voxel_size) == (stored, voxel_size)


@pytest.mark.parametrize("value", [0, (6, 2), (6, 2, 0), (6, 2, 2, 2), "6x2x2", True])
def test_an_invalid_spacing_is_explained(value):
    with pytest.raises(UserError, match=r"data\.spacing must be one positive number in mm, or"):
        load_settings("recommended", {"data.spacing": value})


def test_ignored_slices_survive_reading_and_resampling(partial_data):
    scan = read_scan(find_cases(partial_data)[0], ["flair"], with_ground_truth=True)
    assert (scan.ground_truth[1::2] == IGNORE_INDEX).all()
    assert set(np.unique(scan.ground_truth[::2])) == {0, 1, 2, 3}
    native, upsampled = (cache_case(partial_data, s) for s in [(6, 2, 2), (2, 2, 2)])
    assert set(np.unique(native.labels)) == {0, 1, 2, 3, IGNORE_INDEX}
    np.testing.assert_array_equal(
        upsampled.labels == IGNORE_INDEX, (native.labels == IGNORE_INDEX).repeat(3, axis=0)
    )


@pytest.mark.parametrize("region", SAMPLING_REGIONS)
def test_no_patch_is_centred_on_an_ignored_voxel(region, partial_data):
    sampler = Sampler([cache_case(partial_data, (6, 2, 2))], 0, DataSettings(patch=(3, 1, 1)))
    patches = sampler.extract_patches(sampler.draw_coordinates(0, "task", 200, {region: 1}), 0)
    assert (patches["labels"][:, 1] != IGNORE_INDEX).all()
    assert (patches["labels"][:, 0] == IGNORE_INDEX).mean() > 0.8


def sample_region(labels, region, spacing=1.0):
    centres = sample_centres(np.ones(labels.shape, bool), labels, SCHEMA, spacing)
    return centres[VOXEL_REGIONS.index(region)]


def test_the_margin_around_a_tumour_is_equal_in_millimetres():
    labels = np.zeros((15, 15, 15), np.uint8)
    labels[7, 7, 7] = 1
    positions = np.unravel_index(sample_region(labels, "near_tumour", (5, 1, 1)), labels.shape)
    assert np.ptp(positions, axis=1).tolist() == [2, 10, 10]


def test_lesions_are_sampled_equally_often_regardless_of_size():
    labels = np.zeros((4, 30, 30), np.uint8)
    labels[:, :20], labels[:, 25, :5], labels[0, 29, 29] = 1, 2, 3
    drawn = labels.ravel()[sample_region(labels, "lesions")]
    assert np.bincount(drawn, minlength=4) / len(drawn) == pytest.approx([0, 0.5, 0.5, 0], abs=0.02)


def test_a_cached_case_has_little_besides_its_voxels(partial_data):
    case = cache_case(partial_data, (6, 2, 2))
    assert case.path.stat().st_size - case.image.nbytes - case.labels.nbytes < 200_000


def test_check_reports_the_ignored_fraction_and_the_channel_order(partial_data, capsys):
    assert command("check", f"--data={partial_data}") == 0
    output = capsys.readouterr().out
    assert (
        "t1ce, flair; labels 0 background, 1 oedema, 2 non_enhancing, 3 enhancing, 4 ig" in output
    )
    assert "Partly labelled: 1 cases, with 50% to 50% of their voxels ignored" in output


def test_a_stored_release_round_trips_and_is_validated(partial_data):
    release = find_cases(partial_data)[0].release
    assert find_own_release([RELEASES["2021"], release]) is release
    assert find_own_release(RELEASES.values()) is None
    stored = json.loads(json.dumps(dataclasses.asdict(release)))
    assert parse_release(stored) == release
    for change in ({"numbers": [0, 1]}, {"numbers": [0, 1, 1, 2]}, {"channels": ["t2", "flair"]}):
        with pytest.raises(UserError, match=rf"release\.{min(change)} must"):
            parse_release(stored | change)


def find_table_cases(directory, header, release=None, **options):
    """Every column after the first, which is `case`, has a path."""
    row = ["a", *(f"{index}.nii.gz" for index in range(1, 1 + options.pop("path_count", 3)))]
    (directory / "cases.csv").write_text(f"{header}\n{','.join(row)}\n")
    return find_cases(directory / "cases.csv", release, **options)


@pytest.mark.parametrize(
    "title",
    [
        "seg (1=peripheral zone 2=core 1+2=gland 9=ignore)",
        "Label(1 = peripheral zone, 2 = core, 1 + 2 = gland, 9 = Ignore)",
        '"seg (0: air; 1: peripheral zone; 2: core; 1+2: gland; 9: ignore)"',
        "seg (peripheral zone=1, core=2, gland=1+2, ignore=9)",
    ],
)
def test_a_table_names_its_sequences_and_labels(title, tmp_path):
    (case,) = find_table_cases(tmp_path, f"case,ADC,{title},T2w")
    assert {name: source.path.name for name, source in case.images.items()} == {
        "adc": "1.nii.gz",
        "t2": "3.nii.gz",
    }
    release, tissues = case.release, ("peripheral zone", "core")
    assert (case.ground_truth.name, release.scheme.sequences) == ("2.nii.gz", ("t2", "adc"))
    assert (release.numbers, release.ignore_value) == ((0, 1, 2), 9)
    assert release.scheme.regions == (*((t, (t,)) for t in tissues), ("gland", tissues))
    assert list(case.match_sequences(["ADC", "t2"]).images) == ["t2", "ADC"]


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("case,adc,t2,seg", r"--release.*Or name the labels"),
        ("case,adc,ADC ,seg (1=a)", "several columns for adc"),
        ("case,adc,t2,seg (1=a 2=a)", "a distinct name"),
        ("case,adc,t2,seg (1=a b=c)", "a distinct name"),
        ("case,adc,t2,seg (a=b)", "a distinct name"),
        ("case,adc,t2,seg (1=a 1=ignore)", "needs one value"),
    ],
)
def test_an_ambiguous_table_is_explained(header, message, tmp_path):
    with pytest.raises(UserError, match=message):
        find_table_cases(tmp_path, header)


@pytest.mark.parametrize(
    ("header", "sequences"),
    [
        ("case,flair,t1,t1ce,t2,adc,seg", SEQUENCES),
        ("case,flair,t1,t1ce,t2,adc,seg (1=lesion)", (*SEQUENCES, "adc")),
        ("case,t1ce,flair,seg_2,Tumour mask,GT,seg", ("flair", "t1ce")),
    ],
)
def test_which_columns_are_trained_on(header, sequences, tmp_path):
    release = None if "=" in header else "2021"
    (case,) = find_table_cases(tmp_path, header, release, path_count=6)
    assert case.release.scheme.sequences == sequences


def test_an_absent_column_is_reported_as_that(tmp_path):
    (case,) = cases = find_table_cases(tmp_path, "case,flair,t2,t1", "2021", path_count=2)
    with pytest.raises(UserError, match=r"line 2 has no file in .* t1\n.* no column for t1ce"):
        read_scan(case, SEQUENCES, with_ground_truth=False)
    with pytest.raises(UserError, match="has no column for the ground truth"):
        select_labelled_cases(cases, "cases.csv")


def test_numbered_files_are_read_in_the_models_channel_order(partial_data, tmp_path):
    (expected,) = find_cases(partial_data)
    directory = (partial_data / "imagesTr").rename(tmp_path / "new")
    (case,) = find_cases(directory, model_release=expected.release)
    names = {name: source.path.name for name, source in case.images.items()}
    assert names == {"t1ce": "a_0000.nii.gz", "flair": "a_0001.nii.gz"}
    assert (case.id, case.release, case.problems) == ("a", expected.release, ())
    with pytest.raises(UserError, match=r"no dataset\.json says which sequence"):
        find_cases(directory)


@pytest.mark.parametrize(
    "endings",
    [["0000.mha"], ["0000.nii", "0001.nii", "0002.nii"], ["0000.nii", "0000.nrrd", "0001.nii"]],
)
def test_missing_extra_and_repeated_channels_are_errors(endings, tmp_path):
    for ending in endings:
        (tmp_path / f"a_{ending}").touch()
    (case,) = find_cases(tmp_path, model_release=RELEASES["2021"].replace_channels(["t2", "t1"]))
    assert "needs one each of _0000 to _0001 (t2, t1)" in case.problems[0]


def test_an_unsupported_file_ending_is_named(tmp_path):
    (tmp_path / "a_0000.png").touch()
    with pytest.raises(UserError, match=r"end in \.png"):
        find_cases(tmp_path, model_release=RELEASES["2021"])


def test_predict_gives_numbered_files_the_labels_of_named_ones(phantoms, tmp_path):
    for index, sequence in enumerate(SEQUENCES):
        save(tmp_path / f"new/a_{index:04d}.nii", voxels(file_of(phantoms, 0, sequence)))
    for data in (tmp_path / "new", file_of(phantoms, 0, "seg").parent):
        flags = f"--run={STORED_RUN}", f"--data={data}", f"--output={tmp_path / 'output'}"
        assert command("predict", *flags) == 0
    expected = voxels(tmp_path / "output/BraTS2021_phantom00.nii.gz")
    assert expected.any()
    np.testing.assert_array_equal(voxels(tmp_path / "output/a.nii.gz"), expected)


def test_training_subsets_are_nested_and_keep_patients_whole(phantoms):
    template = find_cases(phantoms)[0]
    cases = [
        dataclasses.replace(template, id=f"{patient}-{visit}", patient=str(patient))
        for patient, visit in itertools.product(range(10), range(2))
    ]

    def select_ids(limit, cases=cases):
        split = select_cases(DataSettings(max_train_cases=limit), "data", None, lambda _: cases)
        assert len(split.validation) == 4
        return {case.id for case in split.train}

    subsets = [select_ids(limit) for limit in (2, 5, 10, 99)]
    assert [len(subset) for subset in subsets] == [2, 4, 10, 16]
    assert all(smaller < larger for smaller, larger in itertools.pairwise(subsets))
    assert all(f"{name[0]}-0" in subset for subset in subsets for name in subset)
    assert (subsets[2], subsets[3]) == (select_ids(10, cases[::-1]), select_ids(0))
    with pytest.raises(UserError, match="first patient has 2 cases"):
        select_ids(1)


def test_a_model_with_an_unknown_channel_order_has_no_input_release():
    ensemble = Ensemble([STORED_RUN])
    (public,) = ensemble.members
    reordered = RELEASES["2021"].replace_channels(SEQUENCES[::-1])
    own = dataclasses.replace(public, release=reordered)
    unrecorded = dataclasses.replace(public, record=TrainingSummary(training_cases=4))
    for members, expected in [([own], reordered), ([own, public], None), ([unrecorded], None)]:
        ensemble.members = members
        assert find_input_release(ensemble) == expected


@pytest.mark.parametrize("seed", range(20))
def test_resized_labels_are_the_argmax_of_resized_masks(seed):
    rng = np.random.default_rng(seed)
    labels = np.zeros(rng.integers(1, 14, 3), np.uint8)
    for label in (1, 3, IGNORE_INDEX):
        starts = rng.integers(labels.shape)
        labels[*map(slice, starts, starts + rng.integers(1, 7, 3))] = label
    shape = rng.integers(1, 14, 3).tolist()
    values = np.unique(labels)
    coverages = [resize_volume((labels == value).astype(np.float32), shape) for value in values]
    np.testing.assert_array_equal(resize_labels(labels, shape), values[np.argmax(coverages, 0)])
