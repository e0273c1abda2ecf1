"""Fine-tunes a run or an export: derives the config from it, and calls `train_model`."""

import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from brats_jax.config.loading import apply_overrides
from brats_jax.config.plugins import resolve_plugin
from brats_jax.config.schema import PositiveInt, dump_section, parse_section, validate_value
from brats_jax.config.settings import Settings
from brats_jax.data.cases import Case
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.errors import UserError
from brats_jax.finetune import defaults
from brats_jax.finetune.converted import validate_orientation
from brats_jax.finetune.result import FinetuneResult
from brats_jax.runs import resuming
from brats_jax.runs.config_source import ConfigSource
from brats_jax.runs.directory import open_run
from brats_jax.runs.members import Member
from brats_jax.runtime.storage import get_url_scheme
from brats_jax.train.case_selection import select_cases
from brats_jax.train.parents import open_parent
from brats_jax.train.run import train_model
from brats_jax.train.run_config import RunConfig

logger = logging.getLogger(__name__)

Overrides = Mapping[str, Any]


def finetune_model(
    run: os.PathLike[str] | str,
    data: Path | str,
    workdir: Path | str,
    *,
    val_data: Path | str | None = None,
    overrides: Overrides | None = None,
    models: Sequence[str] = (),
    minutes: float | None = None,
    release: str | None = None,
    trust_names: bool = False,
    pictures: bool = False,
    start_devices: Callable[[Settings], None] = lambda _: None,
) -> FinetuneResult:
    """Fine-tunes `run` on `data` in `workdir`, or continues that, and returns the scores.

    The parameters that are not listed are the flags of `brats-jax finetune` with the same names.

    Args:
      run: A run directory, a cross-validation or an export.
      overrides: Values by dotted config key. They replace the parent's and the defaults.
      models: The `file.py:name` of each plug-in in the parent's config. No other code is run.
      minutes: Sets `train.steps` to last about this long.
      start_devices: Called with the settings, before JAX's backend is first used.

    Raises:
      StopRequestedError: If a signal stopped the run. The same call continues it.
    """
    overrides, location = dict(overrides or {}), _make_absolute(run)
    _validate_arguments(location, workdir, overrides, minutes)
    data, val_data = str(data), str(val_data) if val_data else None
    find = functools.cache(functools.partial(find_cases, release=release, trust_names=trust_names))

    parent = None
    if not (settings := _read_stored_settings(workdir, location, overrides)):
        parent, settings = _derive_settings(location, find(data), overrides)
    settings = _resolve_plugins(settings, [*models, *jax.tree.leaves(overrides)])
    start_devices(settings)
    if parent and not resuming.overlaps_any_key("optimizer.rate", overrides):
        rate = defaults.choose_learning_rate(parent.load_variables())
        settings = apply_overrides(settings, {"optimizer.rate": rate})

    cases = select_cases(settings.data, data, val_data, find)
    if parent:
        validate_orientation(parent, cases.train[0])
    duration: dict[str, Any] = {"minutes": minutes}
    if not minutes and "train.steps" not in overrides:
        duration = defaults.choose_duration(len(cases.train))
    trained = train_model(
        RunConfig(settings, ConfigSource(overrides=overrides)),
        workdir,
        data=data,
        val_data=val_data,
        release=release,
        trust_names=trust_names,
        pictures=pictures,
        **duration,
    )
    result = FinetuneResult(**vars(trained))
    logger.info(f"\n{result.format_summary(len({case.patient for case in cases.validation}))}")
    return result


def _make_absolute(location: os.PathLike[str] | str) -> str:
    if scheme := get_url_scheme(location):  # `Path` drops one of its slashes.
        return f"{scheme}://{str(location).partition(':')[2].strip('/')}"
    return str(Path(location).expanduser().resolve())


def _validate_arguments(
    location: str, workdir: Path | str, overrides: Overrides, minutes: float | None
) -> None:
    if minutes is not None and (not 0 < minutes < 1e6 or "train.steps" in overrides):
        raise UserError(f"--minutes must be above 0, and replaces train.steps; got {minutes:g}.")
    if "train.init_from" in overrides:
        raise UserError(f"--run sets train.init_from; got {overrides['train.init_from']!r} too.")
    if location == _make_absolute(workdir):
        raise UserError(f"--workdir is the run to start from ({location}). Name a new directory.")


def _read_stored_settings(
    workdir: Path | str, location: str, overrides: Overrides
) -> Settings | None:
    """Returns the settings of the run in `workdir`, if the same command began it.

    It so continues even if its parent, or a default, has changed since.
    """
    try:
        stored = open_run(workdir)
    except UserError:
        return None
    is_same = stored.source and resuming.has_same_overrides(stored.source.overrides, overrides)
    if not (is_same and stored.settings.train.init_from == location):
        return None
    adjusted = {key: overrides[key] for key in resuming.ADJUSTABLE_KEYS if key in overrides}
    return apply_overrides(stored.settings, adjusted)


def _derive_settings(
    location: str, cases: Sequence[Case], overrides: Overrides
) -> tuple[Member, Settings]:
    """Returns the parent at `location`, and the settings of a new run on `cases`."""
    key = "train.init_member"
    parent = open_parent(location, validate_value(PositiveInt, overrides.get(key, 1), key))
    if parent.weight < 1:
        logger.info(
            f"This fine-tunes one network of an ensemble: {parent.name}. --config.{key}=N "
            "selects another, and predict takes several --run."
        )
    patient_count = len({case.patient for case in cases if case.ground_truth})
    values = {
        "train.init_from": location,
        "data.folds": defaults.choose_fold_count(patient_count),
        "train.validate_at_start": overrides.get("data.fold") != "all",
    }
    return parent, apply_overrides(defaults.inherit_settings(parent), {**values, **overrides})


def _resolve_plugins(settings: Settings, user_values: Sequence[Any]) -> Settings:
    """Returns `settings` with only plug-ins that are among `user_values`, matched by name."""
    trusted = [value for value in user_values if isinstance(value, str) and ":" in value]
    resolved = {
        reference: resolve_plugin(reference, trusted, settings.train.init_from)
        for reference in settings.plugin_references
    }
    config = jax.tree.map(lambda value: resolved.get(value, value), dump_section(settings))
    return parse_section(Settings, config)
