"""Resource limits on an exported model's settings, which are checked before the model is built."""

import math
from typing import Annotated, Self

import pydantic
from pydantic import AfterValidator, BaseModel, Field

from brats_jax.config.schema import with_error_message
from brats_jax.errors import UserError

MAX_MEMBERS = 100
MAX_NAMES = 255  # Of sequences, tissues or regions. Labels are stored as bytes.
MAX_LEVELS = 10
MAX_MODEL_OPTION = 2**14  # For any other numeric option of a built-in model.
MAX_TILE_SIDE = 1024
MAX_TILE_VOXELS = 2**25
MAX_TILES_PER_VOXEL = 500
MIN_SPACING_MM, MAX_SPACING_MM = 0.05, 50
_WHOLE_AXIS_VOXELS = 240  # What a tile size of 0 counts as.


def _resolve_size(size: tuple[int, ...], info: pydantic.ValidationInfo) -> tuple[int, ...]:
    resolved = tuple(side or _WHOLE_AXIS_VOXELS for side in size)
    if max(resolved) > MAX_TILE_SIDE or math.prod(resolved) > MAX_TILE_VOXELS:
        raise UserError(
            f"The {info.field_name} {size} is too large. The limits are {MAX_TILE_SIDE} voxels "
            f"along an axis and {MAX_TILE_VOXELS:,} in total."
        )
    return resolved


_Spacing = Annotated[float, Field(ge=MIN_SPACING_MM, le=MAX_SPACING_MM)]
_Size = Annotated[tuple[int, ...], AfterValidator(_resolve_size)]


class _DataLimits(BaseModel):
    patch: _Size
    spacing: Annotated[
        _Spacing | tuple[_Spacing, ...],
        with_error_message(f"from {MIN_SPACING_MM} to {MAX_SPACING_MM} mm"),
    ]


class _AugmentLimits(BaseModel):
    flips: tuple[int, ...] = Field(max_length=3)


class _PredictLimits(BaseModel):
    tile: _Size
    output_size: tuple[int, ...] = Field(alias="keep")
    overlap: float

    @pydantic.model_validator(mode="after")
    def _limit_overlap(self) -> Self:
        strides = [max(1, side * (1 - self.overlap)) for side in self.output_size or self.tile]
        if math.prod(self.tile) / math.prod(strides) > MAX_TILES_PER_VOXEL:
            raise UserError(
                f"predict.overlap ({self.overlap}) and predict.keep ({self.output_size}) would "
                f"cover each voxel with more than {MAX_TILES_PER_VOXEL} tiles."
            )
        return self


class _ModelLimits(BaseModel, extra="allow"):
    name: str

    @pydantic.model_validator(mode="after")
    def _limit_options(self) -> Self:
        is_built_in = ":" not in self.name
        for option, value in (self.model_extra or {}).items():
            # Flax sets `parent`, and the tasks set `heads`.
            if option == "parent" or (is_built_in and option == "heads"):
                raise UserError(f"model.{option} is not an option; got {value!r}.")
            limit = MAX_LEVELS if option == "levels" else MAX_MODEL_OPTION
            entries = value if isinstance(value, tuple) else (value,)
            if is_built_in and any(isinstance(n, int | float) and n > limit for n in entries):
                raise UserError(f"model.{option} is too large: {value}, of at most {limit}.")
            if is_built_in and len(entries) > MAX_LEVELS:
                raise UserError(
                    f"model.{option} has {len(entries)} levels, of at most {MAX_LEVELS}."
                )
        return self


class ResourceLimits(BaseModel):
    """Validates the plain form of `Settings`. Other keys are ignored."""

    model: _ModelLimits
    data: _DataLimits
    augment: _AugmentLimits
    predict: _PredictLimits
