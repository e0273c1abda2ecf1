"""Finds a config file, applies overrides to it and validates the result."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from brats_jax.config.defaults import to_config_dict
from brats_jax.config.named_losses import named_loss
from brats_jax.config.objects import register_object
from brats_jax.config.plugins import load_object, wrap_plugin_errors
from brats_jax.config.schema import dump_section, parse_section
from brats_jax.config.settings import Settings
from brats_jax.errors import UserError, make_unknown_name_error

PRESETS = ("paper", "full", "quick", "demo")


def load_settings(
    spec: str, overrides: Mapping[str, Any] | None = None, preset: str = "paper"
) -> Settings:
    """Returns the validated settings of a config.

    Args:
      spec: `file.py[:preset]` or `shipped_name[:preset]`.
      overrides: Values by dotted config key, applied in order.
      preset: Used if `spec` names none.
    """
    name, preset = split_preset(spec, preset)
    config = call_getter(find_file(name), "get_config", preset, ConfigDict)
    return parse_config(config, overrides or {})


def load_config(
    spec: str, overrides: Mapping[str, Any] | None = None, preset: str = "paper"
) -> ConfigDict:
    """Returns what `load_settings` does, as a ConfigDict that a config file can modify."""
    return to_config_dict(load_settings(spec, overrides, preset))


def apply_overrides(settings: Settings, overrides: Mapping[str, Any]) -> Settings:
    """Returns a validated copy of `settings` with `overrides`, which has dotted config keys."""
    return parse_config(dump_section(settings), overrides)


def parse_config(config: Any, overrides: Mapping[str, Any]) -> Settings:
    """Returns the validated settings of the ConfigDict or dict `config`, with `overrides`.

    An override may add a key. Validation then decides whether its section accepts it.
    """
    values = to_json_value(config)
    for key, value in overrides.items():
        *path, name = key.split(".")
        value = to_json_value(value)
        if re.fullmatch(r"tasks\.\w+\.loss", key) and isinstance(value, str):
            value = to_json_value(named_loss(value))
        _get_section(values, path)[name] = value
    return parse_section(Settings, values)


def shipped(name: str, preset: str) -> ConfigDict:
    """Returns the shipped config `name` with `preset`, for another config file to modify."""
    return call_getter(_find_shipped_file(name, "configs"), "get_config", preset, ConfigDict)


def split_preset(spec: str, default: str) -> tuple[str, str]:
    """Returns the name and the preset in `spec`, `name[:preset]`. The latter may be `default`."""
    match = re.fullmatch(r"(.+):(\w+)", spec)
    if match and match[2] not in PRESETS:
        raise make_unknown_name_error("preset", match[2], PRESETS)
    return (match[1], match[2]) if match else (spec, default)


def find_file(name: str, kind: str = "configs") -> Path:
    """Returns the file `name`, or else the shipped one of a `kind`, "configs" or "experiments"."""
    path = Path(name).expanduser()
    if path.is_file() and path.suffix == ".py":
        return path
    if path.is_file() and path.suffix:
        raise UserError(f"{name} is not a Python file. Name one, or a shipped name.")
    try:
        shipped_path = _find_shipped_file(path.stem, kind)
    except UserError as error:
        raise UserError(f"There is no file {name}. {error}") from error
    if name not in (path.stem, f"{path.stem}.py", f"{kind}/{path.stem}.py"):
        raise UserError(f"There is no file {name}. For the shipped one, write {path.stem}.")
    return shipped_path


def get_shipped_directory(kind: str = "configs") -> Path:
    """Returns the directory `kind`: inside the package in a wheel, and beside it in a clone."""
    package = Path(__file__).parents[1]
    return package / kind if (package / kind).is_dir() else package.parent / kind


def to_json_value(config: Any) -> Any:
    """Returns `config` as it would be read back from JSON, but with tuples for lists."""

    def convert_lists(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: convert_lists(item) for key, item in value.items()}
        return tuple(map(convert_lists, value)) if isinstance(value, list) else value

    def convert_object(value: object) -> object:
        if isinstance(value, ConfigDict):
            return value.to_dict()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "__array__"):
            return value.__array__().tolist()
        if callable(value):
            return register_object(value)
        raise UserError(f"Configs hold plain values; got {value!r}. Name code as 'file.py:name'.")

    try:
        return convert_lists(json.loads(json.dumps(config, default=convert_object)))
    except TypeError as error:
        raise UserError(f"A config has a dict that JSON cannot store: {error}.") from error


def call_getter[T](path: Path, name: str, preset: str, result_type: type[T], **keywords: Any) -> T:
    """Returns the function `name` in the file `path`, called with `preset` and `keywords`."""
    getter = load_object(f"{path}:{name}")
    with wrap_plugin_errors(path):
        result = getter(preset, **keywords)
    if not isinstance(result, result_type):
        raise UserError(f"{name} in {path} must return a {result_type.__name__}; got {result!r}.")
    return result


def _find_shipped_file(name: str, kind: str) -> Path:
    files = {file.stem: file for file in get_shipped_directory(kind).glob("[!_]*.py")}
    if name not in files:
        raise make_unknown_name_error("shipped name", name, files)
    return files[name]


def _get_section(config: dict[str, Any], path: list[str]) -> dict[str, Any]:
    section = config
    for depth, name in enumerate(path):
        parent, key = ".".join(path[:depth]), ".".join(path[: depth + 1])
        if parent == "augment.extra":
            section.setdefault(name, {})
        if name not in section:
            raise make_unknown_name_error(
                "config section", key, [f"{parent}.{n}".lstrip(".") for n in section]
            )
        # A plug-in that was given as a string becomes a dict, to take options.
        if isinstance(section[name], str) and key in ("model", "optimizer", "optimizer.schedule"):
            section[name] = {"name": section[name]}
        elif isinstance(section[name], str) and parent.endswith((".extra", ".loss")):
            section[name] = {"fn": section[name]}
        section = section[name]
        if not isinstance(section, dict):
            raise UserError(f"The config key {key} is a value ({section!r}), so it has no keys.")
    return section
