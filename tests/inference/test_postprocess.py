"""Post-processing, on generated labels and probabilities."""

import numpy as np
import pytest
from scipy import ndimage

from brats_jax.config.predict_settings import ComponentFilterSettings, ComponentThresholds
from brats_jax.inference import omnet_postprocess, padded_volume, postprocess
from brats_jax.inference.components import remove_low_confidence_components
from brats_jax.inference.prediction import Prediction
from brats_jax.labels import RELEASES, LabelSchema

SCHEMA = RELEASES["2021"].scheme
OEDEMA, NON_ENHANCING, ENHANCING = 1, 2, 3


def filter_labels(labels, probabilities, schema=SCHEMA, voxel_mm3=1.0):
    return remove_low_confidence_components(
        labels, lambda _: probabilities, schema, voxel_mm3, ComponentFilterSettings()
    )


def create_tumour():
    """Returns labels and probabilities of confident oedema, with background at depths 0 and 1."""
    labels = np.zeros((30, 30, 300), np.uint8)
    labels[2:] = OEDEMA
    return labels, np.ones(labels.shape, np.float32)


@pytest.mark.parametrize(
    ("values", "voxel_mm3", "is_kept"),
    [
        ([0.95] * 4, 1, True),
        ([0.95] * 3, 1, False),
        ([0.95], 8, True),
        ([0.95] * 20 + [0.6] * 80, 1, True),
        ([0.95] * 19 + [0.6] * 81, 1, False),
        ([0.55] * 250, 1, True),
        ([0.85] * 249, 1, False),
    ],
)
def test_an_isolated_component_is_removed_if_small_and_low_confidence(values, voxel_mm3, is_kept):
    labels, probabilities = create_tumour()
    labels[0, 0, : len(values)], probabilities[0, 0, : len(values)] = ENHANCING, values
    filtered, removed_count = filter_labels(labels, probabilities, voxel_mm3=voxel_mm3)
    assert (np.count_nonzero(filtered[0]), removed_count) == (
        (len(values), 0) if is_kept else (0, 1)
    )
    np.testing.assert_array_equal(filtered[1:], labels[1:])


@pytest.mark.parametrize("tissue", [NON_ENHANCING, ENHANCING])
def test_a_kept_tumour_keeps_a_region_that_has_only_weak_components(tissue):
    """A strong component in another tumour does not count."""
    labels, probabilities = create_tumour()
    labels[0, 0], labels[9, 9, :30], labels[20, 20, :5] = tissue, tissue, tissue
    probabilities[9, 9], probabilities[20, 20] = 0.6, 0.6
    np.testing.assert_array_equal(filter_labels(labels, probabilities)[0], labels)


def test_a_weak_component_beside_a_strong_one_takes_the_enclosing_tissue():
    labels, probabilities = create_tumour()
    labels[5:12], labels[5, 5] = NON_ENHANCING, ENHANCING
    expected = labels.copy()
    for depth in (10, 28):
        labels[depth, 28, :3], probabilities[depth, 28] = ENHANCING, 0.6
    np.testing.assert_array_equal(filter_labels(labels, probabilities)[0], expected)


@pytest.mark.parametrize(("voxel_count", "is_kept"), [(249, False), (250, True)])
def test_high_thresholds_remove_only_small_components_inside_a_tumour(voxel_count, is_kept):
    labels, probabilities = create_tumour()
    labels[5, 5], labels[20, 20, :voxel_count], probabilities[20, 20] = ENHANCING, ENHANCING, 0.6
    regions = {name: ComponentThresholds(min_volume_mm3=1000) for name in SCHEMA.region_names}
    settings = ComponentFilterSettings(regions=regions)
    filtered, _ = remove_low_confidence_components(
        labels, lambda _: probabilities, SCHEMA, 1.0, settings
    )
    assert (filtered[20] == ENHANCING).any() == is_kept


def test_a_weak_core_is_kept_if_it_holds_the_only_enhancing_tumour():
    labels, probabilities = create_tumour()
    labels[5, 5], labels[28, 28, :3], probabilities[28, 28] = NON_ENHANCING, ENHANCING, 0.6
    np.testing.assert_array_equal(filter_labels(labels, probabilities)[0], labels)


def test_a_strong_inner_component_keeps_a_weak_tumour():
    labels, probabilities = np.ones((1, 1, 100), np.uint8), np.full((1, 1, 100), 0.6)
    labels[..., :5], probabilities[..., :5] = ENHANCING, 0.95
    np.testing.assert_array_equal(filter_labels(labels, probabilities)[0], labels)


@pytest.mark.parametrize("liver_tissues", [("liver",), ("liver", "mass")])
def test_a_lesion_in_an_organ_leaves_no_hole(liver_tissues):
    regions = ("liver", liver_tissues), ("mass", ("mass",))
    schema = LabelSchema(("CT",), ("background", "liver", "mass"), regions)
    labels, probabilities = create_tumour()
    labels[9, 9, :5], probabilities[9, 9] = 2, 0.6
    expected = labels.copy()
    labels[0, 0, :5], probabilities[0, 0] = 2, 0.6
    np.testing.assert_array_equal(filter_labels(labels, probabilities, schema)[0], expected)


@pytest.mark.parametrize("seed", range(5))
def test_no_thresholds_empty_a_region_in_a_kept_tumour(seed):
    rng = np.random.default_rng(seed)
    noise = ndimage.gaussian_filter(rng.normal(size=(40, 40, 40)), 1.5)
    labels = np.digitize(noise / noise.std(), [1.3, 1.9, 2.4]).astype(np.uint8)
    probabilities = rng.uniform(0.5, 1, labels.shape)
    regions = {
        name: ComponentThresholds(min_volume_mm3=int(rng.integers(20, 80)))
        for name in SCHEMA.region_names
    }
    settings = ComponentFilterSettings(regions=regions)
    filtered, removed_count = remove_low_confidence_components(
        labels, lambda _: probabilities, SCHEMA, 1.0, settings
    )
    tumour_ids, tumour_count = ndimage.label(filtered, np.ones((3, 3, 3)))
    assert min(removed_count, tumour_count) > 0
    for region in SCHEMA.region_names:
        before, after = (
            {*tumour_ids[SCHEMA.get_mask(a, region)]} - {0} for a in (labels, filtered)
        )
        assert before == after


@pytest.mark.parametrize(("largest", "removed", "kept"), [(1000, 99, 100), (30_000, 1999, 2000)])
def test_small_components_are_removed(largest, removed, kept):
    labels = np.zeros((5, 1, 30_000), np.uint8)
    labels[0, 0, :largest], labels[2, 0, :removed], labels[4, 0, :kept] = 1, 3, 2
    filtered, _ = omnet_postprocess.remove_small_components(labels, SCHEMA)
    assert np.bincount(filtered.ravel(), minlength=4)[1:].tolist() == [largest, kept, 0]


@pytest.mark.parametrize(("enhancing_count", "relabelled_count"), [(4, 30), (5, 0)])
def test_dark_oedema_becomes_core_where_little_enhances(enhancing_count, relabelled_count):
    labels, image = np.ones((1, 1, 100), np.uint8), np.ones((1, 1, 100, 4), np.float16)
    labels[..., -enhancing_count:], image[..., :30, 2] = ENHANCING, -1
    relabelled = omnet_postprocess.relabel_dark_oedema(labels, image, SCHEMA)
    assert np.flatnonzero(relabelled == NON_ENHANCING).tolist() == [*range(relabelled_count)]


@pytest.mark.parametrize("method", ["unsure", "both"])
@pytest.mark.parametrize("tissue", ["background", "cavity"])
def test_a_prediction_without_tumour_is_unchanged(method, tissue):
    schema = RELEASES["2024-gli"].scheme
    volume = padded_volume.load_image(np.ones((2, 2, 2, 4), np.float16))
    probabilities = np.zeros((len(schema.tissues), *volume.foreground.shape), np.float32)
    probabilities[schema.tissues.index(tissue)] = 1
    result = postprocess.apply_postprocessing(
        method,
        Prediction.from_probabilities(volume, schema, probabilities),
        1.0,
        ComponentFilterSettings(),
    )
    assert (result.labels == schema.tissues.index(tissue)).all()
