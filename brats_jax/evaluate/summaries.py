"""Aggregates an evaluation's scores into its summary and its tables."""

import dataclasses
import html
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from brats_jax.data.cases import Case
from brats_jax.evaluate import details, results
from brats_jax.evaluate.custom_metrics import CustomMetric
from brats_jax.labels import Release
from brats_jax.reporting import caveats
from brats_jax.reporting.analyses import Analyses, analyse_methods, average_regions
from brats_jax.reporting.caveats import ScoreRow, group_rows
from brats_jax.reporting.score_grid import ALL_REGIONS
from brats_jax.reporting.tables import Table, TableCell
from brats_jax.scoring.aggregates import summarise_ranking
from brats_jax.scoring.metrics import (
    AGREEMENT,
    CALIBRATION_METRICS,
    LEADERBOARD_PREFIX,
    CustomMetricRecords,
)
from brats_jax.scoring.rules import get_rules
from brats_jax.scoring.statistics import summarise_scores

RegionStatistics = dict[str, dict[str, dict[str, float]]]  # By region, column and statistic.


@dataclasses.dataclass
class Evaluation:
    """Scores by source, case and region. The last source is the final prediction."""

    year: str | None  # Of the rules. None selects each release's own.
    predictions_directory: Path | None
    label_mapping: Release | None = None  # Of the predictions. None is that of the ground truth.
    metrics: Sequence[CustomMetric] = ()
    model: results.ModelRecord | None = None
    rows: list[ScoreRow] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    # These quote paths, which can name a patient, so no output file has them.
    errors: list[str] = dataclasses.field(default_factory=list)
    # The other fields hold case ids, or are keyed by them.
    failed: list[str] = dataclasses.field(default_factory=list)  # The cases behind `errors`.
    predictions: dict[str, Path] = dataclasses.field(default_factory=dict)
    missing: list[str] = dataclasses.field(default_factory=list)
    unusable: list[str] = dataclasses.field(default_factory=list)
    unlabelled: list[str] = dataclasses.field(default_factory=list)  # Every voxel is ignored.
    in_training: Collection[str] = ()
    perhaps_in_training: Collection[str] = ()
    skipped: Mapping[str, str] = dataclasses.field(default_factory=dict)  # With the reason.
    missing_sequences: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    @property
    def metric_records(self) -> CustomMetricRecords:
        """What is stored of `metrics`."""
        return {metric.name: metric.record for metric in self.metrics}


@dataclasses.dataclass(frozen=True, repr=False)
class EvaluationResult:
    """An evaluation's scores. A notebook displays the overview and the notes.

    Attributes:
      summary: The content of `summary.json`, with statistics by region and metric.
      overview: The mean scores of each member, of their ensemble, and after post-processing.
      rows: The final prediction's scores, by case and region.
      analyses: Its `tables` are those of lesion sizes, reliability, thresholds and risk.
    """

    summary: results.EvaluationSummary
    overview: Table
    rows: Sequence[ScoreRow]
    analyses: Analyses

    @property
    def mean_dice(self) -> float:
        """The mean over cases and regions."""
        return self.summary.mean_dice

    @property
    def cases(self) -> Table:
        """The content of `cases.csv`."""
        return results.make_score_table(self.rows, self.summary.custom_metrics)

    @property
    def lesions(self) -> Table:
        """The content of `lesions.csv`."""
        return details.make_lesion_table(self.rows)

    def __repr__(self) -> str:
        return "\n".join([self.overview.format_text(), *self.summary.notes])

    def _repr_html_(self) -> str:
        notes = (f"<p>{html.escape(note)}</p>" for note in self.summary.notes)
        return "".join([self.overview._repr_html_(), *notes])


def summarise_evaluation(evaluation: Evaluation, cases: Sequence[Case]) -> EvaluationResult:
    """Returns the statistics, tables and notes of `evaluation`, which has rows of `cases`."""
    cases_by_id = {case.id: case for case in cases}
    sources = group_rows(_annotate_rows(evaluation, cases_by_id), "source")
    source, all_rows = list(sources.items())[-1]
    rows, custom = caveats.select_labelled_rows(all_rows), evaluation.metric_records
    overview = _make_overview({k: caveats.select_labelled_rows(v) for k, v in sources.items()})
    case_ids, ranking = list(group_rows(rows, "case")), _summarise_ranking(rows)
    notes = _make_notes(evaluation, rows, cases)
    if ALL_REGIONS in ranking:
        notes.append(_describe_ranking(ranking[ALL_REGIONS]))
    summary = results.EvaluationSummary(
        cases=len(case_ids),
        mean_dice=fmean(row["dice"] for row in rows),
        format_version=results.FORMAT_VERSION,
        rules=", ".join(sorted({get_rules(case.release, evaluation.year).year for case in cases})),
        notes=notes,
        regions=_summarise_regions(rows, results.list_score_columns(rows, custom)),
        table=overview.records,
        missing_predictions=evaluation.missing,
        missing_sequences=evaluation.missing_sequences,
        in_training_set=sorted(evaluation.in_training),
        perhaps_in_training_set=sorted(evaluation.perhaps_in_training),
        skipped=evaluation.skipped,
        phantoms=[case_id for case_id in case_ids if caveats.is_phantom(case_id)],
        problems=[
            f"{case_id}: its files could not be used. The error message of evaluate gives the "
            "cause."
            for case_id in evaluation.failed
        ],
        patients={case.id: case.patient for case in cases},
        custom_metrics=custom,
        failure_ranking=ranking,
        model=evaluation.model,
    )
    return EvaluationResult(summary, overview, all_rows, analyse_methods({source: rows}))


def _annotate_rows(evaluation: Evaluation, cases: Mapping[str, Case]) -> list[ScoreRow]:
    """Returns the rows sorted by case, with their patient and all their caveats."""
    cases_by_caveat = {
        caveats.TRAINED_ON: set(evaluation.in_training),
        caveats.MAYBE_TRAINED_ON: set(evaluation.perhaps_in_training),
        caveats.NO_PREDICTION: set(evaluation.missing),
        caveats.UNUSABLE: set(evaluation.unusable),
    }

    def list_caveats(case_id: str, region: str) -> list[str]:
        missing_sequences = evaluation.missing_sequences.get(case_id, ())
        names = caveats.get_case_caveats(case_id, cases_by_caveat)
        names += caveats.get_sequence_caveats(missing_sequences, region)
        if region in _find_unlabelled_regions(cases[case_id].release, evaluation.year):
            names.append(caveats.UNLABELLED_REGION)
        return names

    rows = sorted(evaluation.rows, key=lambda row: row["case"])
    return [
        {
            **row,
            "patient": cases[row["case"]].patient,
            "caveats": [*list_caveats(row["case"], row["region"]), *row["caveats"]],
        }
        for row in rows
    ]


def _find_unlabelled_regions(release: Release, year: str | None) -> list[str]:
    return [name for name, region in get_rules(release, year).regions.items() if not region.tissues]


def _summarise_regions(rows: Sequence[ScoreRow], columns: Sequence[str]) -> RegionStatistics:
    statistics: RegionStatistics = defaultdict(dict)
    for region, region_rows in group_rows(rows, "region").items():
        for column in columns:
            # A leaderboard column is undefined where the organisers give no score.
            if defined := [row for row in region_rows if not math.isnan(row.get(column, math.nan))]:
                patients = [row["patient"] for row in defined]
                values = [row[column] for row in defined]
                statistics[region][column] = summarise_scores(values, patients)
    return statistics


def _make_overview(sources: Mapping[str, Sequence[ScoreRow]]) -> Table:
    regions = list(group_rows(next(iter(sources.values())), "region"))
    header = ["source", *(f"Dice {region}" for region in regions), "mean Dice", "mean lesion Dice"]
    header += [*(f"HD95 {region}" for region in regions), "rules", "caveats"]

    def make_row(source: str, rows: Sequence[ScoreRow]) -> list[TableCell]:
        by_region = group_rows(rows, "region")
        dice, hd95 = (
            [fmean(row[metric] for row in by_region[region]) for region in regions]
            for metric in ("dice", "hd95")
        )
        means = [fmean(row[metric] for row in rows) for metric in ("dice", "lesion_dice")]
        return [
            source,
            *dice,
            *means,
            *hd95,
            caveats.format_rule_names(rows),
            caveats.summarise_caveats(rows),
        ]

    return Table(header, [make_row(source, rows) for source, rows in sources.items()])


def _make_notes(
    evaluation: Evaluation, rows: Sequence[ScoreRow], cases: Sequence[Case]
) -> list[str]:
    notes = [f"Scored by the rules of {caveats.format_rule_names(rows)}."]
    if any(name.startswith(LEADERBOARD_PREFIX) for name in results.list_score_columns(rows)):
        notes.append("The leaderboard_ columns give the organisers' numbers, bugs included.")
    for release in dict.fromkeys(case.release for case in cases):
        if regions := _find_unlabelled_regions(release, evaluation.year):
            notes.append(
                f"Release {release.name} has no label for {', '.join(regions)}. That region has "
                "rows in cases.csv, and is left out of every mean."
            )
    if label_mapping := evaluation.label_mapping:
        notes.append(f"The predictions were read in the label mapping of {label_mapping.name}.")
    for reason in dict.fromkeys(evaluation.skipped.values()):
        skipped = [case_id for case_id, text in evaluation.skipped.items() if text == reason]
        notes.append(f"--held_out skipped {len(skipped)} cases, as {reason}: {', '.join(skipped)}")
    if evaluation.unlabelled:
        notes.append(
            f"{len(evaluation.unlabelled)} cases have only ignored voxels, and so no scores: "
            f"{', '.join(evaluation.unlabelled)}"
        )
    means = []
    for name in [*CALIBRATION_METRICS, *evaluation.metric_records]:
        values = [row[name] for row in rows if name in row]
        if defined := [value for value in values if not math.isnan(value)]:
            means.append(f"{name} {fmean(defined):.4g}")
        if len(defined) < len(values):
            notes.append(
                f"{name} is not finite in {len(values) - len(defined)} of {len(values)} rows. "
                "Those are blank, and left out of its means."
            )
    if means:
        notes.append(f"Means over cases and regions: {', '.join(means)}.")
    if model := evaluation.model:
        notes.append(
            f"The model has {model.parameter_count:,} parameters, and needs "
            f"{model.forward_flops / 1e9:.4g} GFLOP for a patch of "
            f"{'x'.join(map(str, model.patch))} voxels."
        )
    return notes + caveats.explain_caveats(rows) + evaluation.notes


def _summarise_ranking(rows: Sequence[ScoreRow]) -> dict[str, dict[str, float]]:
    groups = {ALL_REGIONS: average_regions(rows), **group_rows(rows, "region")}
    return {name: scores for name in groups if (scores := summarise_ranking(groups[name]))}


def _describe_ranking(ranking: Mapping[str, float]) -> str:
    return (
        f"{AGREEMENT} ranks the cases' Dice with a Spearman correlation of "
        f"{ranking['spearman']:.2f}. The area under risk against coverage is "
        f"{ranking['aurc']:.3f}; the optimal order gives {ranking['optimal_aurc']:.3f}, and a "
        f"random one {ranking['random_aurc']:.3f}."
    )
