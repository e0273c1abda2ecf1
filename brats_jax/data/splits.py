"""Training and validation sets, split by patient."""

import itertools
from collections import Counter
from collections.abc import Sequence

from brats_jax.data.cases import Case
from brats_jax.data.pseudonyms import get_fold_key
from brats_jax.errors import UserError


def split_by_patient(
    cases: Sequence[Case], fold: int, fold_count: int
) -> tuple[list[Case], list[Case]]:
    """Returns the training and validation `cases` when `fold` of `fold_count` is held out.

    The folds depend on the patients' names alone, never on a seed.
    """
    patients = sorted({case.patient for case in cases}, key=get_fold_key)
    held_out = set(patients[fold::fold_count])
    if not 0 < len(held_out) < len(patients):
        raise UserError(
            f"{len(patients)} patients are too few to hold out fold {fold} of {fold_count}. "
            "Add patients, or name others with --val_data."
        )
    return (
        [case for case in cases if case.patient not in held_out],
        [case for case in cases if case.patient in held_out],
    )


def limit_cases(cases: Sequence[Case], max_count: int) -> list[Case]:
    """Returns at most `max_count` of `cases`, in order, with all visits of each patient.

    The subsets depend on the patients' names alone, and each contains all smaller ones.
    """
    visit_counts = Counter(case.patient for case in cases)
    patients = sorted(visit_counts, key=get_fold_key)
    totals = itertools.accumulate(visit_counts[patient] for patient in patients)
    kept = {patient for patient, total in zip(patients, totals, strict=True) if total <= max_count}
    if not kept:
        raise UserError(
            f"data.max_train_cases is {max_count}, and the first patient has "
            f"{visit_counts[patients[0]]} cases, which stay together. Raise it to at least that."
        )
    return [case for case in cases if case.patient in kept]
