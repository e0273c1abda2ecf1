"""Rules that choose a spacing, a patch and a pooling. All axes are (depth, height, width).

The spacing and the pooling follow nnU-Net's rules (Isensee et al., 2021).
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from brats_jax.config.data_settings import VoxelSize, expand_spacing

Shape = tuple[int, ...]
THICK_AXIS_RATIO = 3  # An axis this much coarser and shorter than the others has thick slices.
THICK_AXIS_PERCENTILE = 10
ANISOTROPY_RATIO = 2  # An axis this much coarser than the finest is neither pooled nor convolved.
MIN_BOTTLENECK_SIZE = 4


def choose_spacing(
    spacings: Float[np.ndarray, "_ 3"], median_extent_mm: Float[np.ndarray, "3"]
) -> VoxelSize:
    """Returns the median of `spacings`; for thick slices a low percentile, to keep thinner ones."""
    spacing = np.median(spacings, axis=0)
    thick_axis, shape = int(spacing.argmax()), median_extent_mm / spacing
    in_plane_spacing = np.delete(spacing, thick_axis).max()
    is_coarse = spacing[thick_axis] > THICK_AXIS_RATIO * in_plane_spacing
    if is_coarse and THICK_AXIS_RATIO * shape[thick_axis] < np.delete(shape, thick_axis).min():
        low_spacing = np.percentile(spacings[:, thick_axis], THICK_AXIS_PERCENTILE)
        spacing[thick_axis] = max(low_spacing, in_plane_spacing)
    return expand_spacing([float(f"{mm:.3g}") for mm in spacing])


def choose_patch(
    voxel_count: float, spacing: VoxelSize, shape: Shape, get_multiple: Callable[[Shape], Shape]
) -> Shape:
    """Returns a patch of at most about `voxel_count` voxels, as close to a cube in mm as it can be.

    It exceeds `shape` only by rounding. `get_multiple` gives the divisors that a size needs.
    """
    ideal, free_axes = np.array(shape, float), [0, 1, 2]
    while free_axes:  # The axis that is shortest in mm is the first that `shape` limits.
        free_voxel_count = voxel_count / np.delete(ideal, free_axes).prod()
        side_mm = (free_voxel_count * np.take(spacing, free_axes).prod()) ** (1 / len(free_axes))
        axis = min(free_axes, key=lambda axis: shape[axis] * spacing[axis])
        ideal[axis] = np.clip(side_mm / spacing[axis], 1, shape[axis])
        free_axes.remove(axis)

    multiple = np.array(get_multiple(tuple(ideal.round().astype(int).tolist())))
    patch = multiple * np.ceil(ideal.round() / multiple).astype(int)
    while patch.prod() > voxel_count and (patch > multiple).any():
        axis = int(np.where(patch > multiple, patch / ideal, 0).argmax())
        patch[axis] -= multiple[axis]
    return tuple(patch.tolist())


def choose_pooling(spacing: VoxelSize, patch: Shape, divisible: Shape = (0, 0, 0)) -> list[Shape]:
    """Returns the window of each downsampling of `patch`, from the finest level.

    Their product along each axis divides `divisible`, which 0 does not restrict.
    """
    windows, multiple = list[Shape](), np.ones(3, int)
    while True:
        size = np.ceil(np.divide(patch, multiple))
        level_spacing = multiple * np.array(spacing, float)
        can_pool = (size >= 2 * MIN_BOTTLENECK_SIZE) & (np.mod(divisible, 2 * multiple) == 0)
        is_fine = level_spacing < ANISOTROPY_RATIO * level_spacing[can_pool].min(initial=math.inf)
        is_pooled = can_pool & is_fine
        if is_pooled.sum() < 2 and not (size[is_pooled] >= 3 * MIN_BOTTLENECK_SIZE).any():
            return windows
        windows.append(tuple((1 + is_pooled).tolist()))
        multiple *= windows[-1]


def choose_kernels(spacing: VoxelSize, patch: Shape, strides: Sequence[Shape]) -> list[Shape]:
    """Returns the kernel size of each level, whose input is downsampled by its entry of `strides`.

    A kernel spans a coarse axis from the level at which the others have caught up with it.
    """
    kernels, is_spanned, level_spacing = [], np.zeros(3, bool), np.array(spacing)
    has_extent = np.greater(patch, 1)
    for level, stride in enumerate(strides, start=1):
        level_spacing *= stride
        is_spanned |= level_spacing < ANISOTROPY_RATIO * level_spacing[has_extent].min()
        is_spanned |= level == len(strides)
        kernels.append(tuple(np.where(is_spanned & has_extent, 3, 1).tolist()))
    return kernels


def is_anisotropic(spacing: VoxelSize, patch: Shape) -> bool:
    """Returns whether `spacing` differs twofold between the axes along which `patch` extends."""
    sizes = [mm for mm, length in zip(spacing, patch, strict=True) if length > 1] or [1]
    return max(sizes) >= ANISOTROPY_RATIO * min(sizes)


def multiply_shapes(shapes: Sequence[Shape]) -> Shape:
    """Returns the product of `shapes` along each axis."""
    return tuple(math.prod(shape[axis] for shape in shapes) for axis in range(3))
