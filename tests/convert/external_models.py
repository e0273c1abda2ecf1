"""Tiny random models, stored as nnU-Net and MONAI store theirs, and cases to predict."""

import json

import numpy as np
import torch
from dynamic_network_architectures.architectures import unet
from monai.networks.nets import SegResNet
from scipy import ndimage
from support import save

BRATS_REGIONS = {
    "channel_names": {"0": "T1", "1": "T1ce", "2": "T2", "3": "Flair"},
    "labels": {"background": 0, "whole tumor": [1, 2, 3], "tumor core": [2, 3], "enhancing": [3]},
    "regions_class_order": [1, 2, 3],
    "file_ending": ".nii.gz",
}
ORGAN_LABELS = {
    "channel_names": {"0": "CT", "1": "PET"},
    "labels": {"background": 0, "lesion": 2, "liver": 1, "ignore": 3},
    "file_ending": ".nii.gz",
}
RESAMPLING = {"is_seg": False, "order_z": 0, "force_separate_z": None}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def edit_json(path, edit):
    edit(value := json.loads(path.read_text()))
    write_json(path, value)


def randomise_state(network, seed):
    """Returns the state of `network`, with no norm or bias at its neutral initial value."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in [*network.named_parameters(), *network.named_buffers()]:
        if tensor.ndim:
            values = torch.randn(tensor.shape, generator=generator)
            is_factor = tensor.ndim == 1 and name.endswith(("weight", "running_var"))
            scale = tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.2
            scale *= 10 if "seg_layers" in name else 1  # As large as trained logits.
            tensor.data = values * scale + is_factor
    return network.state_dict()


def write_nnunet_model(
    directory,
    dataset=BRATS_REGIONS,
    *,
    kernels=((3, 3, 3), (3, 3, 3)),
    strides=((1, 1, 1), (2, 2, 2)),
    patch=(16, 16, 16),
    spacing=(1.0, 1.0, 1.0),
    transpose=(0, 1, 2),
    schemes=("ZScoreNormalization",) * 4,
    use_mask=True,
    reader="SimpleITKIO",
    residual=False,
    trainer="nnUNetTrainer",
    norm="InstanceNorm",
    folds=(0,),
    mirror_axes=None,
):
    rank, levels = len(patch), len(kernels)
    name = "2d" if rank == 2 else "3d_fullres"
    network_class = unet.ResidualEncoderUNet if residual else unet.PlainConvUNet
    options = {
        "n_stages": levels,
        "features_per_stage": [4, 6, 6][:levels],
        "kernel_sizes": kernels,
        "strides": strides,
        "n_blocks_per_stage" if residual else "n_conv_per_stage": [1, 2, 1][:levels],
        "n_conv_per_stage_decoder": [1, 2][: levels - 1],
        "conv_bias": True,
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "nonlin_kwargs": {"inplace": True},
    }
    classes = {"conv_op": f"Conv{rank}d", "norm_op": f"{norm}{rank}d", "nonlin": "LeakyReLU"}
    configuration = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": patch,
        "spacing": spacing,
        "normalization_schemes": schemes,
        "use_mask_for_norm": [use_mask] * len(schemes),
        "architecture": {
            "network_class_name": f"{unet.__name__}.{network_class.__name__}",
            "arch_kwargs": options | {key: f"torch.nn.{value}" for key, value in classes.items()},
            "_kw_requires_import": list(classes),
        },
    }
    for kind, order in [("data", 3), ("seg", 0), ("probabilities", 1)]:
        configuration[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{kind}_kwargs"] = RESAMPLING | {"order": order}
    intensities = {"mean": 90, "std": 20, "percentile_00_5": 40, "percentile_99_5": 130}
    plans = {
        "configurations": {"base": configuration, name: {"inherits_from": "base"}},
        "transpose_forward": transpose,
        "transpose_backward": np.argsort(transpose).tolist(),
        "original_median_spacing_after_transp": [1.0, *spacing][-3:],
        "image_reader_writer": reader,
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": dict.fromkeys(range(4), intensities),
    }
    write_json(directory / "plans.json", plans)
    write_json(directory / "dataset.json", dataset)
    layers = {key: getattr(torch.nn, value) for key, value in classes.items()}
    for seed, fold in enumerate(folds):
        network = network_class(len(schemes), num_classes=3, **options, **layers)
        checkpoint = {
            "network_weights": randomise_state(network, seed),
            "logging": {"train_losses": [np.float32(0.5)], "dice": [[np.float64(0.1)]]},
            "init_args": {"configuration": name, "device": torch.device("cpu")},
            "trainer_name": trainer,
            "inference_allowed_mirroring_axes": mirror_axes,
        }
        (directory / f"fold_{fold}").mkdir()
        torch.save(checkpoint, directory / f"fold_{fold}" / "checkpoint_final.pth")
    return directory


def write_monai_bundle(directory, roi_size=(16, 32, 16)):
    """Returns the network of the bundle that it writes."""
    options = {"blocks_down": [1, 2], "blocks_up": [1], "init_filters": 16, "dropout_prob": 0.2}
    options |= {"in_channels": 4, "out_channels": 3}
    normalise = {"_target_": "NormalizeIntensityd", "nonzero": True, "channel_wise": True}
    config = {
        "roi": roi_size,
        "network_def": {"_target_": "SegResNet", **options},
        "preprocessing": {"transforms": [{"_target_": "LoadImaged"}, normalise]},
        "inferer": {"_target_": "SlidingWindowInferer", "roi_size": "@roi", "overlap": 0.5},
        "postprocessing": {"transforms": [{"_target_": "Activationsd", "sigmoid": True}]},
    }
    inputs, outputs = ["T1c", "T1", "T2", "FLAIR"], ["Tumor core", "Whole tumor", "Enhancing tumor"]
    data_format = {
        "inputs": {"image": {"channel_def": dict(enumerate(inputs))}},
        "outputs": {"pred": {"channel_def": dict(enumerate(outputs))}},
    }
    write_json(directory / "configs" / "inference.json", config)
    write_json(directory / "configs" / "metadata.json", {"network_data_format": data_format})
    network = SegResNet(**options).eval()
    (directory / "models").mkdir()
    torch.save(randomise_state(network, 0), directory / "models" / "model.pt")
    return network


def write_channels(directory, channel_count, affine, shape=(27, 30, 21)):
    """Returns the paths of smooth random images, with zeros around them and in one hole."""
    rng, paths = np.random.default_rng(0), []
    for channel in range(channel_count):
        image = np.zeros(shape, np.float32)
        inner = image[2:-1, 1:-4, 3:-3]
        inner[:] = 100 + 200 * ndimage.gaussian_filter(rng.normal(size=inner.shape), 1.5)
        image[10:13, 10:13, 9:11] = image[:6, :6] = 0
        paths.append(save(directory / f"case_{channel:04d}.nii.gz", image, affine))
    return paths
