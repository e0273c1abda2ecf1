"""The layout that `prepare` writes: a directory per case, with a record of patient and release."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from brats_jax.data.cases import Case
from brats_jax.data.layouts import brats
from brats_jax.data.layouts.releases import UNSTATED, create_ambiguous_release_error
from brats_jax.data.own_release import parse_release
from brats_jax.errors import UserError
from brats_jax.labels import RELEASES, Release, get_release
from brats_jax.runtime.storage import read_json

RECORD_NAME = "prepared.json"


def find_prepared_cases(
    paths: Sequence[Path], release: Release | None
) -> tuple[list[Case], list[Path]]:
    """Returns the prepared cases among `paths`, and the remaining paths.

    `release` overrides the one in each record.
    """
    paths_by_directory = defaultdict(list)
    for path in paths:
        paths_by_directory[path.parent].append(path)
    cases = [
        case
        for path in paths
        if path.name == RECORD_NAME
        for case in _read_cases(path, paths_by_directory[path.parent], release)
    ]
    return cases, exclude_prepared_files(paths)


def exclude_prepared_files(paths: Sequence[Path]) -> list[Path]:
    """Returns those of `paths` that are not in a prepared case's directory."""
    case_directories = {path.parent for path in paths if path.name == RECORD_NAME}
    return [path for path in paths if path.parent not in case_directories]


def make_record(patient: str, release: Release, *, trust_names: bool) -> dict[str, Any]:
    """Returns the part of `prepared.json` that this module reads."""
    is_known = release in (UNSTATED, RELEASES.get(release.name))
    stored_release = release.name if is_known else dataclasses.asdict(release)
    return {"patient": patient, "release": stored_release, "trust_names": trust_names}


def _read_cases(record_path: Path, paths: Sequence[Path], release: Release | None) -> list[Case]:
    record = read_json(record_path)
    try:
        release = release or _parse_release(record["release"])
        patient, trust_names = str(record["patient"]), bool(record["trust_names"])
    except (KeyError, TypeError) as error:
        raise UserError(
            f"{record_path} is not as prepare wrote it. Prepare the case again."
        ) from error
    cases = brats.find_cases(paths, release)
    if release == UNSTATED and (labelled := [case for case in cases if case.ground_truth]):
        raise create_ambiguous_release_error(
            labelled[0].id, list(RELEASES)
        )  # The ground truth was added later.
    return [dataclasses.replace(case, patient=patient, trust_names=trust_names) for case in cases]


def _parse_release(stored: str | Mapping[str, Any]) -> Release:
    if isinstance(stored, str):
        return UNSTATED if stored == UNSTATED.name else get_release(stored)
    return parse_release(stored)
