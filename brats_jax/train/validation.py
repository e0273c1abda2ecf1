"""Scores a model on whole validation volumes, in the regions that their releases rank."""

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tqdm import tqdm

from brats_jax.config.settings import Settings
from brats_jax.data.cache import CachedCase
from brats_jax.data.cases import infer_tumour_type
from brats_jax.data.label_mappings import translate_labels
from brats_jax.errors import UserError
from brats_jax.inference import padded_volume, postprocess
from brats_jax.inference.decision_thresholds import (
    MIN_PATIENTS,
    compute_threshold_gains,
    fit_decision_thresholds,
)
from brats_jax.inference.prediction import Prediction
from brats_jax.inference.predictors import Predictor
from brats_jax.labels import IGNORE_INDEX, LabelSchema
from brats_jax.runtime import distributed
from brats_jax.runtime.threads import prefetch_map
from brats_jax.scoring.rules import get_rules
from brats_jax.scoring.scores import score_labels

Row = dict[str, Any]
STORED_METRICS = ("dice", "sensitivity", "ppv", "specificity", "lesion_dice")


def validate(
    predictor: Predictor,
    schema: LabelSchema,
    settings: Settings,
    cases: Sequence[CachedCase],
    is_interrupted: Callable[[], bool],
    *,
    fit_thresholds: bool = False,
) -> dict[str, Any] | None:
    """Scores `predictor` on `cases`, which are sharded over the processes.

    Args:
      schema: The model's label schema.
      settings: Has the voxel size of `cases`, the decision thresholds and the post-processing.
      is_interrupted: Polled before each case.
      fit_thresholds: Also return the decision "thresholds" that `cases` support.

    Returns:
      The content of a best checkpoint's `info.json`: the mean Dice as "score", each case's scores,
      and as "has_specks_in" the tumour types whose lesion-wise Dice post-processing does not
      lower. None if any process was interrupted.
    """
    thresholds, gains = settings.predict.thresholds, []

    def predict_cases() -> Iterator[tuple[CachedCase, Prediction]]:
        shard = distributed.get_shard(cases)
        volumes = prefetch_map(lambda c: padded_volume.load_image(c.image, c.normalisations), shard)
        for case in tqdm(shard, "Validating", unit="case", leave=False, delay=1):
            if is_interrupted():
                return
            volume = next(volumes)
            prediction = Prediction.from_probabilities(
                volume, schema, predictor(volume), thresholds=thresholds
            )
            if fit_thresholds and len(cases) >= MIN_PATIENTS:
                case_gains = compute_threshold_gains(prediction, case.labels, thresholds)
                gains.append((case.patient, case_gains))
            yield case, prediction

    rows_by_case = prefetch_map(lambda pair: _score_case(*pair, settings), predict_cases())
    rows = [row for case_rows in rows_by_case for row in case_rows]
    if any(distributed.gather_json([is_interrupted()])):
        return None
    if not (rows := distributed.gather_json(rows)):
        raise UserError("Every voxel of the validation cases is ignored. Choose other --val_data.")

    def compute_mean(metric: str, **where: str) -> float:
        return statistics.fmean(row[metric] for row in rows if where.items() <= row.items())

    regions, tumours = (dict.fromkeys(row[key] for row in rows) for key in ("region", "tumour"))
    return {
        "score": compute_mean("dice"),
        "dice": {region: compute_mean("dice", region=region) for region in regions},
        "lesion_dice": compute_mean("lesion_dice"),
        "cleaned_lesion_dice": compute_mean("cleaned_lesion_dice"),
        "has_specks_in": [
            tumour
            for tumour in tumours
            if compute_mean("cleaned_lesion_dice", tumour=tumour)
            >= compute_mean("lesion_dice", tumour=tumour)
        ],
        "thresholds": fit_decision_thresholds(distributed.gather_json(gains), schema),
        "cases": rows,
    }


def _score_case(case: CachedCase, prediction: Prediction, settings: Settings) -> list[Row]:
    """Returns a row for each region, with the scores before and after post-processing."""
    release, rules = case.release, get_rules(case.release)
    spacing, thresholds = settings.data.voxel_size, settings.predict.component_filter
    translate = functools.partial(translate_labels, source=prediction.schema, target=release.scheme)
    reference = translate(case.labels)
    if reference.min() == IGNORE_INDEX:
        return []
    raw, postprocessed = (
        score_labels(translate(labels), reference, release.scheme.tissues, spacing, rules)
        for labels in (
            prediction.fetch_labels(),
            postprocess.apply_postprocessing("unsure", prediction, spacing, thresholds).labels,
        )
    )
    return [
        {"case": case.id, "region": region, "tumour": infer_tumour_type(case.id, release.name)}
        | {name: scores[name] for name in STORED_METRICS}
        | {"cleaned_lesion_dice": postprocessed[region]["lesion_dice"]}
        for region, scores in raw.items()
        # Mixing releases can remove a tissue from the schema. Its region would always score 1.
        if set(rules.regions[region].tissues) & set(prediction.schema.tissues)
    ]
