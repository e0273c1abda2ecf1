"""The commands as functions."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from brats_jax.api.configs import (
    Config,
    Location,
    Overrides,
    Plugin,
    parse_overrides,
    parse_path,
    parse_sources,
    start_config,
    start_devices,
)
from brats_jax.api.models import load
from brats_jax.config.loading import to_json_value
from brats_jax.convert.run import convert_model
from brats_jax.data.layouts.discovery import find_cases, select_labelled_cases
from brats_jax.errors import UserError
from brats_jax.evaluate.run import evaluate_runs
from brats_jax.evaluate.summaries import EvaluationResult
from brats_jax.finetune.result import FinetuneResult
from brats_jax.finetune.run import finetune_model
from brats_jax.inference.ensemble import Ensemble
from brats_jax.plan.result import PlanResult
from brats_jax.plan.run import plan_run
from brats_jax.reporting.case_selection import DEFAULT_IMAGES, ImageOptions
from brats_jax.runtime import logs
from brats_jax.train.dataset import Dataset
from brats_jax.train.result import TrainResult
from brats_jax.train.run import train_model
from brats_jax.train.run_config import validate_minutes


@logs.print_messages()
def train(
    config: Config,
    data: Location | None = None,
    *,
    workdir: Location | None = None,
    val_data: Location | None = None,
    overrides: Overrides = None,
    release: str | None = None,
    trust_names: bool = False,
    minutes: float | None = None,
    profile: bool = False,
    pictures: bool = False,
) -> TrainResult:
    """Trains or continues a run, as `brats-jax train` does, and returns its result.

    Args:
      config, overrides: As for `load_config`.
      data: A download, an nnU-Net data set or a CSV. The default is `$BRATS_DATA`, or else
        generated phantoms.
      workdir: The run's directory or gs:// URL. The default is `runs/CONFIG-PRESET`.
      val_data: The validation cases. The default is a fold of `data`.
      release, trust_names, minutes, profile, pictures: As the command's flags.

    Raises:
      StopRequestedError: If an interrupt stopped the run. The same call continues it.
    """
    validate_minutes(minutes, parse_overrides(overrides))
    sources = parse_sources(data, val_data, release, trust_names)
    return train_model(
        start_config(config, overrides, "paper" if sources.data else "demo"),
        str(workdir) if workdir else None,
        **sources._asdict(),
        profile=profile,
        minutes=minutes,
        pictures=pictures,
    )


def evaluate(
    model: Ensemble | Location | Sequence[Location],
    data: Dataset | Location,
    *,
    output: Location | None = None,
    held_out: bool = False,
    metrics: Sequence[Plugin] = (),
    figures: bool = False,
    rules: str | None = None,
    release: str | None = None,
    trust_names: bool = False,
) -> EvaluationResult:
    """Predicts and scores cases, as `brats-jax evaluate` does, and returns the scores.

    Args:
      model: From `load`, or what `load` takes, such as the result of `train`.
      data: Labelled cases, as for `train`; or a `Dataset`, for its validation cases.
      output: A directory for the predictions, the tables and `report.html`. None writes nothing.
      held_out: Skip the patients that the model trained on.
      metrics: Your own metrics, as functions or "FILE.py:function".
      figures, rules, release, trust_names: As the command's flags.
    """
    if not isinstance(model, Ensemble):
        model = load(model) if isinstance(model, str | os.PathLike) else load(*model)
    if isinstance(data, Dataset):
        cases, images = data.cases.validation, DEFAULT_IMAGES
        if not cases:
            raise UserError("The Dataset has no validation cases. Give load_dataset a val_data.")
    else:
        cases = select_labelled_cases(
            find_cases(str(data), release, trust_names=trust_names), str(data)
        )
        images = ImageOptions(data=str(data), release=release)
    return evaluate_runs(
        model,
        cases,
        parse_path(output, "output") if output else None,
        year=rules and str(rules),
        held_out=held_out,
        images=images,
        metrics=metrics,
        figures=figures,
    )


@logs.print_messages()
def finetune(
    run: Location,
    data: Location,
    workdir: Location,
    *,
    overrides: Overrides = None,
    models: Sequence[Plugin] = (),
    **options: Any,
) -> FinetuneResult:
    """Fine-tunes `run` on `data`, as `brats-jax finetune` does. The result is like `train`'s.

    Its table has the validation Dice before and after.

    Args:
      overrides, models: As for `load_config` and `load`.
      options: `val_data`, `minutes`, `release`, `trust_names` and `pictures`, as the flags.
    """
    return finetune_model(
        run,
        str(data),
        str(workdir),
        overrides=parse_overrides(overrides),
        models=to_json_value(models),
        start_devices=start_devices,
        **options,
    )


def convert(model: Location, output: Location, **options: Any) -> Path:
    """Converts an nnU-Net model or a MONAI bundle to the export `output`, and returns that path.

    Args:
      options: `folds` (such as `["0", "1"]`), `checkpoint_name` and `trust_trainer`, as the flags
        of `brats-jax convert`.
    """
    start_devices()
    convert_model(parse_path(model, "model"), path := parse_path(output, "output"), **options)
    return path


def plan(
    config: Config, data: Location | None = None, *, overrides: Overrides = None, **options: Any
) -> PlanResult:
    """Returns what `brats-jax plan` finds, with the keys of its JSON as attributes.

    Args:
      options: `device`, `device_count`, `release` and `trust_names`, as the flags.
    """
    return plan_run(start_config(config, overrides), data=str(data) if data else None, **options)
