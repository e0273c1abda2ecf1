"""Converts what run formats 1 and 2 stored to the current format."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from brats_jax.config.loading import to_json_value
from brats_jax.config.named_losses import named_loss
from brats_jax.data.pseudonyms import pseudonymise_case_id
from brats_jax.labels import CYST, Anatomy, LabelSchema
from brats_jax.runs.checkpoints import Arrays, Checkpoint, read_best_info
from brats_jax.runtime.storage import write_json

_SHARES = {"gamma": 0.2, "bias_field": 0.2, "noise": 0.15, "blur": 0.1, "thick_slices": 0.2}
ARTEFACTS = {name: {"fn": "", "share": share} for name, share in _SHARES.items()}
COMPONENT_THRESHOLDS = {
    r: {"largest": 1000, "sure_part": n} for r, n in [("WT", 250), ("TC", 80), ("ET", 80)]
}
_CORE = {"brain": 0.5, "core": 0.25}

# Values of the shipped configs that changed after a run of format 1 or 2 could store them, as
# (stored, in release 0.2.0). The table is frozen: later formats record their `ConfigSource`.
REVISED: dict[str, Sequence[tuple[Any, Any]]] = {
    "optimizer.roles": [("by_shape", "by_layer")],
    "optimizer.decay_on": [(("hidden", "output"), ("hidden", "output", "scale", "shift"))],
    "optimizer.bias_rate": [(1.0, 2.0)],
    "data.inside": [(True, False)],
    "data.pool": [(0, 64), (0, 32)],
    "tasks.main.target": [("tissues", "regions")],
    "tasks.main.loss": [
        (to_json_value(named_loss("dice_ce")), to_json_value(named_loss("dice_bce")))
    ],
    "tasks.main.centres": [
        ({"brain": 1.0}, {"slices": 1.0}),
        (_CORE | {"tumour": 0.25}, _CORE | {"lesions": 0.25}),
    ],
    "augment.rotation": [(0, 25)],
    "augment.zoom": [(0, 0.25)],
    "augment.warp_share": [(0.5, 0.4)],
    "augment.paste": [(0, 0.15)],
    "augment.extra": [({}, ARTEFACTS)],
    "train.steps": [(60_000, 32_000), (1500, 2000)],
    "train.validate_every": [(10_000, 8000)],
    "predict.flips": [((), (0, 1, 2)), ((), (1, 2))],
    "predict.specks.regions": [({}, COMPONENT_THRESHOLDS)],
    "predict.tile": [((128, 128, 128), (160, 192, 160))],
    "predict.overlap": [(0.5, 0.25)],
}


def migrate_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `stored` with the missing keys whose earlier behaviour is not their default."""
    return {**stored, "optimizer": {"roles": "by_shape", **stored.get("optimizer", {})}}


def infer_anatomy(metadata: Mapping[str, Any], schema: LabelSchema) -> Anatomy | None:
    """Returns the anatomy in a run's `metadata`, or else what format 1 required of `schema`.

    That was a skull-stripped brain, except for 2024's paediatric release, which has cysts.
    """
    required = "brain" if schema.is_brats and CYST not in schema.tissues else None
    return metadata.get("anatomy", required)


def pseudonymise_best_info(run_directory: Path) -> None:
    """Replaces the case ids that formats 1 and 2 stored beside the best weights."""
    info = read_best_info(run_directory)
    if info and info.get("format", 1) < 3:
        rows = [row | {"case": pseudonymise_case_id(row["case"])} for row in info["cases"]]
        write_json(run_directory / "best" / str(info["step"]) / "info.json", info | {"cases": rows})


def migrate_state_arrays(
    checkpoint: Checkpoint, template: Arrays, groups: Mapping[str, list[str]]
) -> Arrays:
    """Returns the arrays of `checkpoint` under the names of the current state, `template`.

    Format 1 had an optimiser state for each top-level module. Later ones have one for each of the
    `groups` of modules.
    """
    if checkpoint.info.get("format", 1) > 1:
        return checkpoint.arrays
    moments, counts = {}, {}
    for name, array in checkpoint.arrays.items():
        if match := re.fullmatch(r"optimizer\.([^.]+)\..*?\b(mu|nu|trace)\b(.*)", name):
            module, moment, suffix = match.groups()
            moments[moment, module + suffix] = array
        elif match := re.fullmatch(r"optimizer\.([^.]+)\..*\bcount", name):
            counts[match[1]] = array

    def find_array(name: str) -> Any:
        if not name.startswith("optimizer."):
            return checkpoint.arrays[name]
        if match := re.search(r"\.(mu|nu|trace)\.(.+)", name):
            return moments[match[1], match[2]]
        if name.endswith(".count"):
            return counts[groups[name.split(".")[1]][0]]
        return template[name]  # Muon's constants.

    return {name: find_array(name) for name in template}
