"""Recognises another tool's model directory, and writes it as an export."""

from collections.abc import Sequence
from pathlib import Path

from brats_jax.convert import monai, nnunet
from brats_jax.errors import UserError
from brats_jax.export.run import claim_export_path, export_members

_MARKER_FILES = nnunet.PLANS_FILE, monai.CONFIG_FILE


def convert_model(
    directory: Path,
    output_path: Path,
    *,
    folds: Sequence[str] = (),
    checkpoint_name: str | None = None,
    trust_trainer: bool = False,
) -> None:
    """Writes the nnU-Net v2 model or MONAI bundle in `directory` to the zip file `output_path`.

    Args:
      folds: The nnU-Net folds to average, such as "0" or "all". By default, every numbered one.
      checkpoint_name: The file name of the weights, if it is not the tool's default.
      trust_trainer: Treat an unknown nnU-Net trainer as one that changes only training.
    """
    claim_export_path(output_path)
    directory = _find_model_directory(directory)
    if (directory / nnunet.PLANS_FILE).is_file():
        converted = nnunet.convert_folds(
            directory, folds, checkpoint_name or "checkpoint_final.pth", trust_trainer=trust_trainer
        )
    elif folds:
        raise UserError(f"{directory} is a MONAI bundle, which has no folds. Remove --fold.")
    else:
        converted = [monai.convert_bundle(directory, checkpoint_name or "model.pt")]
    members, networks = zip(*converted, strict=True)
    export_members(members, networks, output_path)


def _find_model_directory(path: Path) -> Path:
    """Returns `path`, or the only model up to two levels below it, as in nnU-Net's results."""

    def is_model(directory: Path) -> bool:
        return any((directory / name).is_file() for name in _MARKER_FILES)

    if not path.exists():
        raise UserError(f"--model={path} does not exist.")
    for pattern in ("", "*/", "*/*/"):
        candidates = sorted(filter(is_model, path.glob(pattern) if pattern else [path]))
        if len(candidates) == 1:
            return candidates[0]
        if candidates:
            raise UserError(
                f"{path} holds {len(candidates)} models. Name one with --model: "
                f"{', '.join(map(str, candidates[:8]))}."
            )
    if parent := next(filter(is_model, path.absolute().parents[:2]), None):
        raise UserError(
            f"{path} is only a part of a model. Give --model={parent}, and select with --fold or "
            "--checkpoint."
        )
    if (path / "plans.pkl").exists():
        raise UserError(f"{path} is from nnU-Net v1 (plans.pkl). Only nnU-Net v2 is supported.")
    raise UserError(
        f"{path} holds neither nnU-Net v2's {nnunet.PLANS_FILE} nor a MONAI bundle's "
        f"{monai.CONFIG_FILE}. Name a directory such as nnUNetTrainer__nnUNetPlans__3d_fullres, "
        "and unpack an archive first."
    )
