"""The table of a cross-validation's scores by fold."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from brats_jax.data.cases import Case
from brats_jax.evaluate.results import read_scores
from brats_jax.reporting import caveats
from brats_jax.reporting.tables import Table, TableCell
from brats_jax.runtime.storage import decode_filename

TABLE_NAME = "folds"


def make_fold_table(evaluation_directory: Path, held_out: Sequence[Sequence[Case]]) -> Table:
    """Returns the mean scores of each fold's `held_out` cases, and then of all cases."""
    scores = read_scores(evaluation_directory)
    regions = list(dict.fromkeys(row["region"] for row in scores))

    def make_row(label: str, cases: Sequence[Case]) -> list[TableCell]:
        case_ids = {decode_filename(case.id).lstrip("'") for case in cases}
        rows = [row for row in scores if row["case"].lstrip("'") in case_ids]
        means = [
            *(
                _average_metric([r for r in rows if r["region"] == name], "dice")
                for name in regions
            ),
            *(_average_metric(rows, metric) for metric in ("dice", "lesion_dice")),
        ]
        return [
            label,
            len(cases),
            *means,
            caveats.format_rule_names(rows),
            caveats.summarise_caveats(rows),
        ]

    header = ["fold", "cases", *(f"Dice {region}" for region in regions), "mean Dice"]
    fold_rows = [make_row(str(fold), cases) for fold, cases in enumerate(held_out)]
    pooled_row = make_row("all", [case for cases in held_out for case in cases])
    return Table([*header, "lesion-wise Dice", "rules", "caveats"], [*fold_rows, pooled_row])


def _average_metric(rows: Sequence[caveats.ScoreRow], metric: str) -> TableCell:
    return statistics.fmean(row[metric] for row in rows) if rows else ""
