"""The feature extraction and multi-scale feature fusing networks (Huang et al., 2021)."""

import functools

import flax.linen as nn

from brats_jax.config.schema import Fraction, PositiveInt
from brats_jax.models.blocks import (
    ConvStack,
    Dropout,
    LevelCount,
    Norm,
    NormKind,
    Pointwise,
    apply_remat,
    get_pooling_window,
    he_normal,
)
from brats_jax.models.contract import Model, Outputs
from brats_jax.models.mode import Mode
from brats_jax.ops.hypercolumn import hypercolumn_conv
from brats_jax.ops.resample import Features, max_pool


class FEN(nn.Module):
    """A VGG-like encoder. It returns all feature maps of stage 0, and the last of other stages."""

    width: int
    levels: int
    dropout: float
    norm: str

    @nn.compact
    def __call__(self, x: Features, mode: Mode) -> list[Features]:
        make_stage = functools.partial(apply_remat(ConvStack, mode), rank=2, norm=self.norm)
        feature_maps = make_stage(self.width, 4, name="stage0")(x, mode)
        for depth in range(1, self.levels):
            x = Dropout(self.dropout)(max_pool(feature_maps[-1], get_pooling_window(2)), mode)
            feature_maps += make_stage(self.width << depth, 2, name=f"stage{depth}")(x, mode)[-1:]
        return feature_maps


class MSFFN(nn.Module):
    """Three units on the upsampled and concatenated feature maps."""

    width: int
    dropout: float
    norm: str

    @nn.compact
    def __call__(self, feature_maps: list[Features], mode: Mode) -> Features:
        channel_count = sum(x.shape[-1] for x in feature_maps)
        kernel = self.param("kernel", he_normal, (3, 3, channel_count, self.width))
        x = nn.relu(Norm(self.norm)(hypercolumn_conv(feature_maps, kernel), mode))
        x = ConvStack(self.width, 2, rank=2, norm=self.norm, name="Units_0")(x, mode)[-1]
        return Dropout(self.dropout)(x, mode)


class FenMsffn(Model):
    """Segments axial slices.

    Attributes:
      width: The channel count of the first stage. It doubles at each stage.
      levels: The number of stages in the FEN.
      fusing_width: The channel count of the MSFFN.
      dropout: The dropout rate after each pooling, and before the classifier.
    """

    width: PositiveInt = 16
    levels: LevelCount = 5
    fusing_width: PositiveInt = 64
    dropout: Fraction = 0.1
    norm: NormKind = "batch"

    @property
    def multiple(self) -> tuple[int, ...]:
        return 1, 2 ** (self.levels - 1), 2 ** (self.levels - 1)

    @nn.nowrap
    def owner(self, module: str) -> str | None:
        """Returns the task of `module` if it is a classifier."""
        return {f"{head.name}_head": head.name for head in self.heads}.get(module)

    @nn.compact
    def __call__(self, image: Features, mode: Mode) -> Outputs:
        fen = FEN(self.width, self.levels, self.dropout, self.norm, name="fen")
        msffn = apply_remat(MSFFN, mode)(self.fusing_width, self.dropout, self.norm, name="msffn")
        x = msffn(fen(image, mode), mode)
        return {h.name: Pointwise(len(h.classes), name=f"{h.name}_head")(x) for h in self.heads}
