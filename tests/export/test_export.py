"""A model in one file. `fixtures/export1.zip` is `fixtures/format1`, and is never regenerated."""

import io
import json
import re
import shutil
import subprocess
import sys
import zipfile

import jax
import numpy as np
import pytest
from support import ROOT, STORED_RUN, command, file_of

from brats_jax import api
from brats_jax.errors import UserError
from brats_jax.models.mode import Mode

EXPORTED = ROOT / "tests/fixtures/export1.zip"
OTHER_RUN = ROOT / "tests/fixtures/format1_unet"


def read_entries(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_zip(path, contents):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    return path


def write_modified_export(path, changes):
    """Returns `path`, a copy of the fixture with `changes` at dotted keys of `model.json`."""
    contents = read_entries(EXPORTED)
    metadata = json.loads(contents["model.json"])
    for key, value in changes.items():
        *sections, name = key.split(".")
        section_values = metadata if key == "format_version" else metadata["members"][0]
        for section in sections:
            section_values = section_values[section]
        section_values[name] = value
    return write_zip(path, contents | {"model.json": json.dumps(metadata)})


def assert_same_result(ensemble, other_ensemble, phantoms):
    first, second = (
        api.segment(e, file_of(phantoms, 0, "t1").parent) for e in (ensemble, other_ensemble)
    )
    assert first.labels.any()
    np.testing.assert_array_equal(first.labels, second.labels)
    np.testing.assert_allclose(first.probabilities["TC"], second.probabilities["TC"], atol=1e-6)
    assert first.postprocess == second.postprocess


def test_format_1_opens_and_unknown_keys_are_ignored(phantoms, tmp_path):
    assert_same_result(api.load(EXPORTED), api.load(STORED_RUN), phantoms)
    later = dict.fromkeys(["new", "record.new", "settings.new", "settings.predict.new"], 1)
    assert api.load(write_modified_export(tmp_path / "later.zip", later)).schema.is_brats


def test_exported_ensemble_predicts_like_its_runs(phantoms, tmp_path):
    runs = f"--run={EXPORTED}", f"--run={OTHER_RUN}", "--weight=1", "--weight=3"
    assert command("export", *runs, f"--output={tmp_path}/both.zip") == 0
    mixed = api.load(tmp_path / "both.zip", STORED_RUN)
    assert [run.weight for run in mixed.members] == [1 / 8, 3 / 8, 1 / 2]
    assert_same_result(mixed, api.load(STORED_RUN, OTHER_RUN, weights=[5, 3]), phantoms)
    card = read_entries(tmp_path / "both.zip")["card.md"].decode()
    for fact in ("release: 2021", "4 for training, 1 for validation", "WT 0.981", "phantoms"):
        assert fact in card


def test_export_names_no_patient_or_path_and_runs_no_code(tmp_path):
    run = shutil.copytree(STORED_RUN, tmp_path / "secret_run")
    code = tmp_path / "secret.py"
    code.write_text("from brats_jax.models.fen_msffn import FenMsffn as Mine")
    config = json.loads((run / "config.json").read_text())
    config["model"]["name"] = f"{code}:Mine"
    config["train"]["init_from"] = "/secret/parent"
    config["tasks"]["main"]["loss"]["dice"]["fn"] = "secret_loss.py:dice"
    config["run"]["releases"] = ["secret_hospital"]
    (run / "config.json").write_text(json.dumps(config))
    output = tmp_path / "model.zip"
    assert command("export", f"--run={run}", f"--model={code}:Mine", f"--output={output}") == 0
    assert not re.search(rb"secret|phantom\d|optimizer|be6c7816532dc9ef", output.read_bytes())
    with pytest.raises(UserError, match=r"--model=FILE\.py:Mine"):
        api.load(output)

    code = tmp_path / "trap.py"
    code.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="cannot make code run"):
        api.load(write_modified_export(output, {"settings.model.name": f"{code}:Mine"}))
    assert not (tmp_path / "ran").exists()


def test_export_replaces_only_an_unmodified_export(tmp_path, capsys):
    path = shutil.copy(EXPORTED, tmp_path / "model.zip")  # From 0.1.0, which kept no manifest.
    for _ in range(2):
        assert command("export", f"--run={STORED_RUN}", f"--output={path}") == 0
    old_path = shutil.copy(EXPORTED, tmp_path / "old.zip")
    for edited in (path, old_path):
        with zipfile.ZipFile(edited, "a") as archive:
            archive.writestr("LICENSE", "text")
    for refused in (path, old_path, write_zip(tmp_path / "download.zip", {"a.nii.gz": "scan"})):
        content = refused.read_bytes()
        assert command("export", f"--run={STORED_RUN}", f"--output={refused}") == 2
        assert "would be replaced" in capsys.readouterr().err
        assert refused.read_bytes() == content


def test_evaluation_cannot_check_an_export_for_leakage(phantoms, tmp_path, capsys):
    case = file_of(phantoms, 0, "t1").parent
    flags = "evaluate", f"--run={EXPORTED}", f"--data={case}", f"--output={tmp_path}"
    assert command(*flags, f"--run={STORED_RUN}", "--held_out") == 2
    assert "names none" in capsys.readouterr().err
    assert command(*flags) == 0
    assert "could not be checked" in (tmp_path / "summary.json").read_text()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("format_version", 4, "Upgrade"),
        ("weight", -1, "weight must be"),
        ("scheme.tissues", ["background"], "not in scheme.tissues"),
        ("settings.model.width", 8, "do not fit its model"),
        ("settings.model.width", 10**9, "too large"),
        ("settings.model.levels", 1000, "too large"),
        ("settings.predict.tile", [1024, 1024, 1024], "too large"),
        ("settings.predict.overlap", 0.9999, "each voxel"),
        ("settings.data.spacing", 1e-4, "data.spacing must be"),
        ("settings.model.heads", 3, "not an option"),
        ("settings.tasks", 3, "corrupt"),
    ],
)
def test_invalid_settings_are_refused(key, value, message, tmp_path):
    with pytest.raises(UserError, match=message):
        api.load(write_modified_export(tmp_path / "model.zip", {key: value}))


def encode_npy(descr, shape, data=b""):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, dict(descr=descr, fortran_order=False, shape=shape))
    return file.getvalue() + data


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_npy("<f4", (10**6, 10**6)), "corrupt"),
        (encode_npy("|O", (1,)), "must be a numeric array"),
        (encode_npy("<f4", (1,), np.float32("nan").tobytes()), "NaN"),
        (bytes(10**7), "too large"),
    ],
    ids=["shape", "pickle", "nan", "bomb"],
)
def test_invalid_arrays_are_refused(content, message, tmp_path):
    contents = read_entries(EXPORTED)
    with pytest.raises(UserError, match=message):
        api.load(write_zip(tmp_path / "model.zip", contents | {max(contents): content}))


def test_corrupt_file_is_refused(tmp_path):
    valid, path = EXPORTED.read_bytes(), tmp_path / "model.zip"
    offset = valid.rindex(b"NUMPY") + 130
    for content in (
        b"",
        valid[:-100],
        valid[:offset] + bytes([valid[offset] ^ 1]) + valid[offset + 1 :],
    ):
        path.write_bytes(content)
        with pytest.raises(UserError, match="corrupt"):
            api.load(path)


def test_stablehlo_runs_without_the_package(tmp_path):
    assert (
        command("export", f"--run={EXPORTED}", "--stablehlo", f"--output={tmp_path}/model.zip") == 0
    )
    assert not re.search(rb"\w\.py\b(?!:)|site-packages", (tmp_path / "model.zip").read_bytes())
    contents = read_entries(tmp_path / "model.zip")
    assert json.loads(contents["model.json"])["jax_version"] == jax.__version__
    assert f"`jax=={jax.__version__}`" in contents["card.md"].decode()
    tiles = np.random.default_rng(0).normal(size=(3, 1, 48, 48, 4)).astype(np.float32)
    np.save(tmp_path / "tiles.npy", tiles)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/handover.md").read_text(), re.S)
    script = [
        "import sys; sys.modules['brats_jax'] = sys.modules['flax'] = None",
        example,
        "assert network.platforms == ('cpu', 'cuda', 'tpu')",
        "np.save('result.npy', probabilities)",
    ]
    subprocess.run([sys.executable, "-c", "\n".join(script)], cwd=tmp_path, check=True)

    ensemble = api.load(STORED_RUN)
    apply = jax.jit(ensemble.networks[0].model.apply)
    expected = jax.nn.softmax(apply(ensemble.members[0].load_variables(), tiles, Mode())["main"])
    np.testing.assert_allclose(np.load(tmp_path / "result.npy"), expected, atol=1e-4)
