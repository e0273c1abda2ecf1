"""Reads a PyTorch checkpoint without executing its code."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from brats_jax.errors import UserError


def read_checkpoint(path: Path) -> Mapping[str, Any]:
    """Returns the dict in the file `path`, which may hold only tensors, numbers and containers."""
    try:
        import torch
    except ImportError as error:
        raise UserError(
            "convert reads checkpoints with PyTorch. Install it: pip install 'brats-jax[convert]'"
        ) from error
    if not path.is_file():
        raise UserError(f"{path} does not exist. Restore it, or name another with --checkpoint.")
    try:
        with torch.serialization.safe_globals(_list_numpy_globals()):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError) as e:
        if name := re.search(r"GLOBAL (\S+)", str(e)):
            raise UserError(
                f"{path} needs the Python object {name[1]}, and convert executes no code from a "
                "checkpoint. Save it again with only tensors and plain values."
            ) from e
        raise UserError(
            f"{path} ({path.stat().st_size:,} bytes) is corrupt, or no PyTorch checkpoint. Copy it "
            "again; a clone of a model's repository needs Git LFS."
        ) from e
    if not isinstance(checkpoint, Mapping):
        raise UserError(f"{path} must hold a dict; got {type(checkpoint).__name__}.")
    return checkpoint


def extract_arrays(state_dict: Any, path: Path) -> dict[str, np.ndarray]:
    """Returns the tensors of `state_dict`, from the file `path`, in float32.

    The names lose the prefixes that `torch.compile` and data parallelism add.
    """
    tensors = state_dict if isinstance(state_dict, Mapping) else {}
    if not (tensors and all(hasattr(tensor, "detach") for tensor in tensors.values())):
        raise UserError(f"{path} must hold a network's state_dict; got {list(tensors)!r:.120}.")
    return {
        re.sub(r"^(_orig_mod\.|module\.)+", "", name): tensor.detach().float().numpy()
        for name, tensor in tensors.items()
    }


def _list_numpy_globals() -> list[Any]:
    """Returns what unpickles the NumPy numbers in nnU-Net's log, under NumPy 1's names too."""
    scalar, reconstruct = np.float32(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    return [
        np.dtype,
        np.ndarray,
        *{type(np.dtype(code)) for code in "?efdbBhHiIlLqQ"},
        *(
            (function, f"numpy.{module}.multiarray.{function.__name__}")  # type: ignore[union-attr]
            for function in (scalar, reconstruct)
            for module in ("core", "_core")
        ),
    ]
