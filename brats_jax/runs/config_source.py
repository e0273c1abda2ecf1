"""The provenance of a run's config, which `config.json` records."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from brats_jax import __version__
from brats_jax.runs.code import hash_plugin_code


@dataclasses.dataclass(frozen=True)
class ConfigSource:
    """What a config was resolved from. The default stands for settings built in Python.

    Attributes:
      name: A shipped config's name, or the path of a config file.
      overrides: Values by dotted key.
      checksum: Of the code of a config file. Empty for a shipped name.
      version: The release that resolved it.
    """

    name: str = ""
    preset: str = ""
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    checksum: str = ""
    version: str = __version__


def create_config_source(name: str, preset: str, overrides: Mapping[str, Any]) -> ConfigSource:
    """Returns the source of `--config=NAME:PRESET` with `overrides`, in this release."""
    path = Path(name).expanduser()
    # In a clone, `configs/NAME.py` is a shipped config, which a release may change.
    is_shipped = path.resolve().parent == Path(__file__).resolve().parents[2] / "configs"
    references = [f"{name}:get_config"] if path.is_file() and not is_shipped else []
    return ConfigSource(
        name, preset, dict(overrides), "".join(hash_plugin_code(references).values())
    )
