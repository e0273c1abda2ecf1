"""`lesions.csv`, and scores where the ground truth has ignored voxels."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from report_cases import NAME
from scipy import ndimage
from support import command, read_csv, save

from brats_jax.errors import UserError
from brats_jax.evaluate.details import add_details
from brats_jax.evaluate.results import read_scores
from brats_jax.labels import IGNORE_INDEX, RELEASES
from brats_jax.scoring.rules import get_rules
from brats_jax.scoring.scores import score_labels, score_regions


def draw_labels(seed):
    noise = ndimage.gaussian_filter(
        np.random.default_rng(seed).normal(size=(2, 28, 32, 30)), 1.2, axes=(1, 2, 3)
    )
    return ((noise[0] > 0.24) * (1 + (noise[1] > 0) + (noise[1] > 0.08))).astype(np.uint8)


@pytest.mark.parametrize("year", ["2023", "2024", "2026"])
@pytest.mark.parametrize("release", ["2023-gli", "2023-met"])
def test_the_lesions_are_those_that_the_scores_count(release, year):
    truth, rules = draw_labels(0), get_rules(RELEASES[release], year)
    tissues, totals = RELEASES[release].scheme.tissues, Counter()
    for predicted in (np.maximum(np.roll(truth, 1, 0), draw_labels(1)), None):
        for scores, lesions in score_regions(predicted, truth, tissues, (1, 2, 3), rules).values():
            totals += (counts := Counter(lesion.status for lesion in lesions))
            assert all(counts[s] == scores[f"lesion_{s}"] for s in ("tp", "fp", "fn"))
            if lesions and (year, release) != ("2026", "2023-met"):  # Its means omit small ones.
                mean_dice = np.mean([lesion.dice for lesion in lesions])
                assert mean_dice == pytest.approx(scores["lesion_dice"])
    assert totals.keys() >= {"tp", "fn"}


def test_evaluate_lists_each_lesion(evaluations):
    rows = [row for row in read_csv(evaluations / "a/lesions.csv") if row["region"] == "WT"]
    assert list(rows[0]) == ["case", "region", "volume_mm3", "status", "dice"]
    lesions = [(float(r["volume_mm3"]), r["status"]) for r in rows if r["case"] == f"'{NAME}"]
    assert lesions == [(12 * 14 * 14, "tp"), (64, "fn"), *[(1, "fp")] * 12]
    sizes = [row for row in read_csv(evaluations / "a/lesion_sizes.csv") if row["region"] == "WT"]
    assert [(r["to_mm3"], r["lesion_fp"], r["recall"]) for r in sizes] == [
        ("10", "12", ""),
        ("100", "0", "0.000000"),
        ("10000", "0", "1.000000"),
    ]


def test_a_resaved_table_gives_the_same_lesions_and_a_filtered_one_is_refused(
    evaluations, tmp_path
):
    directory = shutil.copytree(evaluations / "a", tmp_path / "a")
    path, rows = directory / "lesions.csv", read_scores(directory)
    expected, text = add_details(directory, rows), path.read_text("utf-8")
    path.write_text(text.replace(",", ";").replace(".", ",").replace("'=", "=").upper(), "utf-8")
    assert add_details(directory, rows) == expected
    for old, new, message in [
        (",fn,", ",lost,", "status must be"),
        ("\nb,ET", "\nz,ET", "0 lesions of b"),
    ]:
        path.write_text(text.replace(old, new), "utf-8")
        with pytest.raises(UserError, match=message):
            add_details(directory, rows)


@pytest.mark.parametrize("year", ["2023", "2024", "2026"])
def test_no_score_depends_on_an_ignored_voxel(year):
    release, truth = RELEASES["2023-met"], draw_labels(0)
    predicted, is_valid = np.roll(truth, 1, 1), np.ones(truth.shape, bool)
    is_valid[::2] = False
    partial = np.where(is_valid, truth, np.uint8(IGNORE_INDEX))
    first, second = (
        score_labels(labels, partial, release.scheme.tissues, (1, 1, 1), get_rules(release, year))
        for labels in (predicted, np.where(is_valid, predicted, draw_labels(1)))
    )
    np.testing.assert_equal(first, second)
    p, g = predicted[is_valid] > 0, truth[is_valid] > 0
    assert first["WT"]["dice"] == pytest.approx(2 * (p & g).sum() / (p.sum() + g.sum()))
    assert first["WT"]["specificity"] == pytest.approx((~p & ~g).sum() / (~g).sum())


def test_partly_labelled_cases_are_marked_and_unlabelled_ones_have_no_rows(tmp_path):
    mask = np.pad(np.ones((4, 4, 4), np.uint8), 4)
    partial = mask.copy()
    partial[6:] = 2
    for name, truth in {"full": mask, "partial": partial, "none": np.full_like(mask, 2)}.items():
        save(tmp_path / f"data/imagesTr/{name}_0000.nii.gz", np.arange(12.0**3).reshape(mask.shape))
        save(tmp_path / f"data/labelsTr/{name}.nii.gz", truth)
        save(tmp_path / f"predictions/{name}.nii.gz", mask)
    labels = {"background": 0, "lesion": 1, "ignore": 2}
    description = {"channel_names": {"0": "ADC"}, "labels": labels}
    (tmp_path / "data/dataset.json").write_text(json.dumps(description))
    flags = f"--predictions={tmp_path}/predictions", f"--data={tmp_path}/data"
    assert command("evaluate", *flags, f"--output={tmp_path}/out") == 0
    rows = read_csv(tmp_path / "out/cases.csv")
    assert [(row["case"], row["dice"], row["caveats"]) for row in rows] == [
        ("full", "1.000000", ""),
        ("partial", "1.000000", "partly labelled"),
    ]
    report = (tmp_path / "out/report.html").read_text("utf-8")
    assert "only ignored voxels, and so no scores: none" in report
    assert "Neither mask is drawn" in report
