"""U-Net (Ronneberger et al., 2015), in two or three dimensions."""

import math
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
from pydantic import StrictBool

from brats_jax.config.schema import PositiveInt
from brats_jax.errors import UserError
from brats_jax.models.blocks import (
    ConvStack,
    LevelCount,
    NormKind,
    Pointwise,
    Shape,
    Shapes,
    TransposedConv,
    Unit,
    apply_remat,
    get_level_entry,
    get_pooling_window,
    validate_level_count,
)
from brats_jax.models.contract import Outputs
from brats_jax.models.mode import Mode
from brats_jax.models.multiscale import MultiscaleModel
from brats_jax.ops.resample import Features, fold, max_pool

KERNEL_RANKS = {(1, 3, 3): 2, (3, 3, 3): 3}
FULL_RESOLUTION_WIDTH = 8  # The channel count of the pointwise path of a `folded` network.


class ResidualStage(nn.Module):
    """A unit to `width` channels, then two units with their input added before the last ReLU."""

    width: int
    rank: int
    norm: str

    @nn.compact
    def __call__(self, x: Features, mode: Mode) -> Features:
        projection, first, second = (Unit(self.width, self.rank, self.norm) for _ in range(3))
        x = projection(x, mode)
        return second(first(x, mode), mode, shortcut=x)


class UNet(MultiscaleModel):
    """Two units at each level, max pooling, transposed convolutions and concatenated skips.

    Attributes:
      width: The channel count of the first level. It doubles at each level.
      widest: The maximum channel count.
      levels: The number of resolutions, including the bottleneck.
      rank: 2 for slices, 3 for volumes.
      residual: Each encoder level except the first is a `ResidualStage`.
      folded: Runs at half the resolution, after space-to-depth. A pointwise path then adds the
        image's detail at full resolution.
      deep_supervision: The coarser decoder levels also return logits in training.
      strides: In place of `rank`, the pooling window before each level, as (depth, height, width).
        The first is the block of a `folded` network. A short tuple repeats its last entry.
      kernels: Likewise each level's kernel size: (3, 3, 3) or (1, 3, 3).
    """

    width: PositiveInt = 32
    widest: PositiveInt = 512
    levels: LevelCount = 5
    rank: Literal[2, 3] = 2
    norm: NormKind = "batch"
    residual: StrictBool = False
    folded: StrictBool = False
    deep_supervision: StrictBool = False
    strides: Shapes = ()
    kernels: Shapes = ()

    def __post_init__(self) -> None:
        validate_level_count(self.levels, strides=self.strides, kernels=self.kernels)
        if not set(self.kernels) <= KERNEL_RANKS.keys():
            raise UserError(
                f"model.kernels of unet must be (3, 3, 3) or (1, 3, 3); got {self.kernels}. "
                "The model nnunet takes others."
            )
        super().__post_init__()

    @property
    def windows(self) -> list[Shape]:
        """The factor by which each level's input is downsampled."""
        strides = self.strides or [get_pooling_window(self.rank)]
        first, *others = (get_level_entry(strides, level) for level in range(self.levels))
        return [first if self.folded else (1, 1, 1), *others]

    @property
    def multiple(self) -> tuple[int, ...]:
        return tuple(map(math.prod, zip(*self.windows, strict=True)))

    @nn.compact
    def __call__(self, image: Features, mode: Mode) -> Outputs:
        def apply_stage(x: Features, depth: int, path: str) -> Features:
            width, name = min(self.width << depth, self.widest), f"{path}{depth}"
            rank = KERNEL_RANKS[get_level_entry(self.kernels, depth)] if self.kernels else self.rank
            if self.residual and path == "encoder" and depth:
                stage = apply_remat(ResidualStage, mode)(width, rank, self.norm, name=name)
                return stage(x, mode)
            stack = apply_remat(ConvStack, mode)(width, 2, rank, self.norm, name=name)
            return stack(x, mode)[-1]

        block_shape, *windows = self.windows
        block_size = math.prod(block_shape)
        image = fold(image, block_shape)
        skips = [apply_stage(image, 0, "encoder")]
        for depth, window in enumerate(windows, start=1):
            skips.append(apply_stage(max_pool(skips[-1], window), depth, "encoder"))

        x = skips.pop()
        decoded: dict[int, Features] = {}
        for depth, skip in reversed(list(enumerate(skips))):
            up = TransposedConv(skip.shape[-1], window=windows[depth], name=f"Up_{len(decoded)}")
            x = apply_stage(jnp.concatenate([skip, up(x)], -1), depth, "decoder")
            decoded[depth] = x
        if self.folded:
            x = Pointwise(block_size * FULL_RESOLUTION_WIDTH)(x)
            x = nn.relu(x + Pointwise(FULL_RESOLUTION_WIDTH, block_size)(image))
        depths = range(1, len(decoded)) if self.deep_supervision else ()
        return self.classify(x, [decoded[depth] for depth in depths], mode, block_shape)
