"""Warnings about how to read a score. Every table has them beside its numbers.

A row of `cases.csv` lists its own. A row that aggregates cases gives the count of each.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from brats_jax.data.phantoms import is_phantom

ScoreRow = Mapping[str, Any]  # The scores of one case and region, with "rules" and "caveats".
SEPARATOR = "; "
PHANTOM = "generated phantom"
TRAINED_ON = "in training set"
MAYBE_TRAINED_ON = "perhaps in training set"
NO_PREDICTION = "no prediction"
UNUSABLE = "unusable prediction"
UNRELIABLE = "unreliable"
UNLABELLED_REGION = "region has no label"
PARTLY_LABELLED = "partly labelled"
_EXPLANATIONS = {
    PHANTOM: "are generated phantoms, whose scores say nothing about real scans",
    TRAINED_ON: "are of patients in a run's training set, so their scores are optimistic",
    MAYBE_TRAINED_ON: "could not be checked against an exported model's training set",
    NO_PREDICTION: "have no prediction, and count as misses",
    UNUSABLE: "have a prediction that cannot be used, and are scored as misses",
    UNRELIABLE: "lack the t1ce, so every region but the whole tumour is unreliable",
    PARTLY_LABELLED: "have ignored voxels, which are not scored, and cut surfaces and lesions",
}


def group_rows(rows: Iterable[ScoreRow], column: str) -> dict[str, list[ScoreRow]]:
    """Returns `rows` by their value of `column`, in order of appearance."""
    groups = defaultdict(list)
    for row in rows:
        groups[row[column]].append(row)
    return groups


def select_labelled_rows(rows: Iterable[ScoreRow]) -> list[ScoreRow]:
    """Returns the `rows` whose region has a label. The others' scores would raise every mean."""
    return [row for row in rows if UNLABELLED_REGION not in row["caveats"]]


def get_case_caveats(case_id: str, cases_by_caveat: Mapping[str, Collection[str]]) -> list[str]:
    """Returns the caveats of `case_id`: `PHANTOM` by its name, and those of `cases_by_caveat`."""
    listed = [caveat for caveat, cases in cases_by_caveat.items() if case_id in cases]
    return [PHANTOM, *listed] if is_phantom(case_id) else listed


def get_sequence_caveats(missing_sequences: Sequence[str], region: str) -> list[str]:
    """Returns the caveats of `region` in a prediction that was made without `missing_sequences`."""
    caveats = [f"predicted without {sequence}" for sequence in missing_sequences]
    # Only the contrast agent separates the tissues inside the tumour.
    return [*caveats, UNRELIABLE] if "t1ce" in missing_sequences and region != "WT" else caveats


def summarise_caveats(rows: Sequence[ScoreRow]) -> str:
    """Returns the text of a table cell: each caveat in `rows`, with its number of cases."""
    case_count = len({row["case"] for row in rows})
    return SEPARATOR.join(
        f"{caveat} ({len(cases)} of {case_count} cases)"
        for caveat, cases in _group_cases(rows).items()
    )


def explain_caveats(rows: Sequence[ScoreRow]) -> list[str]:
    """Returns a sentence for each caveat in `rows`, which explains it and names its cases."""
    notes = []
    for caveat, cases in _group_cases(rows).items():
        note = f"{len(cases)} cases {_EXPLANATIONS.get(caveat, f'were {caveat}')}"
        notes.append(
            f"{note}."
            if caveat in (PHANTOM, MAYBE_TRAINED_ON, PARTLY_LABELLED)
            else f"{note}: {', '.join(cases)}"
        )
    return notes


def format_rule_names(rows: Iterable[ScoreRow]) -> str:
    """Returns the comma-separated names of the rules by which `rows` were scored."""
    return ", ".join(sorted({row["rules"] for row in rows}))


def _group_cases(rows: Sequence[ScoreRow]) -> dict[str, list[str]]:
    cases = defaultdict(set)
    for row in rows:
        for caveat in row["caveats"]:
            cases[caveat].add(row["case"])
    return {caveat: sorted(case_ids) for caveat, case_ids in cases.items()}
