"""What `brats-jax predict` does: finds the cases, and predicts, prepares or submits them."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from brats_jax import cli
from brats_jax.data.cases import Case
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.data.layouts.releases import UNSTATED
from brats_jax.data.layouts.single_case import create_single_case
from brats_jax.errors import UserError
from brats_jax.inference.ensemble import Ensemble
from brats_jax.labels import SEQUENCES, Release
from brats_jax.predict.input_release import find_input_release
from brats_jax.predict.outputs import PredictionWriter
from brats_jax.predict.run import predict_cases
from brats_jax.predict.segmentation import get_default_release, resolve_release
from brats_jax.predict.submission import create_submission
from brats_jax.runtime import distributed
from brats_jax.runtime.output_directory import create_scratch_directory

if TYPE_CHECKING:
    from brats_jax.prepare.raw_cases import RawCase

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class CaseSource:
    """The cases to predict.

    Attributes:
      data: A directory or a CSV of cases, or one patient's image path for each sequence.
      release: The name of the label mapping, if the file names leave it open.
      trust_names: Accept sequences that look swapped.
    """

    data: Path | str | Mapping[str, Path]
    release: str | None = None
    trust_names: bool = False


def predict_prepared_scans(
    ensemble: Ensemble,
    source: CaseSource,
    outputs: PredictionWriter | None,
    submission: Path | None = None,
) -> None:
    """Predicts the co-registered scans of `source` into `outputs`, a `submission` zip, or both."""
    if isinstance(source.data, Mapping):
        cases = [_create_single_case(ensemble, source, source.data)]
        _log_label_mapping(cases[0].submission_name, cases[0].release, ensemble)
    else:
        cases = find_cases(
            source.data,
            source.release,
            trust_names=source.trust_names,
            model_release=find_input_release(ensemble),
        )
    cases = _resolve_releases(cases, ensemble)
    case_ids = [case.id for case in cases]
    if outputs:
        cli.require_consistent_processes(ensemble, case_ids, outputs.directory)
        if submission:
            create_submission(ensemble, cases, outputs, submission)
        else:
            predict_cases(ensemble, cases, outputs)
    elif submission:
        cli.require_consistent_processes(ensemble, case_ids, submission.parent)
        with create_scratch_directory(submission) as scratch_directory:
            shared_directory = Path(distributed.broadcast_json(str(scratch_directory)))
            create_submission(
                ensemble, cases, PredictionWriter(shared_directory, labels_only=True), submission
            )
    else:
        raise UserError("outputs and submission are both None. Give one of them, or both.")


def predict_raw_scans(
    ensemble: Ensemble,
    source: CaseSource,
    outputs: PredictionWriter,
    *,
    brain_mask: Path | None = None,
    series: Sequence[str] = (),
    accept: Sequence[str] = (),
    key: Path | None = None,
) -> None:
    """Prepares the raw scans of `source`, and predicts each on its T1ce's grid into `outputs`.

    `brain_mask`, `series`, `accept` and `key` are the values of the flags with those names.
    """
    # These need the prepare extra.
    from brats_jax.predict.raw import PREPARATION_DIRECTORY, predict_raw
    from brats_jax.prepare.dicom.studies import SeriesOverrides
    from brats_jax.prepare.discovery import find_raw_cases, make_single_raw_case
    from brats_jax.prepare.pipeline import PreparationOptions
    from brats_jax.prepare.run import PreparationRequest

    series_overrides = SeriesOverrides(series)
    if isinstance(source.data, Mapping):
        # The T1ce defines the output grid, even for a model that does not read it.
        case = _create_single_case(ensemble, source, source.data, extra_sequences=["t1ce"])
        cases = [
            make_single_raw_case(dataclasses.replace(case, brain_mask=brain_mask), series_overrides)
        ]
        _log_label_mapping(cases[0].id, case.release, ensemble)
    else:
        cases = find_raw_cases(
            source.data, source.release, series_overrides, trust_names=source.trust_names
        )
    cli.require_consistent_processes(ensemble, [case.id for case in cases], outputs.directory)
    request = PreparationRequest(
        outputs.directory / PREPARATION_DIRECTORY, PreparationOptions(), accept, key
    )
    predict_raw(ensemble, _resolve_releases(cases, ensemble), outputs, request)


def _create_single_case(
    ensemble: Ensemble,
    source: CaseSource,
    images: Mapping[str, Path],
    extra_sequences: Sequence[str] = (),
) -> Case:
    """Returns a case of those `images` that `ensemble` reads or `extra_sequences` names."""
    if flagless := [name for name in ensemble.schema.sequences if name not in SEQUENCES]:
        raise UserError(f"This model reads {', '.join(flagless)}, which have no flags. Use --data.")
    try:
        required = ensemble.select_sequences(images)
    except UserError as error:
        raise UserError(f"The case cannot be predicted: {error}.") from error
    if missing_flags := [f"--{name}" for name in required if name not in images]:
        raise UserError(f"This model needs {' and '.join(missing_flags)} as well.")
    used = {name: path for name, path in images.items() if name in (*required, *extra_sequences)}
    default_release = get_default_release(ensemble)
    return create_single_case(used, source.release, default_release, trust_names=source.trust_names)


def _resolve_releases[AnyCase: (Case, RawCase)](
    cases: Sequence[AnyCase], ensemble: Ensemble
) -> list[AnyCase]:
    if any(case.release == UNSTATED for case in cases):
        _log_label_mapping("A case that names no release", get_default_release(ensemble), ensemble)
    return [dataclasses.replace(c, release=resolve_release(c.release, ensemble)) for c in cases]


def _log_label_mapping(subject: str, release: Release, ensemble: Ensemble) -> None:
    values = release.get_value_lookup(ensemble.schema).tolist()
    pairs = sorted(zip(values, ensemble.schema.tissues, strict=True))
    legend = ", ".join(f"{value} {tissue}" for value, tissue in pairs)
    logger.info(f"{subject} gets the numbering of {release.name}: {legend}. --release changes it.")
