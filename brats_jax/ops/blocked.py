"""A 3-tap convolution as a 2-tap convolution of blocks of voxels along the width.

cuDNN's fastest kernels need a stride of 1 and 64 channels. With channels last, a block of n voxels
is one voxel with n times the channels. Output block j holds the voxels n * j - n + 1 to n * j.
"""

import jax

from brats_jax.ops import native, widened
from brats_jax.ops.native import Batch, Kernel


def convolve(x: Batch, kernel: Kernel, padding: int) -> Batch:
    """Returns `native.convolve(x, kernel, padding)`."""
    if (block_size := _get_block_size(x, kernel)) == 1:
        return widened.convolve(x, kernel, padding)
    *taps, _, input_count, output_count = kernel.shape
    width = x.shape[-2]
    block_kernel = widened.stack_shifted_kernels(kernel, block_size, 2 * block_size)
    blocks = native.convolve(
        x.reshape(*x.shape[:-2], width // block_size, -1),
        block_kernel.reshape(*taps, 2, block_size * input_count, -1),
        padding,
        width_padding=1,
    )
    voxels = blocks.reshape(*blocks.shape[:-2], width + block_size, output_count)
    return voxels[..., block_size - padding : block_size + width + padding - 2, :]


def compute_gradients(
    x: Batch, kernel: Kernel, cotangent: Batch, padding: int
) -> tuple[Batch, Kernel]:
    """Returns the VJP of `convolve` at `cotangent`, with respect to `x` and `kernel`."""
    if _get_block_size(x, kernel) == 1:
        return widened.compute_gradients(x, kernel, cotangent, padding)
    _, pullback = jax.vjp(lambda x, kernel: convolve(x, kernel, padding), x, kernel)
    return pullback(cotangent)


def _get_block_size(x: Batch, kernel: Kernel) -> int:
    """Returns the block that brings both channel counts to cuDNN's minimum, or 1 if none does."""
    block_size = widened.MIN_FAST_CHANNELS // min(kernel.shape[-2:])
    return block_size if block_size in (2, 4) and x.shape[-2] % block_size == 0 else 1
