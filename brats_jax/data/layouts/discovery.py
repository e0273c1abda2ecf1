"""Finds the cases in a download, in one case's directory or in a CSV.

To add a layout, write a module beside this one that turns file paths into `Case`s, and call it in
`find_cases`.
"""

import dataclasses
import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from brats_jax.data.cases import Case, ImageSource, normalise_name, parse_patient
from brats_jax.data.formats.files import describe_broken_link, is_broken_link
from brats_jax.data.layouts import brats, decathlon, numbered_channels, prepared, table
from brats_jax.data.layouts.file_names import is_case_directory
from brats_jax.data.pseudonyms import hash_patient
from brats_jax.errors import UserError
from brats_jax.labels import SEQUENCES, Release, get_release
from brats_jax.runtime.storage import decode_filename, refuse_url

logger = logging.getLogger(__name__)


def find_cases(
    data: Path | str,
    release: str | None = None,
    *,
    trust_names: bool = False,
    model_release: Release | None = None,
) -> list[Case]:
    """Returns the cases in the directory or CSV `data`, sorted by id, without reading voxels.

    `release` names the label mapping of every case. `trust_names` skips the check for swapped
    sequences when a case is read. `model_release` is that of a model which will predict the cases:
    it gives the channel order and the label mapping where the data does not.
    """
    root, requested_release = resolve_data_path(data), get_release(release) if release else None
    if not root.is_dir():
        cases = table.find_cases(root, requested_release, model_release)
    elif numbered_channels.has_numbered_channels(root, paths := list_visible_files(root)):
        if model_release and requested_release:
            model_release = requested_release.replace_channels(model_release.channel_order)
        cases = numbered_channels.find_cases(root, paths, model_release)
    else:
        prepared_cases, remaining_paths = prepared.find_prepared_cases(paths, requested_release)
        decathlon_cases, remaining_paths = decathlon.find_cases(remaining_paths, requested_release)
        cases = (
            prepared_cases + decathlon_cases + brats.find_cases(remaining_paths, requested_release)
        )
        cases += _find_missing_cases(cases, root, paths)
    if not cases:
        raise UserError(
            f"{data} holds no cases. Name an unpacked BraTS download, with files such as "
            "<id>_flair.nii.gz or <id>-t2f.nii.gz, or a directory with dataset.json and imagesTr. "
            "DICOM needs `brats-jax prepare`, or `predict --raw`."
        )
    cases = [dataclasses.replace(c, trust_names=c.trust_names or trust_names) for c in cases]
    return sorted(_flag_duplicate_ids(normalise_case_names(cases)), key=lambda case: case.id)


def resolve_data_path(data: Path | str) -> Path:
    """Returns the absolute path of `data`, which must be an existing directory or CSV."""
    refuse_url(data, "The data")
    root = Path(os.path.abspath(os.path.expanduser(data)))
    if is_broken_link(root):
        raise UserError(describe_broken_link(root))
    if not root.exists():
        raise UserError(
            f"{data} does not exist. Name a BraTS download, a case's directory or a CSV."
        )
    if not root.is_dir() and root.suffix.lower() not in (".csv", ".tsv", ".txt"):
        raise UserError(f"{data} is a file. Name a directory of cases, unpacked, or a CSV.")
    return root


def normalise_case_names(cases: Sequence[Case]) -> list[Case]:
    """Returns `cases` with ids that are valid Unicode, and with one spelling for each patient.

    A name with only one spelling keeps it, and so keeps its fold.
    """

    def get_key(patient: str) -> str:
        # Spreadsheets turn 007 into 7, and pandas into 7.0.
        return re.sub(r"^0*(\d+)(?:\.0)?$", r"\1", normalise_name(patient))

    patients = [decode_filename(case.patient).lower() for case in cases]
    # `prepared.json` has a digest, and another case can have that patient's name in plain text.
    names = {digest: name for name in sorted(patients) if (digest := hash_patient(name)) != name}
    patients = [names.get(patient, patient) for patient in patients]
    shortest_spellings: dict[str, str] = {}
    for patient in sorted(patients, key=lambda name: (len(name), name)):
        shortest_spellings.setdefault(get_key(patient), patient)
    return [
        dataclasses.replace(
            case, id=decode_filename(case.id), patient=shortest_spellings[get_key(name)]
        )
        for case, name in zip(cases, patients, strict=True)
    ]


def select_labelled_cases(cases: Sequence[Case], data: Path | str) -> list[Case]:
    """Returns the `cases` that have a ground truth or should. `data` names them in messages."""
    selected = [case for case in cases if case.ground_truth or case.expects_ground_truth]
    if not selected and (line := cases[0].table_line) and not line.has_ground_truth_column:
        raise UserError(f"{data} has no column for the ground truth. Add one with the title seg.")
    if not selected:
        raise UserError(f"No case in {data} has a segmentation. Name labelled (training) data.")
    if len(selected) < len(cases):
        logger.info(f"Leaving out {len(cases) - len(selected)} unlabelled cases in {data}.")
    return selected


def list_visible_files(root: Path) -> list[Path]:
    """Returns the files below `root` that are not hidden. Follows each linked directory once."""

    def raise_error(error: OSError) -> None:
        if Path(error.filename).name != "lost+found":
            raise error

    paths, visited = [], set()
    for directory, children, names in os.walk(root, onerror=raise_error, followlinks=True):
        if (real_path := os.path.realpath(directory)) in visited:
            children.clear()
            continue
        visited.add(real_path)
        children[:] = sorted(c for c in children if not c.startswith((".", "__MACOSX")))
        paths += [Path(directory, name) for name in sorted(names) if not name.startswith(".")]
    return paths


def _find_missing_cases(cases: Sequence[Case], root: Path, paths: Sequence[Path]) -> list[Case]:
    """Returns a case with an error for each case directory that is empty or a broken link."""
    # A link without a file suffix pointed to a directory: of one case, or of a whole grade.
    links = [path for path in paths if is_broken_link(path) and not path.suffix[1:].isalpha()]
    if links and not cases:
        raise UserError(describe_broken_link(links[0]))
    siblings = {link: max(cases, key=lambda case: bool(case.ground_truth)) for link in links}
    return [
        dataclasses.replace(
            sibling,
            id=directory.name,
            patient=parse_patient(directory.name),
            images={SEQUENCES[0]: ImageSource(directory / f"{directory.name}_flair.nii.gz")},
            ground_truth=None,
            expects_ground_truth=sibling.expects_ground_truth
            or (directory in links and bool(sibling.ground_truth)),
            problems=(
                describe_broken_link(directory)
                if directory in links
                else f"{directory} holds no scans; download it again",
            ),
        )
        for directory, sibling in (siblings | _find_empty_directories(cases, root)).items()
    ]


def _find_empty_directories(cases: Sequence[Case], root: Path) -> dict[Path, Case]:
    """Returns each directory without scans that is named like a sibling case, with that case."""

    def get_name_pattern(name: str) -> tuple[str, bool]:
        return "0" * len(name) if name.isdigit() else name[:6].lower(), name[-1].isdigit()

    used_directories = {d for case in cases for file in case.files for d in file.parents}
    examples_by_parent = {
        directory.parent: (directory, case)
        for case in cases
        for directory in case.files[0].parents[:2]
        if is_case_directory(directory, case.id)
    }
    return {
        directory: sibling
        for parent, (sibling_directory, sibling) in examples_by_parent.items()
        if parent.is_relative_to(root)
        for directory in sorted(set(parent.iterdir()) - used_directories)
        if (directory.is_dir() or is_broken_link(directory))
        and get_name_pattern(directory.name) == get_name_pattern(sibling_directory.name)
    }


def _flag_duplicate_ids(cases: list[Case]) -> list[Case]:
    counts = Counter(normalise_name(case.id) for case in cases)

    def add_error(case: Case) -> Case:
        error = f"{case.files[0]} belongs to one of several cases with this id (a duplicate)"
        return dataclasses.replace(case, problems=(*case.problems, error))

    return [add_error(case) if counts[normalise_name(case.id)] > 1 else case for case in cases]
