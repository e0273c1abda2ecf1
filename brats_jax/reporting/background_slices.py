"""Greyscale slices of a scan. Every image of a scan is rendered from these."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import UInt8

from brats_jax.data.checks.background import Volume, compute_sampling_stride
from brats_jax.data.grids import find_bounding_box, find_nonzero, get_box_shape
from brats_jax.reporting.defacing import (
    MAX_LESION_DISTANCE_MM,
    MIN_DEPTH_MM,
    SliceMask,
    compute_display_mask,
)
from brats_jax.scoring.overlap import Mask

GreySlice = UInt8[np.ndarray, "row column"]
# For each axis: the name of its plane, and the directions at the left, right and top edges.
PLANES = (("axial", "RLA"), ("coronal", "RLS"), ("sagittal", "APS"))
BRAIN_MARGIN_MM = 4
TISSUE_THRESHOLD = 0.1  # A fraction of the intensity range. A higher value only hides more.
DEFACING_NOTE = (
    "The scan may not be skull-stripped. So that no face is visible, there are only axial slices, "
    f"within {MAX_LESION_DISTANCE_MM} mm of a lesion and without the outer {MIN_DEPTH_MM} mm."
)


def extract_slice(volume: np.ndarray, axis: int, index: int) -> np.ndarray:
    """Returns slice `index` along `axis` of an oriented `volume`, in radiological convention."""
    pixels = volume[(slice(None),) * axis + (index,)]
    return pixels if axis == 0 else pixels[::-1]


def project_mask(mask: Mask, axis: int) -> SliceMask:
    """Returns the union of the slices of `mask` along `axis`, oriented as a slice is."""
    return extract_slice(np.expand_dims(mask.any(axis), axis), axis, 0)


class BackgroundSlices:
    """The images of one scan, from which labels' backgrounds are rendered."""

    def __init__(
        self,
        images: Mapping[str, Volume],
        lesions: Mask,
        spacing: Sequence[float],
        *,
        is_stripped: bool,
        crop: bool = True,
        window: tuple[float, float] | None = None,
    ) -> None:
        """Computes the crop and the intensity ranges.

        Args:
          images: Each sequence's oriented volume, of shape (depth, height, width).
          lesions: Every voxel that will be overlaid with a label.
          spacing: The voxel size in millimetres.
          is_stripped: Whether the images hold no face. If not, they are defaced.
          crop: Whether to crop to the brain and `lesions`.
          window: The intensities of black and white. By default, each image's own range.
        """
        self.images, self.spacing, self._lesions = images, tuple(spacing), lesions
        self.is_defaced = bool(images) and not is_stripped
        self._ranges = {name: _estimate_intensity_range(image) for name, image in images.items()}
        self._window = window
        self.box = tuple(slice(0, size) for size in lesions.shape)
        self.brain = None
        if images and is_stripped:  # One sequence may cover only part of the brain.
            self.brain = find_nonzero(images.values())
        if crop:
            foreground = lesions if self.brain is None else lesions | self.brain
            margin_mm = MAX_LESION_DISTANCE_MM if self.brain is None else BRAIN_MARGIN_MM
            box = find_bounding_box(foreground, math.ceil(margin_mm / min(spacing)))
            self.box = box if all(get_box_shape(box)) else self.box

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes that may be sliced. In a head, the other two could show a profile."""
        return (0,) if self.is_defaced else (0, 1, 2)

    def get_slice_size_mm(self, axis: int) -> tuple[float, float]:
        """Returns the (width, height) in millimetres of a slice along `axis`."""
        height, width = np.delete(np.multiply(get_box_shape(self.box), self.spacing), axis).tolist()
        return width, height

    def render_slices(self, axis: int, index: int) -> dict[str, GreySlice]:
        """Returns each image's slice along `axis`; `index` counts from the start of the crop."""
        assert axis in self.axes
        display_mask = self._compute_display_mask(index) if self.is_defaced else True
        slices = {}
        for name, image in self.images.items():
            black, white = self._window or self._ranges[name]
            values = extract_slice(image[self.box], axis, index).astype(np.float32)
            grey = np.clip((values - black) * (255 / (white - black)), 0, 255)
            slices[name] = np.where((values != 0) & display_mask, grey, 0).astype(np.uint8)
        return slices

    def _compute_display_mask(self, index: int) -> SliceMask:
        depth = self.box[0].start + index
        tissue = np.zeros(self._lesions.shape[1:], bool)
        for name, (low, high) in self._ranges.items():
            values = self.images[name][depth]
            tissue |= (values != 0) & (values > low + TISSUE_THRESHOLD * (high - low))
        return compute_display_mask(tissue, self._lesions[depth], self.spacing[1:])[self.box[1:]]


def _estimate_intensity_range(image: Volume) -> tuple[float, float]:
    step = compute_sampling_stride(image.shape, 100_000)
    samples = image[::step, ::step, ::step]
    if not samples.any():
        return 0.0, 1.0
    low, high = np.percentile(samples[samples != 0].astype(np.float32), [1, 99.95]).tolist()
    return (low, high) if high > low else (low - 1, high)
