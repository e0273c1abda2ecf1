"""Trains one run per fold, and scores every case with the run that held it out."""

import dataclasses
import functools
import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from brats_jax.config.data_settings import expand_spacing
from brats_jax.config.loading import apply_overrides
from brats_jax.config.schema import dump_section
from brats_jax.config.settings import Settings
from brats_jax.crossval.fold_table import TABLE_NAME, make_fold_table
from brats_jax.data.cases import Case
from brats_jax.data.grids import find_bounding_box
from brats_jax.data.layouts.discovery import find_cases, select_labelled_cases
from brats_jax.data.scans import Labels
from brats_jax.data.splits import split_by_patient
from brats_jax.errors import UserError, make_list_error
from brats_jax.evaluate.case_scores import score_case
from brats_jax.evaluate.files import evaluate_files
from brats_jax.evaluate.probabilities import RegionProbabilities
from brats_jax.inference import threshold_fitting
from brats_jax.inference.ensemble import Ensemble
from brats_jax.inference.prediction import Prediction
from brats_jax.planning.adaptation import adapt_to_data
from brats_jax.planning.fingerprint import Fingerprint
from brats_jax.predict.outputs import PredictionWriter
from brats_jax.predict.run import map_predictions, read_inputs, save_prediction
from brats_jax.predict.segmentation import CaseInput
from brats_jax.runs.config_source import ConfigSource
from brats_jax.runs.directory import read_settings
from brats_jax.runs.folds import RESULT_NAME, get_fold_directory
from brats_jax.runs.resuming import find_earlier_values, has_progress, restore_earlier_values
from brats_jax.runtime import startup
from brats_jax.runtime.output_kinds import CROSS_VALIDATION
from brats_jax.runtime.storage import write_json
from brats_jax.runtime.subprocesses import Worker, partition_gpus, run_jobs
from brats_jax.scoring.rules import get_ranked_metric
from brats_jax.train.launch import LOG_NAME, DataSources, train_in_subprocess
from brats_jax.train.parents import open_parent

logger = logging.getLogger(__name__)

_OUTPUT_NAMES = (RESULT_NAME, *(f"{TABLE_NAME}.{suffix}" for suffix in ("csv", "md", "tex")))


def cross_validate(
    settings: Settings,
    sources: DataSources,
    workdir: Path,
    *,
    config_source: ConfigSource | None = None,
    gpus_each: int | None = None,
) -> None:
    """Trains or resumes every fold in `workdir`, scores them, and fits the post-processing.

    Args:
      config_source: What `settings` were resolved from. A fold that an earlier release began keeps
        that release's values for the keys that were not overridden.
      gpus_each: The number of GPUs per fold. By default they are divided equally.
    """
    if config_source and "data.fold" in config_source.overrides:
        raise UserError(
            f"crossval trains every fold, so data.fold cannot be set; got {settings.data.fold!r}. "
            "data.folds sets their number."
        )
    workdir, fold_count = workdir.resolve(), settings.data.folds
    if (workdir / "config.json").exists():
        raise UserError(f"{workdir} holds a single run. Choose another --workdir.")
    CROSS_VALIDATION.claim_paths(workdir / name for name in _OUTPUT_NAMES)
    assert sources.data
    cases = find_cases(sources.data, sources.release, trust_names=sources.trust_names)
    cases = select_labelled_cases(cases, sources.data)
    held_out = [split_by_patient(cases, fold, fold_count)[1] for fold in range(fold_count)]
    if config_source:
        reference = _find_reference_settings(settings, workdir)
        settings = adapt_to_data(settings, config_source, Fingerprint(cases), reference)
    train_folds(settings, sources, workdir, config_source, gpus_each)
    startup.configure_jax()  # Only now, as the child processes needed the devices.
    _score_folds(settings, cases, held_out, workdir)


def train_folds(
    settings: Settings,
    sources: DataSources,
    workdir: Path,
    config_source: ConfigSource | None = None,
    gpus_each: int | None = None,
) -> None:
    """Trains each fold in a child process. The parameters are those of `cross_validate`."""
    fold_count = settings.data.folds
    configs = resolve_fold_configs(settings, config_source or ConfigSource(), workdir)

    def train_fold(fold: int, worker: Worker) -> None:
        directory = get_fold_directory(workdir, fold)
        log_path = directory / LOG_NAME
        logger.info(
            f"Training fold {fold + 1} of {fold_count}{worker.gpu_suffix}. Its log is {log_path}"
        )
        fold_settings, fold_source = configs[fold]
        if failure := train_in_subprocess(worker, fold_settings, sources, directory, fold_source):
            raise UserError(failure)

    jobs = [functools.partial(train_fold, fold) for fold in range(fold_count)]
    run_jobs(jobs, partition_gpus(fold_count, gpus_each))


def resolve_fold_configs(
    settings: Settings, source: ConfigSource, workdir: Path
) -> list[tuple[Settings, ConfigSource]]:
    """Returns each fold's settings and their source.

    If an earlier release began a fold in `workdir`, the folds not yet begun get its recipe too.
    """
    requests = []
    for fold in range(settings.data.folds):
        fold_settings = apply_overrides(settings, {"data.fold": fold})
        overrides = {**source.overrides, "data.fold": fold}
        fold_source = dataclasses.replace(source, overrides=overrides)
        directory = get_fold_directory(workdir, fold)
        revised = find_earlier_values(directory, fold_settings, overrides, fold_source)
        requests.append((fold_settings, fold_source, revised))
    shared = next((revised for *_, revised in requests if revised), {})
    return [
        (restore_earlier_values(fold_settings, revised or shared), fold_source)
        for fold_settings, fold_source, revised in requests
    ]


def _find_reference_settings(settings: Settings, workdir: Path) -> Settings | None:
    """Returns the settings of a fold that has begun in `workdir`, or else of `train.init_from`."""
    for fold in range(settings.data.folds):
        if has_progress(directory := get_fold_directory(workdir, fold)):
            return read_settings(directory / "config.json")
    train = settings.train
    return open_parent(train.init_from, train.init_member).settings if train.init_from else None


def _score_folds(
    settings: Settings, cases: Sequence[Case], held_out: Sequence[Sequence[Case]], workdir: Path
) -> None:
    CROSS_VALIDATION.clear_paths(workdir / name for name in _OUTPUT_NAMES)
    outputs = PredictionWriter(workdir / "predictions")
    gains_by_patient, probability_scores, errors = defaultdict(list), {}, list[str]()
    for fold, fold_cases in enumerate(held_out):
        ensemble = Ensemble([get_fold_directory(workdir, fold)], models=settings.plugin_references)
        outputs.claim_paths(fold_cases, ensemble.schema)
        outputs.mark_stale(fold_cases, ensemble.schema)
        inputs = read_inputs(fold_cases, ensemble, errors, with_ground_truth=True)
        finish_case = functools.partial(_save_and_measure_gains, ensemble, outputs)
        for case, scores, gains in map_predictions(ensemble, inputs, finish_case):
            probability_scores[case.id] = scores
            gains_by_patient[case.patient].append(gains)
    if errors:
        raise make_list_error("Some cases could not be scored:", errors)

    evaluate_files(
        outputs.directory, cases, workdir / "evaluation", probability_scores=probability_scores
    )
    table = make_fold_table(workdir / "evaluation", held_out)
    table.write_files(workdir, TABLE_NAME, CROSS_VALIDATION)
    thresholds = threshold_fitting.fit_thresholds(
        gains_by_patient, ensemble.schema, settings.predict.component_filter
    )
    with CROSS_VALIDATION.write_file(workdir / RESULT_NAME) as temporary_path:
        write_json(temporary_path, {"folds": len(held_out), "specks": dump_section(thresholds)})
    if thresholds == settings.predict.component_filter:
        outcome = "is unchanged, as no candidate is significantly better"
    else:
        outcome = f"is now {dump_section(thresholds)}; the scores above are from before that"
    logger.info(
        f"\n{table.format_text()}\n\nOn {len(gains_by_patient)} patients, "
        f"the post-processing {outcome}.\n"
        f"--run={workdir} is the ensemble of the {len(held_out)} folds."
    )


def _save_and_measure_gains(
    ensemble: Ensemble, outputs: PredictionWriter, case_input: CaseInput, prediction: Prediction
) -> tuple[Case, Any, list[float]]:
    """Writes `prediction`. Returns its case, its calibration and each candidate's gain in score."""
    save_prediction(ensemble, outputs, case_input, prediction)
    case, transform, raw_labels = case_input.case, case_input.transform, prediction.fetch_labels()
    box = find_bounding_box(raw_labels)

    def score_labels(cropped_labels: Labels) -> float:
        labels = raw_labels.copy()
        labels[box] = cropped_labels
        labels = transform.restore_labels(labels)
        rows = score_case(
            case, labels, ensemble.schema, case_input.ground_truth, transform.grid, "", None
        )
        return statistics.fmean([row[get_ranked_metric(case.release)] for row in rows] or [0])

    probability_scores = RegionProbabilities(case_input, prediction, None).compute_scores()
    return (
        case,
        probability_scores,
        threshold_fitting.compute_gains(
            raw_labels[box],
            lambda region: prediction.fetch_probability(region)[box],
            ensemble.schema,
            math.prod(expand_spacing(ensemble.spacing)),
            score_labels,
            ensemble.component_thresholds,
        ),
    )
