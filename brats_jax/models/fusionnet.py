"""FusionNet's components (Zhou et al., 2018, figure 2). `omnet.py` assembles them."""

import flax.linen as nn
from jaxtyping import Array

from brats_jax.models.attention import GuidedAttention, SqueezeExcite
from brats_jax.models.blocks import (
    Dropout,
    Norm,
    Pointwise,
    TransposedConv,
    Unit,
    apply_remat,
    get_pooling_window,
)
from brats_jax.models.mode import Mode
from brats_jax.ops.resample import Features, max_pool

Size = tuple[int, ...]


class ResidualBlock(nn.Module):
    """Three units, with the input added before the last ReLU. `output_size` is as in `Unit`."""

    norm: str
    output_size: Size | None = None

    @nn.compact
    def __call__(self, x: Features, mode: Mode) -> Features:
        first, second, third = (
            Unit(x.shape[-1], norm=self.norm, output_size=_add_halo(self.output_size, remaining))
            for remaining in (2, 1, 0)
        )
        return third(second(first(x, mode), mode), mode, shortcut=x)


class Stage(nn.Module):
    """A unit, `block_count` residual blocks and a unit. The last stage's last unit is in a head."""

    width: int
    block_count: int
    attention: bool
    norm: str
    is_last: bool = False

    @nn.compact
    def __call__(self, x: Features, mode: Mode) -> Features:
        size = _add_halo(mode.keep, 1) if self.is_last else None
        first_size = _add_halo(size, 3 * self.block_count)
        x = Unit(self.width, norm=self.norm, output_size=first_size)(x, mode)
        for index in range(self.block_count):
            block_size = _add_halo(size, 3 * (self.block_count - 1 - index))
            x = ResidualBlock(self.norm, block_size, name=f"Residual_{index}")(x, mode)
            if self.attention:
                x = SqueezeExcite()(x)
        return x if self.is_last else Unit(self.width, norm=self.norm)(x, mode)


class Backbone(nn.Module):
    """An encoder and a decoder with additive skip connections. `dense` adds UNet++'s nodes."""

    width: int
    levels: int
    block_count: int
    dense: bool
    attention: bool
    dropout: float
    norm: str

    @nn.compact
    def __call__(self, x: Features, mode: Mode) -> Features:
        def apply_stage(x: Features, depth: int, name: str) -> Features:
            options = self.width << depth, self.block_count, self.attention, self.norm
            return apply_remat(Stage, mode)(*options, name == "decoder0", name=name)(x, mode)

        def upsample_features(x: Features, depth: int, name: str) -> Features:
            x = TransposedConv(self.width << depth, name=f"{name}_up")(x)
            return nn.relu(Norm(self.norm, name=f"{name}_norm")(x, mode))

        nodes = [[apply_stage(x, 0, "encoder0")]]  # By depth, starting with the encoder's.
        for depth in range(1, self.levels):
            pooled = max_pool(nodes[-1][0], get_pooling_window(3))
            nodes.append([apply_stage(pooled, depth, f"encoder{depth}")])
        bridge = self.levels - 1
        nodes[bridge] = [Dropout(self.dropout)(nodes[bridge][0], mode)]

        # The decoder starts at the bridge. UNet++ has a nested decoder from each shallower level.
        for start in range(1, self.levels) if self.dense else [bridge]:
            for depth in reversed(range(start)):
                name = f"decoder{depth}" if start == bridge else f"nested{depth}_{start}"
                total = sum(nodes[depth], upsample_features(nodes[depth + 1][-1], depth, name))
                nodes[depth].append(apply_stage(total, depth, name))
        return nodes[0][-1]


class Classifier(nn.Module):
    """A head's layers: a unit, or guided attention if `guide` is given, and a 1x1x1 convolution."""

    width: int
    class_count: int
    attention: bool
    norm: str

    @nn.compact
    def __call__(self, x: Features, mode: Mode, guide: Array | None = None) -> Features:
        if self.attention:
            x = SqueezeExcite()(x)
        if guide is None:
            x = Unit(self.width, norm=self.norm, output_size=mode.keep)(x, mode)
        else:
            x = GuidedAttention(self.class_count)(x, guide)
        return Pointwise(self.class_count)(x)


def _add_halo(output_size: Size | None, unit_count: int) -> Size | None:
    """Returns the input size that `unit_count` units need to compute `output_size`."""
    return output_size and tuple(n + 2 * unit_count for n in output_size)
