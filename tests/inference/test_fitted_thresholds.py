"""Fitting the post-processing thresholds to held-out predictions."""

import numpy as np
import pytest

from brats_jax.config.predict_settings import ComponentFilterSettings, ComponentThresholds
from brats_jax.inference import threshold_fitting
from brats_jax.inference.components import remove_low_confidence_components
from brats_jax.labels import RELEASES

SCHEMA = RELEASES["2021"].scheme


def make_false_positive_case(confidence):
    """600 false voxels of oedema beside a true tumour, and how a case is scored."""
    labels, p = np.zeros((10, 10, 30), np.uint8), np.ones((10, 10, 30), np.float32)
    labels[..., :10], labels[..., 20:26], p[..., 20:26] = 1, 1, confidence
    return (
        labels,
        lambda region: p,
        SCHEMA,
        1.0,
        lambda postprocessed: float(not postprocessed[..., 20:].any()),
    )


@pytest.mark.parametrize(
    ("confidence", "affected", "patients", "largest"),
    [(0.7, 20, 30, 1000), (0.7, 2, 30, None), (0.7, 19, 19, None), (0.95, 30, 30, None)],
    ids=["established", "rare", "too few patients", "high confidence"],
)
def test_thresholds_change_only_on_a_significant_gain(confidence, affected, patients, largest):
    gains = threshold_fitting.compute_gains(
        *make_false_positive_case(confidence), ComponentFilterSettings()
    )
    by_patient = {str(i): [np.multiply(gains, i < affected)] for i in range(patients)}
    expected = {"WT": ComponentThresholds(min_volume_mm3=largest)} if largest else {}
    assert threshold_fitting.fit_thresholds(
        by_patient, SCHEMA, ComponentFilterSettings()
    ) == ComponentFilterSettings(regions=expected)


def test_gains_are_relative_to_the_configured_thresholds():
    configured = ComponentFilterSettings(
        regions={"WT": ComponentThresholds(min_volume_mm3=5000, min_confident_volume_mm3=300)}
    )
    gains = threshold_fitting.compute_gains(*make_false_positive_case(0.7), configured)
    assert max(gains) == 0 > min(gains)
    assert (
        threshold_fitting.fit_thresholds({str(i): [gains] for i in range(30)}, SCHEMA, configured)
        == configured
    )


@pytest.mark.parametrize(
    ("confidence", "least", "label"), [(0.8, 301, 2), (0.8, 300, 3), (0.95, 301, 3)]
)
def test_min_enhancing_volume_relabels_only_low_confidence_enhancement(confidence, least, label):
    labels = np.full((3, 10, 10), 3, np.uint8)
    p, settings = (
        np.full(labels.shape, confidence),
        ComponentFilterSettings(min_enhancing_volume_mm3=least),
    )
    assert (
        remove_low_confidence_components(labels, lambda region: p, SCHEMA, 1.0, settings)[0]
        == label
    ).all()
