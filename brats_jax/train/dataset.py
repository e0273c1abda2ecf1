"""A run's cases: found, split, matched to a config and preprocessed. The API shares this."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from pathlib import Path

import jax

from brats_jax.config.settings import Settings
from brats_jax.data.cache import CachedCase, cache_cases
from brats_jax.data.cases import Case
from brats_jax.data.checks.skull import list_anatomy_outliers
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.data.leakage import TrainingSet, refuse_leaked_ids
from brats_jax.data.normalisation import (
    Normalisations,
    dump_normalisations,
    fit_normalisations,
    parse_normalisations,
)
from brats_jax.data.own_release import find_own_release
from brats_jax.errors import make_list_error
from brats_jax.inference import postprocess
from brats_jax.labels import Anatomy, LabelSchema, find_common_schema
from brats_jax.planning.adaptation import adapt_to_data, describe_resampling
from brats_jax.planning.fingerprint import Fingerprint
from brats_jax.reporting.tables import Table
from brats_jax.runs import checkpoints
from brats_jax.runs.code import hash_plugin_code
from brats_jax.runs.config_source import ConfigSource
from brats_jax.runs.directory import Run, SplitEntry, compute_fingerprint, pseudonymise_split
from brats_jax.runs.members import Member
from brats_jax.runtime import distributed
from brats_jax.train import parents, weight_transfer
from brats_jax.train.case_selection import CaseSplit, select_cases
from brats_jax.train.display import TableDisplay
from brats_jax.train.launch import DataSources
from brats_jax.train.plan import TrainingPlan, make_plan
from brats_jax.train.run_config import RunConfig, broadcast_settings

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, repr=False)
class Dataset(TableDisplay):
    """Labelled cases, preprocessed for one config. In a notebook it shows as a table.

    Attributes:
      train: The training cases. Each has an `id`, and a memory-mapped `image` (depth, height,
        width, sequence) and `labels` (depth, height, width), cropped to the foreground.
      validation: The validation cases, which share no patient with `train`.
      plan: The components of training that the config describes.
      cases: The files behind those, as `cases.train` and `cases.validation`. `segment` takes one.
      normalisations: Each sequence's intensity normalisation.
      anatomy: Whether the scans are skull-stripped. None if that is unknown.
    """

    train: Sequence[CachedCase]
    validation: Sequence[CachedCase]
    plan: TrainingPlan
    cases: CaseSplit
    normalisations: Normalisations
    anatomy: Anatomy | None

    @property
    def schema(self) -> LabelSchema:
        """The `sequences` in channel order, the `tissues` that labels index, and the `regions`."""
        return self.plan.network.schema

    def create_run(self, directory: Path = Path(), source: ConfigSource | None = None) -> Run:
        """Returns the run of these cases in `directory`, for a config from `source`, unwritten."""
        split = {"train": _list_entries(self.train), "validation": _list_entries(self.validation)}
        releases = [case.release for case in [*self.train, *self.validation]]
        return Run(
            directory,
            self.plan.settings,
            self.schema,
            pseudonymise_split(split),
            hash_plugin_code(self.plan.settings.plugin_references, include_modules=True),
            self.anatomy,
            sorted({release.name for release in releases}),
            self.normalisations,
            compute_fingerprint(split),
            source,
            own_release=find_own_release(releases),
        )

    def refuse_copied_cases(self) -> None:
        """Raises a `UserError` if a validation case has the images of a training case."""
        training_set = TrainingSet(_list_entries(self.train))
        digests = [case.image_digest for case in self.validation]
        refuse_leaked_ids(training_set.find_leaked_ids(self.validation, digests))

    @property
    def table(self) -> Table:
        names = self.schema.sequences, self.schema.tissues, self.schema.region_names
        header = "training cases", "validation cases", "sequences", "tissues", "regions"
        return Table(header, [[len(self.train), len(self.validation), *map(", ".join, names)]])


def plan_dataset(
    config: RunConfig,
    sources: DataSources,
    stored: Run | None = None,
    parent: Member | None = None,
) -> tuple[TrainingPlan, CaseSplit]:
    """Returns the plan of `config` for the cases of `sources`, and those cases, still unread.

    `stored` is the run that is being continued, and `parent` that of `train.init_from`.
    Unless `config` is exact, the spacing, patch and pooling that it leaves unset follow the data.
    """
    settings = config.settings
    find = functools.partial(find_cases, release=sources.release, trust_names=sources.trust_names)
    cases = select_cases(settings.data, sources.data, sources.val_data, find)
    if distributed.is_primary():
        fingerprint = Fingerprint(cases.train + ([] if sources.val_data else cases.validation))
        if not config.is_exact:
            reference = stored.settings if stored else parent.settings if parent else None
            settings = adapt_to_data(settings, config.source, fingerprint, reference)
        logger.info(describe_resampling(fingerprint, settings.data))
    return _create_plan(broadcast_settings(settings), cases, stored, parent), cases


def cache_dataset(
    plan: TrainingPlan, cases: CaseSplit, stored: Run | None = None, parent: Member | None = None
) -> Dataset:
    """Returns `cases` preprocessed for `plan`. `stored` and `parent` are as for `plan_dataset`."""
    schema, spacing = plan.network.schema, plan.settings.data.spacing
    normalisations = _resolve_normalisations(cases.train, schema, stored, parent)
    cached = cache_cases(cases.train + cases.validation, schema, spacing, normalisations)
    training, validation = cached[: len(cases.train)], cached[len(cases.train) :]
    if parent:
        parents.refuse_inherited_leakage(parent, training, validation)
    return Dataset(training, validation, plan, cases, normalisations, _get_common_anatomy(cached))


def _create_plan(
    settings: Settings, cases: CaseSplit, stored: Run | None, parent: Member | None
) -> TrainingPlan:
    schemes = [case.release.scheme for case in cases.train + cases.validation]
    schema = find_common_schema(schemes, "cases")
    if stored and stored.schema.is_brats and schema.is_brats:
        # A later release can recognise more tissues in the same files.
        tissues = {*schema.tissues} & {*stored.schema.tissues}
        schema = LabelSchema.from_brats_tissues(tissues, schema.sequences)
    if reference := stored or parent:
        schema = parents.align_schema(schema, reference.schema)
    schema = LabelSchema.from_json(distributed.broadcast_json(dataclasses.asdict(schema)))
    is_resuming = distributed.broadcast_json(
        bool(stored and checkpoints.get_latest_step(stored.directory))
    )
    plan = make_plan(settings, schema, is_resuming=is_resuming)
    plan.phases[0].count_replicas(jax.device_count())  # Refuses a wrong train.spatial_partitions.
    postprocess.validate_postprocessing(settings.predict.postprocess, schema)
    if parent:
        weight_transfer.match_names(parent, plan)  # Refuses a mismatch before any case is read.
    return plan


def _resolve_normalisations(
    cases: Sequence[Case], schema: LabelSchema, stored: Run | None, parent: Member | None
) -> Normalisations:
    """Returns those of the `stored` run or the `parent`, or else ones fitted to `cases`."""
    values = None
    if stored and stored.schema == schema:  # Otherwise the run is refused later.
        values = dump_normalisations(stored.normalisations)
    elif parent:
        values = dump_normalisations(
            parents.inherit_normalisations(parent, cases, schema.sequences)
        )
    if (values := distributed.broadcast_json(values)) is None:
        return fit_normalisations(cases, schema.sequences)
    return parse_normalisations(values, schema.sequences)


def _list_entries(cases: Sequence[CachedCase]) -> list[SplitEntry]:
    return [
        {"id": c.id, "patient": c.patient, "images": c.image_digest, "labels": c.label_digest}
        for c in cases
    ]


def _get_common_anatomy(cases: Sequence[CachedCase]) -> Anatomy | None:
    anatomies = {case.id: case.anatomy for case in cases}
    if errors := list_anatomy_outliers(anatomies):
        raise make_list_error("One model cannot learn from both kinds of scan:", errors)
    return next(filter(None, anatomies.values()), None)
