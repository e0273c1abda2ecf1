"""The grain pipeline. Its index is the step, so resuming is slicing.

Its threads yield a batch only once it is on the devices, so the input wait includes the transfer.
"""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import grain
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from brats_jax.config.train_settings import AugmentSettings
from brats_jax.data.sampling import PatchCoordinates, Sampler
from brats_jax.errors import UserError
from brats_jax.runtime import distributed, platform, threads
from brats_jax.train.input.pool import Pool, get_pool_bytes
from brats_jax.train.input.warping import Volumes
from brats_jax.train.objective import DEVICE_AXIS
from brats_jax.train.phases import Phase
from brats_jax.train.step import Batch

logger = logging.getLogger(__name__)

MAX_THREADS = 8  # Threads are enough: the host only copies out of the page cache.
BATCHES_PER_THREAD = 2  # In the prefetch queue.
MAX_POOL_FRACTION = 1 / 3  # Of a device's memory.


def draw_batch(
    sampler: Sampler, phase: Phase, device_count: int, local_devices: Sequence[int], step: int
) -> PatchCoordinates:
    """Returns the coordinates of the patches of `step` on `local_devices`.

    Each array's leading axes are (local device, microbatch, row). The devices of one replica get
    the same patches.
    """
    task_indices = phase.get_batch_indices(device_count)
    replica_count = phase.count_replicas(device_count)
    local_replicas = [device // phase.partition_count for device in local_devices]
    shape = replica_count, phase.microbatch_count, phase.count_rows_per_device(device_count)
    batch = PatchCoordinates(
        slots=np.zeros(shape, np.int32),
        origins=np.zeros((*shape, 3), np.int32),
        seeds=np.zeros(shape, np.uint32),
        valid_mask=np.zeros(shape, bool),
        donors=np.zeros(shape, np.int32),
        donor_centres=np.zeros((*shape, 3), np.int32),
    )
    for task in phase.tasks:
        microbatch, within = np.divmod(
            np.arange(task.settings.batch), task.settings.batch // phase.microbatch_count
        )
        row, replica = np.divmod(task_indices[task.name].start + within, replica_count)
        if (is_local := np.isin(replica, local_replicas)).any():
            drawn = sampler.draw_coordinates(
                step, task.name, task.settings.batch, task.settings.sampling_weights, is_local
            )
            for array, values in zip(batch, drawn, strict=True):
                array[replica[is_local], microbatch[is_local], row[is_local]] = values
    return PatchCoordinates(*(global_array[local_replicas] for global_array in batch))


def load_batches(
    sampler: Sampler, phase: Phase, steps: range, augment: AugmentSettings | None = None
) -> Generator[Batch]:
    """Yields this process's batches of `steps`, the same whether host or device extracts them.

    Only the augmentations in `augment` that need whole cases happen here. The step does the rest.
    """
    augment = augment or AugmentSettings()
    mesh = Mesh(jax.local_devices(), DEVICE_AXIS)
    local_devices = range(
        distributed.get_process_index() * mesh.size,
        (distributed.get_process_index() + 1) * mesh.size,
    )
    dataset = grain.MapDataset.source(_CoordinateSource(sampler, phase, local_devices, steps.stop))
    dataset = dataset[steps.start :]
    sharding = NamedSharding(mesh, PartitionSpec(DEVICE_AXIS))

    def load_patches(item: tuple[int, PatchCoordinates]) -> Batch:
        step, coordinates = item
        return jax.block_until_ready(
            jax.device_put(sampler.extract_patches(coordinates, step), sharding)
        )

    if not _should_use_pool(sampler, augment):
        yield from _prefetch(dataset.map(load_patches))
        return
    pool = Pool(sampler, augment, mesh)

    def load_new_cases(
        item: tuple[int, PatchCoordinates],
    ) -> tuple[PatchCoordinates, list[tuple[int, Volumes]]]:
        step, coordinates = item
        renewed = sampler.get_renewed_slots(step) if step > steps.start else []
        return coordinates, [pool.send(slot, step) for slot in renewed]

    slots = grain.MapDataset.range(sampler.slot_count)
    for slot, case in _prefetch(slots.map(functools.partial(pool.send, step=steps.start))):
        pool.receive(slot, case)
    for coordinates, new_cases in _prefetch(dataset.map(load_new_cases)):
        for slot, case in new_cases:
            pool.receive(slot, case)
        yield pool.extract_patches(coordinates)


def count_threads() -> int:
    """Returns the number of the loader's threads on this machine."""
    return min(threads.get_thread_count(), MAX_THREADS)


@dataclasses.dataclass(frozen=True)
class _CoordinateSource:
    """A grain source whose record `step` is that step and its patches' coordinates."""

    sampler: Sampler
    phase: Phase
    local_devices: Sequence[int]
    step_count: int

    def __len__(self) -> int:
        return self.step_count

    def __getitem__(self, step: int) -> tuple[int, PatchCoordinates]:
        device_count = jax.device_count()
        return step, draw_batch(self.sampler, self.phase, device_count, self.local_devices, step)


def _should_use_pool(sampler: Sampler, augment: AugmentSettings) -> bool:
    if not (sampler.settings.pool or augment.needs_whole_cases):
        return False
    required, limit = get_pool_bytes(sampler), MAX_POOL_FRACTION * platform.get_device_memory()
    if sampler.settings.pool and required <= limit:
        return True
    problem = (
        f"data.pool ({sampler.slot_count} cases) needs {required / 1e9:.1f} GB, and a device's "
        f"limit for it is {limit / 1e9:.1f} GB."
    )
    if augment.needs_whole_cases:
        raise UserError(
            f"{problem} Warping and pasting need the pool. Lower data.pool, in another --workdir."
        )
    logger.warning("%s The host extracts the patches. A smaller data.pool is faster.", problem)
    return False


def _prefetch(dataset: grain.MapDataset) -> Iterator[Any]:
    thread_count = count_threads()
    buffer_size = BATCHES_PER_THREAD * thread_count
    options = grain.ReadOptions(num_threads=thread_count, prefetch_buffer_size=buffer_size)
    try:
        with contextlib.closing(iter(dataset.to_iter_dataset(options))) as iterator:
            yield from iterator
    except (OSError, ValueError, EOFError) as error:
        raise UserError(
            f"The loader could not read the cache: {error}. Run the same command again to rebuild "
            "the cache, and to continue from the last checkpoint if there is one."
        ) from error
