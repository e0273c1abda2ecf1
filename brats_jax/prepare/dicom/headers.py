"""Reads DICOM headers with pydicom. A classic file has one frame, and an enhanced file several."""

import dataclasses
import logging
import os
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pydicom
from pydicom.datadict import tag_for_keyword
from pydicom.dataelem import RawDataElement
from pydicom.multival import MultiValue

NAME_KEYWORDS = ["PatientName", "OtherPatientNames", "PatientBirthName", "PatientMotherBirthName"]
GEOMETRY_KEYWORDS = ["ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"]
_OTHER_KEYWORDS = """
    SOPClassUID Modality Rows Columns SamplesPerPixel PhotometricInterpretation RescaleSlope
    RescaleIntercept PatientID PatientBirthDate ReferringPhysicianName InstitutionName StudyID
    AccessionNumber StudyDate StudyInstanceUID SeriesInstanceUID SeriesNumber SeriesDescription
    ProtocolName ImageType FrameType ComplexImageComponent ScanningSequence EchoPulseSequence
    EchoPlanarPulseSequence RepetitionTime EchoTime EffectiveEchoTime InversionTime InversionTimes
    FlipAngle ContrastBolusAgent ContrastBolusAgentSequence ContrastBolusIngredient
    ContrastBolusVolume ContrastBolusTotalDose ContrastBolusAgentAdministered
"""
_TAGS = {
    keyword: tag_for_keyword(keyword)
    for keyword in [*NAME_KEYWORDS, *GEOMETRY_KEYWORDS, *_OTHER_KEYWORDS.split()]
} | {"Manufacturer": 0x00080070, "GEImageType": 0x0043102F}
_UNDEFINED_LENGTH = 0xFFFFFFFF

# pydicom's warnings quote paths and header values.
warnings.filterwarnings("ignore", module=r"pydicom\.")
logging.getLogger("pydicom").propagate = False


@dataclasses.dataclass(frozen=True)
class Frame:
    """One 2D image.

    Attributes:
      path: Its file.
      index: Its index in that file.
      tags: Text by DICOM keyword: "" if absent, and with a backslash between multiple values.
    """

    path: Path
    index: int
    tags: Mapping[str, str]

    def get_numbers(self, keyword: str) -> list[float]:
        """Returns the numeric values of the tag `keyword`."""
        numbers = re.findall(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?", self.tags[keyword])
        return [number for number in map(float, numbers) if abs(number) < 1e15]

    def get_number(self, *keywords: str) -> float:
        """Returns the first numeric value among the tags `keywords`, or 0 if there is none."""
        return next((number for key in keywords for number in self.get_numbers(key)), 0)

    @property
    def echo_ms(self) -> float:
        return self.get_number("EffectiveEchoTime", "EchoTime")

    @property
    def inversion_ms(self) -> float:
        return self.get_number("InversionTimes", "InversionTime")


class CorruptFile(NamedTuple):
    """A DICOM file that is truncated or cannot be parsed. `series_uid` is "" if unreadable."""

    path: Path
    series_uid: str = ""


def is_dicom(path: Path) -> bool:
    """Returns whether `path` is DICOM, or is named like a slice and is too short or unreadable.

    Scanners give these files any name, so the content decides.
    """
    if not path.is_file():
        return False
    if path.suffix.lower() in (".dcm", ".ima"):
        return True
    if not os.access(path, os.R_OK) or path.stat().st_size < 132:
        return not path.suffix[1:].isalpha() and bool(re.search(r"\d", path.name))
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def read_dataset(path: Path) -> pydicom.FileDataset:
    """Returns the data set in `path`. Large values are read when they are first accessed."""
    return pydicom.dcmread(path, defer_size=1024, force=True)


def read_frames(path: Path) -> list[Frame] | CorruptFile:
    """Returns the greyscale MR frames in `path`. Reports and other modalities have none."""
    try:
        dataset = read_dataset(path)
        tags = _read_tags([dataset])
        sop_class = tags["SOPClassUID"] or dataset.file_meta.get("MediaStorageSOPClassUID", "")
        is_other_class = re.fullmatch(r"[\d.]+", sop_class) and not _is_image_class(sop_class)
        if tags["Modality"] not in ("MR", "") or tags["SamplesPerPixel"] not in ("1", ""):
            return []
        if "PixelData" not in dataset and is_other_class:
            return []
        if not _has_complete_pixels(dataset, path):
            return CorruptFile(path, tags["SeriesInstanceUID"])
        shared = _get_macros(dataset.get("SharedFunctionalGroupsSequence", [])[:1])
        groups = dataset.get("PerFrameFunctionalGroupsSequence", [])
        layers = [dataset, *shared]
        return [
            Frame(path, index, _read_tags([*layers, *_get_macros([group])]))
            for index, group in enumerate(groups)
        ] or [Frame(path, 0, _read_tags(layers) if len(layers) > 1 else tags)]
    except Exception:  # pydicom raises many types on corrupt input, and their messages quote it.
        return CorruptFile(path)


def _is_image_class(sop_class: str) -> bool:
    name = pydicom.uid.UID(sop_class).name
    return "Image" in name or name == sop_class  # A truncated UID has no name.


def _has_complete_pixels(dataset: pydicom.FileDataset, path: Path) -> bool:
    # pydicom leaves out encapsulated pixel data whose end it does not find.
    element = dataset.get_item("PixelData", keep_deferred=True)
    if not isinstance(element, RawDataElement):
        return False
    is_deflated = dataset.file_meta.get("TransferSyntaxUID") == (
        pydicom.uid.DeflatedExplicitVRLittleEndian
    )
    if is_deflated or element.length == _UNDEFINED_LENGTH:
        return True
    return element.value_tell + element.length <= path.stat().st_size


def _get_macros(groups: Sequence[pydicom.Dataset]) -> list[pydicom.Dataset]:
    """Returns the first item of each public sequence in the functional `groups`."""
    elements = [group[tag] for group in groups for tag in group.keys() if not tag.is_private]  # noqa: SIM118
    return [element.value[0] for element in elements if element.VR == "SQ" and element.value]


def _read_tags(datasets: Sequence[pydicom.Dataset]) -> dict[str, str]:
    """Returns the text of each tag. Later `datasets` override earlier ones."""
    owners = {int(tag): dataset for dataset in datasets for tag in dataset.keys()}  # noqa: SIM118
    return {
        keyword: sys.intern(_read_text(owners[tag], tag)) if tag in owners else ""
        for keyword, tag in _TAGS.items()
    }


def _read_text(dataset: pydicom.Dataset, tag: int) -> str:
    try:
        value = dataset[tag].value
    except ValueError, pydicom.errors.BytesLengthException:  # Anonymisers write invalid values.
        return ""
    if isinstance(value, pydicom.Sequence):
        return " ".join(str(item.get("CodeMeaning") or "coded") for item in value)
    values = value if isinstance(value, MultiValue | list) else [value]
    return "\\".join(str(item) for item in values if item is not None).strip(" \0")
