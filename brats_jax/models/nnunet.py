"""nnU-Net's networks (Isensee et al., 2021 and 2024), with a plain or a residual encoder."""

import math
from typing import Annotated

import flax.linen as nn
import jax.numpy as jnp
from pydantic import StrictBool

from brats_jax.config.schema import PositiveInt, with_error_message
from brats_jax.errors import UserError
from brats_jax.models.blocks import (
    BlockCounts,
    Conv,
    LevelCount,
    Norm,
    NormKind,
    Shape,
    Shapes,
    apply_remat,
    get_level_entry,
    validate_level_count,
)
from brats_jax.models.contract import Outputs
from brats_jax.models.mode import Mode
from brats_jax.models.multiscale import MultiscaleModel
from brats_jax.ops.conv import up_conv
from brats_jax.ops.resample import Features, mean_pool

NEGATIVE_SLOPE = 0.01
NO_STRIDE = 1, 1, 1

Widths = Annotated[tuple[PositiveInt, ...], with_error_message("a tuple of positive integers")]


class ConvNorm(nn.Module):
    """A convolution to `width` channels, and a `Norm` of the kind `norm`."""

    width: int
    kernel_size: Shape
    stride: Shape
    norm: str
    use_bias: bool = True
    initial_scale: float = 1.0

    @nn.compact
    def __call__(self, x: Features, mode: Mode) -> Features:
        x = Conv(self.width, self.kernel_size, self.stride, name="conv")(x)
        if self.use_bias:
            bias = self.param("bias", nn.initializers.zeros, (self.width,))
            if self.norm != "instance":  # Which subtracts each channel's mean, and so the bias.
                x += bias.reshape(1, 1, 1, 1, -1).astype(x.dtype)
        return Norm(self.norm, initial_scale=self.initial_scale, name="norm")(x, mode)


class Stage(nn.Module):
    """`block_count` blocks of `width` channels, of which the first has the `stride`.

    A plain block is a convolution, a norm and a leaky ReLU. A `residual` one is ResNet-D's basic
    block (He et al., 2019), whose shortcut is pooled and then projected.
    """

    width: int
    kernel_size: Shape
    stride: Shape
    block_count: int
    norm: str
    residual: bool = False

    @nn.compact
    def __call__(self, x: Features, mode: Mode) -> Features:
        for index in range(self.block_count):
            stride = NO_STRIDE if index else self.stride
            y = ConvNorm(self.width, self.kernel_size, stride, self.norm, name=f"unit{index}")(
                x, mode
            )
            if self.residual:
                y = ConvNorm(
                    self.width,
                    self.kernel_size,
                    NO_STRIDE,
                    self.norm,
                    initial_scale=0.0,
                    name=f"residual{index}",
                )(nn.leaky_relu(y, NEGATIVE_SLOPE), mode)
                y += self._compute_shortcut(x, stride, mode)
            x = nn.leaky_relu(y, NEGATIVE_SLOPE)
        return x

    @nn.nowrap
    def _compute_shortcut(self, x: Features, stride: Shape, mode: Mode) -> Features:
        x = x if stride == NO_STRIDE else mean_pool(x, stride)
        if x.shape[-1] == self.width:
            return x
        projection = ConvNorm(
            self.width, (1, 1, 1), NO_STRIDE, self.norm, use_bias=False, name="shortcut"
        )
        return projection(x, mode)


class Upsampling(nn.Module):
    """A transposed convolution to `width` channels, whose kernel size equals its `stride`."""

    width: int
    stride: Shape

    @nn.compact
    def __call__(self, x: Features) -> Features:
        # PyTorch's fan-in of a transposed convolution counts its output channels.
        initializer = nn.initializers.variance_scaling(2, "fan_out", "normal", in_axis=0)
        kernel = self.param("kernel", initializer, (x.shape[-1], *self.stride, self.width))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        return up_conv(x, kernel) + bias.reshape(1, 1, 1, 1, -1).astype(x.dtype)


class NnUNet(MultiscaleModel):
    """nnU-Net's `PlainConvUNet`, or with `residual` its `ResidualEncoderUNet`.

    Each tuple has one entry for each level, from the finest. A shorter one repeats its last entry.
    Kernels and strides are (depth, height, width); a 2-D network has a depth of 1 in all of them.

    Attributes:
      width: The channel count of the first level. It doubles at each level.
      widest: The maximum channel count.
      levels: The number of resolutions, including the bottleneck.
      widths: Each level's channel count, in place of `width` and `widest`.
      kernels: Each level's kernel size, which is odd.
      strides: The factor by which each level downsamples its input. The first is (1, 1, 1).
      encoder_blocks: Each encoder level's number of convolutions, or of residual blocks.
      decoder_blocks: Each decoder level's number of convolutions.
      deep_supervision: The coarser decoder levels also return logits in training.
    """

    width: PositiveInt = 32
    widest: PositiveInt = 320
    levels: LevelCount = 6
    widths: Widths = ()
    kernels: Shapes = ((3, 3, 3),)
    strides: Shapes = (NO_STRIDE, (2, 2, 2))
    encoder_blocks: BlockCounts = (2,)
    decoder_blocks: BlockCounts = (2,)
    residual: StrictBool = False
    norm: NormKind = "instance"
    deep_supervision: StrictBool = True

    def __post_init__(self) -> None:
        keys = "widths", "kernels", "strides", "encoder_blocks", "decoder_blocks"
        validate_level_count(self.levels, **{key: getattr(self, key) for key in keys})
        if self.strides[:1] != (NO_STRIDE,):
            raise UserError(f"model.strides must begin with {NO_STRIDE}; got {self.strides}.")
        if not (self.kernels and all(size % 2 for kernel in self.kernels for size in kernel)):
            raise UserError(f"model.kernels must have odd sizes; got {self.kernels}.")
        super().__post_init__()

    @property
    def multiple(self) -> tuple[int, ...]:
        strides = [get_level_entry(self.strides, level) for level in range(self.levels)]
        return tuple(map(math.prod, zip(*strides, strict=True)))

    @nn.compact
    def __call__(self, image: Features, mode: Mode) -> Outputs:
        widths = self.widths or [min(self.width << n, self.widest) for n in range(self.levels)]

        def apply_stage(
            x: Features, level: int, stride: Shape, block_count: int, name: str, *, residual: bool
        ) -> Features:
            width, kernel_size = (
                get_level_entry(widths, level),
                get_level_entry(self.kernels, level),
            )
            return apply_remat(Stage, mode)(
                width, kernel_size, stride, block_count, self.norm, residual, name=name
            )(x, mode)

        x = apply_stage(image, 0, NO_STRIDE, 1, "stem", residual=False) if self.residual else image
        skips = []
        for level in range(self.levels):
            stride, count = (
                get_level_entry(self.strides, level),
                get_level_entry(self.encoder_blocks, level),
            )
            x = apply_stage(x, level, stride, count, f"encoder{level}", residual=self.residual)
            skips.append(x)

        decoded: list[Features] = []
        for level, skip in reversed(list(enumerate(skips[:-1]))):
            stride = get_level_entry(self.strides, level + 1)
            x = jnp.concatenate(
                [Upsampling(skip.shape[-1], stride, name=f"up{level}")(x), skip], -1
            )
            count = get_level_entry(self.decoder_blocks, level)
            x = apply_stage(x, level, NO_STRIDE, count, f"decoder{level}", residual=False)
            decoded.insert(0, x)
        return self.classify(x, decoded[1:] if self.deep_supervision else [], mode)
