"""Turns the API's `config` argument into settings."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from brats_jax.config.defaults import to_config_dict
from brats_jax.config.loading import to_json_value
from brats_jax.config.settings import Settings
from brats_jax.errors import UserError
from brats_jax.runtime import startup
from brats_jax.runtime.storage import refuse_url
from brats_jax.train.launch import DataSources
from brats_jax.train.run_config import RunConfig, resolve_config

type Location = str | os.PathLike[str]
type Config = Location | ConfigDict
type Plugin = str | Callable[..., Any]
type Overrides = Mapping[str, Any] | None


def load_config(config: Config, overrides: Overrides = None) -> ConfigDict:
    """Returns a config with every key, validated, as a ConfigDict to read or modify.

    Args:
      config: A shipped name such as "recommended:quick", "FILE.py[:PRESET]", a ConfigDict, a run,
        or a run's `config.json`. Every function's `config` takes these. The last three have every
        value, so their spacing and patch do not follow the data.
      overrides: Values by dotted key, such as `{"train.steps": 500}`. A loss, model, head,
        optimiser, schedule or augmentation may be the function or class itself.
        `{"augment": {}}` turns all augmentation off.
    """
    return to_config_dict(resolve_config(config, parse_overrides(overrides)).settings)


def start_config(config: Config, overrides: Overrides, default_preset: str = "paper") -> RunConfig:
    """Returns `config` with `overrides`, and configures JAX for it as `train` does."""
    resolved = resolve_config(config, parse_overrides(overrides), default_preset)
    start_devices(resolved.settings)
    return resolved


def start_devices(settings: Settings | None = None) -> None:
    """Makes a command's process-wide settings, for prediction or for training with `settings`."""
    startup.reuse_freed_memory()
    if settings:
        partition_count = settings.train.spatial_partitions
        startup.configure_jax(batch_size=settings.microbatch_gcd, partition_count=partition_count)
    else:
        startup.configure_jax()


def parse_sources(
    data: Location | None, val_data: Location | None, release: str | None, trust_names: bool
) -> DataSources:
    """Returns the parameters as the flags of `train` have them: `$BRATS_DATA` is the default."""
    data = data or os.getenv("BRATS_DATA") or None
    if val_data and not data:
        raise UserError(f"val_data ({val_data}) needs data, for the training cases.")
    return DataSources(
        str(data) if data else None, str(val_data) if val_data else None, release, trust_names
    )


def parse_path(location: Location, parameter_name: str) -> Path:
    """Returns the local path `location` with `~` expanded. Errors name it `parameter_name`."""
    refuse_url(location, parameter_name)
    return Path(location).expanduser()


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    """Returns `overrides` as plain values, with `{"train": {"steps": 5}}` as `{"train.steps": 5}`.

    The first would reset the section's other keys. A section that names a plug-in is kept whole,
    and so is an empty `augment`.
    """
    merged: dict[str, Any] = {}
    for key, value in to_json_value(overrides or {}).items():
        is_section = isinstance(value, Mapping) and "." not in key and key != "tasks"
        if is_section and "name" not in value and (value or key != "augment"):
            merged |= {f"{key}.{name}": item for name, item in value.items()}
        else:
            merged[key] = value
    return merged
