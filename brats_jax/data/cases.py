"""A case's metadata, and the rules that derive roles, patients and tumour types from names."""

import dataclasses
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Self, get_args

from brats_jax.labels import SEQUENCES, Release
from brats_jax.runtime.storage import decode_filename

# The channel names by which nnU-Net's dataset.json selects a normalisation, in lower case.
Normalisation = Literal["zscore", "ct", "nonorm", "rescale_to_0_1", "rgb_to_0_1"]

TRUTH = "truth"
GLIOMA = "glioma"
EXTENSION = r"\.(?:nii\.gz|nii|mha|nrrd)$"
_SEPARATOR = r"[-_ .+]?"
_CONTRAST_AGENT = (
    rf"(?:c|ce|gd|gad|gado|gadolinium|km|contrast|post(?:{_SEPARATOR}(?:contrast|gd|gad))?)"
)
ROLE_PATTERNS = {
    "flair": rf"(?:t2w?{_SEPARATOR})?flair|t2f|fla",
    "t1": rf"t1n|t1w?(?:{_SEPARATOR}(?:native|pre(?:{_SEPARATOR}(?:contrast|gd|gad))?))?"
    rf"|pre{_SEPARATOR}t1w?",
    "t1ce": rf"t1w?{_SEPARATOR}{_CONTRAST_AGENT}|ct1"
    rf"|(?:ce-?(?:gd|gad|gadolinium)?|gd|post){_SEPARATOR}t1w?",
    "t2": "t2w?",
    TRUTH: "truth|seg|segm|segmentation|labels?|ot",
}
_NON_MRI_WORD = re.compile(
    r"(?<![a-z])(?:ct|cta|cbct|cect|ncct|pet|pt|fet|fdg|suv|spect|us|ultrasound|dose|mask|prior)"
    r"(?![a-z])"
)
_GENERIC_PREFIXES = (
    "patient|pat|pt|case|subject|subj|sub|participant|scan|study|exam|image|img|id|number|no|nr"
)
_GENERIC_ID = re.compile(
    rf"(?=.*\d)(?:{_GENERIC_PREFIXES}|[\W_])*[a-z]?[\W\d_]*[a-z]?"  # "7", "P01", "case_12b"
    rf"|(?:(?:{_GENERIC_PREFIXES})[\W_]+)?[a-z]?"  # "a", "patient B"
)
_VISIT_PATTERNS = (  # The group is the patient.
    r"(brats-[a-z]+-\d+)-\d{3}",
    r"(brats-men-rt-\d+)-\d+",
    r".*(brats_[a-z\d]+_pat\d+)_\d+",
    r"brats1[789]_(.+)_\d+",
    r"(upenn-gbm-\d+)_\d+",
    r"(ucsf-pdgm-\d+)_fu\d+d",
    r"(sub-[a-z\d]+)_ses-.+",
)


class ImageSource(NamedTuple):
    """The file of one sequence, and its channel index if the file holds several."""

    path: Path
    channel: int | None = None


class TableLine(NamedTuple):
    """The line of a CSV that lists a case, and which columns of files that CSV has."""

    path: Path
    line_number: int
    sequences: tuple[str, ...]
    has_ground_truth_column: bool


@dataclasses.dataclass(frozen=True)
class Case:
    """One visit of one patient. It holds paths, and no voxels."""

    id: str
    patient: str = dataclasses.field(repr=False)  # Can be a real name, so it is never printed.
    release: Release
    images: Mapping[str, ImageSource]
    ground_truth: Path | None  # The ground truth segmentation.
    expects_ground_truth: bool = False  # Other cases in its directory have a ground truth.
    problems: tuple[str, ...] = ()  # Errors from discovery, raised when the case is read.
    trust_names: bool = False  # Skips the check for swapped sequences.
    brain_mask: Path | None = None  # Only `prepare` reads it.
    original: Path | None = None  # Of a raw case: a volume on the grid that it was scanned on.
    table_line: TableLine | None = dataclasses.field(default=None, compare=False)

    def describe_missing_image(self, sequence: str) -> str:
        """Returns the error message for `sequence`, which is not among `images`."""
        if (line := self.table_line) is None:
            return f"no {sequence} image is in {self.files[0].parent}"
        if normalise_name(sequence) in line.sequences:
            return f"{line.path}, line {line.line_number} has no file in the column for {sequence}"
        return (
            f"{line.path} has no column for {sequence} (its sequences: "
            f"{', '.join(line.sequences) or 'none'}); add it, or correct its title"
        )

    def match_sequences(self, sequences: Sequence[str]) -> Self:
        """Returns this case with its images named as in `sequences`, whatever their letter case."""
        spellings = {normalise_name(name): name for name in sequences if name not in self.images}
        images = {spellings.get(normalise_name(n), n): source for n, source in self.images.items()}
        return dataclasses.replace(self, images=images)

    @property
    def files(self) -> list[Path]:
        """The images, then the ground truth. The FLAIR is first: predictions take its header."""
        names = sorted(self.images, key=lambda name: name != SEQUENCES[0])
        images = dict.fromkeys(self.images[name].path for name in names)
        return [*images, *([self.ground_truth] if self.ground_truth else [])]

    @property
    def template(self) -> Path:
        """The file whose format and header the case's output volumes take."""
        return self.original or self.files[0]

    @property
    def normalisations(self) -> dict[str, Normalisation]:
        """The normalisation that each channel's name selects."""
        return {name: get_normalisation(name) for name in self.images}

    @property
    def tumour_type(self) -> str:
        """The tumour type, from the case's id and release."""
        return infer_tumour_type(self.id, self.release.name)

    @property
    def output_suffix(self) -> str:
        """The file suffix of the case's output volumes."""
        return get_output_suffix(self.template)

    @property
    def submission_name(self) -> str:
        """The file name under which the release's portal takes a prediction."""
        if number := parse_vsd_number(self.files[0].name):
            return f"VSD.{self.id}.{number}.mha"
        return self.id + self.output_suffix


def get_normalisation(sequence: str) -> Normalisation:
    """Returns the normalisation that the channel name `sequence` selects; by default "zscore".

    Channels that share a name in dataset.json have their index appended, as in "CT_1".
    """
    name = sequence.strip().lower()
    matches = (n for n in get_args(Normalisation) if re.fullmatch(rf"{n}(_\d+)?", name))
    return next(matches, "zscore")


def is_mri_channel(sequence: str) -> bool:
    """Returns whether the channel name `sequence` is z-scored and names no other modality."""
    return get_normalisation(sequence) == "zscore" and not _NON_MRI_WORD.search(sequence.lower())


def get_output_suffix(template: Path) -> str:
    """Returns the suffix for a volume in the format of `template`. NIfTI is always compressed."""
    suffix = template.suffix.lower()
    return suffix if suffix in (".mha", ".nrrd") else ".nii.gz"


def parse_role(name: str) -> str | None:
    """Returns the sequence, or `TRUTH`, that the suffix, column or channel `name` denotes."""
    letters = re.sub(r"[\W_]", "", normalise_name(name))
    matches = (role for role, pattern in ROLE_PATTERNS.items() if re.fullmatch(pattern, letters))
    return next(matches, None)


def get_logical_path(path: Path) -> Path:
    """Returns `path`, or its parent if that is named like a volume, as in Kaggle's copies."""
    is_wrapped = all(re.search(EXTENSION, p.name.lower()) for p in (path, path.parent))
    return path.parent if is_wrapped else path


def parse_vsd_number(file_name: str) -> str | None:
    """Returns the number in a `file_name` of 2013 or 2015, `VSD.*.<number>.mha`, or None."""
    match = re.fullmatch(r"VSD\..*\.(\d+)\.mha", file_name, re.IGNORECASE)
    return match[1] if match else None


def normalise_name(name: str) -> str:
    """Returns `name` normalised for letter case, encoding, Unicode form and whitespace."""
    return " ".join(unicodedata.normalize("NFKC", decode_filename(name)).casefold().split())


def parse_patient(case_id: str) -> str:
    """Returns `case_id` in lower case, without its visit number or the year of its release."""
    name = re.sub(r"_tcia\d\d_", "_tcia_", case_id.lower())  # 2018 added the site's number.
    matches = (re.fullmatch(pattern, name) for pattern in _VISIT_PATTERNS)
    return next((match[1] for match in matches if match), name)


def is_unique_patient_id(patient: str) -> bool:
    """Returns whether `patient` denotes the same person in another data set.

    Generic ids such as "7", "patient 3" and "case_1" do not.
    """
    is_from_2013 = re.fullmatch(r"2013_\d+", patient)  # The patient of Brats18_2013_20_1.
    return bool(is_from_2013) or not _GENERIC_ID.fullmatch(normalise_name(patient))


def infer_tumour_type(*names: str) -> str:
    """Returns the tumour type in the first of `names`, case ids or releases, that has one.

    The default is `GLIOMA`.
    """
    types = {"met": "metastasis", "men": "meningioma", "ped": "paediatric", "goat": "mixed"}
    for name in names:
        if task := re.search(rf"(?:brats|^\d{{4}})-({'|'.join(types)})\b", name.lower()):
            return types[task[1]]
    return GLIOMA
