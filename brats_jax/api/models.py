"""Models: built from a config, or loaded from runs and exports, and saved."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from brats_jax.api.configs import (
    Config,
    Location,
    Overrides,
    Plugin,
    parse_overrides,
    parse_path,
    start_config,
    start_devices,
)
from brats_jax.api.releases import parse_release
from brats_jax.config.loading import apply_overrides, to_json_value
from brats_jax.config.settings import Settings
from brats_jax.data.normalisation import fit_normalisations
from brats_jax.data.own_release import find_own_release
from brats_jax.errors import UserError, make_unknown_name_error
from brats_jax.export.run import claim_export_path, export_members
from brats_jax.heads import Head
from brats_jax.inference.ensemble import Ensemble, validate_weight_shapes
from brats_jax.labels import LabelSchema, Release
from brats_jax.models.contract import Model
from brats_jax.models.mode import Mode
from brats_jax.models.network import Network, Variables, build_network
from brats_jax.runs.checkpoints import WEIGHT_COLLECTIONS
from brats_jax.runs.members import Member, TrainingSummary, create_member
from brats_jax.train.dataset import Dataset
from brats_jax.train.plan import TrainingPlan, make_plan
from brats_jax.train.resuming import create_initial_state

UNFITTED = "the model without a data set"  # The name of a member whose normalisation is not set.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SegmentationModel:
    """One network, with its config and the preprocessing of its input."""

    member: Member
    network: Network
    get_plan: Callable[[], TrainingPlan] | None = None

    @property
    def schema(self) -> LabelSchema:
        """The `sequences` in channel order, the `tissues` that labels index, and the `regions`."""
        return self.network.schema

    @property
    def heads(self) -> tuple[Head, ...]:
        """One head for each task. Its `classes` name the logits."""
        return self.network.model.heads

    @property
    def module(self) -> Model:
        """The Linen module, which takes `(image, Mode())` and returns logits by head."""
        return self.network.model

    @functools.cached_property
    def variables(self) -> Variables:
        """The "params" and "batch_stats": trained if it was loaded, else as `train` starts."""
        return {"batch_stats": {}, **self.member.load_variables()}

    def init(self, key: Array) -> Variables:
        """Returns new variables, drawn with the PRNG `key`."""
        variables = self.network.init(key, self.member.settings.data.patch)
        return {name: variables.get(name, {}) for name in WEIGHT_COLLECTIONS}

    def apply(
        self,
        variables: Variables,
        image: Float[Array, "batch depth height width sequence"],
        *,
        head: str | None = None,
        training: bool = False,
        seeds: UInt32[Array, " batch"] | None = None,
        axis_name: str | None = None,
    ) -> Any:
        """Returns the float32 logits (batch, depth, height, width, class) of `image`. It is pure.

        Args:
          image: Normalised, as in `make_batches`.
          head: Which task's logits, if there are several.
          training: Use dropout and batch statistics, and return `(logits, batch_stats)`.
          seeds: Each sample's dropout seed, as in `make_batches`. Dropout needs them.
          axis_name: The mapped axis that batch statistics span.
        """
        names = [head.name for head in self.heads]
        if (head := head or (names[0] if len(names) == 1 else None)) not in names:
            raise make_unknown_name_error("head", head, names)
        self.validate_image(image)
        mode = Mode(
            training=training,
            seeds=seeds,
            real=jnp.ones(len(image), bool),
            axis_name=axis_name,
            may_have_padding=False,
        )
        logits, batch_stats = self.network(variables, jnp.asarray(image), mode)
        return (logits[head][0], batch_stats) if training else logits[head][0]

    @property
    def plan(self) -> TrainingPlan:
        """Only a built model has one: a stored config names files, which must not be executed."""
        if self.get_plan is None:
            raise UserError(
                "A loaded model has no training config. To start from its weights, give "
                'load_dataset overrides={"train.init_from": PATH}, and use build_model(dataset).'
            )
        return self.get_plan()

    def validate_image(self, image: Any) -> tuple[int, ...]:
        """Returns the shape of the labels of `image`. Raises if the model cannot take it."""
        sequences = self.schema.sequences
        if np.ndim(image) != 5 or image.shape[-1] != len(sequences):
            raise UserError(
                f"image must be (batch, depth, height, width, {len(sequences)}), with the "
                f"sequences {sequences}; got shape {np.shape(image)}."
            )
        size = tuple(n // self.module.context for n in image.shape[1:4])
        self.network.validate_input_size("The size of image", size)
        return len(image), *size

    def validate_variables(self, variables: Variables) -> Variables:
        """Returns the weights in `variables` as dicts. Raises unless they fit the model."""
        if not (isinstance(variables, Mapping) and "params" in variables):
            actual = list(variables) if isinstance(variables, Mapping) else type(variables).__name__
            raise UserError(
                f'variables must be a dict with "params", such as state.variables; got {actual}.'
            )
        weights = {name: flax.core.unfreeze(variables.get(name, {})) for name in WEIGHT_COLLECTIONS}
        member = dataclasses.replace(self.member, load_variables=lambda: weights)
        validate_weight_shapes(member, self.network)
        return weights

    def __repr__(self) -> str:
        outputs = {head.name: head.classes for head in self.heads}
        name = self.member.settings.model.name
        return f"SegmentationModel({name!r}, sequences={self.schema.sequences}, heads={outputs})"


class TrainedModel(Ensemble):
    """What `load` returns. With one network, it has the attributes of a `SegmentationModel`."""

    @functools.cached_property
    def models(self) -> list[SegmentationModel]:
        """Each network of the ensemble."""
        return list(map(SegmentationModel, self.members, self.networks))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in {*vars(SegmentationModel), "member", "network"}:
            raise AttributeError(name)
        if len(self.models) > 1:
            raise UserError(
                f"This is an ensemble of {len(self.models)} networks. Use .models[0].{name}."
            )
        return getattr(self.models[0], name)

    def __repr__(self) -> str:
        return f"TrainedModel({', '.join(self.names)})"


def load(*runs: Location, models: Sequence[Plugin] = (), **options: Any) -> TrainedModel:
    """Returns the trained model of `runs`: run directories, cross-validations and exports.

    Several are averaged. Nothing in them is executed.

    Args:
      models: The class, or "FILE.py:Class", of each model or head of your own.
      options: `weights`, `flips`, `postprocessing`, `overrides` and `without_t1ce`, as the flags
        of `predict`.
    """
    start_devices()
    return TrainedModel([os.fspath(run) for run in runs], models=to_json_value(models), **options)


def build_model(
    source: Dataset | Config,
    *,
    overrides: Overrides = None,
    release: str | None = None,
    sequences: Sequence[str] | int | None = None,
    labels: Sequence[str] | Mapping[str, Any] | None = None,
    **options: Any,
) -> SegmentationModel:
    """Returns the untrained model of a data set's config, or of a config alone.

    Args:
      source: A `Dataset`, which has the config, sequences and labels; or a config.
      overrides: As for `load_config`. The keys of `data` and `augment` belong to `load_dataset`.
      release: Without a data set, the release whose labels it predicts. The default is "2021".
      sequences: Without a data set, the names of the input channels, or their number.
      labels: In place of `release`, the names of the label values 1, 2 and so on; or "labels" as
        in a `dataset.json`, which can define regions.
      options: Keys of the config's `model` section, such as `width=8`.
    """
    overrides = parse_overrides(overrides) | {f"model.{key}": x for key, x in options.items()}
    if not isinstance(source, Dataset):
        settings = start_config(source, overrides).settings
        return _create_model(_describe_config(settings, parse_release(release, sequences, labels)))
    if release or sequences or labels:
        raise UserError("A Dataset has its own release, sequences and labels. Leave those out.")
    settings = apply_overrides(source.plan.settings, overrides)
    if fixed := [key for key in overrides if key.partition(".")[0] in ("data", "augment")]:
        raise UserError(f"The Dataset has fixed {fixed[0]}. Give that override to load_dataset.")
    member = dataclasses.replace(create_member(source.create_run(), "model", {}), settings=settings)
    return _create_model(member, None if overrides else source.plan)


def model(config: Config, release: str | None = None, **options: Any) -> nn.Module:
    """Returns only the Linen module: `build_model(config, release=release, **options).module`."""
    return build_model(config, release=release, **options).module


def save_model(
    model: SegmentationModel | TrainedModel, variables: Variables, path: Location
) -> Path:
    """Writes `model` with `variables` as an export, for `load`, `predict` and `evaluate`.

    The file has the spacing and normalisation of the model's data set. Without one, it has the
    config's spacing and the normalisation that `load_dataset` gives sequences of those names.

    Args:
      model: From `build_model` or `load`.
      variables: Such as `state.variables`.
      path: A new .zip file, or an earlier export.

    Returns:
      The file's path.
    """
    claim_export_path(output_path := parse_path(path, "path"))
    weights, member = jax.device_get(model.validate_variables(variables)), model.member
    if not all(np.isfinite(array).all() for array in jax.tree.leaves(weights)):
        raise UserError("variables hold NaN or infinite values, so training has diverged.")
    if member.name == UNFITTED:
        normalisations = fit_normalisations([], member.schema.sequences)
        member = dataclasses.replace(member, normalisations=normalisations)
    record = dataclasses.replace(member.record, dice={})  # Those were of other weights.
    member = dataclasses.replace(member, weight=1.0, record=record, load_variables=lambda: weights)
    export_members([member], [model.network], output_path)
    return output_path


def _describe_config(settings: Settings, release: Release) -> Member:
    """Returns the member of a model that has no data set. Its weights are set later."""
    own_release = find_own_release([release])
    return Member(
        name=UNFITTED,
        weight=1.0,
        settings=settings,
        schema=release.scheme,
        record=TrainingSummary(releases=() if own_release else (release.name,)),
        load_variables=dict,
        release=own_release,
    )


def _create_model(member: Member, plan: TrainingPlan | None = None) -> SegmentationModel:
    """Returns the untrained model of `member`. Planning traces it, so that waits until needed."""
    settings, schema = member.settings, member.schema
    get_plan = functools.cache(lambda: plan or make_plan(settings, schema))
    member = dataclasses.replace(
        member, load_variables=lambda: create_initial_state(get_plan()).variables
    )
    network = build_network(settings.model, settings.targets, schema, settings.train.precision)
    return SegmentationModel(member, network, get_plan)
