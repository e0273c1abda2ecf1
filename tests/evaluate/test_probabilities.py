"""Calibration and agreement of a stored run, against what `predict` writes."""

import shutil

import numpy as np
import pytest
from sklearn import metrics
from support import STORED_RUN, command, file_of, read_csv, save, voxels

from brats_jax.compare.paired_scores import PairedScores
from brats_jax.evaluate.results import read_summary
from brats_jax.labels import SEQUENCES

pytestmark = pytest.mark.slow
LABEL_VALUES = {"WT": (1, 2, 4), "TC": (1, 4), "NETC": (1,), "SNFH": (2,)}


def test_scores_equal_those_of_the_probability_maps(phantoms, tmp_path):
    data = tmp_path / "data"
    for index in (0, 1):
        directory = file_of(phantoms, index, "seg").parent
        shutil.copytree(directory, data / directory.name)
    save(file_of(data, 1, "t2"), np.zeros((2, 2, 2), np.uint8))  # So that this case is a miss.
    (tmp_path / "mine.py").write_text(
        "def mass(probability, truth): return probability[truth].sum()"
    )
    flags = f"--run={STORED_RUN}", f"--data={data}", "--config.predict.flips=(2,)"
    assert command("predict", *flags, "--probabilities", f"--output={tmp_path}/maps") == 2
    flags += "--rules=2024", f"--metric={tmp_path}/mine.py:mass", "--pictures=0", "--figures"
    assert command("evaluate", *flags, f"--output={tmp_path}/out") == 2

    rows = read_csv(tmp_path / "out/cases.csv")
    scored, missed = ({r["region"]: r for r in rows if r["case"].endswith(i)} for i in "01")
    maps = {r: voxels(next(tmp_path.glob(f"maps/*/*prob_{r}*"))) for r in ("WT", "TC", "ET")}
    maps |= {"NETC": maps["TC"] - maps["ET"], "SNFH": maps["WT"] - maps["TC"]}
    brain = np.any([voxels(file_of(data, 0, name)) for name in SEQUENCES], axis=0)
    for region, values in LABEL_VALUES.items():
        truth, probability = (
            np.isin(voxels(file_of(data, 0, "seg")), values),
            maps[region].clip(0, 1),
        )
        expected = metrics.brier_score_loss(truth[brain], probability[brain])
        assert float(scored[region]["brier"]) == pytest.approx(expected, abs=2e-6)
        assert float(scored[region]["mass"]) == pytest.approx(probability[truth].sum(), rel=1e-4)
    assert [missed["WT"][name] for name in ("brier", "mass", "pairwise_dice")] == [
        "1.000000",
        "0.000000",
        "",
    ]

    (volumes,) = read_csv(tmp_path / "maps/volumes.csv")
    assert volumes["WT_pairwise_dice"] == scored["WT"]["pairwise_dice"]
    agreement = [float(scored[region]["pairwise_dice"]) for region in ("WT", "TC", "ET")]
    assert 0.3 < float(volumes["pairwise_dice"]) == pytest.approx(np.mean(agreement), abs=1e-6)
    assert min(agreement) < 1

    assert not list(tmp_path.glob("out/**/*prob_*"))
    assert (tmp_path / "out/figures/reliability.pdf").exists()
    assert read_summary(tmp_path / "out").model.parameter_count > 0
    (stored_rows,) = PairedScores({"run": [[tmp_path / "out"]]}).rows.values()
    assert stored_rows[0]["histogram"][:, 0].sum() == brain.sum()
