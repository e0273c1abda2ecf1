"""Convolutions on (batch, depth, height, width, channel) arrays."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad
from jaxtyping import Array, Float

from brats_jax.errors import make_unknown_name_error
from brats_jax.ops import blocked, native, partitions, widened, winograd
from brats_jax.ops.native import Batch, Kernel
from brats_jax.ops.primitives import define_platform_primitive
from brats_jax.ops.resample import Features, unfold
from brats_jax.runtime import platform

IMPLEMENTATIONS = {"native": native, "widened": widened, "blocked": blocked, "winograd": winograd}


def conv(x: Features, kernel: Kernel, *, padding: int = 1) -> Features:
    """Returns `x` convolved with a 3x3x3 `kernel`, or each slice with a 3x3 one.

    `padding` is the number of zero voxels on each side: 1 keeps the shape, 0 is a valid
    convolution.
    """
    if x.ndim != 5 or kernel.shape[:-1] not in [(3, 3, x.shape[-1]), (3, 3, 3, x.shape[-1])]:
        raise ValueError(
            "x must be (batch, depth, height, width, inputs) and kernel ([3,] 3, 3, inputs, "
            f"outputs); got {x.shape} and {kernel.shape}."
        )
    if padding == 1 and partitions.is_partitioned(x):
        return partitions.map_slabs(_convolve_slab, x, kernel)
    batch = x if kernel.ndim == 5 else x.reshape(-1, *x.shape[2:])
    (result,) = _CONV.bind(batch, kernel.astype(x.dtype), padding=padding)
    return result if kernel.ndim == 5 else result.reshape(*x.shape[:2], *result.shape[1:])


def up_conv(x: Features, kernel: Float[Array, "inputs d h w outputs"]) -> Features:
    """Returns the transposed convolution of `x`, at a stride equal to the shape of `kernel`."""
    return unfold(pointwise(x, kernel.reshape(len(kernel), -1)), kernel.shape[1:-1])


def pointwise(x: Array, kernel: Float[Array, "inputs outputs"]) -> Array:
    """Returns the 1x1x1 convolution of `x` by `kernel`, whose gradient needs no transposed copy."""
    if partitions.is_partitioned(x):
        return partitions.map_slabs(pointwise, x, kernel)
    return (x.reshape(-1, len(kernel)) @ kernel.astype(x.dtype)).reshape(*x.shape[:-1], -1)


def _convolve_slab(slab: Features, kernel: Kernel) -> Features:
    """The halos are convolved separately, so `slab` is not copied and need not wait for them."""
    result = conv(slab, kernel)
    if kernel.ndim == 5:
        for index, halo in zip((0, -1), partitions.exchange_halos(slab), strict=True):
            edge = native.convolve(halo, kernel[index].astype(slab.dtype), padding=1)
            result = result.at[:, index].add(edge)
    return result


def _compute_value(
    implementation: ModuleType, x: Batch, kernel: Kernel, *, padding: int
) -> list[Array]:
    return [implementation.convolve(x, kernel, padding)]


def _compute_tangent(
    implementation: ModuleType,
    x: Batch,
    kernel: Kernel,
    dx: Batch,
    dkernel: Kernel,
    *,
    padding: int,
) -> list[Array]:
    return [
        implementation.convolve(dx, kernel, padding) + implementation.convolve(x, dkernel, padding)
    ]


def _compute_gradients(
    implementation: ModuleType, x: Batch, kernel: Kernel, cotangent: Batch, *, padding: int
) -> list[Array]:
    return list(implementation.compute_gradients(x, kernel, cotangent, padding))


def _define_primitive(operation: Callable[..., list[Array]]) -> Primitive:
    def run_on_platform(name: str, x: Batch, *others: Array, padding: int) -> list[Array]:
        if (implementation := platform.get_convolution_name(name)) not in IMPLEMENTATIONS:
            raise make_unknown_name_error("BRATS_CONVOLUTION", implementation, IMPLEMENTATIONS)
        # The fast implementations need static shapes; an export may have symbolic ones.
        symbolic = any(map(jax.export.is_symbolic_dim, x.shape))
        return operation(
            native if symbolic else IMPLEMENTATIONS[implementation], x, *others, padding=padding
        )

    implementations = {
        name: functools.partial(run_on_platform, name) for name in platform.PLATFORMS
    }
    return define_platform_primitive(
        f"conv{operation.__name__}", functools.partial(operation, native), implementations
    )


_CONV = _define_primitive(_compute_value)
_TANGENT = _define_primitive(_compute_tangent)
_GRADIENTS = _define_primitive(_compute_gradients)


# The tangent is one operation, so that its transpose gives both gradients from shared work.
def _jvp(arrays: Sequence[Array], tangents: Sequence[Any], *, padding: int) -> Any:
    tangents = [ad.instantiate_zeros(tangent) for tangent in tangents]
    return _CONV.bind(*arrays, padding=padding), _TANGENT.bind(*arrays, *tangents, padding=padding)


def _transpose(cotangents: Any, x: Batch, kernel: Kernel, *tangents: Any, padding: int) -> Any:
    gradients = _GRADIENTS.bind(x, kernel, ad.instantiate_zeros(*cotangents), padding=padding)
    pairs = zip(gradients, tangents, strict=True)
    return None, None, *(g if ad.is_undefined_primal(tangent) else None for g, tangent in pairs)


ad.primitive_jvps[_CONV] = _jvp
ad.primitive_transposes[_TANGENT] = _transpose
