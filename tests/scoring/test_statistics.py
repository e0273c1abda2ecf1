import itertools

import numpy as np
import pytest
from scipy import stats

from brats_jax.scoring import statistics


def simulate_methods(rng, seeds, patients, *, seed_sd, patient_sd, gain=0.0, folds=1):
    """Returns two methods' scores, with shared and separate effects of patients and seeds."""
    shared = rng.beta(8, 2, patients) + rng.normal(0, 0.1, (seeds, 1))

    def draw_noise():
        seed_effect = rng.normal(0, seed_sd, (seeds, folds))[:, np.arange(patients) % folds]
        return seed_effect + rng.normal(0, patient_sd, patients) + rng.normal(0, 0.01, shared.shape)

    return shared + draw_noise() + gain, shared + draw_noise()


@pytest.mark.parametrize(("seeds", "patients", "folds"), [(2, 26, 1), (3, 6, 1), (2, 12, 2)])
def test_intervals_cover_the_truth_whichever_noise_is_largest(seeds, patients, folds):
    rng, misses = np.random.default_rng(0), []
    for seed_sd, patient_sd in [(0.01, 0.01), (0.2, 0), (0, 0.2)]:
        noise = dict(seed_sd=seed_sd, patient_sd=patient_sd, folds=folds)
        pairs = (simulate_methods(rng, seeds, patients, gain=0.02, **noise) for _ in range(1000))
        differences = [statistics.compute_difference(a, b, same_seeds=True) for a, b in pairs]
        misses.append(np.mean([abs(d.mean - 0.02) > d.compute_margin() for d in differences]))
    assert 0.035 < max(misses) < 0.065


def test_the_detectable_difference_is_found_four_times_in_five():
    rng = np.random.default_rng(0)
    pairs = (simulate_methods(rng, 5, 20, seed_sd=0.02, patient_sd=0.02) for _ in range(500))
    differences = [statistics.compute_difference(a, b, same_seeds=True) for a, b in pairs]
    gain = np.mean([d.compute_detectable_effect() for d in differences])
    assert 0.75 < np.mean([abs(d.mean + gain) > d.compute_margin() for d in differences]) < 0.9


def test_a_small_consistent_loss_is_significant_only_with_paired_seeds():
    rng = np.random.default_rng(0)
    base = rng.uniform(0.5, 0.8, 6) + np.array([[-0.15], [0], [0.15]])
    worse = base - rng.uniform(0.004, 0.019, base.shape)
    paired, unpaired = (
        statistics.compute_difference(worse, base, same_seeds=s) for s in (True, False)
    )
    assert (
        -0.019
        < paired.mean - paired.compute_margin()
        < paired.mean + paired.compute_margin()
        < -0.004
    )
    assert paired.p_value < 0.05 < unpaired.p_value


def test_with_one_source_of_noise_the_test_is_the_paired_t_test():
    a, b = np.random.default_rng(0).normal(size=(2, 1, 40))
    expected = stats.ttest_rel(a[0], b[0])
    for x, y in [(a, b), (np.tile(a.T, 2), np.tile(b.T, 2))]:  # Patients, and then seeds.
        differences = statistics.compute_difference(x, y, same_seeds=True)
        assert differences.p_value == pytest.approx(expected.pvalue)
        assert differences.mean + differences.compute_margin() == pytest.approx(
            expected.confidence_interval().high
        )
    assert statistics.compute_difference(a, a, same_seeds=True).p_value == 1
    assert statistics.compute_difference(a[:, :1], b[:, :1], same_seeds=True).p_value == 1


def test_holm_and_ranks_by_hand():
    p = [0.04, 0.01, 0.03, 0.5]
    assert statistics.correct_p_values(p) == pytest.approx([0.09, 0.04, 0.09, 0.5])
    assert statistics.compute_holm_levels(p) == pytest.approx(
        [0.05 / 3, 0.05 / 4, 0.05 / 3, 0.05 / 3]
    )
    assert statistics.compute_mean_ranks(np.array([[9, 5], [7, 5], [8, 6]])) == [1.75, 2.75, 1.5]


def test_holms_levels_reject_what_its_p_values_do():
    for p in itertools.product([0.001, 0.015, 0.02, 0.04, 0.3], repeat=3):
        by_level = np.less(p, statistics.compute_holm_levels(p))
        np.testing.assert_array_equal(by_level, np.less(statistics.correct_p_values(p), 0.05))
