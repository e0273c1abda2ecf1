"""Configs, built and loaded models, and `save_model`."""

import functools
import os
import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import pytest
from support import LPS, STORED_RUN, command, file_of, save, voxels

from brats_jax import api
from brats_jax.config.objects import register_object
from brats_jax.runtime import startup

IMPORT_CHECK = """
import gc, logging, os, signal, warnings
import flax.linen, grain, jax, optax, orbax.checkpoint
from jax._src.xla_bridge import backends_are_initialized

def get_settings():
    loggers = logging.root, logging.getLogger("brats_jax")
    return (
        dict(os.environ), dict(jax.config.values), gc.get_threshold(), warnings.showwarning,
        [(logger.level, [*logger.handlers]) for logger in loggers], signal.getsignal(signal.SIGINT),
    )

before = get_settings()
from brats_jax import api
assert get_settings() == before and not backends_are_initialized()
"""


@pytest.mark.slow
def test_import_is_silent_and_has_no_side_effect():
    environment = {key: value for key, value in os.environ.items() if key != "XLA_FLAGS"}
    result = subprocess.run(
        [sys.executable, "-c", IMPORT_CHECK], env=environment, capture_output=True
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


def test_flags_that_come_too_late_become_compiler_options(monkeypatch):
    assert startup.get_compiler_options() == {}
    jax.devices()
    monkeypatch.setenv("XLA_FLAGS", "")
    startup.configure_jax()
    options = startup.get_compiler_options()
    assert options["xla_cpu_enable_concurrency_optimized_scheduler"] is False
    assert jax.jit(abs, compiler_options=options)(-1) == 1


def test_every_form_of_a_config_gives_the_same_values():
    stored = api.load_config(STORED_RUN)
    for config in (str(STORED_RUN), STORED_RUN / "config.json", stored):
        assert api.load_config(config) == stored
    changed = api.load_config(
        stored, {"train": {"steps": np.int64(7)}, "data.patch": np.full(3, 8)}
    )
    assert (changed.train.steps, changed.data.patch) == (7, (8, 8, 8))
    assert changed.train.log_every == stored.train.log_every
    with pytest.raises(api.UserError, match=r"Did you mean 'train\.steps'"):
        api.load_config(stored, {"train.step": 7})


def test_an_empty_section_turns_off_augmentation_and_changes_nothing_else():
    config = api.load_config("recommended", {"augment": {}, "train": {}})
    assert (config.augment.flips, config.augment.paste, len(config.augment.extra)) == ((), 0, 0)
    assert config.train == api.load_config("recommended").train


def test_an_edited_config_file_is_read_again(tmp_path):
    source = "from brats_jax.config import load_config\n"
    source += "def get_config(preset): return load_config('unet2d', {'seed': %d})"
    for seed in (1, 2):
        (tmp_path / "mine.py").write_text(source % seed)
        assert api.load_config(tmp_path / "mine.py").seed == seed


def test_reference_to_an_object_changes_with_its_behaviour():
    def define(source, **options):
        names = {"__name__": "notebook"}
        exec(source, names)
        return register_object(functools.partial(names["loss"], **options))

    source = "K = 2\ndef scale(x): return K * x\ndef loss(v, power=1): return scale(v) ** power"
    assert define(source) == define(f"# A comment.\nunused = 1\n{source}")
    edits = [("K = 2", "K = 3"), ("K * x", "K + x"), ("power=1", "power=2")]
    references = {define(source.replace(*edit)) for edit in edits}
    assert len({define(source), define(source, power=3), *references}) == 5


def test_model_takes_a_width_channels_and_labels():
    labels = {"organ": [1, 2], "lesion": 2}
    model = api.build_model("recommended:demo", width=4, sequences=2, labels=labels)
    assert model.heads[0].classes == ("organ", "lesion")
    variables = jax.eval_shape(model.init, jax.random.key(0))
    image = jax.ShapeDtypeStruct((3, 16, 32, 16, 2), np.float32)
    assert jax.eval_shape(model.apply, variables, image).shape == (3, 16, 32, 16, 2)
    assert api.model("recommended:demo", width=4).width == 4
    with pytest.raises(api.UserError, match=r"\(15, 32, 16\), but this model needs multiples"):
        model.apply(variables, np.zeros((1, 15, 32, 16, 2)))


def test_model_keeps_the_callers_order_of_brats_names():
    labels = ["necrotic core", "edema", "enhancing"]
    schema = api.build_model("unet2d:demo", sequences=["T2", "FLAIR"], labels=labels).schema
    assert schema.sequences == ("t2", "flair")
    assert schema.tissues[2:] == ("oedema", "enhancing")
    assert schema.get_membership("TC").tolist() == [False, True, False, True]


@pytest.mark.slow
def test_saved_weights_predict_as_their_source(phantoms, tmp_path):
    loaded, case = api.load(STORED_RUN), file_of(phantoms, 0, "t1").parent
    path = api.save_model(loaded, loaded.variables, tmp_path / "model.zip")
    assert command("predict", f"--run={path}", f"--data={case}", f"--output={tmp_path}/out") == 0
    predicted = voxels(tmp_path / "out" / f"{case.name}.nii.gz")
    np.testing.assert_array_equal(predicted, api.segment(loaded, case).labels)

    for variables, message in [
        (loaded.variables["params"], 'a dict with "params"'),
        ({"params": loaded.variables["params"]}, "batch_stats.* is absent"),
        (jax.tree.map(lambda x: x * np.nan, loaded.variables), "NaN"),
    ]:
        with pytest.raises(api.UserError, match=message):
            api.save_model(loaded, variables, path)
    with pytest.raises(api.UserError, match="no training config"):
        api.create_train_state(loaded)
    with pytest.raises(api.UserError, match=r"\.models\[0\]\.variables"):
        _ = api.load(STORED_RUN, path).variables


class Threshold(api.Model):
    """Predicts its first class where the first sequence is above its mean."""

    @nn.compact
    def __call__(self, image, mode):
        return {"main": nn.Dense(1, kernel_init=lambda *_: 50 * jax.numpy.eye(2, 1))(image)}


def test_segments_with_own_sequences_and_labels(tmp_path):
    overrides = {"model": Threshold, "predict.tile": (8, 16, 16)}
    built = api.build_model(
        "recommended:demo", overrides=overrides, sequences=["adc", "dwi"], labels={"infarct": 7}
    )
    model = api.load(api.save_model(built, built.variables, tmp_path / "a.zip"), models=[Threshold])
    rng, expected = np.random.default_rng(0), np.zeros((16, 16, 8), np.uint8)
    expected[2:9, 3:12, 1:6] = 7
    images = {
        "DWI": rng.uniform(1, 2, expected.shape),
        "ADC": rng.uniform(1, 2, expected.shape) + expected,
    }
    result = api.segment_arrays(model, images, LPS)
    np.testing.assert_array_equal(result.labels, expected)
    assert "<td>infarct</td><td>0.315</td>" in result._repr_html_()

    paths = {
        name: save(tmp_path / "case" / f"case_000{index}.nii.gz", images[name])
        for index, name in enumerate(["ADC", "DWI"])
    }
    for case in (paths, tmp_path / "case"):
        np.testing.assert_array_equal(api.segment(model, case).labels, expected)
