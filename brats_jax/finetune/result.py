"""What fine-tuning returns: a run, with its validation scores before and after."""

import dataclasses
from typing import override

from brats_jax.inference.decision_thresholds import MIN_PATIENTS
from brats_jax.reporting.tables import Table
from brats_jax.runs.metrics import MetricsRecord
from brats_jax.train.result import TrainResult

_MEAN_DICE_KEY = "validation/dice"


@dataclasses.dataclass(frozen=True, repr=False)
class FinetuneResult(TrainResult):
    """A finished fine-tuning run. It shows as a table of its scores before and after."""

    @property
    def before(self) -> MetricsRecord:
        """The metrics of step 0, with the validation scores of the initial weights, if any."""
        return self._find_record(0)

    @property
    def after(self) -> MetricsRecord:
        """The metrics of `best_step`, with the validation scores of the weights that predict."""
        return self._find_record(self.best_step)

    @property
    @override
    def table(self) -> Table:
        """Each score on the validation cases before and after, and its change."""
        if not self._has_scores:
            return super().table
        keys = {f"Dice {region}": f"{_MEAN_DICE_KEY}/{region}" for region in self.dice}
        keys |= {"mean Dice": _MEAN_DICE_KEY, "lesion-wise Dice": "validation/lesion_dice"}
        pairs = {name: (self.before[key], self.after[key]) for name, key in keys.items()}
        rows = [[name, old, new, f"{new - old:+.3f}"] for name, (old, new) in pairs.items()]
        return Table(["score", "before", "after", "change"], rows)

    def format_summary(self, validation_patient_count: int) -> str:
        """Returns `table` as text, with what `validation_patient_count` patients can show."""
        if not self._has_scores:
            return "No patient was validated at step 0, so there is no before-and-after table."
        count = validation_patient_count
        lines = [f"On {count} held-out patient{'s' * (count != 1)}:", self.table.format_text(), ""]
        if self.thresholds:
            values = ", ".join(f"{region} {value:g}" for region, value in self.thresholds.items())
            lines.append(f"Predictions use fitted thresholds ({values}), unlike this table.")
        elif count < MIN_PATIENTS:
            lines.append(
                f"Fewer than {MIN_PATIENTS} held-out patients give only a rough score, and fit no "
                "decision threshold. --val_data can name more."
            )
        else:
            lines.append("No fitted decision threshold is significantly better than the default.")
        if self.after[_MEAN_DICE_KEY] < self.before[_MEAN_DICE_KEY]:
            lines.append("The mean Dice fell. Compare both models on more patients before use.")
        return "\n".join(lines)

    @property
    def _has_scores(self) -> bool:
        return _MEAN_DICE_KEY in self.before and _MEAN_DICE_KEY in self.after

    def _find_record(self, step: int | None) -> MetricsRecord:
        return next((record for record in self.metrics if record["step"] == step), {})
