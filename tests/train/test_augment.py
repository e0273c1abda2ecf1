import dataclasses

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from scipy import ndimage

from brats_jax.config.data_settings import DataSettings
from brats_jax.config.train_settings import AugmentSettings, ExtraSettings
from brats_jax.data.sampling import PatchCoordinates, Sampler
from brats_jax.labels import IGNORE_INDEX
from brats_jax.runtime import platform
from brats_jax.train.input.augment import AUGMENTATIONS, build_augmentation
from brats_jax.train.input.pool import Pool

SIDE, MIDDLE = 40, 19.5


@dataclasses.dataclass
class Ramps:
    """A case whose channels are each voxel's own position, plus 1, with a ball for a tumour."""

    label: int
    shape = (SIDE,) * 3
    image = np.float16(np.moveaxis(np.indices(shape), 0, -1) + 1)

    @property
    def labels(self):
        return np.uint8(self.label * (np.linalg.norm(self.image - 1 - MIDDLE, axis=-1) < 5))


def extract_patches(patch=(12, 12, 12), devices=1, spacing=1.0, donor=None, **augment):
    """Eight patches from the middle of a healthy case or of one with label 1. Donors have 2."""
    sampler = Sampler(
        [Ramps(0 if "paste_probability" in augment else 1), donor or Ramps(2)],
        0,
        DataSettings(patch=patch, spacing=spacing),
    )
    pool = Pool(sampler, AugmentSettings(**augment), Mesh(jax.devices()[:devices], "devices"))
    for slot in range(2):
        pool.receive(*pool.send(slot, 0))
    ones, corner = np.ones(8, np.int32), (SIDE - np.array([patch] * 8)) // 2
    draws = PatchCoordinates(
        0 * ones, corner, np.arange(8, 16, dtype=np.uint32), ones > 0, ones, corner * 0 + 20
    )
    patches = pool.extract_patches(
        jax.tree.map(lambda x: x.reshape(devices, 1, -1, *x.shape[1:]), draws)
    )
    image, labels = (np.asarray(patches[key]) for key in ("image", "labels"))
    return np.float64(image.reshape(8, *patch, 3)), labels.reshape(8, *patch)


@pytest.mark.parametrize("patch", [(12, 12, 12), (1, 12, 12)])
def test_a_warp_rotates_and_zooms_image_and_labels_without_adding_background(patch):
    images, labels = extract_patches(patch, rotation=30, zoom=0.3, warp_probability=1.0)
    assert images.all()
    offsets = np.indices(patch).reshape(3, -1).T - (np.array(patch) - 1) / 2
    scales = []
    for image, label in zip(images, labels, strict=True):
        source = image.reshape(-1, 3) - 1
        matrix = np.linalg.lstsq(offsets, source - source.mean(0))[0][patch[0] == 1 :]
        scales.append(np.linalg.norm(matrix[-1]))
        np.testing.assert_allclose(
            matrix @ matrix.T, scales[-1] ** 2 * np.eye(len(matrix)), atol=0.01
        )
        assert abs(matrix[-1, 1]) > 1e-3
        expected = ndimage.map_coordinates(Ramps(1).labels, source.T, order=0)
        assert (label.ravel() == expected).mean() > 0.97
    assert 1 / 1.3 < min(scales) < 1 < max(scales) < 1.3


def test_a_rotation_is_rigid_in_millimetres():
    spacing = np.array([3.0, 1.0, 1.0])
    images, _ = extract_patches((6, 12, 12), spacing=(3, 1, 1), rotation=30, warp_probability=1.0)
    offsets_mm = np.indices((6, 12, 12)).reshape(3, -1).T * spacing
    for image in images:
        source_mm = image.reshape(-1, 3) * spacing
        matrix = np.linalg.lstsq(offsets_mm - offsets_mm.mean(0), source_mm - source_mm.mean(0))[0]
        np.testing.assert_allclose(matrix @ matrix.T, np.eye(3), atol=0.01)
        assert abs(matrix - np.eye(3)).max() > 0.05


def test_an_elastic_warp_is_smooth_and_bounded():
    moved = extract_patches(elastic=2.0, warp_probability=1.0)[0] - Ramps.image[14:26, 14:26, 14:26]
    assert 1 < abs(moved).max() <= 2.02
    assert abs(np.diff(moved, axis=1)).max() < 4 / 3 + 0.05


def test_a_pasted_tumour_brings_its_labels_and_changes_nothing_far_from_them():
    images, labels = extract_patches(paste_probability=0.5)
    assert 0 < labels.any((1, 2, 3)).sum() < 8
    assert set(np.unique(labels)) == {0, 2}
    changed = (images != Ramps.image[14:26, 14:26, 14:26]).any(-1)
    assert changed[labels > 0].mean() > 0.9
    assert not (changed & ~ndimage.maximum_filter(labels > 0, (1, 3, 3, 3))).any()


def test_pasting_keeps_ignored_voxels_ignored_and_only_beside_the_tumour():
    class PartlyLabelled(Ramps):
        labels = np.where(np.arange(SIDE)[:, None, None] % 2, IGNORE_INDEX, Ramps(2).labels)

    images, labels = extract_patches(donor=PartlyLabelled(2), paste_probability=1.0)
    assert set(np.unique(labels)) == {0, 2, IGNORE_INDEX}
    near_tumour = ndimage.maximum_filter(labels == 2, (1, 3, 3, 3))
    assert not labels[~near_tumour].any()
    assert (images == Ramps.image[14:26, 14:26, 14:26])[~near_tumour].all()


@pytest.mark.parametrize("target", ["cuda", "tpu"])
def test_an_accelerator_skips_the_augmentations_that_a_patch_is_not_drawn_for(target):
    extra = {name: ExtraSettings(probability=0.2) for name in ("blur", "gamma")}
    settings = AugmentSettings(flips=(0, 1), extra=extra, rotation=20, paste_probability=0.1)
    sampler = Sampler([Ramps(1), Ramps(2)], 0, DataSettings(patch=(8, 8, 8)))
    indices, points = np.zeros((1, 1, 5), np.int32), np.zeros((1, 1, 5, 3), np.int32)
    coordinates = PatchCoordinates(
        indices, points, np.uint32(indices), indices == 0, indices, points
    )

    def load_batch(volumes):
        pool.volumes = volumes
        batch = jax.tree.map(lambda x: x[0, 0], pool.extract_patches(coordinates))
        augment = build_augmentation(settings)
        return augment(batch["image"].astype("float32"), batch["labels"], batch["seeds"])

    with platform.assume_platform(platform.PLATFORMS.get(target, platform.Platform())):
        pool = Pool(sampler, settings, Mesh(jax.devices()[:1], "devices"))
        pool.receive(*pool.send(0, 0))
        text = jax.jit(load_batch).trace(pool.volumes).lower(lowering_platforms=(target,)).as_text()
    assert text.count('"stablehlo.case"') == 4  # Warping, pasting and the two artefacts.
    assert f"tensor<2x{SIDE}x{SIDE}x{SIDE}x3xf16>" in text
    assert f"tensor<5x2x{SIDE}" not in text


def test_vectorised_flips_equal_sequential_ones():
    rng = np.random.default_rng(0)
    batch = (
        np.float32(rng.normal(size=(16, 3, 4, 4, 2))),
        np.uint8(rng.integers(3, size=(16, 3, 4, 4))),
    )
    settings = AugmentSettings(
        flips=(0, 2), rot90=True, extra={"gamma": ExtraSettings(probability=0.5)}
    )
    expected = jax.jit(build_augmentation(settings))(*batch, np.arange(16, dtype=np.uint32))
    with platform.assume_platform(platform.Platform()):
        actual = jax.jit(build_augmentation(settings))(*batch, np.arange(16, dtype=np.uint32))
    assert (expected[1] != batch[1]).any()
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-6)


def test_accelerator_settings_extract_the_same_patches(monkeypatch):
    everything = {"rotation": 30, "zoom": 0.3, "elastic": 2.0, "paste_probability": 0.5}
    image, labels = extract_patches(**everything)
    monkeypatch.setattr(platform, "get_current", platform.Platform)
    actual = extract_patches(devices=4, **everything)
    assert (abs(actual[0] - image) < 0.05).mean() > 0.999
    assert (actual[1] == labels).mean() > 0.999


def apply_artefact(name, image, **options):
    keys = jax.random.split(jax.random.key(0), 16)
    change = jax.jit(
        jax.vmap(
            lambda key: AUGMENTATIONS[name](key, image, np.zeros((1, 1, 1), int), **options)[0]
        )
    )
    return np.asarray(change(keys))


@pytest.mark.parametrize("name", ["gamma", "bias_field", "noise", "blur", "thick_slices"])
def test_an_artefact_changes_the_brain_and_keeps_the_background(name):
    image = np.random.default_rng(0).normal(size=(8, 10, 12, 2)).astype(np.float32)
    image[:, :2] = 0
    changed = apply_artefact(name, image)
    assert not changed[:, :, :2].any()
    assert 0.03 < (changed - image).std() < 1
    assert abs((changed - image).mean()) < 0.05


def test_blurring_is_scipys_gaussian():
    image = np.full((1, 1, 21, 1), 1, np.float32)
    image[0, 0, 10] = 2
    for line in apply_artefact("blur", image, sigma=2.0).reshape(16, 21) - 1:
        sigma = np.sqrt(-0.5 / np.log(max(line[11], 1e-9) / line[10]))
        np.testing.assert_allclose(
            line, ndimage.gaussian_filter1d(image.ravel() - 1, sigma), atol=2e-3
        )


def test_gamma_keeps_the_order_of_intensities():
    ramp = np.linspace(-2.5, 6, 20, dtype=np.float32).reshape(1, 1, 20, 1)
    assert (np.diff(apply_artefact("gamma", ramp), axis=3) > 0).all()


@pytest.mark.parametrize("sequences", [("flair", "t1", "t1ce"), ("t1ce", "t2", "t1")])
def test_enhancement_is_weakened_by_sequence_name(sequences):
    values = {"flair": [2, 2, 2], "t2": [2, 2, 2], "t1": [0.5, 1, 0], "t1ce": [2.5, -1, 0]}
    image = np.float32([values[name] for name in sequences]).T[None, None]
    changed = apply_artefact("enhancement", image, sequences=sequences)[:, 0, 0]
    is_changed = (changed != image[0, 0]).any(0)
    assert np.argwhere(is_changed).tolist() == [[0, sequences.index("t1ce")]]
    assert 1 <= changed[:, is_changed].min() < 1.5 < changed[:, is_changed].max() < 2.5


def test_enhancement_needs_both_t1_sequences():
    image = np.float32([[[[0.5, 2.5]]]])
    assert (apply_artefact("enhancement", image, sequences=("t2", "t1ce")) == image).all()


def test_hyperintensities_are_compressed_in_order_and_the_rest_is_kept():
    ramp = np.arange(-2, 6, dtype=np.float32).reshape(1, 1, 8, 1)
    changed = apply_artefact("hyperintensities", ramp, sequences=["t2"]).reshape(16, 8)
    assert (apply_artefact("hyperintensities", ramp, sequences=["CT"]) == ramp).all()
    assert (changed[:, :3] == [-2, -1, 0]).all()
    slopes = np.diff(changed[:, 3:])
    np.testing.assert_allclose(slopes, np.broadcast_to(slopes[:, :1], slopes.shape), atol=1e-5)
    assert 0.25 <= slopes.min() < 0.5 < slopes.max() <= 1
