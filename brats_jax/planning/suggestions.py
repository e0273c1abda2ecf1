"""The overrides that fit a config's spacing, patch, tile and pooling to a data set."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from brats_jax.config.data_settings import VoxelSize, collapse_spacing
from brats_jax.config.settings import Settings
from brats_jax.models.network import build_network
from brats_jax.planning import geometry
from brats_jax.planning.fingerprint import Fingerprint
from brats_jax.planning.geometry import Shape

POOLING_KEYS = "model.levels", "model.strides", "model.kernels"
TILE_KEYS = "predict.tile", "predict.keep"
GEOMETRY_KEYS = "data.spacing", "data.patch", *TILE_KEYS, *POOLING_KEYS
_PER_LEVEL_OPTIONS = "widths", "encoder_blocks", "decoder_blocks"


def suggest_geometry(
    settings: Settings,
    fingerprint: Fingerprint,
    fixed_keys: Collection[str] = (),
    voxel_fraction: float = 1.0,
) -> dict[str, Any]:
    """Returns values by dotted key for those of `GEOMETRY_KEYS` that are not in `fixed_keys`.

    The patch and the tile have at most `voxel_fraction` times the voxels of those in `settings`.
    The pooling is among the keys only if that of `settings` does not suit the data.
    """
    spacing = settings.data.voxel_size
    if "data.spacing" not in fixed_keys:
        median_extent = np.median([case.extent_mm for case in fingerprint.statistics], axis=0)
        spacing = geometry.choose_spacing(fingerprint.spacings, median_extent)
    shapes, schema = fingerprint.get_shapes(spacing), fingerprint.cases[0].release.scheme
    multiple = build_network(settings.model, settings.targets, schema, "float32").model.multiple
    patch, tile = settings.data.patch, settings.predict.tile
    median_shape = _limit_to_slices(np.median(shapes, axis=0), patch)
    values: dict[str, Any] = {"data.spacing": collapse_spacing(spacing), "data.patch": patch}

    is_patch_fixed, is_tile_fixed = "data.patch" in fixed_keys, bool({*TILE_KEYS} & {*fixed_keys})
    is_too_large = voxel_fraction < 1 or any(np.subtract(patch, multiple) >= median_shape)
    if geometry.is_anisotropic(spacing, patch) or (is_too_large and not is_patch_fixed):
        can_repool = _has_adaptable_pooling(settings) and {*POOLING_KEYS}.isdisjoint(fixed_keys)
        divisible = np.gcd(np.multiply(patch, is_patch_fixed), np.multiply(tile, is_tile_fixed))

        def choose_windows(size: Shape, divisible: np.ndarray) -> list[Shape]:
            windows = geometry.choose_pooling(spacing, size, (*divisible,)) if can_repool else []
            return windows if len(windows) > 1 else []

        def get_multiple(size: Shape) -> Shape:
            windows = choose_windows(size, divisible)
            return geometry.multiply_shapes(windows) if windows else multiple

        if not is_patch_fixed:
            voxel_count = voxel_fraction * math.prod(patch)
            patch = geometry.choose_patch(voxel_count, spacing, median_shape, get_multiple)
            if settings.augment.rot90:
                side = math.lcm(*get_multiple(patch)[1:])
                patch = patch[0], *[side * max(1, min(patch[1:]) // side)] * 2
        if windows := choose_windows(patch, np.gcd(divisible, patch)):
            values |= _describe_pooling(settings, spacing, patch, windows)
            multiple = geometry.multiply_shapes(windows)
        else:
            patch = tuple(m * math.ceil(n / m) for n, m in zip(patch, multiple, strict=True))
        values["data.patch"] = patch

    if not is_tile_fixed and (spacing, patch) != (settings.data.voxel_size, settings.data.patch):
        if tile == settings.data.patch:
            tile = patch
        elif all(tile):  # Otherwise it follows each case.
            voxel_count = max(voxel_fraction * math.prod(tile), math.prod(patch))
            max_shape = _limit_to_slices(shapes.max(0), tile)
            tile = geometry.choose_patch(voxel_count, spacing, max_shape, lambda _: multiple)
        values["predict.tile"] = tile
        if kept := settings.predict.output_size:
            fractions = np.divide(kept, settings.predict.tile)
            values["predict.keep"] = tuple(np.ceil(fractions * tile).astype(int).tolist())
    return {key: value for key, value in values.items() if key not in fixed_keys}


def _limit_to_slices(shape: np.ndarray, size: Shape) -> Shape:
    """Returns `shape` in whole voxels, and 1 along any axis where `size` is, as for a 2-D model."""
    return tuple(1 if n == 1 else round(length) for length, n in zip(shape, size, strict=True))


def _has_adaptable_pooling(settings: Settings) -> bool:
    name, options = settings.model.name, settings.model.options
    if name == "nnunet":
        return all(len(options.get(key, ())) <= 1 for key in _PER_LEVEL_OPTIONS)
    return name == "unet" and options.get("rank") == 3


def _describe_pooling(
    settings: Settings, spacing: VoxelSize, patch: Shape, windows: list[Shape]
) -> dict[str, Any]:
    """Returns the values of `POOLING_KEYS`. A folded network's first window is its block."""
    strides = windows if settings.model.options.get("folded") else [(1, 1, 1), *windows]
    kernels = geometry.choose_kernels(spacing, patch, strides)
    if settings.model.name == "unet":  # Its only 2-D kernels are axial.
        kernels = [kernel if kernel == (1, 3, 3) else (3, 3, 3) for kernel in kernels]
    return dict(zip(POOLING_KEYS, (len(strides), tuple(strides), tuple(kernels)), strict=True))
