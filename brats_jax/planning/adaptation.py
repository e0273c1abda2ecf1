"""Makes a run's default geometry follow its data, where that is no BraTS release."""

import ast
import logging
import math
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from brats_jax.config.data_settings import DataSettings, format_spacing
from brats_jax.config.loading import apply_overrides
from brats_jax.config.settings import Settings
from brats_jax.data.volumes import SPACING_TOLERANCE
from brats_jax.planning.fingerprint import Fingerprint
from brats_jax.planning.suggestions import GEOMETRY_KEYS, suggest_geometry
from brats_jax.runs.config_source import ConfigSource
from brats_jax.runs.resuming import flatten_settings, overlaps_any_key

logger = logging.getLogger(__name__)


def adapt_to_data(
    settings: Settings,
    source: ConfigSource,
    fingerprint: Fingerprint,
    reference: Settings | None = None,
) -> Settings:
    """Returns `settings` with the spacing, patch, tile and pooling that suit the data.

    Nothing changes for a BraTS release, nor does a key that the user has set in `source`.

    Args:
      reference: The settings of the run that is resumed, or else of `train.init_from`. The values
        are then taken from it, and no image is read.
    """
    changes = find_changes(settings, source, fingerprint, reference)
    if changes and not reference:
        logger.info(describe_changes(changes))
    return apply_overrides(settings, changes) if changes else settings


def find_changes(
    settings: Settings, source: ConfigSource, fingerprint: Fingerprint, reference: Settings | None
) -> dict[str, Any]:
    """Returns the overrides that `adapt_to_data` applies for the same arguments."""
    if fingerprint.is_brats_release:
        return {}
    fixed_keys, current = find_fixed_keys(settings, source), flatten_settings(settings)
    if reference:
        is_same_model = reference.model.name == settings.model.name
        keys = {*(GEOMETRY_KEYS if is_same_model else ["data.spacing"])} - fixed_keys
        values = {key: value for key, value in flatten_settings(reference).items() if key in keys}
    else:
        values = suggest_geometry(settings, fingerprint, fixed_keys)
    return {key: value for key, value in values.items() if value != current.get(key)}


def describe_changes(changes: Mapping[str, Any]) -> str:
    """Returns the message that announces the result of `find_changes`."""
    return (
        "The data is no BraTS release, so these defaults follow it. A flag sets another value.\n"
        f"  {format_overrides(changes)}"
    )


def find_fixed_keys(settings: Settings, source: ConfigSource) -> set[str]:
    """Returns those of `GEOMETRY_KEYS` that the user has set, by a flag or in a config file."""
    names = _find_assigned_names(Path(source.name).expanduser()) if source.checksum else set()
    if settings.data.spacing != DataSettings().spacing:
        names.add("spacing")
    return {
        key
        for key in GEOMETRY_KEYS
        if overlaps_any_key(key, source.overrides) or key.rpartition(".")[2] in names
    }


def describe_resampling(fingerprint: Fingerprint, settings: DataSettings) -> str:
    """Returns a sentence on which cases are resampled to `settings.spacing`, and from what."""
    target, spacings = format_spacing(settings.spacing), fingerprint.spacings
    resampled = spacings[(abs(spacings / settings.voxel_size - 1) >= SPACING_TOLERANCE).any(1)]
    if not len(resampled):
        return f"The model's voxels are {target}, as the scans' are, so nothing is resampled."
    median = np.median(resampled, axis=0).tolist()
    return (
        f"Resampling {len(resampled)} of {len(spacings)} cases to {target} (data.spacing), from a "
        f"median of {format_spacing(median)}. That gives them "
        f"{math.prod(median) / math.prod(settings.voxel_size):.3g} times the voxels."
    )


def format_overrides(overrides: Mapping[str, Any]) -> str:
    """Returns `overrides`, which has dotted keys, as flags for a shell."""
    return " ".join(f"--config.{k}={shlex.quote(format_value(v))}" for k, v in overrides.items())


def format_value(value: Any) -> str:
    """Returns `value` as a flag takes it, with no space and no outer parentheses."""
    if isinstance(value, tuple) and len(value) > 1:
        return repr(value).replace(" ", "")[1:-1]
    return str(value)


def _find_assigned_names(config_path: Path) -> set[str]:
    """Returns the last part of each key that the file, or one that it uses, may assign.

    A config's value cannot show whether the file set it or took it from a shipped config.
    """
    names, paths = set(), [config_path]
    for path in paths:
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Attribute(attr=name, ctx=ast.Store()) | ast.keyword(arg=str(name)):
                    names.add(name)
                case (
                    ast.Constant(value=str(text))
                    | ast.ImportFrom(module=str(text))
                    | ast.alias(name=text)
                ) if len(text) < 200:
                    names.add(text.rpartition(".")[2])
                    sibling = path.parent / f"{Path(text.partition('.py')[0]).name}.py"
                    if sibling not in paths and sibling.is_file():
                        paths.append(sibling)
    return names
