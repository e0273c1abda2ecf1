"""The config's `data` section."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, StrictBool, model_validator

from brats_jax.config.schema import (
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Section,
    with_error_message,
)
from brats_jax.errors import UserError

Spacing = float | Sequence[float]  # In mm: one for all axes, or depth, height and width.
VoxelSize = tuple[float, float, float]


def expand_spacing(spacing: Spacing) -> VoxelSize:
    """Returns `spacing` as (depth, height, width)."""
    depth, height, width = spacing if isinstance(spacing, Sequence) else [spacing] * 3
    return float(depth), float(height), float(width)


def collapse_spacing(spacing: Spacing) -> float | VoxelSize:
    """Returns `spacing` in its stored form, which is one number if it is isotropic."""
    voxel_size = expand_spacing(spacing)
    return voxel_size[0] if len({*voxel_size}) == 1 else voxel_size


def format_spacing(spacing: Spacing) -> str:
    """Returns `spacing` as "1 mm", or as "6x2x2 mm" for (depth, height, width)."""
    sizes = [f"{mm:.3g}" for mm in expand_spacing(spacing)]
    return f"{sizes[0] if len({*sizes}) == 1 else 'x'.join(sizes)} mm"


_StoredSpacing = Annotated[
    PositiveFloat | tuple[PositiveFloat, PositiveFloat, PositiveFloat],
    with_error_message("one positive number in mm, or three for depth, height and width"),
    AfterValidator(collapse_spacing),
]
PatchSize = Annotated[
    tuple[PositiveInt, ...],
    Field(min_length=3, max_length=3),
    with_error_message("three positive integers"),
]
Fold = Annotated[
    NonNegativeInt | Literal["all"] | None, with_error_message("a fold's index, 'all' or None")
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSettings(Section):
    """How cases are preprocessed, split and sampled.

    Attributes:
      patch: Depth, height and width in voxels. A slice has depth 1.
      inside: Shift patches that extend past the brain's bounding box back into it.
      spacing: The model's voxel size in millimetres: one number, or depth, height and width.
      pool: Each step samples from this many cases, which stay in device memory. With 0 it samples
        from all cases, and the host extracts the patches.
      renew_every: After this many steps, the next case replaces the oldest in the pool.
      fold: Which of the `folds` validates. With "all", every case trains and none validates.
      max_train_cases: Train on at most this many cases, of whole patients; 0 is no limit. A smaller
        subset is contained in a larger one.
    """

    patch: PatchSize = (16, 32, 32)
    inside: StrictBool = False
    spacing: _StoredSpacing = 1.0
    pool: NonNegativeInt = 0
    renew_every: PositiveInt = 4
    fold: Fold = None
    folds: Annotated[PositiveInt, Field(ge=2)] = 5
    max_train_cases: NonNegativeInt = 0

    @property
    def voxel_size(self) -> VoxelSize:
        """`spacing` as (depth, height, width)."""
        return expand_spacing(self.spacing)

    @model_validator(mode="after")
    def _validate_fold(self) -> Self:
        if isinstance(self.fold, int) and self.fold >= self.folds:
            raise UserError(f"data.fold is {self.fold}; the folds are 0 to {self.folds - 1}.")
        return self
