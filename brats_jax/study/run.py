"""Runs a study's trials through the `train` and `evaluate` commands, and compares the results."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from brats_jax.compare.run import clear_comparison, compare_methods
from brats_jax.config.studies import Study
from brats_jax.errors import UserError, make_list_error
from brats_jax.runs import checkpoints
from brats_jax.runs.resuming import has_progress
from brats_jax.runtime.output_kinds import STUDY
from brats_jax.runtime.storage import write_json
from brats_jax.runtime.subprocesses import Worker, format_flags, partition_gpus, run_jobs
from brats_jax.study import curves
from brats_jax.study.device_selection import require_devices, select_devices
from brats_jax.study.identity import hash_weights
from brats_jax.study.trials import INITIAL_WEIGHTS_NAME, Trial, get_comparison_spec
from brats_jax.train.launch import LOG_NAME, train_in_subprocess

logger = logging.getLogger(__name__)


def run_study(
    study: Study,
    trials: Sequence[Trial],
    *,
    index: int | None = None,
    gpus_each: int | None = None,
    target_dice: float | None = None,
) -> None:
    """Runs those of `trials` that are not done, and writes `comparison/` in their workdir.

    A scaling study also writes `curve/`.

    Args:
      trials: From `plan_trials`.
      index: Run only this trial, and write no comparison.
      gpus_each: The number of GPUs for each trial; by default an equal number.
      target_dice: For a study whose axis is "batch". By default, one that most runs reach.

    Raises:
      UserError: After all other trials have run, if any failed.
    """
    if index is not None and not 0 <= index < len(trials):
        raise UserError(f"--cell must be from 0 to {len(trials) - 1}; got {index}.")
    workdir = trials[0].workdir
    if not all(trial.is_done for trial in trials):
        clear_comparison(workdir / "comparison")
        curves.clear_curves(workdir / "curve")
    _write_description(study, trials)

    pending = []
    for trial in trials if index is None else [trials[index]]:
        if trial.is_done:
            logger.info("%s: done already", trial.name)
        else:
            pending.append(trial)
    require_devices(max((trial.device_count for trial in pending), default=0))
    failures = _run_in_parallel(_train_and_evaluate, pending, gpus_each)
    if index is None:
        if legacy_trials := _select_for_rescoring(trials):
            logger.info("Scoring the trials of an earlier release again, to match the others.")
            try:
                failures += _run_in_parallel(_evaluate_trial, legacy_trials, gpus_each)
            finally:
                _write_description(study, trials)
        _compare_methods(study, trials)
        if study.axis:
            logger.info("%s", curves.write_curves(study, trials, workdir / "curve", target_dice))
    if failures:
        raise make_list_error(
            f"{len(failures)} trials failed. The same command retries them.", failures
        )


def _run_in_parallel(
    function: Callable[[Trial, Worker], str | None], trials: Sequence[Trial], gpus_each: int | None
) -> list[str]:
    """Calls `function` on the runs, then on the ensembles. Returns a line for each failure."""
    failures = {}

    def run_trial(number: int, trial: Trial, worker: Worker) -> None:
        title = f"[{number}/{len(trials)}] {trial.name}"
        logger.info("%s: started%s", title, worker.gpu_suffix)
        if failure := function(trial, worker):
            failures[number] = f"{trial.name}: {failure}"
        if not worker.stop.is_set():
            logger.info("%s: %s", title, f"failed. {failure}" if failure else "done")

    for is_ensemble in (False, True):
        jobs = [
            functools.partial(run_trial, number, trial)
            for number, trial in enumerate(trials, start=1)
            if bool(trial.members) == is_ensemble
        ]
        is_exclusive = any(trial.device_count for trial in trials)
        run_jobs(jobs, [None] if is_exclusive else partition_gpus(len(jobs), gpus_each))
    return [failures[number] for number in sorted(failures)]


def _train_and_evaluate(trial: Trial, worker: Worker) -> str | None:
    """Returns the cause of a failure, or None."""
    if unfinished := [member.name for member in trial.members if not member.is_done]:
        return f"Its members are not finished: {', '.join(unfinished)}"
    if trial.settings:
        init_from = trial.settings.train.init_from
        if trial.has_stale_initial_weights:
            return (
                f"The weights of train.init_from, {init_from}, have changed since it started. "
                f"Delete {trial.directory} to train it again, or choose another --workdir."
            )
        if init_from and not has_progress(trial.directory):
            _write_output(trial.directory / INITIAL_WEIGHTS_NAME, hash_weights(init_from))
        sources = trial.data.sources
        if trial.settings.data.fold is not None:  # So --val_data is a true test set.
            sources = sources._replace(val_data=None)
        worker = select_devices(worker, trial.device_count)
        if failure := train_in_subprocess(
            worker, trial.settings, sources, trial.directory, trial.config_source
        ):
            return failure
    if trial.is_scored:
        return _evaluate_trial(trial, worker)
    _write_output(trial.directory / "done.json", trial.identity)
    return None


def _evaluate_trial(trial: Trial, worker: Worker) -> str | None:
    """Returns the cause of a failure, or None."""
    data, val_data, release, trust_names = trial.data.sources
    plugins = [name for s in trial.runs.values() for name in (s.model.name, *s.targets.values())]
    flags = [
        *(f"--run={directory}" for directory in trial.runs),
        *(f"--model={name}" for name in plugins if ":" in name),
        *(f"--metric={source}" for source in trial.spec.metric_sources),
        *format_flags(data=val_data or data, release=release, trust_names=trust_names),
        *format_flags(held_out=not val_data, output=trial.directory / "evaluation"),
    ]
    trial.directory.mkdir(parents=True, exist_ok=True)
    # Otherwise the new scores would be stored under the previous identity until this returns.
    STUDY.clear_paths([trial.directory / "done.json"])
    if failure := worker.run_command("evaluate", flags, trial.directory / LOG_NAME):
        return failure
    _write_output(trial.directory / "done.json", trial.identity)
    return None


def _select_for_rescoring(trials: Sequence[Trial]) -> list[Trial]:
    """Release 0.1.0 post-processed differently, so its scores are not compared with later ones."""
    if all(trial.is_legacy for trial in trials if trial.is_done):
        return []
    return [
        trial
        for trial in trials
        if trial.is_legacy
        and all(
            checkpoints.read_best_info(run) or checkpoints.get_latest_step(run)
            for run in trial.runs
        )
    ]


def _compare_methods(study: Study, trials: Sequence[Trial]) -> None:
    if finished_methods := {trial.method for trial in trials if trial.is_scored and trial.is_done}:
        spec, workdir = get_comparison_spec(study), trials[0].workdir
        if isinstance(spec.baseline, str) and spec.baseline not in finished_methods:
            spec = dataclasses.replace(spec, baseline=None, primary=None)
        logger.info("%s", compare_methods([workdir], workdir / "comparison", spec))


def _write_description(study: Study, trials: Sequence[Trial]) -> None:
    """Writes `study.json` for `compare`. Folds that share a test set are separate replicates."""
    methods: dict[str, dict[Any, dict[str, str | None]]] = {}
    for trial in trials:
        replicate = trial.seed, trial.fold if trial.data.val_cases else None
        identity = trial.legacy_identity if trial.is_legacy else trial.identity
        methods.setdefault(trial.method, {}).setdefault(replicate, {})[trial.name] = identity
    description = {
        "cells": {method: list(replicates.values()) for method, replicates in methods.items()},
        "published": study.published,
        "question": dataclasses.asdict(get_comparison_spec(study)),
    }
    _write_output(trials[0].workdir / "study.json", description)


def _write_output(path: Path, value: object) -> None:
    with STUDY.write_file(path) as temporary_path:
        write_json(temporary_path, value)
