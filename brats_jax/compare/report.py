"""Writes a comparison's `report.html`."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from brats_jax.compare.differences import TIE_TOLERANCE
from brats_jax.compare.evaluated_files import EvaluatedFiles
from brats_jax.compare.methods import Methods
from brats_jax.compare.paired_scores import PairedScores
from brats_jax.compare.spec import ComparisonSpec
from brats_jax.evaluate.results import list_score_columns
from brats_jax.reporting.case_selection import ImageOptions, render_within_limit
from brats_jax.reporting.evaluation_section import make_cases_section
from brats_jax.reporting.pages import JsonObject, ReportSection, write_report
from brats_jax.reporting.score_grid import ScoreGrid
from brats_jax.reporting.slice_selection import interleave_lists
from brats_jax.reporting.tables import Table
from brats_jax.runtime.output_kinds import COMPARISON
from brats_jax.scoring.metrics import CALIBRATION_METRICS

AnnotatedTable = tuple[Table, Sequence[str]]  # A table, and the notes that go with it.
DEFAULT_METRICS = (
    *("dice", "lesion_dice", "sensitivity", "ppv", "hd95", "lesion_fp", "lesion_fn"),
    *CALIBRATION_METRICS,
)
MAX_METHODS_PER_IMAGE = 4  # With more, a case has only the pairs that it was selected for.


def write_comparison_report(
    output_directory: Path,
    methods: Methods,
    scores: PairedScores,
    spec: ComparisonSpec,
    images: ImageOptions,
    *,
    means: AnnotatedTable,
    differences: AnnotatedTable,
    other_sections: Sequence[ReportSection] = (),
) -> list[str]:
    """Writes `means`, `differences`, each case's `scores`, and then `other_sections`.

    Returns notes on the images that were omitted.
    """
    files, (table, notes) = EvaluatedFiles(methods, scores, images), differences
    if len(methods) == 1:
        ((name, rows),) = scores.rows.items()
        title = f"Comparison of 1 method: {name}"
        custom = scores.custom_metrics
        grid = ScoreGrid.from_rows(rows, list_score_columns(rows, custom), custom=custom)
        render_case = functools.partial(files.render_case, methods=[name])
        cases = make_cases_section(grid, render_case, images, output_directory)
    else:
        title = f"Comparison of {len(methods)} methods"
        cases = _make_case_differences(scores, spec, files, output_directory)
    widget = ("intervals", table.records) if table.rows else None
    sections = [
        ReportSection("Means", means[1], means[0]),
        ReportSection("Paired differences", notes, widget=widget),
    ]
    if table.rows:
        sections.append(
            ReportSection("All differences, as a table", table=table, is_collapsed=True)
        )
    seed_notes = []
    if any(len(replicates) > 1 for replicates in methods.values()):
        seed_notes.append("A case's scores are means over the seeds. Its image is of the first.")
    sections.append(dataclasses.replace(cases, notes=[*seed_notes, *cases.notes]))
    write_report(output_directory, title, [*sections, *other_sections], COMPARISON)
    return list(cases.notes)


def _make_case_differences(
    scores: PairedScores, spec: ComparisonSpec, files: EvaluatedFiles, output_directory: Path
) -> ReportSection:
    names = list(scores.rows)
    metrics = [
        metric
        for metric in dict.fromkeys([*spec.all_metrics, *DEFAULT_METRICS, *scores.custom_metrics])
        if all(scores.has_metric(name, metric) for name in names)
    ]
    make_grid = functools.partial(ScoreGrid.from_rows, custom=scores.custom_metrics)
    template = make_grid(scores.rows[names[0]], metrics)
    grids = {name: make_grid(scores.rows[name], metrics, template) for name in names}
    pairs = spec.list_pairs(names) or [(names[1], names[0])]
    region = spec.primary_score[1] if spec.primary_score else None
    region_index = template.regions.index(region) if region in template.regions else 0
    case_methods = defaultdict[str, set[str]](set)

    def rank_cases() -> Iterator[tuple[str, str]]:
        for case_id, pair, reason in _rank_differences(
            grids, pairs, spec.all_metrics, region_index
        ):
            case_methods[case_id] |= {*pair}
            yield case_id, reason

    reasons = files.images.select_cases(rank_cases(), template.cases, output_directory)
    named_ids = set(files.images.resolve_case_names(template.cases))

    def render_case(case_id: str) -> JsonObject:
        if len(names) <= MAX_METHODS_PER_IMAGE or case_id in named_ids:
            return files.render_case(case_id, names)
        return files.render_case(case_id, [name for name in names if name in case_methods[case_id]])

    data = template.encode_axes() | {
        "pair": [names.index(name) for name in pairs[0]],
        "region": region_index,
        "tieTolerance": TIE_TOLERANCE,
        "methods": [{"name": name, **grids[name].encode_scores(decimals=9)} for name in names],
    }
    rendered, notes = render_within_limit(reasons, render_case, data)
    notes += files.images.explain_omission(output_directory)
    widget = "differences", data | {"pictures": rendered}
    return ReportSection("Differences by case", notes, widget=widget)


def _rank_differences(
    grids: Mapping[str, ScoreGrid],
    pairs: Sequence[tuple[str, str]],
    metrics: Sequence[str],
    region_index: int,
) -> Iterator[tuple[str, tuple[str, str], str]]:
    """Yields (case, pair, reason): each method's largest win by each metric, then the next."""
    rankings = []
    for metric, pair in itertools.product(metrics, pairs):
        for winner, loser in (pair, pair[::-1]):
            metric_index = grids[winner].metrics.index(metric)
            gain = (grids[winner].values - grids[loser].values)[:, region_index, metric_index]
            gain = -gain if grids[winner].properties[metric_index].is_lower_better else gain
            order = np.argsort(-gain, kind="stable")[: np.count_nonzero(gain > TIE_TOLERANCE)]
            reason = f"where {winner} is ahead of {loser} by {metric}"
            rankings.append([(grids[winner].cases[index], pair, reason) for index in order])
    return interleave_lists(rankings)
