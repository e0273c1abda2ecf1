"""Changes of tissue contrast, as augmentations of one z-scored patch.

The functions have the signature of those in `artefacts.py`.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from brats_jax.config.schema import Probability
from brats_jax.labels import SEQUENCES
from brats_jax.train.input.artefacts import Image, Labels, Patch, keep_background


def weaken_enhancement(
    key: Array,
    image: Image,
    labels: Labels,
    *,
    sequences: Sequence[str],
    min_scale: Probability = 0.25,
) -> Patch:
    """Scales the positive part of T1ce - T1 by at least `min_scale`, as a lower dose would.

    It changes nothing unless `sequences` has both "t1" and "t1ce".
    """
    if not {"t1", "t1ce"} <= set(sequences):
        return image, labels
    t1, t1ce = (image[..., sequences.index(name), None] for name in ("t1", "t1ce"))
    reduction = (1 - jax.random.uniform(key, minval=min_scale)) * jnp.maximum(t1ce - t1, 0)
    return keep_background(image, image - _mask_channels(sequences, ["t1ce"]) * reduction), labels


def compress_hyperintensities(
    key: Array,
    image: Image,
    labels: Labels,
    *,
    sequences: Sequence[str],
    min_scale: Probability = 0.25,
) -> Patch:
    """Scales what exceeds a z-score in [0, 1] by at least `min_scale`, in each BraTS sequence.

    That lowers a tumour's contrast, and keeps most of the contrast between healthy tissues.
    Other `sequences`, which need not be z-scored, are not changed.
    """
    threshold, fraction = jax.random.uniform(key, (2, 1, 1, 1, image.shape[-1]))
    reduction = (1 - min_scale) * fraction * jnp.maximum(image - threshold, 0)
    return image - _mask_channels(sequences, SEQUENCES) * reduction, labels


def _mask_channels(
    sequences: Sequence[str], selected: Sequence[str]
) -> Bool[np.ndarray, "1 1 1 channel"]:
    return np.isin(sequences, selected).reshape(1, 1, 1, -1)
