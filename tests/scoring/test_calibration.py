"""Calibration, agreement and their aggregates, against other libraries and worked values."""

import itertools
import math

import numpy as np
import pytest
from scipy import stats
from sklearn import calibration, metrics

from brats_jax.scoring import aggregates
from brats_jax.scoring.agreement import compute_pairwise_dice
from brats_jax.scoring.calibration import BIN_COUNT, EMPTY_HISTOGRAM, score_calibration
from brats_jax.scoring.overlap import compute_overlap_scores
from brats_jax.scoring.pairs import LesionRecord


def draw_voxels(seed, concentration=0.1, count=20_000):
    """Returns overconfident probabilities, and labels."""
    rng = np.random.default_rng(seed)
    probability = rng.beta(concentration, 0.6, count).clip(1e-6, 1 - 1e-6).astype(np.float32)
    return probability, rng.random(count) < 0.02 + 0.8 * probability


def make_row(patient, probability, is_true):
    return {"patient": patient, "histogram": score_calibration(probability, is_true)[1]}


@pytest.mark.parametrize(("concentration", "count"), [(0.02, 200_000), (1, 5000), (0.1, 30)])
def test_calibration_equals_scikit_learn(concentration, count):
    probability, is_true = draw_voxels(0, concentration, count)
    exact = probability.astype(float)
    frequency, mean = calibration.calibration_curve(
        is_true, exact, n_bins=BIN_COUNT, strategy="uniform"
    )
    counts = np.histogram(exact, BIN_COUNT, (0, 1))[0]
    expected = {
        "ece": np.average(np.abs(frequency - mean), weights=counts[counts > 0]),
        "ace": np.abs(frequency - mean).mean(),
        "brier": metrics.brier_score_loss(is_true, exact),
        "nll": metrics.log_loss(is_true, exact),
    }
    assert score_calibration(probability, is_true)[0] == pytest.approx(expected, rel=1e-4)


def test_certain_probabilities_give_finite_scores():
    probability = np.array([0, 1, 1, 0], np.float32)
    scores, histogram = score_calibration(probability, np.array([False, True, False, False]))
    assert scores == pytest.approx({"ece": 0.25, "ace": 0.25, "brier": 0.25, "nll": 16 / 4})
    assert histogram[[0, -1]].tolist() == [[2, 0, 0], [2, 2, 1]]


def test_reliability_pools_the_voxels_of_all_cases():
    cases = [draw_voxels(seed, count=3000 * (seed + 1)) for seed in range(4)]
    records = aggregates.summarise_reliability([make_row(str(i), *c) for i, c in enumerate(cases)])
    probability, is_true = map(np.concatenate, zip(*cases, strict=True))
    frequency, mean = calibration.calibration_curve(
        is_true, probability, n_bins=BIN_COUNT, strategy="uniform"
    )
    np.testing.assert_allclose([r["frequency"] for r in records], frequency, atol=1e-6)
    np.testing.assert_allclose([r["probability"] for r in records], mean, atol=1e-6)
    assert all(r["frequency_low"] < r["frequency"] < r["frequency_high"] for r in records)


def test_the_sweep_equals_thresholding_each_case():
    empty_truth = np.array([0.01, 0.42], np.float32), np.zeros(2, bool)
    cases = [draw_voxels(0), draw_voxels(1), empty_truth]
    rows = [make_row(str(i), *case) for i, case in enumerate(cases)]
    records = aggregates.sweep_thresholds(
        [*rows, {"patient": "miss", "histogram": EMPTY_HISTOGRAM}]
    )
    assert [record["threshold"] for record in records] == pytest.approx(np.arange(0.05, 1, 0.05))
    for record, name in itertools.product(records, ["dice", "sensitivity", "ppv"]):
        scores = [compute_overlap_scores(p >= record["threshold"], y)[name] for p, y in cases]
        assert record[name] == pytest.approx(np.mean([*scores, 0]))


def test_lesions_are_grouped_by_decade_and_resampled_by_patient():
    def make_rows(patient, *lesions):
        return {"patient": patient, "lesions": [LesionRecord(*lesion) for lesion in lesions]}

    rows = [
        make_rows("a", *[(0.5, "tp", 0.6)] * 50, (1000, "tp", 0.9), (150, "fp", 0)),
        make_rows("b", *[(9, "fn", 0)] * 25, (9999, "tp", 0.7), (10, "fn", 0)),
        make_rows("b", *[(9, "fn", 0)] * 25),
    ]
    small, single, only_false, large = aggregates.summarise_lesion_sizes(rows)
    assert (small["from_mm3"], small["to_mm3"], small["patients"]) == (0, 10, 2)
    assert (small["recall"], small["dice"]) == pytest.approx((0.5, 0.3))
    assert (small["recall_low"], small["recall_high"]) == (0, 1)  # By lesion, 0.4 to 0.6.
    assert (single["recall"], single["recall_high"]) == (0, 0.975)
    assert math.isnan(single["dice_low"])
    assert (only_false["lesion_fp"], math.isnan(only_false["recall"])) == (1, True)
    assert (large["from_mm3"], large["dice"]) == pytest.approx((1000, 0.8))
    exact = stats.binomtest(2, 2).proportion_ci()
    assert (large["recall_low"], large["recall_high"]) == pytest.approx(exact)


@pytest.mark.parametrize("count", [2, 5])
def test_pairwise_dice_equals_the_plain_form(count):
    segmentations = list(np.random.default_rng(count).integers(0, 3, (count, 5, 6, 7), np.uint8))
    segmentations[0][segmentations[0] == 2] = 0
    regions = {"both": [0, 1, 1, 0], "inner": [0, 0, 1, 0], "absent": [0, 0, 0, 1]}
    regions = {name: np.array(table, bool) for name, table in regions.items()}
    expected = {
        name: np.mean(
            [
                compute_overlap_scores(table[a], table[b])["dice"]
                for a, b in itertools.combinations(segmentations, 2)
            ]
        )
        for name, table in regions.items()
    }
    assert compute_pairwise_dice(segmentations, regions) == pytest.approx(expected)


def test_risk_against_coverage_shares_ties_and_skips_misses():
    scores = [(0.5, 0.2), (0.9, 0.8), (0.7, 0.9), (0.7, 0.5), (math.nan, 0.0)]
    rows = [{"pairwise_dice": agreement, "dice": dice} for agreement, dice in scores]
    curve = aggregates.compute_risk_coverage(rows)
    assert [record["coverage"] for record in curve] == [0.25, 0.5, 0.75, 1]
    assert [record["risk"] for record in curve] == pytest.approx([0.2, 0.25, 0.8 / 3, 0.4])
    assert aggregates.summarise_ranking(rows) == pytest.approx(
        {
            "spearman": stats.spearmanr(*zip(*scores[:4], strict=True)).statistic,
            "aurc": (0.2 + 0.25 + 0.8 / 3 + 0.4) / 4,
            "optimal_aurc": (0.1 + 0.15 + 0.8 / 3 + 0.4) / 4,
            "random_aurc": 0.4,
        }
    )
    assert aggregates.summarise_ranking(rows[2:]) == {}
