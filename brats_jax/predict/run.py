"""Predicts many cases into a directory, overlapping reading, the networks and writing."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from brats_jax.data.cases import Case
from brats_jax.data.grids import find_bounding_box
from brats_jax.data.parallel import CaseError, map_cases
from brats_jax.errors import StopRequestedError, make_list_error
from brats_jax.predict.outputs import VOLUME_TABLE_NAME, PredictionWriter, measure_agreement
from brats_jax.predict.segmentation import CaseInput, SegmentedCase, read_case_input, segment_case
from brats_jax.runtime import distributed, signals, threads

if TYPE_CHECKING:
    from brats_jax.inference.ensemble import Ensemble
    from brats_jax.inference.prediction import Prediction

logger = logging.getLogger(__name__)

VolumeRow = dict[str, Any]


def read_inputs(
    cases: Sequence[Case], ensemble: Ensemble, errors: list[str], *, with_ground_truth: bool
) -> Iterator[CaseInput]:
    """Yields this process's shard of `cases`, prefetched for `ensemble`.

    A case that cannot be read is skipped, and its messages are appended to `errors`.
    """

    def read_case(case: Case) -> CaseInput:
        return read_case_input(case, ensemble, with_ground_truth=with_ground_truth)

    for _, result in map_cases(read_case, distributed.get_shard(cases), "Predicting"):
        if isinstance(result, CaseError):
            errors += result.lines
        else:
            yield result


def map_predictions[T](
    ensemble: Ensemble,
    inputs: Iterable[CaseInput],
    finish: Callable[[CaseInput, Prediction], T],
    *,
    each_member: bool = False,
) -> Iterator[T]:
    """Yields `finish(input, prediction)` for each of `inputs`, in order.

    This thread queues `ensemble` on the device, while `finish` runs in worker threads.
    """
    queued = ((item, ensemble(item.volumes, each_member=each_member)) for item in inputs)
    return threads.prefetch_map(lambda pair: finish(*pair), queued)


def save_prediction(
    ensemble: Ensemble, outputs: PredictionWriter, case_input: CaseInput, prediction: Prediction
) -> SegmentedCase:
    """Writes the segmentation that `prediction` gives `case_input` to `outputs`, and returns it."""
    result = segment_case(ensemble, case_input, prediction)
    outputs.write_case(result)
    return result


def predict_cases(ensemble: Ensemble, cases: Sequence[Case], outputs: PredictionWriter) -> None:
    """Writes the predictions of `ensemble` for `cases`, and their volumes, to `outputs`.

    Raises:
      UserError: After all other cases are written, if some could not be predicted.
      StopRequestedError: After the started cases are written, if a signal asked to stop.
    """

    def finish_case(case_input: CaseInput, prediction: Prediction) -> VolumeRow:
        return _measure_volumes(
            ensemble, save_prediction(ensemble, outputs, case_input, prediction)
        )

    outputs.claim_paths(cases, ensemble.schema)
    if distributed.is_primary():
        outputs.update_volume_table(cases, [])
    outputs.mark_stale(cases, ensemble.schema)
    errors: list[str] = []
    with signals.handle_stop_signals() as stop_request:
        inputs = read_inputs(cases, ensemble, errors, with_ground_truth=False)
        inputs = itertools.takewhile(lambda _: not stop_request.is_set(), inputs)
        rows = distributed.gather_json(list(map_predictions(ensemble, inputs, finish_case)))
        if rows and distributed.is_primary():
            outputs.update_volume_table(cases, rows)
    errors = distributed.gather_json(errors)
    _log_summary(ensemble, rows)
    if rows and not outputs.labels_only:
        logger.info(
            f"Wrote {len(rows)} predictions to {outputs.directory}; {VOLUME_TABLE_NAME} lists them."
        )
    if stale_paths := outputs.list_stale_paths(cases, ensemble.schema):
        logger.warning(
            f"{len(stale_paths)} earlier files were not replaced, and now end in .stale: "
            f"{stale_paths[0]}"
        )
    if any(distributed.gather_json([stop_request.is_set()])) and len(rows) < len(cases):
        raise StopRequestedError(f"Stopped after {len(rows)} of {len(cases)} cases.")
    if errors:
        raise make_list_error(
            f"{len(cases) - len(rows)} of {len(cases)} cases were not predicted:", errors
        )


def _measure_volumes(ensemble: Ensemble, result: SegmentedCase) -> VolumeRow:
    """Returns the row of `volumes.csv` for `result`."""
    cropped = result.labels[find_bounding_box(result.labels > 0)]
    volumes_ml = ensemble.schema.compute_volumes_ml(cropped, result.transform.grid.spacing)
    return {
        "case": result.case.id,
        **{f"{region}_ml": volume for region, volume in volumes_ml.items()},
        "missing": " ".join(s for s in ensemble.schema.sequences if s not in result.case.images),
        "unreliable": " ".join(result.unreliable_regions),
        "postprocess": result.postprocessing,
        "removed_components": result.removed_components,
        "changed_ml": result.changed_ml,
        "model": " + ".join(ensemble.names),
        **measure_agreement(result),
    }


def _log_summary(ensemble: Ensemble, rows: Sequence[VolumeRow]) -> None:
    """Logs the cases with a missing sequence, and what post-processing changed."""
    for row in rows:
        if row["missing"]:
            warning = f" Unreliable: {row['unreliable']}." if row["unreliable"] else ""
            logger.warning(f"{row['case']} was predicted without its {row['missing']}.{warning}")
    requested = {
        ensemble.postprocessing,
        *(m.settings.predict.postprocess for m in ensemble.members),
    }
    for method in dict.fromkeys(row["postprocess"] for row in rows):
        group = [row for row in rows if row["postprocess"] == method]
        if method != "none":
            removed_count = sum(row["removed_components"] for row in group)
            changed_ml = sum(row["changed_ml"] for row in group)
            logger.info(
                f"Post-processing ({method}) removed {removed_count} components from {len(group)} "
                f"cases, and changed {changed_ml:.3f} ml."
            )
        elif "none" in requested:
            logger.info(f"{len(group)} cases were not post-processed.")
        else:
            logger.info(
                f"{len(group)} cases were not post-processed, as the model has no rule for their "
                "kind of tumour. --postprocess=unsure would remove small low-confidence components."
            )
