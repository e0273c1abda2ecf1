"""Infers a case's release from its id, its directories and its grid."""

import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path

from brats_jax.data.cases import Case, parse_vsd_number
from brats_jax.data.formats import files
from brats_jax.errors import UserError
from brats_jax.labels import RELEASES, Release

# The release of a prepared case without a ground truth. `predict` uses its model's label mapping.
UNSTATED = dataclasses.replace(RELEASES["2024-gli"], name="unstated")
_GLIOMA_YEARS: dict[tuple[int, ...], int] = {(240, 240, 155): 2023, (182, 218, 182): 2024}
_RELEASE_WITH_SKULL = re.compile(r"202[4-9]-(ped|men-rt)")
_PAEDIATRIC_DOWNLOAD = re.compile(r"(^|[^a-z]|brats)ped|brats[\W_]?2026")


def infer_release(case_id: str, file: Path) -> Release:
    """Returns the release of the case `case_id`, given any one `file` of it.

    Label values are never used: the same values denote different tissues in different years.
    """
    name = case_id.lower()
    if parse_vsd_number(file.name):
        return RELEASES["2015" if "pat" in name else "2013"]
    if year := re.match(r"brats(?:20)?(17|18|19|20|21)_", name):
        return RELEASES["20" + year[1]]
    if name.startswith("tcga-"):
        return RELEASES["2017"]
    if name.startswith(("upenn-gbm-", "ucsf-pdgm-")):
        return RELEASES["2021"]
    if task := re.match(r"brats-(gli|ssa|men-rt|men|met|ped|goat)-\d", name):
        return _infer_task_release(task[1], case_id, file)
    raise create_ambiguous_release_error(case_id, list(RELEASES))


def is_released_skull_stripped(case: Case) -> bool:
    """Returns whether `case` is named as part of a skull-stripped download.

    The release alone is no evidence: a lab's own scans can use its label mapping.
    """
    is_download = re.match(r"brats|tcga-|upenn-gbm-|ucsf-pdgm-|[hl]gg?_", case.id.lower())
    name = case.release.name
    return bool(is_download) and name in RELEASES and not _RELEASE_WITH_SKULL.fullmatch(name)


def create_ambiguous_release_error(case_id: str, candidates: list[str]) -> UserError:
    """Returns the error for the case `case_id`, whose release can be any of `candidates`."""
    return UserError(
        f"The file names of case {case_id} do not determine its label mapping. "
        f"Say so with --release, one of: {', '.join(sorted(candidates))}."
    )


def _infer_task_release(task: str, case_id: str, file: Path) -> Release:
    names = sorted(name for name in RELEASES if name.partition("-")[2] == task)
    directories = list(file.parents)
    if task == "ped":
        # The label mappings conflict, so only a paediatric download's own name is evidence.
        directories = [d for d in directories if _PAEDIATRIC_DOWNLOAD.search(d.name.lower())]
    year = _find_download_year(directories)
    if task == "ped" and not year:
        raise create_ambiguous_release_error(case_id, names)
    # 2025's gliomas are those of 2023 and 2024 together. Otherwise the grid tells those apart.
    if task == "gli" and year < 2025:
        year = _GLIOMA_YEARS.get(_read_shape(file), year)
    # A task without a release in that year used its latest. Without a year the earliest is safe:
    # later gliomas and metastases only add label 4, which the earliest release refuses.
    return RELEASES[max((name for name in names if int(name[:4]) <= year), default=names[0])]


def _find_download_year(directories: Iterable[Path]) -> int:
    """Returns the year in the first of `directories` that is named like a download, or 0."""
    for directory in directories:
        if year := re.search(r"brats(?:\D*20)?(2[3-6])(?!\d)", directory.name, re.IGNORECASE):
            return 2000 + int(year[1])
    return 0


def _read_shape(file: Path) -> tuple[int, ...]:
    try:
        return files.read_grid(file).shape
    except UserError:
        return ()  # The error is reported with the case's others when it is read.
