"""A cross-validation directory: one run per fold, and `crossval.json` once all are scored."""

import dataclasses
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from brats_jax.config.loading import apply_overrides
from brats_jax.config.schema import PositiveInt, validate_value
from brats_jax.errors import UserError
from brats_jax.runs.directory import open_run
from brats_jax.runs.members import Member, create_member
from brats_jax.runtime.storage import read_json

RESULT_NAME = "crossval.json"


class CrossValidationResult(BaseModel):
    """The content of `crossval.json`. `thresholds` is the fitted value of `predict.specks`."""

    fold_count: PositiveInt = Field(alias="folds")
    thresholds: dict[str, Any] = Field(alias="specks")


def get_fold_directory(workdir: Path, fold: int) -> Path:
    """Returns the run directory of the fold with index `fold`."""
    return workdir / f"fold{fold}"


def is_cross_validation(directory: Path) -> bool:
    """Returns whether `directory` is a cross-validation, finished or not."""
    return get_fold_directory(directory, 0).is_dir() and not (directory / "config.json").exists()


def load_fold_members(workdir: Path, name: str) -> list[Member]:
    """Returns each fold's run as `name/foldN`, with equal weights and the fitted thresholds."""
    path = workdir / RESULT_NAME
    if not path.exists():
        raise UserError(f"{workdir} is an unfinished cross-validation. Run its command again.")
    result, members = validate_value(CrossValidationResult, read_json(path), str(path)), []
    for fold in range(result.fold_count):
        member = create_member(open_run(get_fold_directory(workdir, fold)), f"{name}/fold{fold}")
        settings = apply_overrides(member.settings, {"predict.specks": result.thresholds})
        members.append(dataclasses.replace(member, settings=settings, weight=1 / result.fold_count))
    return members
