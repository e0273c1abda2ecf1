"""The config's sections on training: `tasks`, `augment`, `optimizer` and `train`."""

import dataclasses
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, StrictBool, model_validator

from brats_jax.config.loss_settings import TermSettings
from brats_jax.config.schema import (
    Axes,
    ByName,
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    Plugin,
    PluginEntry,
    PositiveFloat,
    PositiveInt,
    Probability,
    Section,
)
from brats_jax.errors import UserError, make_unknown_name_error
from brats_jax.labels import SAMPLING_REGIONS

# The groups of parameters that an optimiser can treat differently. `models/roles.py` assigns them.
RoleName = Literal["hidden", "output", "scale", "shift", "bias", "other"]
# A string stands for its comma-separated patterns.
Patterns = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda v: v.replace(",", " ").split() if isinstance(v, str) else v),
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskSettings(Section):
    """What one head predicts, where its patches come from, when it trains and by which loss.

    Attributes:
      target: The kind of head: a name in `heads.HEADS`, or `file.py:Class`.
      batch: Patches per step, over all devices.
      sampling_weights: The relative number of patch centres in each sampling region.
      start: When the task starts to train, as a fraction of the run. Likewise `stop`.
      source_tasks: The task also trains on these tasks' patches, if `shared_region` fills
        `shared_region_fraction` of the patch.
      learn_weight: Weight the task's whole loss by its learnt uncertainty.
    """

    target: str = "tissues"
    batch: PositiveInt = 2
    sampling_weights: Annotated[ByName[NonNegativeFloat], Field(alias="centres")] = (
        dataclasses.field(default_factory=lambda: {"brain": 1.0})
    )
    start: Probability = 0.0
    stop: Probability = 1.0
    source_tasks: Annotated[tuple[str, ...], Field(alias="borrow_from")] = ()
    shared_region: Annotated[str, Field(alias="borrow_region")] = "WT"
    shared_region_fraction: Annotated[Probability, Field(alias="borrow_share")] = 0.5
    learn_weight: StrictBool = False
    loss: ByName[TermSettings] = dataclasses.field(
        default_factory=lambda: {"cross_entropy": TermSettings(fn="cross_entropy")}
    )

    def validate_fields(self, key: str) -> None:
        """Raises a `UserError` if fields contradict each other. `key` is "tasks.NAME"."""
        if unknown_regions := self.sampling_weights.keys() - set(SAMPLING_REGIONS):
            raise make_unknown_name_error(
                f"sampling region in {key}.centres:", min(unknown_regions), SAMPLING_REGIONS
            )
        if not sum(self.sampling_weights.values()):
            raise UserError(f"{key}.centres must have a positive sum; got {self.sampling_weights}.")
        if self.start >= self.stop:
            raise UserError(
                f"{key}.start ({self.start}) must be less than {key}.stop ({self.stop})."
            )
        if not self.loss:
            raise UserError(f"{key}.loss must have at least one term.")
        for name, term in self.loss.items():
            if self.learn_weight and term.learn_weight:
                raise UserError(
                    f"{key}.learn_weight and {key}.loss.{name}.learn_weight are both True, "
                    "and would undo each other. Set only one."
                )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExtraSettings(PluginEntry):
    """An augmentation with its options, and the probability that a patch gets it."""

    probability: Annotated[Probability, Field(alias="share")] = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class AugmentSettings(Section):
    """The random transformations of each patch.

    Attributes:
      rotation: The maximum rotation about each axis, in degrees.
      zoom: A patch is enlarged or shrunk by a factor of up to 1 + `zoom`.
      elastic: The maximum smooth displacement, in voxels.
      warp_probability: The probability that a patch gets those three.
      paste_probability: The probability that another patient's tumour is pasted into a patch.
      flips: The axes along which half of the patches are flipped.
      rot90: Rotate by multiples of 90 degrees in the axial plane.
      intensity: The maximum relative scaling and shift of each sequence.
      drop_sequences: The probability that one sequence of a patch is set to zero.
      extra: Further augmentations. They follow `flips` and `rot90`, in the order of their names.
    """

    rotation: NonNegativeFloat = 0.0
    zoom: NonNegativeFloat = 0.0
    elastic: NonNegativeFloat = 0.0
    warp_probability: Annotated[Probability, Field(alias="warp_share")] = 0.5
    paste_probability: Annotated[Probability, Field(alias="paste")] = 0.0
    flips: Axes = ()
    rot90: Annotated[StrictBool, Field(alias="turns")] = False
    intensity: NonNegativeFloat = 0.0
    drop_sequences: Fraction = 0.0
    extra: ByName[ExtraSettings] = dataclasses.field(default_factory=dict)

    @property
    def warps(self) -> bool:
        """Whether any patch is rotated, zoomed or elastically deformed."""
        return bool(self.warp_probability and (self.rotation or self.zoom or self.elastic))

    @property
    def needs_whole_cases(self) -> bool:
        """Whether an augmentation reads voxels outside the patch."""
        return self.warps or self.paste_probability > 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Plugin):
    """An optimiser with its options, and its learning rate schedule.

    Attributes:
      learning_rate: The schedule's peak.
      momentum: Also Adam's `b1`, and so on.
      decay_on: The roles of the parameters that `weight_decay` applies to.
      bias_lr_multiplier: Multiplies the learning rate of biases and of the norms' shifts.
      loss_learning_rate: The peak for the losses' parameters, which Adam trains on the schedule.
      roles: "by_shape" treats every array of three or more axes as a hidden kernel.
      clip_norm: The maximum global norm of the gradient; 0 is no limit.
      cycles: How many cycles, restarts or plateaus the schedule has.
      warmup: The fraction of the steps over which the learning rate rises at first.
    """

    name: str = "adam"
    learning_rate: Annotated[PositiveFloat, Field(alias="rate")] = 1e-3
    momentum: Fraction = 0.9
    nesterov: StrictBool = False
    weight_decay: NonNegativeFloat = 0.0
    decay_on: tuple[RoleName, ...] = ("hidden", "output")
    bias_lr_multiplier: Annotated[NonNegativeFloat, Field(alias="bias_rate")] = 1.0
    loss_learning_rate: Annotated[NonNegativeFloat, Field(alias="loss_rate")] = 0.01
    roles: Literal["by_layer", "by_shape"] = "by_layer"
    clip_norm: NonNegativeFloat = 0.0
    schedule: Plugin = dataclasses.field(default_factory=lambda: Plugin(name="cosine"))
    cycles: PositiveInt = 1
    min_learning_rate: Annotated[NonNegativeFloat, Field(alias="lowest_rate")] = 0.0
    warmup: Fraction = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainSettings(Section):
    """How long a run is, what it records, and how it uses the devices.

    Attributes:
      validate_every: In steps. The last step always validates, and with 0 it is the only one.
      validation_losses: How many log lines also get the loss on the validation cases.
      patience: Stop after this many validations in a row without a better Dice; 0 never stops.
      accumulate: Splits each batch into this many microbatches, and averages their gradients.
      spatial_partitions: Splits each patch along its depth over this many devices.
      precision: The dtype of the activations. "auto" is bfloat16 on accelerators.
      remat: Recompute each stage's activations for the gradient, to save memory.
      init_from: A run, cross-validation or export whose weights are the initial weights.
      init_member: Which network of an ensemble `init_from` takes, counted from 1.
      validate_at_start: Also validate the initial weights, as step 0.
      fit_thresholds: Each validation fits `predict.thresholds`.
      freeze: Glob patterns of the module paths whose parameters and statistics do not change.
      average_weights: The fraction of the last steps over which the weights are averaged.
      deep_supervision: Each coarser scale's loss has half the weight. With "nnunet" the coarsest
        has none, and the weights sum to 1.
    """

    steps: PositiveInt = 1000
    log_every: PositiveInt = 10
    checkpoint_every: PositiveInt = 1000
    validate_every: NonNegativeInt = 0
    validation_losses: NonNegativeInt = 10
    patience: NonNegativeInt = 0
    accumulate: PositiveInt = 1
    spatial_partitions: PositiveInt = 1
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    remat: StrictBool = False
    log_gradient_norms: StrictBool = False
    init_from: str = ""
    init_member: PositiveInt = 1
    validate_at_start: StrictBool = False
    fit_thresholds: StrictBool = False
    freeze: Patterns = ()
    average_weights: Probability = 0.0
    deep_supervision: Literal["halving", "nnunet"] = "halving"

    @model_validator(mode="after")
    def _validate_early_stopping(self) -> Self:
        if self.patience and not self.validate_every:
            raise UserError(
                f"train.patience ({self.patience}) counts validations, "
                "so train.validate_every must be positive; got 0."
            )
        return self
