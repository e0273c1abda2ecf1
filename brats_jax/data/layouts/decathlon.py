"""The Decathlon and nnU-Net raw layouts: `imagesTr`, `labelsTr` and `dataset.json`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from brats_jax.data.cases import EXTENSION, Case, ImageSource, get_logical_path, parse_patient
from brats_jax.data.layouts.dataset_json import FILE_NAME, override_release, read_dataset_json
from brats_jax.labels import Release

DIRECTORY_NAMES = ("imagestr", "imagests", "labelstr", "labelsts")


def find_cases(paths: Sequence[Path], release: Release | None) -> tuple[list[Case], list[Path]]:
    """Returns the cases of every such data set among `paths`, and the remaining paths."""
    paths_by_root, remaining_paths = defaultdict(list), []
    for path in paths:
        if _get_directory_name(path) in DIRECTORY_NAMES and re.search(EXTENSION, path.name.lower()):
            paths_by_root[get_logical_path(path).parent.parent].append(path)
        else:
            remaining_paths.append(path)
    cases = [c for root in paths_by_root for c in _create_cases(root, paths_by_root[root], release)]
    return cases, remaining_paths


def _create_cases(root: Path, paths: list[Path], release: Release | None) -> list[Case]:
    described_release = read_dataset_json(root)
    sequences = described_release.channel_order
    release = override_release(described_release, release, root / FILE_NAME)
    images: dict[str, dict[str, ImageSource]] = defaultdict(dict)
    errors = defaultdict(list)
    for path in (p for p in paths if _get_directory_name(p).startswith("images")):
        case_id, sources = (
            _get_stem(path),
            {s: ImageSource(path, i) for i, s in enumerate(sequences)},
        )
        if (match := re.fullmatch(r"(.+)_(00\d\d)", case_id)) and int(match[2]) < len(sequences):
            case_id, sources = match[1], {sequences[int(match[2])]: ImageSource(path)}
        if sources.keys() & images[case_id].keys():
            errors[case_id].append(f"{path} is a duplicate of another image of this case")
        images[case_id] |= sources
    # Beside a training set, the test set's labels stay unread, so that nothing trains on them.
    has_training_set = any(_get_directory_name(path) == "imagestr" for path in paths)
    label_directories = {"labelstr"} if has_training_set else {"labelstr", "labelsts"}
    # `--data` can be imagesTr itself, whose labels are then not among `paths`.
    listed_paths = set(paths)
    ground_truths = {
        _get_stem(path): path
        for directory in root.iterdir()
        if directory.name.lower() in label_directories
        for path in [*directory.glob("[!.]*"), *directory.glob("[!.]*.nii/[!.]*")]
        if not path.is_dir() and (_get_stem(path) in images or path in listed_paths)
    }
    return [
        Case(
            id=case_id,
            patient=parse_patient(case_id),
            release=release,
            images=images[case_id],
            ground_truth=ground_truths.get(case_id),
            expects_ground_truth=bool(ground_truths)
            and any(_get_directory_name(s.path) == "imagestr" for s in images[case_id].values()),
            problems=tuple(errors[case_id]),
        )
        for case_id in sorted({*images, *ground_truths})
    ]


def _get_directory_name(path: Path) -> str:
    return get_logical_path(path).parent.name.lower()


def _get_stem(path: Path) -> str:
    return re.sub(EXTENSION, "", get_logical_path(path).name, flags=re.IGNORECASE)
