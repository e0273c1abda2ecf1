"""A 3x3 convolution of upsampled, concatenated maps that never builds the concatenation."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from brats_jax.ops import interpolation
from brats_jax.ops.conv import conv
from brats_jax.ops.resample import Features, upsample

MIN_FACTORED_SCALE = 4  # Finer maps are cheaper to upsample first.


def hypercolumn_conv(
    maps: Sequence[Features], kernel: Float[Array, "3 3 inputs outputs"]
) -> Features:
    """Returns the convolution of the upsampled, concatenated `maps` (fine to coarse) by `kernel`.

    Upsampling commutes with mixing channels. So a coarse map is mixed at its own resolution,
    once for each of the nine taps, and shifted interpolation matrices do the rest.
    """
    size = maps[0].shape[1:4]
    fine = [upsample(m, size) for m in maps if size[1] < MIN_FACTORED_SCALE * m.shape[2]]
    coarse = maps[len(fine) :]
    ends = np.cumsum([m.shape[-1] for m in maps])[len(fine) - 1 : -1]
    fine_kernel, *coarse_kernels = jnp.split(kernel.astype(maps[0].dtype), ends, axis=2)
    result = conv(jnp.concatenate(fine, -1), fine_kernel)
    if not coarse:
        return result
    rows = [_convolve_rows(m, k, size[2]) for m, k in zip(coarse, coarse_kernels, strict=True)]
    matrix = np.hstack([_build_shifted_interpolation(m.shape[2], size[1]) for m in coarse])
    return result + _multiply_rows(matrix, jnp.concatenate(rows, 2))


def _convolve_rows(
    x: Features, kernel: Array, width: int
) -> Float[Array, "b d row_and_tap width o"]:
    """The convolution and upsampling along the width, for each of a row's three vertical taps."""
    mixed = jnp.einsum("ndhwi,abio->ndwbhao", x, kernel)
    mixed = mixed.reshape(*x.shape[:2], 3 * x.shape[3], 3 * x.shape[2], -1)
    return _multiply_rows(_build_shifted_interpolation(x.shape[3], width), mixed).swapaxes(2, 3)


def _multiply_rows(matrix: Float[np.ndarray, "target height"], x: Features) -> Features:
    """A batched product that transposes nothing. XLA copies the matrix for each slice."""
    slices = x.reshape(-1, x.shape[2], x.shape[3] * x.shape[4])
    matrices = jnp.broadcast_to(jnp.asarray(matrix, x.dtype), (slices.shape[0], *matrix.shape))
    return (matrices @ slices).reshape(*x.shape[:2], len(matrix), *x.shape[3:])


def _build_shifted_interpolation(
    source: int, target: int
) -> Float[np.ndarray, "target source_and_tap"]:
    padded = np.pad(interpolation.build_matrix(source, target), [(1, 1), (0, 0)])
    return np.stack([padded[tap : tap + target] for tap in range(3)], -1).reshape(target, -1)
