"""Reading `cases.csv` and `summary.json`, as written and as users save them again."""

import json
import re

import numpy as np
import pytest
from support import command, save

from brats_jax.errors import UserError
from brats_jax.evaluate import results
from brats_jax.scoring.metrics import COUNTS, METRICS

CASE_IDS = ["'quoted", "007", "=formula"]


@pytest.fixture
def scores_path(tmp_path):
    rows = [
        {"case": case_id, "region": region, "rules": "2023 GLI", "caveats": ["one", "two"]}
        | dict.fromkeys(METRICS, 0.75)
        | dict.fromkeys(COUNTS, 2)
        | {"hd95": 12.5}
        for case_id in CASE_IDS
        for region in ("WT", "ET")
    ]
    results.write_scores(tmp_path, rows)
    patients = dict(zip(CASE_IDS, ["x", "y", "y"], strict=True))
    summary = results.EvaluationSummary(regions={"WT": {}, "ET": {}}, patients=patients)
    results.write_summary(tmp_path, summary)
    return tmp_path / "cases.csv"


def edit_file(path, edit):
    path.write_text(edit(path.read_text("utf-8")), "utf-8")


def reverse_rows(text):
    header, *rows = text.splitlines()
    return "\n".join([header, *reversed(rows)])


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text,
        lambda text: text.replace("one; two", '"one; two"').replace(",", ";").replace(".", ","),
        lambda text: text.replace(",", "\t"),
        lambda text: re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', text),
        lambda text: "\ufeffScores\n\n" + text.replace("case,region,dice", "Case, Region,DICE"),
        lambda text: text + ",,,\n\n",
        lambda text: text.replace("007", "7").replace("'=", "="),
        lambda text: text.replace("WT", "wt").replace("2023 GLI", "2023\xa0gli"),
        reverse_rows,
    ],
)
def test_a_resaved_table_gives_the_same_rows(scores_path, edit):
    edit_file(scores_path, edit)
    rows = results.read_scores(scores_path.parent)
    assert [(row["case"], row["patient"], row["region"]) for row in rows] == [
        (case_id, patient, region)
        for case_id, patient in zip(CASE_IDS, ["'quoted", "007", "007"], strict=True)
        for region in ("WT", "ET")
    ]
    assert {row["rules"] for row in rows} == {"2023 GLI"}
    assert {(row["dice"], row["hd95"], row["lesion_fp"], *row["caveats"]) for row in rows} == {
        (0.75, 12.5, 2, "one", "two")
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("007,ET", "007,WT", "line 5 is a duplicate of line 4"),
        ("007,ET", "7,wt", "line 5 is a duplicate of line 4"),
        ("007,ET", "Total,", "line 5 has no region"),
        *(
            ("007,ET,0.750000", f"007,ET,{text}", f"line 5: dice must be from 0 to 1.*'{text}'")
            for text in ("75", "75%", "-0.1", "nan", "#N/A", "")
        ),
        ("12.500000", "12500000", "line 2: hd95 must be"),
        ("2,2,2,", '2,"1,200",2,', "line 2: lesion_fp must be a count"),
        ("2,2,2,", "2,inf,2,", "line 2: lesion_fp must be a count"),
        ("case,region,dice", "case,region,score", "needs a header row"),
    ],
)
def test_an_invalid_row_is_refused_by_its_line(scores_path, old, new, message):
    edit_file(scores_path, lambda text: text.replace(old, new))
    with pytest.raises(UserError, match=message):
        results.read_scores(scores_path.parent)


@pytest.mark.parametrize(
    ("content", "message"),
    [({"format_version": 99}, "Upgrade"), ({"patients": [1]}, "invalid patients"), (1, "invalid")],
)
def test_a_newer_or_corrupt_summary_is_refused(scores_path, content, message):
    scores_path.with_name("summary.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=message):
        results.read_scores(scores_path.parent)


def test_no_output_holds_a_patients_name_even_from_a_path(tmp_path):
    """Case b has a corrupt image, and case d a corrupt ground truth."""
    patients = {"a": "Müller", "b": "山田太郎", "c": "Müller", "d": "Иванов"}
    labels = np.pad(np.full((4, 4, 4), 2, np.uint8), 4)
    lines = ["case,patient,flair,seg"]
    for case_id, name in patients.items():
        paths = [f"{name}/{name}_{case_id}_{role}.nii.gz" for role in ("flair", "seg")]
        for path in [*paths, f"predictions/{case_id}.nii.gz"]:
            save(tmp_path / path, labels)
        lines.append(",".join([case_id, name, *paths]))
    (tmp_path / "山田太郎/山田太郎_b_flair.nii.gz").write_text("corrupt")
    (tmp_path / "Иванов/Иванов_d_seg.nii.gz").write_text("corrupt")
    (tmp_path / "list.csv").write_text("\n".join(lines), "utf-8")
    flags = f"--predictions={tmp_path}/predictions", f"--data={tmp_path}/list.csv"
    assert command("evaluate", *flags, "--release=2021", f"--output={tmp_path}/out") == 2

    summary = results.read_summary(tmp_path / "out")
    assert summary.patients == {"a": "a", "b": "b", "c": "a", "d": "d"}
    assert [problem[:2] for problem in summary.problems] == ["d:"]
    text = "".join(path.read_text("utf-8") for path in (tmp_path / "out").iterdir()).casefold()
    assert "images could not be read" in text
    assert not any(name.casefold() in text for name in patients.values())
