"""Scores what only a model has: its probabilities, and the agreement of its members."""

from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from brats_jax.data.grids import find_bounding_box
from brats_jax.labels import IGNORE_INDEX
from brats_jax.predict.segmentation import CaseInput
from brats_jax.scoring.agreement import compute_pairwise_dice
from brats_jax.scoring.calibration import score_calibration
from brats_jax.scoring.metrics import AGREEMENT
from brats_jax.scoring.rules import get_rules
from brats_jax.scoring.scores import get_tissue_mask

if TYPE_CHECKING:
    from brats_jax.inference.prediction import Prediction


class RegionProbabilities:
    """A `prediction` of `case_input`, for the regions that the rules of `year` rank."""

    def __init__(self, case_input: CaseInput, prediction: Prediction, year: str | None) -> None:
        self._input, self._prediction = case_input, prediction
        release = case_input.case.release
        self._tissues, self._regions = release.scheme.tissues, get_rules(release, year).regions
        translated = np.take(
            self._tissues, release.scheme.get_label_lookup(prediction.schema.tissues)
        )
        # For each region, which of the model's tissues are in it.
        self._memberships = {
            name: np.isin(translated, region.tissues) for name, region in self._regions.items()
        }

    def fetch_probability(self, region: str) -> Float[np.ndarray, "depth height width"]:
        """Returns the probability of `region`, on the scan's oriented grid."""
        schema, membership = self._prediction.schema, self._memberships[region]
        if region in schema.region_names and (schema.get_membership(region) == membership).all():
            probability = self._prediction.fetch_probability(region)
        else:
            tissues = np.asarray(self._prediction.probabilities)[membership]
            probability = tissues[:, *self._prediction.volume.box].sum(axis=0).clip(0, 1)
        return self._input.transform.restore_values(probability)

    def compute_scores(self) -> dict[str, dict[str, Any]]:
        """Returns each region's calibration metrics and "histogram", and its agreement if any."""
        scores: dict[str, dict[str, Any]] = {name: {} for name in self._regions}
        ground_truth, brain_mask = self._input.ground_truth, self._input.brain_mask
        assert ground_truth is not None
        assert brain_mask is not None
        box = find_bounding_box(brain_mask)
        is_scored = brain_mask[box] & (ground_truth[box] != IGNORE_INDEX)
        labels = ground_truth[box][is_scored]
        for name, region in self._regions.items() if len(labels) else ():
            is_true = get_tissue_mask(labels, self._tissues, region.tissues)
            values, histogram = score_calibration(
                self.fetch_probability(name)[box][is_scored], is_true
            )
            scores[name] |= values | {"histogram": histogram.tolist()}
        if passes := list(
            map(self._prediction.volume.fetch_unpadded, self._prediction.pass_labels)
        ):
            for name, dice in compute_pairwise_dice(passes, self._memberships).items():
                scores[name][AGREEMENT] = dice
        return scores
