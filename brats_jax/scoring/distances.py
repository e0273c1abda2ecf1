"""Distances between the lesions of two masks, at a cost below the product of their counts.

Each surface point's nearest point on the other mask is found once. For a pair of lesions that
result still holds if it lies on the right lesion, so only the other points are measured again.
All distances are in millimetres, and `sources` and `targets` are ascending lesion ids.
"""

import dataclasses
import functools

import numpy as np
from jaxtyping import Int
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from brats_jax.scoring import surfaces
from brats_jax.scoring.lesions import LesionIds, Lesions
from brats_jax.scoring.octree import Octree, concatenate_ranges
from brats_jax.scoring.surfaces import Distances, NearestPoints, Points, Spacing, Surface

PointIndices = Int[np.ndarray, " point"]
MAX_BRUTE_FORCE_POINTS = 64  # Up to this, brute force is faster than a k-d tree.
MIN_OCTREE_POINTS = 4000  # Below this, measuring every point is faster than an octree.


class LesionSurface:
    """One mask's surface, grouped by lesion."""

    def __init__(self, surface: Surface, lesions: Lesions, spacing: Spacing) -> None:
        self.surface, self.spacing = surface, spacing
        self.tree = surfaces.build_search_tree(surface.points)
        self.point_lesion_ids = lesions.get_ids_at(surface.voxels)
        self.point_counts = np.bincount(self.point_lesion_ids, minlength=len(lesions.sizes))
        self.areas = np.bincount(self.point_lesion_ids, surface.areas, len(lesions.sizes))
        self._by_lesion = np.argsort(self.point_lesion_ids, kind="stable")
        self._bounds = np.append(0, self.point_counts.cumsum())
        self._trees: dict[int, KDTree] = {}

    def get_point_indices(self, lesions: LesionIds) -> PointIndices:
        """Returns the indices of the surface points of the ids `lesions`."""
        return self._by_lesion[concatenate_ranges(self._bounds, lesions)]

    def measure_distances_from(self, points: Points, lesions: LesionIds) -> Distances:
        """Returns the distance from each of `points` to the nearest of the ids `lesions`."""
        is_large = self.point_counts[lesions] > max(len(points), MAX_BRUTE_FORCE_POINTS)
        candidates = [self._get_tree(lesion_id).query(points)[0] for lesion_id in lesions[is_large]]
        small_points = self.surface.points[self.get_point_indices(lesions[~is_large])]
        if len(small_points) > MAX_BRUTE_FORCE_POINTS:
            candidates.append(surfaces.build_search_tree(small_points).query(points)[0])
        elif len(small_points):
            candidates.append(np.sqrt(cdist(small_points, points, "sqeuclidean").min(axis=0)))
        return functools.reduce(np.minimum, candidates)

    @functools.cached_property
    def octree(self) -> Octree:
        points, areas = self.surface.points, self.surface.areas
        return Octree(points, areas, self.point_lesion_ids, float(np.median(self.spacing)))

    def _get_tree(self, lesion_id: int) -> KDTree:
        if lesion_id not in self._trees:
            point_indices = self.get_point_indices(np.array([lesion_id]))
            self._trees[lesion_id] = surfaces.build_search_tree(self.surface.points[point_indices])
        return self._trees[lesion_id]


@dataclasses.dataclass(frozen=True)
class DirectedDistances:
    """Distances from the lesions of `source` to those of `target`."""

    source: LesionSurface
    target: LesionSurface

    @functools.cached_property
    def nearest(self) -> NearestPoints:
        """The nearest points between the whole masks, removed lesions included."""
        source, target = self.source, self.target
        return surfaces.find_nearest_points(
            source.surface, target.surface, target.tree, source.spacing
        )

    def measure_distances(self, sources: LesionIds, targets: LesionIds) -> Distances:
        """Returns the distance from each surface point of `sources` to `targets`."""
        return self._measure_points(self.source.get_point_indices(sources), targets)

    def compute_area_percentile(self, sources: LesionIds, targets: LesionIds) -> float:
        """Returns the distance from `targets` within which 95% of the area of `sources` lies."""
        if self._is_much_larger(sources, targets):
            measure = functools.partial(self.target.measure_distances_from, lesions=targets)
            target_area = surfaces.HD95_FRACTION * self.source.areas[sources].sum()
            return self.source.octree.compute_area_percentile(sources, measure, target_area)
        point_indices = self.source.get_point_indices(sources)
        areas = self.source.surface.areas[point_indices]
        return surfaces.compute_area_percentile(self._measure_points(point_indices, targets), areas)

    def compute_fractions_within(
        self, sources: LesionIds, targets: LesionIds, tolerances: tuple[float, ...]
    ) -> list[float]:
        """Returns the fraction of the points of `sources` within each tolerance of `targets`."""
        radius_mm = max(tolerances)
        if self._is_much_larger(sources, targets):
            point_indices = self._find_points_near(targets, radius_mm)
            point_indices = point_indices[
                _is_in_sorted(self.source.point_lesion_ids[point_indices], sources)
            ]
        else:
            point_indices = self.source.get_point_indices(sources)
        point_indices = point_indices[
            surfaces.is_within(self.nearest.distances[point_indices], radius_mm)
        ]
        distances, total = (
            self._measure_points(point_indices, targets),
            self.source.point_counts[sources].sum(),
        )
        return [np.count_nonzero(surfaces.is_within(distances, t)) / total for t in tolerances]

    def _is_much_larger(self, sources: LesionIds, targets: LesionIds) -> bool:
        source_count, target_count = (
            self.source.point_counts[sources].sum(),
            self.target.point_counts[targets].sum(),
        )
        return bool(source_count > 8 * target_count + MIN_OCTREE_POINTS)

    def _find_points_near(self, targets: LesionIds, radius_mm: float) -> PointIndices:
        """Returns the source points in a ball that covers all within `radius_mm` of `targets`."""
        points = self.target.surface.points[self.target.get_point_indices(targets)]
        low, high = points.min(axis=0), points.max(axis=0)
        radius = np.linalg.norm(high - low) / 2 + radius_mm + 2 * surfaces.ROUNDING_MM
        return np.array(self.source.tree.query_ball_point((low + high) / 2, radius), int)

    def _measure_points(self, point_indices: PointIndices, targets: LesionIds) -> Distances:
        distances = self.nearest.distances[point_indices]
        is_mismatched = ~_is_in_sorted(
            self.target.point_lesion_ids[self.nearest.indices[point_indices]], targets
        )
        if is_mismatched.any():
            points = self.source.surface.points[point_indices[is_mismatched]]
            distances[is_mismatched] = self.target.measure_distances_from(points, targets)
        return distances


class SurfaceDistances:
    """Both directed distances between a predicted and a true surface, neither of them empty."""

    def __init__(self, predicted: LesionSurface, ground_truth: LesionSurface) -> None:
        self._to_truth = DirectedDistances(predicted, ground_truth)
        self._to_prediction = DirectedDistances(ground_truth, predicted)

    def get_region_distances(self) -> tuple[Distances, Distances]:
        """Returns each point's distance to the other surface: the predicted, then the true."""
        return self._to_truth.nearest.distances, self._to_prediction.nearest.distances

    def compute_region_area_hd95(self) -> float:
        """Returns the area-weighted HD95 of the whole masks."""
        return max(
            surfaces.compute_area_percentile(
                direction.nearest.distances, direction.source.surface.areas
            )
            for direction in (self._to_truth, self._to_prediction)
        )

    def measure_distances(
        self, predicted_ids: LesionIds, truth_ids: LesionIds
    ) -> tuple[Distances, Distances]:
        """Returns the distances from `predicted_ids` to `truth_ids`, and those in reverse."""
        return (
            self._to_truth.measure_distances(predicted_ids, truth_ids),
            self._to_prediction.measure_distances(truth_ids, predicted_ids),
        )

    def compute_area_hd95(self, predicted_ids: LesionIds, truth_ids: LesionIds) -> float:
        """Returns the area-weighted HD95 between `predicted_ids` and `truth_ids`."""
        return max(
            self._to_truth.compute_area_percentile(predicted_ids, truth_ids),
            self._to_prediction.compute_area_percentile(truth_ids, predicted_ids),
        )

    def compute_surface_dice(
        self, predicted_ids: LesionIds, truth_ids: LesionIds, tolerances: tuple[float, ...]
    ) -> list[float]:
        """Returns the NSD between `predicted_ids` and `truth_ids` at each of `tolerances`."""
        forward = self._to_truth.compute_fractions_within(predicted_ids, truth_ids, tolerances)
        backward = self._to_prediction.compute_fractions_within(
            truth_ids, predicted_ids, tolerances
        )
        return [(a + b) / 2 for a, b in zip(forward, backward, strict=True)]


def _is_in_sorted(ids: PointIndices, sorted_ids: LesionIds) -> np.ndarray:
    """Like `np.isin`, whose setup would dominate the cost for a small lesion."""
    return sorted_ids.take(np.searchsorted(sorted_ids, ids), mode="clip") == ids
