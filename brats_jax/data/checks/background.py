"""Sets the background to exactly 0, since the brain mask is defined as the non-zero voxels."""

import math

import numpy as np
from jaxtyping import Float, Shaped

Volume = Shaped[np.ndarray, "depth height width"]
_SAMPLE_COUNT = 4000
_MIN_BACKGROUND_FRACTION = 0.05  # A defaced head has little more constant background.
_RELATIVE_TOLERANCE = 1e-4  # Of the intensity range. Scanner noise is a hundred times as large.


def zero_background(image: Volume) -> Volume:
    """Returns `image` shifted so that its constant background, as after z-scoring, is 0.

    Without such a background it returns `image` itself. The shift does not affect the z-scores.
    """
    if min(image.shape) < 2:
        return image
    stride = compute_sampling_stride(image.shape, _SAMPLE_COUNT)
    samples = image[:-1:stride, :-1:stride, :-1:stride].astype(float).ravel()
    neighbours = image[1::stride, 1::stride, 1::stride].astype(float).ravel()
    has_zero_region = _is_constant_region(samples == 0, neighbours == 0)
    if has_zero_region:  # The zeros are the background, or padding around it.
        samples, neighbours = samples[samples != 0], neighbours[samples != 0]
    if not len(samples):
        return image

    intensity_range = np.ptp(np.quantile(samples, [0, 0.99]))
    tolerance = _RELATIVE_TOLERANCE * intensity_range if image.dtype.kind == "f" else 0.0
    mode = _compute_mode(samples, tolerance)
    is_mode = np.abs(samples - mode) <= tolerance
    if is_mode.all() or not _is_constant_region(is_mode, np.abs(neighbours - mode) <= tolerance):
        return image
    tissue = samples[~is_mode]
    is_darkest = np.mean(tissue > mode) > 0.98
    if has_zero_region:
        # Phantoms also have constant regions inside zeros: a thin skull, or an untextured brain.
        is_background = is_darkest and is_mode.mean() > 0.4 and len(np.unique(tissue)) > 16
    else:
        edge_fraction = np.mean(np.abs(get_edge_voxels(image) - mode) <= tolerance)
        is_background = is_darkest or edge_fraction > 0.9
    if not is_background:
        return image

    shifted = np.subtract(image, mode, dtype=np.result_type(image.dtype, np.float32))
    if (samples[is_mode] != mode).any():
        shifted[np.abs(shifted) <= 2 * tolerance] = 0
    if has_zero_region:
        shifted[image == 0] = 0
    return shifted


def compute_sampling_stride(shape: tuple[int, ...], sample_count: int) -> int:
    """Returns the stride that subsamples a volume of `shape` to about `sample_count` voxels."""
    return max(1, round((math.prod(shape) / sample_count) ** (1 / 3)))


def get_edge_voxels(image: Volume) -> Float[np.ndarray, " voxel"]:
    """Returns the voxels on the 12 edges of `image`, which are background even in a tight crop."""
    edges = [np.moveaxis(image, axis, -1)[[0, 0, -1, -1], [0, -1, 0, -1]] for axis in range(3)]
    return np.concatenate(edges, axis=None).astype(float)


def _compute_mode(samples: np.ndarray, tolerance: float) -> float:
    """Returns the median of the interval of width `tolerance` that holds the most `samples`."""
    ordered = np.sort(samples)
    ends = np.searchsorted(ordered, ordered + tolerance, "right")
    start = np.argmax(ends - np.arange(len(ordered)))
    return float(ordered[(start + ends[start] - 1) // 2])


def _is_constant_region(matches: np.ndarray, neighbour_matches: np.ndarray) -> bool:
    """Returns whether a value fills a region. In noise or 8-bit tissue it is only frequent."""
    is_frequent = matches.mean() > _MIN_BACKGROUND_FRACTION
    return bool(is_frequent and neighbour_matches[matches].mean() > 0.8)
