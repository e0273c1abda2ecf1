"""Brain masks: deepbet's, and the check of any mask."""

import functools
import threading
import warnings
from collections.abc import Mapping
from typing import Any

import nibabel as nib
import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage

from brats_jax.data.grids import Grid, find_bounding_box
from brats_jax.errors import UserError
from brats_jax.prepare import images

Mask = Bool[np.ndarray, "x y z"]
Values = Float[np.ndarray, "x y z"]
PLAUSIBLE_ML = (500, 2300)
MAX_BOUNDARY_IN_BRAIN = 0.1
MAX_GAIN_FROM_SHIFT = 0.05
MIN_DICE = 0.85  # Dice, of the masks from two sequences.

_EXTRACTOR_LOCK = threading.Lock()  # The extractor keeps state, and uses every core itself.


def extract_brain_mask(sequences: Mapping[str, Values], grid: Grid) -> tuple[Mask, list[str]]:
    """Returns the union of deepbet's masks of the T1 `sequences` on `grid`, and its QC warnings.

    deepbet was trained on healthy brains, and a tumour seldom misleads it in every sequence.
    """
    names = [name for name in ("t1ce", "t1") if name in sequences] or list(sequences)[:1]
    masks = [_run_deepbet(sequences[name], grid) & (sequences[name] != 0) for name in names]
    mask, qc_warnings = masks[0] | masks[-1], []
    in_both_views = (sequences[names[0]] != 0) & (sequences[names[-1]] != 0)
    sizes = sum(np.sum(one & in_both_views) for one in (masks[0], masks[-1]))
    if (dice := 2 * np.sum(masks[0] & masks[-1]) / (sizes or 1)) < MIN_DICE:
        qc_warnings.append(f"those of its {' and '.join(names)} overlap by only {dice:.0%}")
    if mask.any() and {"flair", "t1"} <= sequences.keys():
        flair, t1 = sequences["flair"], sequences["t1"]
        mask = _add_surface_lesions(mask, _run_deepbet(flair, grid), flair, t1)
    return mask, qc_warnings


def _add_surface_lesions(mask: Mask, in_flair: Mask, flair: Values, t1: Values) -> Mask:
    """Adds the tumour at the surface that the FLAIR's mask has, without the skull that it has too.

    Tumour is bright on FLAIR alone. Marrow and fat, which a model takes for tumour, also on T1.
    """
    box, grown = find_bounding_box(mask | in_flair, 1), mask.copy()
    flair, t1 = (values[box] / (np.median(values[mask]) or 1) for values in (flair, t1))
    lesion = in_flair[box] & (flair > 1.15) & (flair > 1.3 * t1) & (t1 != 0)
    inner = ndimage.binary_erosion(mask[box], iterations=3)
    joined = ndimage.binary_propagation(inner & lesion, mask=lesion)
    grown[box] = ndimage.binary_fill_holes(mask[box] | joined)
    return grown


def _run_deepbet(values: Values, grid: Grid) -> Mask:
    with _EXTRACTOR_LOCK:
        extractor = _load_extractor()
        try:
            _, mask, _ = extractor.run(nib.Nifti1Image(values, grid.affine))
        except AssertionError, ValueError:  # How it says that it found nothing.
            return np.zeros(values.shape, bool)
    return np.asarray(mask.dataobj) > 0


@functools.cache
def _load_extractor() -> Any:
    try:
        from deepbet import bet
        from torch.jit._serialization import load
    except ImportError as error:
        raise UserError(
            'it has a skull, and stripping that needs `pip install ".[strip]"` in the directory of '
            "brats-jax; or put your own mask beside it as brain_mask.nii.gz"
        ) from error

    class Extractor(bet.BrainExtraction):
        """Replaces the constructor, which calls the removed `torch.jit.load`."""

        def __init__(self) -> None:
            # On the CPU, since JAX may hold the GPU's memory.
            self.model, self.bbox_model = (
                load(f"{bet.DATA_PATH}/models/{name}.pt", "cpu").eval()
                for name in ("model", "bbox_model")
            )

    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # About TorchScript.
        return Extractor()


def find_qc_failures(mask: Mask, grid: Grid, t1: Values | None) -> list[str]:
    """Returns the QC failures of the brain `mask` on `grid`. `t1` is the T1ce, on 1 mm voxels."""
    size = images.measure_volume_ml(mask, grid)
    if not PLAUSIBLE_ML[0] <= size <= PLAUSIBLE_ML[1]:
        return [f"it holds {size:.0f} ml, where a brain has {PLAUSIBLE_ML[0]} to {PLAUSIBLE_ML[1]}"]
    if t1 is None:
        return []
    # On 2 mm voxels, with the brain's median as 1. Beyond the view is 0.
    box = find_bounding_box(mask, 8)
    mask, t1 = (np.pad(array[box][::2, ::2, ::2], 3) for array in (mask, t1))
    t1 = t1 / (np.median(t1[mask]) or 1)
    if (fraction := _measure_boundary_in_brain(mask, t1)) > MAX_BOUNDARY_IN_BRAIN:
        return [f"{fraction:.0%} of its outline cuts through the brain"]
    if _measure_gain_from_shift(mask, t1) > MAX_GAIN_FROM_SHIFT:
        return ["it lies beside the brain, and takes in skull on one side"]
    return []


def _measure_boundary_in_brain(mask: Mask, t1: Values) -> float:
    """Returns the fraction of the boundary with no bone, fluid or fat within 4 mm."""
    is_even = (ndimage.minimum_filter(t1, 5) > 0.6) & (ndimage.maximum_filter(t1, 5) < 1.3)
    return float(is_even[mask & ~ndimage.binary_erosion(mask)].mean())


def _measure_gain_from_shift(mask: Mask, t1: Values) -> float:
    """Returns how much a 6 mm shift lowers the non-brain fraction of the mask's outer layer."""
    inner = ndimage.binary_erosion(mask | (t1 == 0))
    layer = np.argwhere(mask & inner & ~ndimage.binary_erosion(inner | (t1 == 0), iterations=3))

    def measure_non_brain_fraction(shift: np.ndarray) -> float:
        values = t1[tuple((layer + shift).T)]
        return float(np.sum((values != 0) & (abs(values - 1) > 0.5)) / (np.sum(values != 0) or 1))

    shifts = 3 * np.concatenate([np.eye(3, dtype=int), -np.eye(3, dtype=int)])
    return measure_non_brain_fraction(np.zeros(3, int)) - min(
        map(measure_non_brain_fraction, shifts)
    )
