"""Resolves `train`'s `--config`, which names a Python config or a resolved `config.json`."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from brats_jax.config.loading import (
    apply_overrides,
    load_settings,
    parse_config,
    split_preset,
    to_json_value,
)
from brats_jax.config.schema import dump_section
from brats_jax.config.settings import Settings
from brats_jax.errors import UserError
from brats_jax.runs.buckets import get_local_path
from brats_jax.runs.config_source import ConfigSource, create_config_source
from brats_jax.runtime import distributed

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """The resolved `settings` of a run, and their `source`.

    Attributes:
      name: Of the default run directory, below `runs/`.
      is_exact: Whether `settings` stand even where a run from an earlier release has other values.
    """

    settings: Settings
    source: ConfigSource = dataclasses.field(default_factory=ConfigSource)
    name: str = "run"
    is_exact: bool = True


def resolve_config(
    spec: str | os.PathLike[str] | ConfigDict,
    overrides: Mapping[str, Any] | None = None,
    default_preset: str = "paper",
) -> RunConfig:
    """Returns the config that `spec` names, with `overrides` by dotted key.

    `spec` is `NAME[:PRESET]`, `FILE.py[:PRESET]`, a run directory, a run's `config.json`, or
    the config itself.
    """
    overrides = to_json_value(overrides or {})
    if not isinstance(spec, str | os.PathLike):
        return RunConfig(parse_config(spec, overrides))
    name, preset = split_preset(os.fspath(spec), default_preset)
    path = get_local_path(name).resolve()
    is_path = "/" in name or not isinstance(spec, str)
    if is_path and (path / "config.json").is_file():
        path /= "config.json"
    if path.suffix != ".json":
        settings = load_settings(name, overrides, preset)
        source = create_config_source(name, preset, overrides)
        return RunConfig(settings, source, f"{Path(name).stem}-{preset}", is_exact=False)

    from brats_jax.runs.directory import read_config_source, read_settings  # It imports JAX.

    logger.info(f"Repeating {name}. The cases follow from --data and --val_data, as always.")
    source = read_config_source(path) or ConfigSource()
    source = dataclasses.replace(source, overrides={**source.overrides, **overrides})
    return RunConfig(
        apply_overrides(read_settings(path), overrides), source, f"{path.parent.name}-again"
    )


def broadcast_settings(settings: Settings) -> Settings:
    """Returns the `settings` of process 0, on every process."""
    return parse_config(distributed.broadcast_json(dump_section(settings)), {})


def validate_minutes(minutes: float | None, overrides: Mapping[str, Any]) -> None:
    """Raises a `UserError` if `minutes` is out of range, or `overrides` sets the steps too."""
    if minutes is not None and (not 0 < minutes < 1e6 or "train.steps" in overrides):
        raise UserError(
            f"--minutes must be above 0, and replaces --config.train.steps; got {minutes:g}."
        )
