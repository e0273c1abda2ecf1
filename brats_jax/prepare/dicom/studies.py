"""Groups DICOM series into cases, one per visit, and selects the series for each sequence."""

import dataclasses
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from brats_jax.data.cases import normalise_name
from brats_jax.data.layouts.releases import UNSTATED
from brats_jax.errors import UserError
from brats_jax.labels import SEQUENCES
from brats_jax.prepare.dicom import classification, identities
from brats_jax.prepare.dicom.classification import AMBIGUOUS_T1
from brats_jax.prepare.dicom.series import Series
from brats_jax.prepare.raw_cases import RawCase
from brats_jax.runtime.storage import decode_filename

_GENERIC_DIRECTORY = re.compile(r"dicoms?|dcm|images?|scans?|mri?|raw|data", re.IGNORECASE)
_OVERRIDE = re.compile(rf"({'|'.join(SEQUENCES)})=(\w+)")


class SeriesOverrides:
    """The values of `--series`: the series to use for a sequence, in one case or in all."""

    def __init__(self, flags: Sequence[str] = ()) -> None:
        self._by_case: dict[str, dict[str, str]] = defaultdict(dict)
        for flag in flags:
            case_id, _, overrides = flag.rpartition(":")
            for override in overrides.lower().replace(" ", "").split(","):
                if not (match := _OVERRIDE.fullmatch(override)):
                    raise UserError(f"--series={flag} should be like CASE:t1ce=12 or t1=3,t1ce=9.")
                self._by_case[normalise_name(case_id)][match[1]] = match[2]

    def get_labels(self, case_id: str) -> dict[str, str]:
        """Returns the requested series label of each overridden sequence of `case_id`."""
        return self._by_case.get("", {}) | self._by_case.get(normalise_name(case_id), {})

    def validate_case_ids(self, cases: Sequence[RawCase]) -> None:
        """Raises a UserError if an override names none of the DICOM cases among `cases`."""
        keys = {
            key for case in cases if case.series_listing for key in ("", normalise_name(case.id))
        }
        if unknown_keys := self._by_case.keys() - keys:
            raise UserError(
                f"--series is for DICOM, and there is no such case {min(unknown_keys)}."
            )


class Visit(NamedTuple):
    """A DICOM case, and the outermost directory that holds no other case, if there is one."""

    case: RawCase
    directory: Path | None


def find_visits(
    all_series: Sequence[Series],
    root: Path,
    overrides: SeriesOverrides,
    other_directories: Sequence[Path],
) -> list[Visit]:
    """Returns the visits in `all_series`. `other_directories` hold cases that are not DICOM."""
    studies = _group_by_visit(all_series)
    parents = [{path.parent for series in study for path in series.paths} for study in studies]
    case_counts: Counter[Path] = Counter()
    for directories in [*parents, *({directory} for directory in other_directories)]:
        case_counts.update({path for d in directories for path in (d, *d.parents)})
    visits, first_case_ids = [], dict[tuple[str, ...], str]()
    for study, directories in zip(studies, parents, strict=True):
        common = Path(os.path.commonpath(list(directories)))
        exclusive = [
            d for d in (common, *common.parents) if d.is_relative_to(root) and case_counts[d] == 1
        ]
        patient = case_id = identities.make_case_id(_propose_case_id(exclusive, root), study)
        if identities.identifies_patient(study[0]):
            patient = first_case_ids.setdefault(identities.get_patient_key(study[0]), case_id)
        case = RawCase(case_id, patient.lower(), UNSTATED, {}, common)
        case = select_series(case, dict.fromkeys(SEQUENCES, study), overrides, named_by_user=False)
        visits.append(Visit(case, exclusive[-1] if exclusive else None))
    return visits


def select_series(
    case: RawCase,
    candidates: Mapping[str, Sequence[Series]],
    overrides: SeriesOverrides,
    *,
    named_by_user: bool,
) -> RawCase:
    """Returns `case` with each sequence for which exactly one of its `candidates` fits.

    If the candidates were `named_by_user`, a single one is used whatever its header says.
    """
    visit = list({id(series): series for group in candidates.values() for series in group}.values())
    labels = dict(zip(map(id, visit), _make_labels(visit), strict=True))
    sequences = dict(zip(map(id, visit), classification.classify_visit(visit), strict=True))
    requested, images, ambiguities = overrides.get_labels(case.id), dict(case.images), {}
    for name, group in candidates.items():
        unassigned = [series for series in group if labels[id(series)] not in requested.values()]
        if name in requested:
            matches = [series for series in group if labels[id(series)] == requested[name]]
        elif len(group) == 1 and named_by_user:
            matches = list(group)
        else:
            matches = [series for series in unassigned if sequences[id(series)] == name]
            matches = list(filter(classification.is_original, matches)) or matches
        if len(matches) == 1:
            images[name] = matches[0]
            continue
        if name in requested:
            ambiguities[name] = f"it has no series {requested[name]}"
            continue
        if name in ("t1", "t1ce"):
            matches += [series for series in unassigned if sequences[id(series)] == AMBIGUOUS_T1]
        if matches:
            alternatives = " or ".join(labels[id(series)] for series in matches)
            ambiguities[name] = f"its {name} could be series {alternatives}"
    listing = tuple(
        f"series {labels[id(series)]}: {sequences[id(series)] or 'other'} "
        f"({classification.describe_series(series)})"
        for series in visit
    )
    return dataclasses.replace(case, images=images, ambiguities=ambiguities, series_listing=listing)


def _group_by_visit(all_series: Sequence[Series]) -> list[list[Series]]:
    """Groups by study. A patient's studies of one day are merged if their sequences differ."""
    studies = defaultdict(list)
    for series in all_series:
        patient = identities.get_patient_key(series)
        studies[patient, series.study_uid or series.tags["StudyDate"]].append(series)

    def get_sequences(study: Sequence[Series]) -> set[str | None]:
        return set(classification.classify_visit(study)) - {None}

    visits_by_day: dict[object, list[list[Series]]] = defaultdict(list)
    for (patient, _), study in studies.items():
        visits = visits_by_day[patient, study[0].tags["StudyDate"]]
        if visits and not get_sequences(visits[-1]) & get_sequences(study):
            visits[-1] += study
        else:
            visits.append(study)
    all_visits = [visit for visits in visits_by_day.values() for visit in visits]
    return sorted(all_visits, key=lambda visit: visit[0].paths[0])


def _propose_case_id(directories: Sequence[Path], root: Path) -> str:
    """Joins the path from `root` to the outermost of `directories` that has a specific name."""
    for directory in reversed(directories):
        parts = directory.relative_to(root).parts
        if specific := [part for part in parts if not _GENERIC_DIRECTORY.fullmatch(part)]:
            return decode_filename("_".join(specific))
    return decode_filename(root.name).lstrip(".") if root in directories else ""


def _make_labels(visit: Sequence[Series]) -> list[str]:
    """Returns the series numbers, or 5_1, 5_2 and so on where several series share one."""
    totals, counts, labels = Counter(series.number for series in visit), Counter[int](), []
    for series in visit:
        counts[series.number] += 1
        suffix = f"_{counts[series.number]}" if totals[series.number] > 1 else ""
        labels.append(f"{series.number}{suffix}")
    return labels
