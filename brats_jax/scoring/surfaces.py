"""Surfaces as point sets, and the scores on the distances between two of them.

Points are matched with k-d trees, which is much cheaper than a distance map of the whole grid.
Spacings, distances and tolerances are in millimetres.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8
from scipy.spatial import KDTree
from surface_distance.lookup_tables import create_table_neighbour_code_to_surface_area

from brats_jax.data.grids import Box, find_bounding_box
from brats_jax.scoring.overlap import Mask

Spacing = tuple[float, ...]
Points = Float[np.ndarray, "point 3"]  # In millimetres.
Distances = Float[np.ndarray, " _point"]
Areas = Float[np.ndarray, " point"]
HD95_FRACTION = 0.95
ROUNDING_MM = 1e-9
# For each corner code, the offset from the corner to one of its voxels inside the mask.
_INSIDE_OFFSETS = np.array(
    np.unravel_index([(code | 1).bit_length() - 1 for code in range(256)], (2, 2, 2))
)


class Surface(NamedTuple):
    """The surface points of a mask, each with its area."""

    grid_shape: tuple[int, ...]
    grid_indices: Int[np.ndarray, " point"]  # Flat indices into `grid_shape`, ascending.
    points: Points
    areas: Areas
    voxels: Int[np.ndarray, " point"]  # The flat index of a voxel that each point belongs to.


class NearestPoints(NamedTuple):
    """For each point of one surface, the nearest point of another."""

    distances: Distances
    indices: Int[np.ndarray, " point"]


def extract_voxel_surface(mask: Mask, spacing: Spacing) -> Surface:
    """Returns the voxels of `mask` that one 6-connected erosion removes, scaled by `spacing`."""
    box = find_bounding_box(mask)
    padded = np.pad(mask[box], 1)
    interior = padded[:-2, 1:-1, 1:-1] & padded[2:, 1:-1, 1:-1]
    interior &= padded[1:-1, :-2, 1:-1] & padded[1:-1, 2:, 1:-1]
    interior &= padded[1:-1, 1:-1, :-2] & padded[1:-1, 1:-1, 2:]
    positions = _unravel_positions(np.flatnonzero(mask[box] & ~interior), interior.shape, box)
    return _make_surface(positions, positions, np.ones(positions.shape[1]), mask.shape, spacing)


def extract_corner_surface(
    mask: Mask | UInt8[np.ndarray, "depth height width"], spacing: Spacing
) -> Surface:
    """Returns the voxel corners on the boundary of `mask`, with their marching-cubes areas."""
    box = find_bounding_box(mask)
    # A byte for each corner says which of the eight voxels around it are inside.
    code = np.pad(mask[box], 1).view(np.uint8)
    code = code[:-1] * np.uint8(16) + code[1:]
    code = code[:, :-1] * np.uint8(4) + code[:, 1:]
    code = code[:, :, :-1] * np.uint8(2) + code[:, :, 1:]
    on_surface = np.flatnonzero((code != 0) & (code != 255))
    codes, positions = code.take(on_surface), _unravel_positions(on_surface, code.shape, box)
    inside = positions - _INSIDE_OFFSETS.take(codes, axis=1)
    return _make_surface(positions, inside, _get_code_areas(spacing)[codes], mask.shape, spacing)


def build_search_tree(points: Points) -> KDTree:
    """Returns a k-d tree of `points`, with the options that make it fastest to build."""
    return KDTree(points, leafsize=32, balanced_tree=False, compact_nodes=False)


def find_nearest_points(
    source: Surface, target: Surface, target_tree: KDTree, spacing: Spacing
) -> NearestPoints:
    """Returns the nearest point of `target` for each point of `source`.

    Most are adjacent voxels, for which a grid lookup is faster than `target_tree`.
    """
    occupied = np.zeros(math.prod(target.grid_shape), bool)
    occupied[target.grid_indices] = True
    distances, indices = np.zeros(len(source.grid_indices)), np.zeros(len(source.grid_indices), int)
    pending, pending_indices = np.arange(len(source.grid_indices)), source.grid_indices
    for distance, offset in _list_neighbour_offsets(spacing, target.grid_shape):
        is_hit = occupied.take(pending_indices + offset)
        if is_hit.any():
            distances[pending[is_hit]] = distance
            indices[pending[is_hit]] = np.searchsorted(
                target.grid_indices, pending_indices[is_hit] + offset
            )
            pending, pending_indices = pending[~is_hit], pending_indices[~is_hit]
    distances[pending], indices[pending] = target_tree.query(source.points.take(pending, axis=0))
    return NearestPoints(distances, indices)


def compute_pooled_hd95(forward: Distances, backward: Distances) -> float:
    """Returns the 95th percentile of `forward` and `backward` together, as CaPTk and MedPy do."""
    return float(np.percentile(np.concatenate([forward, backward]), 95))


def compute_surface_dice(forward: Distances, backward: Distances, tolerance: float) -> float:
    """Returns the mean of the fractions of `forward` and of `backward` within `tolerance`."""
    return (
        float(np.mean(is_within(forward, tolerance)) + np.mean(is_within(backward, tolerance))) / 2
    )


def is_within(distances: Distances, tolerance: float) -> np.ndarray:
    """Returns which `distances` are at most `tolerance`, up to rounding."""
    return distances <= tolerance + ROUNDING_MM


def compute_area_percentile(
    distances: Distances, areas: Areas, target_area: float | None = None
) -> float:
    """Returns the smallest of `distances` that covers `target_area` of `areas`; by default 95%."""
    order = np.argsort(distances)
    covered = areas[order].cumsum()
    if target_area is None:
        target_area = HD95_FRACTION * covered[-1]
    return float(distances[order[min(np.searchsorted(covered, target_area), len(order) - 1)]])


def _list_neighbour_offsets(
    spacing: Spacing, grid_shape: tuple[int, ...]
) -> list[tuple[float, int]]:
    """Returns the (length, flat offset) of the nearest neighbours, in ascending order."""
    offsets = np.array(list(itertools.product((-1, 0, 1), repeat=3)))
    lengths = np.linalg.norm(offsets * spacing, axis=1)
    flat_offsets = offsets @ [grid_shape[1] * grid_shape[2], grid_shape[2], 1]
    is_short = lengths < 2 * min(spacing)  # Every omitted offset is longer.
    return sorted(zip(lengths[is_short].tolist(), flat_offsets[is_short].tolist(), strict=True))


def _make_surface(
    positions: Int[np.ndarray, "3 point"],
    inside: Int[np.ndarray, "3 point"],
    areas: Areas,
    shape: tuple[int, ...],
    spacing: Spacing,
) -> Surface:
    grid_shape = tuple(n + 3 for n in shape)  # Padded for corners and their neighbours.
    return Surface(
        grid_shape,
        grid_indices=np.ravel_multi_index(tuple(positions + 1), grid_shape),
        points=np.stack(
            [coordinates * mm for coordinates, mm in zip(positions, spacing, strict=True)], 1
        ),
        areas=areas,
        voxels=np.ravel_multi_index(tuple(inside), shape, mode="clip"),
    )


def _unravel_positions(
    indices: Int[np.ndarray, " point"], shape: tuple[int, ...], box: Box
) -> Int[np.ndarray, "3 point"]:
    """Returns the positions in the whole volume of the flat `indices` into `box`."""
    within_box = np.unravel_index(indices, shape)
    return np.stack(
        [coordinates + axis.start for coordinates, axis in zip(within_box, box, strict=True)]
    )


@functools.lru_cache(maxsize=8)
def _get_code_areas(spacing: Spacing) -> Float[np.ndarray, " code"]:
    """Returns the area of each corner code, from the package that the organisers use."""
    return create_table_neighbour_code_to_surface_area(spacing)
