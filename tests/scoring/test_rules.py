"""Each year's lesion rules, on shapes that can be worked out by hand."""

import math

import numpy as np
import pytest
from scipy import ndimage

from brats_jax.labels import RELEASES
from brats_jax.scoring import distances, one_to_one, surfaces
from brats_jax.scoring.lesions import Lesions
from brats_jax.scoring.metrics import COUNTS
from brats_jax.scoring.rules import YEARS, get_ranked_regions, get_rules
from brats_jax.scoring.scores import score_labels, score_masks

SHAPE = (64, 24, 24)
CUBE = np.s_[4:14, 4:14, 4:14]
CORE, OEDEMA, ENHANCING, CAVITY = 1, 2, 3, 4


def score_boxes(predicted, truth, release="2024-gli", year=None, spacing=(1, 1, 1)):
    """Returns the scores of `predicted` against `truth`, each a list of (box, label value)."""
    release = RELEASES[release]

    def make_labels(parts):
        volume = np.zeros(SHAPE, np.uint8)
        for box, number in parts:
            volume[box] = release.numbers.index(number)
        return volume

    prediction = None if predicted is None else make_labels(predicted)
    rules = get_rules(release, year)
    return score_labels(prediction, make_labels(truth), release.scheme.tissues, spacing, rules)


def get_counts(row):
    return [row[name] for name in COUNTS]


@pytest.mark.parametrize(
    ("release", "rules", "regions"),
    [
        ("2015", "2023 GLI", "WT TC ET"),
        ("decathlon", "2023 GLI", "WT TC ET"),
        ("2023-met", "2023 MET", "WT TC ET"),
        ("2024-gli", "2024 GLI", "WT TC ET NETC SNFH RC"),
        ("2024-ped", "2024 PED", "WT TC ET NETC CC ED"),
        ("2024-met", "2024 MET WITHOUT RC", "WT TC ET"),
        ("2024-men-rt", "2024 MEN-RT", "GTV"),
        ("2025-met", "2024 MET", "WT TC ET RC"),
        ("2026-met", "2026 MET", "WT TC ET RC"),
        ("2026-goat", "2026 GOAT", "WT TC ET"),
    ],
)
def test_a_release_has_its_own_rules(release, rules, regions):
    assert get_rules(RELEASES[release]).name == rules
    assert list(get_ranked_regions(RELEASES[release])) == regions.split()
    assert all(get_ranked_regions(RELEASES[release]).values())


def test_a_stray_voxel_is_erased_only_in_2024():
    truth = [(CUBE, ENHANCING)]
    predicted = [*truth, (np.s_[50, 10, 10], ENHANCING)]
    rows = {year: score_boxes(predicted, truth, year=year)["ET"] for year in YEARS}
    assert [row["lesion_dice"] for row in rows.values()] == [0.5, 1, 0.5]
    assert [row["lesion_hd95"] for row in rows.values()] == [187, 0, 186.5]
    assert [row["lesion_fp"] for row in rows.values()] == [1, 0, 1]
    assert {row["dice"] for row in rows.values()} == {2000 / 2001}
    assert rows["2024"]["leaderboard_dice"] == 1


def test_a_cavity_that_is_not_found_is_a_miss():
    tumour = [(CUBE, ENHANCING)]
    rows = score_boxes(tumour, [*tumour, (np.s_[30:36, 4:10, 4:10], CAVITY)])
    assert rows["WT"]["lesion_dice"] == 1
    assert (rows["RC"]["dice"], rows["RC"]["lesion_dice"], rows["RC"]["lesion_hd95"]) == (0, 0, 337)
    assert get_counts(rows["RC"]) == [0, 0, 1]


def test_lesions_merge_through_the_tissue_between_them():
    left, right = np.s_[4:8, 4:8, 4:8], np.s_[30:34, 4:8, 4:8]
    apart = [(left, ENHANCING), (right, ENHANCING)]
    bridged = [*apart, (np.s_[8:30, 4:8, 4:8], CORE)]
    assert score_boxes([(left, ENHANCING)], apart)["ET"]["lesion_dice"] == 0.5
    assert score_boxes([(left, ENHANCING)], bridged)["ET"]["lesion_dice"] == pytest.approx(2 / 3)
    assert get_counts(score_boxes([(left, ENHANCING)], bridged, year="2023")["ET"]) == [1, 0, 1]


def test_thresholds_count_predicted_voxels_but_true_volume():
    sixteen_voxels = [(np.s_[4:8, 4:8, 4], OEDEMA)]
    assert get_counts(score_boxes(sixteen_voxels, sixteen_voxels)["WT"]) == [0, 0, 0]
    assert get_counts(score_boxes(sixteen_voxels, sixteen_voxels, spacing=(1, 1, 2))["WT"]) == [
        0,
        0,
        1,
    ]
    twenty_voxels = [(np.s_[4:8, 4:9, 4], OEDEMA)]
    assert get_counts(score_boxes([], twenty_voxels, spacing=(1.0000001, 1, 1))["WT"]) == [0, 0, 0]


def test_radiotherapy_does_not_penalise_false_positives():
    false_positive = (np.s_[30:36, 4:10, 4:10], 1)
    row = score_boxes([(CUBE, 1), false_positive], [(CUBE, 1)], "2024-men-rt")["GTV"]
    assert (row["lesion_dice"], row["lesion_fp"]) == (1, 1)
    assert score_boxes([], [(CUBE, 1)], "2024-men-rt")["GTV"]["lesion_hd95"] == math.hypot(*SHAPE)


def test_the_leaderboard_of_2024_mistakes_lesion_numbers_for_masks():
    both = [(CUBE, OEDEMA), (np.s_[40:50, 4:14, 4:14], OEDEMA)]
    row = score_boxes(both, both)["WT"]
    assert (row["sensitivity"], row["leaderboard_sensitivity"]) == (1, pytest.approx(1 / 3))


@pytest.mark.parametrize("max_entries", [0, 100])
def test_2026_pairs_lesions_for_the_largest_summed_dice(max_entries, monkeypatch):
    monkeypatch.setattr(one_to_one, "MAX_DENSE_COST_ENTRIES", max_entries)

    def make_rods(*spans):
        return [(np.s_[start:stop, 4:7, 4:7], ENHANCING) for start, stop in spans]

    # The best single pair, at 0.5, would leave two lesions alone.
    row = score_boxes(
        make_rods((0, 5), (8, 28)), make_rods((0, 18), (20, 28), (50, 54)), "2026-met"
    )["ET"]
    assert get_counts(row) == [2, 0, 1]
    assert row["lesion_dice"] == pytest.approx((10 / 23 + 16 / 28 + 0) / 3)


def test_2026_metastases_have_exact_and_leaderboard_distances():
    shifted = [(np.s_[5:15, 4:14, 4:14], ENHANCING)]
    row = score_boxes(shifted, [(CUBE, ENHANCING)], "2026-met", spacing=(3, 1, 0.5))["ET"]
    assert (row["lesion_hd95"], row["leaderboard_lesion_hd95"]) == (3, 0.5)
    assert row["lesion_nsd"] == row["nsd"] < row["leaderboard_lesion_nsd"] == 1

    # The portal leaves a case without a large lesion out of its mean, false lesions and all.
    row = score_boxes(shifted, [(np.s_[40:42, 4:6, 4:6], ENHANCING)], "2026-met")["ET"]
    assert (row["lesion_dice"], get_counts(row)) == (0, [0, 1, 1])
    assert math.isnan(row["leaderboard_lesion_dice"])


@pytest.mark.parametrize("year", YEARS)
def test_no_prediction_is_a_miss_even_of_an_absent_region(year):
    rows = score_boxes(None, [(CUBE, OEDEMA)], year=year)
    assert (get_counts(rows["WT"]), get_counts(rows["ET"])) == ([0, 0, 1], [0, 0, 0])
    assert rows["ET"]["dice"] == rows["ET"]["lesion_dice"] == rows["ET"]["lesion_nsd"] == 0
    assert rows["ET"]["lesion_hd95"] > 300


def test_dilation_matches_scipy():
    mask = np.random.default_rng(0).random((30, 34, 28)) < 0.001
    dilated = ndimage.binary_dilation(mask, ndimage.generate_binary_structure(3, 2), 3)
    assert np.array_equal(
        Lesions.from_mask(mask, 3).components, ndimage.label(dilated, np.ones((3, 3, 3)))[0]
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("min_points", [4000, -math.inf], ids=["directly", "by octree"])
def test_each_lesion_scores_as_it_would_alone(min_points, monkeypatch):
    import surface_distance

    monkeypatch.setattr(distances, "MIN_OCTREE_POINTS", min_points)
    rng, spacing = np.random.default_rng(3), (0.5, 0.75, 1.25)
    noise = [ndimage.gaussian_filter(rng.normal(size=(36, 40, 30)), 1.5) for _ in range(2)]
    predicted, truth = noise[0] > 0.1, noise[1] > 0.19
    components = ndimage.label(predicted, np.ones((3, 3, 3)))[0]
    truth_components, expected = Lesions.from_mask(truth, 1).components, []
    for number in range(1, truth_components.max() + 1):
        lesion = truth & (truth_components == number)
        match = predicted & np.isin(components, components[truth_components == number])
        if match.any() and lesion.sum() * math.prod(spacing) > 2:
            between = surface_distance.compute_surface_distances(lesion, match, spacing)
            edges = [mask & ~ndimage.binary_erosion(mask) for mask in (lesion, match)]
            near = [
                np.mean(ndimage.distance_transform_edt(~b, spacing)[a] <= 1)
                for a, b in (edges, edges[::-1])
            ]
            expected.append([surface_distance.compute_robust_hausdorff(between, 95), np.mean(near)])

    row = score_masks(predicted, truth, spacing, RELEASES["2023-met"])
    assert row["lesion_tp"] == len(expected) > 5
    expected += [[374, 0]] * (row["lesion_fp"] + row["lesion_fn"])
    assert [row["lesion_hd95"], row["lesion_nsd"]] == pytest.approx(np.mean(expected, axis=0))


@pytest.mark.parametrize("year", YEARS)
@pytest.mark.parametrize("mirrored", [False, True])
def test_many_lesions_under_one_component_have_subquadratic_cost(year, mirrored, monkeypatch):
    measure, build, point_counts = (
        distances.LesionSurface.measure_distances_from,
        surfaces.build_search_tree,
        [],
    )

    def record_measure(surface, points, lesions):
        point_counts.append(len(points))
        return measure(surface, points, lesions)

    def record_build(points):
        point_counts.append(len(points))
        return build(points)

    monkeypatch.setattr(distances.LesionSurface, "measure_distances_from", record_measure)
    monkeypatch.setattr(surfaces, "build_search_tree", record_build)
    whole, spots = np.ones((90, 90, 90), bool), np.zeros((90, 90, 90), bool)
    for x, y in np.ndindex(2, 2):
        spots[x::15, y::15, ::15] = True
    masks = (spots, whole) if mirrored else (whole, spots)
    row = score_masks(*masks, (1, 1, 1), RELEASES["2025-met"], year)
    assert row["lesion_tp"] == (1 if mirrored or year == "2026" else 216)
    product = 216 * 6 * 90**2  # Of the lesions and the component's surface points.
    assert 0 < sum(point_counts) < product / 10
