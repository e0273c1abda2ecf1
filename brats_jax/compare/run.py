"""Compares methods on the same patients, and tests which differences are significant."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from brats_jax.compare.differences import make_difference_table, run_tests, select_reported_tests
from brats_jax.compare.figures import FIGURE_NAMES, write_comparison_figures
from brats_jax.compare.latex_table import format_results_table
from brats_jax.compare.methods import PublishedScores, find_methods
from brats_jax.compare.paired_scores import PairedScores
from brats_jax.compare.report import write_comparison_report
from brats_jax.compare.spec import MEAN, ComparisonSpec
from brats_jax.errors import UserError, make_unknown_name_error
from brats_jax.evaluate.details import CALIBRATION_NAME, LESIONS_NAME
from brats_jax.reporting import caveats
from brats_jax.reporting.analyses import FIGURES_NAME, analyse_methods, list_analysis_paths
from brats_jax.reporting.case_selection import DEFAULT_IMAGES, ImageOptions
from brats_jax.reporting.pages import REPORT_NAME
from brats_jax.reporting.tables import (
    TABLE_SUFFIXES,
    PreciseFloat,
    Table,
    TableCell,
    make_score_cell,
)
from brats_jax.runtime.output_kinds import COMPARISON
from brats_jax.runtime.storage import write_text
from brats_jax.scoring import statistics

RESULTS_NAME = "results.tex"
_TITLED_METRICS = ("dice", "sensitivity", "ppv", "hd95")  # Other columns have the metric's name.


def clear_comparison(output_directory: Path) -> None:
    """Deletes an earlier comparison's files in `output_directory`, and refuses any others."""
    names = [name + suffix for name in ("means", "differences") for suffix in TABLE_SUFFIXES]
    paths = [output_directory / name for name in [*names, RESULTS_NAME, REPORT_NAME]]
    COMPARISON.clear_paths([*paths, *list_analysis_paths(output_directory, FIGURE_NAMES)])


def compare_methods(
    directories: Sequence[Path],
    output_directory: Path,
    spec: ComparisonSpec,
    images: ImageOptions = DEFAULT_IMAGES,
) -> str:
    """Runs the tests in `spec` on the evaluations or studies in `directories`.

    Writes the tables, the figures and a report with `images` to `output_directory`, and returns
    the text to print.
    """
    clear_comparison(output_directory)
    methods, published = find_methods(directories)
    if isinstance(spec.baseline, str) and spec.baseline not in methods:
        hint = make_unknown_name_error("--baseline", spec.baseline, methods)
        raise UserError(f"The baseline has no results. {hint}")
    scores = PairedScores(methods)
    for metric in spec.all_metrics:
        scores.validate_metric(metric)
    warnings = _list_warnings(scores) + _list_metric_warnings(scores, spec.all_metrics)
    if published and any(map(caveats.is_phantom, scores.cases)):
        warnings.append("The published scores are left out: they are from real scans.")
        published = {}

    means = _make_mean_table(scores, spec.all_metrics, published)
    tests, analyses = run_tests(scores, spec), analyse_methods(scores.rows)
    differences, notes = make_difference_table(scores, spec, tests)
    means.write_files(output_directory, "means", COMPARISON)
    differences.write_files(output_directory, "differences", COMPARISON)
    tests = select_reported_tests(scores, tests)
    with COMPARISON.write_file(output_directory / RESULTS_NAME) as temporary_path:
        write_text(temporary_path, format_results_table(scores, spec, tests))
    analyses.write_tables(output_directory, COMPARISON)
    write_comparison_figures(output_directory, methods, scores, spec, tests, analyses)
    notes += write_comparison_report(
        output_directory,
        methods,
        scores,
        spec,
        images,
        means=(means, warnings),
        differences=(differences, notes),
        other_sections=analyses.sections,
    )
    footer = (
        f"Wrote the tables, {RESULTS_NAME}, {FIGURES_NAME}/ and report.html to {output_directory}"
    )
    return "\n\n".join(
        [means.format_text(), differences.format_text(), "\n".join([*warnings, *notes, footer])]
    )


def _compute_mean_ranks(scores: PairedScores) -> list[float]:
    """As in the challenges: methods are ranked for each patient and region, by Dice and HD95."""

    def concatenate_scores(method: str) -> np.ndarray:
        return np.concatenate(
            [
                sign * scores.get_replicate_scores(method, metric, region).mean(0)
                for metric, sign in [("dice", 1), ("hd95", -1)]
                for region in scores.regions
            ]
        )

    return statistics.compute_mean_ranks(np.array(list(map(concatenate_scores, scores.rows))))


def _make_mean_table(
    scores: PairedScores, metrics: Sequence[str], published: PublishedScores
) -> Table:
    def compute_mean(method: str, metric: str, region: str = MEAN) -> TableCell:
        mean = scores.get_replicate_scores(method, metric, region).mean()
        return make_score_cell(metric, float(mean))

    def get_model_size(method: str) -> list[TableCell]:
        model = next(filter(None, (summary.model for summary in scores.summaries[method])), None)
        return (
            [model.parameter_count, PreciseFloat(model.forward_flops / 1e9)] if model else ["", ""]
        )

    header = ["method", "seeds", *(f"Dice {region}" for region in scores.regions), "mean Dice"]
    header += ["seed SD", "sensitivity", "PPV", "HD95", "mean rank"]
    if published:
        header.append("published Dice")
    extra = [m for m in dict.fromkeys(["lesion_dice", *metrics]) if m not in _TITLED_METRICS]
    has_sizes = any(any(get_model_size(name)) for name in scores.rows)
    rows = []
    for name, rank in zip(scores.rows, _compute_mean_ranks(scores), strict=True):
        seed_means = scores.get_seed_scores(name, "dice").mean(1)
        row: list[TableCell] = [name, len(seed_means)]
        row += [compute_mean(name, "dice", region) for region in [*scores.regions, MEAN]]
        row.append(float(seed_means.std(ddof=1)) if len(seed_means) > 1 else "")
        row += [*(compute_mean(name, metric) for metric in _TITLED_METRICS[1:]), rank]
        if published:
            row.append(" / ".join(map(str, published.get(name, ()))))
        row += [compute_mean(name, metric) for metric in extra]
        row += get_model_size(name) if has_sizes else []
        rows.append([*row, scores.rules, caveats.summarise_caveats(scores.rows[name])])
    size_titles = ["parameters", "GFLOP a patch"] if has_sizes else []
    return Table([*header, *extra, *size_titles, "rules", "caveats"], rows)


def _list_warnings(scores: PairedScores) -> list[str]:
    """Returns the rules, and each caveat once, with the methods that it applies to."""
    methods_by_note = defaultdict(list)
    for name, rows in scores.rows.items():
        for note in caveats.explain_caveats(rows):
            methods_by_note[note].append(name)
    notes = [f"{', '.join(names)}: {note}" for note, names in methods_by_note.items()]
    return [f"Scored by the rules of {scores.rules}.", *notes]


def _list_metric_warnings(scores: PairedScores, metrics: Sequence[str]) -> list[str]:
    """Returns a note on each of `metrics`, and on each analysis, that is incomplete."""
    notes = []
    for metric in metrics:
        if count := scores.undefined_counts.get(metric):
            notes.append(
                f"{metric} is undefined for some method in {count} pairs of a case and a region. "
                "Those are left out for every method."
            )
        if (
            metric in scores.custom_metrics
            and scores.describe_metric(metric).is_lower_better is None
        ):
            notes.append(
                f"Whether a lower {metric} is better is unknown. To say so, set "
                f"{metric}.lower_is_better to True or False below its definition."
            )
    for key, file_name in [("lesions", LESIONS_NAME), ("histogram", CALIBRATION_NAME)]:
        names = [name for name in scores.rows if not scores.has_metric(name, key)]
        if names and any(key in row for rows in scores.rows.values() for row in rows):
            notes.append(
                f"The figures from {file_name} lack the evaluations of {', '.join(names)} that do "
                "not have that file."
            )
    return notes
