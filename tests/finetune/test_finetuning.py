"""The `finetune` command, from the runs and exports of the fixtures."""

import dataclasses
import shutil

import numpy as np
import pytest
from support import ROOT, SMALL, command

from brats_jax.config import load_settings
from brats_jax.data.phantoms import write_phantoms
from brats_jax.finetune import defaults
from brats_jax.finetune.run import finetune_model
from brats_jax.inference.ensemble import Ensemble
from brats_jax.runs.directory import open_run
from brats_jax.runs.metrics import read_metrics
from brats_jax.runtime.storage import read_json, write_json
from brats_jax.train import validation
from brats_jax.train.parents import open_parent
from brats_jax.train.plan import make_plan

FIXTURES = ROOT / "tests" / "fixtures"
RUN, EXPORT = FIXTURES / "format2" / "run", FIXTURES / "format2" / "export.zip"
SHORT = {"train.steps": 2, "augment": {}, "optimizer.name": "adam"}


@pytest.mark.slow
def test_an_export_is_fine_tuned_resumed_and_exported(tmp_path, capfd, monkeypatch):
    write_phantoms(data := tmp_path / "data", 3, SMALL)
    parent, workdir = shutil.copy(EXPORT, tmp_path / "parent.zip"), tmp_path / "run"
    monkeypatch.setattr(validation, "MIN_PATIENTS", 1)
    monkeypatch.setattr(validation, "fit_decision_thresholds", lambda *_: {"ET": 0.1})
    flags = [f"--config.{key}={value}" for key, value in SHORT.items()]
    assert (
        command("finetune", f"--run={parent}", f"--data={data}", f"--workdir={workdir}", *flags)
        == 0
    )
    first, last = read_metrics(workdir)
    assert (first["step"], last["step"]) == (0, 2)
    assert first["validation/dice"] > 0.3  # The weights are the parent's.
    assert (
        f"{first['validation/dice']:.3f}   {last['validation/dice']:.3f}" in capfd.readouterr().out
    )
    assert [len(cases) for cases in open_run(workdir).split.values()] == [2, 1]

    parent.unlink()
    result = finetune_model(parent, data, workdir, overrides=SHORT)
    assert (result.before, result.after) == (first, last)

    assert command("export", f"--run={workdir}", f"--output={tmp_path / 'child.zip'}") == 0
    ensemble = Ensemble([workdir, tmp_path / "child.zip"])
    assert ensemble.thresholds == {"ET": pytest.approx(0.1)}
    parent_count = open_parent(str(EXPORT)).record.training_cases
    assert {member.record.training_cases for member in ensemble.members} == {parent_count + 2}
    evaluation = f"--run={workdir}", f"--data={data}", f"--output={tmp_path / 'scores'}"
    assert command("evaluate", *evaluation, "--held_out") == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config.data.fold=1", "--config.data.folds=2"], "trained on 2 of the validation cases"),
        (["--config.train.init_member=2"], "must be from 1 to 1"),
        (["--config.train.init_from=other"], "--run sets train.init_from"),
        (["--config.train.steps=5", "--minutes=1"], "--minutes must be above 0"),
        (["--config.predict.thresholds.ETT=0.1"], "Did you mean 'ET'"),
        ([f"--workdir={RUN}"], "--workdir is the run to start from"),
        ([f"--run={EXPORT}"], "starts from one --run"),
    ],
)
def test_a_mistake_is_refused_before_training(flags, message, phantoms, tmp_path, capfd):
    paths = f"--run={RUN}", f"--data={phantoms}", f"--workdir={tmp_path}"
    assert command("finetune", *paths, *flags) == 2
    assert message in capfd.readouterr().err


def test_code_that_the_parent_names_is_not_run(phantoms, tmp_path, capfd):
    parent, marker = shutil.copytree(RUN, tmp_path / "parent"), tmp_path / "executed"
    (tmp_path / "loss.py").write_text(f"open({str(marker)!r}, 'w').close()")
    config = read_json(parent / "config.json")
    config["tasks"]["main"]["loss"] = {"mine": {"fn": f"{tmp_path}/loss.py:mine"}}
    write_json(parent / "config.json", config)
    paths = f"--run={parent}", f"--data={phantoms}", f"--workdir={tmp_path / 'run'}"
    assert command("finetune", *paths) == 2
    assert "--model=FILE.py:mine" in capfd.readouterr().err
    assert not marker.exists()


@pytest.mark.parametrize("trained_on", [[], None], ids=["run", "export"])
def test_all_networks_of_a_cascade_train_from_the_start(trained_on):
    parent = open_parent(str(FIXTURES / "format1_cascade"))
    settings = defaults.inherit_settings(dataclasses.replace(parent, trained_on=trained_on))
    (phase,) = make_plan(settings, parent.schema).phases
    assert {task.name for task in phase.tasks} == {"coarse", "refined", "enhancing"}


def test_the_parents_augmentation_is_completed_by_the_recipes():
    overrides = {"augment.rotation": 5.0, "augment.extra.noise.share": 0.9}
    parent = dataclasses.replace(
        open_parent(str(RUN)), settings=load_settings("unet2d:demo", overrides)
    )
    augment = defaults.inherit_settings(parent).augment
    assert (augment.rotation, augment.flips, augment.drop_sequences) == (5, (1, 2), 0)
    assert augment.extra["noise"].probability == 0.9
    assert augment.extra.keys() >= load_settings("recommended:quick").augment.extra.keys()


def test_the_learning_rate_follows_the_scale_of_the_kernels():
    params = {
        name: np.full((3, 3), value) for name, value in zip("abc", (0.01, -0.1, 5), strict=True)
    }
    rate = defaults.choose_learning_rate({"params": {**params, "bias": np.ones(3)}})
    assert rate == pytest.approx(0.1 * defaults.RELATIVE_LEARNING_RATE)
