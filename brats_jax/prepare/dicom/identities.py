"""Case IDs for DICOM visits that reveal no identifier of their headers."""

import difflib
import hashlib
import itertools
import re
import unicodedata
from collections.abc import Mapping, Sequence

from brats_jax.prepare.dicom.headers import NAME_KEYWORDS
from brats_jax.prepare.dicom.series import Series

_PLACEHOLDERS = {"anon", "anonymous", "anonymized", "anonymised", "removed", "unknown"}
_PLACEHOLDERS |= {"case", "patient", "subject", "test"}
_GENERIC_WORD = re.compile(
    r"\d+|[a-z]|sub|subj|ses|pat|pt|id|no|nr|study|visit|exam|scan|session|site|cohort|control"
    r"|baseline|follow|followup|up|pre|post|op|mri?|dicom|raw|data|brain|head|tumou?r|glioma|gbm"
    r"|[hl]gg|mets?|meningioma|brats|tcga|" + "|".join(sorted(_PLACEHOLDERS))
)


def get_patient_key(series: Series) -> tuple[str, ...]:
    """Returns a value that is equal for one patient's visits. It must not be written anywhere."""
    return tuple(series.tags[key] for key in ("PatientID", "PatientName", "PatientBirthDate"))


def identifies_patient(series: Series) -> bool:
    """Returns whether `series` has a patient name or ID other than an anonymiser's placeholder."""
    words = _split_words(f"{series.tags['PatientID']} {series.tags['PatientName']}")
    return bool(set(words) - _PLACEHOLDERS)


def make_case_id(directory_name: str, visit: Sequence[Series]) -> str:
    """Returns `directory_name`, or a digest of `visit` if that name may identify the patient."""
    if directory_name and not any(_may_identify(directory_name, series.tags) for series in visit):
        return directory_name
    key = min((series.study_uid, *get_patient_key(series)) for series in visit)
    return "case-" + hashlib.sha256(repr(key).encode()).hexdigest()[:8]


def _may_identify(name: str, tags: Mapping[str, str]) -> bool:
    words = _split_words(name)
    patient_names = " ".join(tags[keyword] for keyword in NAME_KEYWORDS)
    # A name in another script has many romanisations and encodings, so comparing text cannot
    # rule it out. Only generic words are safe then.
    is_comparable = name.isascii() and _is_plain_latin(patient_names)
    if not is_comparable and not all(map(_GENERIC_WORD.fullmatch, words)):
        return True
    joined = "".join(words)
    words += _split_words(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    return bool(re.search(r"\d+(\.\d+){3}", name)) or any(
        identifier in words
        or (len(identifier) > 3 and identifier in joined)
        # Müller's directory may be Mueller.
        or (identifier.isalpha() and difflib.get_close_matches(identifier, words, cutoff=0.8))
        for identifier in _list_identifiers(patient_names, tags) - _PLACEHOLDERS
        if len(identifier) > 1
    )


def _is_plain_latin(text: str) -> bool:
    """Returns whether `text` is ASCII but for a few accents. Misdecoded text has many or "?"."""
    letters = [character for character in text if character.isalpha()]
    accent_count = sum(not character.isascii() for character in letters)
    plain = _remove_accents(text)
    is_intact = plain.isascii() and plain.isprintable() and "?" not in plain
    return is_intact and accent_count == sum(not c.isascii() for c in text) <= len(letters) / 4


def _list_identifiers(patient_names: str, tags: Mapping[str, str]) -> set[str]:
    """Returns the names, IDs and dates in `tags`, in the forms that a directory name may have."""
    name_words = _split_words(patient_names)
    identifiers = set(name_words)
    real_words = [word for word in name_words if word.isalpha() and word not in _PLACEHOLDERS]
    identifiers.update(map("".join, itertools.permutations(real_words[:8], 2)))  # As in "liwei".
    identifiers.update(_split_words(f"{tags['ReferringPhysicianName']} {tags['InstitutionName']}"))
    for keyword in ("PatientID", "AccessionNumber", "StudyID"):
        identifiers.add("".join(_split_words(tags[keyword])))
    for digits in re.findall(r"\d{4,}", f"{tags['PatientID']} {tags['AccessionNumber']}"):
        identifiers.add(digits.lstrip("0"))
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID"):
        identifiers.add("".join(_split_words(tags[keyword]))[-5:])
    for date in (tags["StudyDate"], tags["PatientBirthDate"]):
        year, month, day = date[:4], date[4:6], date[6:8]
        identifiers.add(year[2:] + month + day)
        identifiers.update(a + b for a in (day + month, month + day) for b in (year, year[2:]))
    return identifiers


def _remove_accents(text: str) -> str:
    return "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))


def _split_words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", _remove_accents(text).casefold())
