"""An ensemble member: what prediction and export need of a trained run."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from brats_jax.config.loading import apply_overrides
from brats_jax.config.schema import NonNegativeInt, Section, parse_section
from brats_jax.config.settings import Settings
from brats_jax.data.cases import GLIOMA, infer_tumour_type
from brats_jax.data.external_pipeline import ExternalPipeline
from brats_jax.data.layouts.releases import infer_release
from brats_jax.data.normalisation import Normalisations
from brats_jax.data.phantoms import is_phantom
from brats_jax.errors import UserError
from brats_jax.labels import RELEASES, Anatomy, LabelSchema, Release
from brats_jax.runs import checkpoints
from brats_jax.runs.directory import Run


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingSummary(Section):
    """A summary of a member's training that names no patient and no path. Exports store it.

    Attributes:
      releases: The public releases in its data, as far as they are known.
      training_cases: Their number, including those behind its initial weights.
      dice: Each region's mean over the validation cases. Empty if it never validated.
      phantoms: Whether any of its cases was generated.
    """

    releases: tuple[str, ...] = ()
    training_cases: NonNegativeInt = 0
    validation_cases: NonNegativeInt = 0
    dice: dict[str, pydantic.FiniteFloat] = dataclasses.field(default_factory=dict)
    phantoms: pydantic.StrictBool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Member:
    """One network of an ensemble. `runs/exports.py` lists the fields that an export stores.

    Attributes:
      weight: Its fraction of the ensemble's mean.
      load_variables: Loads and returns its parameters and batch statistics.
      trained_on: Its training cases, as in `split.json`. None if it is from an export.
      has_specks_in: The tumour types in which the post-processing "unsure" is known not to
        lower its lesion-wise Dice.
      normalisations: The intensity normalisation that it trained with.
      release: The label values and channel order of its data, if that is no public release.
      pipeline: For a converted model, how the tool that trained it predicts.
      unlisted: The training of the export that it descends from, whose cases `trained_on` lacks.
    """

    name: str
    weight: float
    settings: Settings
    schema: LabelSchema
    record: TrainingSummary
    load_variables: Callable[[], Mapping[str, Any]]
    trained_on: Sequence[Mapping[str, str]] | None = None
    anatomy: Anatomy | None = None
    has_specks_in: Sequence[str] = ()
    normalisations: Normalisations = ()
    release: Release | None = None
    pipeline: ExternalPipeline | None = None
    unlisted: TrainingSummary | None = None

    @property
    def is_exported(self) -> bool:
        """Whether it was read from an export rather than a run directory."""
        return self.trained_on is None

    @property
    def has_unlisted_cases(self) -> bool:
        """Whether it trained on cases that it cannot name: it is or descends from an export."""
        return self.is_exported or self.unlisted is not None

    def select_postprocessing(self, tumour_type: str) -> str:
        """Returns the post-processing method for `tumour_type`, with "auto" resolved."""
        if self.settings.predict.postprocess != "auto":
            return self.settings.predict.postprocess
        return "unsure" if tumour_type in self.has_specks_in else "none"


def create_member(run: Run, name: str, best_info: Mapping[str, Any] | None = None) -> Member:
    """Returns the best checkpoint of `run` as a member called `name`. Weights load lazily.

    `best_info` replaces that of the best checkpoint.
    """
    # A run that never validated the post-processing relies on our evidence, which is on gliomas.
    has_gliomas = any(
        infer_tumour_type(case["id"], *run.releases) == GLIOMA for case in run.split["train"]
    )
    default_tumour_types = [GLIOMA] if has_gliomas and run.schema.is_brats else []
    if best_info is None:
        best_info = checkpoints.read_best_info(run.directory) or {}
    thresholds = {**best_info.get("thresholds", {}), **run.settings.predict.thresholds}
    unlisted = parse_section(TrainingSummary, run.unlisted) if run.unlisted else None
    return Member(
        name=name,
        weight=1.0,
        settings=apply_overrides(run.settings, {"predict.thresholds": thresholds}),
        schema=run.schema,
        record=_summarise_training(run, best_info, unlisted or TrainingSummary()),
        load_variables=lambda: checkpoints.load_best(run.directory).variables,
        trained_on=run.trained_on,
        anatomy=run.anatomy,
        has_specks_in=best_info.get("has_specks_in", default_tumour_types),
        normalisations=run.normalisations,
        release=run.own_release,
        unlisted=unlisted,
    )


def _summarise_training(
    run: Run, best_info: Mapping[str, Any], unlisted: TrainingSummary
) -> TrainingSummary:
    trained_on, validation = run.trained_on, run.split["validation"]
    return TrainingSummary(
        # Any other name is that of a user's directory.
        releases=tuple(name for name in run.releases or _infer_releases(run) if name in RELEASES),
        training_cases=len({case["images"] for case in trained_on}) + unlisted.training_cases,
        validation_cases=len(validation),
        dice=best_info.get("dice", {}),
        phantoms=unlisted.phantoms
        or any(is_phantom(case["id"]) for case in [*trained_on, *validation]),
    )


def _infer_releases(run: Run) -> list[str]:
    """Returns the releases that the case ids suggest, since format 1 did not record them."""
    names = set()
    for case in run.split["train"]:
        with contextlib.suppress(UserError):
            release = infer_release(case["id"], Path())
            if release.scheme.tissues == run.schema.tissues:
                names.add(release.name)
    return sorted(names)
