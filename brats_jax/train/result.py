"""What training returns to a Python caller."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from brats_jax.reporting.tables import Table, TableCell
from brats_jax.runs import checkpoints
from brats_jax.runs.metrics import MetricsRecord, read_metrics
from brats_jax.runtime import distributed
from brats_jax.train.display import TableDisplay


@dataclasses.dataclass(frozen=True, repr=False)
class TrainResult(TableDisplay):
    """A finished run. It shows as a table, and stands for its `workdir` wherever a path does.

    Attributes:
      workdir: The run's absolute path, or its URL.
      metrics: The lines of `metrics.jsonl`, each with "step", "loss" and more.
      best_step: The step whose weights predict. None if the run has no validation cases.
      dice: Each region's mean Dice on the validation cases at `best_step`.
      thresholds: With `train.fit_thresholds`, the decision thresholds fitted to those cases.
    """

    workdir: str
    metrics: Sequence[MetricsRecord]
    best_step: int | None
    dice: Mapping[str, float]
    thresholds: Mapping[str, float]

    @property
    def table(self) -> Table:
        """The last step and its loss, and the best step with its validation Dice."""
        last = self.metrics[-1]
        cells: dict[str, TableCell] = {"steps": last["step"], "loss": last["loss"]}
        if self.best_step is not None:
            cells["best step"] = self.best_step
            cells |= {f"Dice {region}": dice for region, dice in self.dice.items()}
            cells["mean Dice"] = fmean(self.dice.values())
        return Table(["workdir", *cells], [[self.workdir, *cells.values()]])

    def __fspath__(self) -> str:
        return self.workdir

    def __str__(self) -> str:
        return self.workdir


def read_result(directory: Path, workdir: str) -> TrainResult:
    """Returns the result of the run that process 0 has in `directory`, named `workdir`."""
    best = checkpoints.read_best_info(directory) or {}
    fields = (
        read_metrics(directory),
        best.get("step"),
        best.get("dice", {}),
        best.get("thresholds", {}),
    )
    return TrainResult(workdir, *distributed.broadcast_json(fields))
