"""Splits a mask into lesions, and finds which lesions touch."""

import dataclasses
import functools
from typing import Self

import numpy as np
from jaxtyping import Int
from scipy import ndimage

from brats_jax.data.grids import find_bounding_box
from brats_jax.scoring.overlap import Mask

Indices = Int[np.ndarray, " voxel"]  # Into a flattened volume.
LesionIds = Int[np.ndarray, " _lesion"]
_CONNECTIVITY_26 = ndimage.generate_binary_structure(3, 3)
_NEIGHBOUR_OFFSETS_18 = np.argwhere(ndimage.generate_binary_structure(3, 2)) - 1


@dataclasses.dataclass(frozen=True)
class Lesions:
    """A mask's lesions, with ids from 1. Removing or merging them changes only `component_ids`."""

    mask: Mask
    voxels: Indices  # The flat indices of the mask's voxels.
    components: Int[np.ndarray, "depth height width"]  # Of the dilated mask.
    component_ids: Int[np.ndarray, " component"]  # Lesion ids; 0 for background or removed.

    @classmethod
    def from_mask(cls, mask: Mask, dilation: int = 0, *, last_axis_first: bool = False) -> Self:
        """Returns the connected components of `mask` after `dilation` iterations of dilation.

        Ids follow the lesions' first voxels: in NumPy's order, or ITK's with `last_axis_first`.
        """
        components, count = np.zeros(mask.shape, np.int32), 0
        if mask.any():
            box = find_bounding_box(mask, dilation)
            dilated = _dilate_mask(mask[box], dilation)
            if last_axis_first:
                transposed, count = ndimage.label(np.ascontiguousarray(dilated.T), _CONNECTIVITY_26)
                components[box] = transposed.T
            else:
                count = ndimage.label(dilated, _CONNECTIVITY_26, output=components[box])
        return cls(mask, np.flatnonzero(mask), components, np.arange(count + 1))

    def get_ids_at(self, voxels: Indices) -> Indices:
        """Returns the id of the lesion whose dilation contains each of `voxels`, or 0."""
        return self.component_ids[self.components.ravel()[voxels]]

    @functools.cached_property
    def sizes(self) -> Int[np.ndarray, " id"]:
        """The voxel count of each id. Unused ids, including 0, have 0."""
        sizes = np.bincount(self.get_ids_at(self.voxels), minlength=self.component_ids.max() + 1)
        sizes[0] = 0
        return sizes

    @property
    def ids(self) -> LesionIds:
        return np.flatnonzero(self.sizes)

    def remove_small_lesions(self, max_voxel_count: float) -> Self:
        """Returns the lesions of more than `max_voxel_count` voxels, with unchanged ids."""
        return self._relabel_lesions(
            np.where(self.sizes > max_voxel_count, np.arange(len(self.sizes)), 0)
        )

    def merge_through(self, partner: Lesions) -> Self:
        """Returns the lesions after merging those with the same lowest neighbour in `partner`.

        The ids follow the organisers' code, as some of its scores depend on them: lesions without
        a neighbour come first, and the others in the order in which their partners appear.
        """
        contacts = self._find_contacts(partner).tolist()
        order = np.arange(len(self.sizes))
        if len(contacts) > 1:
            partner_ranks: dict[int, int] = {}
            for _, neighbour in contacts:
                partner_ranks.setdefault(neighbour, len(order) + len(partner_ranks))
            for lesion_id, neighbour in reversed(contacts):  # The lowest neighbour is written last.
                order[lesion_id] = partner_ranks[neighbour]
        order[self.sizes == 0] = 0
        return self._relabel_lesions(np.unique(order, return_inverse=True)[1])

    def _relabel_lesions(self, new_ids: Int[np.ndarray, " id"]) -> Self:
        return dataclasses.replace(self, component_ids=new_ids[self.component_ids])

    def _find_contacts(self, other: Lesions) -> Int[np.ndarray, "pair 2"]:
        """Returns the sorted pairs of an id here and one in `other` that are 18-connected."""
        box = find_bounding_box(other.mask, 1)
        touching = np.argwhere(_dilate_mask(other.mask[box], 1) & self.mask[box])
        touching += [axis.start for axis in box]
        ids = self.component_ids[self.components[tuple(touching.T)]]
        pairs = []
        for offset in _NEIGHBOUR_OFFSETS_18:
            neighbours = np.ravel_multi_index((touching + offset).T, self.mask.shape, mode="clip")
            inside = other.mask.ravel()[neighbours]
            pairs.append((ids[inside], other.get_ids_at(neighbours[inside])))
        first, second = np.concatenate(pairs, axis=1)
        return count_pairs(first, second)[0]


def count_pairs(
    first: Indices, second: Indices
) -> tuple[Int[np.ndarray, "pair 2"], Int[np.ndarray, " pair"]]:
    """Returns the sorted distinct nonzero pairs of `first` and `second`, and the count of each."""
    is_pair = (first > 0) & (second > 0)
    base = second.max(initial=0) + 1
    keys, counts = np.unique(first[is_pair] * base + second[is_pair], return_counts=True)
    return np.stack(np.divmod(keys, base), axis=1), counts


def _dilate_mask(mask: Mask, iterations: int) -> Mask:
    """Dilates with 18-connectivity, as a square in each plane. Much faster than SciPy."""
    for _ in range(iterations):
        along_first = _dilate_axis(mask, 0)
        mask = _dilate_axis(along_first, 1) | _dilate_axis(along_first | _dilate_axis(mask, 1), 2)
    return mask


def _dilate_axis(mask: Mask, axis: int) -> Mask:
    dilated = mask.copy()
    source, target = mask.swapaxes(0, axis), dilated.swapaxes(0, axis)
    target[1:] |= source[:-1]
    target[:-1] |= source[1:]
    return dilated
