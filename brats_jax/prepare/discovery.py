"""Finds raw cases: in DICOM, in BIDS, in files named after their series, and in every layout."""

import dataclasses
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from brats_jax.data.cases import EXTENSION, TRUTH, Case, ImageSource, normalise_name, parse_patient
from brats_jax.data.formats import slicer
from brats_jax.data.layouts import brats, decathlon, prepared, table
from brats_jax.data.layouts.discovery import (
    list_visible_files,
    normalise_case_names,
    resolve_data_path,
)
from brats_jax.data.layouts.file_names import parse_names
from brats_jax.data.layouts.releases import UNSTATED, infer_release
from brats_jax.errors import UserError
from brats_jax.labels import SEQUENCES, Release, get_release
from brats_jax.prepare import bids
from brats_jax.prepare.dicom import classification, identities
from brats_jax.prepare.dicom.headers import is_dicom
from brats_jax.prepare.dicom.series import Series, find_series
from brats_jax.prepare.dicom.studies import SeriesOverrides, find_visits, select_series
from brats_jax.prepare.raw_cases import RawCase

logger = logging.getLogger(__name__)

_MASK_NAME = re.compile(rf"(?:(.+?)[_-])??(?:brain[_-]?)?mask(?:\.seg)?{EXTENSION}", re.IGNORECASE)


def find_raw_cases(
    data: Path | str, release: str | None, overrides: SeriesOverrides, *, trust_names: bool = False
) -> list[RawCase]:
    """Returns the raw cases in the directory or CSV `data`, sorted by ID.

    Only a case with a ground truth needs a `release`. `overrides` selects DICOM series.
    """
    root, requested_release = resolve_data_path(data), get_release(release) if release else None
    if root.is_dir():
        cases = _find_in_directory(root, requested_release, overrides)
    else:
        listed_cases = normalise_case_names(table.find_cases(root, requested_release or UNSTATED))
        listed_cases = [*map(_drop_own_sequences, listed_cases)]
        cases = [_to_raw_case(case, _find_named_series(case), overrides) for case in listed_cases]
    if not cases:
        raise UserError(
            f"{data} holds no raw cases. Name a directory of DICOM series, or of files such as "
            "<id>_flair.nii.gz, or a CSV. Cases that are already prepared do not count."
        )
    overrides.validate_case_ids(cases)
    return [
        dataclasses.replace(
            case, release=requested_release or _infer_release(case), trust_names=trust_names
        )
        for case in sorted(cases, key=lambda case: case.id)
    ]


def make_single_raw_case(case: Case, overrides: SeriesOverrides) -> RawCase:
    """Returns `case`, whose files were named by flags, with an ID that identifies no patient."""
    first_path, candidates = case.files[0], _find_named_series(case)
    if candidates:
        directory = first_path.parent if first_path.is_dir() else first_path.parent.parent
        visit = [series for group in candidates.values() for series in group]
        case_id = identities.make_case_id(directory.name.lstrip("."), visit) if visit else "case"
        case = dataclasses.replace(case, id=case_id, patient=case_id.lower())
    raw_case = _to_raw_case(case, candidates, overrides)
    overrides.validate_case_ids([raw_case])
    return raw_case


def _drop_own_sequences(case: Case) -> Case:
    """Returns `case` with only BraTS's sequences, unless it has none of those."""
    images = {name: source for name, source in case.images.items() if name in SEQUENCES}
    return dataclasses.replace(case, images=images or case.images)


def _find_named_series(case: Case) -> dict[str, list[Series]]:
    """Returns the series of each image whose path is a DICOM file or a directory."""
    candidates = {}
    for name, (path, _) in case.images.items():
        if path.is_dir():
            candidates[name] = find_series(filter(is_dicom, _list_files(path)))
        elif not _is_volume(path) and is_dicom(path):
            siblings = find_series(filter(is_dicom, _list_files(path.parent)))
            candidates[name] = [series for series in siblings if path in series.paths]
    return candidates


def _to_raw_case(
    case: Case, candidates: Mapping[str, list[Series]], overrides: SeriesOverrides
) -> RawCase:
    errors = [f"its {name} has no readable MR series" for name, s in candidates.items() if not s]
    raw_case = RawCase(
        id=case.id,
        patient=case.patient,
        release=case.release,
        images={name: source for name, source in case.images.items() if name not in candidates},
        directory=case.files[0].parent,
        ground_truth=case.ground_truth,
        mask=case.brain_mask,
        errors=(*case.problems, *errors),
        trust_names=case.trust_names,
    )
    return select_series(raw_case, candidates, overrides, named_by_user=True)


def _find_in_directory(
    root: Path, release: Release | None, overrides: SeriesOverrides
) -> list[RawCase]:
    paths = prepared.exclude_prepared_files(_list_files(root))
    volumes = [path for path in paths if _is_volume(path)]
    all_series = find_series(path for path in paths if not _is_volume(path) and is_dicom(path))
    # Volumes in a DICOM export's directories are its conversions, its ground truth or its mask.
    export_directories = {series.paths[0].parent for series in all_series}
    export_directories |= {d for directory in export_directories for d in directory.parents} - {
        root
    }
    volume_cases = _find_volume_cases(
        [path for path in volumes if path.parent not in export_directories], release
    )
    other_directories = [case.directory for case in volume_cases if case.images]
    visits = find_visits(all_series, root, overrides, other_directories)
    visit_volumes: dict[Path, list[Path]] = {v.directory: [] for v in visits if v.directory}
    unused_count = 0
    for path in volumes:
        if owner := next((parent for parent in path.parents if parent in visit_volumes), None):
            visit_volumes[owner].append(path)
        elif path.parent in export_directories:
            unused_count += 1
    if unused_count:
        logger.warning(
            "%d volumes lie among several visits' DICOM, and are not used. Use a CSV.", unused_count
        )
    cases = []
    for case, directory in visits:
        siblings = visit_volumes[directory] if directory else []
        ground_truths = {file.path for file in parse_names(siblings, None) if file.role == TRUTH}
        ground_truths = {*ground_truths, *filter(_is_slicer_truth, siblings)}
        case = _attach_truth(
            case, sorted(p for p in ground_truths if not _MASK_NAME.fullmatch(p.name))
        )
        cases.append(_attach_mask(case, siblings, is_only_case=True))
    return cases + [c for c in volume_cases if visit_volumes.keys().isdisjoint(c.files[0].parents)]


def _find_volume_cases(paths: Sequence[Path], release: Release | None) -> list[RawCase]:
    dataset_cases, paths = decathlon.find_cases(paths, release)
    paths_by_directory = _group_by_directory(paths)
    slicer_truths = [path for path in paths if _is_slicer_truth(path)]
    bids_candidates, paths = bids.group_files([p for p in paths if not _is_slicer_file(p)])
    cases = [_make_case(case_id, candidates) for case_id, candidates in bids_candidates.items()]
    cases += _merge_directory_cases(brats.find_cases(paths, release or UNSTATED), paths)
    case_counts = Counter(case.files[0].parent for case in cases)
    raw_cases = []
    for case in normalise_case_names(dataset_cases + cases):
        raw_case, directory = _to_raw_case(case, {}, SeriesOverrides()), case.files[0].parent
        is_only_case = case_counts[directory] == 1
        raw_cases.append(
            _attach_mask(raw_case, paths_by_directory[directory], is_only_case=is_only_case)
        )
    return _attach_slicer_truths(raw_cases, slicer_truths)


def _merge_directory_cases(named_cases: Sequence[Case], paths: Sequence[Path]) -> list[Case]:
    """Treats a directory as one case wherever that finds more sequences than the files' IDs do."""
    sequence_counts: dict[Path, int] = defaultdict(int)
    for case in named_cases:
        for path in case.files if not case.problems else ():
            sequence_counts[path.parent] = max(sequence_counts[path.parent], len(case.images))
    directory_cases = {
        directory: merged
        for directory, siblings in _group_by_directory(paths).items()
        if (merged := _make_directory_case(siblings))
        and len(merged.images) > sequence_counts[directory]
        and not (merged.problems and sequence_counts[directory] > 1)
    }
    # The subdirectories of such a case hold some tool's results.
    is_outside = directory_cases.keys().isdisjoint
    cases = [case for directory, case in directory_cases.items() if is_outside(directory.parents)]
    return cases + [case for case in named_cases if is_outside(case.files[0].parents)]


def _make_directory_case(paths: Sequence[Path]) -> Case | None:
    """Returns the case of a directory whose files are named after their series, if it is one."""
    suffix_roles = {file.path: file.role for file in parse_names(paths, None)}
    candidates = defaultdict(list)
    for path in paths:
        described = classification.classify_description(re.sub(EXTENSION, "", path.name.lower()))
        role = suffix_roles.get(path)
        # The end of "T1_post_FLAIR" or of "post_ax_T1" is not a suffix.
        if described and role in (None, "flair", "t1"):
            role = described
        if role:
            candidates[role].append(path)
    if len(candidates.keys() - {TRUTH}) < 2:
        return None
    return _make_case(paths[0].parent.name, candidates)


def _make_case(case_id: str, candidates: Mapping[str, Sequence[Path]]) -> Case:
    """Returns a case with an error for each role that has several `candidates`."""
    return Case(
        id=case_id,
        patient=parse_patient(case_id),
        release=UNSTATED,
        images={role: ImageSource(paths[0]) for role, paths in candidates.items() if role != TRUTH},
        ground_truth=next(iter(candidates.get(TRUTH, ())), None),
        problems=tuple(
            f"its {role} could be {' or '.join(path.name for path in paths)}; keep one, or name it "
            "in a CSV"
            for role, paths in candidates.items()
            if len(paths) > 1
        ),
    )


def _attach_slicer_truths(cases: Sequence[RawCase], paths: Sequence[Path]) -> list[RawCase]:
    """Gives each of `paths` to the case that it is named after, or else to the nearest case."""
    ids_by_key = {normalise_name(case.id): case.id for case in cases}
    ids_below = defaultdict(set)
    for case in cases:
        for directory in (case.directory, *case.directory.parents):
            ids_below[directory].add(case.id)
    ground_truths = defaultdict(list)
    for path in paths:
        name = normalise_name(path.name)
        prefixes = [name[: match.start()] for match in re.finditer(r"[-_ .]", name)]
        owners = {ids_by_key[prefix] for prefix in prefixes if prefix in ids_by_key}
        nearest = next((ids_below[parent] for parent in path.parents if ids_below[parent]), set())
        if len(nearest) == 1 or owners:
            ground_truths[max(nearest if len(nearest) == 1 else owners, key=len)].append(path)
    if unused_count := len(paths) - sum(map(len, ground_truths.values())):
        logger.warning(
            "%d .seg.nrrd files belong to no single case, and are not used. Name each "
            "<id>.seg.nrrd, or use a CSV.",
            unused_count,
        )
    return [_attach_truth(case, ground_truths[case.id]) for case in cases]


def _attach_truth(case: RawCase, paths: Sequence[Path]) -> RawCase:
    paths = [case.ground_truth, *paths] if case.ground_truth else paths
    ambiguities = dict(case.ambiguities)
    if len(paths) > 1:
        ambiguities[TRUTH] = f"{len(paths)} files could be its truth; keep one, or name it in a CSV"
    return dataclasses.replace(case, ground_truth=next(iter(paths), None), ambiguities=ambiguities)


def _attach_mask(case: RawCase, siblings: Sequence[Path], *, is_only_case: bool) -> RawCase:
    def is_own_mask(path: Path) -> bool:
        if not (match := _MASK_NAME.fullmatch(path.name)):
            return False
        has_case_id = normalise_name(match[1] or "") == normalise_name(case.id)
        return has_case_id or (is_only_case and (not match[1] or "brain" in path.name.lower()))

    paths, errors = list(filter(is_own_mask, siblings)), case.errors
    if len(paths) > 1:
        errors += (f"{len(paths)} files could be its mask; keep one, or name it in a CSV",)
    return dataclasses.replace(case, mask=next(iter(paths), case.mask), errors=errors)


def _infer_release(case: RawCase) -> Release:
    if case.release != UNSTATED or not case.files:
        return case.release
    try:
        return infer_release(case.id, case.files[0])
    except UserError:
        return UNSTATED


def _list_files(directory: Path) -> list[Path]:
    try:
        return list_visible_files(directory)
    except PermissionError:  # The path can name a patient.
        raise UserError(
            "A directory of raw scans may not be read. Change its permissions; "
            "`find DIRECTORY -type d ! -readable` lists it."
        ) from None


def _group_by_directory(paths: Sequence[Path]) -> dict[Path, list[Path]]:
    groups = defaultdict(list)
    for path in paths:
        groups[path.parent].append(path)
    return groups


def _is_slicer_file(path: Path) -> bool:
    return path.name.lower().endswith(slicer.SUFFIX)


def _is_slicer_truth(path: Path) -> bool:
    return _is_slicer_file(path) and not _MASK_NAME.fullmatch(path.name)


def _is_volume(path: Path) -> bool:
    return bool(re.search(EXTENSION, path.name.lower()))
