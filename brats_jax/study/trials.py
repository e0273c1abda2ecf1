"""A trial of a study: one run or ensemble, for one seed and fold, and whether it is done."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from brats_jax.compare.methods import has_current_metrics, is_trial_done
from brats_jax.compare.spec import ComparisonSpec
from brats_jax.config.schema import dump_section
from brats_jax.config.settings import Settings
from brats_jax.config.studies import Study
from brats_jax.runs.code import hash_plugin_code
from brats_jax.runs.config_source import ConfigSource
from brats_jax.runs.resuming import (
    find_earlier_values,
    get_config_to_store,
    has_progress,
)
from brats_jax.runtime.storage import read_json
from brats_jax.study.identity import StudyData, hash_json, hash_weights

INITIAL_WEIGHTS_NAME = "initial_weights.json"  # The digest of `train.init_from` at the first step.


@dataclasses.dataclass(frozen=True)
class Trial:
    """One evaluation in a study. A run has `settings`, and an ensemble has `members`.

    Attributes:
      device_count: As in `Arm`.
      is_scored: False for a run that is only timed.
      spec: Names the user's metrics that its evaluation must have.
    """

    method: str
    seed: int
    fold: int | None
    workdir: Path
    data: StudyData
    settings: Settings | None = None
    config_source: ConfigSource = dataclasses.field(default_factory=ConfigSource)
    members: Sequence[Trial] = ()
    device_count: int = 0
    is_scored: bool = True
    spec: ComparisonSpec = dataclasses.field(default_factory=ComparisonSpec)

    @property
    def name(self) -> str:
        """The path of its directory below `workdir`."""
        name = f"{self.method}/seed{self.seed}"
        return name if self.fold is None else f"{name}-fold{self.fold}"

    @property
    def directory(self) -> Path:
        """Holds the run, `evaluation/`, `log.txt` and `done.json`."""
        return self.workdir / self.name

    @property
    def runs(self) -> dict[Path, Settings]:
        """The settings of each run that it evaluates, by run directory."""
        return {run.directory: run.settings for run in self.members or [self] if run.settings}

    @functools.cached_property
    def identity(self) -> str:
        """A digest of the configs, the user's code, the cases and the initial weights.

        It is computed once, before the trial runs, so that an edit during training is noticed.
        """
        stale_flags = [run.has_stale_initial_weights for run in self.members or [self]]
        runs = [
            # Without the defaults, a release that adds a config key changes no identity.
            (
                dump_section(s, exclude_defaults=True),
                hash_plugin_code(s.plugin_references, include_modules=True),
            )
            for s in self.runs.values()
        ]
        return hash_json([_sort_keys(runs), self.data.digest, stale_flags])

    @functools.cached_property
    def legacy_identity(self) -> str | None:
        """The identity that release 0.1.0 stored, or None if it cannot be relied on.

        It omits the patients, sequence names and label mappings, so it is valid only if no file
        that defines them is newer than the runs.
        """
        splits = [directory / "split.json" for directory in self.runs]
        if not all(path.exists() for path in splits):
            return None
        if self.data.metadata_mtime_ns > min(path.stat().st_mtime_ns for path in splits):
            return None
        if not all(self.data.matches_split(read_json(path)) for path in splits):
            return None
        if any(find_earlier_values(*run) for run in self.runs.items()):
            return None  # The user has overridden a value that `get_config_to_store` would restore.
        runs = [
            (_sort_keys(get_config_to_store(path, s)), hash_plugin_code(s.plugin_references))
            for path, s in self.runs.items()
        ]
        return hash_json([runs, self.data.sources[:3], self.data.legacy_digest])

    @property
    def is_legacy(self) -> bool:
        """Whether release 0.1.0 finished it, with the present inputs."""
        return bool(self.legacy_identity and is_trial_done(self.directory, self.legacy_identity))

    @property
    def is_done(self) -> bool:
        """Whether its stored evaluation is of the present inputs."""
        if not (self.directory / "done.json").exists():
            return False  # Without reading the data for `identity`.
        if not self.is_scored:
            return read_json(self.directory / "done.json") == self.identity
        is_evaluated = self.is_legacy or is_trial_done(self.directory, self.identity)
        return is_evaluated and has_current_metrics(self.directory, self.spec)

    @property
    def has_stale_initial_weights(self) -> bool:
        """Whether `train.init_from` now has other weights than the run started from."""
        path = self.directory / INITIAL_WEIGHTS_NAME
        init_from = self.settings and self.settings.train.init_from
        if not (init_from and path.exists() and has_progress(self.directory)):
            return False
        return hash_weights(init_from) not in (None, read_json(path))


def get_comparison_spec(study: Study) -> ComparisonSpec:
    """Returns the metrics, baseline and primary metric that `study` declares."""
    baseline = dict(study.baseline) if isinstance(study.baseline, Mapping) else study.baseline
    return ComparisonSpec(list(study.metrics), baseline, study.primary, dict(study.display_names))


def _sort_keys(value: object) -> Any:
    return json.loads(json.dumps(value, sort_keys=True))
