"""CSV files as people save them, and the CSV of cases."""

import pytest
from support import command

from brats_jax.data.formats.tables import read_table
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.errors import UserError

CASES = "case,flair,t1,t1ce,t2,seg\nJosé 1,s/a.nii,s/b.nii,s/c.nii,s/d.nii,s/e.nii\n"


def write_table(directory, content):
    path = directory / "cases.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_rows_keep_their_line_numbers(delimiter, newline, tmp_path):
    text = '\ufeffTitle\n\nCase, Lesion Dice ,\na,"x,\ny"\n,,\nCase, Lesion Dice ,\nb\n"c" ,5",\n,,'
    path = write_table(tmp_path, text.replace(",", delimiter).replace("\n", newline))
    table = read_table(path, ["case", "lesion_dice"])
    assert (table.columns, table.delimiter) == (["case", "lesion_dice"], delimiter)
    assert table.rows == [
        (4, {"case": "a", "lesion_dice": f"x{delimiter}\ny"}),
        (8, {"case": "b", "lesion_dice": ""}),
        (9, {"case": "c", "lesion_dice": '5"'}),
    ]


@pytest.mark.parametrize(
    "notes",
    [
        ['"motion', "ok", "ok"],
        ['"motion'],
        ['"motion', "ok", '"ok"'],
        ['"motion', 'scar of 2"', "ok"],
        ['"', '"', "ok"],
        ['"motion', *["ok"] * 20_000],
        ["x" * 200_000],
    ],
    ids=["never closed", "last row", "later quotes", "inch mark", "ditto", "long tail", "long"],
)
def test_an_unclosed_quote_is_refused_with_its_line(notes, tmp_path):
    rows = [f"c{index},a.nii,{note}" for index, note in enumerate(["ok", *notes])]
    with pytest.raises(UserError, match=r"cases\.csv, line 3 has a quote that is not closed"):
        read_table(write_table(tmp_path, "\n".join(["case,t1,notes", *rows])), ["case", "t1"])


@pytest.mark.parametrize(
    "text",
    [
        CASES,
        "\ufeffMy cohort;;\r\n\r\n" + CASES.replace(",", ";").replace("\n", "\r\n") + ";;;;;\r\n",
        CASES.replace("/", "\\")
        .replace(",", " , ")
        .replace("case", "Case ID")
        .replace("t1ce", "T1-Gd"),
    ],
)
def test_a_table_of_cases_as_spreadsheets_save_it(text, tmp_path):
    (case,) = find_cases(write_table(tmp_path, text), "2021")
    assert case.id == "José 1"
    assert (case.images["t1ce"].path, case.ground_truth) == (
        tmp_path / "s/c.nii",
        tmp_path / "s/e.nii",
    )


@pytest.mark.parametrize("cell", ["", "NA", "n/a", "-", "None"])
def test_a_missing_value_is_no_path(cell, tmp_path):
    (case,) = find_cases(write_table(tmp_path, CASES.replace("s/e.nii", cell)), "2021")
    assert case.ground_truth is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CASES.encode("cp1252"), "CSV UTF-8"),
        ("a,b\n1,2\n", "header row"),
        (CASES.replace("José", "../x"), "line 2 needs a case id"),
        (CASES.replace("t2,", "T1w,"), "line 1 has several columns for t1"),
        (CASES.replace("José", "a,b"), "line 2 has 7 cells"),
        (CASES + "b\n", "line 3 names no image"),
    ],
)
def test_an_invalid_table_is_explained(content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        find_cases(write_table(tmp_path, content), "2021")


@pytest.mark.parametrize(
    "text",
    [
        "case,patient,t1,seg\na,Roe Jane,a.nii,\nb,,b.nii,",
        "case,patient,t1,seg\na,Roe, Jane,a.nii,",
        "case,patient,t1,seg\na,Roe, Jane A.,a.nii,",
        "patient,case,t1,seg\nRoe, Jane,a,a.nii,",
        "patient,case,t1,seg\nRoe, Jane,a,a.nii,b.nii",
        'case,patient,t1\na,"Roe Jane,a.nii\nb,x,b.nii',
    ],
)
def test_no_message_has_a_patients_name(text, tmp_path, capsys):
    assert command("check", f"--data={write_table(tmp_path, text)}", "--release=2021") == 2
    output = "".join(capsys.readouterr()).lower()
    assert "roe" not in output
    assert "jane" not in output
