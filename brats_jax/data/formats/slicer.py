"""Reads 3D Slicer segmentations (`.seg.nrrd`).

Slicer numbers segments in the order in which they were created, so only their names carry meaning.
Messages give a segment's index and never its name, which is free text.
"""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from brats_jax import labels
from brats_jax.data.formats import files, itk
from brats_jax.data.grids import Grid
from brats_jax.errors import UserError
from brats_jax.labels import Release

SUFFIX = ".seg.nrrd"
_ENHANCING = r"(?:contrast|gd)?enh(?:anc(?:ing|ed|ement))?"
_NECROSIS = r"(?:necrosis|necrotic|ncr|nec)"
_NON_ENHANCING = rf"(?:(?:non?|un){_ENHANCING}|netc?|ncet)"
# Patterns for a name without separators and filler words. A region stands for the tissue that
# remains of it outside the inner regions. Where segments coincide, the later entry wins.
_NAME_PATTERNS = (
    (labels.OEDEMA, r"wt|whole"),
    (labels.OEDEMA, r"(?:vasogenic)?o?edem(?:a|atous)?(?:invaded)?|ed|snfh|flairhyperintensity"),
    (labels.NON_ENHANCING, r"tc|core"),
    (labels.NON_ENHANCING, rf"{_NECROSIS}?{_NON_ENHANCING}{_NECROSIS}?(?:core)?"),
    (labels.NECROSIS, rf"{_NECROSIS}(?:core)?"),
    (labels.CYST, r"cyst(?:ic)?|cc"),
    (labels.CAVITY, r"(?:resection|surgical)?cavity|rc"),
    (labels.ENHANCING, rf"{_ENHANCING}(?:core)?|c?et"),
)
_FILLER_WORDS = re.compile(
    r"peritumou?ral|tumou?r|tissue|region|component|lesion|segment|label|\band\b|[\W\d_]"
)
_MAX_SEGMENT_COUNT = 256


class _Segment(NamedTuple):
    name: str
    layer: int
    value: int | None  # None before Slicer 4.11, which gave each segment its own layer.


def read_segment_labels(path: Path, release: Release) -> tuple[np.ndarray, Grid] | None:
    """Returns the (x, y, z) label values of `release` that the segments in `path` are named for.

    Returns None if `path` has no segment names. Where segments overlap, the smaller one wins, as
    tumour regions are nested. An empty segmentation has one voxel, on an arbitrary grid.
    """
    if path.suffix.lower() != ".nrrd":
        return None
    array, grid = files.read_volume(path)
    if not (segments := _read_segments(path, layer_count=array.shape[3])):
        return None
    layers = []
    for index, segment in enumerate(segments):
        if (voxel_count := np.count_nonzero(_get_mask(array, segment))) == 0:
            continue
        if (match := _match_name(segment, segments, release)) is None:
            raise UserError(
                f"{path} has a segment (number {index + 1} of {len(segments)}) whose name is not "
                f"a tissue of release {release.name}; in 3D Slicer, name each segment one of "
                f"{', '.join(release.scheme.tissues[1:])}, or after its label value"
            )
        layers.append((-voxel_count, *match, index))
    values = np.zeros(array.shape[:3], np.min_scalar_type(max(release.numbers)))
    for _, _, value, index in sorted(layers):
        values[_get_mask(array, segments[index])] = value
    return values, Grid(values.shape, grid.affine)


def _read_segments(path: Path, layer_count: int) -> list[_Segment]:
    header = itk.read_header(path)
    fields = {key: header.GetMetaData(key) for key in header.GetMetaDataKeys()}
    segments: list[_Segment] = []
    while (prefix := f"Segment{len(segments)}_") + "Name" in fields:
        layer = fields.get(prefix + "Layer", str(len(segments)))
        value = fields.get(prefix + "LabelValue", "0")
        is_valid = layer.isdecimal() and value.isdecimal() and int(layer) < layer_count
        if not is_valid or len(segments) == _MAX_SEGMENT_COUNT:
            raise UserError(
                f"{path} has an invalid {prefix}Layer or {prefix}LabelValue, or over "
                f"{_MAX_SEGMENT_COUNT} segments; save it again in 3D Slicer"
            )
        segments.append(_Segment(fields[prefix + "Name"].lower(), int(layer), int(value) or None))
    return segments


def _get_mask(array: np.ndarray, segment: _Segment) -> np.ndarray:
    layer = array[..., segment.layer]
    return layer != 0 if segment.value is None else layer == segment.value


def _match_name(
    segment: _Segment, segments: list[_Segment], release: Release
) -> tuple[int, int] | None:
    """Returns the priority and the label value of `segment`, or None if its name gives none."""
    values = dict(zip(release.scheme.tissues, release.numbers, strict=True))
    name = _FILLER_WORDS.sub("", segment.name)
    if len(values) == 2 and re.fullmatch(r"|gtv|gross(?:volume)?|meningioma|wt|whole", name):
        return 0, release.numbers[1]
    for tissue, value in values.items():
        if segment.name.replace(" ", "_") == tissue.lower() and not release.scheme.is_brats:
            return 0, value
    for priority, (tissue, pattern) in enumerate(_NAME_PATTERNS):
        # A parenthesis repeats the name, as in "enhancing tumor (ET)".
        if re.fullmatch(pattern, _FILLER_WORDS.sub("", re.sub(r"\(.*\)", "", segment.name))):
            target = tissue if tissue in values else labels.FALLBACK_LABELS.get(tissue, "")
            return (priority, values[target]) if target in values else None
    # Slicer's default names count from 1. With a gap, they come from an imported label map.
    default_names = {f"segment_{value}" for value in release.numbers if value}
    is_imported = {s.name for s in segments} == default_names and max(release.numbers) >= len(
        values
    )
    prefix = "segment_" if is_imported else r"(?:label[_ ]?)?"
    match = re.fullmatch(rf"{prefix}(\d{{1,5}})", segment.name)
    return (0, int(match[1])) if match and int(match[1]) in release.numbers else None
