"""Decides whether a case's patient was trained on, for every command."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from brats_jax.data.cases import Case, is_unique_patient_id
from brats_jax.data.pseudonyms import hash_patient
from brats_jax.errors import UserError

logger = logging.getLogger(__name__)

SAME_NAME = "a training patient has the same name"
SAME_IMAGES = "a training case has the same images"
SAME_PATIENT = "another scan of the patient is a training case"


class NamedCase(Protocol):
    """A `Case` or a `CachedCase`, with its patient's name in plain text."""

    @property
    def id(self) -> str: ...

    @property
    def patient(self) -> str: ...


class TrainingSet:
    """The patients and images that a model trained on.

    Args:
      entries: As in `split.json`. "patient" is a name or its digest, and "images" identifies the
        case's images.
    """

    def __init__(self, entries: Sequence[Mapping[str, str]]) -> None:
        self._patients = {hash_patient(entry["patient"]) for entry in entries}
        self.images = {entry["images"] for entry in entries}

    def has_patient_name(self, case: NamedCase) -> bool:
        """Returns whether `case` has a training patient's name, other than a serial number."""
        return hash_patient(case.patient) in self._patients and is_unique_patient_id(case.patient)

    def find_leaks(
        self, cases: Sequence[NamedCase], same_images: Collection[str]
    ) -> dict[str, str]:
        """Returns the evidence for each of `cases` whose patient was trained on, by case id.

        `same_images` has the ids of the cases whose images are in `self.images`.
        """
        matched_patients = {case.patient for case in cases if case.id in same_images}
        reasons = {}
        for case in cases:
            if self.has_patient_name(case):
                reasons[case.id] = SAME_NAME
            elif case.id in same_images:
                reasons[case.id] = SAME_IMAGES
            elif case.patient in matched_patients:
                reasons[case.id] = SAME_PATIENT
        return reasons

    def find_number_collisions(
        self, cases: Sequence[NamedCase], leaked_ids: Collection[str]
    ) -> list[str]:
        """Returns the ids, other than `leaked_ids`, that share a training patient's number."""
        return [
            case.id
            for case in cases
            if case.id not in leaked_ids and hash_patient(case.patient) in self._patients
        ]

    def find_leaked_ids(self, cases: Sequence[NamedCase], images: Sequence[str]) -> list[str]:
        """Returns the ids of the trained-on `cases` of one data set, whose digests are `images`.

        If it shares any images with the training set, it has the same serial numbers too.
        """
        pairs = zip(cases, images, strict=True)
        same_images = {case.id for case, digest in pairs if digest in self.images}
        leaked_ids = self.find_leaks(cases, same_images)
        return [
            *leaked_ids,
            *(self.find_number_collisions(cases, leaked_ids) if same_images else ()),
        ]


def refuse_shared_patients(train: Sequence[Case], validation: Sequence[Case]) -> None:
    """Raises `UserError` if `train` and `validation` share a patient or a file. Reads no voxel."""

    def resolve_path(case: Case) -> str:
        return str(case.files[0].resolve())

    training_set = TrainingSet([{"patient": c.patient, "images": resolve_path(c)} for c in train])
    refuse_leaked_ids(training_set.find_leaked_ids(validation, [*map(resolve_path, validation)]))
    if collisions := training_set.find_number_collisions(validation, ()):
        logger.info(
            f"{len(collisions)} cases of --val_data have a patient number that --data has too. "
            "They are taken to be other people, since every hospital counts from 1. If they are "
            "the same, remove them from one."
        )


def refuse_leaked_ids(leaked_ids: Sequence[str]) -> None:
    """Raises `UserError` if there are `leaked_ids`: cases of --val_data that --data includes."""
    if leaked_ids:
        raise UserError(
            f"The patients of {len(leaked_ids)} cases are in both --data and --val_data, such as "
            f"{', '.join(leaked_ids[:3])}. Remove them from one, or leave --val_data out."
        )
