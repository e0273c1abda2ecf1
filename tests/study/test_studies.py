import json
import time

import filelock
import pytest
from support import SLICES, command, file_of, read_csv, start

from brats_jax.config.loading import get_shipped_directory
from brats_jax.config.studies import Arm, Study, load_study
from brats_jax.errors import UserError
from brats_jax.runs.metrics import is_finished
from brats_jax.study.grid import plan_trials
from brats_jax.train.launch import DataSources


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"primary": "dise"}, "'dice'"),
        ({"primary": "dice:RC"}, "'RC'"),
        ({"primary": ("dice", "ppv")}, "one primary"),
        ({"metrics": ["ppw"]}, "'ppv'"),
        ({"baseline": {"a": "b"}}, "arm 'b'"),
        ({"display_names": {"b": "B"}}, "display_names: 'b'"),
        ({"seeds": (1, 1)}, r"got \(1, 1\)"),
    ],
)
def test_invalid_study_is_refused_before_training(fields, message, phantoms, tmp_path):
    sources = DataSources(str(phantoms))
    with pytest.raises(UserError, match=message):
        plan_trials(Study({"a": Arm("fen_msffn")}, **fields), "demo", {}, sources, tmp_path)


@pytest.mark.parametrize(
    "name", sorted(p.stem for p in get_shipped_directory("experiments").glob("*.py"))
)
def test_shipped_study_plans_its_trials(name, phantoms, tmp_path):
    study, preset = load_study(name, "paper")
    sources = DataSources(*(str(file_of(phantoms, i, "t1").parent) for i in range(2)))
    trials = plan_trials(study, preset, {}, sources, tmp_path)
    assert len({trial.directory for trial in trials}) == len(trials)
    assert {t.method for t in trials} == {*study.arms, *study.ensembles} >= {*study.published}


@pytest.mark.slow
def test_study_continues_after_a_failure_and_skips_finished_trials(
    phantoms, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    tiny = SLICES | {"train.steps": 10}
    (tmp_path / "mine.py").write_text(
        "from brats_jax.config.studies import Arm, Study\n"
        "def get_study(preset):\n"
        f"    arms = {{'broken': Arm('fen_msffn', {tiny | {'tasks.main.loss': 'absent.py:f'}}),\n"
        f"            'a': Arm('fen_msffn', {tiny}),\n"
        f"            'b': Arm('fen_msffn', {tiny | {'train.steps': 20}})}}\n"
        "    return Study(arms, folds=[1], ensembles={'both': ['a', 'b']}, published={'a': [0.9]})"
    )
    argv = (
        "study",
        f"--config={tmp_path}/mine.py:demo",
        f"--data={phantoms}",
        f"--workdir={tmp_path}",
    )
    assert command(*argv, "--cell=1") == 0
    assert command(*argv) == 2
    output = capsys.readouterr()
    assert "a/seed0-fold1: done already" in output.out
    assert "absent.py does not exist" in output.err
    means = read_csv(tmp_path / "comparison/means.csv")
    assert [row["method"] for row in means] == ["a", "b", "both"]
    assert {row["caveats"] for row in means} == {"generated phantom (1 of 1 cases)"}
    assert "published Dice" not in means[0]
    assert json.loads((tmp_path / "b/seed0-fold1/config.json").read_text())["data"]["fold"] == 1

    assert command(*argv, "--list", "--untimed") == 0
    assert capsys.readouterr().out.count("(done)") == 3
    assert command(*argv, "--list", "--untimed", "--config.optimizer.rate=0.5") == 0
    assert "(done)" not in capsys.readouterr().out
    assert command(*argv, "--cell=3", "--config.optimizer.rate=0.5") == 2
    assert not (tmp_path / "comparison/means.csv").exists()
    assert command("compare", tmp_path, f"--output={tmp_path}/stale") == 2


def test_killed_study_ends_its_training_process(phantoms, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from brats_jax.config.studies import Arm, Study\n"
        "def get_study(preset):\n"
        f"    return Study({{'a': Arm('fen_msffn', {SLICES | {'train.steps': 3000}})}})"
    )
    flags = f"--config={tmp_path}/mine.py:demo", f"--data={phantoms}", f"--workdir={tmp_path}"
    run = tmp_path / "a/seed0"
    with start("study", *flags) as study:
        while not (run / "config.json").exists():
            assert study.poll() is None
            time.sleep(0.05)
        study.kill()
    with filelock.FileLock(run / ".lock").acquire(timeout=3):
        assert not is_finished(run, 3000, patience=0)
