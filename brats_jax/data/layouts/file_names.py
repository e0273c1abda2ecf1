"""Parses a case's id and a file's role from the file's name, as the challenges write it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from brats_jax.data.cases import (
    EXTENSION,
    ROLE_PATTERNS,
    TRUTH,
    get_logical_path,
    normalise_name,
    parse_role,
)
from brats_jax.labels import Release

_VSD_NAME = re.compile(r"VSD\.Brain.*\.(?:MR_)?([a-z]\w*)\.(?:\d+\.)?mha", re.IGNORECASE)
_SLICER_NAME = re.compile(r"(.+)\.seg\.nrrd", re.IGNORECASE)
_OTHER_TRUTH_SUFFIXES = "GlistrBoost(?:_ManuallyCorrected)?|gtv|tumou?r[-_]seg(?:mentation)?"
_SUFFIX = rf"({'|'.join(ROLE_PATTERNS.values())}|{_OTHER_TRUTH_SUFFIXES}){EXTENSION}"
_LONGEST_SUFFIX = re.compile(rf"(?:(.+?)[_-])??{_SUFFIX}", re.IGNORECASE)
_SHORTEST_SUFFIX = re.compile(rf"(?:(.+)[_-])?{_SUFFIX}", re.IGNORECASE)
# The last word in the name of a segmentation that is automatic, or of another structure.
_NOT_GROUND_TRUTH = re.compile(
    r"(?:^|[\W_])(?:brain|parenchyma|tissues?|skull|head|ventricles?|vessels?|wm|gm|csf|atlas"
    r"|fast|synth|auto|automated|automatic|approx|pred|predicted|prediction)(?:[\W_]?mask)?$",
    re.IGNORECASE,
)


class CaseFile(NamedTuple):
    """A file, its case's directory and id, and its role: a sequence or `TRUTH`."""

    path: Path
    directory: Path
    id: str
    role: str


def parse_names(paths: Sequence[Path], release: Release | None) -> list[CaseFile]:
    """Returns those of `paths` that are named as a sequence or as a tumour's ground truth."""
    parsed = {path: file for path in paths if (file := _parse_name(path, _SHORTEST_SUFFIX))}
    roles_by_id = defaultdict(set)
    for file in parsed.values():
        roles_by_id[file.id].add(file.role)
    # "a_t2_flair" is the FLAIR of "a", unless there is a case "a_t2" with other files.
    files = [
        file if len(roles_by_id[file.id]) > 1 else _parse_name(path, _LONGEST_SUFFIX) or file
        for path, file in parsed.items()
    ]
    image_ids = {file.id for file in files if file.role != TRUTH}
    return [f for f in files if f.role != TRUTH or _is_ground_truth(f, image_ids, release)]


def is_case_directory(directory: Path, case_id: str) -> bool:
    """Returns whether `directory` is named after `case_id`.

    In 2013 the name lacks the grade, and in UCSF-PDGM it ends in "_nifti".
    """
    name = normalise_name(directory.name).removesuffix("_nifti")
    return bool(name) and normalise_name(case_id).endswith(name)


def _parse_name(path: Path, pattern: re.Pattern[str]) -> CaseFile | None:
    logical_path = get_logical_path(path)
    name, parent = logical_path.name, logical_path.parent
    # 2013, 2015 and some copies put each file in a directory that is named after the file.
    stem = re.sub(EXTENSION, "", name.lower())
    directory = parent.parent if parent.name.lower().startswith((stem, "vsd.brain")) else parent
    if (match := _VSD_NAME.fullmatch(name)) and (role := parse_role(match[1])):
        return CaseFile(path, directory, directory.name, role)
    if match := _SLICER_NAME.fullmatch(name):
        # Slicer's default name is "Segmentation", and users add the id in front or a counter.
        case_id = re.sub(r"(?i)(^|[-_ ])(seg|segmentation)(_\d+)?$", "", match[1])
        return CaseFile(path, parent, case_id or parent.name, TRUTH)
    if match := pattern.fullmatch(name):
        directory = directory if match[1] else parent
        return CaseFile(path, directory, match[1] or directory.name, parse_role(match[2]) or TRUTH)
    return None


def _is_ground_truth(file: CaseFile, image_ids: set[str], release: Release | None) -> bool:
    if file.directory.name.lower() == "automated_segm":
        return False
    if re.search(rf"gtv{EXTENSION}", get_logical_path(file.path).name.lower()):
        # Under any other label mapping, its one label would be read as a part of a tumour.
        return "men-rt" in (release.name if release else file.id.lower())
    return file.id in image_ids or not _NOT_GROUND_TRUTH.search(file.id)
