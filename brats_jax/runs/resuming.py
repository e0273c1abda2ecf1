"""Decides whether a command continues the run in a directory, and with which settings."""

import functools
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict

from brats_jax.config.loading import apply_overrides, to_json_value
from brats_jax.config.schema import dump_section
from brats_jax.config.settings import Settings
from brats_jax.errors import UserError, make_list_error
from brats_jax.runs import checkpoints, earlier_configs, migrations
from brats_jax.runs.config_source import ConfigSource
from brats_jax.runs.directory import (
    Run,
    open_run,
    read_config_source,
    read_settings,
    read_stored_config,
    write_run,
)
from brats_jax.runtime.output_kinds import RUN

logger = logging.getLogger(__name__)

PROGRESS_FILES = ("checkpoints", "best", "metrics.jsonl")
RUN_FILES = (
    "config.json",
    "split.json",
    "inherited.json",
    *PROGRESS_FILES,
    "tensorboard",
    "report.html",
)
# These may differ when a run resumes. Any other change makes a different experiment.
ADJUSTABLE_KEYS = (
    "train.steps",
    "train.log_every",
    "train.checkpoint_every",
    "train.validate_every",
    "train.validation_losses",
    "train.patience",
    "train.remat",
    "train.spatial_partitions",
    "train.log_gradient_norms",
)

Differences = dict[str, tuple[Any, Any]]  # (stored value, requested value) by dotted key.


def has_progress(directory: Path) -> bool:
    """Returns whether `directory` holds a run that has logged or saved a step."""
    has_files = any((directory / name).exists() for name in PROGRESS_FILES)
    return has_files and (directory / "config.json").exists()


def find_earlier_values(
    directory: Path,
    requested: Settings,
    explicit_keys: Collection[str] = (),
    source: ConfigSource | None = None,
) -> Differences:
    """Returns the values that a release has changed since the run in `directory` began.

    The result is empty if `requested` also differs from that run in any other way.

    Args:
      explicit_keys: The keys that the user has overridden. They keep their requested values.
      source: What `requested` was resolved from.
    """
    if not has_progress(directory):
        return {}
    config_path = directory / "config.json"
    stored, stored_source = read_settings(config_path), read_config_source(config_path)
    differences = _find_differences(stored, requested)
    if stored_source:
        if not (source and _is_same_command(stored_source, source)):
            return {}
        changed_keys = {*explicit_keys} & {*ADJUSTABLE_KEYS}  # The run had the others too.
    elif flatten_settings(stored).keys() - _flatten_config(read_stored_config(config_path)).keys():
        # Format 1 or 2, from before a key was added. A config with every key needs no revision.
        changed_keys = _find_changes_by_user(stored, requested, explicit_keys)
    else:
        return {}
    revised = {key: pair for key, pair in differences.items() if key not in changed_keys}
    return revised if changed_keys <= {*ADJUSTABLE_KEYS} else {}


def share_earlier_values(
    requested: Settings, differences: Differences, explicit_keys: Collection[str]
) -> Settings:
    """Returns `requested` with the stored values of `differences`, which are another run's.

    It keeps each of `explicit_keys`, and each value in which it differs from that run's request.
    """
    config = dump_section(requested)

    def get_value(key: str) -> Any:
        return functools.reduce(lambda section, name: section.get(name, {}), key.split("."), config)

    shared = {
        key: pair
        for key, pair in differences.items()
        if get_value(key) == pair[1] and not overlaps_any_key(key, explicit_keys)
    }
    return restore_earlier_values(requested, shared)


def restore_earlier_values(requested: Settings, differences: Differences) -> Settings:
    """Returns `requested` with the stored values of `differences`, from `find_earlier_values`."""
    return apply_overrides(requested, {key: stored for key, (stored, _) in differences.items()})


def get_config_to_store(directory: Path, requested: Settings) -> dict[str, Any]:
    """Returns the config that `directory` holds once its run has continued with `requested`.

    A run that can continue keeps the keys that it was stored with, so a study's digest of it
    does not change when a release adds a key.
    """
    if not has_progress(directory):
        return dump_section(requested)
    config_path = directory / "config.json"
    differences = _find_differences(read_settings(config_path), requested)
    if differences.keys() - {*ADJUSTABLE_KEYS, *find_earlier_values(directory, requested)}:
        return dump_section(requested)
    config = read_stored_config(config_path)
    for key in filter(differences.__contains__, ADJUSTABLE_KEYS):
        config["train"][key.removeprefix("train.")] = differences[key][1]
    return config


def initialise_run_directory(run: Run) -> None:
    """Writes `run` to its directory. Raises `UserError` if that holds anything but the same run."""
    RUN.claim_paths(run.directory / name for name in RUN_FILES)
    if has_progress(run.directory):
        _require_same_experiment(open_run(run.directory), run)
        if checkpoints.read_best_info(run.directory) and not checkpoints.get_latest_step(
            run.directory
        ):
            raise UserError(
                f"{run.directory} has trained, but its checkpoints are gone, so it cannot "
                "continue. Choose another --workdir; train.init_from can start from its weights."
            )
        migrations.pseudonymise_best_info(run.directory)
    write_run(run, get_config_to_store(run.directory, run.settings))


def flatten_settings(settings: Settings) -> Mapping[str, Any]:
    """Returns the values of `settings` by dotted key."""
    return _flatten_config(dump_section(settings))


def overlaps_any_key(key: str, keys: Collection[str]) -> bool:
    """Returns whether one of the dotted `keys` equals `key`, contains it or is contained in it."""
    return any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in keys)


def has_same_overrides(stored: Mapping[str, Any], requested: Mapping[str, Any]) -> bool:
    """Returns whether two commands' overrides are equal, apart from `ADJUSTABLE_KEYS`."""
    first, second = (
        to_json_value({key: value for key, value in items if key not in ADJUSTABLE_KEYS})
        for items in (stored.items(), requested.items())
    )
    return first == second


def _flatten_config(config: dict[str, Any]) -> Mapping[str, Any]:
    return flatten_dict(config, is_leaf=_is_single_value, sep=".")


def _is_single_value(path: tuple[str, ...], _: Any) -> bool:
    return path[-1:] == ("centres",) or ".".join(path) in migrations.REVISED


def _find_changes_by_user(
    stored: Settings, requested: Settings, explicit_keys: Collection[str]
) -> set[str]:
    """Returns the keys in which `requested` differs from a run of format 1 or 2, less revisions."""
    stored_config, config = dump_section(stored), dump_section(requested)
    candidates = (
        {
            key
            for key, pair in _compare_configs(stored_config, earlier).items()
            if pair not in migrations.REVISED.get(key, ()) or overlaps_any_key(key, explicit_keys)
        }
        for earlier in [config, *earlier_configs.list_earlier_forms(config, explicit_keys)]
    )
    return min(candidates, key=lambda keys: (len(keys - {*ADJUSTABLE_KEYS}), len(keys)))


def _find_differences(stored: Settings, requested: Settings) -> Differences:
    return _compare_configs(dump_section(stored), dump_section(requested))


def _compare_configs(stored: dict[str, Any], requested: dict[str, Any]) -> Differences:
    """A section in which the two have different keys counts as one value."""

    def compare_values(old: Any, new: Any, path: tuple[str, ...]) -> Differences:
        is_section = isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys()
        if not is_section or _is_single_value(path, old):
            return {} if old == new else {".".join(path): (old, new)}
        children = (compare_values(old[name], new[name], (*path, name)) for name in sorted(old))
        return {key: pair for child in children for key, pair in child.items()}

    return compare_values(stored, requested, ())


def _is_same_command(stored: ConfigSource, requested: ConfigSource) -> bool:
    """Returns whether another release was given the same config, preset and overrides."""
    is_same = has_same_overrides(stored.overrides, requested.overrides) and all(
        getattr(stored, field) == getattr(requested, field)
        for field in ("name", "preset", "checksum")
    )
    return is_same and bool(stored.name) and stored.version != requested.version


def _require_same_experiment(stored: Run, requested: Run) -> None:
    changes = [
        f"{key} was {old!r}, and is now {new!r}"
        for key, (old, new) in _find_differences(stored.settings, requested.settings).items()
        if key not in ADJUSTABLE_KEYS
    ]
    if (stored.fingerprint, stored.schema) != (requested.fingerprint, requested.schema):
        changes.append("the data or its split differs")
    changes += [
        f"{reference} was edited"
        for reference, checksum in requested.code.items()
        if stored.code.get(reference, checksum) != checksum
    ]
    old_steps, new_steps = stored.settings.train.steps, requested.settings.train.steps
    saved_step = checkpoints.get_latest_step(stored.directory)
    if new_steps != old_steps and new_steps <= saved_step:
        changes.append(f"it has trained for {saved_step} steps, so cannot shrink to {new_steps}")
    if changes:
        heading = (
            f"{stored.directory} holds a different experiment. Choose another --workdir, or "
            f"continue that one with --config={stored.directory / 'config.json'}"
        )
        raise make_list_error(heading, changes[:8])
    if new_steps != old_steps:
        logger.info(
            f"{'Extending' if new_steps > old_steps else 'Shortening'} the run from {old_steps} to "
            f"{new_steps} steps. The schedules and phases fit the new length, so the learning rate "
            "can jump."
        )
