"""Which changes make a finished trial run again. The child processes are mocked."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
from support import file_of, save, voxels

from brats_jax.config import load_settings
from brats_jax.config.plugins import load_object
from brats_jax.config.schema import dump_section
from brats_jax.config.studies import Arm, Study
from brats_jax.errors import UserError
from brats_jax.runs import checkpoints
from brats_jax.runs.code import hash_plugin_code
from brats_jax.runtime.storage import write_json
from brats_jax.runtime.subprocesses import Worker
from brats_jax.study import run as study_run
from brats_jax.study.grid import plan_trials
from brats_jax.train.launch import DataSources

STUDY = Study({"a": Arm("fen_msffn")}, seeds=(0, 1))
COLUMNS = "flair", "t1", "t1ce", "t2", "seg"


def write_table(path, data, columns=COLUMNS, patients="pqrs", case_ids="abcd"):
    rows = [
        [case_id, f"name_{patient}", *(str(file_of(data, index, name)) for name in COLUMNS)]
        for index, (case_id, patient) in enumerate(zip(case_ids, patients, strict=True))
    ]
    path.write_text("\n".join(map(",".join, [["case", "patient", *columns], *rows])))
    return path


def plan(data, overrides=None, release="2021", val_data=None):
    sources = DataSources(str(data), val_data and str(val_data), release)
    return plan_trials(STUDY, "demo", overrides or {}, sources, data.parent / "study")


@pytest.fixture
def child_calls(monkeypatch):
    """Records each child process as "command trial_directory"."""
    calls = []

    def run_command(worker, name, flags, log_path):
        calls.append(f"{name} {log_path.parent.name}")
        if name == "train":
            config_path = dict(flag.partition("=")[::2] for flag in flags)["--config"]
            shutil.copy(config_path, log_path.with_name("config.json"))
            log_path.with_name("metrics.jsonl").touch()
        else:
            write_json(log_path.parent / "evaluation/summary.json", {})

    monkeypatch.setattr(Worker, "run_command", run_command)
    monkeypatch.setattr(study_run, "compare_methods", lambda *_: "")
    return calls


@pytest.mark.parametrize(
    "edit",
    [{"columns": ("flair", "t1ce", "t1", "t2", "seg")}, {"patients": "ppqr"}, {"case_ids": "abce"}],
)
def test_table_edit_changes_identity(edit, phantoms, tmp_path):
    table = write_table(tmp_path / "cases.csv", phantoms)
    before = plan(table)[0].identity
    assert plan(write_table(table, phantoms))[0].identity == before
    assert plan(write_table(table, phantoms, **edit))[0].identity != before


def test_config_changes_identity(own_phantoms):
    changes = [{}, {"optimizer.b2": 0.5}, {"tasks.main.loss": "focal"}, {"predict.flips": (1,)}]
    identities = [trial.identity for change in changes for trial in plan(own_phantoms, change)]
    assert len(set(identities)) == 8


def test_test_set_and_label_mapping_change_identity(phantoms, tmp_path):
    table = write_table(tmp_path / "cases.csv", phantoms)
    test_case = file_of(phantoms, 4, "seg").parent
    trials = [plan(table), plan(table, release="2023-gli"), plan(table, val_data=test_case)]
    assert len({trial.identity for trial, _ in trials}) == 3


def test_identity_follows_file_content_and_not_path_or_time(own_phantoms, tmp_path):
    path = file_of(own_phantoms, 0, "seg")
    labels = voxels(path)
    path.unlink()
    path = save(path.with_suffix(""), labels)  # Uncompressed, so an edit keeps the size.
    before, stat = plan(own_phantoms)[0].identity, path.stat()
    copy = shutil.copytree(own_phantoms, tmp_path / "copy", copy_function=shutil.copyfile)
    assert plan(copy)[0].identity == before

    save(path, 0 * labels)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert path.stat().st_size == stat.st_size
    assert plan(own_phantoms)[0].identity != before


def test_code_digest_covers_used_definitions_and_sibling_modules(tmp_path):
    def get_digest(source):
        (tmp_path / "mine.py").write_text(source)
        settings = load_settings("fen_msffn", {"tasks.main.loss": f"{tmp_path}/mine.py:f"})
        return hash_plugin_code(settings.plugin_references)

    source = "K = 1\ndef helper(v): return K\ndef f(v): return helper(v)\n"
    assert get_digest(source) == get_digest(source + "# A comment.\ndef other(v): return 2")
    assert get_digest(source) != get_digest(source.replace("K = 1", "K = 2"))

    source = "from sibling import K\ndef f(v): return K"
    before = get_digest(source)
    (tmp_path / "sibling.py").write_text("K = 3")
    assert get_digest(source) != before
    assert load_object(f"{tmp_path}/mine.py:f")(None) == 3


def test_code_edit_during_training_is_noticed(child_calls, own_phantoms, tmp_path, monkeypatch):
    run_command, loss_path = Worker.run_command, tmp_path / "mine.py"

    def edit_and_run(*arguments):
        loss_path.write_text("def f(v): return 2")
        return run_command(*arguments)

    monkeypatch.setattr(Worker, "run_command", edit_and_run)
    overrides = {"tasks.main.loss": f"{loss_path}:f"}
    loss_path.write_text("def f(v): return 1")
    study_run.run_study(STUDY, plan(own_phantoms, overrides), index=0)
    assert not plan(own_phantoms, overrides)[0].is_done
    loss_path.write_text("def f(v): return 1")
    assert plan(own_phantoms, overrides)[0].is_done


def test_changed_initial_weights_are_refused(child_calls, own_phantoms, tmp_path, monkeypatch):
    best_info = {"checksum": 1}
    monkeypatch.setattr(checkpoints, "read_best_info", lambda _: best_info)
    overrides = {"train.init_from": str(tmp_path / "pretrained")}
    study_run.run_study(STUDY, plan(own_phantoms, overrides))
    assert plan(own_phantoms, overrides)[0].is_done
    best_info["checksum"] = 2
    with pytest.raises(UserError, match="have changed since it started"):
        study_run.run_study(STUDY, plan(own_phantoms, overrides))
    best_info.clear()  # The pretrained run was deleted.
    assert plan(own_phantoms, overrides)[0].is_done


def write_legacy_trial(trial, table):
    """Writes the files of a finished trial, with the identity of release 0.1.0."""

    def hash_json(value):
        return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]

    rows = [line.split(",") for line in table.read_text().splitlines()[1:]]
    stats = [Path(path).stat() for row in rows for path in row[2:]]
    data_digest = hash_json([(stat.st_size, stat.st_mtime_ns) for stat in stats])
    config = json.loads(json.dumps(dump_section(trial.settings), sort_keys=True))
    identity = hash_json([[(config, {})], [str(table), None, "2021"], data_digest])
    entries = [{"id": row[0], "patient": row[1]} for row in rows]
    write_json(trial.directory / "config.json", {"format_version": 2, **config})
    write_json(trial.directory / "split.json", {"train": entries[1:], "validation": entries[:1]})
    write_json(trial.directory / "evaluation/summary.json", {})
    write_json(trial.directory / "done.json", identity)
    (trial.directory / "checkpoints/200").mkdir(parents=True)


@pytest.mark.parametrize(
    ("legacy_count", "expected_calls"),
    [(2, []), (1, ["train seed1", "evaluate seed1", "evaluate seed0"])],
)
def test_legacy_trial_is_not_retrained(
    legacy_count, expected_calls, child_calls, phantoms, tmp_path
):
    table = write_table(tmp_path / "cases.csv", phantoms)
    for trial in plan(table)[:legacy_count]:
        write_legacy_trial(trial, table)
    for _ in range(2):
        study_run.run_study(STUDY, plan(table))
        assert child_calls == expected_calls
    description = json.loads((tmp_path / "study/study.json").read_text())
    assert description["cells"]["a"] == [
        {name: json.loads((tmp_path / "study" / name / "done.json").read_text())}
        for name in ("a/seed0", "a/seed1")
    ]


@pytest.mark.parametrize(
    ("edit", "seconds_after_training"),
    [({"columns": ("flair", "t1ce", "t1", "t2", "seg")}, 1), ({"patients": "ppqr"}, -1)],
)
def test_table_edit_invalidates_legacy_trial(edit, seconds_after_training, phantoms, tmp_path):
    table = write_table(tmp_path / "cases.csv", phantoms)
    write_legacy_trial(trial := plan(table)[0], table)
    assert plan(table)[0].is_done
    mtime = (trial.directory / "split.json").stat().st_mtime + seconds_after_training
    os.utime(write_table(table, phantoms, **edit), (mtime, mtime))
    assert not plan(table)[0].is_done
