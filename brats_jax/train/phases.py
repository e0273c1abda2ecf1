"""Splits a run into phases, each with a fixed set of active tasks."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

from brats_jax.config.train_settings import TaskSettings, TrainSettings
from brats_jax.errors import UserError
from brats_jax.heads import Head
from brats_jax.losses.terms import LossTerm, build_terms


@dataclasses.dataclass(frozen=True)
class Task:
    """A head, its section of the config, and its loss terms."""

    head: Head
    settings: TaskSettings
    terms: tuple[LossTerm, ...]

    @property
    def name(self) -> str:
        return self.head.name


@dataclasses.dataclass(frozen=True)
class Phase:
    """A range of steps during which the same tasks train.

    Attributes:
      stage: The steps that the schedules span. A stage ends when no task continues, so OM-Net's
        curriculum is one stage, and each network of the cascade has its own.
      microbatch_count: The number of microbatches in a step.
      is_packed: Whether one row may hold different tasks' patches on different devices.
      partition_count: The number of devices that hold one patch. Together they are a replica.
    """

    steps: range
    stage: range
    tasks: tuple[Task, ...]
    microbatch_count: int
    is_packed: bool = False
    partition_count: int = 1

    @property
    def name(self) -> str:
        return "+".join(task.name for task in self.tasks)

    @property
    def batch_size(self) -> int:
        """The number of patches in a step, over all tasks and devices."""
        return sum(task.settings.batch for task in self.tasks)

    def get_progress(self, step: float) -> float:
        """Returns the fraction of `stage` that precedes `step`."""
        return (step - self.stage.start) / len(self.stage)

    def count_replicas(self, device_count: int) -> int:
        """Returns over how many groups of `partition_count` devices the batch is divided."""
        if device_count % self.partition_count:
            raise UserError(
                f"train.spatial_partitions ({self.partition_count}) must divide the number of "
                f"devices ({device_count}). On a CPU, JAX_NUM_CPU_DEVICES sets that number."
            )
        return device_count // self.partition_count

    def get_batch_indices(self, device_count: int) -> dict[str, range]:
        """Returns each task's index range in one microbatch. Unassigned indices are padding.

        Index `i` is row `i // replica_count` of replica `i % replica_count`.
        """
        indices, start, replica_count = {}, 0, self.count_replicas(device_count)
        for task in self.tasks:
            size = task.settings.batch // self.microbatch_count
            indices[task.name] = range(start, start + size)
            start += size if self.is_packed else replica_count * math.ceil(size / replica_count)
        return indices

    def count_rows_per_device(self, device_count: int) -> int:
        """Returns the rows of one microbatch on each of `device_count` devices, with padding."""
        last_indices = self.get_batch_indices(device_count)[self.tasks[-1].name]
        return math.ceil(last_indices.stop / self.count_replicas(device_count))

    def count_padding(self, device_count: int) -> int:
        """Returns the number of padding samples in a step on `device_count` devices."""
        row_count = self.count_replicas(device_count) * self.count_rows_per_device(device_count)
        return self.microbatch_count * row_count - self.batch_size


def plan_phases(
    task_settings: Mapping[str, TaskSettings],
    train: TrainSettings,
    heads: Sequence[Head],
    is_packed: bool = False,
) -> list[Phase]:
    """Returns the phases that cover `train.steps`, for `heads` and their `task_settings`.

    `is_packed` is as in `Phase`.
    """
    tasks = [
        Task(head, task_settings[head.name], build_terms(task_settings[head.name].loss, head))
        for head in heads
    ]
    # A task follows those whose samples it shares, so that each head's rows are contiguous.
    tasks.sort(key=lambda task: (len(task.settings.source_tasks), task.settings.start))
    spans = {
        t.name: range(round(t.settings.start * train.steps), round(t.settings.stop * train.steps))
        for t in tasks
    }
    bounds = {0, train.steps, *(n for span in spans.values() for n in (span.start, span.stop))}
    restarts = [n for n in bounds if not any(s.start < n < s.stop for s in spans.values())]
    phases = []
    for start, stop in itertools.pairwise(sorted(bounds)):
        active = tuple(task for task in tasks if start in spans[task.name])
        if not active:
            raise UserError(
                f"No task trains from step {start} to {stop}. Change tasks.NAME.start or stop."
            )
        stage = range(max(n for n in restarts if n <= start), min(n for n in restarts if n >= stop))
        layout = train.accumulate, is_packed, train.spatial_partitions
        phases.append(Phase(range(start, stop), stage, active, *layout))
    return phases
