"""Scores that count voxels."""

import numpy as np
from jaxtyping import Bool

Mask = Bool[np.ndarray, "depth height width"]


def compute_overlap_scores(
    predicted: Mask, ground_truth: Mask, voxel_count: int | None = None
) -> dict[str, float]:
    """Returns the Dice, sensitivity, PPV and specificity of `predicted` against `ground_truth`.

    `voxel_count` is the size of the whole grid, if the masks are crops. Two empty masks score 1
    and one empty mask scores 0, so that no case drops out of a mean.
    """
    intersection, predicted_size, true_size = (
        int(np.count_nonzero(m)) for m in (predicted & ground_truth, predicted, ground_truth)
    )
    negatives = (voxel_count or ground_truth.size) - true_size

    def compute_ratio(numerator: int, denominator: int) -> float:
        return numerator / denominator if denominator else float(predicted_size == true_size)

    return {
        "dice": compute_ratio(2 * intersection, predicted_size + true_size),
        "sensitivity": compute_ratio(intersection, true_size),
        "ppv": compute_ratio(intersection, predicted_size),
        "specificity": compute_ratio(negatives - (predicted_size - intersection), negatives),
    }
