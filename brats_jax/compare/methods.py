"""Finds the evaluations of each method, in evaluation directories and in studies."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from brats_jax.compare.spec import ComparisonSpec
from brats_jax.errors import UserError, make_unknown_name_error
from brats_jax.evaluate.custom_metrics import load_metrics
from brats_jax.evaluate.results import has_scores, has_summary, read_summary
from brats_jax.runtime.storage import get_short_names, read_json
from brats_jax.scoring.metrics import CALIBRATION_METRICS

logger = logging.getLogger(__name__)
# A method has a replicate for each seed, and a replicate has an evaluation for each fold.
Methods = Mapping[str, Sequence[Sequence[Path]]]
PublishedScores = Mapping[str, Sequence[Any]]  # By method.


@dataclasses.dataclass(frozen=True)
class _StudyIndex:
    """The keys of `study.json` that a comparison reads."""

    cells: Mapping[str, Sequence[Mapping[str, str]]]  # By arm and replicate: trials' identities.
    published: PublishedScores
    question: ComparisonSpec = dataclasses.field(default_factory=ComparisonSpec)


def is_trial_done(trial_directory: Path, identity: str) -> bool:
    """Returns whether the trial in `trial_directory` was evaluated with the current `identity`."""
    marker = trial_directory / "done.json"
    is_evaluated = has_summary(trial_directory / "evaluation")
    return is_evaluated and marker.exists() and read_json(marker) == identity


def has_current_metrics(trial_directory: Path, spec: ComparisonSpec) -> bool:
    """Returns whether the trial's evaluation has the optional metrics of `spec`, as defined now."""
    custom, calibration = (
        load_metrics(spec.metric_sources),
        {*CALIBRATION_METRICS} & {*spec.all_metrics},
    )
    if not (custom or calibration):
        return True
    summary = read_summary(trial_directory / "evaluation")
    columns = {column for statistics in summary.regions.values() for column in statistics}
    is_current = (summary.custom_metrics.get(metric.name) == metric.record for metric in custom)
    return calibration <= columns and all(is_current)


def find_methods(directories: Sequence[Path]) -> tuple[Methods, PublishedScores]:
    """Returns each method's evaluations in `directories`, and the scores that studies quote."""
    methods: dict[str, Sequence[Sequence[Path]]] = {}
    published: dict[str, Sequence[Any]] = {}
    for directory, name in zip(directories, get_short_names(directories), strict=True):
        if study := _read_study(directory):
            prefix = f"{name}/" if len(directories) > 1 else ""
            published |= {prefix + arm: scores for arm, scores in study.published.items()}
            for arm, replicates in study.cells.items():
                if finished := _find_finished_replicates(directory, arm, replicates):
                    methods[prefix + arm] = finished
        elif has_scores(directory):
            methods[name] = [[directory]]
        else:
            raise UserError(
                f"{directory} is neither the --output of evaluate nor a study's --workdir."
            )
    if not methods or (len(methods) < 2 and not _read_study(directories[0])):
        raise UserError(
            f"There is nothing to compare: {len(methods)} methods have results. Name two "
            "evaluations, or a study with results."
        )
    return methods, published


def resolve_spec(
    directories: Sequence[Path],
    metrics: Sequence[str] = (),
    baseline: str | None = None,
    primary: str | None = None,
    display_names: Sequence[str] = (),
) -> ComparisonSpec:
    """Returns the spec with `metrics`, `baseline`, `primary` and `display_names`, as "NAME=TEXT".

    If `directories` is one study that declared a primary metric, its spec gives the defaults.
    """
    studies = list(map(_read_study, directories))
    study = studies[0] if len(directories) == 1 else None
    defaults = study.question if study and study.question.primary else ComparisonSpec()
    spec = ComparisonSpec(
        metrics or defaults.metrics, baseline or defaults.baseline, primary or defaults.primary
    )
    names, texts = list(spec.all_metrics), {}
    for study, name in zip(studies, get_short_names(directories), strict=True):
        if not study:
            names.append(name)
            continue
        prefix = f"{name}/" if len(directories) > 1 else ""
        names += [prefix + arm for arm in study.cells]
        for key, text in study.question.display_names.items():
            texts[prefix + key if key in study.cells else key] = text
    for flag in display_names:
        if not (matches := [name for name in names if flag.startswith(f"{name}=")]):
            hint = make_unknown_name_error("method or metric", flag.partition("=")[0], names)
            raise UserError(f"--display_name must be NAME=TEXT; got {flag!r}. {hint}")
        name = max(matches, key=len)
        texts[name] = flag.removeprefix(f"{name}=")
    return dataclasses.replace(spec, display_names=texts)


def _read_study(directory: Path) -> _StudyIndex | None:
    if not (path := directory / "study.json").is_file():
        return None
    try:
        return pydantic.TypeAdapter(_StudyIndex).validate_python(read_json(path))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = first["loc"][0] if first["loc"] else "content"
        raise UserError(
            f"{path} has an invalid {key}: {first['msg']}. Run the study again to rewrite it."
        ) from error


def _find_finished_replicates(
    directory: Path, arm: str, replicates: Sequence[Mapping[str, str]]
) -> list[list[Path]]:
    finished = [
        [directory / trial / "evaluation" for trial in trials]
        for trials in replicates
        if all(is_trial_done(directory / trial, identity) for trial, identity in trials.items())
    ]
    if len(finished) < len(replicates):
        logger.info("%s: only %d of %d repeats are finished.", arm, len(finished), len(replicates))
    return finished
