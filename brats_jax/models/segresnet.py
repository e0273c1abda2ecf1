"""SegResNet (Myronenko, 2019) without its autoencoder branch, as MONAI implements it."""

import flax.linen as nn
import jax.numpy as jnp

from brats_jax.config.schema import Fraction, PositiveInt
from brats_jax.errors import UserError
from brats_jax.models.blocks import BlockCounts, Conv, Dropout, Norm, NormKind, apply_remat
from brats_jax.models.contract import Outputs
from brats_jax.models.mode import Mode
from brats_jax.models.multiscale import MultiscaleModel
from brats_jax.ops.resample import Features, upsample


class PreActivationStage(nn.Module):
    """`block_count` residual blocks, each with a norm and a ReLU before both its convolutions."""

    block_count: int
    norm: str

    @nn.compact
    def __call__(self, x: Features, mode: Mode) -> Features:
        for block in range(self.block_count):
            y = x
            for index in (2 * block, 2 * block + 1):
                y = nn.relu(Norm(self.norm, name=f"norm{index}")(y, mode))
                y = Conv(x.shape[-1], name=f"conv{index}")(y)
            x += y
        return x


class SegResNet(MultiscaleModel):
    """A residual encoder with strided convolutions, and a decoder with additive skips.

    Attributes:
      width: The channel count of the first level. It doubles at each level.
      encoder_blocks: Each level's number of residual blocks, from the finest.
      decoder_blocks: Likewise, without the coarsest level.
      dropout: The probability that a channel of the first convolution is dropped.
    """

    width: PositiveInt = 16
    encoder_blocks: BlockCounts = (1, 2, 2, 4)
    decoder_blocks: BlockCounts = (1, 1, 1)
    norm: NormKind = "group"
    dropout: Fraction = 0.2

    def __post_init__(self) -> None:
        if len(self.decoder_blocks) != len(self.encoder_blocks) - 1:
            raise UserError(
                "model.decoder_blocks must have one entry fewer than model.encoder_blocks "
                f"{self.encoder_blocks}; got {self.decoder_blocks}."
            )
        super().__post_init__()

    @property
    def multiple(self) -> tuple[int, ...]:
        return (2 ** len(self.decoder_blocks),) * 3

    @nn.compact
    def __call__(self, image: Features, mode: Mode) -> Outputs:
        stage_class = apply_remat(PreActivationStage, mode)
        x = Conv(self.width, name="stem")(image)
        x *= Dropout(self.dropout)(jnp.ones((x.shape[0], 1, 1, 1, self.width), x.dtype), mode)
        skips = []
        for level, block_count in enumerate(self.encoder_blocks):
            if level:
                x = Conv(self.width << level, stride=(2, 2, 2), name=f"down{level}")(x)
            x = stage_class(block_count, self.norm, name=f"encoder{level}")(x, mode)
            skips.append(x)
        for level, block_count in reversed(list(enumerate(self.decoder_blocks))):
            x = Conv(self.width << level, (1, 1, 1), name=f"up{level}")(x)
            x = upsample(x, skips[level].shape[1:4]) + skips[level]
            x = stage_class(block_count, self.norm, name=f"decoder{level}")(x, mode)
        return self.classify(nn.relu(Norm(self.norm, name="final_norm")(x, mode)), [], mode)
