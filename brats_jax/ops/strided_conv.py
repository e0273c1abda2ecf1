"""Convolutions with any odd kernel size and any stride along each axis."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from brats_jax.ops.conv import conv, pointwise
from brats_jax.ops.resample import Features
from brats_jax.runtime import platform

Kernel = Float[Array, "d h w inputs outputs"]
CHUNK_WINDOWS = 1024


def strided_conv(x: Features, kernel: Kernel, stride: Sequence[int] = (1, 1, 1)) -> Features:
    """Returns `x` convolved with `kernel` at `stride`, after zero-padding by half the kernel.

    As in PyTorch, output voxel `i` is centred on input voxel `stride * i`.
    """
    size = kernel.shape[:3]
    if max(stride) == 1 and size == (3, 3, 3):
        return conv(x, kernel)
    if max(stride) == 1 and sorted(size) == [1, 3, 3]:
        slice_axis = size.index(1)
        slices = conv(jnp.moveaxis(x, slice_axis + 1, 1), kernel.squeeze(slice_axis))
        return jnp.moveaxis(slices, 1, slice_axis + 1)
    on_cpu = (
        platform.get_current().convolution == platform.get_convolution_name("cpu") == "winograd"
    )
    if on_cpu and not jax.export.is_symbolic_dim(x.shape[0]) and max(size) > 1:
        return _convolve_in_chunks(x, kernel.astype(x.dtype), tuple(stride))
    if max(size) == 1:
        return _convolve_by_matmul(x, kernel, stride)
    return lax.conv_general_dilated(
        x,
        kernel.astype(x.dtype),
        window_strides=stride,
        padding=[(n // 2, n // 2) for n in size],
        dimension_numbers=("NDHWC", "DHWIO", "NDHWC"),
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _convolve_in_chunks(x: Features, kernel: Kernel, stride: tuple[int, ...]) -> Features:
    """The im2col form, a few windows at a time, so that their copies stay in a CPU's cache."""
    padded, matrix = _pad_for_kernel(x, kernel), kernel.reshape(-1, kernel.shape[-1])
    starts = [jnp.arange(0, n, step) for n, step in zip(x.shape[:4], (1, *stride), strict=True)]
    grid = jnp.meshgrid(*starts, indexing="ij")

    def convolve_window(start: Sequence[Array]) -> Array:
        size = 1, *kernel.shape[:4]
        window = lax.dynamic_slice(padded, (*start, 0), size, allow_negative_indices=False)
        return window.ravel() @ matrix

    chunk_size = min(grid[0].size, CHUNK_WINDOWS)
    result = lax.map(convolve_window, [axis.ravel() for axis in grid], batch_size=chunk_size)
    return result.reshape(*grid[0].shape, -1)


@_convolve_in_chunks.defjvp
def _differentiate_by_matmul(stride: tuple[int, ...], arrays: Any, tangents: Any) -> Any:
    """The gradient of the chunks would be a scatter, and that of XLA's convolution is slow."""
    return jax.jvp(functools.partial(_convolve_by_matmul, stride=stride), arrays, tangents)


def _pad_for_kernel(x: Features, kernel: Kernel) -> Features:
    return jnp.pad(x, [(0, 0), *((n // 2, n // 2) for n in kernel.shape[:3]), (0, 0)])


def _convolve_by_matmul(x: Features, kernel: Kernel, stride: Sequence[int]) -> Features:
    size, padded = kernel.shape[:3], _pad_for_kernel(x, kernel)
    taps = [
        padded[
            :, *(slice(o, o + n, s) for o, n, s in zip(offset, x.shape[1:4], stride, strict=True))
        ]
        for offset in itertools.product(*map(range, size))
    ]
    return pointwise(jnp.concatenate(taps, -1), kernel.reshape(-1, kernel.shape[-1]))
