"""Prepares raw cases into an output directory."""

import dataclasses
import json
import logging
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from tqdm import tqdm

from brats_jax.data.cases import TRUTH, normalise_name
from brats_jax.data.formats.tables import read_table
from brats_jax.data.layouts import prepared as prepared_layout
from brats_jax.data.layouts.releases import UNSTATED, create_ambiguous_release_error
from brats_jax.data.pseudonyms import pseudonymise_patient
from brats_jax.errors import UserError, make_list_error, make_unknown_name_error
from brats_jax.labels import RELEASES, SEQUENCES
from brats_jax.prepare import report
from brats_jax.prepare.pipeline import PreparationOptions, prepare_case
from brats_jax.prepare.prepared_directory import CaseDirectory
from brats_jax.prepare.raw_cases import RawCase
from brats_jax.runtime import distributed, threads
from brats_jax.runtime.output_kinds import PREPARATION, PREPARATION_KEY
from brats_jax.runtime.storage import WriteError, write_csv

logger = logging.getLogger(__name__)

KEY_COLUMNS = ("case", "folder", "file")
RequiredSequences = Callable[[RawCase], Collection[str]]


@dataclasses.dataclass(frozen=True)
class PreparationRequest:
    """Where and how to prepare cases."""

    output_directory: Path
    options: PreparationOptions
    accepted_ids: Collection[str] = ()  # Cases to write even if a QC check fails.
    key_path: Path | None = None  # A CSV that lists each case's source directory.


class CaseOutcome(NamedTuple):
    """What happened to one case."""

    id: str
    status: Literal["prepared", "unchanged", "refused"]
    errors: Sequence[str] = ()
    qc_image_hex: str = ""  # Of a refused case. Processes exchange outcomes as JSON.


def prepare_dataset(cases: Sequence[RawCase], request: PreparationRequest) -> None:
    """Prepares all the `cases` that it can, then raises one UserError for the others."""
    if without_release := [
        case for case in cases if case.ground_truth and case.release == UNSTATED
    ]:
        raise create_ambiguous_release_error(without_release[0].id, list(RELEASES))
    outcomes = prepare_cases(cases, request, lambda case: case.release.scheme.sequences)
    if refused := [outcome for outcome in outcomes if outcome.errors]:
        raise make_list_error(
            f"{len(refused)} of {len(cases)} cases were not prepared:",
            [f"{outcome.id}: {error}" for outcome in refused for error in outcome.errors],
        )


def prepare_cases(
    cases: Sequence[RawCase], request: PreparationRequest, get_required_sequences: RequiredSequences
) -> list[CaseOutcome]:
    """Prepares `cases`, writes the report, and returns each case's outcome."""
    case_ids = [case.id for case in cases]
    if unknown_ids := set(request.accepted_ids) - set(case_ids):
        raise make_unknown_name_error("case", min(unknown_ids), case_ids, max_listed=8)
    PREPARATION.claim_paths([request.output_directory / report.REPORT_NAME])
    if request.key_path and distributed.is_primary():
        _write_key(request.key_path, cases)
    id_counts = Counter(map(normalise_name, case_ids))

    def try_prepare(case: RawCase) -> CaseOutcome:
        if id_counts[normalise_name(case.id)] > 1:  # They would share a directory.
            return CaseOutcome(case.id, "refused", ["several cases have this id; rename one"])
        try:
            outcome = _update_case(case, request, get_required_sequences)
        except WriteError:
            raise
        except UserError as error:
            outcome = CaseOutcome(case.id, "refused", [str(error)])
        if not outcome.errors:
            return outcome
        return outcome._replace(errors=[*_describe_corrupt_files(case), *outcome.errors])

    shard = distributed.get_shard(cases)
    results = threads.prefetch_map(try_prepare, shard)
    progress = tqdm(results, "Preparing", len(shard), unit="case", delay=1)
    outcomes = [CaseOutcome(*fields) for fields in distributed.gather_json(list(progress))]
    if distributed.is_primary():
        _report_outcomes(request.output_directory, outcomes)
    return outcomes


def _update_case(
    case: RawCase, request: PreparationRequest, get_required_sequences: RequiredSequences
) -> CaseOutcome:
    directory = CaseDirectory(request.output_directory / case.id)
    patient = pseudonymise_patient(case.patient, case.id)
    identity = {
        "version": _get_version(case),
        **dataclasses.asdict(request.options),
        **prepared_layout.make_record(patient, case.release, trust_names=case.trust_names),
        "contents": case.hash_sources(),
    }
    identity = json.loads(json.dumps(identity))  # As it is read back, with lists for tuples.
    errors = _find_input_errors(case, get_required_sequences)
    if not errors and directory.is_up_to_date(identity):
        directory.remove_hidden_directories()
        return CaseOutcome(case.id, "unchanged")
    directory.mark_stale(case.files)
    if errors:
        return CaseOutcome(case.id, "refused", errors)

    prepared = prepare_case(case, request.options)
    if prepared.failures and not (case.id in request.accepted_ids and prepared.is_usable):
        return CaseOutcome(case.id, "refused", prepared.failures, prepared.qc_image.hex())
    metrics = {**prepared.metrics, "accepted_despite": prepared.failures}
    directory.write_case(case, prepared, identity | {"figures": metrics})
    return CaseOutcome(case.id, "prepared")


def _get_version(case: RawCase) -> int:
    """Returns the version of the readers that `case` needs. A new one prepares it again."""
    return 2 if case.series or any(path.suffix.lower() == ".nrrd" for path in case.files) else 1


def _find_input_errors(case: RawCase, get_required_sequences: RequiredSequences) -> list[str]:
    """Returns the errors that are known before any voxel is read."""
    try:
        required = get_required_sequences(case)
    except UserError as error:
        return [str(error)]
    if unsupported := sorted({*required, *case.images} - {*SEQUENCES}):
        return [f"only {', '.join(SEQUENCES)} can be prepared, and not {', '.join(unsupported)}"]
    errors = list(case.errors)
    if case.ground_truth and TRUTH in case.ambiguities:
        errors.append(case.ambiguities[TRUTH])
    missing = [name for name in required if name not in case.images]
    errors += [case.ambiguities.get(name, f"no {name} was found") for name in missing]
    if missing and case.series_listing:
        value = shlex.quote(f"{case.id}:{','.join(f'{name}=NUMBER' for name in missing)}")
        errors[-1] += "\n    ".join([f"; choose with --series={value}", *case.series_listing])
    return errors


def _describe_corrupt_files(case: RawCase) -> list[str]:
    return [
        f"{series.corrupt_file_count} DICOM files of its {name}, or beside it, are truncated or "
        "unreadable"
        for name, series in case.series.items()
        if series.corrupt_file_count
    ]


def _report_outcomes(directory: Path, outcomes: Sequence[CaseOutcome]) -> None:
    refused = [
        report.RefusedCase(outcome.id, outcome.errors, bytes.fromhex(outcome.qc_image_hex))
        for outcome in outcomes
        if outcome.errors
    ]
    records = report.read_records(directory)
    for case in refused:
        records.pop(case.id, None)
    report.write_preparation_report(directory, records, refused)
    for outcome in outcomes:
        for warning in report.list_warnings(records[outcome.id]) if outcome.id in records else ():
            logger.warning("%s: %s", outcome.id, warning)
    counts = Counter(outcome.status for outcome in outcomes)
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    logger.info("Cases: %s. Look at %s", summary, directory / report.REPORT_NAME)
    if any(case.qc_image for case in refused):
        logger.info("If a refused case is right in its QC image there, --accept=ID keeps it.")


def _write_key(path: Path, cases: Sequence[RawCase]) -> None:
    """Keeps the rows of other cases, which may be the only record of whose they are."""
    PREPARATION_KEY.claim_paths([path])
    rows = {}
    if path.exists() and path.stat().st_size:
        rows = {row.cells["case"]: row.cells for row in read_table(path, KEY_COLUMNS).rows}
    for case in cases:
        file = next(iter(case.files), "")
        rows[case.id] = {"case": case.id, "folder": str(case.directory), "file": str(file)}
    with PREPARATION_KEY.write_file(path) as temporary_path:
        write_csv(temporary_path, KEY_COLUMNS, rows.values())
