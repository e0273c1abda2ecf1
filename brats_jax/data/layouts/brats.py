"""The challenges' own layouts, in which a file's name gives its case and its role."""

import filecmp
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from brats_jax.data.cases import TRUTH, Case, ImageSource, normalise_name, parse_patient
from brats_jax.data.formats.tables import read_table
from brats_jax.data.layouts.file_names import CaseFile, is_case_directory, parse_names
from brats_jax.data.layouts.releases import infer_release
from brats_jax.errors import UserError
from brats_jax.labels import Release


def find_cases(paths: Sequence[Path], release: Release | None) -> list[Case]:
    """Returns the cases among `paths`. Without `release`, each case's names decide it."""
    files_by_id = defaultdict(list)
    for file in _assign_unmatched_truths(_prefix_ids_with_grade(parse_names(paths, release))):
        files_by_id[normalise_name(file.id)].append(file)
    groups = [_remove_redundant_files(files) for files in files_by_id.values()]
    labelled_directories = {_get_collection(f) for g in groups for f in g if f.role == TRUTH}
    has_2020_cases = any(case_id.startswith("brats20_") for case_id in files_by_id)
    earlier_ids = _read_2019_ids(paths) if has_2020_cases else {}

    releases, release_errors = {}, {}
    for first, *_ in groups:
        try:
            releases[first] = release or infer_release(first.id, first.path)
        except UserError as error:
            release_errors[first] = error
    if release_errors and not releases:
        raise next(iter(release_errors.values()))

    def create_case(files: list[CaseFile]) -> Case:
        first, paths_by_role = files[0], {file.role: file.path for file in reversed(files)}
        errors = [
            f"{file.path} is a duplicate: {paths_by_role[file.role]} is also its {file.role}"
            for file in files
            if file.path != paths_by_role[file.role]
        ]
        if first in release_errors:  # An unrelated file must not stop the other cases.
            errors.append(f"{first.path} is not named like the others. {release_errors[first]}")
        return Case(
            id=first.id,
            patient=parse_patient(earlier_ids.get(first.id.lower(), first.id)),
            release=releases.get(first) or next(iter(releases.values())),
            images={
                role: ImageSource(path) for role, path in paths_by_role.items() if role != TRUTH
            },
            ground_truth=paths_by_role.get(TRUTH),
            expects_ground_truth=_get_collection(first) in labelled_directories,
            problems=tuple(errors),
        )

    return [create_case(files) for files in groups]


def _is_in_case_directory(file: CaseFile) -> bool:
    return is_case_directory(file.directory, file.id)


def _get_collection(file: CaseFile) -> Path:
    """Returns the directory that holds the case of `file` and its sibling cases."""
    return file.directory.parent if _is_in_case_directory(file) else file.directory


def _prefix_ids_with_grade(files: list[CaseFile]) -> list[CaseFile]:
    """In 2013 and 2015 both grades use the same directory names, so such ids get the grade."""

    def get_grade(file: CaseFile) -> str:
        name = file.directory.parent.name.upper()
        return name if name in ("HG", "LG", "HGG", "LGG") else ""

    def needs_prefix(file: CaseFile) -> bool:
        if file.id not in grades_by_id or not get_grade(file):
            return False
        return file.id.isdigit() or len(grades_by_id[file.id]) > 1

    grades_by_id = defaultdict(set)
    for file in files:
        if file.path.name.upper().startswith("VSD."):
            grades_by_id[file.id].add(get_grade(file))
    return [f._replace(id=f"{get_grade(f)}_{f.id}") if needs_prefix(f) else f for f in files]


def _assign_unmatched_truths(files: list[CaseFile]) -> list[CaseFile]:
    """Gives a ground truth with an unknown id, as in case 355 of 2020, to its directory's case."""
    ids_by_directory = defaultdict(set)
    for file in files:
        if file.role != TRUTH:
            ids_by_directory[file.directory].add(file.id)
    image_ids = set().union(*ids_by_directory.values())
    labelled_ids = {file.id for file in files if file.role == TRUTH}

    def get_case_id(file: CaseFile) -> str:
        ids = ids_by_directory[file.directory]
        is_unmatched = file.id not in image_ids and len(ids) == 1 and not ids & labelled_ids
        return min(ids) if is_unmatched else file.id

    return [file._replace(id=get_case_id(file)) for file in files]


def _remove_redundant_files(files: list[CaseFile]) -> list[CaseFile]:
    """Drops identical copies outside the case's directory, and files of a lower priority."""

    def get_priority(file: CaseFile) -> int:
        # TCIA corrected its labels, 2013 has coarser ones, and viewers save NRRD beside NIfTI.
        name = file.path.name.lower()
        if name.endswith(".nrrd"):
            return -1
        return 1 if "manuallycorrected" in name or "_3more" in name else 0

    def is_superseded(file: CaseFile, other: CaseFile) -> bool:
        if other.role != file.role or other == file:
            return False
        if get_priority(other) != get_priority(file):
            return get_priority(other) > get_priority(file) and other.directory == file.directory
        is_outside = _is_in_case_directory(other) and not _is_in_case_directory(file)
        return is_outside and _has_same_content(other.path, file.path)

    return [file for file in files if not any(is_superseded(file, other) for other in files)]


def _has_same_content(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and filecmp.cmp(first, second, shallow=False)


def _read_2019_ids(paths: Sequence[Path]) -> dict[str, str]:
    """Returns the 2019 id for each lower-case 2020 id, from `name_mapping.csv` among `paths`."""
    id_pairs = [
        (row.cells.get("brats_2020_subject_id"), row.cells["brats_2019_subject_id"])
        for path in paths
        if path.name.lower() == "name_mapping.csv"
        for row in read_table(path, ["brats_2019_subject_id"]).rows
    ]
    return {new.lower(): old for new, old in id_pairs if new and old not in ("", "NA")}
