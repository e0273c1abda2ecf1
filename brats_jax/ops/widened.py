"""A convolution that gives cuDNN 64 output channels, below which it uses much older kernels.

A group of n neighbours along the width is computed as one voxel with n times the channels,
from n + 2 taps at a stride of n. With channels last, undoing that is only a reshape.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from brats_jax.ops import native
from brats_jax.ops.native import Batch, Kernel

MIN_FAST_CHANNELS = 64


def convolve(x: Batch, kernel: Kernel, padding: int) -> Batch:
    """Returns `native.convolve(x, kernel, padding)`."""
    outputs, width = kernel.shape[-1], x.shape[-2] + 2 * padding - 2
    group = next((n for n in (4, 2) if n * outputs <= MIN_FAST_CHANNELS and width % n == 0), 1)
    group_kernel = stack_shifted_kernels(kernel, group, group + 2)
    grouped = native.convolve(x, group_kernel, padding, width_stride=group)
    return grouped.reshape(*grouped.shape[:-2], width, outputs)


def stack_shifted_kernels(kernel: Kernel, count: int, tap_count: int) -> Array:
    """Returns `count` copies of `kernel` along its outputs, each one tap further along the width.

    They are zero-padded to `tap_count` taps along the width.
    """
    copies = []
    for shift in range(count):
        margins = [(0, 0)] * kernel.ndim
        margins[-3] = shift, tap_count - 3 - shift
        copies.append(jnp.pad(kernel, margins))
    return jnp.concatenate(copies, -1)


def compute_gradients(
    x: Batch, kernel: Kernel, cotangent: Batch, padding: int
) -> tuple[Batch, Kernel]:
    """Returns the VJP of `convolve` at `cotangent`, with respect to `x` and `kernel`.

    The input's gradient is a forward convolution: transposing the stride would dilate `cotangent`.
    """
    _, pullback = jax.vjp(lambda kernel: convolve(x, kernel, padding), kernel)
    (kernel_gradient,) = pullback(cotangent)
    return convolve(cotangent, native.mirror_kernel(kernel), 2 - padding), kernel_gradient
