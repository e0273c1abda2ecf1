"""Detects sequences whose names are swapped, from their contrast.

Each test compares the sequences of one scan with each other, each scaled by its own intensity
range, so it is invariant to scanner gain and z-scoring. docs/data.md has the detection rates.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from brats_jax.data.checks.background import Volume, compute_sampling_stride
from brats_jax.labels import SEQUENCES, Anatomy

_SAMPLE_COUNT = 100_000  # Of the grid. A seventh of them lie in the brain.
_MIN_BRAIN_SAMPLES = 2000
_MIN_CROP_ML = 900  # A smaller crop can lack fluid or vessels.


class Swap(NamedTuple):
    """Two sequences whose images appear swapped, and the evidence as a phrase."""

    first: str
    second: str
    evidence: str


class _TissueStatistics(NamedTuple):
    """Statistics of each sequence within the brain."""

    levels: dict[str, Float[np.ndarray, " sample"]]  # Minus the median, over the 10-90% range.
    correlations: dict[str, dict[str, float]]  # Between two sequences' gradients.


def find_swaps(
    images: Mapping[str, Volume], spacing: Sequence[float], anatomy: Anatomy | None
) -> list[Swap]:
    """Returns the pairs of `images`, keyed by sequence, that appear swapped.

    `spacing` is in millimetres. If `anatomy` is "head" there are none: fat and bone invalidate
    the tests.
    """
    images = {name: images[name] for name in SEQUENCES if name in images}
    if len(images) < 2 or anatomy == "head":
        return []
    shape = next(iter(images.values())).shape
    stride = compute_sampling_stride(shape, _SAMPLE_COUNT)
    samples = np.array(
        [image[::stride, ::stride, ::stride] for image in images.values()], np.float32
    )
    # The rim is excluded: skull-stripping leaves fat there, and the sequences' masks differ.
    brain = _erode_mask((samples != 0).all(0))
    is_small = brain.sum() * stride**3 * np.prod(spacing) / 1000 < _MIN_CROP_ML
    if brain.sum() < _MIN_BRAIN_SAMPLES or (is_small and anatomy is None):
        return []
    if (tissue := _compute_statistics(list(images), samples, brain)) is None:
        return []

    first_swap = _find_t2_swap(tissue) or _find_flair_swap(tissue)
    if first_swap and {first_swap.first, first_swap.second} != {"t2", "flair"}:
        return [first_swap]  # The T1ce test needs two T1-weighted images.
    return [swap for swap in (first_swap, _find_t1ce_swap(tissue)) if swap]


def _erode_mask(mask: Bool[np.ndarray, "depth height width"]) -> np.ndarray:
    """Returns `mask` eroded with 6-connectivity. It is faster than SciPy's erosion."""
    padded = np.pad(mask, 1)
    shifted = [np.roll(padded, shift, axis) for axis in range(3) for shift in (-1, 1)]
    return mask & np.logical_and.reduce(shifted)[1:-1, 1:-1, 1:-1]


def _compute_statistics(
    names: Sequence[str],
    samples: Float[np.ndarray, "sequence depth height width"],
    brain: Bool[np.ndarray, "depth height width"],
) -> _TissueStatistics | None:
    indices, flat = np.flatnonzero(brain), samples.reshape(len(names), -1)
    values = flat.take(indices, axis=1)
    low, median, high = np.quantile(values[:, ::4], [0.1, 0.5, 0.9], axis=1, keepdims=True)
    if (low == high).any():
        return None
    # Gradients are insensitive to the bias field. Clipping limits the weight of vessels.
    gradients = ((flat.take(indices + 1, axis=1) - values) / (high - low)).clip(-0.5, 0.5)
    if not gradients.std(1).all():
        return None
    correlations = [dict(zip(names, row, strict=True)) for row in np.corrcoef(gradients)]
    levels = (values - median) / (high - low)
    return _TissueStatistics(
        dict(zip(names, levels, strict=True)), dict(zip(names, correlations, strict=True))
    )


def _find_t2_swap(tissue: _TissueStatistics) -> Swap | None:
    """Only T2 is bright where the others are darkest, and its gradients oppose theirs."""
    if "t2" not in tissue.levels or len(tissue.levels) < 3:
        return None
    scores = {name: _compute_t2_score(tissue, name) for name in tissue.levels}
    best = max(scores, key=lambda name: scores[name])
    if scores[best] < scores["t2"] + 0.5:
        return None
    return Swap("t2", best, f"fluid is bright in the {best}, and not in the t2")


def _compute_t2_score(tissue: _TissueStatistics, name: str) -> float:
    others = [other for other in tissue.levels if other != name]
    others_sum = np.sum([tissue.levels[other] for other in others], axis=0)
    in_fluid = np.median(tissue.levels[name][others_sum <= np.quantile(others_sum, 0.02)])
    return float(in_fluid - sum(tissue.correlations[name][other] for other in others))


def _find_flair_swap(tissue: _TissueStatistics) -> Swap | None:
    """T1 and T1ce correlate more with each other, and less with T2, than FLAIR does."""
    if len(tissue.levels) < len(SEQUENCES):
        return None
    with_t2 = tissue.correlations["t2"]
    for name, other in (("t1", "t1ce"), ("t1ce", "t1")):
        with_t1 = tissue.correlations[other]
        if min(with_t1["flair"] - with_t1[name], with_t2[name] - with_t2["flair"]) > 0.15:
            return Swap("flair", name, f"the flair is T1-weighted, and the {name} is not")
    return None


def _find_t1ce_swap(tissue: _TissueStatistics) -> Swap | None:
    """Vessels and tumour enhance only in T1ce. Blood and fat are bright in both."""
    if not {"t1", "t1ce"} <= tissue.levels.keys():
        return None
    in_t1, in_t1ce = (
        _compute_enhancement(tissue, "t1", "t1ce"),
        _compute_enhancement(tissue, "t1ce", "t1"),
    )
    if in_t1 < max(1.0, 2 * in_t1ce):
        return None
    return Swap("t1", "t1ce", "vessels or tumour are enhanced in the t1, and not in the t1ce")


def _compute_enhancement(tissue: _TissueStatistics, name: str, other: str) -> float:
    """Returns how far the brightest voxels of `name` exceed both its median and `other`."""
    return float(np.quantile(tissue.levels[name] - tissue.levels[other].clip(0), 0.998))
