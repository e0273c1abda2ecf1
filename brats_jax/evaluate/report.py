"""Ends an evaluation: writes its tables, figures and report, and logs the overview."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from brats_jax.data.cases import Case
from brats_jax.errors import UserError, make_list_error
from brats_jax.evaluate import details, results
from brats_jax.evaluate.summaries import Evaluation, EvaluationResult, summarise_evaluation
from brats_jax.reporting import analyses, caveats
from brats_jax.reporting.case_images import ScoredPrediction, render_scored_case
from brats_jax.reporting.case_selection import ImageOptions, is_inside_run_directory
from brats_jax.reporting.caveats import ScoreRow, group_rows
from brats_jax.reporting.evaluation_section import make_cases_section
from brats_jax.reporting.pages import (
    REPORT_NAME,
    JsonObject,
    ReportSection,
    get_display_name,
    write_report,
)
from brats_jax.reporting.score_grid import ScoreGrid
from brats_jax.reporting.tables import Table, TableCell, make_score_cell
from brats_jax.runtime import distributed
from brats_jax.runtime.output_kinds import EVALUATION
from brats_jax.runtime.storage import decode_filename

logger = logging.getLogger(__name__)
_FILE_NAMES = (results.SCORES_NAME, results.SUMMARY_NAME, REPORT_NAME, *details.FILE_NAMES)


def prepare_output(cases: Sequence[Case], directory: Path | None, images: ImageOptions) -> None:
    """Checks the case names of `images` against `cases`, and deletes the results in `directory`.

    Raises `UserError` if a file of another origin has the name of one.
    """
    images.resolve_case_names(case.id for case in cases)
    if directory:
        paths = [directory / name for name in _FILE_NAMES]
        EVALUATION.clear_paths([*paths, *analyses.list_analysis_paths(directory)])


def finish_evaluation(
    evaluation: Evaluation,
    cases: Sequence[Case],
    directory: Path | None,
    images: ImageOptions,
    *,
    figures: bool,
) -> EvaluationResult:
    """Returns the result of `evaluation`, which process 0 logs and writes to any `directory`.

    Raises:
      UserError: After that, if a case has an error, or if no case was scored.
    """
    result = summarise_evaluation(evaluation, cases) if evaluation.rows else None
    if result and distributed.is_primary():
        lines = [repr(result)]
        if directory:
            lines += _write_files(evaluation, result, cases, directory, images, figures=figures)
        logger.info(decode_filename("\n".join(lines)))
    distributed.wait_at_barrier()
    if evaluation.errors:
        raise make_list_error("Some cases have problems:", evaluation.errors)
    if not result:
        raise UserError("Every voxel of the ground truths has the ignore label. Name other --data.")
    return result


def _write_files(
    evaluation: Evaluation,
    result: EvaluationResult,
    cases: Sequence[Case],
    directory: Path,
    images: ImageOptions,
    *,
    figures: bool,
) -> list[str]:
    """Returns the lines to log. The summary is written last, as it marks a complete evaluation."""
    summary, rows = result.summary, caveats.select_labelled_rows(result.rows)
    results.write_scores(directory, result.rows, summary.custom_metrics)
    details.write_details(directory, result.rows)
    result.analyses.write_tables(directory, EVALUATION)
    if figures:
        analyses.write_figures(result.analyses.figures, directory, EVALUATION)

    cases_by_id = {case.id: case for case in cases}
    cases_section = _make_cases_section(evaluation, rows, cases_by_id, images, directory)
    distributions = _make_distribution_table(summary, rows)
    sections = [
        ReportSection("Means", [*summary.notes, *summary.problems], result.overview),
        cases_section,
        *result.analyses.sections,
        ReportSection("Distributions", ["Intervals come from resampling patients."], distributions),
    ]
    write_report(directory, f"Evaluation {get_display_name(directory)}", sections, EVALUATION)
    files = _get_source_paths(evaluation, images, directory)
    results.write_summary(directory, dataclasses.replace(summary, files=files))
    footer = f"Wrote the tables and report.html for {summary.cases} cases to {directory}"
    return [*cases_section.notes, footer]


def _make_distribution_table(summary: results.EvaluationSummary, rows: Sequence[ScoreRow]) -> Table:
    table_rows: list[list[TableCell]] = []
    for region, region_rows in group_rows(rows, "region").items():
        annotations = caveats.format_rule_names(region_rows), caveats.summarise_caveats(region_rows)
        for column, values in summary.regions[region].items():
            cells = (make_score_cell(column, value) for value in values.values())
            table_rows.append([region, column, *cells, *annotations])
    names = "mean", "q1", "median", "q3", "95% from", "to"
    return Table(["region", "metric", *names, "rules", "caveats"], table_rows)


def _make_cases_section(
    evaluation: Evaluation,
    rows: Sequence[ScoreRow],
    cases: Mapping[str, Case],
    images: ImageOptions,
    output_directory: Path,
) -> ReportSection:
    rows_by_case, source = group_rows(rows, "case"), rows[0]["source"]

    def render_case(case_id: str) -> JsonObject:
        scores = {row["region"]: row for row in rows_by_case[case_id]}
        path = evaluation.predictions.get(case_id)
        prediction = ScoredPrediction(path, evaluation.label_mapping, scores)
        return render_scored_case(cases[case_id], {source: prediction}, evaluation.year)

    # A case of --show may have been skipped, or may be corrupt.
    named_ids = images.resolve_case_names([*cases, *evaluation.skipped])
    images = dataclasses.replace(images, case_names=[c for c in named_ids if c in rows_by_case])
    custom = evaluation.metric_records
    grid = ScoreGrid.from_rows(rows, results.list_score_columns(rows, custom), custom=custom)
    unpredicted = [*evaluation.missing, *evaluation.unusable]
    return make_cases_section(grid, render_case, images, output_directory, unpredicted)


def _get_source_paths(
    evaluation: Evaluation, images: ImageOptions, output_directory: Path
) -> results.SourcePaths:
    assert evaluation.predictions_directory
    data = None if is_inside_run_directory(output_directory) else images.data
    return results.SourcePaths(
        data=data and os.path.abspath(os.path.expanduser(data)),
        release=images.release,
        predictions=os.path.relpath(
            evaluation.predictions_directory.resolve(), output_directory.resolve()
        ),
        predictions_release=evaluation.label_mapping.name if evaluation.label_mapping else None,
    )
