"""The `crossval` command."""

import json

import numpy as np
import pytest
from support import TINY_SLICES, command, file_of, read_csv

from brats_jax import api
from brats_jax.runs.metrics import read_metrics


@pytest.mark.slow
def test_crossval_scores_held_out_cases_and_loads_as_an_ensemble(phantoms, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    flags = "--config.data.folds=2", "--config.train.validate_every=0", f"--data={phantoms}"
    assert command("crossval", *TINY_SLICES, *flags, f"--workdir={tmp_path}") == 0
    first, second, pooled = read_csv(tmp_path / "folds.csv")
    assert (first["cases"], second["cases"], pooled["cases"]) == ("3", "2", "5")
    assert "generated phantom" in pooled["caveats"]
    for fold, row in enumerate((first, second)):
        validated = read_metrics(tmp_path / f"fold{fold}")[-1]["validation/lesion_dice"]
        assert not any("data:image" in page.read_text("utf-8") for page in tmp_path.rglob("*.html"))
        assert float(row["lesion-wise Dice"]) >= validated - 1e-3
    summary = json.loads((tmp_path / "evaluation/summary.json").read_text())
    assert summary["mean_dice"] == pytest.approx(float(pooled["mean Dice"]), abs=1e-5)

    stored = {"folds": 2, "specks": {"least_enhancing": 7}}
    (tmp_path / "crossval.json").write_text(json.dumps(stored))
    ensemble, case = api.load(tmp_path), file_of(phantoms, 0, "t1").parent
    assert [
        run.settings.predict.component_filter.min_enhancing_volume_mm3 for run in ensemble.members
    ] == [7, 7]
    both = api.segment(api.load(tmp_path / "fold0", tmp_path / "fold1"), case).probabilities["WT"]
    np.testing.assert_array_equal(api.segment(ensemble, case).probabilities["WT"], both)
