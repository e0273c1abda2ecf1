import json
import math

import numpy as np
import pytest
from support import save

from brats_jax.config import load_settings
from brats_jax.config.loading import apply_overrides
from brats_jax.config.studies import Arm, Study
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.models.network import build_network
from brats_jax.plan.run import plan_run
from brats_jax.planning import geometry
from brats_jax.planning.adaptation import adapt_to_data, describe_resampling
from brats_jax.planning.fingerprint import CaseStatistics, Fingerprint
from brats_jax.planning.suggestions import suggest_geometry
from brats_jax.study.grid import plan_trials
from brats_jax.train.launch import DataSources
from brats_jax.train.run_config import resolve_config

THICK_POOLING = (1, 2, 2), (2, 2, 2), (2, 2, 2), (1, 2, 2)


@pytest.fixture(scope="module")
def thick_data(tmp_path_factory):
    """Five cases whose non-zero voxels are 24x86x70, at 6x2x2 mm. A tenth of them are labelled."""
    directory, affine = tmp_path_factory.mktemp("thick"), np.diag([-2.0, -2, 6, 1])
    description = {"channel_names": {"0": "ADC"}, "labels": {"background": 0, "mass": 1}}
    (directory / "dataset.json").write_text(json.dumps(description))
    for index in range(5):
        image = np.random.default_rng(index).integers(1, 100, (70, 86, 24), dtype=np.int16)
        labels = np.zeros(image.shape, np.uint8)
        labels[:7], image[:7] = 1, 500
        save(directory / f"imagesTr/case{index}_0000.nii.gz", np.pad(image, 2), affine)
        save(directory / f"labelsTr/case{index}.nii.gz", np.pad(labels, 2), affine)
    return str(directory)


@pytest.fixture(scope="module")
def fingerprint(thick_data):
    return Fingerprint(find_cases(thick_data))


def adapt(fingerprint, spec, overrides=None, reference=None):
    config = resolve_config(spec, overrides)
    return adapt_to_data(config.settings, config.source, fingerprint, reference)


# The expected values are those of nnU-Net 2's `ExperimentPlanner`.
@pytest.mark.parametrize(
    ("spacing", "patch", "windows", "flat_kernel_count"),
    [
        ((6, 2, 2), (24, 96, 80), THICK_POOLING, 1),
        ((4, 0.6, 0.6), (40, 160, 288), [(1, 2, 2)] * 2 + [(2, 2, 2)] * 3, 2),
        ((1.5, 1.5, 1.5), (40, 56, 40), [(2, 2, 2)] * 3, 0),
    ],
)
def test_pooling_and_kernels_equal_nnunets(spacing, patch, windows, flat_kernel_count):
    assert geometry.choose_pooling(spacing, patch) == list(windows)
    kernels = geometry.choose_kernels(spacing, patch, [(1, 1, 1), *windows])
    assert kernels == [(1, 3, 3)] * flat_kernel_count + [(3, 3, 3)] * (
        len(windows) + 1 - flat_kernel_count
    )


def test_thick_axis_takes_a_low_percentile():
    spacings = np.array([[mm, 1, 1] for mm in (5, 5, 8, 10, 10)])
    assert geometry.choose_spacing(spacings, np.array([100, 200, 200])) == (5, 1, 1)
    assert geometry.choose_spacing(spacings, np.array([800, 200, 200])) == (8, 1, 1)


def test_defaults_follow_thick_slices(fingerprint):
    settings = adapt(fingerprint, "recommended:quick")
    assert (settings.data.spacing, settings.data.patch) == ((6, 2, 2), (24, 96, 80))
    assert settings.model.options["strides"] == THICK_POOLING
    assert "nothing is resampled" in describe_resampling(fingerprint, settings.data)
    assert "24 times the voxels" in describe_resampling(fingerprint, load_settings("nnunet").data)


def test_brats_release_keeps_the_config(phantoms):
    fingerprint = Fingerprint(find_cases(str(phantoms)))
    assert adapt(fingerprint, "recommended:full") == load_settings("recommended:full")


def test_flags_take_precedence_even_at_the_default_value(fingerprint):
    settings = adapt(fingerprint, "recommended:quick", {"data.spacing": 1.0})
    assert settings == load_settings("recommended:quick")
    settings = adapt(fingerprint, "recommended:quick", {"data.patch": (10, 32, 32)})
    assert (settings.data.spacing, settings.data.patch) == ((6, 2, 2), (10, 32, 32))
    assert settings.model.options["strides"] == ((1, 2, 2), (2, 2, 2), (1, 2, 2))


@pytest.mark.parametrize(
    ("line", "spacing", "patch"),
    [
        ("config.seed = config.data.patch[0]", (6, 2, 2), (24, 96, 80)),
        ("config.data.spacing = 1.0", 1, (64, 64, 64)),
        ("config.data.update(patch=(64, 64, 64))", (6, 2, 2), (64, 64, 64)),
        ("config = load_config(__file__.replace('mine.py', 'base.py'))", (6, 2, 2), (16, 32, 32)),
    ],
)
def test_config_file_keeps_only_what_it_sets(line, spacing, patch, fingerprint, tmp_path):
    text = (
        "from brats_jax.config import load_config, shipped\n"
        "def get_config(preset):\n"
        "    config = shipped('recommended', 'quick')\n    {}\n    return config"
    )
    (tmp_path / "mine.py").write_text(text.format(line))
    (tmp_path / "base.py").write_text(text.format("config.data['patch'] = 16, 32, 32"))
    data = adapt(fingerprint, str(tmp_path / "mine.py")).data
    assert (data.spacing, data.patch) == (spacing, patch)


def test_resumed_run_keeps_its_values(fingerprint):
    unadapted = load_settings("recommended:quick")
    for stored in (unadapted, apply_overrides(unadapted, {"data.patch": (16, 32, 32)})):
        assert adapt(fingerprint, "recommended:quick", reference=stored) == stored


def test_studys_trials_follow_the_data(thick_data, tmp_path):
    study = Study({"a": Arm("recommended"), "b": Arm("recommended", {"data.spacing": 3.0})})
    trials = plan_trials(study, "quick", {}, DataSources(thick_data), tmp_path)
    assert [trial.settings.data.spacing for trial in trials] == [(6, 2, 2), 3]


@pytest.mark.parametrize("config", ["recommended:full", "nnunet:quick", "omnet:demo", "unet2d"])
def test_suggestions_are_valid_for_any_shape(config, phantoms):
    rng, settings = np.random.default_rng(0), load_settings(config)
    cases = find_cases(str(phantoms))
    for _ in range(25):
        spacing, shape = np.exp(rng.uniform(-1, 2, 3)), np.exp(rng.uniform(0, 6.3, 3)).round()
        fingerprint = Fingerprint(cases)
        vars(fingerprint)["spacings"] = spacing[None]
        vars(fingerprint)["statistics"] = [CaseStatistics(tuple(shape), shape * spacing, {}, {})]
        result = apply_overrides(settings, suggest_geometry(settings, fingerprint))
        network = build_network(result.model, result.targets, cases[0].release.scheme, "float32")
        assert not np.mod([result.data.patch, result.predict.tile], network.model.multiple).any()
        assert math.prod(result.data.patch) <= 2 * math.prod(settings.data.patch)


def test_plan_describes_the_data_and_shrinks_the_patch_to_fit(thick_data):
    cheap = {"model.width": 4, "augment": {}, "optimizer.name": "sgd"}
    config = resolve_config("recommended:quick", cheap | {"tasks.main.loss": "cross_entropy"})
    roomy = plan_run(config, data=thick_data, device="h100")
    assert roomy.data["cropped_shape"]["median"] == [24, 86, 70]
    assert roomy.data["intensities"] == {"ADC": [500, 500, 500]}
    assert roomy.data["labels"]["mass"] == {"fraction": pytest.approx(0.1), "case_count": 5}
    assert "--config.data.spacing=6.0,2.0,2.0 --config.data.patch=24,96,80" in roomy.format_text()
    with pytest.MonkeyPatch.context() as patch:
        fraction = roomy.device_memory_bytes / 2.5 / 2**30
        patch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", str(fraction))
        tight = plan_run(config, data=thick_data, device="1gb")
    assert tight.fits
    assert math.prod(tight.suggested_overrides["data.patch"]) < 24 * 96 * 80
