"""No run directory holds a patient's name."""

import json
import unicodedata

import pytest
from support import TINY_SLICES, command, file_of

from brats_jax.data.cases import infer_tumour_type
from brats_jax.data.phantoms import is_phantom
from brats_jax.data.pseudonyms import hash_patient, pseudonymise_case_id
from brats_jax.labels import SEQUENCES

NAMES = ["Jane Doe", "Иванов_Пётр", "山田^太郎", "Łukasz Żak", "김민준"]


@pytest.mark.parametrize(
    "case_id", [*NAMES, "Li", "JD1", "M\udcfcller", "sub-doe", "19570312", "BraTS2021_00001_Doe"]
)
def test_an_id_that_can_identify_a_person_becomes_a_digest(case_id):
    pseudonym = pseudonymise_case_id(case_id)
    assert pseudonym.partition("~")[0] in ("case", "BraTS2021_00001")
    assert pseudonym not in (case_id, pseudonymise_case_id(f"{case_id}x"))
    assert pseudonymise_case_id(pseudonym) == pseudonym


@pytest.mark.parametrize(
    "case_id",
    [
        "BraTS2021_00495",
        "Brats18_CBICA_AAB_1",
        "Brats18_TCIA01_131_1",
        "Brats18_2013_20_1",
        "BraTS20_Training_001",
        "BraTS-MEN-RT-0002-1",
        "BraTS-GLI-00008-001",
        "UCSF-PDGM-0004",
        "BRATS_001",
        "case_12",
    ],
)
def test_public_ids_and_serial_numbers_are_kept(case_id):
    assert pseudonymise_case_id(case_id) == case_id


def test_a_pseudonym_keeps_the_tumour_type_and_the_phantom_mark():
    assert infer_tumour_type(pseudonymise_case_id("Doe_BraTS-MET-00001-000")) == "metastasis"
    assert is_phantom(pseudonymise_case_id("Doe_BraTS2021_phantom01"))


def test_a_patient_has_one_digest_in_every_spelling():
    spellings = ["José Roe", unicodedata.normalize("NFD", "JOSÉ  ROE"), "jos\udce9\u00a0roe"]
    (digest,) = set(map(hash_patient, spellings))
    assert hash_patient(digest) == digest != hash_patient("Jose Roe")
    assert hash_patient("BraTS-GLI-00008-000") == hash_patient("brats-gli-00008")


@pytest.mark.slow
def test_names_reach_no_file_and_no_message(phantoms, tmp_path, capsys):
    rows = [f"case,Patient name,{','.join(SEQUENCES)},seg"]
    for index, name in enumerate(NAMES):
        paths = [str(file_of(phantoms, index, suffix)) for suffix in (*SEQUENCES, "seg")]
        rows.append(",".join([f"{name} {index}", name, *paths]))
    (tmp_path / "cases.csv").write_text("\n".join(rows), "utf-8")
    arguments = "train", *TINY_SLICES, f"--data={tmp_path}/cases.csv", "--release=2021"
    arguments += ("--config.train.steps=2",)
    parent, child = tmp_path / "runs/parent", tmp_path / "runs/child"
    assert command(*arguments, f"--workdir={parent}") == 0
    assert command(*arguments, f"--workdir={child}", f"--config.train.init_from={parent}") == 0
    assert len(json.loads((child / "inherited.json").read_text())) == 4

    files = [path for path in (tmp_path / "runs").rglob("*") if path.is_file()]
    texts = [*capsys.readouterr(), *(path.read_text("utf-8", "replace") for path in files)]
    for name in NAMES:
        forms = name.lower(), json.dumps(name)[1:-1].lower(), json.dumps(name.lower())[1:-1]
        assert not any(form in text.lower() for form in forms for text in texts), name
