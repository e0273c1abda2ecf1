"""The preprocessing of a converted model, as nnU-Net or MONAI's bundle defines it."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage

from brats_jax.data.grids import Box, Grid, find_nonzero, get_box_shape
from brats_jax.data.normalisation import Normalisations, normalise_channel
from brats_jax.data.scans import Scan
from brats_jax.data.volumes import find_scan_box, validate_resampled_shape

Positions = Float[np.ndarray, " voxel"]
MAX_ISOTROPIC_RATIO = 3  # Above this ratio of spacings, nnU-Net does not interpolate across slices.
_RAS_AXES = (0, 1, 2), (False, True, True)  # As `_find_file_axes` returns them.


@dataclasses.dataclass(frozen=True)
class ExternalPipeline:
    """How the tool that trained a converted model predicts with it. Its fields are JSON keys.

    Attributes:
      tool: "nnunet" crops to the non-zero voxels and blends tiles with Gaussian weights. "monai"
        does not crop, and weights tiles uniformly.
      orientation: With "file", the network's (depth, height, width) are the file's axes in reverse
        order, wherever they point. With "ras" they point superior, anterior and right.
      slice_axis: For a 2-D network, the axis that is not resampled.
      region_labels: For a sigmoid head, pairs of a class and the tissue that it assigns where its
        probability is above 0.5. A later pair overwrites an earlier one.
    """

    tool: Literal["nnunet", "monai"]
    orientation: Literal["file", "ras"] = "file"
    slice_axis: Literal[0, 1, 2] | None = None
    region_labels: tuple[tuple[str, str], ...] = ()

    @property
    def crops(self) -> bool:
        """Whether only the box around the non-zero voxels is predicted."""
        return self.tool == "nnunet"


@dataclasses.dataclass(frozen=True)
class NetworkGrid:
    """The voxels that a converted network gets from one scan.

    Attributes:
      box: Their extent in the scan's oriented grid.
      axes: The scan's axis that each of the network's axes runs along.
      is_reversed: Whether each of the network's axes points the opposite way.
      shape: Their number along the network's axes.
      thick_axis: The network's axis that is resampled by nearest neighbour, if any.
    """

    box: Box
    axes: tuple[int, ...]
    is_reversed: tuple[bool, ...]
    shape: tuple[int, ...]
    thick_axis: int | None

    def crop_and_orient(self, image: np.ndarray) -> np.ndarray:
        """Returns `box` of the scan's `image` along the network's axes, not yet resampled."""
        flips = tuple(np.flatnonzero(self.is_reversed).tolist())
        return np.flip(image[self.box].transpose(self.axes), flips)

    def locate_voxels(self, axis: int, scan_positions: Positions) -> Positions:
        """Returns `scan_positions`, along the scan's `axes[axis]`, as positions along `axis`."""
        span = self.box[self.axes[axis]]
        offsets = scan_positions - span.start
        length = span.stop - span.start
        offsets = length - 1 - offsets if self.is_reversed[axis] else offsets
        return self.shape[axis] / length * (offsets + 0.5) - 0.5


def select_images(scan: Scan, normalisations: Normalisations) -> Scan:
    """Returns `scan` with its files' intensities, unless the model expects a background of 0."""
    if all(normalisation.is_zscore for normalisation in normalisations):
        return scan
    return dataclasses.replace(scan, images=scan.unshifted_images or scan.images)


def find_network_grid(
    scan: Scan, pipeline: ExternalPipeline, voxel_size: Sequence[float]
) -> NetworkGrid:
    """Returns the grid on which `pipeline` predicts `scan`, for a model's `voxel_size` in mm."""
    box = find_scan_box(scan, crop=pipeline.crops)
    is_file_order = pipeline.orientation == "file"
    axes, is_reversed = _find_file_axes(scan.grid) if is_file_order else _RAS_AXES
    # A rotated affine gives a spacing with rounding errors, which would break ties below.
    source = [float(np.float32(round(scan.grid.spacing[axis], 6))) for axis in axes]
    target = [source[i] if i == pipeline.slice_axis else mm for i, mm in enumerate(voxel_size)]
    lengths = [get_box_shape(box)[axis] for axis in axes]
    shape = tuple(max(1, round(s / t * n)) for s, t, n in zip(source, target, lengths, strict=True))
    validate_resampled_shape(shape, lengths, target)
    return NetworkGrid(box, axes, is_reversed, shape, _find_thick_axis(source, target))


def preprocess_externally(
    scan: Scan,
    sequences: Sequence[str],
    normalisations: Normalisations,
    pipeline: ExternalPipeline,
    grid: NetworkGrid,
) -> Float[np.ndarray, "depth height width channel"]:
    """Returns the `sequences` of `scan` after `normalisations`, on `grid` and in float32."""
    crops = [np.ascontiguousarray(grid.crop_and_orient(scan.images[name])) for name in sequences]
    if pipeline.tool == "nnunet":
        masks = [_fill_holes(find_nonzero(crops))] * len(crops)
    else:
        masks = [crop != 0 for crop in crops]
    result = np.empty((*grid.shape, len(crops)), np.float32)
    for channel, (crop, mask) in enumerate(zip(crops, masks, strict=True)):
        values = normalise_channel(crop, mask, (-np.inf, np.inf), normalisations[channel])
        if normalisations[channel].is_zscore:
            values *= mask
        result[..., channel] = resize_cubically(values, grid.shape, grid.thick_axis)
    return result


def resize_cubically(
    volume: Float[np.ndarray, "depth height width"], shape: Sequence[int], thick_axis: int | None
) -> np.ndarray:
    """Returns `volume` resized to `shape` by cubic splines, and clipped to its range of values.

    With a `thick_axis`, each slice is resized and clipped alone, and the nearest slice is taken.
    """
    if volume.shape == tuple(shape):
        return volume
    spline_axes = tuple(axis for axis in range(3) if axis != thick_axis)
    low, high = volume.min(spline_axes, keepdims=True), volume.max(spline_axes, keepdims=True)
    for axis in sorted(spline_axes, key=lambda a: shape[a] / volume.shape[a]):
        if (length := volume.shape[axis]) != shape[axis]:
            matrix = ndimage.zoom(
                np.eye(length),
                (shape[axis] / length, 1),
                np.float32,
                mode="nearest",
                grid_mode=True,
            )
            volume = np.moveaxis(np.tensordot(matrix, volume, (1, axis)), 0, axis)
    volume = volume.clip(low, high)
    if thick_axis is None:
        return volume
    length, count = volume.shape[thick_axis], shape[thick_axis]
    positions = length / count * (np.arange(count) + 0.5) - 0.5
    return volume.take(np.floor(positions + 0.5).astype(int), thick_axis, mode="clip")


def _find_file_axes(grid: Grid) -> tuple[tuple[int, ...], tuple[bool, ...]]:
    """Returns the `axes` and `is_reversed` of the file's own axes, from its last to its first."""
    indices = np.indices((2, 2, 2))  # Each of the oriented axes' coordinate.
    in_file_order = np.stack([grid.unorient_array(index).T for index in indices])
    steps = [np.diff(in_file_order, axis=axis)[:, 0, 0, 0] for axis in (1, 2, 3)]
    return tuple(int(abs(s).argmax()) for s in steps), tuple(bool(s.sum() < 0) for s in steps)


def _find_thick_axis(*spacings: Sequence[float]) -> int | None:
    """Returns the only coarsest axis of the first of `spacings` that is anisotropic, or None."""
    for spacing in spacings:
        if max(spacing) / min(spacing) > MAX_ISOTROPIC_RATIO:
            return spacing.index(max(spacing)) if spacing.count(max(spacing)) == 1 else None
    return None


def _fill_holes(mask: Bool[np.ndarray, "depth height width"]) -> np.ndarray:
    """Returns `ndimage.binary_fill_holes(mask)`, by labelling in place of repeated dilation."""
    components, _ = ndimage.label(np.pad(~mask, 1, constant_values=True))
    return components[1:-1, 1:-1, 1:-1] != components[0, 0, 0]
