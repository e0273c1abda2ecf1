"""Layers shared by the architectures. With `rank=2` they process each slice independently.

Flax names an unnamed submodule after its class. These names are checkpoint keys, and they seed
dropout, so a renamed class needs an explicit `name=` wherever it is used.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import pydantic

from brats_jax.config.schema import PositiveInt, with_error_message
from brats_jax.errors import UserError
from brats_jax.models.mode import Mode
from brats_jax.ops import noise
from brats_jax.ops.conv import conv, pointwise, up_conv
from brats_jax.ops.norm import PerSample, compute_group_moments, compute_moments, rescale
from brats_jax.ops.resample import Features, crop_centre
from brats_jax.ops.strided_conv import strided_conv

Shape = tuple[int, ...]  # (depth, height, width)
NormKind = Literal["batch", "instance", "group"]
LevelCount = Annotated[PositiveInt, pydantic.Field(ge=2)]
BlockCounts = Annotated[
    tuple[Annotated[PositiveInt, pydantic.Field(le=32)], ...],
    pydantic.Field(min_length=1),
    with_error_message("a tuple with an integer from 1 to 32 for each level"),
]
_Size = Annotated[PositiveInt, pydantic.Field(le=7)]
Shapes = Annotated[
    tuple[tuple[_Size, _Size, _Size], ...],
    with_error_message("three integers from 1 to 7 for each level, such as ((1,3,3),(3,3,3))"),
]
MAX_GROUP_COUNT = 8  # Group norm uses its greatest common divisor with the channel count.
he_normal = nn.initializers.variance_scaling(2, "fan_in", "normal")


def get_pooling_window(rank: int) -> tuple[int, int, int]:
    """Returns the (depth, height, width) of a pooling window for a `rank` of 2 or 3."""
    return rank - 1, 2, 2


def get_level_entry[T](values: Sequence[T], level: int) -> T:
    """Returns the entry of `values` for `level`. The last entry holds for all further levels."""
    return values[min(level, len(values) - 1)]


def validate_level_count(level_count: int, **options: Sequence[object]) -> None:
    """Raises a `UserError` if one of a model's `options` has more entries than `level_count`."""
    for key, values in options.items():
        if len(values) > level_count:
            raise UserError(
                f"model.{key} has {len(values)} entries, and model.levels is {level_count}. "
                f"Set model.levels={len(values)}, or remove entries."
            )


def apply_remat[ModuleType: type[nn.Module]](module_class: ModuleType, mode: Mode) -> ModuleType:
    """Returns `module_class`, wrapped in `nn.remat` if `mode.remat` is set."""
    return nn.remat(module_class) if mode.remat else module_class


class Norm(nn.Module):
    """Batch normalisation over the valid samples of all devices, or instance or group norm."""

    kind: str = "batch"
    momentum: float = 0.9  # The usual 0.99 leaves stale statistics after a short run.
    initial_scale: float = 1.0

    @nn.compact
    def __call__(self, x: Features, mode: Mode) -> Features:
        channel_count = x.shape[-1]
        if self.kind == "batch":
            mean, variance = self._compute_batch_moments(x, mode)
        elif self.kind == "instance":
            mean, variance = compute_group_moments(x, channel_count)
        else:
            mean, variance = compute_group_moments(x, math.gcd(channel_count, MAX_GROUP_COUNT))
        initializer = nn.initializers.constant(self.initial_scale)
        scale = self.param("scale", initializer, (channel_count,))[None]
        scale *= jax.lax.rsqrt(variance + 1e-5)
        shift = self.param("bias", nn.initializers.zeros, (channel_count,))[None] - mean * scale
        return rescale(x, scale, shift)

    def _compute_batch_moments(self, x: Features, mode: Mode) -> tuple[PerSample, PerSample]:
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, x.shape[-1:])
        running_variance = self.variable("batch_stats", "variance", jnp.ones, x.shape[-1:])
        mean, variance = running_mean.value, running_variance.value
        if mode.training:
            mean, variance = compute_moments(x, mode.real, mode.axis_name)
            running_mean.value += (1 - self.momentum) * (mean - running_mean.value)
            running_variance.value += (1 - self.momentum) * (variance - running_variance.value)
        return mean[None], variance[None]


class Conv(nn.Module):
    """A convolution to `width` channels without a bias, zero-padded by half its `kernel_size`."""

    width: int
    kernel_size: Shape = (3, 3, 3)
    stride: Shape = (1, 1, 1)

    @nn.compact
    def __call__(self, x: Features) -> Features:
        kernel = self.param("kernel", he_normal, (*self.kernel_size, x.shape[-1], self.width))
        return strided_conv(x, kernel, self.stride)


class Unit(nn.Module):
    """Convolution, normalisation and ReLU. It has no bias, which normalisation would cancel.

    Attributes:
      width: The output channel count.
      rank: 2 for a 3x3 kernel, or 3 for 3x3x3.
      norm: The `kind` of its `Norm`.
      output_size: If the input covers a central region of this size and its halo, only that
        region is computed.
    """

    width: int
    rank: int = 3
    norm: str = "batch"
    output_size: tuple[int, ...] | None = None

    @nn.compact
    def __call__(self, x: Features, mode: Mode, shortcut: Features | None = None) -> Features:
        kernel = self.param("kernel", he_normal, (3,) * self.rank + (x.shape[-1], self.width))
        input_size = [n + 2 for n in self.output_size or ()]
        if input_size and all(n <= m for n, m in zip(input_size, x.shape[1:4], strict=True)):
            x = conv(crop_centre(x, input_size), kernel, padding=0)
        else:
            x = conv(x, kernel)
        x = Norm(self.norm)(x, mode)
        return nn.relu(x if shortcut is None else x + crop_centre(shortcut, x.shape[1:4]))


class ConvStack(nn.Module):
    """A sequence of `unit_count` units. It returns the output of each."""

    width: int
    unit_count: int
    rank: int = 3
    norm: str = "batch"

    @nn.compact
    def __call__(self, x: Features, mode: Mode) -> list[Features]:
        outputs = []
        for _ in range(self.unit_count):
            x = Unit(self.width, self.rank, self.norm)(x, mode)
            outputs.append(x)
        return outputs


class TransposedConv(nn.Module):
    """A transposed convolution to `width` channels that doubles the resolution.

    A `window` gives the factor for each axis, in place of `rank`.
    """

    width: int
    rank: int = 3
    window: Shape = ()

    @nn.compact
    def __call__(self, x: Features) -> Features:
        initializer = nn.initializers.variance_scaling(
            2, "fan_in", "normal", in_axis=0, batch_axis=(1, 2, 3)
        )
        shape = x.shape[-1], *(self.window or get_pooling_window(self.rank)), self.width
        return up_conv(x, self.param("kernel", initializer, shape))


class Pointwise(nn.Module):
    """A 1x1x1 convolution to `width` channels.

    After space-to-depth, it applies to each of the `block_size` voxels in the channel axis.
    """

    width: int
    block_size: int = 1

    @nn.compact
    def __call__(self, x: Features) -> Features:
        kernel = self.param("kernel", he_normal, (x.shape[-1] // self.block_size, self.width))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        kernel, bias = jnp.kron(jnp.eye(self.block_size), kernel), jnp.tile(bias, self.block_size)
        return pointwise(x, kernel) + bias[None, None, None, None].astype(x.dtype)


class Dropout(nn.Module):
    """Dropout whose mask depends only on the sample's seed and the module path."""

    rate: float

    def __call__(self, x: Features, mode: Mode) -> Features:
        if not (mode.training and self.rate):
            return x
        if mode.seeds is None:
            raise ValueError("Dropout needs mode.seeds, one for each sample; got None.")
        keep_mask = noise.uniform(mode.seeds, "/".join(self.path), x.shape[1:]) >= self.rate
        return jnp.where(keep_mask, x * (1 / (1 - self.rate)), 0)
