"""Reads the channels and labels in a Decathlon or nnU-Net `dataset.json`.

Its file lists are often out of date, and are ignored.
"""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from brats_jax import labels
from brats_jax.data.cases import parse_role
from brats_jax.errors import UserError
from brats_jax.labels import (
    BACKGROUND,
    IGNORE_INDEX,
    MAX_LABEL_VALUE,
    LabelSchema,
    Release,
    create_brats_release,
)
from brats_jax.runtime.storage import read_json

FILE_NAME = "dataset.json"
MAX_LABEL_COUNT = IGNORE_INDEX - 1  # Labels are bytes in memory, and 0 is the background.
_IGNORE = "ignore"
_TISSUE_PATTERNS = {  # Tried in order, on lower-case letters.
    r"whole|^wt$": "WT",
    r"^(tumou?r)?core$|^tc$": "TC",
    r"edema|^ed$|snfh|flairhyper": labels.OEDEMA,
    r"nonenhanc|^netc?$|ncrnet": labels.NON_ENHANCING,
    r"necro|^ncr$": labels.NECROSIS,
    r"cyst|^cc$": labels.CYST,
    r"cavity|^rc$": labels.CAVITY,
    r"enhanc|^et$": labels.ENHANCING,
}


def read_dataset_json(directory: Path) -> Release:
    """Returns the label mapping and the channel order of the data in `directory`."""
    path = next((p for p in directory.iterdir() if p.name.lower() == FILE_NAME), None)
    if path is None:
        raise UserError(f"{directory} has no {FILE_NAME} with its channels and labels. Restore it.")
    return parse_dataset_json(read_json(path), path)


def parse_dataset_json(description: Any, path: Path) -> Release:
    """Returns the release that the JSON value `description` defines. Errors name its `path`."""
    if not isinstance(description, dict):
        raise UserError(f'{path} must be a JSON object with "channel_names" and "labels".')
    channels = description.get("channel_names") or description.get("modality")
    sequences = _parse_channels(path, channels)
    return create_release(FILE_NAME, sequences, description.get("labels"), path)


def create_release(name: str, channels: Sequence[str], stored_labels: Any, path: Path) -> Release:
    """Returns the release `name`, whose `stored_labels` are as in a `dataset.json` at `path`."""
    groups = _parse_labels(path, stored_labels)
    ignore_value = _pop_ignore_value(path, groups)
    if not 0 < (label_count := len(set().union(*groups.values()))) <= MAX_LABEL_COUNT:
        raise UserError(
            f'{path}: "labels" must have 1 to {MAX_LABEL_COUNT} values besides 0; '
            f"got {label_count}."
        )
    tissues = _match_brats_tissues(groups)
    release = (
        create_brats_release(name, tissues) if tissues else _create_custom_release(name, groups)
    )
    return dataclasses.replace(release, ignore_value=ignore_value).replace_channels(channels)


def override_release(described: Release, requested: Release | None, path: Path) -> Release:
    """Returns the release of data that the file `path` has `described`, given --release.

    `requested` replaces the label mapping, unless both name BraTS's tissues and disagree.
    """
    if requested is None:
        return described
    if described.ignore_value in requested.numbers or (
        described.scheme.is_brats
        and tuple(requested.get_value_lookup(described.scheme)) != described.numbers
    ):
        raise UserError(
            f"{path} has the labels {described.format_labels()}, and release "
            f"{requested.name} does not. Leave --release out, or correct the file."
        )
    release = dataclasses.replace(requested, ignore_value=described.ignore_value)
    has_extra_channels = {*requested.scheme.sequences} < {*described.channel_order}
    return release if has_extra_channels else release.replace_channels(described.channel_order)


def _parse_channels(path: Path, channels: Any) -> list[str]:
    items = channels.items() if isinstance(channels, dict) else ()
    names = {_parse_integer(index): name for index, name in items}
    ordered_names = [names.get(index) for index in range(len(items))]
    if not names or not all(isinstance(name, str) and name.strip() for name in ordered_names):
        raise UserError(
            f'{path}: "channel_names" (or "modality") must map each index from 0 to a name, as in '
            f'{{"0": "FLAIR", "1": "T1"}}; got {channels!r:.200}.'
        )
    sequences = [parse_role(str(name)) or str(name) for name in ordered_names]
    counts = Counter(sequences)
    return [f"{name}_{i}" if counts[name] > 1 else name for i, name in enumerate(sequences)]


def _parse_labels(path: Path, stored: Any) -> dict[str, set[int]]:
    """Returns the label values of each name in `stored`, without the background."""
    if not isinstance(stored, dict):
        raise UserError(f'{path}: "labels" must map names to label values; got {stored!r:.200}.')
    # The Decathlon and nnU-Net v1 map values to names.
    is_inverted = all(key.strip().isdigit() and isinstance(stored[key], str) for key in stored)
    groups: dict[str, set[int]] = {}
    for key, item in stored.items():
        name, value = (item, key) if is_inverted else (key, item)
        values = {_parse_integer(v) for v in (value if isinstance(value, list) else [value])}
        if not values or not all(0 <= v <= MAX_LABEL_VALUE for v in values):
            raise UserError(
                f'{path}: "labels" must give {name!r} integers from 0 to {MAX_LABEL_VALUE}; '
                f"got {value!r:.200}."
            )
        if name.strip().lower() == _IGNORE:
            groups.setdefault(_IGNORE, set()).update(values)
        elif values != {0}:
            groups.setdefault(name, set()).update(values - {0})
    return groups


def _pop_ignore_value(path: Path, groups: dict[str, set[int]]) -> int | None:
    """Removes the ignore label from `groups`, and returns its value, or None if there is none."""
    if (values := groups.pop(_IGNORE, None)) is None:
        return None
    if len(values) > 1 or values & {0}.union(*groups.values()):
        raise UserError(
            f'{path}: the label "{_IGNORE}" needs one value that neither the background (0) nor '
            f"another label has; got {sorted(values)}."
        )
    return min(values)


def _parse_integer(value: object) -> int:
    """Returns `value`, such as 2, 2.0 or "02", as a non-negative integer, or else -1."""
    match = re.fullmatch(r"(\d{1,9})(?:\.0*)?", str(value).strip())
    return int(match[1]) if match else -1


def _match_brats_tissues(groups: Mapping[str, set[int]]) -> dict[int, str] | None:
    """Returns each label value's tissue, if the names in `groups` are a brain tumour's parts."""

    def match_part(name: str) -> str | None:
        letters = re.sub("[^a-z]", "", name.lower())
        matches = (part for p, part in _TISSUE_PATTERNS.items() if re.search(p, letters))
        return next(matches, None)

    parts = {match_part(name): values for name, values in groups.items()}
    if None in parts or len(parts) < len(groups) or labels.ENHANCING not in parts:
        return None
    if "WT" in parts and "TC" in parts:
        whole, core = parts.pop("WT"), parts.pop("TC")
        *necrosis, non_enhancing = sorted(core - parts[labels.ENHANCING]) or [0]
        parts |= {labels.OEDEMA: whole - core, labels.NON_ENHANCING: {non_enhancing} - {0}}
        parts |= {labels.NECROSIS: set(necrosis)} if necrosis else {}
    elif labels.NON_ENHANCING not in parts:
        parts[labels.NON_ENHANCING] = parts.pop(labels.NECROSIS, set()) or parts.pop("TC", set())
    tissues = {min(values): str(part) for part, values in parts.items() if len(values) == 1}
    has_regions = not {"WT", "TC"}.isdisjoint(parts)
    is_complete = len(tissues) == len(parts) and labels.OEDEMA in parts and not has_regions
    return tissues if is_complete else None


def _create_custom_release(release_name: str, groups: Mapping[str, set[int]]) -> Release:
    """Returns a release in which each name in `groups` is a region, and each value a tissue."""
    values = sorted(set().union(*groups.values()))
    names = {min(group): name for name, group in groups.items() if len(group) == 1}
    tissues = {value: names.get(value, f"label {value}") for value in values}
    regions = [(name, tuple(tissues[v] for v in sorted(group))) for name, group in groups.items()]
    schema = LabelSchema((), (BACKGROUND, *tissues.values()), tuple(regions))
    return Release(release_name, schema, (0, *values))
