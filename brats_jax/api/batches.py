"""Cases and batches of augmented patches, for a loop of one's own."""

import functools
from collections.abc import Generator
from typing import Any, Self

import grain
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from brats_jax.api.batch_layout import TASK_PREFIX, get_mesh, list_phases, merge_devices
from brats_jax.api.configs import Config, Location, Overrides, parse_sources, start_config
from brats_jax.errors import UserError
from brats_jax.runtime import distributed, logs
from brats_jax.train.dataset import Dataset, cache_dataset, plan_dataset
from brats_jax.train.input import loader
from brats_jax.train.input.augment import Augmentation
from brats_jax.train.objective import DEVICE_AXIS
from brats_jax.train.phases import Phase
from brats_jax.train.plan import TrainingPlan
from brats_jax.train.resuming import open_initial_model
from brats_jax.train.step import Batch


@logs.print_messages()
def load_dataset(
    config: Config,
    data: Location | None = None,
    *,
    val_data: Location | None = None,
    overrides: Overrides = None,
    release: str | None = None,
    trust_names: bool = False,
) -> Dataset:
    """Returns the cases that `train` would use: checked, split, normalised and cached on disk.

    The parameters are those of `train`. The result carries the config on to `make_batches` and
    `build_model`.
    """
    sources = parse_sources(data, val_data, release, trust_names)
    resolved = start_config(config, overrides, "paper" if sources.data else "demo")
    parent = open_initial_model(resolved.settings)
    plan, cases = plan_dataset(resolved, sources, parent=parent)
    dataset = cache_dataset(plan, cases, parent=parent)
    if val_data:
        dataset.refuse_copied_cases()
    return dataset


def make_batches(dataset: Dataset) -> Batches:
    """Returns the augmented patches that `train` draws from `dataset`, one batch for each step.

    The result is a `grain.IterDataset` with a length. `batches[100:]` starts at step 100, and
    `batches[7]` is the batch of step 7. A batch is a dict of arrays on the devices:

    | Key | Type and shape | Holds |
    |---|---|---|
    | `image` | float32 (batch, depth, height, width, sequence) | Normalised intensities |
    | `labels` | uint8 (batch, depth, height, width) | Indices into `schema.tissues`, or 255 |
    | `background_mask` | bool, like `labels` | Where the image is outside the brain |
    | `seeds` | uint32 (batch,) | Each patch's seed, for dropout |
    | `task/NAME` | bool (batch,) | With several tasks, each active one's patches |
    """
    if (process_count := distributed.get_process_count()) > 1:
        raise UserError(f"make_batches serves one process; got {process_count}. Use api.train.")
    return Batches(dataset, range(dataset.plan.settings.train.steps))


def make_augmentation(dataset: Dataset) -> Augmentation:
    """Returns the pure function `(image, labels, seeds) -> (image, labels, background_mask)`.

    It has the flips, artefacts and intensity changes of the config of `dataset`, for arrays as in
    `make_batches`, which has applied it already. Rotation, zoom and pasting need whole cases, so
    only `make_batches` has them.
    """
    return dataset.plan.augmentation


class Batches(grain.IterDataset):
    """The batches of consecutive `steps`.

    It is no `MapDataset`, whose iterator would buffer 500 batches and could not use the pool.
    """

    def __init__(self, dataset: Dataset, steps: range) -> None:
        super().__init__()
        self.dataset, self.steps = dataset, steps

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: int | slice) -> Self | Batch:
        steps = self.steps[index]
        if isinstance(steps, int):
            return next(_generate_batches(self.dataset, range(steps, steps + 1)))
        if steps.step != 1:
            raise UserError(f"A slice of batches must have the stride 1; got {steps.step}.")
        return type(self)(self.dataset, steps)

    def __iter__(self) -> grain.DatasetIterator:
        return _BatchIterator(self.dataset, self.steps)

    def __str__(self) -> str:
        return f"Batches(steps={self.steps})"


class _BatchIterator(grain.DatasetIterator):
    """Its state is the next step."""

    def __init__(self, dataset: Dataset, steps: range) -> None:
        super().__init__()
        self._dataset, self._stop = dataset, steps.stop
        self.set_state({"step": steps.start})

    def __next__(self) -> Batch:
        batch = next(self._batches)
        self._step += 1
        return batch

    def get_state(self) -> dict[str, Any]:
        return {"step": self._step}

    def set_state(self, state: dict[str, Any]) -> None:
        self._step = state["step"]
        self._batches = _generate_batches(self._dataset, range(self._step, self._stop))


def _generate_batches(dataset: Dataset, steps: range) -> Generator[Batch]:
    plan, mesh = dataset.plan, get_mesh()
    sampler = plan.build_sampler(dataset.train)
    for phase in list_phases(plan):
        if shared := range(max(steps.start, phase.steps.start), min(steps.stop, phase.steps.stop)):
            spec = PartitionSpec(None if phase.batch_size % mesh.size else DEVICE_AXIS)
            augment = jax.jit(
                functools.partial(_augment_batch, plan, phase),
                out_shardings=NamedSharding(mesh, spec),
            )
            yield from map(
                augment, loader.load_batches(sampler, phase, shared, plan.settings.augment)
            )


def _augment_batch(plan: TrainingPlan, phase: Phase, batch: Batch) -> Batch:
    """Returns the loader's `batch`, augmented by the device that holds each patch, and flat."""

    def augment_shard(shard: Batch) -> Batch:
        shape = shard["seeds"].shape
        image, labels, seeds = (
            jax.lax.collapse(shard[name], 0, len(shape)) for name in ("image", "labels", "seeds")
        )
        image, labels, mask = plan.augmentation(jnp.float32(image), labels, seeds)
        arrays = {"image": image, "labels": labels, "background_mask": mask, "seeds": seeds}
        return {name: x.reshape(*shape, *x.shape[1:]) for name, x in arrays.items()}

    spec = PartitionSpec(DEVICE_AXIS)
    with plan.network.set_matmul_precision():
        batch = jax.shard_map(
            augment_shard, mesh=get_mesh(), in_specs=spec, out_specs=spec, check_vma=False
        )(batch)
    batch = {name: merge_devices(values, phase) for name, values in batch.items()}
    if len(plan.settings.tasks) > 1:
        names = np.repeat([t.name for t in phase.tasks], [t.settings.batch for t in phase.tasks])
        batch |= {f"{TASK_PREFIX}{task.name}": names == task.name for task in phase.tasks}
    return batch
