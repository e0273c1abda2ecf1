"""A whole config as one frozen value."""

import dataclasses
import math
from typing import Self

from pydantic import model_validator

from brats_jax.config.data_settings import DataSettings
from brats_jax.config.predict_settings import PredictSettings
from brats_jax.config.schema import ByName, NonNegativeInt, Plugin, Section
from brats_jax.config.train_settings import (
    AugmentSettings,
    OptimizerSettings,
    TaskSettings,
    TrainSettings,
)
from brats_jax.errors import UserError, make_unknown_name_error

CASCADE_TASKS = {"coarse", "refined", "enhancing"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Section):
    """All sections. A stored run may lack a new key, so its default must keep the old behaviour."""

    model: Plugin
    tasks: ByName[TaskSettings]
    seed: NonNegativeInt = 0
    data: DataSettings = dataclasses.field(default_factory=DataSettings)
    augment: AugmentSettings = dataclasses.field(default_factory=AugmentSettings)
    optimizer: OptimizerSettings = dataclasses.field(default_factory=OptimizerSettings)
    train: TrainSettings = dataclasses.field(default_factory=TrainSettings)
    predict: PredictSettings = dataclasses.field(default_factory=PredictSettings)

    @model_validator(mode="after")
    def _validate_sections(self) -> Self:
        if len(self.tasks) != 1 and self.tasks.keys() != CASCADE_TASKS:
            raise UserError(
                "tasks must have one task, or the three named coarse, refined and enhancing; "
                f"got {list(self.tasks)}."
            )
        for name, task in self.tasks.items():
            task.validate_fields(f"tasks.{name}")
            if unknown_tasks := set(task.source_tasks) - self.tasks.keys():
                raise make_unknown_name_error(
                    f"task in tasks.{name}.borrow_from:", min(unknown_tasks), self.tasks
                )
            if task.batch % self.train.accumulate:
                raise UserError(
                    f"train.accumulate ({self.train.accumulate}) must divide "
                    f"tasks.{name}.batch ({task.batch})."
                )
        if self.augment.rot90 and self.data.patch[1] != self.data.patch[2]:
            raise UserError(
                "augment.turns needs a data.patch whose height equals its width; "
                f"got {self.data.patch}."
            )
        if self.data.patch[0] % self.train.spatial_partitions:
            raise UserError(
                f"train.spatial_partitions ({self.train.spatial_partitions}) must divide the "
                f"depth of data.patch ({self.data.patch[0]})."
            )
        return self

    @property
    def microbatch_gcd(self) -> int:
        """The GCD of the tasks' microbatch sizes. A device count that divides it pads nothing."""
        return math.gcd(*(task.batch for task in self.tasks.values())) // self.train.accumulate

    @property
    def targets(self) -> dict[str, str]:
        """Each task's kind of head."""
        return {name: task.target for name, task in self.tasks.items()}

    @property
    def plugin_references(self) -> list[str]:
        """Every plug-in that is named as `file.py:name` or `module:name`."""
        names = [self.model.name]
        names += [term.fn for task in self.tasks.values() for term in task.loss.values()]
        names += [*self.targets.values(), self.optimizer.name, self.optimizer.schedule.name]
        names += [call.fn for call in self.augment.extra.values()]
        return [name for name in names if ":" in name]
