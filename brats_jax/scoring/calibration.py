"""Scores one region's probabilities against its ground truth."""

import math

import numpy as np
from jaxtyping import Bool, Float

from brats_jax.scoring.metrics import CALIBRATION_METRICS, MAX_NLL

BIN_COUNT = 20  # Of equal width, each with its lower edge.
# Each bin's voxel count, summed probability, and count of voxels in the ground truth.
Histogram = Float[np.ndarray, "bin 3"]
EMPTY_HISTOGRAM = ((0, 0, 0),) * BIN_COUNT
MISS_SCORES = {"ece": 1.0, "ace": 1.0, "brier": 1.0, "nll": MAX_NLL, "histogram": EMPTY_HISTOGRAM}


def score_calibration(
    probability: Float[np.ndarray, " voxel"], is_true: Bool[np.ndarray, " voxel"]
) -> tuple[dict[str, float], Histogram]:
    """Returns the `CALIBRATION_METRICS` of `probability` against `is_true`, and their histogram.

    With n_b voxels in bin b, whose mean probability is p_b and of which a fraction y_b is true:

        ece = sum_b n_b |p_b - y_b| / sum_b n_b
        ace = mean of |p_b - y_b| over the bins that hold a voxel (arXiv 2403.06759)
        brier = mean of (p - y)² over the voxels
        nll = mean of -y ln p - (1 - y) ln(1 - p) over the voxels, each at most `MAX_NLL`
    """
    histogram = _compute_histogram(probability, is_true)
    counts, probability_sums, true_counts = histogram[histogram[:, 0] > 0].T
    gaps = np.abs(probability_sums - true_counts)
    likelihood = np.subtract(1, probability)
    np.copyto(likelihood, probability, where=is_true)
    scores = (
        gaps.sum() / counts.sum(),
        np.mean(gaps / counts),
        np.mean(np.square(1 - likelihood)),
        0 - np.mean(np.log(np.maximum(likelihood, math.exp(-MAX_NLL)))),
    )
    return dict(zip(CALIBRATION_METRICS, map(float, scores), strict=True)), histogram


def _compute_histogram(
    probability: Float[np.ndarray, " voxel"], is_true: Bool[np.ndarray, " voxel"]
) -> Histogram:
    """Most voxels are in the first bin, so that one is found by subtraction."""
    selected = np.flatnonzero(probability >= 1 / BIN_COUNT)
    values = probability[selected]
    bins = np.minimum(values * BIN_COUNT, BIN_COUNT - 1).astype(int)
    columns = [np.bincount(bins, x, BIN_COUNT) for x in (None, values, is_true[selected])]
    histogram = np.stack(columns, axis=1, dtype=float)
    totals = len(probability), probability.sum(dtype=float), np.count_nonzero(is_true)
    histogram[0] += np.maximum(totals - histogram.sum(axis=0), 0)
    return histogram
