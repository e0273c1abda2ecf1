"""Interprets the titles of a CSV of cases, including the label names in its `seg` title."""

import re
import unicodedata
from pathlib import Path

from brats_jax.data.cases import TRUTH, normalise_name, parse_role
from brats_jax.errors import UserError

LEGEND_EXAMPLE = "seg (1=liver 2=tumour 3=ignore)"
_NUMBER = "(?:no|nr|num|number|code|identifier)"
# A table can have both "Patient No." and "Patient name", so the first pattern that matches wins.
_TITLE_PATTERNS = {
    "case": ("case|caseid|id", f"case{_NUMBER}", "casename"),
    "patient": (
        "patient|patientid|subject|subjectid",
        f"(?:patient|pat|pt|subject|subj|participant)s?(?:id)?{_NUMBER}?|mrn|pid",
        "(?:patient|subject|participant)name",
    ),
    "brain_mask": ("brainmask",),
}
_TITLE_WITH_LEGEND = re.compile(r"([^(]*)\((.*[=:].*)\)", re.DOTALL)
_VALUES = r"\d+(?:\s*\+\s*\d+)*"
# A second segmentation must never become an input channel.
_SEGMENTATION_WORD = re.compile(
    r"seg|label|mask|truth|annot|contour|pred|rater|(?<![a-z])(?:gt|gtv|roi)(?![a-z])"
)


def name_columns(cells: list[str]) -> list[str | None]:
    """Returns the column name of each title in `cells`. See `join_titles` for their number.

    A name is "case", "patient", "brain_mask", a role, or else the column's index.
    """
    titles = join_titles(cells)
    columns = [parse_role(_split_legend(title)[0]) for title in titles]
    words = [re.sub(r"\([^()]*\)|[\W_]", "", title.lower()) for title in titles]
    for name, patterns in _TITLE_PATTERNS.items():
        for pattern in patterns:
            if name not in columns:
                columns = [
                    name if re.fullmatch(pattern, word) else column
                    for word, column in zip(words, columns, strict=True)
                ]
    if sum(map(bool, titles)) < 2:
        return []  # A caption above the header.
    return [column or str(index) for index, column in enumerate(columns)]


def join_titles(cells: list[str]) -> list[str]:
    """Returns `cells`, with those joined into which unquoted delimiters have split a legend."""
    for start, cell in enumerate(cells):
        if re.fullmatch(r"[^(]*\([^)]*[=:][^)]*", cell):
            stop = next((i + 1 for i in range(start, len(cells)) if ")" in cells[i]), start + 1)
            return [*cells[:start], ",".join(cells[start:stop]), *cells[stop:]]
    return cells


def parse_sequence_name(title: str) -> str | None:
    """Returns the sequence that the `title` of a column of volumes names, or None for masks."""
    name = normalise_name(title)
    return name if name and not _SEGMENTATION_WORD.search(name) else None


def parse_legend(table: Path, title: str) -> dict[str, list[str]] | None:
    """Returns the label values of each name in the ground truth's `title`, or None without any.

    An entry is `1=liver` or `liver=1`, and `1+2=organ` is a region. Errors name `table`.
    """
    if not (legend := _split_legend(title)[1].strip()):
        return None
    is_value_first = re.match(rf"{_VALUES}\s*[=:]", legend)
    if is_value_first:
        parts = re.split(rf"(?:^|[\s,;|]+)({_VALUES})\s*[=:]\s*", legend)
        values, names, remainder = parts[1::2], parts[2::2], parts[0]
    else:
        parts = re.split(rf"\s*[=:]\s*({_VALUES})(?:[\s,;|]+|$)", legend)
        values, names, remainder = parts[1::2], parts[:-1:2], parts[-1]
    names = [" ".join(name.strip(",;|").split()) for name in names]
    are_names_valid = all(re.fullmatch("[^=:]+", name) for name in names)
    if remainder or not are_names_valid or len({*names}) < len(names):
        raise UserError(
            f"{table}: the title of the ground truth's column must give each label's value and "
            f"a distinct name, as in {LEGEND_EXAMPLE!r}; got {title!r:.200}."
        )
    return {name: value.split("+") for name, value in zip(names, values, strict=True)}


def _split_legend(title: str) -> tuple[str, str]:
    """Returns `title` without its legend, and that legend. Only a ground truth's has one."""
    match = _TITLE_WITH_LEGEND.fullmatch(unicodedata.normalize("NFKC", title))
    return (match[1], match[2]) if match and parse_role(match[1]) == TRUTH else (title, "")
