"""Scores one case's labels, as rows with a region each."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from brats_jax.data.cases import Case
from brats_jax.data.grids import Grid
from brats_jax.data.label_mappings import translate_labels
from brats_jax.data.scans import Labels
from brats_jax.evaluate.custom_metrics import CustomMetric, MetricInputs
from brats_jax.labels import IGNORE_INDEX, LabelSchema
from brats_jax.reporting import caveats
from brats_jax.reporting.caveats import ScoreRow
from brats_jax.scoring.rules import get_rules
from brats_jax.scoring.scores import (
    clear_ignored_voxels,
    get_tissue_mask,
    has_ignored_voxels,
    score_regions,
)

ProbabilityGetter = Callable[[str], Float[np.ndarray, "depth height width"]]  # From a region.


def score_case(
    case: Case,
    labels: Labels | None,
    schema: LabelSchema,
    ground_truth: Labels | None,
    grid: Grid,
    source: str,
    year: str | None,
    metrics: Sequence[CustomMetric] = (),
    get_probability: ProbabilityGetter | None = None,
) -> list[ScoreRow]:
    """Returns a row for each region of `case`, or none if every voxel is ignored.

    A row has "source", "case", "region", "rules", "caveats", "lesions" and the scores.

    Args:
      labels: Tissue indices of `schema`, or None for a miss. They, `ground_truth` and the
        probabilities are in the oriented voxel order of `grid`.
      year: The year of the rules. By default, the release's own.
      metrics: The user's metrics. For a miss they get an empty prediction.
    """
    assert ground_truth is not None
    is_partial = has_ignored_voxels(ground_truth)
    if is_partial and ground_truth.min() == IGNORE_INDEX:
        return []
    truth_schema, rules = case.release.scheme, get_rules(case.release, year)
    truth, predicted = grid.unorient_array(ground_truth), None
    if labels is not None:
        predicted = grid.unorient_array(translate_labels(labels, schema, truth_schema))

    def get_mask(volume: Labels | None, region: str) -> np.ndarray:
        volume = np.zeros_like(truth) if volume is None else clear_ignored_voxels(volume, truth)
        return get_tissue_mask(volume, truth_schema.tissues, rules.regions[region].tissues)

    def get_file_probability(region: str) -> np.ndarray:
        if not get_probability:
            return np.zeros(truth.shape, np.float32)
        return grid.unorient_array(get_probability(region)) * (truth != IGNORE_INDEX)

    def compute_custom_scores(region: str) -> dict[str, float]:
        inputs: MetricInputs = {
            "predicted": functools.partial(get_mask, predicted, region),
            "truth": functools.partial(get_mask, truth, region),
            "spacing": lambda: grid.file_spacing,
            "region": lambda: region,
            "probability": lambda: get_file_probability(region),
            "valid": lambda: truth != IGNORE_INDEX,
        }
        return {m.name: m.compute_score(inputs, f"{case.id} ({region})") for m in metrics}

    keys = {"source": source, "case": case.id, "rules": rules.name}
    keys_and_caveats = keys | {"caveats": [caveats.PARTLY_LABELLED] if is_partial else []}
    regions = score_regions(predicted, truth, truth_schema.tissues, grid.file_spacing, rules)
    return [
        {**keys_and_caveats, "region": name, "lesions": lesions, **scores}
        | compute_custom_scores(name)
        for name, (scores, lesions) in regions.items()
    ]
