"""Trained runs as one model. A single run is an ensemble of one member."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from flax import traverse_util
from jaxtyping import Array

from brats_jax.config.data_settings import format_spacing
from brats_jax.config.loading import apply_overrides
from brats_jax.config.plugins import resolve_plugin
from brats_jax.config.predict_settings import POSTPROCESSING, ComponentFilterSettings
from brats_jax.data.checks.skull import ANATOMY_DESCRIPTIONS
from brats_jax.data.scans import Scan
from brats_jax.data.volumes import CropTransform
from brats_jax.errors import UserError
from brats_jax.inference import external, postprocess
from brats_jax.inference.decision_thresholds import average_thresholds, validate_thresholds
from brats_jax.inference.fusion import DeviceLabels, choose_labels, merge_tissues
from brats_jax.inference.member_predictors import (
    MemberInputs,
    MemberPredictor,
    group_folds,
    load_member_inputs,
)
from brats_jax.inference.prediction import Prediction
from brats_jax.inference.predictors import compute_weighted_mean, list_flips
from brats_jax.inference.tiles import Probabilities
from brats_jax.labels import Anatomy, find_common_schema
from brats_jax.models.network import Network, build_network
from brats_jax.runs.buckets import get_local_path
from brats_jax.runs.checkpoints import WEIGHT_COLLECTIONS
from brats_jax.runs.members import Member
from brats_jax.runs.opening import open_members
from brats_jax.runtime.storage import get_short_names

LEFT_RIGHT_AXES = (2,)
OVERRIDABLE_KEYS = (
    "predict.tile",
    "predict.keep",
    "predict.overlap",
    "predict.flips",
    "predict.thresholds",
)


class Ensemble:
    """The weighted mean of its members' probabilities.

    Args:
      runs: Run directories, cross-validations and exports. Tissues that only some members
        distinguish are merged.
      weights: One for each of `runs`; equal by default. An export of several members divides its
        weight among them.
      flips: Average over the flips that each member trained with, or else over left-right.
      postprocessing: A key of `POSTPROCESSING`. "auto" applies each step that members with more
        than half of the weight select.
      models: The `file.py:Class` of each custom model or head.
      overrides: Values for `OVERRIDABLE_KEYS` in every member.
      without_t1ce: Predict a case without a T1ce, of which only the whole tumour is reliable.
    """

    def __init__(
        self,
        runs: Sequence[Path | str],
        *,
        weights: Sequence[float] | None = None,
        flips: bool = False,
        postprocessing: str = "auto",
        models: Sequence[str] = (),
        overrides: Mapping[str, Any] | None = None,
        without_t1ce: bool = False,
    ) -> None:
        if fixed_keys := {".".join(key.split(".")[:2]) for key in overrides or ()} - {
            *OVERRIDABLE_KEYS
        }:
            raise UserError(
                f"A trained run's {min(fixed_keys)} is fixed. Only "
                f"{', '.join(OVERRIDABLE_KEYS)} can be overridden."
            )
        self.members = [
            dataclasses.replace(member, settings=apply_overrides(member.settings, overrides or {}))
            for member in _open_members(runs, _normalise_weights(weights, len(runs)))
        ]
        self.names = [member.name for member in self.members]
        self.schema = find_common_schema([member.schema for member in self.members], "runs")
        # A converted member's outputs are resampled, so its spacing may differ.
        trained_here = [member for member in self.members if not member.pipeline]
        spacings = sorted({m.settings.data.voxel_size for m in trained_here or self.members[:1]})
        if len(spacings) > 1:
            raise UserError(
                f"The runs differ in data.spacing ({', '.join(map(format_spacing, spacings))}), "
                "so they cannot be averaged."
            )
        self.spacing = spacings[0]
        for member in self.members:
            validate_thresholds(member.settings.predict.thresholds, member.schema)
        self.thresholds = average_thresholds(
            [member.settings.predict.thresholds for member in self.members],
            [member.weight for member in self.members],
        )
        self.flips, self.postprocessing, self.without_t1ce = flips, postprocessing, without_t1ce
        postprocess.validate_postprocessing(postprocessing, self.schema)
        self.networks = [_build_trusted_network(member, models) for member in self.members]
        self._predictors = list(map(self._create_predictor, self.members, self.networks))

    def select_sequences(self, available: Collection[str]) -> Sequence[str]:
        """Returns the sequences to read from a case that has the `available` ones.

        That is all of the model's, unless one is missing and every member trained without one.
        """
        present = [name for name in self.schema.sequences if name in available]
        allows_missing = all(member.settings.augment.drop_sequences for member in self.members)
        if not (allows_missing and 0 < len(present) == len(self.schema.sequences) - 1):
            return self.schema.sequences
        if self.get_unreliable_regions(present) and not self.without_t1ce:
            raise UserError(
                "it has no t1ce image, without which only the whole tumour can be found; "
                "add the image, or ask for that with --without_t1ce"
            )
        return present

    def get_unreliable_regions(self, available: Collection[str]) -> tuple[str, ...]:
        """Returns the regions that cannot be segmented from the `available` sequences."""
        lacks_t1ce = "t1ce" in self.schema.sequences and "t1ce" not in available
        return tuple(r for r in self.schema.region_names if r != "WT") if lacks_t1ce else ()

    def preprocess_scan(self, scan: Scan) -> tuple[MemberInputs, CropTransform]:
        """Returns `scan` on the device, once for each distinct preprocessing, and its crop."""
        self._require_anatomy(scan.anatomy)
        return load_member_inputs(scan, self.members)

    def __call__(self, volumes: MemberInputs, *, each_member: bool = False) -> Prediction:
        """Queues the networks on `volumes`, and returns the prediction of their mean.

        With `each_member` it also holds each member's labels, which costs no further pass.
        """
        member_labels, pass_labels = [], []
        pass_count = sum(len(p.flips) for p in self._predictors if p.member.weight)

        def to_probabilities(predictor: MemberPredictor, output: Array) -> Probabilities:
            probabilities, schema = (
                predictor.to_probabilities(volumes, output),
                predictor.member.schema,
            )
            if schema == self.schema:
                return probabilities
            return merge_tissues(probabilities, schema, self.schema)

        def predict_pass(predictor: MemberPredictor, flip: tuple[int, ...]) -> Array:
            output = predictor.predict_pass(volumes, flip)
            if pass_count > 1 and predictor.member.weight:
                finished = predictor.finish_passes(volumes, output)
                pass_labels.append(self._choose_labels(to_probabilities(predictor, finished)))
            return output

        def predict_member(predictor: MemberPredictor) -> Array:
            outputs = (predict_pass(predictor, flip) for flip in predictor.flips)
            mean = compute_weighted_mean(outputs, [1 / len(predictor.flips)] * len(predictor.flips))
            mean = predictor.finish_passes(volumes, mean)
            if each_member:
                member_labels.append(self._choose_labels(to_probabilities(predictor, mean)))
            return mean

        def predict_group(group: Sequence[MemberPredictor], weight: float) -> Probabilities:
            weights = [predictor.member.weight / (weight or 1) for predictor in group]
            return to_probabilities(
                group[0], compute_weighted_mean(map(predict_member, group), weights)
            )

        groups = group_folds(self._predictors)
        weights = [sum(predictor.member.weight for predictor in group) for group in groups]
        mean = compute_weighted_mean(map(predict_group, groups, weights), weights)
        volume, labels = next(iter(volumes.values())), self._choose_labels(mean)
        return Prediction(volume, self.schema, mean, labels, member_labels, pass_labels)

    @property
    def component_thresholds(self) -> ComponentFilterSettings:
        """The members' thresholds for "unsure" if they agree, and otherwise the defaults."""
        first, *others = (member.settings.predict.component_filter for member in self.members)
        return first if all(other == first for other in others) else ComponentFilterSettings()

    def postprocess_prediction(
        self, prediction: Prediction, tumour_type: str
    ) -> postprocess.PostprocessResult:
        """Returns the labels of `prediction` after the post-processing for `tumour_type`."""
        method = self.select_postprocessing(tumour_type)
        return postprocess.apply_postprocessing(
            method,
            prediction,
            prediction.volume.voxel_size or self.spacing,
            self.component_thresholds,
        )

    def select_postprocessing(self, tumour_type: str) -> str:
        """Returns the post-processing method for `tumour_type`, with "auto" resolved."""
        if self.postprocessing != "auto":
            return self.postprocessing

        def sum_votes(step: str) -> float:
            return sum(
                member.weight
                for member in self.members
                if step in POSTPROCESSING[member.select_postprocessing(tumour_type)]
            )

        steps = tuple(s for s in ("unsure", "components", "oedema") if sum_votes(s) > 0.5 + 1e-9)
        return next(method for method in POSTPROCESSING if POSTPROCESSING[method] == steps)

    def _require_anatomy(self, anatomy: Anatomy | None) -> None:
        """A network that trained without skulls labels a skull as tumour."""
        for member in self.members:
            if anatomy and member.anatomy and anatomy != member.anatomy:
                strip = "strip its skull with prepare or predict --raw"
                fix = strip if anatomy == "head" else "use its unstripped scans"
                raise UserError(
                    f"it is {ANATOMY_DESCRIPTIONS[anatomy]}, but {member.name} was trained on "
                    f"scans that are {ANATOMY_DESCRIPTIONS[member.anatomy]}; {fix}, or use a model "
                    "trained on its kind"
                )

    def _create_predictor(self, member: Member, network: Network) -> MemberPredictor:
        axes = member.settings.predict.flips
        if self.flips:
            axes = member.settings.augment.flips or LEFT_RIGHT_AXES
        return MemberPredictor(member, network, list_flips(axes))

    def _choose_labels(self, probabilities: Probabilities) -> DeviceLabels:
        """Converted members keep their tool's rule, if they share one and have no thresholds."""
        rules = {(m.schema, m.pipeline and m.pipeline.region_labels) for m in self.members}
        _, region_labels = rules.pop()
        if rules or region_labels is None or self.thresholds:
            return choose_labels(probabilities, self.schema, self.thresholds)
        return external.choose_external_labels(probabilities, self.schema, region_labels)


def validate_weight_shapes(member: Member, network: Network) -> None:
    """Raises a `UserError` unless `member`'s arrays have the shapes that `network` expects."""

    def get_shapes(variables: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
        weights = {name: variables[name] for name in WEIGHT_COLLECTIONS if name in variables}
        return {k: v.shape for k, v in traverse_util.flatten_dict(weights, sep=".").items()}

    patch = member.settings.data.patch
    network.validate_input_size("data.patch", patch)
    expected = get_shapes(jax.eval_shape(lambda: network.init(jax.random.key(0), patch)))
    stored = get_shapes(member.load_variables())
    for name in sorted(expected | stored):
        if expected.get(name) != stored.get(name):
            raise UserError(
                f"The weights of {member.name} do not fit its model: {name} is "
                f"{stored.get(name, 'absent')}, and should be {expected.get(name, 'absent')}. "
                "Export it again, or name the --model that it trained with."
            )


def _open_members(runs: Sequence[Path | str], weights: Sequence[float]) -> list[Member]:
    paths, members = [get_local_path(run) for run in runs], []
    for path, name, weight in zip(paths, get_short_names(paths), weights, strict=True):
        opened = open_members(path, name)
        members += [dataclasses.replace(m, weight=weight * m.weight) for m in opened]
    return members


def _normalise_weights(weights: Sequence[float] | None, run_count: int) -> list[float]:
    weights = [1.0] * run_count if weights is None else weights
    if len(weights) != run_count or min(weights, default=0) < 0 or not 0 < sum(weights) < math.inf:
        raise UserError(
            f"Give one weight for each of the {run_count} runs, none negative and not all 0; "
            f"got {list(weights)}."
        )
    return [weight / sum(weights) for weight in weights]


def _build_trusted_network(member: Member, models: Sequence[str]) -> Network:
    """Loads custom code only from `models`, never from a path that `member` stores."""
    settings = member.settings
    model_name = resolve_plugin(settings.model.name, models, member.name)
    model = dataclasses.replace(settings.model, name=model_name)
    targets = {k: resolve_plugin(v, models, member.name) for k, v in settings.targets.items()}
    network = build_network(model, targets, member.schema, settings.train.precision)
    network.validate_input_size("predict.tile", settings.predict.tile)
    if member.is_exported:
        validate_weight_shapes(member, network)
    if member.pipeline:
        external.validate_external_member(member, network)
    return network
