"""The sequences and labels of a model that is built without a data set."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from brats_jax.data.cases import parse_role
from brats_jax.data.layouts.dataset_json import create_release
from brats_jax.errors import UserError
from brats_jax.labels import BACKGROUND, SEQUENCES, Release, get_release


def parse_release(
    name: str | None,
    sequences: Sequence[str] | int | None,
    labels: Sequence[str] | Mapping[str, Any] | None,
) -> Release:
    """Returns the release that the parameters of `build_model` describe.

    Its channels and labels keep the caller's order, which the caller's arrays have too.
    """
    if name and labels:
        raise UserError(f"release ({name}) and labels ({labels}) both name the labels. Give one.")
    if isinstance(sequences, str) or isinstance(labels, str | int):
        raise UserError(f"sequences and labels must list names; got {sequences!r} and {labels!r}.")
    release = _parse_labels(labels) if labels else get_release(name or "2021")
    if isinstance(sequences, int):
        sequences = [f"channel{index}" for index in range(sequences)]
    names = tuple(parse_role(name) or name for name in sequences or release.scheme.sequences)
    return dataclasses.replace(release, scheme=dataclasses.replace(release.scheme, sequences=names))


def _parse_labels(labels: Sequence[str] | Mapping[str, Any]) -> Release:
    """Returns the release of `labels`, whose tissues are in the order of their label values."""
    if not isinstance(labels, Mapping):
        names = [name for name in labels if name != BACKGROUND]
        labels = {name: value for value, name in enumerate(names, start=1)}
    release = create_release(
        "labels", SEQUENCES, json.loads(json.dumps(labels)), Path("build_model")
    )
    values, tissues = zip(
        *sorted(zip(release.numbers, release.scheme.tissues, strict=True)), strict=True
    )
    schema = dataclasses.replace(release.scheme, tissues=tissues)
    return dataclasses.replace(release, scheme=schema, numbers=values)
