"""Finds cases in BIDS files whose names have entities such as `acq-`, `ce-` or `run-`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from brats_jax.data.cases import EXTENSION, TRUTH, parse_role
from brats_jax.prepare.dicom import classification

_NAME = re.compile(
    rf"(sub-[a-z\d+]+(?:_ses-[a-z\d+]+)?)((?:_[a-z]+-[a-z\d+]+)*)_([a-z\d]+){EXTENSION}",
    re.IGNORECASE,
)
_NO_AGENT = re.compile(r"no|none|false|0|pre\w*|nat\w*|non\w*|no(?:contrast|gd|gad)|without")
_TUMOUR = re.compile(r"|.*(?:tumou?r|lesion|glioma|manual|expert).*")


class _BidsFile(NamedTuple):
    path: Path
    entities: dict[str, str]
    suffix: str


def group_files(paths: Sequence[Path]) -> tuple[dict[str, dict[str, list[Path]]], list[Path]]:
    """Returns the candidates for each role of each case among `paths`, and the remaining paths.

    A case is a subject's session. One whose names have no other entity is left to other layouts.
    """
    files_by_id = defaultdict(list)
    for path in paths:
        if match := _NAME.fullmatch(path.name):
            entities = dict(re.findall(r"_([a-zA-Z]+)-([^_]+)", match[2]))
            files_by_id[match[1]].append(_BidsFile(path, entities, match[3].lower()))
    cases, used = {}, set[Path]()
    for case_id, files in files_by_id.items():
        files_by_role = defaultdict(list)
        for file in files:
            if role := _get_role(file):
                files_by_role[role].append(file)
        has_entities = any(file.entities for file in files if parse_role(file.suffix))
        if has_entities and files_by_role.keys() - {TRUTH}:
            cases[case_id] = {role: _select_best(role, f) for role, f in files_by_role.items()}
            used.update(file.path for file in files)
    return cases, [path for path in paths if path not in used]


def _get_role(file: _BidsFile) -> str | None:
    entities = {key: value.lower() for key, value in file.entities.items()}
    role = TRUTH if file.suffix == "dseg" else parse_role(file.suffix)
    if role == TRUTH:
        label = "".join(entities.get(key, "") for key in ("desc", "label", "seg", "atlas"))
        # A bare "dseg" is what tissue segmentation tools write.
        is_tumour = _TUMOUR.fullmatch(label) and (label or file.suffix != "dseg")
        return TRUTH if is_tumour else None
    if entities.get("part", "mag") != "mag":
        return None
    if role == "t1" and "ce" in entities:
        return "t1" if _NO_AGENT.fullmatch(entities["ce"]) else "t1ce"
    acquisition = re.sub(r"(?<=[a-z\d])(?=[A-Z])", " ", file.entities.get("acq", ""))
    terms = classification.find_terms(acquisition)
    return "t1ce" if role == "t1" and "post" in terms and "pre" not in terms else role


def _select_best(role: str, files: Sequence[_BidsFile]) -> list[Path]:
    """Prefers raw files to derivatives, and a T2 or a FLAIR without contrast agent."""

    def get_rank(file: _BidsFile) -> tuple[bool, bool]:
        is_derivative = "derivatives" in file.path.parts or {"desc", "space"} & file.entities.keys()
        return bool(is_derivative), role in ("t2", "flair") and "ce" in file.entities

    best_rank = min(map(get_rank, files))
    return [file.path for file in files if get_rank(file) == best_rank]
