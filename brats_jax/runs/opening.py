"""Opens whatever `--run` names: a run, a cross-validation or an export."""

from pathlib import Path

from brats_jax.errors import UserError
from brats_jax.runs.directory import open_run
from brats_jax.runs.exports import read_export
from brats_jax.runs.folds import is_cross_validation, load_fold_members
from brats_jax.runs.members import Member, create_member


def open_members(path: Path, name: str) -> list[Member]:
    """Returns the networks at the local `path`, named after `name`. Their weights sum to 1."""
    if not path.exists():
        raise UserError(f"{path} is not a run directory or an export: it does not exist.")
    if path.is_file():
        return read_export(path, name)
    if is_cross_validation(path):
        return load_fold_members(path, name)
    return [create_member(open_run(path), name)]
