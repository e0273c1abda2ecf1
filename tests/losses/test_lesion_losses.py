"""Losses by sample and by lesion, against SciPy and reference implementations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage, special

from brats_jax.api import LOSSES, SigmoidHead, SoftmaxHead, Voxels
from brats_jax.labels import RELEASES
from brats_jax.ops.components import find_components

SCHEMA = RELEASES["2021"].scheme


def label_components(mask):
    return ndimage.label(mask, np.ones((3, 3, 3)))


def make_spiral(size):
    """Returns one 1-voxel-wide spiral, the worst case for label propagation."""
    mask, (y, x), (dy, dx) = np.zeros((size, size), bool), (0, 0), (0, 1)
    for length in [size - 1, *np.repeat(range(size - 1, 0, -2), 2)]:
        for _ in range(length):
            mask[y, x], y, x = True, y + dy, x + dx
        dy, dx = dx, -dy
    return mask


@pytest.mark.parametrize("shape", [(7, 21, 22), (1, 64, 65), (2, 1, 9), (1, 1, 1)])
def test_components_match_scipy(shape):
    rng, side = np.random.default_rng(0), min(shape[1:])
    isolated, spirals = np.zeros((2, *shape), bool)
    isolated[::2, ::2, ::2] = True  # The maximum component count.
    spirals[::2, :side, :side] = make_spiral(side)
    noise = [rng.random(shape) < density for density in (0, 0.03, 0.1, 0.15, 0.3, 0.4, 0.5, 1)]
    masks = np.stack([isolated, spirals, spirals[::-1, ::-1, ::-1], *noise])
    values = rng.normal(size=masks.shape).astype(np.float32)

    @jax.jit
    def find_and_sum(masks, values):
        components = find_components(jnp.moveaxis(masks, 0, -1)[None])
        sums = components.sum_per_component(jnp.moveaxis(values, 0, -1)[None])
        return jnp.moveaxis(components.get_labels()[0], -1, 0), sums[0].T

    for mask, weights, component_labels, sums in zip(
        masks, values, *jax.device_get(find_and_sum(masks, values)), strict=True
    ):
        expected, count = label_components(mask)
        np.testing.assert_array_equal(component_labels > 0, mask)
        pairs = {*zip(expected[mask], component_labels[mask], strict=True)}
        assert len(pairs) == len({*component_labels[mask]}) == count
        np.testing.assert_allclose(
            sums,
            np.bincount(component_labels.ravel(), weights.ravel(), len(sums) + 1)[1:],
            atol=1e-3,
        )


def compute_reference_sample_dice(p, g):
    return np.mean(
        [1 - (2 * (a * b).sum() + 1e-5) / ((a + b).sum() + 1e-5) for a, b in zip(p, g, strict=True)]
    )


def compute_reference_blob(p, g):
    by_patch = []
    for predicted, reference in zip(p, g, strict=True):
        (lesions, count), losses = label_components(reference), []
        for number in range(1, count + 1):
            lesion = lesions == number
            masked = predicted * (lesion | ~reference)
            losses.append(1 - 2 * (masked * lesion).sum() / (masked.sum() + lesion.sum()))
        by_patch += [np.mean(losses)] if count else []
    return np.mean(by_patch)


def compute_reference_inverse_weighting(p, g):
    weights = []
    for lesions, count in map(label_components, g):
        weights.append(lesions.size / ((count + 1) * np.bincount(lesions.ravel())[lesions]))
    return np.mean(np.clip(weights, 1, 20) * -np.log(np.where(g, p, 1 - p)))


@pytest.mark.parametrize(
    ("name", "compute_reference", "options", "head", "shape"),
    [
        ("sample_dice", compute_reference_sample_dice, {}, SoftmaxHead, (3, 5, 6)),
        ("blob", compute_reference_blob, {}, SoftmaxHead, (4, 7, 8)),
        ("blob", compute_reference_blob, {}, SigmoidHead, (1, 12, 12)),
        (
            "inverse_weighting",
            compute_reference_inverse_weighting,
            {"largest_weight": 20},
            SigmoidHead,
            (4, 7, 8),
        ),
    ],
)
def test_losses_match_reference_on_two_devices_with_padding(
    name, compute_reference, options, head, shape
):
    rng, head = np.random.default_rng(0), head("main", SCHEMA)
    densities = np.reshape([0.05, 0, 0.15, 0.3], (-1, 1, 1, 1))  # The second patch has no lesion.
    labels = rng.integers(1, 4, (4, *shape)) * (rng.random((4, *shape)) < densities)
    logits = rng.normal(size=(*labels.shape, len(head.classes))).astype(np.float32)
    if isinstance(head, SigmoidHead):
        p = special.expit(logits)
    else:
        p = special.softmax(logits, -1) @ (np.arange(4)[:, None] > np.arange(3))
    expected = np.mean(
        [compute_reference(p[:3, ..., region], labels[:3] > region) for region in range(3)]
    )

    def compute_loss(logits, labels, sample_mask):
        voxels = Voxels(logits, labels, head.select_channels("regions"), sample_mask, "devices")
        return LOSSES[name](voxels, **options)

    halves = (x.reshape(2, 2, *x.shape[1:]) for x in (logits, labels, np.arange(4) < 3))
    assert jax.pmap(compute_loss, "devices")(*halves).tolist() == pytest.approx(
        [expected] * 2, rel=1e-4
    )


def test_blob_weights_small_and_large_lesions_equally():
    labels = np.zeros((1, 1, 8, 8), int)
    labels[..., :5, :5] = labels[..., 7, 7] = 1

    @jax.jit
    def compute_loss(predicted):
        logits = 50 * jax.nn.one_hot(predicted, 4)
        voxels = Voxels(logits, labels, SoftmaxHead("main", SCHEMA).select_channels("WT"))
        return LOSSES["blob"](voxels), voxels.lesion_sizes[0, voxels.lesions[0, 0, 2, 2, 0] - 1, 0]

    for missed in (np.s_[..., 7, 7], np.s_[..., :5, :5]):
        assert compute_loss(jnp.array(labels).at[missed].set(0)) == pytest.approx(
            (0.5, 25), rel=1e-4
        )
