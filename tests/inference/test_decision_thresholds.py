"""`predict.thresholds`: their meaning, their mean in an ensemble, and their fitting."""

import jax.numpy as jnp
import numpy as np
import pytest

from brats_jax.errors import UserError
from brats_jax.inference import decision_thresholds
from brats_jax.inference.decision_thresholds import CANDIDATES, fit_decision_thresholds
from brats_jax.inference.fusion import choose_labels
from brats_jax.inference.padded_volume import PaddedVolume
from brats_jax.inference.prediction import Prediction
from brats_jax.labels import IGNORE_INDEX, RELEASES, LabelSchema

BRATS = RELEASES["2021"].scheme  # Background, oedema, non-enhancing, enhancing.
PROSTATE = LabelSchema(("t2",), ("background", "pz", "tz"), (("pz", ("pz",)), ("tz", ("tz",))))


def to_volume(voxels):
    return jnp.array(np.float32(voxels).T[:, None, None])


@pytest.mark.parametrize(
    ("schema", "voxel", "thresholds", "expected"),
    [
        (BRATS, (0.1, 0.1, 0.6, 0.2), {}, 2),
        (BRATS, (0.1, 0.1, 0.6, 0.2), {"ET": 0.1}, 3),
        (BRATS, (0.7, 0.05, 0.05, 0.2), {"ET": 0.1}, 3),
        (BRATS, (0.1, 0.1, 0.2, 0.6), {"ET": 0.7}, 2),
        (BRATS, (0.7, 0.2, 0.05, 0.05), {"WT": 0.2}, 1),
        (BRATS, (0.2, 0.1, 0.1, 0.6), {"WT": 0.9}, 0),
        (PROSTATE, (0.7, 0.2, 0.1), {"pz": 0.15}, 1),
        (PROSTATE, (0.3, 0.6, 0.1), {"pz": 0.8}, 0),
        (PROSTATE, (0.1, 0.3, 0.6), {"pz": 0.2, "tz": 0.2}, 2),
    ],
)
def test_a_voxel_is_in_a_region_whose_threshold_it_exceeds(schema, voxel, thresholds, expected):
    assert choose_labels(to_volume([voxel]), schema, thresholds).item() == expected


@pytest.mark.parametrize("seed", range(3))
def test_thresholds_for_all_regions_give_nnunets_rule(seed):
    rng = np.random.default_rng(seed)
    voxels, values = rng.dirichlet([0.5] * 4, 2000), rng.uniform(0.05, 0.95, 3).tolist()
    expected = np.zeros(len(voxels))
    for label, threshold in enumerate(values, start=1):  # A later region overwrites an earlier.
        expected[voxels[:, label:].sum(1) > threshold] = label
    labels = choose_labels(
        to_volume(voxels), BRATS, dict(zip(BRATS.region_names, values, strict=True))
    )
    np.testing.assert_array_equal(labels.ravel(), expected)


def test_an_ensemble_averages_its_members_thresholds():
    assert decision_thresholds.average_thresholds([{}, {}], [0.5, 0.5]) == {}
    mean = decision_thresholds.average_thresholds([{"ET": 0.1}, {}], [0.75, 0.25])
    assert mean == {"ET": pytest.approx(0.2)}


def test_an_unknown_region_is_refused():
    with pytest.raises(UserError, match="Did you mean 'ET'"):
        decision_thresholds.validate_thresholds({"ETT": 0.1}, BRATS)


def test_gains_are_changes_in_dice_without_ignored_voxels_and_padding():
    confident, weak = (0, 0, 0, 1), (0, 0, 0.85, 0.15)
    probabilities = to_volume([confident, weak, confident, confident])
    box, shape = (slice(0, 1), slice(0, 1), slice(0, 3)), (1, 1, 4)
    volume = PaddedVolume(jnp.zeros((*shape, 4), jnp.float16), jnp.ones(shape, bool), box)
    prediction = Prediction.from_probabilities(volume, BRATS, probabilities)
    reference = np.uint8([[[3, 3, IGNORE_INDEX]]])
    expected = np.zeros((3, len(CANDIDATES)))
    expected[2] = np.where(np.array(CANDIDATES) < 0.15, 1 - 2 / 3, 0)
    gains = decision_thresholds.compute_threshold_gains(prediction, reference, {})
    np.testing.assert_allclose(gains, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("patients", "gains", "expected"),
    [
        ("abcde", [0.1] * 5, {"ET": CANDIDATES[1]}),
        ("abcd", [0.1] * 4, {}),
        ("aabbcc", [0.1] * 6, {}),
        ("abcdef", [0.9, 0, 0, 0, 0, 0], {}),
        ("abcdef", [0.001] * 6, {}),
    ],
)
def test_a_threshold_needs_a_consistent_gain_over_patients(patients, gains, expected):
    samples = np.zeros((len(gains), 3, len(CANDIDATES)))
    samples[:, 2, 1] = gains
    assert fit_decision_thresholds(zip(patients, samples, strict=True), BRATS) == expected


@pytest.mark.parametrize("patient_count", [8, 20])
def test_noise_seldom_gives_a_threshold(patient_count):
    trials = np.random.default_rng(0).normal(0, 0.1, (100, patient_count, 3, len(CANDIDATES)))
    fitted_count = sum(len(fit_decision_thresholds(enumerate(gains), BRATS)) for gains in trials)
    assert fitted_count / (3 * len(trials)) < 0.08
