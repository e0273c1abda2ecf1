"""Digests that replace case ids and patient names in files that users share."""

import hashlib
import re
from collections.abc import Mapping

from brats_jax.data.cases import is_unique_patient_id, normalise_name, parse_patient

# The ids of public data sets. No part of a match is free text, so none can hold a name.
_PUBLIC_ID = re.compile(
    r"brats2021_phantom\d+"
    r"|brats1[789]_(?:cbica_[a-z]{3}|(?:2013|tcia\d*|tmc|mda|uab|washu)_[sw]?\d+)_\d"
    r"|brats\d*_(?:training_|validation_|(?:2013|tcia)_pat\d+_)?\d+"
    r"|brats-(?:gli|ssa|men-rt|men|met|ped|goat)(?:-\d+){0,2}"
    r"|upenn-gbm-\d+(?:_\d+)?|ucsf-pdgm-\d+(?:_fu\d+d)?|tcga-[a-z\d]{2}-[a-z\d]\d[a-z\d]{2}",
    re.IGNORECASE | re.ASCII,
)
# Ids that are kept: those, a short serial number (not a record number or date), or a pseudonym.
_ANONYMOUS_ID = re.compile(
    rf"(?:{_PUBLIC_ID.pattern}|case)(?:~[\da-f]{{12}})?"
    r"|(?:case|patient|subject|sub|scan|[a-z])?[-_ ]?\d{1,4}(?:_ses-\d{1,2})?",
    _PUBLIC_ID.flags,
)
_PATIENT_DIGEST = re.compile(r"sha256:[\da-f]{32}")


def hash_patient(patient: str) -> str:
    """Returns a digest that is equal for all spellings and visits of `patient`. Idempotent."""
    if _PATIENT_DIGEST.fullmatch(patient):
        return patient
    return f"sha256:{_hash_text(parse_patient(normalise_name(patient)))[:32]}"


def pseudonymise_patient(patient: str, case_id: str) -> str:
    """Returns the digest of `patient`, or `patient` if it is a number or derives from `case_id`.

    A number is kept because its digest would match another hospital's patient. Idempotent.
    """
    is_kept = patient == parse_patient(case_id) or not is_unique_patient_id(patient)
    return patient if is_kept else hash_patient(patient)


def get_fold_key(patient: str) -> str:
    """Returns the sort key that assigns folds. A normalised name and its digest have one key."""
    is_digest = _PATIENT_DIGEST.fullmatch(patient)
    return patient.removeprefix("sha256:") if is_digest else _hash_text(patient)[:32]


def pseudonymise_case_id(case_id: str) -> str:
    """Returns `case_id` if it cannot hold a name, or else `PREFIX~DIGEST`. Idempotent.

    The prefix is "case", or a public id within `case_id`, which gives the tumour type and marks
    phantoms.
    """
    if _ANONYMOUS_ID.fullmatch(case_id):
        return case_id
    public_id = _PUBLIC_ID.search(case_id)
    return f"{public_id[0] if public_id else 'case'}~{_hash_text(case_id)[:12]}"


def pseudonymise_entry(entry: Mapping[str, str]) -> dict[str, str]:
    """Returns a copy of an `entry` of `split.json` whose "id" and "patient" hold no name."""
    case_id, patient = pseudonymise_case_id(entry["id"]), hash_patient(entry["patient"])
    return {**entry, "id": case_id, "patient": patient}


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
