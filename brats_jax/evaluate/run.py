"""Scores runs and their ensemble, as each case is predicted."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from brats_jax.data.cases import Case
from brats_jax.data.leakage import TrainingSet
from brats_jax.data.parallel import CaseError
from brats_jax.data.scans import Labels, read_ground_truth
from brats_jax.errors import UserError, make_list_error
from brats_jax.evaluate.case_scores import score_case
from brats_jax.evaluate.custom_metrics import CustomMetric, MetricSource, load_metrics
from brats_jax.evaluate.probabilities import RegionProbabilities
from brats_jax.evaluate.report import finish_evaluation, prepare_output
from brats_jax.evaluate.results import PREDICTIONS_NAME, ModelRecord
from brats_jax.evaluate.summaries import Evaluation, EvaluationResult
from brats_jax.inference.ensemble import Ensemble
from brats_jax.inference.prediction import Prediction
from brats_jax.planning.counting import measure_model
from brats_jax.predict.outputs import PredictionWriter
from brats_jax.predict.run import map_predictions, read_inputs
from brats_jax.predict.segmentation import CaseInput, segment_case
from brats_jax.reporting.case_selection import DEFAULT_IMAGES, ImageOptions
from brats_jax.reporting.caveats import ScoreRow
from brats_jax.runtime import distributed
from brats_jax.scoring.calibration import MISS_SCORES


def evaluate_runs(
    ensemble: Ensemble,
    cases: Sequence[Case],
    output_directory: Path | None,
    *,
    year: str | None = None,
    held_out: bool = False,
    images: ImageOptions = DEFAULT_IMAGES,
    metrics: Sequence[MetricSource] = (),
    figures: bool = False,
) -> EvaluationResult:
    """Returns the scores of each member of `ensemble`, their mean, and that after post-processing.

    `output_directory` gets the predictions too. `held_out` skips the patients that a member trained
    on. The other parameters and the errors are those of `evaluate_files`.
    """
    custom_metrics = load_metrics(metrics)
    cases = [case.match_sequences(ensemble.schema.sequences) for case in cases]
    prepare_output(cases, output_directory, images)
    exports = ", ".join(run.name for run in ensemble.members if run.has_unlisted_cases)
    if exports and held_out:
        raise UserError(
            f"--held_out needs all training patients, and {exports} is an export or was "
            "fine-tuned from one, which names none. Leave the flag out and name only unseen cases."
        )
    training = TrainingSet([case for run in ensemble.members for case in run.trained_on or ()])
    selected = [case for case in cases if not (held_out and training.has_patient_name(case))]
    outputs = PredictionWriter(output_directory / PREDICTIONS_NAME) if output_directory else None
    if outputs:
        outputs.claim_paths(cases, ensemble.schema)
        outputs.mark_stale(cases, ensemble.schema)
    errors: list[str] = []
    ids_with_training_images = []

    def generate_inputs() -> Iterator[CaseInput]:
        for data in read_inputs(selected, ensemble, errors, with_ground_truth=True):
            is_training_image = data.image_digest in training.images
            if is_training_image:
                ids_with_training_images.append(data.case.id)
            if not (is_training_image and held_out):
                yield data

    methods = " or ".join(
        sorted({ensemble.select_postprocessing(case.tumour_type) for case in cases})
    )
    score = functools.partial(
        _score_ensemble,
        ensemble,
        outputs,
        year=year,
        postprocessing=methods,
        metrics=custom_metrics,
    )
    case_rows = map_predictions(
        ensemble, generate_inputs(), score, each_member=len(ensemble.members) > 1
    )
    rows = distributed.gather_json([row for group in case_rows for row in group])
    evaluation = Evaluation(
        year,
        outputs.directory if outputs else None,
        metrics=custom_metrics,
        model=_measure_ensemble(ensemble),
        errors=distributed.gather_json(errors),
    )

    if exports:
        evaluation.perhaps_in_training = {case.id for case in cases}
    leaked = training.find_leaks(cases, set(distributed.gather_json(ids_with_training_images)))
    if collisions := training.find_number_collisions(cases, leaked):
        evaluation.notes.append(
            f"{len(collisions)} cases share only a number with a training patient and have other "
            f"images, so they count as unseen: {', '.join(collisions)}"
        )
    if held_out:
        cases, evaluation.skipped = _select_held_out(cases, leaked), leaked
    else:
        evaluation.in_training = set(leaked)
    evaluation.rows = [row for row in rows if row["case"] not in evaluation.skipped]

    scored_ids = {row["case"] for row in evaluation.rows}
    for case in cases:
        if case.id in scored_ids:
            if outputs:
                evaluation.predictions[case.id] = outputs.get_labels_path(case)
            if missing := [name for name in ensemble.schema.sequences if name not in case.images]:
                evaluation.missing_sequences[case.id] = missing
    _add_misses(evaluation, [case for case in cases if case.id not in scored_ids])
    return finish_evaluation(evaluation, cases, output_directory, images, figures=figures)


def _measure_ensemble(ensemble: Ensemble) -> ModelRecord:
    """Returns the sums over the members. Those with one architecture share a trace."""
    patches = [tuple(member.settings.data.patch) for member in ensemble.members]
    counts = Counter(zip(ensemble.networks, patches, strict=True))
    sizes = [(measure_model(*key), count) for key, count in counts.items()]
    return ModelRecord(
        sum(size.parameter_count * count for size, count in sizes),
        sum(size.forward_flops * count for size, count in sizes),
        patches[0],
    )


def _select_held_out(cases: Sequence[Case], leaked: Mapping[str, str]) -> list[Case]:
    unseen = [case for case in cases if case.id not in leaked]
    if not unseen:
        raise make_list_error(
            "The runs trained on all these patients, so --held_out leaves none. Name other --data.",
            [f"{case_id}: {reason}" for case_id, reason in leaked.items()],
        )
    return unseen


def _add_misses(evaluation: Evaluation, unpredicted: Sequence[Case]) -> None:
    """Omitting these cases would raise the mean. Only one without a valid ground truth is."""
    sources = dict.fromkeys(row["source"] for row in evaluation.rows)
    for case in unpredicted:
        with contextlib.suppress(CaseError):
            scan, schema = read_ground_truth(case), case.release.scheme
            rows = score_case(
                case,
                None,
                schema,
                scan.ground_truth,
                scan.grid,
                "",
                evaluation.year,
                evaluation.metrics,
            )
            if not rows:
                evaluation.unlabelled.append(case.id)
                continue
            evaluation.rows += [
                {**row, **MISS_SCORES, "source": s} for s in sources for row in rows
            ]
            evaluation.missing.append(case.id)
        evaluation.failed.append(case.id)


def _score_ensemble(
    ensemble: Ensemble,
    outputs: PredictionWriter | None,
    data: CaseInput,
    prediction: Prediction,
    *,
    year: str | None,
    postprocessing: str,
    metrics: Sequence[CustomMetric],
) -> list[ScoreRow]:
    """Returns the rows of each source. Only the last has `metrics`, calibration and agreement."""
    is_single, restore = len(ensemble.members) == 1, data.transform.restore_labels
    result = segment_case(ensemble, data, prediction)
    if outputs:
        outputs.write_case(result)

    name = ensemble.names[0] if is_single else "ensemble"
    earlier_sources: list[tuple[str, Labels]] = []
    if not is_single:
        earlier_sources += zip(ensemble.names, prediction.fetch_member_labels(), strict=True)
    if not is_single or postprocessing != "none":
        earlier_sources.append((name, prediction.fetch_labels()))
        name = f"{name} + post-processing ({postprocessing})"

    score = functools.partial(
        score_case,
        data.case,
        schema=ensemble.schema,
        ground_truth=data.ground_truth,
        grid=data.transform.grid,
        year=year,
    )
    probabilities = RegionProbabilities(data, prediction, year)
    final_rows = score(
        result.labels, source=name, metrics=metrics, get_probability=probabilities.fetch_probability
    )
    rows: list[ScoreRow] = []
    for source, cropped_labels in earlier_sources:
        if np.array_equal(labels := restore(cropped_labels), result.labels):
            rows += [{**row, "source": source} for row in final_rows]
        else:
            rows += score(labels, source=source)
    probability_scores = probabilities.compute_scores()
    return rows + [{**row, **probability_scores[row["region"]]} for row in final_rows]
