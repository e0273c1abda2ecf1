"""A case on the device, zero-padded to a shape that most cases share.

Prediction is compiled for the padded shape, and so usually only once.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Real

from brats_jax.config.data_settings import Spacing
from brats_jax.data.grids import Box, get_box_shape
from brats_jax.data.normalisation import (
    MAX_ZSCORE,
    Normalisations,
    find_inlier_range,
    get_channel_normalisation,
)
from brats_jax.data.scans import Scan, zero_all_backgrounds
from brats_jax.data.volumes import CropTransform, Image, find_crop, preprocess_scan

DeviceMask = Bool[Array, "depth height width"]
DeviceImage = Float[Array, "depth height width channel"]
DEFAULT_PADDED_SHAPE = (160, 192, 160)  # Holds nearly every adult brain at 1 mm.


@dataclasses.dataclass(frozen=True)
class PaddedVolume:
    """A normalised `image`, the mask of the voxels to predict, and the `box` of the case.

    `voxel_size` is set, in millimetres, only if it is the scan's and not the model's.
    """

    image: DeviceImage
    foreground: DeviceMask
    box: Box
    voxel_size: tuple[float, ...] | None = None

    def flip_axes(self, axes: tuple[int, ...]) -> Self:
        """Returns the volume mirrored along the spatial `axes`."""
        box = tuple(
            slice(n - span.stop, n - span.start) if axis in axes else span
            for axis, (span, n) in enumerate(zip(self.box, self.foreground.shape, strict=True))
        )
        return type(self)(jnp.flip(self.image, axes), jnp.flip(self.foreground, axes), box)

    def fetch_unpadded(self, array: Array) -> np.ndarray:
        """Returns the part of the padded `array` within `box`, on the host. It blocks."""
        return np.asarray(array)[self.box]


def load_scan(
    scan: Scan,
    sequences: Sequence[str],
    spacing: Spacing,
    normalisations: Normalisations = (),
    *,
    crop: bool = True,
) -> tuple[PaddedVolume, CropTransform]:
    """Returns what `preprocess_scan` makes of `scan`, padded and on the device, and the crop.

    A scan that needs only cropping and z-scoring is z-scored on the device, which is faster.
    """
    if not normalisations:
        scan = zero_all_backgrounds(scan)
    transform, shape = find_crop(scan, spacing, crop=crop)
    if shape != get_box_shape(transform.box) or not all(n.is_zscore for n in normalisations):
        image, _ = preprocess_scan(scan, sequences, spacing, normalisations, crop=crop)
        return load_image(image, normalisations), transform
    padded_shape, box = _get_padding(shape)
    crops = {name: image[transform.box] for name, image in scan.images.items()}
    dtype = np.result_type(*crops.values())
    raw = np.zeros((len(sequences), *padded_shape), dtype if dtype.itemsize <= 2 else np.float32)
    inlier_ranges = np.zeros((len(sequences), 2), np.float32)
    for name, values in crops.items():
        channel = sequences.index(name)
        normalisation = get_channel_normalisation(normalisations, channel)
        raw[channel][box] = values
        inlier_ranges[channel] = find_inlier_range(values, list(crops.values()), normalisation)
    zscores = _compute_zscores(jax.device_put(raw), inlier_ranges)
    return PaddedVolume(zscores, _find_foreground(zscores), box), transform


def load_image(image: Image, normalisations: Normalisations = ()) -> PaddedVolume:
    """Returns a preprocessed `image`, padded and on the device.

    Where `normalisations` are not all z-scores, 0 is an ordinary intensity, so every voxel of
    the image is predicted.
    """
    on_device, box = pad_to_device(image)
    if all(normalisation.is_zscore for normalisation in normalisations):
        return PaddedVolume(on_device, _find_foreground(on_device), box)
    mask = np.zeros(on_device.shape[:3], bool)
    mask[box] = True
    return PaddedVolume(on_device, jax.device_put(mask), box)


def pad_to_device(image: Float[np.ndarray, "_d _h _w channel"]) -> tuple[DeviceImage, Box]:
    """Returns `image` zero-padded and on the device, and its box in the result."""
    padded_shape, box = _get_padding(image.shape[:3])
    padded = np.zeros((*padded_shape, image.shape[-1]), image.dtype)
    padded[box] = image
    return jax.device_put(padded), box


def _get_padding(shape: Sequence[int]) -> tuple[tuple[int, ...], Box]:
    """Returns the padded shape for a case of `shape`, and the case's centred box in it."""
    padded_shape = tuple(map(_get_padded_length, shape, DEFAULT_PADDED_SHAPE))
    starts = [(length - n) // 2 for length, n in zip(padded_shape, shape, strict=True)]
    return padded_shape, tuple(slice(s, s + n) for s, n in zip(starts, shape, strict=True))


def _get_padded_length(length: int, default_length: int) -> int:
    """Returns `length` rounded up to 1, 2, 4 or more quarters of `default_length`."""
    quarters = math.ceil(4 * length / default_length)
    return default_length // 4 * (4 if quarters == 3 else quarters)


@jax.jit
def _compute_zscores(
    raw: Real[Array, "channel depth height width"], inlier_ranges: Float[np.ndarray, "channel 2"]
) -> DeviceImage:
    """The device's form of `normalise_channel` for z-scores."""
    channels = [channel.astype(jnp.float32) for channel in raw]
    foreground = _find_nonzero(channels)

    def compute_zscore(values: Array, inlier_range: Array) -> Array:
        clipped = values.clip(*inlier_range)
        inliers = foreground & (clipped == values)
        mean = _compute_masked_mean(values, inliers)
        centred = jnp.where(foreground, clipped - mean, 0)
        std = jnp.sqrt(_compute_masked_mean((values - mean) ** 2, inliers))
        std = jnp.where(std > 0, std, 1)
        excess = jnp.where(foreground, values - clipped, 0) / std
        zscores = centred / std + jnp.sign(excess) * jnp.log1p(jnp.abs(excess))
        return zscores.clip(-MAX_ZSCORE, MAX_ZSCORE).astype(jnp.float16)

    # Without the barrier, XLA fuses the z-scores into the stack, and a CPU runs them unvectorised.
    return jnp.stack(lax.optimization_barrier([*map(compute_zscore, channels, inlier_ranges)]), -1)


def _compute_masked_mean(values: Array, mask: DeviceMask) -> Array:
    """A CPU fuses the operands into a variadic reduction, and stores them for a plain one."""
    operands, zeros = (jnp.where(mask, values, 0), jnp.int32(mask)), (np.float32(0), np.int32(0))
    sums, counts = lax.reduce(operands, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), [2])
    return sums.sum() / counts.sum()


@jax.jit
def _find_foreground(image: DeviceImage) -> DeviceMask:
    return _find_nonzero(jnp.unstack(image, axis=-1))


def _find_nonzero(channels: Sequence[Array]) -> DeviceMask:
    return functools.reduce(jnp.logical_or, [values != 0 for values in channels])
