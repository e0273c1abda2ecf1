"""Selects the cases that a run trains and validates on."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from brats_jax.config.data_settings import DataSettings
from brats_jax.data.cases import Case
from brats_jax.data.layouts.discovery import select_labelled_cases
from brats_jax.data.leakage import refuse_shared_patients
from brats_jax.data.phantoms import write_default_phantoms
from brats_jax.data.splits import limit_cases, split_by_patient
from brats_jax.errors import UserError

logger = logging.getLogger(__name__)


class CaseSplit(NamedTuple):
    """A run's labelled cases. No patient is in both lists."""

    train: list[Case]
    validation: list[Case]


def get_phantom_data() -> str:
    """Returns the directory of the default phantoms, and logs that it is used."""
    directory = write_default_phantoms()
    logger.info(
        f"No data was named, so this uses generated phantoms, in {directory}.\n"
        "Their scores say nothing about real scans. For those, add --data=DIR or set BRATS_DATA."
    )
    return str(directory)


def select_cases(
    settings: DataSettings,
    data: str | None,
    val_data: str | None,
    find_cases: Callable[[str], list[Case]],
) -> CaseSplit:
    """Returns the cases of `data` (default: phantoms), with `val_data` or a fold to validate.

    `settings.max_train_cases` limits the training cases, and never changes the validation cases.
    """
    split = _split_cases(settings, data, val_data, find_cases)
    if settings.max_train_cases:
        return split._replace(train=limit_cases(split.train, settings.max_train_cases))
    return split


def _split_cases(
    settings: DataSettings,
    data: str | None,
    val_data: str | None,
    find_cases: Callable[[str], list[Case]],
) -> CaseSplit:
    data = data or get_phantom_data()
    cases = select_labelled_cases(find_cases(data), data)
    if not val_data and settings.fold == "all":
        return CaseSplit(cases, [])
    if not val_data:
        return CaseSplit(*split_by_patient(cases, int(settings.fold or 0), settings.folds))
    if settings.fold is not None:
        raise UserError(
            f"data.fold ({settings.fold}) and --val_data both choose the validation cases. "
            "Give one."
        )
    validation = select_labelled_cases(find_cases(val_data), val_data)
    refuse_shared_patients(cases, validation)
    return CaseSplit(cases, validation)
