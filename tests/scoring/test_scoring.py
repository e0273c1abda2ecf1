import json
import shutil

import numpy as np
import pytest
from scipy import ndimage
from support import LPS, command, file_of, read_csv, save, voxels

from brats_jax.api import score
from brats_jax.scoring.metrics import COUNTS, METRICS


def make_mask(*slices, shape=(48, 24, 24)):
    mask = np.zeros(shape, bool)
    for box in slices:
        mask[box] = True
    return mask


CUBE, STRAY = np.s_[4:14, 4:14, 4:14], np.s_[34:37, 4:7, 4:7]


def test_pooled_and_area_weighted_hd95_differ():
    scores = score(make_mask(CUBE, STRAY), make_mask(CUBE))
    assert scores["dice"] == pytest.approx(2000 / 2027)
    assert (scores["hd95"], scores["hd95_area"]) == (0, 21)
    assert (scores["lesion_dice"], scores["lesion_hd95"]) == (0.5, 187)
    assert scores["specificity"] == pytest.approx(1 - 27 / (48 * 24 * 24 - 1000))
    assert scores["nsd"] == pytest.approx((1 + 488 / (488 + 26)) / 2)


@pytest.mark.parametrize("predicted", [False, True])
@pytest.mark.parametrize("true", [False, True])
def test_empty_masks(predicted, true):
    scores = score(
        *(make_mask(*[CUBE] * present, shape=(240, 240, 155)) for present in (predicted, true))
    )
    perfect, missed = [1, 1, 1, 0, 0, 1, 1, 0, 1], [0, 0, 0, 373.1287, 374, 0, 0, 374, 0]
    actual = [scores[metric] for metric in METRICS if metric not in ("specificity", *COUNTS)]
    assert actual == pytest.approx(perfect if predicted == true else missed, abs=1e-4)


def test_lesion_rules_follow_the_release():
    small, nearby = np.s_[30:33, 4:7, 4:7], np.s_[18:22, 4:8, 4:8]
    # A missed lesion of 27 voxels counts only for metastases.
    assert score(make_mask(CUBE), make_mask(CUBE, small))["lesion_dice"] == 1
    assert score(make_mask(CUBE), make_mask(CUBE, small), release="2023-met")["lesion_dice"] == 0.5
    # Four voxels apart, three dilations make one lesion, and one dilation leaves two.
    assert score(make_mask(CUBE), make_mask(CUBE, nearby))["lesion_dice"] == pytest.approx(
        2000 / 2064
    )
    assert score(make_mask(CUBE), make_mask(CUBE, nearby), release="2023-men")["lesion_dice"] == 0.5
    assert score(make_mask(), make_mask(CUBE), release="2024-gli")["hd95_area"] == 337


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("seed", range(4))
def test_distances_match_whole_distance_maps(seed):
    rng = np.random.default_rng(seed)
    a, b = (ndimage.gaussian_filter(rng.normal(size=(20, 24, 16)), 2) > 0.08 for _ in range(2))
    spacing = rng.uniform(0.5, 2, 3)
    edges = [mask & ~ndimage.binary_erosion(mask) for mask in (a, b)]
    pooled = [ndimage.distance_transform_edt(~y, spacing)[x] for x, y in (edges, edges[::-1])]
    scores = score(a, b, spacing)
    assert scores["hd95"] == pytest.approx(np.percentile(np.concatenate(pooled), 95))

    import surface_distance

    distances = surface_distance.compute_surface_distances(b, a, spacing)
    assert scores["hd95_area"] == pytest.approx(
        surface_distance.compute_robust_hausdorff(distances, 95)
    )


@pytest.mark.parametrize("name", ["brats2020", "brats2023_met"])
def test_the_organisers_scores_are_matched(name, real_data, tmp_path):
    directory = real_data / "scored" / name
    assert (
        command(
            "evaluate",
            f"--predictions={directory}/predictions",
            f"--data={directory}/truth",
            f"--output={tmp_path}",
        )
        == 0
    )
    for actual, expected_row in zip(
        read_csv(tmp_path / "cases.csv"), read_csv(directory / "expected.csv"), strict=True
    ):
        assert (actual["case"], actual["region"]) == (
            expected_row.pop("case"),
            expected_row.pop("region"),
        )
        assert {k: float(actual[k]) for k in expected_row} == pytest.approx(
            {k: float(v) for k, v in expected_row.items()}, abs=1e-4
        )


def test_missing_and_unusable_predictions_are_named_misses(phantoms, tmp_path, capsys):
    for i in range(3):
        shutil.copy(file_of(phantoms, i, "seg"), tmp_path / f"BraTS2021_phantom0{i}.nii.gz")
    save(
        tmp_path / "BraTS2021_phantom03_pred.nii.gz",
        voxels(file_of(phantoms, 3, "seg")),
        LPS * [2, 1, 1, 1],
    )
    assert (
        command(
            "evaluate",
            f"--predictions={tmp_path}",
            f"--data={phantoms}",
            f"--output={tmp_path}/out",
        )
        == 2
    )
    printed = capsys.readouterr()
    assert "count as misses: BraTS2021_phantom04" in printed.out
    assert "phantom03_pred.nii.gz does not align" in printed.err
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    dice = summary["regions"]["ET"]["dice"]
    assert (dice["mean"], dice["q1"], dice["median"], dice["q3"]) == (0.6, 0, 1, 1)
    assert dice["ci_low"] < 0.6 < dice["ci_high"]


def test_a_ground_truth_never_replaces_a_missing_prediction(own_phantoms, tmp_path):
    shutil.copy(file_of(own_phantoms, 0, "seg"), own_phantoms / "BraTS2021_phantom00.nii.gz")
    assert (
        command(
            "evaluate",
            f"--predictions={own_phantoms}",
            f"--data={own_phantoms}",
            f"--output={tmp_path}",
        )
        == 0
    )
    assert json.loads((tmp_path / "summary.json").read_text())["mean_dice"] == 0.2


COLUMNS_OF_2024 = {
    "Num_TP": "lesion_tp",
    "Num_FP": "lesion_fp",
    "Num_FN": "lesion_fn",
    "LesionWise_Score_Dice": "lesion_dice",
    "LesionWise_Score_HD95": "lesion_hd95",
    "LesionWise_Score_NSD @ 1.0": "lesion_nsd",
    "LesionWise_Score_NSD @ 0.5": "leaderboard_lesion_nsd_05",
    "Sensitivity": "leaderboard_sensitivity",
    "Specificity": "leaderboard_specificity",
    "Legacy_Dice": "leaderboard_dice",
    "Legacy_HD95": "leaderboard_hd95",
    "Legacy NSD @ 1.0": "leaderboard_nsd",
    "Legacy NSD @ 0.5": "leaderboard_nsd_05",
}
COLUMNS_OF_2026 = {
    "all_instance_tp": "lesion_tp",
    "all_instance_fp": "lesion_fp",
    "all_instance_fn": "lesion_fn",
    "all_instance_f1": "leaderboard_lesion_f1",
    "global_dsc": "leaderboard_dice",
    "global_hd95": "leaderboard_hd95",
    "global_nsd": "leaderboard_nsd",
    "lesionwise_dsc_mean": "leaderboard_lesion_dice",
    "lesionwise_hd95_mean": "leaderboard_lesion_hd95",
    "lesionwise_nsd_mean": "leaderboard_lesion_nsd",
    **{
        f"{size}_instance_{count}": f"leaderboard_{size}_{count}"
        for size in ("large", "small")
        for count in ("tp", "fn", "f1")
    },
}
SYNTHETIC = {"GLI": "2024-gli", "MET": "2025-met", "PED": "2024-ped", "SSA": "2024-ssa"}


@pytest.mark.parametrize(
    ("pairs", "release", "year", "expected"),
    [
        *(
            (f"synthetic/{task}", release, year, f"synthetic/{task}/expected_{code}.csv")
            for task, release in SYNTHETIC.items()
            for year, code in [("2024", "2024"), ("2026", "panoptica")]
        ),
        ("brats2023_met", "2023-met", "2026", "synthetic/real_met_panoptica.csv"),
    ],
)
def test_the_later_organisers_scores_are_matched(
    pairs, release, year, expected, real_data, tmp_path
):
    directory = real_data / "scored" / pairs
    flags = (
        f"--predictions={directory}/predictions",
        f"--data={directory}/truth",
        f"--release={release}",
    )
    assert (
        command("evaluate", *flags, f"--rules={year}", "--pictures=0", f"--output={tmp_path}") == 0
    )
    rows = {(row["case"], row["region"]): row for row in read_csv(tmp_path / "cases.csv")}
    columns = COLUMNS_OF_2024 if year == "2024" else COLUMNS_OF_2026
    reference = {
        (row["case"], row["region"].upper(), columns[row["metric"]]): float(row["value"])
        for row in read_csv(real_data / "scored" / expected)
        if row["metric"] in columns
    }
    assert {key[:2] for key in reference} == set(rows)
    actual = {key: float(rows[key[:2]][key[2]] or "nan") for key in reference}
    assert actual == pytest.approx(reference, abs=1e-4, nan_ok=True)
