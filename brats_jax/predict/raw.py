"""Predicts raw cases: prepares them, and resamples the results to each T1ce's own grid."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from brats_jax.data.cases import TRUTH, Case, ImageSource
from brats_jax.data.layouts.releases import UNSTATED
from brats_jax.predict.outputs import PredictionWriter
from brats_jax.predict.run import predict_cases
from brats_jax.prepare.prepared_directory import CaseDirectory
from brats_jax.prepare.raw_cases import RawCase
from brats_jax.prepare.run import PreparationRequest, prepare_cases

if TYPE_CHECKING:
    from brats_jax.inference.ensemble import Ensemble

PREPARATION_DIRECTORY = "preparation"  # A subdirectory of the output.


def predict_raw(
    ensemble: Ensemble,
    cases: Sequence[RawCase],
    outputs: PredictionWriter,
    request: PreparationRequest,
) -> None:
    """Prepares `cases` as `request` says, and writes the predictions of `ensemble` to `outputs`.

    The skull is stripped unless the model was trained with it.
    """
    releases = {case.id: case.release for case in cases}

    def select_inputs(case: RawCase) -> RawCase:
        used = {"t1ce", *ensemble.schema.sequences}
        images = {name: source for name, source in case.images.items() if name in used}
        # Without a release, a case that was prepared for one model is valid for another.
        return dataclasses.replace(case, images=images, ground_truth=None, release=UNSTATED)

    def get_required_sequences(case: RawCase) -> Collection[str]:
        releases[case.id].get_value_lookup(ensemble.schema)  # Refuses other labels before any work.
        return ensemble.select_sequences({*case.images, *case.ambiguities} - {TRUTH})

    def make_prepared_case(case: RawCase, errors: Sequence[str] = ()) -> Case:
        directory = CaseDirectory(request.output_directory / case.id)
        sequences = case.images or ["t1ce"]
        return Case(
            id=case.id,
            patient=case.patient,
            release=releases[case.id],
            images={name: ImageSource(directory.get_volume_path(name)) for name in sequences},
            ground_truth=None,
            problems=tuple(errors),
            trust_names=True,  # Preparation has made that check.
            original=directory.get_original_grid_path(case),
        )

    input_paths = [path for case in cases for path in case.files]
    cases = [select_inputs(case) for case in cases]
    outputs.claim_paths([make_prepared_case(c) for c in cases], ensemble.schema, input_paths)
    keep_skull = any(run.anatomy == "head" for run in ensemble.members)
    options = dataclasses.replace(request.options, keep_skull=keep_skull)
    request = dataclasses.replace(request, options=options)
    outcomes = prepare_cases(cases, request, get_required_sequences)
    errors = {outcome.id: outcome.errors for outcome in outcomes}
    predict_cases(ensemble, [make_prepared_case(case, errors[case.id]) for case in cases], outputs)
