"""Runs that commit 07e1a22 wrote on phantoms, with its predictions. Never regenerate them.

Those named after a network lack their last checkpoint, so that resuming has steps to redo.
"""

import json
import shutil

import jax
import numpy as np
import pytest
from support import STORED_RUN, command, file_of, flags, read_csv, voxels

from brats_jax import api
from brats_jax.config import load_settings
from brats_jax.config.loading import apply_overrides, to_json_value
from brats_jax.config.schema import dump_section
from brats_jax.config.studies import Arm, Study
from brats_jax.runs import checkpoints, migrations
from brats_jax.runs.directory import open_run
from brats_jax.runs.metrics import read_metrics
from brats_jax.runs.resuming import find_earlier_values, restore_earlier_values
from brats_jax.study.grid import plan_trials
from brats_jax.train.launch import DataSources
from brats_jax.train.plan import make_plan
from brats_jax.train.state import TrainState

pytestmark = pytest.mark.slow

FUSIONNET = {
    "model.width": 4,
    "model.levels": 2,
    "data.patch": (8, 8, 8),
    "predict.tile": (8, 8, 8),
    "predict.keep": (6, 6, 6),
    "optimizer.rate": 0.03,
    "train.steps": 240,
    "train.log_every": 5,
    "tasks.coarse.centres.tumour": 1.0,
    "tasks.refined.centres.tumour": 3.0,
}
SWITCHES = {
    "tasks.refined.start": 0.0,
    "tasks.enhancing.start": 0.0,
    "model.multiscale": True,
    "model.attention": "blocks",
    "model.dropout": 0.1,
    "optimizer.name": "sgd",
    "optimizer.rate": 0.05,
    "optimizer.weight_decay": 0.01,
}
UNET = {
    "model.width": 4,
    "model.widest": 4,
    "model.levels": 3,
    "data.patch": (16, 16, 16),
    "predict.tile": (16, 24, 24),
    "optimizer.rate": 0.03,
    "train.steps": 90,
    "train.log_every": 5,
}
COMMANDS = {
    "unet": flags("recommended:demo", UNET),
    "cascade": flags("mcnet:demo", FUSIONNET),
    "switches": flags("omnet_cga:demo", FUSIONNET | SWITCHES),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_stored_run_predicts_the_same_labels_and_resumes(name, phantoms, tmp_path, request):
    if name == "unet":
        request.getfixturevalue("winograd")
    run = shutil.copytree(STORED_RUN.with_name(f"format1_{name}"), tmp_path / "run")
    case = file_of(phantoms, 0, "t1").parent
    labels = api.segment(api.load(run, postprocessing="none"), case).labels
    np.testing.assert_array_equal(labels, voxels(run / f"{case.name}.nii.gz"))

    previous = read_metrics(run)[-1]
    assert checkpoints.get_latest_step(run) == previous["step"] - 5
    assert command("train", *COMMANDS[name], f"--data={phantoms}", f"--workdir={run}") == 0
    resumed = read_metrics(run)[-1]
    assert resumed["time"] > previous["time"]
    assert resumed["validation/dice"] == pytest.approx(previous["validation/dice"], abs=0.01)
    assert resumed["last_loss"] == pytest.approx(previous["loss"], rel=1e-4)
    counts = [a for n, a in checkpoints.load_latest(run).arrays.items() if n.endswith(".count")]
    assert {*map(int, counts)} == {"unet": {90}, "cascade": {80}, "switches": set()}[name]
    assert command("train", *COMMANDS[name], f"--data={phantoms}", f"--workdir={run}") == 0


def test_a_cascade_is_one_run_that_resumes_in_any_network(phantoms, tmp_path):
    run, data = tmp_path / "run", f"--data={phantoms}"
    shorter = "--config.train.steps=30", "--config.train.checkpoint_every=17"
    train = "train", *COMMANDS["cascade"], *shorter, data, f"--workdir={run}"
    assert command(*train) == 0
    losses = [line["loss"] for line in read_metrics(run)]
    shutil.rmtree(run / "checkpoints/30")
    assert command(*train) == 0
    assert [line["loss"] for line in read_metrics(run)] == losses


def test_the_stored_run_with_adam_predicts_as_it_did(phantoms, tmp_path):
    options = "--held_out", "--postprocess=none", f"--output={tmp_path}"
    assert command("evaluate", f"--run={STORED_RUN}", f"--data={phantoms}", *options) == 0
    dice = {row["region"]: float(row["dice"]) for row in read_csv(tmp_path / "cases.csv")}
    assert dice == pytest.approx(checkpoints.read_best_info(STORED_RUN)["dice"], abs=0.01)


@pytest.mark.parametrize("name", ["format1", "format1_unet", "format1_switches"])
def test_every_moment_of_a_stored_optimiser_is_migrated(name):
    run = open_run(STORED_RUN.with_name(name))
    plan, stored = make_plan(run.settings, run.schema), checkpoints.load_latest(run.directory)
    variables = stored.variables
    moments = jax.eval_shape(plan.optimizer.init, variables["params"])
    state = TrainState(**variables, optimizer=jax.tree.map(lambda x: np.zeros(x.shape), moments))
    template = checkpoints.flatten_state(state)
    arrays = migrations.migrate_state_arrays(stored, template, plan.optimizer.groups)
    assert {n: a.shape for n, a in arrays.items()} == {n: a.shape for n, a in template.items()}

    def get_contents(arrays):
        skipped = (".count", ".ns_coeffs")
        return sorted(a.tobytes() for n, a in arrays.items() if not n.endswith(skipped))

    assert get_contents(arrays) == get_contents(stored.arrays)


def resolve_settings(directory, requested, explicit_keys=()):
    return restore_earlier_values(
        requested, find_earlier_values(directory, requested, explicit_keys)
    )


RECOMMENDED_STORED = {
    "tasks.main.target": "tissues",
    "tasks.main.loss": "dice_ce",
    "tasks.main.centres": {"brain": 0.5, "tumour": 0.25, "core": 0.25},
}
FULL_STORED = {
    "predict.tile": (128, 128, 128),
    "predict.overlap": 0.5,
    "train.steps": 60_000,
    "train.validate_every": 10_000,
}


@pytest.mark.parametrize(
    ("config", "previous"),
    [
        ("omnet", {}),
        ("fen_msffn", {"data.inside": True, "tasks.main.centres": {"brain": 1.0}}),
        ("recommended", RECOMMENDED_STORED | FULL_STORED),
        ("recommended:quick", RECOMMENDED_STORED | {"train.steps": 1500}),
    ],
)
def test_a_run_keeps_the_recipe_that_it_began_with(config, previous, phantoms, tmp_path):
    """Its `config.json` is today's recipe as format 1 had it."""
    run, requested = shutil.copytree(STORED_RUN, tmp_path / "run"), load_settings(config)
    stored, values = (
        json.loads((run / "config.json").read_text()),
        to_json_value(dump_section(apply_overrides(requested, previous))),
    )
    for section in ("data", "augment", "optimizer", "train", "predict"):
        values[section] = {key: values[section][key] for key in stored[section]}
    (run / "config.json").write_text(json.dumps(stored | values))

    continued = resolve_settings(run, apply_overrides(requested, {"train.steps": 999_999}))
    assert (continued.data.pool, continued.optimizer.bias_lr_multiplier) == (0, 1)
    assert continued == apply_overrides(continued, previous | {"train.steps": 999_999})
    other = apply_overrides(requested, {"seed": 1})
    assert resolve_settings(run, other) == other
    rotated = apply_overrides(requested, {"augment.rotation": 10})
    assert resolve_settings(run, rotated) == rotated
    assert resolve_settings(run, requested, explicit_keys=["optimizer"]) == requested

    (tmp_path / "begun").mkdir()
    run.rename(tmp_path / "begun/seed0")
    arms = {"begun": Arm(config), "new": Arm(config), "own": Arm(config, {"augment.rotation": 25})}
    begun, new, own = plan_trials(Study(arms), "paper", {}, DataSources(str(phantoms)), tmp_path)
    assert (
        begun.settings == new.settings == resolve_settings(begun.directory, requested) != requested
    )
    assert new.settings == apply_overrides(new.settings, previous)
    assert own.settings == apply_overrides(new.settings, {"augment.rotation": 25})
