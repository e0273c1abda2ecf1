"""Whole cases in device memory, from which the devices extract their own patches.

Every device holds the same pool. A new case is sharded over a process's devices and then
all-gathered, so the host transfers it once for any device count.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from brats_jax.config.train_settings import AugmentSettings
from brats_jax.data.grids import copy_window
from brats_jax.data.sampling import PatchCoordinates, Sampler
from brats_jax.ops.samples import map_samples
from brats_jax.runtime import platform
from brats_jax.train.input.warping import Volumes, extract_patch


def count_volume_bytes(shape: Sequence[int], channel_count: int) -> int:
    """Returns the bytes of a float16 image of `shape` and `channel_count`, with its labels."""
    return math.prod(shape) * (2 * channel_count + 1)


def get_pool_bytes(sampler: Sampler) -> int:
    """Returns the bytes that the pool of `sampler` takes on each device."""
    channels = sampler.cases[0].image.shape[-1]
    return sampler.slot_count * count_volume_bytes(_get_max_shape(sampler), channels)


class Pool:
    """Holds the cases that `sampler` assigns to its slots. Only `send` is thread-safe."""

    def __init__(self, sampler: Sampler, settings: AugmentSettings, mesh: Mesh) -> None:
        self.sampler = sampler
        self._batch_sharding = NamedSharding(mesh, PartitionSpec(*mesh.axis_names))
        if platform.get_current().shares_memory:
            mesh = Mesh(mesh.devices[:1], mesh.axis_names)
        depth, height, width = _get_max_shape(sampler)
        self.size = mesh.size * math.ceil(depth / mesh.size), height, width
        self.channels = sampler.cases[0].image.shape[-1]
        self.volumes: Volumes | None = None

        replicated, sharded = PartitionSpec(), PartitionSpec(*mesh.axis_names)
        self._replicated = NamedSharding(mesh, replicated)
        self._sharded = NamedSharding(mesh, sharded)
        self._replace_slot = jax.jit(
            _replace_slot, donate_argnums=0, out_shardings=self._replicated
        )
        extract = functools.partial(_extract_patches, sampler, settings)
        self._extract_patches = jax.jit(
            jax.shard_map(
                extract,
                mesh=mesh,
                in_specs=(replicated, sharded),
                out_specs=sharded,
                check_vma=False,
            )
        )

    def send(self, slot: int, step: int) -> tuple[int, Volumes]:
        """Returns `slot` and its case at `step`, sharded over the devices."""
        case = self.sampler.get_case(slot, step)
        image = np.zeros((*self.size, self.channels), np.float16)
        labels = np.zeros(self.size, np.uint8)
        copy_window(case.image, (0, 0, 0), image)
        copy_window(case.labels, (0, 0, 0), labels)
        return slot, jax.block_until_ready(Volumes(*jax.device_put((image, labels), self._sharded)))

    def receive(self, slot: int, case: Volumes) -> None:
        """Writes `case`, as `send` returned it, into `slot`."""
        if self.volumes is None:
            shapes = [((self.sampler.slot_count, *x.shape), x.dtype) for x in case]
            self.volumes = Volumes(*(jnp.zeros(*s, device=self._replicated) for s in shapes))
        self.volumes = self._replace_slot(self.volumes, np.int32(slot), case)

    def extract_patches(self, coordinates: PatchCoordinates) -> dict[str, Array]:
        """Returns the patches at `coordinates`, whose first axis is the device axis."""
        return jax.device_put(
            self._extract_patches(self.volumes, coordinates), self._batch_sharding
        )


def _get_max_shape(sampler: Sampler) -> list[int]:
    return np.max([case.shape for case in sampler.cases], 0).tolist()


def _replace_slot(volumes: Volumes, slot: Int[Array, ""], case: Volumes) -> Volumes:
    return jax.tree.map(lambda old, new: old.at[slot].set(new), volumes, case)


def _extract_patches(
    sampler: Sampler, settings: AugmentSettings, cases: Volumes, coordinates: PatchCoordinates
) -> dict[str, Any]:
    shape = coordinates.valid_mask.shape  # Devices, accumulation and rows.
    flattened = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(shape) :]), coordinates)
    patches = map_samples(functools.partial(extract_patch, sampler, settings, cases), flattened)
    image, labels = (x.reshape(*shape, *x.shape[1:]) for x in patches)
    return {
        "image": image,
        "labels": labels,
        "seeds": coordinates.seeds,
        "real": coordinates.valid_mask,
    }
