"""Groups DICOM frames into series."""

import dataclasses
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from brats_jax.prepare.dicom.headers import CorruptFile, Frame, read_frames

logger = logging.getLogger(__name__)

_GROUPING_KEYWORDS = """
    PatientID SeriesNumber ImageType FrameType ComplexImageComponent GEImageType Rows Columns
""".split()  # noqa: SIM905
_ECHO_TOLERANCE = 0.025  # Relative. Scanners round the echo time of each slice separately.
_PLANE_TOLERANCE = 0.005  # Of direction cosines, and of the pixel spacing in mm.


@dataclasses.dataclass(frozen=True)
class Series:
    """Frames of one image type, echo and orientation. A DICOM series can hold several of these.

    Attributes:
      frames: In the order of their files.
      series_uid: Its SeriesInstanceUID, or "" if each slice has its own.
      study_uid: Its StudyInstanceUID, or "" if each slice has its own.
      corrupt_file_count: The number of unreadable files that may belong to it.
    """

    frames: Sequence[Frame]
    series_uid: str = ""
    study_uid: str = ""
    corrupt_file_count: int = 0

    @property
    def tags(self) -> Mapping[str, str]:
        return self.frames[0].tags

    @property
    def number(self) -> int:
        return round(abs(self.frames[0].get_number("SeriesNumber")))

    @property
    def paths(self) -> list[Path]:
        return list(dict.fromkeys(frame.path for frame in self.frames))

    @property
    def normal(self) -> Float[np.ndarray, " 3"]:
        """The slices' unit normal in LPS, or zeros if the header has no valid orientation."""
        cosines = self.frames[0].get_numbers("ImageOrientationPatient")
        normal = np.cross(cosines[:3], cosines[3:]) if len(cosines) == 6 else np.zeros(3)
        return normal / (np.linalg.norm(normal) or 1)


def find_series(paths: Iterable[Path]) -> list[Series]:
    """Returns the MR series in the DICOM files `paths`, sorted by number and echo time."""
    frames, corrupt_files = list[Frame](), list[CorruptFile]()
    for path in paths:
        result = read_frames(path)
        if isinstance(result, CorruptFile):
            corrupt_files.append(result)
        else:
            frames += result
    if corrupt_files:
        logger.warning("%d DICOM files are truncated or unreadable.", len(corrupt_files))

    series_uids = _find_shared_uids(frames, "SeriesInstanceUID")
    study_uids = _find_shared_uids(frames, "StudyInstanceUID")
    stacks: dict[tuple[str, ...], list[list[Frame]]] = defaultdict(list)
    for frame in frames:
        series_uid = series_uids.get(frame.tags["SeriesInstanceUID"], "")
        study_uid = study_uids.get(frame.tags["StudyInstanceUID"], "")
        # Without the UIDs, these tell one acquisition from another.
        fallback = [] if series_uid else ["StudyDate", "SeriesDescription", "PatientName"]
        values = [frame.tags[keyword] for keyword in (*_GROUPING_KEYWORDS, *fallback)]
        candidates = stacks[series_uid, study_uid, *values]
        if stack := next((s for s in candidates if _is_same_stack(s[0], frame)), None):
            stack.append(frame)
        else:
            candidates.append([frame])

    # A corrupt file without a known series UID may belong to any series in its directory.
    corrupt_counts = Counter(
        series_uids.get(file.series_uid) or file.path.parent for file in corrupt_files
    )
    all_series = []
    for (series_uid, study_uid, *_), candidates in stacks.items():
        for stack in candidates:
            owners: set[str | Path] = {series_uid, *(frame.path.parent for frame in stack)}
            corrupt_count = sum(corrupt_counts[owner] for owner in owners)
            all_series.append(Series(stack, series_uid, study_uid, corrupt_count))
    return sorted(all_series, key=lambda series: (series.number, series.frames[0].echo_ms))


def _find_shared_uids(frames: Sequence[Frame], keyword: str) -> dict[str, str]:
    """Maps to itself each UID that spans several positions. Some anonymisers make one per slice."""
    positions = defaultdict(set)
    for frame in frames:
        positions[frame.tags[keyword]].add(frame.tags["ImagePositionPatient"] or frame.path)
    return {uid: uid for uid, values in positions.items() if len(values) > 1}


def _is_same_stack(first: Frame, second: Frame) -> bool:
    if not math.isclose(first.echo_ms, second.echo_ms, rel_tol=_ECHO_TOLERANCE, abs_tol=0.1):
        return False
    first_plane, second_plane = (
        frame.get_numbers("ImageOrientationPatient") + frame.get_numbers("PixelSpacing")
        for frame in (first, second)
    )
    return len(first_plane) == len(second_plane) and all(
        abs(a - b) < _PLANE_TOLERANCE for a, b in zip(first_plane, second_plane, strict=True)
    )
