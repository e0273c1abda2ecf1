"""An exact area-weighted percentile of distances that measures few of a surface's points.

A point's distance differs from that of its node's centre by at most the node's radius. Nodes that
lie wholly on one side of the percentile are resolved at once, and only the others are subdivided.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from brats_jax.scoring.surfaces import (
    ROUNDING_MM,
    Areas,
    Distances,
    Points,
    compute_area_percentile,
)

LEAF_EDGE_VOXELS = 2
DEPTH = 3  # The number of subdivisions from a root to a leaf.
Indices = Int[np.ndarray, " _index"]


class _OctreeLevel(NamedTuple):
    centres: Points
    radii: Float[np.ndarray, " node"]
    areas: Float[np.ndarray, " node"]
    first_child: Int[np.ndarray, " node+1"]  # In the next level, or among the points.


class Octree:
    """Surface points in nested cubes. No node mixes points of different groups."""

    def __init__(self, points: Points, areas: Areas, groups: Indices, spacing: float) -> None:
        keys = _compute_leaf_keys(
            (points.T / (LEAF_EDGE_VOXELS * spacing)).astype(int, order="C"), groups
        )
        order = np.argsort(keys)
        self._points, self._areas = points.take(order, axis=0), areas[order]
        keys, groups = keys[order], groups[order]

        keys_by_level = [keys // 8**shift for shift in range(DEPTH, -1, -1)]
        starts = [np.flatnonzero(np.diff(level, prepend=-1)) for level in keys_by_level]
        children = [*starts[1:], np.arange(len(points))]
        self._levels = [self._build_level(*pair) for pair in zip(starts, children, strict=True)]
        self._first_of_group = np.searchsorted(groups[starts[0]], np.arange(groups.max() + 2))

    def compute_area_percentile(
        self, groups: Indices, measure_distances: Callable[[Points], Distances], target_area: float
    ) -> float:
        """Returns the smallest distance in millimetres that covers `target_area` of `groups`.

        `measure_distances` maps points to their distances from the other surface.
        """
        nodes = concatenate_ranges(self._first_of_group, groups)
        for level in self._levels:
            distances = measure_distances(level.centres.take(nodes, axis=0))
            radii, areas = level.radii[nodes], level.areas[nodes]
            nearest, farthest = distances - radii, distances + radii
            is_within = farthest < compute_area_percentile(nearest, areas, target_area)
            is_beyond = nearest > compute_area_percentile(farthest, areas, target_area)
            target_area -= areas[is_within].sum()
            nodes = concatenate_ranges(level.first_child, nodes[~is_within & ~is_beyond])
        distances = measure_distances(self._points.take(nodes, axis=0))
        return compute_area_percentile(distances, self._areas[nodes], target_area)

    def _build_level(self, starts: Indices, child_starts: Indices) -> _OctreeLevel:
        bounds = np.append(starts, len(self._points))
        counts = np.diff(bounds)
        centres = np.add.reduceat(self._points, starts) / counts[:, None]
        offsets = self._points - centres.repeat(counts, axis=0)
        squared_radii = np.maximum.reduceat(np.einsum("pi,pi->p", offsets, offsets), starts)
        return _OctreeLevel(
            centres,
            radii=np.sqrt(squared_radii) + ROUNDING_MM,
            areas=np.add.reduceat(self._areas, starts),
            first_child=np.searchsorted(child_starts, bounds),
        )


def _compute_leaf_keys(cells: Int[np.ndarray, "3 point"], groups: Indices) -> Indices:
    """Returns the key of each point's leaf. Dividing a key by 8 gives that of its parent."""
    root_cells = cells >> DEPTH
    shape = (groups.max() + 1, *(root_cells.max(axis=1) + 1))
    keys = np.ravel_multi_index((groups, *root_cells), shape)
    for shift in reversed(range(DEPTH)):
        x, y, z = (cells >> shift) & 1
        keys = 8 * keys + 4 * x + 2 * y + z
    return keys


def concatenate_ranges(bounds: Indices, indices: Indices) -> Indices:
    """Returns the ranges from `bounds[i]` to `bounds[i + 1]` for `i` in `indices`, concatenated."""
    starts = bounds[indices]
    lengths = bounds[indices + 1] - starts
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
