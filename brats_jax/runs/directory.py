"""The files that describe a run: `config.json`, `split.json` and `inherited.json`."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from brats_jax import __version__
from brats_jax.config.loading import to_json_value
from brats_jax.config.schema import parse_section
from brats_jax.config.settings import Settings
from brats_jax.data.normalisation import Normalisations, dump_normalisations, parse_normalisations
from brats_jax.data.own_release import parse_release
from brats_jax.data.pseudonyms import pseudonymise_entry
from brats_jax.errors import UserError
from brats_jax.labels import Anatomy, LabelSchema, Release
from brats_jax.runs import migrations
from brats_jax.runs.buckets import get_local_path
from brats_jax.runs.checkpoints import FORMAT_VERSION
from brats_jax.runs.config_source import ConfigSource
from brats_jax.runtime import distributed
from brats_jax.runtime.storage import read_json, write_json

PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "nibabel", "numpy")

SplitEntry = Mapping[str, str]  # A case's "id", "patient", and digests of "images" and "labels".
Split = Mapping[str, Sequence[SplitEntry]]  # By "train" and "validation".


@dataclasses.dataclass(frozen=True)
class Run:
    """An experiment and the directory that holds it.

    Attributes:
      split: Its cases, pseudonymised.
      code: Checksums of the user's plug-ins, by reference.
      anatomy: Whether its scans are skull-stripped. None if that is unknown.
      releases: Of its cases. Empty for format 1.
      fingerprint: See `compute_fingerprint`.
      source: Of its config. None if the run began in format 1 or 2.
      inherited: The training cases behind its initial weights, pseudonymised.
      unlisted: If its weights descend from an export, which names no case, the JSON value of
        that export's `TrainingSummary`.
      own_release: The label values and channel order of its data, if that is no public release.
    """

    directory: Path
    settings: Settings
    schema: LabelSchema
    split: Split
    code: Mapping[str, str]
    anatomy: Anatomy | None
    releases: Sequence[str]
    normalisations: Normalisations = ()
    fingerprint: str = ""
    source: ConfigSource | None = None
    inherited: Sequence[SplitEntry] = ()
    unlisted: Mapping[str, Any] | None = None
    own_release: Release | None = None

    @property
    def trained_on(self) -> list[SplitEntry]:
        """Its training cases, and those behind its initial weights."""
        return [*self.split["train"], *self.inherited]


def compute_fingerprint(split: Split) -> str:
    """Returns a digest of the voxels and names in `split`, which is not yet pseudonymised."""
    return hashlib.sha256(json.dumps(split, sort_keys=True).encode()).hexdigest()[:16]


def pseudonymise_split(split: Split) -> Split:
    """Returns `split` with digests in place of names."""
    return {part: [*map(pseudonymise_entry, entries)] for part, entries in split.items()}


def open_run(path: Path | str) -> Run:
    """Returns the run in the directory or gs:// URL `path`, of any format up to the current."""
    directory = get_local_path(path).resolve()
    config_path, inherited_path = directory / "config.json", directory / "inherited.json"
    metadata = _read_config_file(config_path)["run"]
    settings, schema = read_settings(config_path), LabelSchema.from_json(metadata["scheme"])
    has_parent = settings.train.init_from and inherited_path.exists()
    return Run(
        directory,
        settings,
        schema,
        pseudonymise_split(read_json(directory / "split.json")),
        metadata["code"],
        migrations.infer_anatomy(metadata, schema),
        metadata.get("releases", ()),
        parse_normalisations(metadata.get("normalisations", []), schema.sequences),
        metadata["data_fingerprint"],
        read_config_source(config_path),
        [*map(pseudonymise_entry, read_json(inherited_path))] if has_parent else [],
        metadata.get("unlisted"),
        parse_release(release) if (release := metadata.get("own_release")) else None,
    )


def read_settings(config_path: Path) -> Settings:
    """Returns the settings in `config_path`, which is a run's `config.json` or a copy of it."""
    return parse_section(Settings, migrations.migrate_config(read_stored_config(config_path)))


def read_stored_config(config_path: Path) -> dict[str, Any]:
    """Returns the config in `config_path` as it was written, without later releases' keys."""
    content = _read_config_file(config_path)
    return to_json_value(
        {key: content[key] for key in content if key not in ("format_version", "run")}
    )


def read_config_source(config_path: Path) -> ConfigSource | None:
    """Returns the source that `config_path` records, if any."""
    source = _read_config_file(config_path).get("run", {}).get("source")
    return ConfigSource(**source) if source else None


def write_run(run: Run, config: Mapping[str, Any]) -> None:
    """Writes the files that `open_run` reads. `config` has the JSON values of `run.settings`."""
    versions = {"brats-jax": __version__} | {p: importlib.metadata.version(p) for p in PACKAGES}
    metadata = {
        "source": dataclasses.asdict(run.source) if run.source else None,
        "scheme": dataclasses.asdict(run.schema),
        "normalisations": dump_normalisations(run.normalisations),
        "anatomy": run.anatomy,
        "releases": run.releases,
        "own_release": run.own_release and dataclasses.asdict(run.own_release),
        "unlisted": run.unlisted,
        "data_fingerprint": run.fingerprint,
        "code": run.code,
        "versions": versions,
    }
    content = {"format_version": FORMAT_VERSION, **config, "run": metadata}
    write_json(run.directory / "config.json", to_json_value(content))
    write_json(run.directory / "split.json", run.split)
    if run.inherited:
        write_json(run.directory / "inherited.json", run.inherited)


@contextlib.contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Creates `directory` and locks it, on process 0. The system releases the lock after a kill."""
    with contextlib.ExitStack() as stack:
        try:
            if distributed.is_primary():
                directory.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(directory / ".lock", timeout=0))
        except filelock.Timeout as error:
            raise UserError(
                f"Another process is training in {directory}. Stop it, or choose another --workdir."
            ) from error
        except OSError as error:
            raise UserError(
                f"Could not write in {directory}: {error.strerror}. Choose another --workdir."
            ) from error
        yield


def _read_config_file(path: Path) -> dict[str, Any]:
    content = read_json(path) if path.is_file() else None
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise UserError(
            f"{path.parent} is not a run directory: it has no {path.name} from brats-jax train."
        )
    if content["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path.parent} has format {content['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade brats-jax."
        )
    return content
