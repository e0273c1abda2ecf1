"""Fits the thresholds of the post-processing "unsure" to predictions of held-out cases."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from brats_jax.config.predict_settings import ComponentFilterSettings, ComponentThresholds
from brats_jax.data.scans import Labels
from brats_jax.inference.components import ProbabilityMap, remove_low_confidence_components
from brats_jax.labels import LabelSchema

MIN_PATIENTS = 20
SIGNIFICANCE_LEVEL = 0.05
CANDIDATE_THRESHOLDS = [
    ComponentThresholds(min_volume_mm3=volume, min_confident_volume_mm3=confident_volume)
    for volume in (250, 1000, 4000)
    for confident_volume in (20, 80, 250)
]


class ThresholdCandidate(NamedTuple):
    """Alternative `thresholds` for one `region`."""

    region: str
    thresholds: ComponentThresholds

    def update_settings(self, settings: ComponentFilterSettings) -> ComponentFilterSettings:
        """Returns `settings` with these thresholds for this region."""
        regions = {**settings.regions, self.region: self.thresholds}
        return dataclasses.replace(settings, regions=regions)


def compute_gains(
    labels: Labels,
    get_probability: Callable[[str], ProbabilityMap],
    schema: LabelSchema,
    voxel_mm3: float,
    score_labels: Callable[[Labels], float],
    baseline: ComponentFilterSettings,
) -> list[float]:
    """Returns how much each candidate raises one case's `score_labels` above that of `baseline`.

    `labels`, `get_probability`, `schema` and `voxel_mm3` are as for the post-processing.
    """
    get_probability, scores = functools.cache(get_probability), {}

    def score_settings(settings: ComponentFilterSettings) -> float:
        filtered, _ = remove_low_confidence_components(
            labels, get_probability, schema, voxel_mm3, settings
        )
        if (key := hash(filtered.tobytes())) not in scores:  # Most candidates change nothing.
            scores[key] = score_labels(filtered)
        return scores[key]

    baseline_score = score_settings(baseline)
    return [
        score_settings(candidate.update_settings(baseline)) - baseline_score
        for candidate in _list_candidates(schema)
    ]


def fit_thresholds(
    gains_by_patient: Mapping[str, Sequence[Sequence[float]]],
    schema: LabelSchema,
    baseline: ComponentFilterSettings,
) -> ComponentFilterSettings:
    """Returns `baseline` with each region's best candidate, where its gain is significant.

    `gains_by_patient` has the gains of each patient's cases. The test is a one-sided t-test over
    patients, Bonferroni-corrected for the region's candidates.
    """
    settings, candidates = baseline, _list_candidates(schema)
    if len(gains_by_patient) < MIN_PATIENTS:
        return settings
    samples = np.array([np.mean(cases, 0) for cases in gains_by_patient.values()])
    means, standard_errors = samples.mean(0), samples.std(0, ddof=1) / np.sqrt(len(samples))
    p_values = special.stdtr(len(samples) - 1, -means / (standard_errors + 1e-12))
    is_significant = p_values * len(CANDIDATE_THRESHOLDS) < SIGNIFICANCE_LEVEL
    for region in schema.region_names:
        if indices := [i for i in np.flatnonzero(is_significant) if candidates[i].region == region]:
            settings = candidates[max(indices, key=means.__getitem__)].update_settings(settings)
    return settings


def _list_candidates(schema: LabelSchema) -> list[ThresholdCandidate]:
    """Skips regions whose names cannot be config keys."""
    return [
        ThresholdCandidate(region, thresholds)
        for region in schema.region_names
        if re.fullmatch(r"\w+", region)
        for thresholds in CANDIDATE_THRESHOLDS
    ]
