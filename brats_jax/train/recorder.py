"""What happens between steps: checkpoints, validation and metrics records."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from brats_jax.data.cache import CachedCase
from brats_jax.errors import UserError
from brats_jax.inference.predictors import create_network_predictor
from brats_jax.runs import checkpoints
from brats_jax.runs.directory import Run
from brats_jax.runs.metrics import MetricsRecord, read_metrics, should_stop_early
from brats_jax.runs.writer import RunWriter, open_run_writer
from brats_jax.runtime import distributed
from brats_jax.runtime.signals import StopSignal
from brats_jax.train.plan import TrainingPlan
from brats_jax.train.state import TrainState
from brats_jax.train.validation import validate

logger = logging.getLogger(__name__)

_LOG_FORMATS = {
    "step": "step {:>6}",
    "loss": "loss {:.4f}",
    "validation_loss": "validation loss {:.4f}",
    "samples_per_second": "{:.1f} samples/s",
    "tflops_per_device": "{:.3g} TFLOP/s/device",
    "mfu": "MFU {:.1%}",
    "compute_seconds": "compute {:.1f} s",
    "input_wait_seconds": "input wait {:.2f} s",
    "validation/dice": "validation Dice {:.3f}",
}


@dataclasses.dataclass(frozen=True)
class Recorder:
    """Saves, validates on `cases` and logs. Every process makes the same calls."""

    directory: Path
    plan: TrainingPlan
    cases: Sequence[CachedCase]
    writer: RunWriter
    stop: StopSignal

    def is_due(self, step: int) -> bool:
        """Returns whether `step` gets a metrics record."""
        return self._is_checkpoint_step(step) or step % self.plan.settings.train.log_every == 0

    def find_interrupted_record(self, step: int, phase: str) -> MetricsRecord | None:
        """Returns the record that a signal caused at `step`, where none was due.

        It must be of `phase`, to have the same losses: extending a run moves the phases.
        """
        records = [] if self.is_due(step) else read_metrics(self.directory)
        return next((r for r in records if (r["step"], r["phase"]) == (step, phase)), None)

    def is_validation_loss_due(self, step: int) -> bool:
        """Returns whether `step` is the first logged in one of `train.validation_losses` parts."""
        train = self.plan.settings.train
        previous_part, part = (
            n * train.validation_losses // train.steps for n in (step - train.log_every, step)
        )
        return step % train.log_every == 0 and part > previous_part

    def should_stop_early(self) -> bool:
        """Returns whether `train.patience` validations in a row have brought no better Dice."""
        patience = self.plan.settings.train.patience
        return bool(patience) and distributed.broadcast_json(
            should_stop_early(self.directory, patience)
        )

    def record_step(self, state: TrainState, record: MetricsRecord, *, stopping: bool) -> bool:
        """Saves, validates and logs `record`'s step, and returns whether training continues.

        The checkpoint comes first and includes `record`, so a kill during validation loses nothing.
        """
        step = record["step"]
        if not math.isfinite(record["loss"]):
            raise _create_divergence_error(f"The loss is {record['loss']} at step {step}.")
        if stopping or self._is_checkpoint_step(step):
            arrays = checkpoints.flatten_state(state)
            if not all(np.isfinite(array).all() for array in arrays.values()):
                raise _create_divergence_error(f"The weights are not finite at step {step}.")
            self.writer.start_save(step, arrays, {"line": record})
        if not self._is_validation_step(step):
            self.validate_and_log(state, record)
            return not stopping
        self.writer.wait_for_save()
        if not stopping:
            self.validate_and_log(state, record)
        # The next process repeats an interrupted validation.
        return not (self.stop.should_stop() or self.should_stop_early())

    def validate_and_log(self, state: TrainState, record: MetricsRecord) -> None:
        """Validates `state` if that is due, and logs `record` with the scores."""
        step, is_best = record["step"], False
        if self._is_validation_step(step) and self.cases:
            if (scores := self._validate_state(state, step)) is None:
                return
            record = record | {"validation/dice": scores["score"]}
            record |= {"validation/lesion_dice": scores["cleaned_lesion_dice"]}
            record |= {f"validation/dice/{name}": dice for name, dice in scores["dice"].items()}
            is_best = step > 0 and self.writer.save_if_best(
                step, checkpoints.flatten_state(state.variables), scores
            )
        self.writer.append_metrics(record)
        fields = [form.format(record[key]) for key, form in _LOG_FORMATS.items() if key in record]
        with tqdm.external_write_mode():
            logger.info("  ".join(fields) + (" (best so far)" if is_best else ""))

    def _is_checkpoint_step(self, step: int) -> bool:
        interval = self.plan.settings.train.checkpoint_every
        return step % interval == 0 or self._is_validation_step(step)

    def _is_validation_step(self, step: int) -> bool:
        """Only in the last phase, before which a head is untrained; and at a recorded step 0."""
        interval, last_phase = self.plan.settings.train.validate_every, self.plan.phases[-1].steps
        is_periodic = interval > 0 and step % interval == 0 and step > last_phase.start
        return is_periodic or step in (0, last_phase.stop)

    def _validate_state(self, state: TrainState, step: int) -> dict[str, Any] | None:
        settings, network = self.plan.settings, self.plan.network
        predictor = create_network_predictor(
            network, jax.device_get(state.variables), settings.predict
        )
        return validate(
            predictor,
            network.schema,
            settings,
            self.cases,
            self.stop.requested.is_set,
            fit_thresholds=settings.train.fit_thresholds and step > 0,
        )


@contextlib.contextmanager
def open_recorder(
    run: Run,
    plan: TrainingPlan,
    cases: Sequence[CachedCase],
    stop: StopSignal,
    step: int,
    on_saved: Callable[[], None],
) -> Iterator[Recorder]:
    """Yields a recorder that continues `run` from `step`, and calls `on_saved` after each save."""
    with open_run_writer(run.directory, step, on_saved) as writer:
        yield Recorder(run.directory, plan, cases, writer, stop)


def _create_divergence_error(cause: str) -> UserError:
    return UserError(
        f"{cause} Training has stopped on this non-finite value, and any earlier checkpoint is "
        "intact. Lower optimizer.rate or set optimizer.clip_norm; test a new loss with check_loss."
    )
