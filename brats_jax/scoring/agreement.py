"""The agreement between several segmentations of one case, which needs no ground truth."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Bool, UInt8


def compute_pairwise_dice(
    segmentations: Sequence[UInt8[np.ndarray, "depth height width"]],
    regions: Mapping[str, Bool[np.ndarray, " tissue"]],
) -> dict[str, float]:
    """Returns each region's mean Dice over all pairs of two or more `segmentations`.

    `regions` has lookup tables from a label to whether it is in the region. Two empty masks agree.
    """
    foreground = functools.reduce(np.bitwise_or, segmentations) > 0
    labels = [segmentation[foreground] for segmentation in segmentations]
    first, second = np.triu_indices(len(labels), 1)

    def compute_mean_dice(is_member: Bool[np.ndarray, " tissue"]) -> float:
        masks = np.stack([np.packbits(is_member[values]) for values in labels])
        overlaps = np.stack([np.bitwise_count(mask & masks).sum(axis=1) for mask in masks])
        sizes = overlaps[first, first] + overlaps[second, second]
        return float(np.where(sizes, 2 * overlaps[first, second] / np.maximum(sizes, 1), 1).mean())

    return {name: compute_mean_dice(is_member) for name, is_member in regions.items()}
