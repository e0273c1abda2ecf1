"""One case whose files are given individually, without a table or a download."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from brats_jax.data.cases import EXTENSION, Case, ImageSource, parse_patient
from brats_jax.data.layouts.file_names import parse_names
from brats_jax.data.layouts.releases import infer_release
from brats_jax.errors import UserError
from brats_jax.labels import CAVITY, RELEASES, LabelSchema, Release, get_release
from brats_jax.runtime.storage import decode_filename


def create_single_case(
    images: Mapping[str, Path],
    release: str | None,
    default_release: Release,
    *,
    trust_names: bool = False,
) -> Case:
    """Returns the case whose file for each sequence is in `images`.

    Its release is `release`, or else the one that its file names imply, or else `default_release`.
    """
    paths = {name: Path(os.path.abspath(path.expanduser())) for name, path in images.items()}
    case_id = _infer_case_id(list(paths.values()))
    try:
        inferred_release = infer_release(case_id, next(iter(paths.values())))
    except UserError:
        inferred_release = default_release
    # Later years kept the file names of 2023 and added the cavity, which must not be lost.
    if inferred_release.name.startswith("2023") and CAVITY in default_release.scheme.tissues:
        inferred_release = default_release
    return Case(
        id=case_id,
        patient=parse_patient(case_id),
        release=get_release(release) if release else inferred_release,
        images={name: ImageSource(path) for name, path in paths.items()},
        ground_truth=None,
        trust_names=trust_names,
    )


def find_model_release(schema: LabelSchema, training_releases: Sequence[str]) -> Release:
    """Returns the first release that has exactly the tissues of a model's `schema`.

    It tries `training_releases`, then 2023's, then all others. The fallback is the model's indices.
    """
    for name in [*training_releases, "2023-gli", *RELEASES]:
        if name in RELEASES and RELEASES[name].scheme.tissues == schema.tissues:
            return RELEASES[name]
    return Release("the model", schema, tuple(range(len(schema.tissues))))


def _infer_case_id(paths: Sequence[Path]) -> str:
    """Returns the id that the names of `paths` share, or else the first file's stem."""
    ids = {file.id for file in parse_names(paths, None)}
    stem = re.sub(EXTENSION, "", paths[0].name, flags=re.IGNORECASE)
    return decode_filename(ids.pop() if len(ids) == 1 else stem).lstrip(".") or "patient"
