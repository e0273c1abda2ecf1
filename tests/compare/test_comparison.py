"""The tables and verdicts of `compare`, on generated evaluations."""

import itertools
import re

import numpy as np
import pytest
from support import command, read_csv

from brats_jax.runtime.storage import write_csv, write_json
from brats_jax.scoring.metrics import METRICS


@pytest.fixture(autouse=True)
def skip_figures(monkeypatch):
    """Drawing them is slow, and test_paper_outputs.py covers it."""
    monkeypatch.setattr("brats_jax.reporting.analyses.write_figure", lambda *arguments: None)


def write_evaluation(directory, dice, prefix="c", trained_on=(), **columns):
    """Without `columns`, as the first release wrote it: nine scores, and no rules or caveats."""
    scores = dict.fromkeys(METRICS if columns else METRICS[:9], 0.5)
    rows = [
        {"case": f"{prefix}{i}", "region": region} | scores | {"dice": float(value)} | columns
        for i, value in enumerate(dice)
        for region in ("WT", "TC", "ET")
    ]
    write_csv(directory / "cases.csv", list(rows[0]), rows)
    write_json(directory / "summary.json", {"in_training_set": trained_on})
    return directory


def write_study(directory, evaluations, published):
    for name in evaluations:
        write_json(directory / name / "done.json", "identity")
    cells = {name: [{name: "identity"}] for name in evaluations}
    write_json(directory / "study.json", {"cells": cells, "published": published})
    return directory


@pytest.mark.parametrize("prefix", ["c", "BraTS2021_phantom0"])
def test_caveats_reach_every_table_in_every_format(prefix, tmp_path, capsys):
    write_evaluation(tmp_path / "old/evaluation", [0.5, 0.6, 0.7], prefix, [f"{prefix}1"])
    write_evaluation(tmp_path / "new/evaluation", [0.4, 0.6, 0.8], prefix, rules="2023 GLI")
    study = write_study(tmp_path, ["old", "new"], {"old": [0.987]})
    assert command("compare", study, f"--output={tmp_path}/out") == 0
    tables = capsys.readouterr().out.split("\n\n")[:2]
    tables += [path.read_text() for path in (tmp_path / "out").glob("[md]*")]
    tables += re.findall("<table>.*?</table>", (tmp_path / "out/report.html").read_text(), re.S)
    assert len(tables) == 10
    for table in tables:
        assert "in training set (1 of 3 cases)" in table
        assert "2023 GLI" in table
        assert ("generated phantom (3 of 3 cases)" in table) == (prefix != "c")
    assert sum("0.987" in table for table in tables) == (5 if prefix == "c" else 0)


def test_compare_refuses_to_mix_rules_and_leaves_no_old_tables(tmp_path, capsys):
    def run_compare(*names, metric="dice"):
        directories = [tmp_path / name for name in names]
        return command("compare", *directories, f"--metric={metric}", f"--output={tmp_path}/out")

    write_evaluation(tmp_path / "unnamed", [0.5, 0.6])
    for rules in ("2023 GLI", "2023 MET", "2024 GLI"):
        write_evaluation(tmp_path / rules, [0.5, 0.6], rules=rules)
    assert run_compare("unnamed", "2023 MET") == 0
    for names in [("unnamed", "2024 GLI"), ("2024 GLI", "unnamed"), ("2023 GLI", "2023 MET")]:
        assert run_compare(*names) == 2
        assert "the same --rules" in capsys.readouterr().err
    assert not any((tmp_path / "out").glob("[!.]*"))
    assert run_compare("unnamed", "2023 GLI", metric="lesion_fp") == 2
    assert "unnamed has no lesion_fp" in capsys.readouterr().err


def test_fewer_false_lesions_are_better_and_regions_may_differ_by_case(tmp_path):
    for name, fp_count in [("few", 0), ("many", 3)]:
        directory = write_evaluation(
            tmp_path / name, [0.5] * 4, rules="2024 GLI", lesion_fp=fp_count
        )
        rows = read_csv(directory / "cases.csv")[:-1]
        write_csv(directory / "cases.csv", list(rows[0]), rows)
    directories = tmp_path / "few", tmp_path / "many"
    assert command("compare", *directories, "--metric=lesion_fp", f"--output={tmp_path}") == 0
    rows = read_csv(tmp_path / "differences.csv")
    assert [(float(r["difference"]), r["verdict"]) for r in rows] == [(3, "few is better")] * 4


def test_compare_gives_its_verdicts_in_every_format(tmp_path, capsys):
    rng = np.random.default_rng(1)
    base = rng.uniform(0.5, 0.8, 20)
    directories = [
        write_evaluation(tmp_path / name, base + gain + rng.normal(0, 0.01, 20))
        for name, gain in [("base", 0), ("same", 0), ("=b_|&%<i>", 0.05)]
    ]
    assert command("compare", *directories, "--baseline=base", f"--output={tmp_path}") == 0
    verdicts = [
        r["verdict"] for r in read_csv(tmp_path / "differences.csv") if r["region"] == "mean"
    ]
    assert verdicts == ["within the noise", "'=b_|&%<i> is better"]
    assert r"=b\_\textbar{}\&\%\textless{}i\textgreater{}" in (tmp_path / "means.tex").read_text()
    assert r"=b\_\|\&%\<i\>" in (tmp_path / "means.md").read_text()
    assert "another seed could reverse it" in capsys.readouterr().out

    assert (
        command(
            "compare",
            directories[0],
            write_evaluation(tmp_path / "few", base[:5]),
            f"--output={tmp_path}",
        )
        == 2
    )
    assert "same cases" in capsys.readouterr().err


def write_seeded_study(directory, gains, seeds, **spec):
    """Its seeds differ by far more than its arms do."""
    rng, cells = np.random.default_rng(0), {}
    difficulty = rng.uniform(0.4, 0.6, 6)
    for arm, gain in gains.items():
        cells[arm] = [{f"{arm}/seed{seed}": "identity"} for seed in seeds[arm]]
        for seed in seeds[arm]:
            dice = difficulty + seed / 10 + gain + rng.uniform(-0.002, 0.002, 6)
            write_evaluation(directory / arm / f"seed{seed}/evaluation", dice)
            write_json(directory / arm / f"seed{seed}/done.json", "identity")
    write_json(directory / "study.json", {"cells": cells, "published": {}, "question": spec})
    return directory


def test_a_study_uses_its_declared_spec_and_pairs_its_seeds(tmp_path, capsys):
    gains = {"base": 0, "worse": -0.006, "same": 0, "reseeded": -0.006}
    seeds = {"base": (0, 1, 2), "worse": (2, 0, 1), "same": (0, 1, 2), "reseeded": (0, 1, 3)}
    spec = {"baseline": "base", "primary": "dice:TC", "metrics": ["lesion_dice"]}
    study = write_seeded_study(tmp_path, gains, seeds, **spec)
    assert command("compare", study, f"--output={tmp_path}/out") == 0
    assert "1 of 3 tested differences" in capsys.readouterr().out
    rows = read_csv(tmp_path / "out/differences.csv")
    assert [(r["method"], r["region"], r["verdict"]) for r in rows[:3]] == [
        ("worse", "TC", "base is better"),
        ("same", "TC", "within the noise"),
        ("reseeded", "TC", "within the noise"),
    ]
    assert rows[0]["better on"] == "0 of 6 patients, 0 of 3 seeds"
    assert float(rows[1]["detectable"]) < 0.02 < 0.5 < float(rows[2]["detectable"])
    assert rows[3]["verdict"] == "exploratory: base may be better"
    assert [row["p (Holm)"] for row in rows[3:]] == [""] * 21
    assert read_csv(tmp_path / "out/means.csv")[0]["lesion_dice"] == "0.500000"

    assert command("compare", study, "--primary=dice:RC", f"--output={tmp_path}/out") == 2
    assert "'RC'" in capsys.readouterr().err


def test_folds_on_one_test_set_do_not_count_as_seeds(tmp_path):
    """Each seed's effect is the same on all folds, and the two seeds disagree."""
    cells = {"a": [], "b": []}
    for arm, seed, fold in itertools.product(cells, (0, 1), range(5)):
        name = f"{arm}/seed{seed}-fold{fold}"
        write_evaluation(tmp_path / name / "evaluation", [0.5 + (arm == "b") * (seed + 1) / 10] * 3)
        write_json(tmp_path / name / "done.json", "identity")
        cells[arm].append({name: "identity"})
    write_json(tmp_path / "study.json", {"cells": cells, "published": {}})
    assert command("compare", tmp_path, "--primary=dice", f"--output={tmp_path}/out") == 0
    first = read_csv(tmp_path / "out/differences.csv")[0]
    assert (first["verdict"], first["better on"]) == (
        "within the noise",
        "3 of 3 patients, 2 of 2 seeds",
    )
    assert float(first["to"]) == pytest.approx(0.15 + 12.706 * 0.05, abs=1e-3)
    means = read_csv(tmp_path / "out/means.csv")[1]
    assert (means["seeds"], means["seed SD"]) == ("2", "0.070711")  # Of 0.6 and 0.7.


def test_intervals_and_verdicts_agree_in_a_table_of_many_tests(tmp_path):
    gains = {f"arm{i}": 0.002 * i**2 for i in range(5)}
    study = write_seeded_study(tmp_path, gains, dict.fromkeys(gains, (0, 1, 2)))
    assert command("compare", study, f"--output={tmp_path}/out") == 0
    rows = read_csv(tmp_path / "out/differences.csv")
    is_significant = [row["verdict"].endswith("is better") for row in rows]
    assert 0 < sum(is_significant) < len(is_significant) == 40
    assert is_significant == [float(row["95% from"]) > 0 for row in rows]
    assert is_significant == [float(row["p (Holm)"]) < 0.05 for row in rows]


def test_an_interval_stays_within_the_range_of_the_metric(tmp_path):
    first = write_evaluation(tmp_path / "a", [0.9, 0.1])
    second = write_evaluation(tmp_path / "b", [0.3, 0.9], rules="2023 GLI", lesion_dice=0.25)
    assert command("compare", first, second, f"--output={tmp_path}/out") == 0
    row = read_csv(tmp_path / "out/differences.csv")[0]
    assert (float(row["95% from"]), float(row["to"]), row["detectable"]) == (-1, 1, "")
    assert [float(r["lesion_dice"]) for r in read_csv(tmp_path / "out/means.csv")] == [0.5, 0.25]


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_patients_of_a_format_1_summary_are_grouped_and_never_written(order, tmp_path, capsys):
    write_evaluation(tmp_path / "a", [0.5, 0.5, 0.5])
    write_evaluation(tmp_path / "b", [0.6, 0.8, 0.4], rules="2023 GLI")
    names = {"c0": "山田 太郎", "c1": "山田 太郎", "c2": "c0"}
    write_json(tmp_path / "a/summary.json", {"patients": names})
    assert command("compare", *(tmp_path / name for name in order), f"--output={tmp_path}/out") == 0
    printed = capsys.readouterr().out
    assert "On 2 patients" in printed
    difference = float(read_csv(tmp_path / "out/differences.csv")[0]["difference"])
    assert abs(difference) == pytest.approx((0.2 - 0.1) / 2)
    texts = [printed, *(path.read_text("utf-8") for path in (tmp_path / "out").iterdir())]
    assert not any("山田" in text for text in texts)


@pytest.mark.parametrize(
    "content", [[], {"cells": 3}, {"cells": {}, "published": {}, "question": 1}]
)
def test_a_corrupt_study_index_is_named(content, tmp_path, capsys):
    write_json(tmp_path / "study.json", content)
    assert command("compare", tmp_path, f"--output={tmp_path}/out") == 2
    assert "study.json has an invalid" in capsys.readouterr().err


def test_a_single_region_gets_the_mark_of_the_primary_test(tmp_path):
    for name, gain in [("a", 0), ("b", 0.1)]:
        directory = write_evaluation(tmp_path / name, np.linspace(0.3, 0.6, 8) * (1 + gain))
        rows = read_csv(directory / "cases.csv")[::3]
        write_csv(directory / "cases.csv", list(rows[0]), rows)
    assert (
        command("compare", tmp_path / "a", tmp_path / "b", "--primary=dice", f"--output={tmp_path}")
        == 0
    )
    table = (tmp_path / "results.tex").read_text()
    assert r"b & \textbf{0.495} $\pm$ 0.115\rlap{$^{***}$} \\" in table
    assert "dagger" not in table
