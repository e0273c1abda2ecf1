"""One person is one patient, and two people are two."""

import dataclasses
import unicodedata

import pytest

from brats_jax.data.cases import is_unique_patient_id
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.data.leakage import refuse_shared_patients
from brats_jax.errors import UserError

DECOMPOSED = unicodedata.normalize("NFD", "josé")


def read_cases(path, patients, title="patient"):
    rows = [f"{path.stem}{i},{name},{path.stem}{i}.nii" for i, name in enumerate(patients)]
    path.write_text("\n".join([f"case,{title},t1", *rows]), "utf-8")
    return find_cases(path, "2021")


@pytest.mark.parametrize(
    "title", ["Patient No.", "Patient #", "patient_number", "Pat. ID", "MRN", "Subject (coded)"]
)
def test_the_patient_column_by_other_names(title, tmp_path):
    assert [c.patient for c in read_cases(tmp_path / "a.csv", "xx", title)] == ["x", "x"]


def test_the_patient_column_among_others_about_the_patient(tmp_path):
    cases = read_cases(tmp_path / "a.csv", ["Ann,61,x"], "Patient name,Patient age,Patient ID")
    assert cases[0].patient == "x"


@pytest.mark.parametrize(
    ("cells", "patients"),
    [
        (["x", "", "y", "", ""], ["x", "x", "y", "y", "y"]),
        (["", "x"], ["a0", "x"]),
        (["José", DECOMPOSED], ["josé", "josé"]),
        ([DECOMPOSED], [DECOMPOSED]),
        (["Ann Lee", "ann\u00a0 lee"], ["ann lee", "ann lee"]),
        (["007", "7", "7.0", "070"], ["7", "7", "7", "070"]),
    ],
)
def test_cells_that_name_one_patient(cells, patients, tmp_path):
    assert [case.patient for case in read_cases(tmp_path / "a.csv", cells)] == patients


def test_one_cases_files_in_two_unicode_forms(tmp_path):
    for name in ("josé_t1.nii", f"{DECOMPOSED}_t2.nii"):
        (tmp_path / name).touch()
    (case,) = find_cases(tmp_path, "2021")
    assert set(case.images) == {"t1", "t2"}


def test_a_bare_number_is_no_identity():
    bare = ["1", "007", "patient 3", "case_1", "P01", "sub-01", "Pat. No. 4", "12b"]
    names = ["brats-gli-00008", "cbica_atx", "2013_20", "brats2021_00495", "josé", "upenn-gbm-1"]
    assert [name for name in bare + names if is_unique_patient_id(name)] == names


def test_a_patient_in_both_sets_is_refused(tmp_path):
    training = read_cases(tmp_path / "a.csv", ["1", "josé"])
    refuse_shared_patients(training, read_cases(tmp_path / "b.csv", ["1"]))
    renamed = dataclasses.replace(training[0], id="copy", patient="copy")
    for validation in (read_cases(tmp_path / "b.csv", [DECOMPOSED]), training[:1], [renamed]):
        with pytest.raises(UserError, match="in both"):
            refuse_shared_patients(training, validation)
