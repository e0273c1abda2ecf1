"""Writes runs as one export file, with a model card."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from brats_jax.errors import UserError
from brats_jax.export.model_card import format_model_card, get_stablehlo_name
from brats_jax.inference.ensemble import Ensemble, validate_weight_shapes
from brats_jax.inference.portable import export_stablehlo
from brats_jax.models.network import Network
from brats_jax.runs.exports import write_export
from brats_jax.runs.members import Member
from brats_jax.runtime.output_kinds import EXPORT

logger = logging.getLogger(__name__)


def export_runs(
    runs: Sequence[Path | str],
    output_path: Path,
    *,
    weights: Sequence[float] | None = None,
    models: Sequence[str] = (),
    overrides: Mapping[str, Any] | None = None,
    stablehlo: bool = False,
) -> None:
    """Writes the ensemble of `runs` to the zip file `output_path`.

    `weights`, `models` and `overrides` are as for `Ensemble`. With `stablehlo`, each network is
    also stored as a program for `jax.export.deserialize`.
    """
    for name, count in Counter(model.rpartition(":")[2] for model in set(models)).items():
        if count > 1:
            raise UserError(
                f"An export identifies a plug-in by its class name, and {count} --model classes "
                f"are called {name}. Export those runs separately."
            )
    claim_export_path(output_path)
    ensemble = Ensemble(runs, weights=weights, models=models, overrides=overrides)
    export_members(ensemble.members, ensemble.networks, output_path, stablehlo=stablehlo)


def claim_export_path(output_path: Path) -> None:
    """Raises a `UserError` unless `output_path` names a zip file that is new or an export."""
    if output_path.suffix.lower() != ".zip" or output_path.is_dir():
        raise UserError(f"--output must name a .zip file; got {output_path}.")
    EXPORT.claim_paths([output_path])


def export_members(
    members: Sequence[Member],
    networks: Sequence[Network],
    output_path: Path,
    *,
    stablehlo: bool = False,
) -> None:
    """Writes `members`, which have `networks`, and their card to the claimed `output_path`."""
    programs = {}
    for number, (member, network) in enumerate(zip(members, networks, strict=True), start=1):
        validate_weight_shapes(member, network)
        if stablehlo:
            tile_size = member.settings.predict.tile
            programs[number] = export_stablehlo(network, member.load_variables(), tile_size)
    card = format_model_card(members, networks, programs)
    entries = {get_stablehlo_name(n): bytes(program.serialize()) for n, program in programs.items()}
    write_export(output_path, members, {"card.md": card.encode(), **entries})
    size = f"{output_path.stat().st_size:,} bytes"
    logger.info("%s\nWrote %s (%s). The text above is its card.md.", card, output_path, size)
