"""Which values a run keeps when its config has changed."""

import dataclasses
import json

import pytest

from brats_jax.config.loading import apply_overrides
from brats_jax.config.schema import dump_section
from brats_jax.crossval.run import resolve_fold_configs
from brats_jax.labels import RELEASES
from brats_jax.runs.code import hash_plugin_code
from brats_jax.runs.directory import Run, write_run
from brats_jax.runs.earlier_configs import load_earlier_settings
from brats_jax.runs.metrics import should_stop_early
from brats_jax.runs.resuming import find_earlier_values
from brats_jax.train.run_config import resolve_config

STORED_VALUES = {"augment.rotation": 3, "train.steps": 7}


def store_run(directory, config, version):
    """Writes a run that the release `version` began, whose `config` gave `STORED_VALUES`."""
    settings = apply_overrides(config.settings, STORED_VALUES)
    source = dataclasses.replace(config.source, version=version)
    run = Run(directory, settings, RELEASES["2021"].scheme, {}, {}, None, (), source=source)
    write_run(run, dump_section(settings))
    (directory / "metrics.jsonl").touch()


def get_kept_values(directory, spec, overrides):
    config = resolve_config(spec, overrides)
    differences = find_earlier_values(directory, config.settings, overrides, config.source)
    return {key: stored for key, (stored, _) in differences.items()}


def test_the_same_command_keeps_the_values_of_an_earlier_release(tmp_path):
    store_run(tmp_path, resolve_config("unet2d:demo", {"seed": 1}), "0.0.1")
    source = json.loads((tmp_path / "config.json").read_text())["run"]["source"]
    assert (source["name"], source["preset"], source["overrides"]) == (
        "unet2d",
        "demo",
        {"seed": 1},
    )
    assert get_kept_values(tmp_path, "unet2d:demo", {"seed": 1}) == STORED_VALUES
    extended = {"seed": 1, "train.steps": 9}
    assert get_kept_values(tmp_path, "unet2d:demo", extended) == {"augment.rotation": 3}


@pytest.mark.parametrize(
    ("spec", "overrides"), [("unet2d:demo", {"seed": 2}), ("unet2d:quick", {}), ("omnet:demo", {})]
)
def test_another_command_keeps_nothing(spec, overrides, tmp_path):
    store_run(tmp_path, resolve_config("unet2d:demo"), "0.0.1")
    assert get_kept_values(tmp_path, spec, overrides) == {}


def test_an_edit_to_a_config_is_not_taken_for_a_new_release(tmp_path):
    config = resolve_config("unet2d:demo")
    store_run(tmp_path, config, config.source.version)
    assert get_kept_values(tmp_path, "unet2d:demo", {}) == {}

    path = tmp_path / "mine.py"
    code = "from brats_jax.config import shipped\nget_config = lambda p: shipped({!r}, p)\n"
    path.write_text(code.format("unet2d"))
    store_run(tmp_path, resolve_config(f"{path}:demo"), "0.0.1")
    assert get_kept_values(tmp_path, f"{path}:demo", {}) == STORED_VALUES
    path.write_text(code.format("fen_msffn"))
    assert get_kept_values(tmp_path, f"{path}:demo", {}) == {}


def test_an_edit_to_a_plugin_in_a_module_changes_its_checksum(tmp_path, monkeypatch):
    (tmp_path / "own_losses.py").write_text("def loss(): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    references = ["own_losses:loss", "optax:adam"]
    before = hash_plugin_code(references, include_modules=True)
    (tmp_path / "own_losses.py").write_text("def loss(): return 2")
    assert list(before) == ["own_losses:loss"]
    assert hash_plugin_code(references, include_modules=True) != before


@pytest.mark.parametrize(("patience", "expected"), [(0, False), (2, True), (3, False)])
def test_early_stopping_counts_validations_since_the_best(patience, expected, tmp_path):
    lines = [json.dumps({"validation/dice": dice}) + "\n" for dice in (0.1, 0.5, 0.4, 0.5)]
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    assert should_stop_early(tmp_path, patience) is expected


def store_earlier_run(directory, spec, overrides, source=None):
    """Writes a run of release 0.2.0's `spec`. Without `source` it is of format 2."""
    settings = apply_overrides(load_earlier_settings(spec), overrides)
    config = dump_section(settings)
    del config["train"]["freeze"]
    write_run(
        Run(directory, settings, RELEASES["2021"].scheme, {}, {}, None, (), source=source), config
    )
    (directory / "metrics.jsonl").touch()
    return settings


@pytest.mark.parametrize("spec", ["recommended:quick", "recommended:full", "nnunet:paper"])
@pytest.mark.parametrize("overrides", [{}, {"model.width": 4, "seed": 3}])
def test_a_run_of_format_2_keeps_a_recipe_that_has_changed(spec, overrides, tmp_path):
    stored, config = store_earlier_run(tmp_path, spec, overrides), resolve_config(spec, overrides)
    assert config.settings != stored
    assert apply_overrides(config.settings, get_kept_values(tmp_path, spec, overrides)) == stored
    assert get_kept_values(tmp_path, spec, overrides | {"augment.extra.blur.share": 0.9}) == {}
    assert get_kept_values(tmp_path, "unet2d:quick", overrides) == {}


@pytest.mark.parametrize("has_source", [False, True])
def test_all_folds_get_the_recipe_of_one_that_an_earlier_release_began(has_source, tmp_path):
    config, fold = resolve_config("nnunet:quick"), {"data.fold": 0}
    source = dataclasses.replace(config.source, overrides=fold, version="0.2.0")
    stored = store_earlier_run(
        tmp_path / "fold0", "nnunet:quick", fold, source if has_source else None
    )
    folds = resolve_fold_configs(config.settings, config.source, tmp_path)
    assert [apply_overrides(settings, fold) for settings, _ in folds] == [stored] * 5
