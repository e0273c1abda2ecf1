"""The export format: a zip of `model.json` and each member's weights as `.npy` arrays.

docs/handover.md specifies it. A reader gives an absent key its default and ignores an unknown one,
so a key that must not be ignored needs a new `FORMAT_VERSION`.
"""

import dataclasses
import io
import json
import math
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import jax
import numpy as np
import pydantic
from flax import traverse_util
from pydantic import AfterValidator, BaseModel, Field

from brats_jax import __version__
from brats_jax.config.loading import to_json_value
from brats_jax.config.predict_settings import PredictSettings
from brats_jax.config.schema import (
    NonNegativeFloat,
    PositiveInt,
    dump_section,
    parse_section,
    validate_value,
)
from brats_jax.config.settings import Settings
from brats_jax.data.external_pipeline import ExternalPipeline
from brats_jax.data.normalisation import dump_normalisations, parse_normalisations
from brats_jax.data.own_release import parse_release
from brats_jax.errors import UserError
from brats_jax.labels import BACKGROUND, Anatomy, LabelSchema
from brats_jax.runs import archives
from brats_jax.runs.limits import MAX_MEMBERS, MAX_NAMES, ResourceLimits
from brats_jax.runs.members import Member, TrainingSummary
from brats_jax.runtime.output_kinds import EXPORT
from brats_jax.runtime.storage import parse_json

# Version 2 added `normalisations`, and 3 `pipeline`, `predict.thresholds` and spacings by axis.
FORMAT_VERSION = 3
METADATA_NAME = "model.json"
MAX_METADATA_BYTES = 2**20

# The config keys that prediction reads, besides the model and its heads.
_PREDICTION_KEYS = {
    "data": ("patch", "spacing"),
    "augment": ("flips", "drop_sequences"),
    "train": ("precision",),
    "predict": tuple(dump_section(PredictSettings())),
}
_CORRUPTION_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError),
)


def _require_distinct_names(names: tuple[str, ...]) -> tuple[str, ...]:
    if not (0 < len(set(names)) == len(names) <= MAX_NAMES and all(map(str.isprintable, names))):
        raise UserError(
            f"Each list in scheme must have 1 to {MAX_NAMES} distinct, printable names; "
            f"got {names!r:.120}."
        )
    return names


_Names = Annotated[tuple[str, ...], AfterValidator(_require_distinct_names)]


class _StoredSchema(BaseModel):
    sequences: _Names
    tissues: _Names
    regions: tuple[tuple[str, Annotated[tuple[str, ...], Field(min_length=1)]], ...]

    @pydantic.model_validator(mode="after")
    def _validate_regions(self) -> Self:
        _require_distinct_names(tuple(region for region, _ in self.regions))
        if self.tissues[0] != BACKGROUND:
            raise UserError(f"scheme.tissues[0] must be {BACKGROUND!r}; got {self.tissues[0]!r}.")
        for region, tissues in self.regions:
            if unknown_tissues := sorted({*tissues} - {*self.tissues}):
                raise UserError(
                    f"scheme.regions[{region!r}] contains {unknown_tissues}, which are not in "
                    f"scheme.tissues {self.tissues}."
                )
        return self


class _StoredMember(BaseModel):
    weight: NonNegativeFloat
    anatomy: Anatomy | None = None
    postprocess_tumour_types: tuple[str, ...] = Field((), alias="has_specks_in")
    normalisations: Any = ()
    record: dict[str, Any]
    label_schema: _StoredSchema = Field(alias="scheme")
    settings: dict[str, Any]
    release: Any = None
    pipeline: ExternalPipeline | None = None


class _StoredVersion(BaseModel):
    format_version: PositiveInt


class _StoredMetadata(BaseModel):
    members: tuple[_StoredMember, ...] = Field(min_length=1, max_length=MAX_MEMBERS)


def write_export(path: Path, members: Sequence[Member], extra_entries: Mapping[str, bytes]) -> None:
    """Writes `members` to the zip file `path`, with `extra_entries`, which are never read back."""
    metadata = {
        "format_version": FORMAT_VERSION,
        "written_by": f"brats-jax {__version__}",
        "jax_version": jax.__version__,
        "members": [_dump_member(member) for member in members],
    }
    entries = {METADATA_NAME: json.dumps(metadata, indent=2).encode(), **extra_entries}
    for number, member in enumerate(members, start=1):
        for name, array in traverse_util.flatten_dict(member.load_variables(), sep=".").items():
            content = io.BytesIO()
            np.save(content, np.asarray(array, order="C"), allow_pickle=False)
            entries[f"{_get_weights_prefix(number)}{name}.npy"] = content.getvalue()
    with EXPORT.write_file(path) as temporary_path:
        with zipfile.ZipFile(temporary_path, "w") as archive:
            for name, data in entries.items():
                entry = zipfile.ZipInfo(name)  # Undated, so that equal models give equal files.
                entry.external_attr = 0o644 << 16
                archive.writestr(entry, data)
        try:
            _read_members(temporary_path, path.name)
        except UserError as error:
            raise UserError(f"{path} was not written, as it would not open. {error}") from error


def read_export(path: Path, name: str) -> list[Member]:
    """Returns the members in the export `path`, named after `name`. Their weights sum to 1.

    Nothing in the file is executed or unpickled.
    """
    try:
        return _read_members(path, name)
    except PermissionError:
        raise
    except UserError as error:
        raise UserError(f"{path} cannot be used. {error}") from error
    except _CORRUPTION_ERRORS as error:
        raise UserError(
            f"{path} is corrupt, or not from brats-jax export ({type(error).__name__}: "
            f"{str(error)[:120]}). Copy it again, or name a run directory."
        ) from error


def _dump_member(member: Member) -> dict[str, Any]:
    settings = _select_prediction_keys(dump_section(member.settings))
    settings["model"]["name"] = _remove_plugin_path(settings["model"]["name"])
    for task in settings["tasks"].values():
        task["target"] = _remove_plugin_path(task["target"])
    for option, value in member.settings.model.options.items():
        if "/" in repr(value) or "\\" in repr(value):
            raise UserError(
                f"model.{option} of {member.name} is {value!r}, and an export holds no path. "
                "Make it that option's default in the model's code, and drop it from config.json."
            )
    return {
        "weight": member.weight,
        "anatomy": member.anatomy,
        "has_specks_in": member.has_specks_in,
        "normalisations": dump_normalisations(member.normalisations),
        "record": dump_section(member.record),
        "scheme": dataclasses.asdict(member.schema),
        "settings": settings,
        "release": member.release and dataclasses.asdict(member.release),
        "pipeline": member.pipeline and dataclasses.asdict(member.pipeline),
    }


def _remove_plugin_path(plugin: str) -> str:
    """The recipient names their own copy of a plug-in, which is matched by its class name."""
    return f"FILE.py:{plugin.rpartition(':')[2]}" if ":" in plugin else plugin


def _select_prediction_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    tasks = {name: _select_keys(task, ["target"]) for name, task in config["tasks"].items()}
    sections = {
        name: _select_keys(config.get(name, {}), keys) for name, keys in _PREDICTION_KEYS.items()
    }
    return {"model": config["model"], "tasks": tasks, **sections}


def _select_keys(values: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: values[key] for key in keys if key in values}


def _get_weights_prefix(member_number: int) -> str:
    return f"weights/{member_number}/"


def _read_members(path: Path, name: str) -> list[Member]:
    with zipfile.ZipFile(path) as archive:
        archives.validate_archive(archive, path)
        content = archives.read_entry(archive, METADATA_NAME, MAX_METADATA_BYTES)
        metadata = to_json_value(parse_json(content, METADATA_NAME))
        version = validate_value(_StoredVersion, metadata, METADATA_NAME).format_version
        if version > FORMAT_VERSION:
            raise UserError(
                f"Its format_version is {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade brats-jax."
            )
        stored_members = validate_value(_StoredMetadata, metadata, METADATA_NAME).members
        if not math.isclose(total := sum(stored.weight for stored in stored_members), 1):
            raise UserError(f"The members' weights must sum to 1; got {total}.")
        return [
            _load_member(
                archive, number, stored, f"{name} #{number}" if stored_members[1:] else name
            )
            for number, stored in enumerate(stored_members, start=1)
        ]


def _load_member(archive: zipfile.ZipFile, number: int, stored: _StoredMember, name: str) -> Member:
    settings = parse_section(Settings, _select_prediction_keys(stored.settings))
    validate_value(ResourceLimits, dump_section(settings), "settings")
    schema = LabelSchema.from_json(stored.label_schema.model_dump())
    release = parse_release(stored.release) if stored.release else None
    if stored.pipeline and not stored.normalisations:
        raise UserError("A member with a pipeline must have normalisations; got none.")
    prefix = _get_weights_prefix(number)
    arrays = {
        entry.removeprefix(prefix).removesuffix(".npy"): archives.read_array(archive, entry)
        for entry in archive.namelist()
        if entry.startswith(prefix) and entry.endswith(".npy")
    }
    variables = traverse_util.unflatten_dict(arrays, sep=".")
    return Member(
        name=name,
        weight=stored.weight,
        settings=settings,
        schema=schema,
        record=parse_section(
            TrainingSummary, _select_keys(stored.record, dump_section(TrainingSummary())), "record"
        ),
        load_variables=lambda: variables,
        anatomy=stored.anatomy,
        has_specks_in=stored.postprocess_tumour_types,
        normalisations=parse_normalisations(stored.normalisations, schema.sequences),
        release=release,
        pipeline=stored.pipeline,
    )
