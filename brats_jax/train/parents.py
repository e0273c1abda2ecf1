"""`train.init_from`: the parent of a run, and what the run inherits besides its weights."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from brats_jax.config.schema import dump_section
from brats_jax.data.cache import CachedCase
from brats_jax.data.cases import Case
from brats_jax.data.leakage import TrainingSet
from brats_jax.data.normalisation import (
    Normalisations,
    fit_normalisations,
    get_channel_normalisation,
)
from brats_jax.errors import UserError
from brats_jax.labels import LabelSchema
from brats_jax.runs.buckets import get_local_path
from brats_jax.runs.members import Member
from brats_jax.runs.opening import open_members

logger = logging.getLogger(__name__)


def open_parent(location: str, member_number: int = 1) -> Member:
    """Returns the network with `member_number`, counted from 1, of the model at `location`."""
    members = open_members(get_local_path(location), location)
    if not 0 < member_number <= len(members):
        raise UserError(
            f"train.init_member must be from 1 to {len(members)}, the number of networks in "
            f"{location}; got {member_number}."
        )
    return members[member_number - 1]


def align_schema(schema: LabelSchema, reference: LabelSchema) -> LabelSchema:
    """Returns `schema` with its sequences and labels in the order of `reference`, if they match.

    Cases are read by name, so each channel then means the same as in the reference's weights.
    """

    def get_labels(schema: LabelSchema) -> tuple[set[str], dict[str, set[str]]]:
        return set(schema.tissues), {name: set(tissues) for name, tissues in schema.regions}

    if set(schema.sequences) == set(reference.sequences):
        schema = dataclasses.replace(schema, sequences=reference.sequences)
    if get_labels(schema) == get_labels(reference):
        schema = dataclasses.replace(reference, sequences=schema.sequences)
    return schema


def inherit_normalisations(
    parent: Member, cases: Sequence[Case], sequences: Sequence[str]
) -> Normalisations:
    """Returns the normalisation of each of `sequences`: `parent`'s, or one fitted to `cases`."""
    by_name = {
        name: get_channel_normalisation(parent.normalisations, index)
        for index, name in enumerate(parent.schema.sequences)
    }
    if new_names := [name for name in sequences if name not in by_name]:
        by_name.update(zip(new_names, fit_normalisations(cases, new_names), strict=True))
    return tuple(by_name[name] for name in sequences)


def get_lineage(parent: Member) -> Mapping[str, Any]:
    """Returns the fields `inherited` and `unlisted` of a `Run` that starts from `parent`."""
    unlisted = parent.record if parent.is_exported else parent.unlisted
    return {"inherited": parent.trained_on or (), "unlisted": unlisted and dump_section(unlisted)}


def refuse_inherited_leakage(
    parent: Member, training: Sequence[CachedCase], validation: Sequence[CachedCase]
) -> None:
    """Raises `UserError` if `parent` trained on a patient of `validation`."""
    cases = [*validation, *training]  # A match in `training` shows that it is the same data set.
    seen_ids = TrainingSet(parent.trained_on or ()).find_leaked_ids(
        cases, [c.image_digest for c in cases]
    )
    if leaked_ids := [case.id for case in validation if case.id in seen_ids]:
        raise UserError(
            f"{parent.name} trained on {len(leaked_ids)} of the validation cases, such as "
            f"{leaked_ids[0]}. Use its fold, or other --val_data."
        )
    if validation and parent.has_unlisted_cases:
        logger.warning(
            f"{parent.name} does not list all its training patients, as an export names none. "
            "The validation scores hold only if it never saw the validation patients."
        )
