"""Linear interpolation between voxel centres, from one grid to another over the same extent."""

import numpy as np
from jaxtyping import Float, Int

Indices = Int[np.ndarray, " target"]


def get_neighbours(
    source: int, target: int
) -> tuple[Indices, Indices, Float[np.ndarray, " target"]]:
    """Returns each target voxel's lower and upper source index, and the upper one's weight.

    `source` and `target` are the lengths of the axis in voxels.
    """
    position = np.clip((np.arange(target) + 0.5) * source / target - 0.5, 0, source - 1)
    return np.floor(position).astype(int), np.ceil(position).astype(int), position % 1


def build_matrix(source: int, target: int) -> Float[np.ndarray, "target source"]:
    """Returns the matrix that resamples an axis from `source` to `target` voxels."""
    before, after, weight = get_neighbours(source, target)
    return np.eye(source)[before] * (1 - weight[:, None]) + np.eye(source)[after] * weight[:, None]
