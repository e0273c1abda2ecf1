"""Tissues, regions and each release's label mapping.

Inside the package a label is an index into `LabelSchema.tissues`, or `IGNORE_INDEX` in a ground
truth. A release's label values exist only where files are read and written.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
from jaxtyping import Bool, Float, UInt8

from brats_jax.errors import UserError, make_unknown_name_error

SEQUENCES = ("flair", "t1", "t1ce", "t2")
Anatomy = Literal["brain", "head"]  # Skull-stripped, or not.

IGNORE_INDEX = 255  # The label of a voxel that is not annotated. Losses and scores skip it.
MAX_LABEL_VALUE = 2**16 - 1  # In files.

BACKGROUND = "background"
OEDEMA = "oedema"
NON_ENHANCING = "non_enhancing"  # Includes necrosis and cysts where they have no label.
NECROSIS = "necrosis"
CYST = "cyst"
CAVITY = "cavity"
ENHANCING = "enhancing"
GROSS_TUMOUR = "gross_tumour"  # The gross tumour volume of radiotherapy planning.
OUTSIDE_BRAIN = "(air)"  # Background outside the brain mask. Only a head's classes distinguish it.

TISSUES = (BACKGROUND, OEDEMA, NON_ENHANCING, NECROSIS, CYST, CAVITY, ENHANCING)
REGIONS = {
    "WT": (OEDEMA, NON_ENHANCING, NECROSIS, CYST, ENHANCING),
    "TC": (NON_ENHANCING, NECROSIS, CYST, ENHANCING),
    "ET": (ENHANCING,),
}
# What a tissue becomes in a schema that lacks it. None of these changes a region.
FALLBACK_LABELS = {
    NECROSIS: NON_ENHANCING,
    CYST: NON_ENHANCING,
    CAVITY: BACKGROUND,
    OUTSIDE_BRAIN: BACKGROUND,
}

# Where patches can be centred. "slices" is the in-plane centre of the brain on any slice of the
# scan, and "lesions" samples each connected component equally often, whatever its size.
SAMPLING_REGIONS = ("brain", "near_tumour", "tumour", "core", "slices", "lesions")
TUMOUR_MARGIN = 5  # The radius of "near_tumour", in voxels of the finest axis.


def get_foreground_mask(labels: np.ndarray) -> np.ndarray:
    """Returns a boolean mask of where `labels` are neither the background nor ignored."""
    return (labels > 0) & (labels != IGNORE_INDEX)


@dataclasses.dataclass(frozen=True)
class LabelSchema:
    """The channels, tissues and regions of a data set or a model. Its fields are JSON keys."""

    sequences: tuple[str, ...]
    tissues: tuple[str, ...]
    regions: tuple[tuple[str, tuple[str, ...]], ...]

    @classmethod
    def from_brats_tissues(
        cls, tissues: Iterable[str], sequences: Sequence[str] = SEQUENCES
    ) -> Self:
        """Returns the schema with BraTS's regions, and `tissues` and `sequences` in its order."""
        present = {BACKGROUND, *tissues}
        if set(sequences) <= set(SEQUENCES):
            sequences = [name for name in SEQUENCES if name in sequences]
        regions = [(name, tuple(t for t in ts if t in present)) for name, ts in REGIONS.items()]
        return cls(tuple(sequences), tuple(t for t in TISSUES if t in present), tuple(regions))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Returns the schema that `dataclasses.asdict` turned into `stored`."""
        regions = tuple((name, tuple(tissues)) for name, tissues in stored["regions"])
        return cls(tuple(stored["sequences"]), tuple(stored["tissues"]), regions)

    @property
    def region_names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.regions)

    @property
    def is_brats(self) -> bool:
        """Whether the regions are WT, TC and ET."""
        return self.region_names == tuple(REGIONS) and ENHANCING in self.tissues

    @property
    def is_head_mri(self) -> bool:
        """Whether the data is head MRI. Other organs are scanned with T2, but not with FLAIR."""
        return self.is_brats or "flair" in self.sequences or GROSS_TUMOUR in self.tissues

    def get_tissues(self, name: str) -> tuple[str, ...]:
        """Returns the tissues of the region `name`, or `(name,)` if it is a tissue."""
        groups = {tissue: (tissue,) for tissue in self.tissues} | dict(self.regions)
        if name not in groups:
            raise make_unknown_name_error("region or tissue", name, groups)
        return groups[name]

    def get_membership(self, name: str) -> Bool[np.ndarray, " tissue"]:
        """Returns a lookup table from label to whether it is in the region or tissue `name`."""
        return np.isin(self.tissues, self.get_tissues(name))

    def get_mask(self, labels: np.ndarray, name: str) -> np.ndarray:
        """Returns a boolean mask of where `labels` are in the region or tissue `name`."""
        indices = [self.tissues.index(tissue) for tissue in self.get_tissues(name)]
        # Comparing bytes is ten times as fast as indexing a lookup table.
        return functools.reduce(np.logical_or, [labels == index for index in indices])

    def get_tumour_mask(self, labels: np.ndarray) -> np.ndarray:
        """Returns a boolean mask of WT in `labels`; without BraTS's regions, of any foreground."""
        return self.get_mask(labels, "WT") if self.is_brats else get_foreground_mask(labels)

    def compute_volumes_ml(self, labels: np.ndarray, spacing: Sequence[float]) -> dict[str, float]:
        """Returns each region's volume in `labels`, in ml. `spacing` is in millimetres."""
        voxel_ml = math.prod(spacing) / 1000
        return {
            name: int(np.count_nonzero(self.get_mask(labels, name))) * voxel_ml
            for name in self.region_names
        }

    def get_label_lookup(self, tissues: Sequence[str]) -> UInt8[np.ndarray, " tissue"]:
        """Returns a lookup table from an index into `tissues` to this schema's label."""
        targets = [t if t in self.tissues else FALLBACK_LABELS.get(t) for t in tissues]
        if not set(targets) <= set(self.tissues):
            raise UserError(
                f"The labels ({', '.join(tissues)}) cannot be expressed as "
                f"({', '.join(self.tissues)}). Use a model trained on the same kind of labels."
            )
        return np.array([self.tissues.index(str(t)) for t in targets], np.uint8)

    def build_merge_matrix(self, tissues: Sequence[str]) -> Float[np.ndarray, "source target"]:
        """Returns the matrix that maps probabilities of `tissues` to those of this schema."""
        return np.eye(len(self.tissues), dtype=np.float32)[self.get_label_lookup(tissues)]


def find_common_schema(schemes: Iterable[LabelSchema], subject: str) -> LabelSchema:
    """Returns the finest schema in which all of `schemes` can be expressed.

    `subject` is the plural noun for their owners in an error message, such as "cases".
    """
    common, *others = dict.fromkeys(schemes)
    for other in others:
        if other.sequences != common.sequences:
            raise UserError(
                f"The {subject} differ in sequences: {common.sequences}, {other.sequences}."
            )
        if not (common.is_brats and other.is_brats):
            raise UserError(
                f"The {subject} share no regions: one has the labels {common.tissues}, "
                f"and another {other.tissues}."
            )
        common = LabelSchema.from_brats_tissues(
            set(common.tissues) & set(other.tissues), common.sequences
        )
    return common


@dataclasses.dataclass(frozen=True)
class Release:
    """A data set's label mapping and channel order. Its fields are JSON keys.

    Attributes:
      numbers: The label value in files of each of `scheme.tissues`.
      ignore_value: The label value in files of voxels that are not annotated.
      channels: The sequence of `NAME_0000`, `NAME_0001` and so on. Empty means `scheme.sequences`.
    """

    name: str
    scheme: LabelSchema
    numbers: tuple[int, ...]
    ignore_value: int | None = None
    channels: tuple[str, ...] = ()

    @property
    def channel_order(self) -> tuple[str, ...]:
        """The sequences in the order of the data set's files."""
        return self.channels or self.scheme.sequences

    @property
    def values_by_index(self) -> dict[int, int]:
        """The label value in files of each label index, including any `IGNORE_INDEX`."""
        ignored = {} if self.ignore_value is None else {IGNORE_INDEX: self.ignore_value}
        return dict(enumerate(self.numbers)) | ignored

    def format_labels(self) -> str:
        """Returns each label value and its name, as in "0 background, 1 liver, 2 ignore"."""
        names = dict(enumerate(self.scheme.tissues)) | {IGNORE_INDEX: "ignore"}
        pairs = sorted((value, names[index]) for index, value in self.values_by_index.items())
        return ", ".join(f"{value} {name}" for value, name in pairs)

    def replace_channels(self, channels: Sequence[str]) -> Self:
        """Returns this label mapping for a data set whose files have the sequences `channels`."""
        schema = dataclasses.replace(self.scheme, sequences=tuple(channels))
        if schema.is_brats:
            schema = LabelSchema.from_brats_tissues(schema.tissues, channels)
        order = () if schema.sequences == tuple(channels) else tuple(channels)
        return dataclasses.replace(self, scheme=schema, channels=order)

    def get_value_lookup(self, schema: LabelSchema) -> UInt8[np.ndarray, " tissue"]:
        """Returns a lookup table from the labels of `schema` to this release's label values."""
        values = np.array(self.numbers, np.min_scalar_type(max(self.numbers)))
        return values[self.scheme.get_label_lookup(schema.tissues)]


def create_brats_release(
    name: str, tissues: Mapping[int, str], sequences: Sequence[str] = SEQUENCES
) -> Release:
    """Returns the release `name` with BraTS's regions. `tissues` is keyed by label value."""
    schema = LabelSchema.from_brats_tissues(tissues.values(), sequences)
    values = {BACKGROUND: 0} | {tissue: value for value, tissue in tissues.items()}
    return Release(name, schema, tuple(values[t] for t in schema.tissues))


_2015 = {1: NECROSIS, 2: OEDEMA, 3: NON_ENHANCING, 4: ENHANCING}
_2017 = {1: NON_ENHANCING, 2: OEDEMA, 4: ENHANCING}
_2023 = {1: NON_ENHANCING, 2: OEDEMA, 3: ENHANCING}
_WITH_CAVITY = _2023 | {4: CAVITY}
_PAEDIATRIC = {1: ENHANCING, 2: NON_ENHANCING, 3: CYST, 4: OEDEMA}
_DECATHLON = {1: OEDEMA, 2: NON_ENHANCING, 3: ENHANCING}
_RADIOTHERAPY = LabelSchema(("t1ce",), (BACKGROUND, GROSS_TUMOUR), (("GTV", (GROSS_TUMOUR,)),))
_LABEL_MAPPINGS = {
    **dict.fromkeys(("2013", "2015"), _2015),
    **dict.fromkeys(("2017", "2018", "2019", "2020", "2021"), _2017),
    **dict.fromkeys(("2023-gli", "2023-ssa", "2023-ped", "2023-men", "2023-met"), _2023),
    **dict.fromkeys(("2024-ssa", "2024-met", "2024-goat"), _2023),
    **dict.fromkeys(("2025-ssa", "2025-men", "2025-goat", "2026-goat"), _2023),
    **dict.fromkeys(("2024-gli", "2025-gli", "2025-met", "2026-met"), _WITH_CAVITY),
    **dict.fromkeys(("2024-ped", "2025-ped", "2026-ped"), _PAEDIATRIC),
    "decathlon": _DECATHLON,
}
RELEASES = {name: create_brats_release(name, tissues) for name, tissues in _LABEL_MAPPINGS.items()}
RELEASES |= {name: Release(name, _RADIOTHERAPY, (0, 1)) for name in ("2024-men-rt", "2025-men-rt")}


def get_release(name: str) -> Release:
    """Returns the release called `name`, in any letter case."""
    if name.lower() not in RELEASES:
        raise make_unknown_name_error("release", name, RELEASES)
    return RELEASES[name.lower()]
