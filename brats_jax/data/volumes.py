"""Crops, normalises and resamples a scan for the networks, and maps their outputs back."""

import dataclasses
import hashlib
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Float16

from brats_jax.config.data_settings import Spacing, expand_spacing, format_spacing
from brats_jax.data.formats.files import MAX_VOXEL_COUNT
from brats_jax.data.grids import (
    Box,
    Grid,
    find_bounding_box,
    find_nonzero,
    get_box_shape,
    resize_labels,
    resize_volume,
)
from brats_jax.data.normalisation import (
    MAX_ZSCORE,
    Normalisations,
    compute_zscores,
    find_inlier_range,
    get_channel_normalisation,
    normalise_channel,
)
from brats_jax.data.scans import Labels, Scan, zero_all_backgrounds
from brats_jax.errors import UserError

Image = Float16[np.ndarray, "depth height width channel"]
SPACING_TOLERANCE = 0.01  # An axis whose spacing is within this fraction is not resampled.


@dataclasses.dataclass(frozen=True)
class CropTransform:
    """The `box` that a preprocessed volume covers in its scan's oriented `grid`."""

    grid: Grid
    box: Box

    def restore_labels(self, labels: Labels) -> Labels:
        """Returns the preprocessed volume's `labels` on `grid`, with 0 outside `box`."""
        return self._uncrop(resize_labels(labels, get_box_shape(self.box)))

    def restore_values(self, values: Float[np.ndarray, "depth height width"]) -> np.ndarray:
        """Returns `values` interpolated linearly onto `grid`, with 0 outside `box`."""
        return self._uncrop(resize_volume(values, get_box_shape(self.box)))

    def resample_to_image_grid(self, labels: Labels) -> Labels:
        """Returns restored `labels` on the grid of the images that were read.

        That grid differs from `grid` only for a raw case, whose prepared images are read.
        """
        return labels

    def _uncrop(self, cropped: np.ndarray) -> np.ndarray:
        volume = np.zeros(self.grid.oriented_shape, cropped.dtype)
        volume[self.box] = cropped
        return volume


def find_scan_box(scan: Scan, *, crop: bool = True) -> Box:
    """Returns the box around `scan`'s non-zero voxels, or without `crop` around all of them."""
    if crop:
        return find_bounding_box(scan.foreground)
    return tuple(slice(0, n) for n in scan.grid.oriented_shape)


def find_crop(
    scan: Scan, spacing: Spacing, *, crop: bool = True
) -> tuple[CropTransform, tuple[int, ...]]:
    """Returns the crop to `find_scan_box(scan, crop=crop)`, and its shape at `spacing`."""
    box, targets = find_scan_box(scan, crop=crop), expand_spacing(spacing)
    shape = tuple(
        n if abs(mm / target - 1) < SPACING_TOLERANCE else max(1, round(n * mm / target))
        for n, mm, target in zip(get_box_shape(box), scan.grid.spacing, targets, strict=True)
    )
    validate_resampled_shape(shape, get_box_shape(box), targets)
    return CropTransform(scan.grid, box), shape


def validate_resampled_shape(
    shape: tuple[int, ...], source_shape: Sequence[int], spacing: Sequence[float]
) -> None:
    """Raises a `UserError` if `shape`, which is `source_shape` at `spacing`, is implausible."""
    if math.prod(shape) > MAX_VOXEL_COUNT or (min(shape) == 1 < min(source_shape)):
        raise UserError(
            f"it would be {shape} voxels of {format_spacing(spacing)}; is its spacing in "
            "millimetres?"
        )


def preprocess_scan(
    scan: Scan,
    sequences: Sequence[str],
    spacing: Spacing,
    normalisations: Normalisations = (),
    *,
    crop: bool = True,
) -> tuple[Image, CropTransform]:
    """Returns `scan` cropped, normalised and resampled to `spacing` mm, and the crop.

    Without `crop` it keeps the whole grid.
    The channels are `sequences`. One that the scan lacks is 0, as is a z-scored one's background.
    With the default `normalisations` the result's digest identifies the scan in every run's
    split, so its bits must not change and no accelerator may compute it.
    """
    if not normalisations:
        scan = zero_all_backgrounds(scan)
    transform, shape = find_crop(scan, spacing, crop=crop)
    crops = {name: image[transform.box] for name, image in scan.images.items()}
    foreground = np.ascontiguousarray(scan.foreground[transform.box])
    resized_foreground = resize_labels(foreground.view(np.uint8), shape).view(bool)
    result = np.zeros((*shape, len(sequences)), np.float16)
    for name, image in crops.items():
        channel = sequences.index(name)
        normalisation = get_channel_normalisation(normalisations, channel)
        inlier_range = find_inlier_range(image, list(crops.values()), normalisation)
        if normalisation.is_zscore and shape == foreground.shape:  # Skips the background.
            samples = image[foreground].astype(np.float32)
            zscores = compute_zscores(samples, samples, inlier_range)
            result[..., channel][foreground] = zscores.clip(-MAX_ZSCORE, MAX_ZSCORE, out=zscores)
            continue
        values = resize_volume(
            normalise_channel(image, foreground, inlier_range, normalisation), shape
        )
        if normalisation.is_zscore:
            values = np.where(resized_foreground, values, 0).clip(-MAX_ZSCORE, MAX_ZSCORE)
        result[..., channel] = values
    return result, transform


def equals_plain_zscore(
    scan: Scan, box: Box, sequences: Sequence[str], normalisations: Normalisations
) -> bool:
    """Returns whether `normalisations` give `scan`, cropped to `box`, the default's result."""
    if zero_all_backgrounds(scan) is not scan:
        return False
    crops = {name: image[box] for name, image in scan.images.items()}
    for name, crop in crops.items():
        normalisation = get_channel_normalisation(normalisations, sequences.index(name))
        low, high = find_inlier_range(crop, list(crops.values()), normalisation)
        if not (normalisation.is_zscore and low <= crop.min() and crop.max() <= high):
            return False
    return True


def compute_digest(array: np.ndarray) -> str:
    """Returns 16 hexadecimal digits of the SHA-256 of `array`'s values in C order."""
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()[:16]


def find_foreground(image: Image) -> Bool[np.ndarray, "depth height width"]:
    """Returns where any channel of `image` is not 0."""
    return find_nonzero(np.unstack(image.view(np.uint16), axis=-1))  # float16 compares slowly.
