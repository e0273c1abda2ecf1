"""Voxel grids, boxes, and the one voxel order that the package works in."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import nibabel.orientations as orientations
import numpy as np
from jaxtyping import Bool, Float, Shaped, UInt8
from scipy import ndimage

from brats_jax.ops import interpolation

Box = tuple[slice, ...]
Neighbours = tuple[np.ndarray, np.ndarray, np.ndarray]  # As `get_neighbours` returns them.
LPS = orientations.axcodes2ornt("LPS")
GRID_TOLERANCE_MM = 0.05  # Grids whose corners are at most this far apart are equal.


@dataclasses.dataclass(frozen=True)
class Grid:
    """A file's shape, and the matrix from its voxel indices to RAS millimetres."""

    shape: tuple[int, ...]
    affine: Float[np.ndarray, "4 4"]
    has_position: bool = True  # False if the header gives only a spacing.

    def orient_array(self, array: np.ndarray) -> np.ndarray:
        """Returns `array`, which is in the file's voxel order, as (depth, height, width).

        Those axes point superior, posterior and left.
        """
        return orientations.apply_orientation(array, self._to_lps).swapaxes(0, 2)

    def unorient_array(self, array: np.ndarray) -> np.ndarray:
        """Returns the (depth, height, width) `array` in the file's voxel order."""
        _, from_lps = _find_reorientations(tuple(self.affine.flat))
        return orientations.apply_orientation(array.swapaxes(0, 2), from_lps)

    @property
    def oriented_shape(self) -> tuple[int, ...]:
        """The shape as (depth, height, width)."""
        return self.orient_array(np.broadcast_to(0, self.shape[:3])).shape

    @property
    def spacing(self) -> tuple[float, ...]:
        """The voxel size in millimetres, as (depth, height, width)."""
        return tuple(np.linalg.norm(self.lps_affine[:3, 2::-1], axis=0).tolist())

    @property
    def file_spacing(self) -> tuple[float, ...]:
        """The voxel size in millimetres, along the file's own axes."""
        return tuple(np.linalg.norm(self.affine[:3, :3], axis=0).tolist())

    @property
    def lps_affine(self) -> Float[np.ndarray, "4 4"]:
        """The affine of the same volume with its voxels in LPS order."""
        return self.affine @ orientations.inv_ornt_aff(self._to_lps, self.shape[:3])

    def describe_mismatch(self, other: Self) -> str | None:
        """Returns how this grid differs from `other` once both are oriented, or None."""
        if self.shape[:3] == other.shape[:3] and np.array_equal(self.affine, other.affine):
            return None
        if self.oriented_shape != other.oriented_shape:
            return f"has the shape {self.shape[:3]}, not {other.shape[:3]}"
        corners = itertools.product(*[(0, n - 1) for n in self.oriented_shape[::-1]], [1])
        offsets = (self.lps_affine - other.lps_affine) @ np.array(list(corners)).T
        offset_mm = np.linalg.norm(offsets, axis=0).max()
        if offset_mm > GRID_TOLERANCE_MM:
            return f"is up to {offset_mm:.2f} mm off in origin, spacing or direction"
        return None

    def inherit_position(self, other: Self) -> Self:
        """Returns this grid, with the affine of `other` if it has no position and their shape."""
        if self.has_position or self.shape[:3] != other.shape[:3]:
            return self
        return dataclasses.replace(self, affine=other.affine)

    @property
    def _to_lps(self) -> np.ndarray:
        return _find_reorientations(tuple(self.affine.flat))[0]


@functools.lru_cache(64)  # It takes an SVD, and a case's files need it dozens of times.
def _find_reorientations(affine: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Returns nibabel's transforms from the voxel order of the flat `affine` to LPS, and back."""
    orientation = orientations.io_orientation(np.reshape(affine, (4, 4)))
    to_lps = orientations.ornt_transform(orientation, LPS)
    return to_lps, orientations.ornt_transform(LPS, orientation)


def is_invertible(affine: Float[np.ndarray, "4 4"]) -> bool:
    """Returns whether `affine` is finite and gives a voxel a non-zero volume."""
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3], 1e-6) == 3)


def find_bounding_box(mask: Shaped[np.ndarray, "depth height width"], margin: int = 0) -> Box:
    """Returns the smallest box around the non-zero voxels of `mask`, plus `margin` voxels.

    The box is empty if `mask` is all zero.
    """
    projection = np.asarray(mask.any(0))
    if not projection.any():
        return (slice(0, 0),) * 3
    indices = map(np.flatnonzero, (mask.any((1, 2)), projection.any(1), projection.any(0)))
    return tuple(
        slice(max(int(i[0]) - margin, 0), min(int(i[-1]) + 1 + margin, n))
        for i, n in zip(indices, mask.shape, strict=True)
    )


def find_nonzero(channels: Iterable[np.ndarray]) -> Bool[np.ndarray, "depth height width"]:
    """Returns where any of `channels` is not 0."""
    return functools.reduce(operator.ior, (channel != 0 for channel in channels))


def get_box_shape(box: Box) -> tuple[int, ...]:
    """Returns the size of `box` in voxels."""
    return tuple(span.stop - span.start for span in box)


def dilate_mask(
    mask: Bool[np.ndarray, "depth height width"], radius: int | Sequence[int]
) -> np.ndarray:
    """Returns `mask` grown by a box of `radius` voxels, for all axes or for each."""
    dilated, box = np.zeros_like(mask), find_bounding_box(mask, int(np.max(radius)))
    dilated[box] = ndimage.maximum_filter(mask[box], 2 * np.broadcast_to(radius, 3) + 1)
    return dilated


def copy_window(volume: np.ndarray, origin: Sequence[int], window: np.ndarray) -> None:
    """Copies the voxels of `volume` from index `origin` into `window`, where the two overlap."""
    source_box, target_box = [], []
    for start, size, extent in zip(origin, window.shape, volume.shape, strict=False):
        low = max(start, 0)
        high = max(low, min(start + size, extent))
        source_box.append(slice(low, high))
        target_box.append(slice(low - start, high - start))
    window[tuple(target_box)] = volume[tuple(source_box)]


def resize_volume(
    array: Float[np.ndarray, "depth height width"], shape: Sequence[int]
) -> np.ndarray:
    """Returns `array` linearly interpolated to `shape`, over the same extent."""
    return _interpolate_axes(array, _list_neighbours(array.shape, shape))


def resize_labels(
    labels: UInt8[np.ndarray, "depth height width"], shape: Sequence[int]
) -> np.ndarray:
    """Returns `labels` resized to `shape`. Each voxel takes the label that covers most of it."""
    if labels.shape == tuple(shape):
        return labels
    result, max_coverage = np.zeros(shape, np.uint8), np.zeros(shape, np.float32)
    all_neighbours = _list_neighbours(labels.shape, shape)
    boxes = [tuple(slice(0, n) for n in labels.shape), *ndimage.find_objects(labels)]
    # A label is interpolated only around its bounding box, so many small ones cost little.
    for label, box in enumerate(boxes):
        if box is None:
            continue
        source, target, neighbours = list(box), list(box), {}
        for axis, (lower, upper, weight) in all_neighbours.items():
            first, stop = (
                np.searchsorted(upper, box[axis].start),
                np.searchsorted(lower, box[axis].stop),
            )
            span, start = slice(first, stop), lower[min(first, len(lower) - 1)]
            source[axis], target[axis] = slice(start, upper[stop - 1] + 1), span
            neighbours[axis] = lower[span] - start, upper[span] - start, weight[span]
        coverage = _interpolate_axes((labels[*source] == label).astype(np.float32), neighbours)
        result[*target][coverage > max_coverage[*target]] = label
        np.maximum(max_coverage[*target], coverage, out=max_coverage[*target])
    return result


def _list_neighbours(shape: Sequence[int], new_shape: Sequence[int]) -> dict[int, Neighbours]:
    """Returns the interpolation of each axis whose length changes, the most reduced one first."""
    axes = sorted(range(3), key=lambda axis: new_shape[axis] / shape[axis])
    return {
        axis: interpolation.get_neighbours(shape[axis], new_shape[axis])
        for axis in axes
        if shape[axis] != new_shape[axis]
    }


def _interpolate_axes(array: np.ndarray, neighbours: Mapping[int, Neighbours]) -> np.ndarray:
    for axis, (lower, upper, weight) in neighbours.items():
        weight = weight.astype(np.float32).reshape(-1, *[1] * (2 - axis))
        array = array.take(lower, axis) * (1 - weight) + array.take(upper, axis) * weight
    return array
