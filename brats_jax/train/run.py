"""Sets a run up, trains it and reports on it."""

import contextlib
import dataclasses
import logging
import shlex
from pathlib import Path

import jax
import numpy as np

from brats_jax.config.loading import apply_overrides
from brats_jax.config.settings import Settings
from brats_jax.data.cache import CachedCase
from brats_jax.data.phantoms import write_default_phantoms
from brats_jax.data.pseudonyms import hash_patient, pseudonymise_case_id
from brats_jax.errors import StopRequestedError
from brats_jax.runs import checkpoints, resuming
from brats_jax.runs.directory import (
    Run,
    lock_run_directory,
    open_run,
)
from brats_jax.runs.workdirs import Workdir, open_workdir
from brats_jax.runtime import distributed
from brats_jax.train import loop, parents
from brats_jax.train.dataset import Dataset, cache_dataset, plan_dataset
from brats_jax.train.launch import DataSources
from brats_jax.train.memory import explain_memory_errors
from brats_jax.train.padding import describe_padding
from brats_jax.train.patch_images import build_patches_section
from brats_jax.train.plan import make_plan
from brats_jax.train.report import keep_report_current
from brats_jax.train.result import TrainResult, read_result
from brats_jax.train.resuming import open_initial_model
from brats_jax.train.run_config import RunConfig, broadcast_settings
from brats_jax.train.step_timing import estimate_step_count

logger = logging.getLogger(__name__)


def train_model(
    config: RunConfig,
    workdir: Path | str | None = None,
    *,
    data: str | None = None,
    val_data: str | None = None,
    release: str | None = None,
    trust_names: bool = False,
    profile: bool = False,
    minutes: float | None = None,
    step_limits: tuple[int, int] = (1, 2**31 - 1),
    pictures: bool = False,
) -> TrainResult:
    """Trains or continues the run in `workdir`, and returns its location, metrics and scores.

    `config` comes from `resolve_config`, or is `RunConfig(settings)`. `step_limits` are the
    minimum and maximum step count that `minutes` may give. The other parameters are the flags of
    `brats-jax train` with the same names.

    Raises:
      StopRequestedError: If a signal stopped the run. The same call continues it.
    """
    with open_workdir(workdir or Path("runs", config.name)) as opened:
        directory = opened.directory
        # Only process 0 reads runs, as it alone has a bucket's local copy.
        is_resumed = distributed.broadcast_json(resuming.has_progress(directory))
        stored = open_run(directory) if is_resumed and distributed.is_primary() else None
        settings = _resolve_settings(config, stored, keep_steps=bool(minutes))
        # Only process 0 reads the parent too, until the run has a state of its own.
        is_starting = distributed.is_primary() and not checkpoints.get_latest_step(directory)
        parent = open_initial_model(settings) if is_starting else None
        sources = DataSources(data, val_data, release, trust_names)
        plan, cases = plan_dataset(
            dataclasses.replace(config, settings=settings), sources, stored, parent
        )

        with lock_run_directory(directory), contextlib.ExitStack() as stack:
            dataset = cache_dataset(plan, cases, stored, parent)
            stack.enter_context(explain_memory_errors(plan, dataset.train))
            if val_data and not is_resumed:
                dataset.refuse_copied_cases()
            if minutes and not is_resumed:
                dataset = _fit_steps_to_minutes(dataset, minutes, step_limits)
            run = dataset.create_run(directory, stored.source if stored else config.source)
            fix = "Give each the same --data and --val_data."
            distributed.require_same("data", run.fingerprint, fix)
            if parent:
                run = dataclasses.replace(run, **parents.get_lineage(parent))
            elif stored:
                run = dataclasses.replace(run, inherited=stored.inherited, unlisted=stored.unlisted)
            _train_run(run, dataset, opened, profile, pictures)
        _log_result(run, opened.name, is_generated=not data)
        return read_result(directory, opened.name)


def _resolve_settings(config: RunConfig, stored: Run | None, *, keep_steps: bool) -> Settings:
    """Returns process 0's settings, with the values that the `stored` run must keep."""
    settings = config.settings
    if stored and not config.is_exact:
        overrides = config.source.overrides
        if revised := resuming.find_earlier_values(
            stored.directory, settings, overrides, config.source
        ):
            logger.info(f"An earlier release began this run, so it keeps its {', '.join(revised)}.")
            settings = resuming.restore_earlier_values(settings, revised)
    if stored and keep_steps:
        settings = apply_overrides(settings, {"train.steps": stored.settings.train.steps})
        logger.info(f"The run has begun, so it keeps its {settings.train.steps} steps.")
    return broadcast_settings(settings)


def _fit_steps_to_minutes(dataset: Dataset, minutes: float, limits: tuple[int, int]) -> Dataset:
    steps = int(np.clip(estimate_step_count(minutes, dataset.plan, dataset.train), *limits))
    logger.info(f"For {minutes:g} minutes of training, the run has {steps} steps.")
    settings = apply_overrides(dataset.plan.settings, {"train.steps": steps})
    return dataclasses.replace(dataset, plan=make_plan(settings, dataset.schema))


def _train_run(run: Run, dataset: Dataset, workdir: Workdir, profile: bool, pictures: bool) -> None:
    # From here on no name is known, so none can reach a checkpoint, a report or a log.
    training, validation = (
        [*map(_pseudonymise_case, cases)] for cases in (dataset.train, dataset.validation)
    )
    plan, sections = dataset.plan, []
    if distributed.is_primary():
        resuming.initialise_run_directory(run)
        sections = [build_patches_section(run, plan, training)] if pictures else []
    logger.info(
        f"Training on {len(training)} cases and validating on {len(validation)}, "
        f"on {jax.device_count()} {jax.devices()[0].device_kind} devices."
    )
    if notice := describe_padding(plan.phases, jax.device_count()):
        logger.info(notice)
    with keep_report_current(run, sections):
        is_finished = loop.run_training_loop(
            run, plan, training, validation, profile=profile, on_saved=workdir.upload_changes
        )
    workdir.upload_changes()
    if not is_finished:
        raise StopRequestedError(f"Stopped and saved in {workdir.name}.")


def _pseudonymise_case(case: CachedCase) -> CachedCase:
    case_id, patient = pseudonymise_case_id(case.id), hash_patient(case.patient)
    return dataclasses.replace(case, id=case_id, patient=patient)


def _log_result(run: Run, location: str, *, is_generated: bool) -> None:
    if 0 < (step := checkpoints.get_latest_step(run.directory)) < run.settings.train.steps:
        logger.info(f"Stopped early at step {step}: the validation Dice had ceased to improve.")
    if best := checkpoints.read_best_info(run.directory):
        dice = ", ".join(f"{region} {value:.3f}" for region, value in best["dice"].items())
        subject = "generated phantoms" if is_generated else "the validation cases"
        logger.info(f"Dice on {subject} at step {best['step']}: {dice}; mean {best['score']:.3f}")
        if "lesion_dice" in best:
            raw, processed = best["lesion_dice"], best["cleaned_lesion_dice"]
            logger.info(f"Lesion-wise Dice: {raw:.3f}, and {processed:.3f} after post-processing")
    data = shlex.quote(str(write_default_phantoms())) if is_generated else "DIR"
    logger.info(
        f"Next: brats-jax predict --run={shlex.quote(location)} --data={data} --output=predictions"
    )
    logger.info(f"The run and its report.html are in {location}")
