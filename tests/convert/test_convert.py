"""Converted models against the tools that they come from."""

import dataclasses
import os
import zipfile

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")
vars(torch.jit).setdefault("interface", lambda cls: cls)  # MONAI 1.6 needs it; torch 2.16 lacks it.
pytest.importorskip("monai")
pytest.importorskip("nnunetv2")

from dynamic_network_architectures.architectures.unet import PlainConvUNet  # noqa: E402
from external_models import (  # noqa: E402
    BRATS_REGIONS,
    ORGAN_LABELS,
    edit_json,
    write_channels,
    write_monai_bundle,
    write_nnunet_model,
)
from monai.inferers import sliding_window_inference  # noqa: E402
from monai.transforms import NormalizeIntensity  # noqa: E402
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor  # noqa: E402
from support import LPS, plan_of, voxels  # noqa: E402

from brats_jax.convert.run import convert_model  # noqa: E402
from brats_jax.data.cases import Case, ImageSource  # noqa: E402
from brats_jax.errors import UserError  # noqa: E402
from brats_jax.inference.ensemble import Ensemble  # noqa: E402
from brats_jax.predict.segmentation import read_case_input, segment_case  # noqa: E402
from brats_jax.runs.exports import write_export  # noqa: E402

# Sagittal slices of 3.9 mm, and coronal ones of 2 mm, with some axes reversed.
SAGITTAL = np.array([[0, 0, 3.9, 0], [-0.9, 0, 0, 0], [0, -1.1, 0, 0], [0, 0, 0, 1]])
CORONAL = np.array([[1.2, 0, 0, 0], [0, 0, 2, 0], [0, 1, 0, 0], [0, 0, 0, 1]])
PLANS = {
    "regions in two mirrored folds": (LPS, {"folds": (0, 3, "all"), "mirror_axes": (0, 2)}),
    "residual, anisotropic and transposed": (
        SAGITTAL,
        {
            "dataset": ORGAN_LABELS,
            "schemes": ("CTNormalization", "ZScoreNormalization"),
            "use_mask": False,
            "residual": True,
            "kernels": ((1, 3, 3), (3, 3, 3), (3, 3, 1)),
            "strides": ((1, 1, 1), (1, 2, 2), (2, 2, 1)),
            "patch": (12, 16, 20),
            "spacing": (1.0, 1.2, 3.0),
            "transpose": (1, 2, 0),
            "mirror_axes": (0,),
        },
    ),
    "slices, reoriented, with batch norm": (
        CORONAL,
        {
            "kernels": ((3, 3), (3, 3)),
            "strides": ((1, 1), (2, 2)),
            "patch": (16, 32),
            "spacing": (0.8, 1.0),
            "transpose": (1, 0, 2),
            "reader": "NibabelIOWithReorient",
            "norm": "BatchNorm",
            "mirror_axes": (1,),
        },
    ),
}


@pytest.fixture(autouse=True)
def _use_one_device(monkeypatch):
    """Sharding is tested with ordinary models. Here it would only add compilation."""
    devices = jax.local_devices()[:1]
    monkeypatch.setattr(jax, "local_devices", lambda: devices)


def segment_files(ensemble, paths):
    release = ensemble.members[0].release
    images = dict(zip(release.channel_order, map(ImageSource, paths), strict=True))
    case = Case("case", "case", release, images, None, trust_names=True)
    return segment_case(ensemble, read_case_input(case, ensemble))


def convert_to_ensemble(directory, **options):
    convert_model(directory, directory.with_suffix(".zip"), **options)
    return Ensemble([directory.with_suffix(".zip")])


def assert_labels_agree(actual, expected):
    assert len(np.unique(expected)) >= 3
    assert np.count_nonzero(actual != expected) <= 0.002 * np.count_nonzero(expected)


@pytest.mark.parametrize("name", PLANS)
def test_labels_equal_those_of_nnunet(name, tmp_path):
    affine, options = PLANS[name]
    directory = write_nnunet_model(tmp_path / "model", **options)
    paths = write_channels(tmp_path, len(options.get("schemes", range(4))), affine)
    predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(directory), None)
    predictor.predict_from_files_sequential([list(map(str, paths))], [str(tmp_path / "expected")])
    actual = segment_files(convert_to_ensemble(directory), paths).get_file_labels()
    assert_labels_agree(actual, voxels(tmp_path / "expected.nii.gz"))


def test_labels_equal_those_of_monai(tmp_path):
    network, paths = write_monai_bundle(tmp_path / "bundle"), write_channels(tmp_path, 4, LPS)
    image = NormalizeIntensity(nonzero=True, channel_wise=True)(np.stack([*map(voxels, paths)]))
    with torch.no_grad():
        logits = sliding_window_inference(image[None], (16, 32, 16), 1, network, overlap=0.5)
    core, whole, enhancing = np.asarray(logits[0]) > 0
    actual = segment_files(convert_to_ensemble(tmp_path / "bundle"), paths).get_file_labels()
    assert_labels_agree(actual, np.select([enhancing, core, whole], [4, 1, 2]))


def test_the_card_states_the_zscore_mask_of_each_tool(tmp_path):
    write_monai_bundle(tmp_path / "monai")
    write_nnunet_model(tmp_path / "nnunet")
    for tool, mask in [("monai", "each sequence's own non-zero voxels"), ("nnunet", "the holes")]:
        convert_to_ensemble(tmp_path / tool)
        assert mask in zipfile.Path(tmp_path / f"{tool}.zip", "card.md").read_text("utf-8")


def test_a_converted_model_is_averaged_with_an_ordinary_one(tmp_path):
    paths = write_channels(tmp_path, 4, np.diag([1.0, 1, 1, 1]))
    directory = write_nnunet_model(tmp_path / "model")
    converted = convert_to_ensemble(directory)
    (member,) = converted.members
    ordinary = tmp_path / "ordinary.zip"
    write_export(ordinary, [dataclasses.replace(member, pipeline=None)], {})
    ensembles = converted, Ensemble([ordinary]), Ensemble([directory.with_suffix(".zip"), ordinary])
    first, second, mean = (segment_files(e, paths).get_file_probability("TC") for e in ensembles)
    assert abs(first - second).max() > 0.1
    np.testing.assert_allclose(mean, (first + second) / 2, atol=1e-5)


def test_the_shipped_config_has_the_parameters_of_nnunet():
    with torch.device("meta"):
        expected = PlainConvUNet(
            *(4, 6, [32, 64, 128, 256, 320, 320], torch.nn.Conv3d, 3, [1, 2, 2, 2, 2, 2], 2, 3, 2),
            conv_bias=True,
            norm_op=torch.nn.InstanceNorm3d,
            norm_op_kwargs={"affine": True},
        )
    actual = jax.eval_shape(lambda: plan_of("nnunet").network.init(jax.random.key(0), (32,) * 3))
    assert sorted(leaf.size for leaf in jax.tree.leaves(actual)) == sorted(
        parameter.numel() for parameter in expected.parameters()
    )


def edit_configuration(**values):
    return lambda plans: plans["configurations"]["base"].update(values)


def edit_network(**values):
    return lambda plans: plans["configurations"]["base"]["architecture"]["arch_kwargs"].update(
        values
    )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            edit_configuration(architecture={"network_class_name": "a.Primus", "arch_kwargs": {}}),
            "network 'a.Primus'",
        ),
        (edit_configuration(previous_stage="3d_lowres"), "cascade"),
        (edit_configuration(resampling_fn_data="resample_torch_fornnunet"), "resample_torch"),
        (edit_configuration(normalization_schemes=["Mine"] * 4), "normalisation 'Mine'"),
        (edit_network(nonlin="torch.nn.GELU"), "GELU"),
        (edit_network(squeeze_excitation=True), "squeeze_excitation"),
        (edit_network(features_per_stage=[4, 8]), "has the shape"),
        (edit_network(n_conv_per_stage=1), "which the described network lacks"),
        (lambda plans: plans.update(image_reader_writer="Tiff3DIO"), "Tiff3DIO"),
        (lambda plans: plans.pop("transpose_forward"), "transpose_forward is required"),
    ],
)
def test_unsupported_plans_are_refused_by_name(edit, message, tmp_path):
    edit_json(write_nnunet_model(tmp_path / "model") / "plans.json", edit)
    with pytest.raises(UserError, match=message):
        convert_model(tmp_path / "model", tmp_path / "model.zip")
    assert not (tmp_path / "model.zip").exists()


def test_a_custom_trainer_needs_to_be_trusted(tmp_path):
    directory = write_nnunet_model(tmp_path / "model", trainer="nnUNetTrainerUMambaBot")
    with pytest.raises(UserError, match="nnUNetTrainerUMambaBot"):
        convert_to_ensemble(directory)
    assert convert_to_ensemble(directory, trust_trainer=True).schema.is_brats


def test_a_region_without_a_label_is_refused(tmp_path):
    write_nnunet_model(tmp_path / "model", BRATS_REGIONS | {"regions_class_order": [1, 2]})
    with pytest.raises(UserError, match="regions_class_order"):
        convert_to_ensemble(tmp_path / "model")


def test_a_checkpoint_executes_no_code(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    directory = write_nnunet_model(tmp_path / "model")
    torch.save({"logging": CreatesDirectory()}, directory / "fold_0" / "checkpoint_final.pth")
    with pytest.raises(UserError, match="mkdir, and convert executes no code"):
        convert_to_ensemble(directory)
    assert not (tmp_path / "created").exists()


def test_an_unsupported_bundle_is_refused_by_name(tmp_path):
    write_monai_bundle(tmp_path / "bundle")
    edit_json(
        tmp_path / "bundle" / "configs" / "inference.json",
        lambda config: config["preprocessing"]["transforms"].append({"_target_": "Spacingd"}),
    )
    with pytest.raises(UserError, match="transform 'Spacingd'"):
        convert_to_ensemble(tmp_path / "bundle")
