"""Checkpoints: named arrays in Orbax's format, with checksums and metadata in `info.json`.

`checkpoints/STEP` holds the whole training state, and `best/STEP` the best validated weights.
"""

import contextlib
import errno
import logging
import os
import re
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util

from brats_jax.errors import UserError
from brats_jax.runtime.storage import read_json, write_json

logger = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]  # By their dotted path in the state.
FORMAT_VERSION = 3  # Of run directories. `migrations.py` opens the earlier ones.
MAX_STATES = 2  # The older one is the fallback if the newer one is corrupt.
WEIGHT_COLLECTIONS = ("params", "batch_stats")


class _CorruptCheckpointError(Exception):
    """A checkpoint's files differ from what was written."""


class Checkpoint(NamedTuple):
    """The verified `arrays` of one `step`, and the content of its `info.json`."""

    step: int
    arrays: Arrays
    info: dict[str, Any]

    @property
    def variables(self) -> dict[str, Any]:
        """The model's Flax variables."""
        return traverse_util.unflatten_dict(_select_weights(self.arrays), sep=".")


def flatten_state(state: Any) -> Arrays:
    """Returns host copies of the leaves of `state`, without the empty ones that Orbax refuses."""
    leaves = jax.tree.leaves_with_path(jax.device_get(state))
    return {
        _format_path(path): np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        for path, leaf in leaves
        if np.size(leaf)
    }


def unflatten_state(arrays: Arrays, template: Any) -> Any:
    """Returns a tree with the structure of `template` and the values of `arrays`."""

    def restore_leaf(path: Any, leaf: Any) -> Any:
        if _is_key(leaf):
            data = jax.numpy.asarray(arrays[_format_path(path)])
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        return arrays[_format_path(path)] if np.size(leaf) else leaf

    return jax.tree.map_with_path(restore_leaf, template)


def save_state(run_directory: Path, step: int, arrays: Arrays, info: Mapping[str, Any]) -> None:
    """Saves the training state `arrays` of `step`, with `info` as its metadata."""
    _save_checkpoint(run_directory / "checkpoints", step, arrays, info, MAX_STATES)


def save_if_best(run_directory: Path, step: int, arrays: Arrays, info: Mapping[str, Any]) -> bool:
    """Returns whether `info["score"]` is the run's best, and if so saves the weights in `arrays`.

    Orbax's `best_fn` cannot rank the steps of formats 1 and 2, whose scores are in `info.json`.
    """
    best = read_best_info(run_directory)
    is_best = (
        best is None
        or best["dice"].keys() != info["dice"].keys()  # Format 1 validated fewer regions.
        or (info["score"], step) > (best["score"], best["step"])
    )
    if is_best:
        _save_checkpoint(run_directory / "best", step, _select_weights(arrays), info, max_to_keep=1)
    return is_best


def read_best_info(run_directory: Path) -> dict[str, Any] | None:
    """Returns the step and validation scores of the best weights, or None if there are none."""
    for directory in _list_steps(run_directory / "best"):
        with contextlib.suppress(UserError, OSError):
            return read_json(directory / "info.json")
    return None


def get_latest_step(run_directory: Path) -> int:
    """Returns the step of the newest saved state, or 0."""
    return next((int(path.name) for path in _list_steps(run_directory / "checkpoints")), 0)


def load_latest(run_directory: Path, *, quarantine: bool = False) -> Checkpoint | None:
    """Returns the newest valid state, or None if no state was saved.

    With `quarantine`, newer corrupt ones are renamed to `corrupt-STEP`.
    """
    directories = _list_steps(run_directory / "checkpoints")
    for index, directory in enumerate(directories):
        if checkpoint := _load_if_valid(directory):
            for corrupt in directories[:index] if quarantine else ():
                target = corrupt.with_name(f"corrupt-{corrupt.name}")
                shutil.rmtree(target, ignore_errors=True)
                corrupt.rename(target)
            return checkpoint
    if directories:
        raise UserError(
            f"Every checkpoint in {run_directory} is corrupt. Restore one, or start another run."
        )
    return None


def load_best(run_directory: Path) -> Checkpoint:
    """Returns the checkpoint to predict with: the best validated one, or else the newest."""
    for directory in _list_steps(run_directory / "best"):
        if checkpoint := _load_if_valid(directory):
            return checkpoint
    if checkpoint := load_latest(run_directory):
        logger.warning(f"{run_directory} has no validated weights. Using step {checkpoint.step}.")
        return checkpoint
    raise UserError(f"{run_directory} has no checkpoint yet. Let it train for longer.")


def _list_steps(directory: Path) -> list[Path]:
    """Returns the committed step directories, newest first."""
    paths = [path for path in directory.glob("*") if path.name.isdecimal()]
    return sorted(paths, key=lambda path: -int(path.name))


def _save_checkpoint(
    directory: Path, step: int, arrays: Arrays, info: Mapping[str, Any], max_to_keep: int
) -> None:
    from brats_jax.runs import orbax_io

    def write_info(arrays_directory: Path) -> None:
        checksums = {"checksum": _hash_arrays(arrays), "files": _hash_files(arrays_directory)}
        content = {**info, "step": step, "format": FORMAT_VERSION, **checksums}
        write_json(arrays_directory.with_name("info.json"), content)

    try:
        orbax_io.save_arrays(directory, step, arrays, max_to_keep, write_info)
    except (OSError, ValueError) as error:
        byte_count = sum(array.nbytes for array in arrays.values())
        is_full = shutil.disk_usage(directory.parent).free < byte_count
        for temporary_directory in directory.glob(f"{step}.*"):
            shutil.rmtree(temporary_directory, ignore_errors=True)
        message = str(error).partition("[")[0] or str(error)  # TensorStore appends its whole spec.
        raise UserError(
            f"Could not save step {step} in {directory}: "
            f"{os.strerror(errno.ENOSPC) if is_full else message}. Any earlier checkpoint is "
            "intact. Fix the cause, and run the same command again."
        ) from error


def _load_if_valid(directory: Path) -> Checkpoint | None:
    """Returns None if its files are corrupt. Errors of any other kind propagate."""
    try:
        return _load_checkpoint(directory)
    except _CorruptCheckpointError as cause:
        logger.warning(f"The checkpoint {directory} is corrupt ({cause}). Trying an earlier one.")
        return None


def _load_checkpoint(directory: Path) -> Checkpoint:
    from brats_jax.runs import orbax_io

    try:
        info = read_json(directory / "info.json")
        step, checksum, files = info["step"], info["checksum"], info.get("files")
    except (FileNotFoundError, UserError, KeyError, TypeError) as error:
        raise _CorruptCheckpointError("its info.json is unreadable") from error
    if files and not files.items() <= _hash_files(directory / orbax_io.ITEM_NAME).items():
        raise _CorruptCheckpointError("a file is missing or changed")
    try:
        arrays = orbax_io.restore_arrays(directory)
    except Exception as error:
        if files or not _is_corruption(error):
            raise
        raise _CorruptCheckpointError(type(error).__name__) from error
    if _hash_arrays(arrays) != checksum:
        raise _CorruptCheckpointError("its checksum differs")
    return Checkpoint(step, arrays, info)


def _is_corruption(error: BaseException) -> bool:
    """Classifies an error of Orbax's for format 1, which has no file checksums."""
    while error.__cause__:
        error = error.__cause__
    if isinstance(error, OSError):
        return isinstance(error, FileNotFoundError)
    # TensorStore raises ValueError for everything, with the status code in its text.
    if re.search("PERMISSION_DENIED|RESOURCE_EXHAUSTED|UNAVAILABLE|DEADLINE_EXCEEDED", str(error)):
        return False
    return isinstance(error, ValueError | LookupError | EOFError)


def _hash_files(arrays_directory: Path) -> dict[str, int]:
    return {
        f"arrays/{path.relative_to(arrays_directory).as_posix()}": zlib.crc32(path.read_bytes())
        for path in arrays_directory.rglob("*")
        if path.is_file()
    }


def _hash_arrays(arrays: Arrays) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].tobytes(), zlib.crc32(name.encode(), checksum))
    return checksum


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _format_path(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _select_weights(arrays: Arrays) -> Arrays:
    return {
        name: array
        for name, array in arrays.items()
        if name.partition(".")[0] in WEIGHT_COLLECTIONS
    }
