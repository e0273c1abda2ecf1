"""Samples patches. A patch depends only on the seed, the step, its task and its index."""

import dataclasses
import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt32

from brats_jax.config.data_settings import DataSettings
from brats_jax.data.cache import CachedCase
from brats_jax.data.grids import copy_window
from brats_jax.data.patch_centres import CENTRES_PER_REGION
from brats_jax.labels import SAMPLING_REGIONS

Patches = dict[str, np.ndarray]


class PatchCoordinates(NamedTuple):
    """The coordinates of patches, from which a host or a device extracts them."""

    slots: Int[np.ndarray, "*patch"]  # Indices into the step's pool of cases.
    origins: Int[np.ndarray, "*patch 3"]  # The voxel index of each patch's origin.
    seeds: UInt32[np.ndarray, "*patch"]  # For augmentation and dropout.
    valid_mask: Bool[
        np.ndarray, "*patch"
    ]  # False for padding, which is all zero and has no weight.
    donors: Int[np.ndarray, "*patch"]  # The slot of the source case for copy-paste augmentation.
    donor_centres: Int[np.ndarray, "*patch 3"]  # A tumour voxel of that case.


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Samples each case equally often. Outside its volume, a patch is zero."""

    cases: Sequence[CachedCase]
    seed: int
    settings: DataSettings
    context: int = 1  # The image patch is this many times the label patch, with the same centre.

    @property
    def slot_count(self) -> int:
        """The number of cases in the pool."""
        return min(self.settings.pool or len(self.cases), len(self.cases))

    @property
    def image_size(self) -> tuple[int, ...]:
        """The size of an image patch in voxels."""
        return tuple(self.context * n for n in self.settings.patch)

    @property
    def image_margin(self) -> tuple[int, ...]:
        """The offset in voxels from an image patch's origin to its label patch's."""
        return tuple((self.context - 1) * n // 2 for n in self.settings.patch)

    def get_case(self, slot: int, step: int) -> CachedCase:
        """Returns the case in `slot` at `step`. The pool is a ring buffer over shuffled epochs."""
        if self.slot_count == len(self.cases):
            return self.cases[slot]
        oldest_position = step // self.settings.renew_every
        position = oldest_position + (slot - oldest_position) % self.slot_count
        epoch, index = divmod(position, len(self.cases))
        return self.cases[_get_permutation(self.seed, epoch, len(self.cases))[index]]

    def get_renewed_slots(self, step: int) -> list[int]:
        """Returns the slots whose case at `step` differs from that at the previous step."""
        if self.slot_count == len(self.cases) or step % self.settings.renew_every:
            return []
        return [(step // self.settings.renew_every - 1) % self.slot_count]

    def draw_coordinates(
        self,
        step: int,
        task: str,
        count: int,
        region_weights: Mapping[str, float],
        indices: np.ndarray | slice = slice(None),
    ) -> PatchCoordinates:
        """Returns the coordinates of the `count` patches of `task` in the global batch of `step`.

        `region_weights` gives the relative probability of each sampling region. `indices` selects
        a subset of the patches, which is faster and does not change them.
        """
        rng = np.random.default_rng([self.seed, step, zlib.crc32(task.encode())])
        weights = np.array([region_weights.get(name, 0.0) for name in SAMPLING_REGIONS])
        # Stratified, so that even a small batch has about the expected count of each region.
        strata = (np.arange(count) + rng.random()) / count
        regions = np.searchsorted(np.cumsum(weights)[:-1] / weights.sum(), rng.permutation(strata))
        samples = rng.integers([self.slot_count, CENTRES_PER_REGION, 2**32], size=(count, 3))
        regions, (slots, centre_indices, seeds) = regions[indices], samples[indices].T

        cases = [self.get_case(slot, step) for slot in slots.tolist()]
        lookups = zip(cases, regions.tolist(), centre_indices.tolist(), strict=True)
        centres = [case.get_patch_centre(region, index) for case, region, index in lookups]
        origins = np.subtract(centres, np.array(self.settings.patch) // 2)
        if self.settings.inside:
            max_origins = np.subtract([case.shape for case in cases], self.settings.patch)
            origins = origins.clip(np.minimum(max_origins, 0), np.maximum(max_origins, 0))

        donor_samples = rng.integers([self.slot_count, CENTRES_PER_REGION], size=(count, 2))[
            indices
        ]
        donor_centres = [
            self.get_case(slot, step).get_patch_centre(SAMPLING_REGIONS.index("tumour"), index)
            for slot, index in donor_samples.tolist()
        ]
        valid_mask, donors = np.ones(len(slots), bool), donor_samples[:, 0]
        return PatchCoordinates(
            slots, origins, seeds.astype(np.uint32), valid_mask, donors, np.array(donor_centres)
        )

    def extract_patches(self, coordinates: PatchCoordinates, step: int) -> Patches:
        """Returns the patches at `coordinates`, extracted on the host from the pool of `step`.

        "image" is float16 (*patch, *image_size, channel), and "labels" is uint8 (*patch, depth,
        height, width). `train/input/pool.py` does the same on the device.
        """
        valid_mask, channel_count = coordinates.valid_mask, self.cases[0].image.shape[-1]
        images = np.zeros((*valid_mask.shape, *self.image_size, channel_count), np.float16)
        labels = np.zeros((*valid_mask.shape, *self.settings.patch), np.uint8)
        for index in map(tuple, np.argwhere(valid_mask).tolist()):
            case = self.get_case(int(coordinates.slots[index]), step)
            origin = coordinates.origins[index]
            copy_window(case.image, (origin - self.image_margin).tolist(), images[index])
            copy_window(case.labels, origin.tolist(), labels[index])
        return {"image": images, "labels": labels, "seeds": coordinates.seeds, "real": valid_mask}


@functools.lru_cache(maxsize=4)
def _get_permutation(seed: int, epoch: int, count: int) -> list[int]:
    return np.random.default_rng([seed, epoch]).permutation(count).tolist()
