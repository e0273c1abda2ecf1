"""Scores a directory of label files, from any tool."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from brats_jax.data import label_mappings
from brats_jax.data.cases import Case
from brats_jax.data.parallel import CaseError, map_cases
from brats_jax.data.scans import Labels, read_ground_truth, read_labels
from brats_jax.errors import UserError
from brats_jax.evaluate.case_scores import score_case
from brats_jax.evaluate.custom_metrics import CustomMetric, MetricError, MetricSource, load_metrics
from brats_jax.evaluate.prediction_files import PredictionProvenance, find_predictions
from brats_jax.evaluate.report import finish_evaluation, prepare_output
from brats_jax.evaluate.summaries import Evaluation, EvaluationResult
from brats_jax.labels import Release
from brats_jax.reporting.case_selection import DEFAULT_IMAGES, ImageOptions
from brats_jax.reporting.caveats import ScoreRow
from brats_jax.scoring.scores import clear_ignored_voxels


class _ScoredFile(NamedTuple):
    rows: list[ScoreRow]
    error: str | None
    confusion: label_mappings.ConfusionCounts | None


def evaluate_files(
    predictions_directory: Path,
    cases: Sequence[Case],
    output_directory: Path | None,
    *,
    year: str | None = None,
    predictions_release: str | None = None,
    images: ImageOptions = DEFAULT_IMAGES,
    metrics: Sequence[MetricSource] = (),
    figures: bool = False,
    probability_scores: Mapping[str, Mapping[str, ScoreRow]] | None = None,
) -> EvaluationResult:
    """Returns the scores of the files in `predictions_directory`.

    A prediction that is missing or unreadable counts as a miss.

    Args:
      cases: The cases to score, each with a ground truth.
      output_directory: Gets the tables and the report. With None, nothing is written.
      year: The year of the rules. By default, each release's own.
      predictions_release: The files' label mapping. By default, that of the ground truth.
      images: Which cases the report has images of.
      metrics: The user's metrics, as functions or `file.py:function`.
      figures: Whether to write the report's charts as PDF and SVG too.
      probability_scores: By case id, `RegionProbabilities.compute_scores` of the predictions,
        if the caller has just made them.

    Raises:
      UserError: After writing the results, if any file could not be used.
    """
    mapping = label_mappings.get_label_mapping(predictions_release) if predictions_release else None
    custom_metrics = load_metrics(metrics, has_probabilities=False)
    provenance = PredictionProvenance(predictions_directory)  # It may be in `output_directory`.
    prepare_output(cases, output_directory, images)
    if mapping:
        for release in {case.release for case in cases}:
            release.get_value_lookup(mapping.scheme)  # Refuses an incompatible schema early.
    candidates = find_predictions(predictions_directory, cases)
    evaluation = Evaluation(year, predictions_directory, mapping, custom_metrics)

    def score_file(case: Case) -> _ScoredFile | MetricError:
        try:
            paths = candidates[case.id]
            return _score_file(case, paths, mapping or case.release, year, custom_metrics)
        except MetricError as error:  # `map_cases` would take it for a fault of the case.
            return error

    confusions = defaultdict(list)
    for case, result in map_cases(score_file, cases, "Scoring"):
        if isinstance(result, MetricError):
            raise result
        if isinstance(result, CaseError):
            evaluation.errors += result.lines
            evaluation.failed.append(case.id)
            continue
        if not result.rows:
            evaluation.unlabelled.append(case.id)
            continue
        further = (probability_scores or {}).get(case.id, {})
        evaluation.rows += [{**row, **further.get(row["region"], {})} for row in result.rows]
        if result.confusion is not None:
            confusions[mapping or case.release].append(result.confusion)
        if result.error:
            evaluation.errors.append(f"{case.id}: {result.error} (counted as a miss)")
            evaluation.failed.append(case.id)
            evaluation.unusable.append(case.id)
        elif candidates[case.id]:
            evaluation.predictions[case.id] = candidates[case.id][0]
        else:
            evaluation.missing.append(case.id)

    for assumed_mapping, counts in confusions.items():
        warning = label_mappings.suggest_label_mapping(np.sum(counts, axis=0), assumed_mapping)
        if warning and not mapping:
            raise UserError(
                f"{warning} Give that flag, or --release if the ground truths are misread. To "
                f"keep the current mapping, give --predictions_release={assumed_mapping.name}."
            )
        if warning:
            evaluation.notes.append(warning)
    stored = provenance.summary
    select = functools.partial(provenance.select_unmodified, paths=evaluation.predictions)
    evaluation.in_training = select([*stored.in_training_set, *stored.skipped])
    evaluation.perhaps_in_training = select(stored.perhaps_in_training_set)
    for case_id in select(stored.missing_sequences):
        evaluation.missing_sequences[case_id] = list(stored.missing_sequences[case_id])
    return finish_evaluation(evaluation, cases, output_directory, images, figures=figures)


def _score_file(
    case: Case,
    paths: Sequence[Path],
    mapping: Release,
    year: str | None,
    metrics: Sequence[CustomMetric],
) -> _ScoredFile:
    scan, labels, message, confusion = read_ground_truth(case), None, None, None
    ground_truth = scan.ground_truth
    assert ground_truth is not None
    is_checkable = label_mappings.is_checkable_mapping(mapping) and case.release.scheme.is_brats
    if len(paths) > 1:
        message = f"{paths[0]} and {paths[1]} are both its prediction"
    elif paths:
        try:
            labels = read_labels(paths[0], mapping, scan.grid)
        except UserError as error:
            message = str(error).replace("give --release", "give --predictions_release")

    def count_confusions(predicted: Labels, assumed: Release) -> label_mappings.ConfusionCounts:
        predicted = clear_ignored_voxels(predicted, ground_truth)
        return label_mappings.count_confusions(predicted, assumed, ground_truth, case.release)

    if is_checkable and labels is not None:
        confusion = count_confusions(labels, mapping)
    elif is_checkable and len(paths) == 1:
        # Label values that `mapping` lacks are the best evidence for another mapping.
        with contextlib.suppress(UserError):
            any_mapping = label_mappings.PERMISSIVE_MAPPING
            confusion = count_confusions(read_labels(paths[0], any_mapping, scan.grid), any_mapping)
    rows = score_case(
        case, labels, mapping.scheme, ground_truth, scan.grid, "predictions", year, metrics
    )
    return _ScoredFile(rows, message, confusion)
