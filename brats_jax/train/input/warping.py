"""Extracts one patch on the device, with rotation, zoom, elastic deformation and copy-paste.

The patch is sampled from the whole case through the deformation, so its edges need no padding.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.spatial.transform import Rotation
from jaxtyping import Array, Float, Float16, Int, Shaped, UInt8

from brats_jax.config.train_settings import AugmentSettings
from brats_jax.data.sampling import PatchCoordinates, Sampler
from brats_jax.labels import IGNORE_INDEX
from brats_jax.ops import interpolation
from brats_jax.ops.resample import crop_centre

Positions = Sequence[Shaped[Array, "#d #h #w"]]  # Along each axis of a case.
ELASTIC_KNOTS = 4  # Along each axis of a patch.
PASTED_ZOOM = (0.5, 1.1)  # Mostly smaller, since the small lesions are the rare ones.


class Volumes(NamedTuple):
    """Cases or patches. Cases are zero-padded to one shape."""

    image: Float16[Array, "*slot _depth _height _width channel"]
    labels: UInt8[Array, "*slot _depth _height _width"]


def extract_patch(
    sampler: Sampler, settings: AugmentSettings, cases: Volumes, coordinates: PatchCoordinates
) -> Volumes:
    """Returns the patch of `cases` at `coordinates`, with the augmentations in `settings`.

    Without augmentation it equals the patch that `sampler` extracts on the host.
    """
    size, slot = sampler.image_size, jnp.where(coordinates.valid_mask, coordinates.slots, -1)
    origin = jnp.asarray(coordinates.origins) - np.array(sampler.image_margin)
    centre = origin + (np.array(size) - 1) / 2
    keys = jax.random.split(jax.random.key(coordinates.seeds), 4)
    deform = functools.partial(_sample_deformation, settings, size, sampler.settings.voxel_size)

    def extract_aligned() -> Volumes:
        at = jnp.ix_(*(start + jnp.arange(n) for start, n in zip(origin, size, strict=True)))
        return Volumes(
            _gather_voxels(cases.image, slot, at), _gather_voxels(cases.labels, slot, at)
        )

    def extract_warped() -> Volumes:
        zoom = 1 / (1 + settings.zoom), 1 + settings.zoom
        return _interpolate_volumes(cases, slot, deform(keys[0], centre, zoom))

    def paste_donor_tumour(patch: Volumes) -> Volumes:
        rotation_key, shift_key = jax.random.split(keys[1])
        shift = jax.random.uniform(shift_key, (3,), minval=-0.4, maxval=0.4) * (np.array(size) - 1)
        at = deform(rotation_key, coordinates.donor_centres + shift, PASTED_ZOOM)
        return _paste_tumour(
            patch, _interpolate_volumes(cases, jnp.asarray(coordinates.donors), at)
        )

    if settings.warps:
        patch = lax.cond(
            jax.random.bernoulli(keys[2], settings.warp_probability),
            extract_warped,
            extract_aligned,
        )
    else:
        patch = extract_aligned()
    if settings.paste_probability:
        chosen = jax.random.bernoulli(keys[3], settings.paste_probability)
        patch = lax.cond(chosen, paste_donor_tumour, lambda patch: patch, patch)
    return patch._replace(labels=crop_centre(patch.labels[None], sampler.settings.patch)[0])


def _sample_deformation(
    settings: AugmentSettings,
    size: Sequence[int],
    voxel_size: Sequence[float],
    key: Array,
    centre: Float[Array, " 3"],
    zoom: tuple[float, float],
) -> Positions:
    """Returns the source positions of a patch's voxels. A 2-D patch stays in its plane."""
    rotation_key, zoom_key, elastic_key = jax.random.split(key, 3)
    is_slice = size[0] == 1
    angles = jax.random.uniform(rotation_key, (3,), minval=-1) * np.deg2rad(settings.rotation)
    rotation = Rotation.from_rotvec(angles * np.array([1, not is_slice, not is_slice])).as_matrix()
    rotation *= np.outer(np.reciprocal(voxel_size), voxel_size)  # Rigid in mm, not in voxels.
    matrix = rotation / jnp.exp(jax.random.uniform(zoom_key, (), float, *np.log(zoom)))
    offsets = jnp.ix_(*(jnp.arange(n) - (n - 1) / 2 for n in size))
    positions = [centre[i] + sum(matrix[i, j] * offsets[j] for j in range(3)) for i in range(3)]
    if settings.elastic:
        knots = settings.elastic * jax.random.uniform(
            elastic_key, (3, *[ELASTIC_KNOTS] * 3), minval=-1
        )
        knots *= (min(voxel_size) / np.reshape(voxel_size, (3, 1, 1, 1))).astype(np.float32)
        upsampling = [interpolation.build_matrix(ELASTIC_KNOTS, n) for n in size]
        displacements = jnp.einsum("aijk,di,hj,wk->adhw", knots, *upsampling, precision="highest")
        positions = [at + bend for at, bend in zip(positions, displacements, strict=True)]
    if is_slice:
        positions[0] = jnp.round(centre[0]).reshape(1, 1, 1)
    return positions


def _interpolate_volumes(cases: Volumes, slot: Int[Array, ""], positions: Positions) -> Volumes:
    """Samples the image trilinearly, and the labels and background by nearest neighbour."""
    floors = [jnp.floor(at).astype(int) for at in positions]
    parts = []
    for steps in itertools.product((0, 1), repeat=3):
        voxel = [low + step for low, step in zip(floors, steps, strict=True)]
        depth, height, width = (1 - abs(at - i) for at, i in zip(positions, voxel, strict=True))
        parts.append((depth * height * width)[..., None] * _gather_voxels(cases.image, slot, voxel))
    nearest = [jnp.round(at).astype(int) for at in positions]
    image = jnp.where(
        _gather_voxels(cases.image, slot, nearest) == 0, 0, functools.reduce(jnp.add, parts)
    )
    return Volumes(image.astype(jnp.float16), _gather_voxels(cases.labels, slot, nearest))


def _paste_tumour(patch: Volumes, donor: Volumes) -> Volumes:
    """Returns `patch` with the tumour of `donor` alpha-blended into its healthy tissue.

    Ignored voxels of `donor` are pasted only between or beside its tumour's, and stay ignored.
    """
    window = [min(3, n) for n in donor.labels.shape]
    is_ignored = donor.labels == IGNORE_INDEX
    alpha = jnp.float32((donor.labels > 0) & ~is_ignored)
    alpha = lax.reduce_window(alpha, 0.0, lax.add, window, (1, 1, 1), "SAME") / np.prod(window)
    labels = jnp.where(is_ignored & (alpha == 0), 0, donor.labels)
    healthy_mask = (patch.image != 0).any(-1) & (patch.labels == 0)
    alpha = (healthy_mask * alpha)[..., None]
    image = (1 - alpha) * patch.image + alpha * donor.image
    return Volumes(image.astype(jnp.float16), jnp.where(healthy_mask, labels, patch.labels))


def _gather_voxels(
    volumes: Shaped[Array, "slot depth height width *channel"],
    slot: Int[Array, ""],
    indices: Positions,
) -> Shaped[Array, "d h w *channel"]:
    """Returns the voxels of the case in `slot` at `indices`, and 0 outside it."""
    return volumes.at[slot, *indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)
