"""Synthetic brains with nested tumours. They test the code, and do not measure accuracy."""

import re
from collections.abc import Sequence
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from brats_jax.labels import RELEASES, SEQUENCES
from brats_jax.runtime.storage import get_cache_directory, write_atomically

_ID_PREFIX = "BraTS2021_phantom"
DEFAULT_SHAPE = (80, 96, 64)
# FLAIR, T1, T1ce and T2 of healthy brain, oedema, non-enhancing core and enhancing tumour.
_TISSUE_INTENSITIES = np.array(
    [[1.0, 1.0, 1.0, 1.0], [1.7, 0.85, 0.9, 1.6], [1.3, 0.6, 0.55, 2.0], [1.5, 0.85, 1.9, 1.4]]
)
_FLUID_INTENSITIES = np.array([0.4, 0.4, 0.4, 2.2])


def is_phantom(case_id: str) -> bool:
    """Returns whether `case_id` is a phantom's, in any letter case and with any prefix."""
    return re.search(rf"{_ID_PREFIX}\d", case_id, re.IGNORECASE) is not None


def make_phantom(seed: int, shape: Sequence[int] = DEFAULT_SHAPE) -> tuple[np.ndarray, np.ndarray]:
    """Returns the phantom for `seed`: an int16 (*shape, sequence) image, and labels of `shape`.

    The axes are (x, y, z), and the labels are indices into the tissues of 2021.
    """
    rng = np.random.default_rng(seed)
    position = np.stack(np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij"), -1)

    def draw_texture(scale: float) -> np.ndarray:
        noise = ndimage.gaussian_filter(rng.normal(size=shape), scale * max(shape), mode="wrap")
        return noise / noise.std()

    def draw_radius(centre: np.ndarray | float, size: np.ndarray) -> np.ndarray:
        return np.linalg.norm((position - centre) / size, axis=-1) * (1 + 0.05 * draw_texture(0.05))

    brain = draw_radius(0, rng.uniform(0.75, 0.85, 3)) < 1
    tumour = draw_radius(rng.uniform(-0.3, 0.3, 3), rng.uniform(0.28, 0.42, 3))
    labels = np.select([tumour < 0.45, tumour < 0.7, tumour < 1], [2, 3, 1]) * brain
    image = _TISSUE_INTENSITIES[labels]
    image[(draw_radius(0, np.array([0.12, 0.35, 0.15])) < 1) & (labels == 0)] = _FLUID_INTENSITIES
    image *= (1 + 0.07 * draw_texture(0.02) + 0.04 * draw_texture(0.2))[..., None]
    image = (image + rng.normal(0, 0.07, image.shape)) * rng.uniform(200, 900, len(SEQUENCES))
    return (image.clip(1) * brain[..., None]).astype(np.int16), labels.astype(np.uint8)


def write_phantoms(directory: Path, count: int, shape: Sequence[int] = DEFAULT_SHAPE) -> Path:
    """Returns `directory`, after completing it to `count` phantoms of `shape`, as BraTS 2021."""
    label_values = np.array(RELEASES["2021"].numbers, np.uint8)
    for seed in range(count):
        name = f"{_ID_PREFIX}{seed:02d}"
        paths = [directory / name / f"{name}_{suffix}.nii.gz" for suffix in (*SEQUENCES, "seg")]
        if all(path.exists() for path in paths):
            continue
        image, labels = make_phantom(seed, shape)
        for path, array in zip(
            paths, [*np.moveaxis(image, -1, 0), label_values[labels]], strict=True
        ):
            with write_atomically(path) as temporary_path:
                nib.Nifti1Image(array, np.diag([-1.0, -1, 1, 1])).to_filename(temporary_path)
    return directory


def write_default_phantoms() -> Path:
    """Returns the cache's directory of ten phantoms, and writes any that are missing."""
    return write_phantoms(get_cache_directory() / "phantoms", count=10)
