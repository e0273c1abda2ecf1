"""The regions that each challenge ranks, and its definition of a lesion.

docs/scores.md has the same tables.
"""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence

from brats_jax.errors import make_unknown_name_error
from brats_jax.labels import CAVITY, CYST, NECROSIS, NON_ENHANCING, OEDEMA, Release

YEARS = ("2023", "2024", "2026")
_GRID_DIAGONAL = None


@dataclasses.dataclass(frozen=True)
class RegionRules:
    """A region's tissues, and how it is split into lesions."""

    tissues: tuple[str, ...]
    dilation: int = 0  # Voxels whose dilations touch are one lesion.
    min_size: float = 0.0  # Smaller lesions are ignored. In mm³, except for 2024's predictions.
    merged_through: tuple[RegionRules, ...] = ()  # Lesions that touch the same one merge.


@dataclasses.dataclass(frozen=True)
class Rules:
    """One year's rules for one task."""

    year: str
    task: str
    regions: Mapping[str, RegionRules]
    fixed_penalty: float | None

    @property
    def name(self) -> str:
        return f"{self.year} {self.task.upper()}"

    def get_penalty(self, shape: Sequence[int]) -> float:
        """Returns the distance that is assigned to a miss on a grid of `shape`."""
        return self.fixed_penalty or math.hypot(*shape)


def get_rules(release: Release, year: str | None = None) -> Rules:
    """Returns the rules of `year` for the task of `release`; by default, of its own year."""
    release_year, task = _get_challenge(release)
    year = release_year if year is None else str(year)
    if year not in YEARS:
        raise make_unknown_name_error("rules", year, YEARS)
    if year == "2023":
        return _make_2023_rules(release, task)
    if year == "2026":
        return _make_2026_rules(release, task)
    if release.name == "2024-met":
        # The organisers' code gained the cavity and the diagonal only with the data of 2025.
        regions = _make_2024_regions(release, task)
        del regions["RC"]
        return Rules(year, "met without rc", regions, 374.0)
    penalties = {"gli": 337.0, "met": _GRID_DIAGONAL, "men-rt": _GRID_DIAGONAL}
    return Rules(year, task, _make_2024_regions(release, task), penalties.get(task, 374.0))


def get_ranked_regions(release: Release, year: str | None = None) -> dict[str, tuple[str, ...]]:
    """Returns the tissues of each region that the rules of `year` rank for `release`."""
    return {name: region.tissues for name, region in get_rules(release, year).regions.items()}


def get_ranked_metric(release: Release) -> str:
    """Returns the overlap metric that the challenge of `release` ranks by."""
    year, task = _get_challenge(release)
    by_region = release.name.isdecimal() or (year == "2026" and task != "met")
    return "dice" if by_region else "lesion_dice"


def _get_challenge(release: Release) -> tuple[str, str]:
    """Returns the year of the rules of `release`, and its task."""
    if match := re.fullmatch(r"(\d{4})-(.+)", release.name):
        return max(year for year in YEARS if year <= match[1]), match[2]
    # A converted data set has no year, but only those of 2024 and later have these tissues.
    if release.scheme.is_brats and CYST in release.scheme.tissues:
        return "2024", "ped"
    if release.scheme.is_brats and CAVITY in release.scheme.tissues:
        return "2024", "gli"
    return "2023", "gli"


def _get_region_tissues(release: Release, task: str) -> dict[str, tuple[str, ...]]:
    """Returns the regions ranked since 2024. One that `release` has no label for is empty."""
    extra_regions: dict[str, dict[str, tuple[str, ...]]] = {
        "gli": {"NETC": (NON_ENHANCING, NECROSIS, CYST), "SNFH": (OEDEMA,), "RC": (CAVITY,)},
        "ped": {"NETC": (NON_ENHANCING, NECROSIS), "CC": (CYST,), "ED": (OEDEMA,)},
        "met": {"RC": (CAVITY,)},
    }
    regions = dict(release.scheme.regions)
    if release.scheme.is_brats:
        for name, tissues in extra_regions.get(task, {}).items():
            regions[name] = tuple(t for t in tissues if t in release.scheme.tissues)
    return regions


def _make_2023_rules(release: Release, task: str) -> Rules:
    settings = {"met": (1, 2.0), "men": (1, 50.0), "men-rt": (1, 50.0)}
    dilation, min_size = settings.get(task, (3, 50.0))
    regions = {
        name: RegionRules(tissues, dilation, min_size) for name, tissues in release.scheme.regions
    }
    return Rules("2023", task, regions, 374.0)


def _make_2024_regions(release: Release, task: str) -> dict[str, RegionRules]:
    settings = {
        "gli": (3, 20.0),
        "ped": (5, 10.0),
        "met": (1, 2.0),
        "men": (1, 50.0),
        "men-rt": (1, 50.0),
    }
    dilation, min_size = settings.get(task, (3, 50.0))
    regions = {
        name: RegionRules(tissues, dilation, min_size)
        for name, tissues in _get_region_tissues(release, task).items()
    }
    if not release.scheme.is_brats or task in ("ped", "men"):
        return regions

    def merge_region(region: RegionRules, *partners: RegionRules) -> RegionRules:
        return dataclasses.replace(region, merged_through=partners)

    if task != "gli":
        core = RegionRules(_get_region_tissues(release, "gli")["NETC"], dilation, min_size)
        return regions | {"ET": merge_region(regions["ET"], core)}

    # SNFH was meant to have 5 dilations too. A typo left it 3, and the leaderboard has that.
    enhancing = dataclasses.replace(regions["ET"], min_size=10.0)
    core = dataclasses.replace(regions["NETC"], dilation=5)
    cavity = dataclasses.replace(regions["RC"], dilation=5)
    return regions | {
        "ET": merge_region(enhancing, core, cavity),
        "NETC": merge_region(core, enhancing, cavity),
        "SNFH": merge_region(regions["SNFH"], enhancing, cavity, core),
        "RC": merge_region(cavity, enhancing, core),
    }


def _make_2026_rules(release: Release, task: str) -> Rules:
    min_size = 27.0 if task == "met" else 0.0
    regions = {
        name: RegionRules(tissues, min_size=min_size)
        for name, tissues in _get_region_tissues(release, task).items()
    }
    return Rules("2026", task, regions, 373.0)
