"""Finds each case's prediction in a directory that any tool may have written."""

import contextlib
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from brats_jax.data.cases import EXTENSION, Case, normalise_name, parse_vsd_number
from brats_jax.data.layouts.discovery import list_visible_files
from brats_jax.errors import UserError
from brats_jax.evaluate import results

logger = logging.getLogger(__name__)
_LABEL_SUFFIX = r"[_-](seg|segm|segmentation|pred|prediction|labels?|mask)$"


class PredictionProvenance:
    """The summary that `evaluate --run` wrote beside `directory`. It is empty for other tools."""

    def __init__(self, directory: Path) -> None:
        directory = directory.resolve()
        self.summary, self._written_ns = results.EvaluationSummary(), 0
        if directory.name == results.PREDICTIONS_NAME and results.has_summary(directory.parent):
            with contextlib.suppress(UserError):  # Another tool's file of the same name.
                self.summary = results.read_summary(directory.parent)
                self._written_ns = (directory.parent / results.SUMMARY_NAME).stat().st_mtime_ns

    def select_unmodified(self, case_ids: Iterable[str], paths: Mapping[str, Path]) -> list[str]:
        """Returns the `case_ids` whose prediction in `paths` is no newer than the summary."""
        return [
            c for c in case_ids if c in paths and paths[c].stat().st_mtime_ns <= self._written_ns
        ]


def find_predictions(directory: Path, cases: Sequence[Case]) -> dict[str, list[Path]]:
    """Returns the candidate files in `directory` for each of `cases`, by case id.

    The data may be in the same directory. A ground truth never replaces a missing prediction.
    """
    if not directory.is_dir():
        raise UserError(
            f"--predictions={directory} is not a directory. Name the one with the predictions."
        )
    paths, inputs = (
        list_visible_files(directory),
        {path.resolve() for c in cases for path in c.files},
    )
    matches = match_predictions([path for path in paths if path.resolve() not in inputs], cases)
    if any(matches.values()):
        return matches
    matches = match_predictions(paths, cases)
    if all(matches.values()):
        logger.warning(
            "%s holds only the ground truths, so they are scored against themselves.", directory
        )
        return matches
    raise UserError(
        f"{directory} has no prediction of these cases, such as {cases[0].submission_name}."
    )


def match_predictions(paths: Sequence[Path], cases: Sequence[Case]) -> dict[str, list[Path]]:
    """Returns the `paths` that are named after each of `cases`, by case id.

    A name is the case id, with or without a suffix, or has the VSD number of the case's FLAIR.
    """
    by_stem, by_prefix = defaultdict(list), defaultdict(list)
    for path in paths:
        stem, is_volume = re.subn(EXTENSION, "", normalise_name(path.name))
        if is_volume and not stem.startswith("vsd.brain.xx.o.mr_"):
            by_stem[stem].append(path)
            by_prefix[parse_vsd_number(path.name) or re.sub(_LABEL_SUFFIX, "", stem)].append(path)

    def find_paths(case: Case) -> list[Path]:
        name, number = normalise_name(case.id), parse_vsd_number(case.files[0].name) or ""
        stems = [stem for stem in by_stem if stem.startswith(f"vsd.{name}.")] if number else []
        vsd_paths = [path for stem in stems for path in by_stem[stem]]
        return by_stem.get(name) or vsd_paths or by_prefix.get(name) or by_prefix.get(number, [])

    return {case.id: find_paths(case) for case in cases}
