"""A generated study of three arms and three seeds, with every file that `compare` reads."""

import json

import numpy as np
from support import command

from brats_jax.evaluate import details, results
from brats_jax.runtime.storage import write_json
from brats_jax.scoring.calibration import score_calibration
from brats_jax.scoring.metrics import METRICS

GAINS = {"base": 0.0, "better": 0.05, "_same$x$&": 0.0}  # In Dice, by arm.
CASE_COUNT = 160  # More than the rows that a report draws at once.
REGIONS = "WT", "TC", "ET"
DISPLAY_NAMES = {"better": r"Dice + $\lambda_1\,\mathcal{L}_\text{ACE}$ (50%)"}


def write_seeded_study(directory):
    """Also writes its `comparison`, and `dice.npy` with the shape (arm, seed, case, region)."""
    rng, cells, dice = np.random.default_rng(0), {}, {}
    difficulty = rng.uniform(0.5, 0.8, (CASE_COUNT, len(REGIONS)))
    for arm, gain in GAINS.items():
        dice[arm] = (difficulty + gain + rng.normal(0, 0.01, (3, *difficulty.shape))).round(6)
        cells[arm] = [{f"{arm}/seed{seed}": "identity"} for seed in range(3)]
        for seed, scores in enumerate(dice[arm]):
            _write_trial(directory / arm / f"seed{seed}", scores, gain, rng)
    spec = {
        "baseline": "base",
        "primary": "dice",
        "metrics": ["ece"],
        "display_names": DISPLAY_NAMES,
    }
    write_json(directory / "study.json", {"cells": cells, "published": {}, "question": spec})
    np.save(directory / "dice.npy", list(dice.values()))
    assert command("compare", directory, f"--output={directory}/comparison") == 0


def _write_trial(directory, dice, gain, rng):
    probability = rng.random(200, np.float32)
    calibration, histogram = score_calibration(probability, rng.random(200) < probability)
    rows = [
        {"case": f"c{case:03}", "region": REGIONS[region], "rules": "2023 GLI", "caveats": []}
        | dict.fromkeys(METRICS, 0)
        | calibration
        | {"dice": value, "ece": 0.002 - gain / 50, "pairwise_dice": value + rng.uniform(0, 0.1)}
        | {"lesion_tp": 1, "lesions": [(10 ** rng.uniform(1, 4), "tp", value)]}
        | {"histogram": histogram if case < 4 else ()}
        for (case, region), value in np.ndenumerate(dice)
    ]
    evaluation = directory / "evaluation"
    results.write_scores(evaluation, rows)
    details.write_details(evaluation, rows)
    model = results.ModelRecord(1234, 5 * 10**8, (8, 8, 8))
    summary = results.EvaluationSummary(regions={name: {} for name in REGIONS}, model=model)
    results.write_summary(evaluation, summary)
    write_json(directory / "done.json", "identity")
    records = [{"step": step, "loss": 1 / step - gain + rng.random() / 100} for step in (1, 2, 3)]
    (directory / "metrics.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
