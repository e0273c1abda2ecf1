"""Expands a study's arms, seeds and folds into trials, and resolves their settings."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from brats_jax.compare.spec import ComparisonSpec
from brats_jax.config.loading import apply_overrides, load_settings, split_preset
from brats_jax.config.settings import Settings
from brats_jax.config.studies import Study
from brats_jax.data.cases import Case
from brats_jax.data.layouts.discovery import find_cases, select_labelled_cases
from brats_jax.data.leakage import refuse_shared_patients
from brats_jax.data.splits import split_by_patient
from brats_jax.errors import UserError, make_unknown_name_error
from brats_jax.evaluate.custom_metrics import load_metrics
from brats_jax.planning.adaptation import describe_changes, find_changes
from brats_jax.planning.fingerprint import Fingerprint
from brats_jax.runs.config_source import create_config_source
from brats_jax.runs.directory import open_run, read_settings
from brats_jax.runs.resuming import (
    find_earlier_values,
    has_progress,
    restore_earlier_values,
    share_earlier_values,
)
from brats_jax.scoring.rules import get_ranked_regions
from brats_jax.study.identity import StudyData
from brats_jax.study.trials import Trial, get_comparison_spec
from brats_jax.train.launch import DataSources

logger = logging.getLogger(__name__)


def plan_trials(
    study: Study, preset: str, overrides: Mapping[str, Any], sources: DataSources, workdir: Path
) -> list[Trial]:
    """Returns the trials of `study`: the runs, then the ensembles. Writes nothing in `workdir`.

    Args:
      preset: For the arms whose config names none.
      overrides: Values by dotted config key, for every arm.
    """
    workdir, data = Path(_make_absolute(workdir)), _load_data(sources)
    spec = get_comparison_spec(study)
    _validate_spec(spec, study, data.val_cases or data.cases)
    create_trial = functools.partial(
        Trial, workdir=workdir, data=data, is_scored=study.axis != "devices", spec=spec
    )
    folds: Sequence[int | None] = study.folds or [None]

    runs = []
    for seed, fold, (name, arm) in itertools.product(study.seeds, folds, study.arms.items()):
        arm_overrides = {**arm.overrides, **overrides}
        if study.axis:  # Its arms are derived from the config with `overrides`.
            arm_overrides = {**overrides, **arm.overrides}
        if reserved_keys := arm_overrides.keys() & {"seed", "data.fold"}:
            raise UserError(
                f"The study sets {min(reserved_keys)} for each trial, so the arm {name} cannot "
                "override it. Change the study's seeds or folds."
            )
        trial_overrides = arm_overrides | {
            "seed": seed,
            "data.fold": "all" if study.axis == "devices" else fold,
        }
        settings = load_settings(arm.config, trial_overrides, preset)
        source = create_config_source(*split_preset(arm.config, preset), trial_overrides)
        runs.append(
            create_trial(
                name,
                seed,
                fold,
                settings=settings,
                config_source=source,
                device_count=arm.device_count,
            )
        )
    runs = _adapt_runs(_apply_stored_recipe(runs), Fingerprint(data.cases))

    ensembles, scored_folds = [], [None] if sources.val_data else folds
    for name, arms in study.ensembles.items():
        if len(arms) == 1 and not sources.val_data:
            logger.info("Leaving out %s: an ensemble of folds needs --val_data to score.", name)
            continue
        for seed, fold in itertools.product(study.seeds, scored_folds):
            members = [run for run in runs if run.method in arms and run.seed == seed]
            members = [run for run in members if fold in (None, run.fold)]
            ensembles.append(create_trial(name, seed, fold, members=members))
    return runs + ensembles


def count_training_cases(sources: DataSources, fold_count: int) -> int:
    """Returns how many cases a run trains on, if `sources.val_data` or else fold 0 validates."""
    data = _load_data(sources)
    return len(data.cases if data.val_cases else split_by_patient(data.cases, 0, fold_count)[0])


def _validate_spec(spec: ComparisonSpec, study: Study, scored_cases: Sequence[Case]) -> None:
    """Refuses an unknown region, metric or displayed name before any training."""
    spec.validate_region({r for case in scored_cases for r in get_ranked_regions(case.release)})
    load_metrics(spec.metric_sources)
    names = [*study.arms, *study.ensembles, *spec.all_metrics]
    if unknown_names := spec.display_names.keys() - names:
        raise make_unknown_name_error("arm or metric in display_names:", min(unknown_names), names)


def _load_data(sources: DataSources) -> StudyData:
    def load_cases(source: str) -> list[Case]:
        return select_labelled_cases(
            find_cases(source, sources.release, trust_names=sources.trust_names), source
        )

    assert sources.data
    data = _make_absolute(sources.data)
    val_data = sources.val_data and _make_absolute(sources.val_data)
    sources = sources._replace(data=data, val_data=val_data)
    cases, val_cases = load_cases(data), load_cases(val_data) if val_data else []
    refuse_shared_patients(cases, val_cases)
    return StudyData(sources, cases, val_cases)


def _make_absolute(path: str | Path) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _apply_stored_recipe(runs: list[Trial]) -> list[Trial]:
    """If a shipped config has changed since the study began, every run keeps the stored values.

    Otherwise the arms would differ in more than the study declares.
    """
    revisions = {
        run.name: find_earlier_values(
            run.directory, run.settings, run.config_source.overrides, run.config_source
        )
        for run in runs
        if run.settings
    }
    all_revisions = {key: pair for values in revisions.values() for key, pair in values.items()}
    if all_revisions and not all(revisions.values()):
        logger.info("An earlier release began this study, so its other trials get that recipe.")

    def restore_values(run: Trial) -> Trial:
        assert run.settings
        if own := revisions[run.name]:
            settings = restore_earlier_values(run.settings, own)
        else:
            settings = share_earlier_values(
                run.settings, all_revisions, run.config_source.overrides
            )
        return dataclasses.replace(run, settings=settings)

    return [restore_values(run) for run in runs]


def _adapt_runs(runs: list[Trial], fingerprint: Fingerprint) -> list[Trial]:
    """Fits each arm's default geometry to the data. An arm that has begun keeps its own."""
    if fingerprint.is_brats_release:
        return runs
    arms = {run.method: run for run in runs}
    stored = {
        run.method: read_settings(run.directory / "config.json")
        for run in runs
        if has_progress(run.directory)
    }

    def find_arm_changes(arm: str, reference: Settings | None) -> dict[str, Any]:
        settings = arms[arm].settings
        assert settings
        if not reference and settings.train.init_from:
            with contextlib.suppress(UserError):  # The trial reports a missing run.
                reference = open_run(settings.train.init_from).settings
        return find_changes(settings, arms[arm].config_source, fingerprint, reference)

    changes = {arm: find_arm_changes(arm, stored.get(arm)) for arm in arms}
    new_arms = [arm for arm in arms if arm not in stored and changes[arm]]
    if new_arms and any(not changes[arm] and find_arm_changes(arm, None) for arm in stored):
        return runs  # The study began before defaults followed the data, so no arm's do.
    for message in dict.fromkeys(describe_changes(changes[arm]) for arm in new_arms):
        logger.info(message)
    return [
        dataclasses.replace(run, settings=apply_overrides(run.settings, changes[run.method]))
        for run in runs
        if run.settings
    ]
