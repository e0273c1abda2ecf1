"""Intensity normalisation: outliers, and the channel names of nnU-Net."""

import json

import numpy as np
import pytest
from support import LPS, save

from brats_jax.data.cache import cache_cases
from brats_jax.data.grids import Grid
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.data.normalisation import (
    ChannelNormalisation,
    dump_normalisations,
    fit_normalisations,
    parse_normalisations,
)
from brats_jax.data.scans import Scan, read_scan
from brats_jax.data.volumes import preprocess_scan
from brats_jax.errors import UserError
from brats_jax.inference import padded_volume
from brats_jax.labels import SEQUENCES

ROBUST = (ChannelNormalisation("robust_zscore"),)


def create_scan(image):
    return Scan(Grid(image.shape[::-1], LPS), {"image": image}, None)


def preprocess_on_host_and_device(scan, sequences, normalisations):
    """Returns the host's result, after checking that the device's equals it."""
    image, _ = preprocess_scan(scan, sequences, 1.0, normalisations)
    volume, _ = padded_volume.load_scan(scan, sequences, 1.0, normalisations)
    np.testing.assert_allclose(volume.fetch_unpadded(volume.image), image, rtol=1e-3, atol=1e-5)
    return image


@pytest.mark.parametrize("sequences", [SEQUENCES, SEQUENCES[1:]])
def test_robust_zscore_equals_plain_zscore_without_outliers(sequences, phantoms):
    scan = read_scan(find_cases(phantoms)[0], sequences, with_ground_truth=False)
    robust = preprocess_on_host_and_device(scan, SEQUENCES, ROBUST * 4)
    np.testing.assert_array_equal(robust, preprocess_on_host_and_device(scan, SEQUENCES, ()))


@pytest.mark.parametrize(
    ("value", "voxel_count"), [(32767, 200), (32767, 1200), (1500, 200), (-9000, 200), (1e30, 1)]
)
def test_outliers_do_not_move_other_voxels(value, voxel_count):
    image = np.random.default_rng(0).normal(500, 50, (32, 32, 32)).astype(np.float32)
    expected = (image - image.mean()) / image.std()
    image.ravel()[:voxel_count] = value
    actual = preprocess_on_host_and_device(create_scan(image), ["image"], ROBUST).ravel()
    np.testing.assert_allclose(actual[voxel_count:], expected.ravel()[voxel_count:], atol=0.02)
    assert 10 < abs(actual[0]) < (20 if abs(value) < 1e5 else 100)


def test_outliers_keep_their_order_and_a_sparse_mask_has_none():
    image = np.random.default_rng(0).normal(500, 50, (16, 16, 16)).astype(np.float32)
    image[0, 0, :3] = 2000, 4000, 8000
    actual, _ = preprocess_scan(create_scan(image), ["image"], 1.0, ROBUST)
    assert (np.diff(actual[0, 0, :3, 0]) > 0.5).all()
    mask = create_scan(1 + (image > 1000).astype(np.uint8))
    np.testing.assert_array_equal(
        *(preprocess_scan(mask, ["image"], 1.0, n)[0] for n in (ROBUST, ()))
    )


def test_nnunet_channel_names_select_their_definitions(tmp_path):
    """The labelled voxels are 0 to 999 in one case and 1,000 to 1,999, twice, in the other."""
    names = ["CT", "noNorm", "rescale_to_0_1", "rgb_to_0_1", "ADC"]
    description = {"channel_names": dict(enumerate(names)), "labels": {"background": 0, "mass": 1}}
    (tmp_path / "dataset.json").write_text(json.dumps(description))
    for index in range(2):
        channels = np.random.default_rng(index).integers(1, 200, (5, 30, 10, 10)).astype(np.int16)
        labels = np.zeros((30, 10, 10), np.uint8)
        labels[: 10 + 10 * index], channels[0, -1], channels[0, -2] = 1, -1000, 3000
        channels[0][labels > 0] = np.tile(np.arange(1000), 1 + index) + 1000 * index
        save(tmp_path / "labelsTr" / f"case{index}.nii.gz", labels)
        for channel, image in enumerate(channels):
            save(tmp_path / "imagesTr" / f"case{index}_{channel:04d}.nii.gz", image)
    cases = find_cases(tmp_path)
    normalisations = fit_normalisations(cases, names)
    ct, unchanged, rescaled, rgb, adc = (channel.T.astype(float) for channel in channels)
    pooled = np.arange(2000)
    expected = [
        (ct.clip(*np.percentile(pooled, [0.5, 99.5])) - pooled.mean()) / pooled.std(),
        unchanged,
        (rescaled - rescaled.min()) / np.ptp(rescaled),
        rgb / 255,
        (adc - adc.mean()) / adc.std(),
    ]
    scan = read_scan(cases[1], names, with_ground_truth=False)
    actual = preprocess_on_host_and_device(scan, names, normalisations)
    np.testing.assert_allclose(actual, np.stack(expected, -1), atol=2e-3)

    schema = cases[1].release.scheme
    cached, plain = (cache_cases(cases, schema, 1.0, n)[1] for n in (normalisations, ()))
    np.testing.assert_array_equal(cached.image, actual)
    assert cached.image_digest == plain.image_digest
    stored = json.loads(json.dumps(dump_normalisations(normalisations)))
    assert parse_normalisations(stored, names) == normalisations


def test_zero_is_predicted_in_a_channel_that_is_not_zscored():
    image = np.eye(8, dtype=np.float32)[None].repeat(8, 0)
    normalisations = (ChannelNormalisation("nonorm"),)
    volume, _ = padded_volume.load_scan(create_scan(image), ["image"], 1.0, normalisations)
    assert volume.foreground.sum() == volume.fetch_unpadded(volume.foreground).sum() == image.size


@pytest.mark.parametrize(("method", "maximum"), [("rgb_to_0_1", 256), ("nonorm", 70_000)])
def test_values_outside_the_range_of_a_method_are_refused(method, maximum):
    scan = create_scan(np.linspace(1, maximum, 64).reshape(4, 4, 4))
    with pytest.raises(UserError, match=rf"got \[1, {maximum}\]"):
        preprocess_scan(scan, ["image"], 1.0, (ChannelNormalisation(method),))


@pytest.mark.parametrize(
    "stored", [[{"method": "other"}], [{"method": "ct", "std": 0}], [{"method": "ct"}] * 2, "ct"]
)
def test_invalid_stored_normalisations_are_refused(stored):
    with pytest.raises(UserError, match="normalisations"):
        parse_normalisations(stored, ["CT"])
