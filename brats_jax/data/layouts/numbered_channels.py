"""A directory of `NAME_0000` files without a `dataset.json`, as `nnUNetv2_predict` takes it.

Only a model says which sequence each number is.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from brats_jax.data.cases import EXTENSION, Case, ImageSource, parse_patient
from brats_jax.data.layouts.dataset_json import FILE_NAME
from brats_jax.data.layouts.decathlon import DIRECTORY_NAMES
from brats_jax.data.layouts.file_names import parse_names
from brats_jax.errors import UserError
from brats_jax.labels import Release

logger = logging.getLogger(__name__)

_CHANNEL_FILE = re.compile(rf"(.+)_(00\d\d){EXTENSION}", re.IGNORECASE)
_UNSUPPORTED_FILE = re.compile(r".+_0000(\.(?:png|bmp|tiff?|gipl|mhd|npy))", re.IGNORECASE)


def has_numbered_channels(root: Path, paths: Sequence[Path]) -> bool:
    """Returns whether the directory `root`, whose files are `paths`, is in this layout."""
    names = [path.name for path in paths if path.parent == root]
    if not any(
        _CHANNEL_FILE.fullmatch(name) or _UNSUPPORTED_FILE.fullmatch(name) for name in names
    ):
        return False
    is_described = root.name.lower() in DIRECTORY_NAMES and any(
        path.name.lower() == FILE_NAME for path in root.parent.iterdir()
    )
    return not is_described and not parse_names(paths, None)


def find_cases(root: Path, paths: Sequence[Path], release: Release | None) -> list[Case]:
    """Returns the cases in `root`, whose files are `paths`, in the channel order of `release`."""
    files_by_id = defaultdict(list)
    for path in paths:
        if path.parent == root and (match := _CHANNEL_FILE.fullmatch(path.name)):
            files_by_id[match[1]].append((int(match[2]), path))
    if not files_by_id:
        ending = next(match[1] for p in paths if (match := _UNSUPPORTED_FILE.fullmatch(p.name)))
        raise UserError(
            f"The files in {root} end in {ending}. Convert them to .nii.gz, .nii, .mha or .nrrd."
        )
    if release is None:
        raise UserError(
            f"{root} has numbered channels (NAME_0000), and no {FILE_NAME} says which sequence "
            f"each is. Name it imagesTr or imagesTs, and put the {FILE_NAME} beside it."
        )
    order = ", ".join(f"_{index:04d} {name}" for index, name in enumerate(release.channel_order))
    logger.info(f"Reading the files in the model's channel order: {order}.")
    return [_create_case(case_id, files, release) for case_id, files in files_by_id.items()]


def _create_case(case_id: str, files: Sequence[tuple[int, Path]], release: Release) -> Case:
    """`files` has each file's channel index and path."""
    sequences, indices = release.channel_order, sorted(index for index, _ in files)
    images = {sequences[i]: ImageSource(path) for i, path in files if i < len(sequences)}
    # Even a model that can do without a sequence needs all: a gap may have shifted the numbers.
    errors = []
    if indices != [*range(len(sequences))]:
        errors.append(
            f"its files are numbered {', '.join(f'_{index:04d}' for index in indices)}, and the "
            f"model needs one each of _0000 to _{len(sequences) - 1:04d} ({', '.join(sequences)})"
        )
    return Case(
        id=case_id,
        patient=parse_patient(case_id),
        release=release,
        images=images or {sequences[0]: ImageSource(files[0][1])},
        ground_truth=None,
        problems=tuple(errors),
    )
