"""XLA's own convolution, channels last: the reference for the other implementations."""

import jax
from jax import lax
from jaxtyping import Array, Float

Batch = Float[Array, "batch *_space _channel"]
Kernel = Float[Array, "*taps _inputs _outputs"]


def convolve(
    x: Batch,
    kernel: Kernel,
    padding: int,
    *,
    width_stride: int = 1,
    width_padding: int | None = None,
) -> Batch:
    """Returns the cross-correlation of `x`, zero-padded by `padding`, with `kernel`."""
    paddings = [padding] * (x.ndim - 3) + [padding if width_padding is None else width_padding]
    rank = x.ndim - 2
    axes = "DHW"[-rank:]
    return lax.conv_general_dilated(
        x,
        kernel,
        window_strides=[1] * (rank - 1) + [width_stride],
        padding=[(n, n) for n in paddings],
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        # This is traced only at lowering, outside of `Network.set_matmul_precision`.
        precision="highest" if x.dtype == "float32" else None,
    )


def compute_gradients(
    x: Batch, kernel: Kernel, cotangent: Batch, padding: int
) -> tuple[Batch, Kernel]:
    """Returns the VJP of `convolve` at `cotangent`, with respect to `x` and `kernel`."""
    _, pullback = jax.vjp(lambda x, kernel: convolve(x, kernel, padding), x, kernel)
    return pullback(cotangent)


def mirror_kernel(kernel: Kernel) -> Kernel:
    """Returns `kernel` flipped and transposed: the kernel of the input's gradient."""
    return lax.rev(kernel, range(kernel.ndim - 2)).mT
