"""The config's `predict` section."""

import dataclasses
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from brats_jax.config.data_settings import PatchSize
from brats_jax.config.schema import (
    Axes,
    ByName,
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    Section,
    with_error_message,
)
from brats_jax.errors import UserError

POSTPROCESSING = {  # The steps of each choice.
    "none": (),
    "unsure": ("unsure",),
    "components": ("components",),
    "oedema": ("oedema",),
    "both": ("components", "oedema"),
}
TileSize = Annotated[
    tuple[NonNegativeInt, ...],
    Field(min_length=3, max_length=3),
    with_error_message("three non-negative integers"),
]
OutputSize = Annotated[PatchSize | tuple[()], with_error_message("three positive integers, or ()")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ComponentThresholds(Section):
    """A low-confidence connected component is removed if it is below both thresholds.

    Attributes:
      min_volume_mm3: The threshold for its whole volume.
      min_confident_volume_mm3: The threshold for the volume of its high-confidence voxels.
    """

    min_volume_mm3: Annotated[NonNegativeFloat, Field(alias="largest")] = 250.0
    min_confident_volume_mm3: Annotated[NonNegativeFloat, Field(alias="sure_part")] = 20.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ComponentFilterSettings(Section):
    """What the post-processing "unsure" removes.

    Attributes:
      regions: The thresholds of those regions that do not have the default ones.
      min_enhancing_volume_mm3: The threshold for a case's total low-confidence enhancing tumour.
    """

    regions: ByName[ComponentThresholds] = dataclasses.field(default_factory=dict)
    min_enhancing_volume_mm3: Annotated[NonNegativeFloat, Field(alias="least_enhancing")] = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictSettings(Section):
    """How whole cases are predicted.

    Attributes:
      tile: The network's input size in voxels. A size of 0 is the whole axis.
      output_size: The valid region at the centre of each tile; the whole tile if empty.
      overlap: The fraction by which neighbouring valid regions overlap. They are then blended.
      flips: Average over every combination of flips along these axes.
      postprocess: "auto" is "unsure" for the tumour types in which that is known to help.
      thresholds: By region, the probability above which a voxel is in it.
    """

    tile: TileSize = (16, 32, 32)
    output_size: Annotated[OutputSize, Field(alias="keep")] = ()
    overlap: Fraction = 0.0
    flips: Axes = ()
    postprocess: Literal["auto", "none", "unsure", "components", "oedema", "both"] = "auto"
    component_filter: Annotated[ComponentFilterSettings, Field(alias="specks")] = dataclasses.field(
        default_factory=ComponentFilterSettings
    )
    thresholds: ByName[Annotated[PositiveFloat, Field(lt=1)]] = dataclasses.field(
        default_factory=dict
    )

    @model_validator(mode="after")
    def _validate_output_size(self) -> Self:
        if any(output > tile for output, tile in zip(self.output_size, self.tile, strict=False)):
            raise UserError(
                f"predict.keep ({self.output_size}) must fit in predict.tile ({self.tile})."
            )
        return self
