"""Finds the scans and the predictions behind evaluations, to render a comparison's images."""

import dataclasses
import functools
import threading
from collections.abc import Sequence
from pathlib import Path

from brats_jax.compare.methods import Methods
from brats_jax.compare.paired_scores import PairedScores
from brats_jax.data import label_mappings
from brats_jax.data.cases import Case, normalise_name
from brats_jax.data.layouts.discovery import find_cases, list_visible_files
from brats_jax.evaluate.prediction_files import match_predictions
from brats_jax.evaluate.results import SourcePaths, read_summary
from brats_jax.labels import Release
from brats_jax.reporting import caveats
from brats_jax.reporting.case_images import ScoredPrediction, render_scored_case
from brats_jax.reporting.case_selection import ImageOptions, RenderError
from brats_jax.reporting.pages import JsonObject


@dataclasses.dataclass(frozen=True)
class _EvaluationDirectory:
    path: Path

    @functools.cached_property
    def sources(self) -> SourcePaths:
        return read_summary(self.path).files

    @functools.cached_property
    def _prediction_paths(self) -> list[Path]:
        directory = self.path / self.sources.predictions
        return list(list_visible_files(directory)) if directory.is_dir() else []

    def find_prediction(self, case: Case) -> tuple[Path, Release | None] | None:
        """Returns the path and the label mapping of the prediction of `case`, if it exists."""
        if not (paths := match_predictions(self._prediction_paths, [case])[case.id]):
            return None
        inputs, release = {path.resolve() for path in case.files}, self.sources.predictions_release
        path = min(paths, key=lambda path: path.resolve() in inputs)
        return path, label_mappings.get_label_mapping(release) if release else None


class EvaluatedFiles:
    """The files of the first seed of each of `methods`."""

    def __init__(self, methods: Methods, scores: PairedScores, images: ImageOptions) -> None:
        self.images, self._scores, self._lock = images, scores, threading.Lock()
        self._folds = {
            name: list(map(_EvaluationDirectory, seeds[0])) for name, seeds in methods.items()
        }
        self._cases: dict[str, Case] | None = None
        if images.data:
            self._get_cases()  # So that a mistake in --data is an error, and not only a note.

    def render_case(self, case_id: str, methods: Sequence[str]) -> JsonObject:
        """Returns the viewer's data for `case_id`, with a pane for each of `methods`."""
        if (case := self._get_cases().get(normalise_name(case_id))) is None:
            raise RenderError(
                "--data does not have them."
                if self.images.data
                else "The evaluations do not locate the scans. Name those with --data."
            )
        predictions = {name: self._find_prediction(name, case, case_id) for name in methods}
        rules = next(iter(predictions[methods[0]].scores.values()))["rules"]
        return render_scored_case(case, predictions, year=rules.split()[0])

    def _find_prediction(self, method: str, case: Case, case_id: str) -> ScoredPrediction:
        rows = [row for row in self._scores.rows[method] if row["case"] == case_id]
        scores = {row["region"]: row for row in reversed(rows)}
        if {caveats.NO_PREDICTION, caveats.UNUSABLE} & {*rows[0]["caveats"]}:
            return ScoredPrediction(None, None, scores)
        for fold in self._folds[method]:
            if prediction := fold.find_prediction(case):
                return ScoredPrediction(*prediction, scores)
        raise RenderError(
            f"The predictions of {method} are not where its evaluation says. Evaluate it again."
        )

    def _get_cases(self) -> dict[str, Case]:
        with self._lock:
            if self._cases is None:
                self._cases = {normalise_name(case.id): case for case in self._find_cases()}
            return self._cases

    def _find_cases(self) -> Sequence[Case]:
        stored = [fold.sources for folds in self._folds.values() for fold in folds]
        if self.images.data:
            return find_cases(self.images.data, self.images.release or stored[0].release)
        for sources in stored:
            if sources.data and Path(sources.data).exists():
                return find_cases(sources.data, self.images.release or sources.release)
        return []
