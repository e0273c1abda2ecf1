"""The training loop."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
from tqdm import tqdm

from brats_jax.data.cache import CachedCase
from brats_jax.data.sampling import Sampler
from brats_jax.runs.directory import Run
from brats_jax.runtime import distributed, platform
from brats_jax.runtime.signals import StopSignal, handle_stop_signals
from brats_jax.train.averaging import select_iterate
from brats_jax.train.gradient_metrics import make_gradient_metrics
from brats_jax.train.input import loader
from brats_jax.train.mean_losses import MeanLosses
from brats_jax.train.phases import Phase
from brats_jax.train.plan import TrainingPlan
from brats_jax.train.profiling import StepTimer, profile_steps
from brats_jax.train.recorder import Recorder, open_recorder
from brats_jax.train.resuming import restore_train_state
from brats_jax.train.state import TrainState
from brats_jax.train.utilisation import UtilisationMeter
from brats_jax.train.validation_loss import make_validation_loss


def run_training_loop(
    run: Run,
    plan: TrainingPlan,
    cases: Sequence[CachedCase],
    validation_cases: Sequence[CachedCase],
    *,
    profile: bool = False,
    on_saved: Callable[[], None] = lambda: None,
) -> bool:
    """Trains `plan` on `cases` from the latest checkpoint of `run`, if it has one.

    Args:
      validation_cases: For the validation loss, and for selecting the best checkpoint.
      profile: Whether to write a profiler trace of a few steps of each phase.
      on_saved: Called after each checkpoint is written.

    Returns:
      False if a signal interrupted the run, and True if it is complete or stopped early.
    """
    step_count, sampler = run.settings.train.steps, plan.build_sampler(cases)
    trace_directory = run.directory / "profile" if profile else None
    with contextlib.ExitStack() as stack:
        stop = StopSignal(stack.enter_context(handle_stop_signals()))
        state, step, pending_record = restore_train_state(run, plan)
        recorder = stack.enter_context(
            open_recorder(run, plan, validation_cases, stop, step, on_saved)
        )
        if pending_record:
            recorder.validate_and_log(state, pending_record)
        progress_bar = stack.enter_context(_make_progress_bar(step, step_count))
        for phase in plan.phases:
            steps = range(max(step, phase.steps.start), phase.steps.stop)
            if steps and not (stop.should_stop() or recorder.should_stop_early()):
                state, step = _train_phase(
                    state, phase, steps, sampler, recorder, progress_bar, trace_directory
                )
        return (step == step_count or recorder.should_stop_early()) and not stop.should_stop()


def _train_phase(
    state: TrainState,
    phase: Phase,
    steps: range,
    sampler: Sampler,
    recorder: Recorder,
    progress_bar: tqdm,
    trace_directory: Path | None,
) -> tuple[TrainState, int]:
    """Runs `steps` unless stopped. Returns the state, and the run's count of completed steps."""
    plan, device_count = recorder.plan, jax.device_count()
    train_step = plan.map_step(plan.build_step(phase, device_count), donate=True)
    objective = plan.build_objective(phase, device_count)
    measure_gradients = plan.map_step(
        make_gradient_metrics(objective, plan.optimizer, phase), donate=False
    )
    compute_validation_loss = (
        make_validation_loss(plan, phase, recorder.cases, train_step) if recorder.cases else None
    )
    initial_record = recorder.find_interrupted_record(steps.start, phase.name)
    losses = MeanLosses(platform.get_current().max_pending_steps, initial_record)
    timer, meter = StepTimer(steps.start), UtilisationMeter(plan, phase, state.variables)

    batches = loader.load_batches(sampler, phase, steps, plan.settings.augment)
    with contextlib.closing(batches):
        for step in profile_steps(steps, trace_directory):
            with timer.measure_input_wait():
                batch = next(batches)
            progress, completed = np.float32(phase.get_progress(step)), step + 1
            is_due = recorder.is_due(completed)
            gradient_metrics = {}
            if is_due and plan.settings.train.log_gradient_norms:
                gradient_metrics = measure_gradients(select_iterate(state), batch, progress)
            state, metrics = train_step(state, batch, progress)
            losses.add(metrics | gradient_metrics)
            progress_bar.update()

            is_stopping = recorder.stop.should_stop(at_sync_point=is_due or completed == steps.stop)
            if is_due or is_stopping:
                record = {"step": completed, "phase": phase.name, **losses.pop_record()}
                record |= timer.get_metrics(completed, phase.batch_size)
                record |= meter.get_metrics(record["samples_per_second"])
                if compute_validation_loss and recorder.is_validation_loss_due(completed):
                    record["validation_loss"] = compute_validation_loss(state, progress)
                if not recorder.record_step(state, record, stopping=is_stopping):
                    break
                timer = StepTimer(completed)
    return state, completed


def _make_progress_bar(step: int, step_count: int) -> tqdm:
    return tqdm(
        desc="Training",
        total=step_count,
        initial=step,
        unit="step",
        mininterval=1 if sys.stderr.isatty() else 10,
        disable=not distributed.is_primary() or step == step_count,
    )
