"""The ignore label, the spacing and the encoding of labels."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage, special
from support import ROOT

from brats_jax.errors import UserError
from brats_jax.heads import HEADS, SigmoidHead, SoftmaxHead
from brats_jax.labels import IGNORE_INDEX, RELEASES
from brats_jax.losses.named import LOSSES, make_loss
from brats_jax.losses.voxels import Voxels
from brats_jax.ops.logistic import compute_sigmoid
from brats_jax.ops.segments import sum_segments

SCHEMA = RELEASES["2021"].scheme
HEAD = SigmoidHead("main", SCHEMA)
RNG = np.random.default_rng(0)
LABELS = RNG.choice(4, (4, 1, 6, 8), p=[0.7, 0.1, 0.1, 0.1])
LOGITS = RNG.normal(size=(*LABELS.shape, 3)).astype(np.float32)


@pytest.mark.parametrize("name", ["cc_dice_ce", "dice_ace", "soft_dice", "nacl", "hausdorff"])
def test_baseline_skips_padding_and_ignored_voxels_on_two_devices(name):
    labels, loss = LABELS.copy(), make_loss(name, HEAD, encoding="indices", spacing=(4, 1, 2))
    labels[:, :, 2] = labels[1] = IGNORE_INDEX
    is_ignored = labels == IGNORE_INDEX
    expected, expected_gradient = jax.jit(jax.value_and_grad(loss))(LOGITS[::2], labels[::2])

    def compute_on_device(logits, labels, mask):
        return jax.value_and_grad(loss)(logits, labels, sample_mask=mask, axis_name="devices")

    arrays = np.where(is_ignored[..., None], np.nan, LOGITS), labels, np.arange(4) < 3
    halves = (x.reshape(2, 2, *x.shape[1:]) for x in arrays)
    values, gradients = jax.pmap(compute_on_device, "devices")(*halves)
    gradients = np.reshape(gradients, LOGITS.shape) / 2
    np.testing.assert_allclose(values, expected, rtol=1e-5)
    np.testing.assert_allclose(gradients[::2], expected_gradient, rtol=1e-3, atol=1e-7)
    assert not gradients[is_ignored].any()
    assert not gradients[3].any()


class TableHead(SoftmaxHead):
    def targets(self, labels, background_mask):
        return jnp.arange(4)[labels]


@pytest.mark.parametrize("head_class", [*HEADS.values(), TableHead])
def test_every_head_keeps_the_ignore_label(head_class):
    labels = jnp.array([[[[IGNORE_INDEX, IGNORE_INDEX, 3]]]], jnp.uint8)
    targets = head_class("main", SCHEMA).encode_labels(
        labels, jnp.array([[[[True, False, False]]]])
    )
    assert (targets == IGNORE_INDEX).ravel().tolist() == [True, True, False]


def test_a_batch_without_labelled_voxels_has_no_loss():
    loss = jax.jit(jax.value_and_grad(make_loss("dice_bce", HEAD, encoding="indices")))
    value, gradient = loss(LOGITS, np.full_like(LABELS, IGNORE_INDEX))
    assert value == 0
    assert not gradient.any()


@pytest.mark.parametrize("spacing", [(6.0, 2.0, 2.0), (0.5, 0.5, 0.5), (2.0, 2.0, 2.0)])
def test_distances_are_in_millimetres(spacing):
    mask = np.zeros((6, 14, 40), bool)
    mask[1:5, 2:9, 1:6] = True
    voxels = Voxels.from_head(HEAD, np.zeros((1, *mask.shape, 3)), mask[None], spacing=spacing)
    depth, distance = (
        ndimage.distance_transform_edt(m, spacing).clip(0, 15) for m in (mask, ~mask)
    )
    expected = np.where(mask, min(spacing) - depth, distance)
    np.testing.assert_allclose(voxels.distance[0, ..., 0], expected, atol=1e-4)


@pytest.mark.parametrize("release", ["2021", "2023-gli", "decathlon"])
def test_a_files_label_values_give_the_loss_of_their_tissues(release):
    values = RELEASES[release].get_value_lookup(SCHEMA)[LABELS].astype(float)
    p, g = special.expit(LOGITS), LABELS[..., None] > np.arange(3)
    dice = 2 * (p * g).sum((0, 1, 2, 3)) / (p + g).sum((0, 1, 2, 3))
    expected = 1 - dice.mean() - np.log(np.where(g, p, 1 - p)).mean()
    loss = make_loss("dice_bce", HEAD, encoding=release)
    assert loss(LOGITS, values) == pytest.approx(expected, rel=1e-5)
    voxels = Voxels.from_head(HEAD, LOGITS, values, encoding=release)
    assert LOSSES["dice_bce"](voxels) == pytest.approx(expected, rel=1e-5)


def test_a_named_loss_rejects_arguments_that_would_give_a_wrong_number():
    loss = make_loss("dice_bce", HEAD, encoding="2021")
    with pytest.raises(UserError, match=r"release 2021, \[0, 1, 2, 4\]; got \[3\]"):
        loss(LOGITS, LABELS)
    assert np.isnan(jax.jit(loss)(LOGITS, LABELS))
    with pytest.raises(UserError, match="Select a head"):
        loss({"main": LOGITS}, LABELS)
    with pytest.raises(UserError, match="from_head"):
        LOSSES["dice_bce"](Voxels(np.zeros((*LABELS.shape, 4)), LABELS))
    with pytest.raises(UserError, match=r"spacing .* got \(1, 0, 1\)"):
        Voxels.from_head(HEAD, LOGITS, LABELS, spacing=(1, 0, 1))


def test_the_manuals_example_gives_the_value_by_hand():
    source, names = (
        re.findall(r"```python\n(.*?)```", (ROOT / "docs/losses.md").read_text("utf-8"), re.S)[2],
        {},
    )
    exec(source, names)
    assert names["value"] == pytest.approx(1 / 3 + np.log(2), rel=1e-5)


def test_sigmoid_and_its_logarithms_match_scipy():
    x = np.float32([*np.linspace(-30, 30, 601), -1e4, 1e4])
    expected = special.expit(x), special.log_expit(x), special.log_expit(-x)
    np.testing.assert_allclose(compute_sigmoid(jnp.asarray(x)), expected, rtol=2e-6)
    _, tangents = jax.jvp(compute_sigmoid, (x,), (np.ones_like(x),))
    p = expected[0]
    np.testing.assert_allclose(tangents, (p * (1 - p), 1 - p, -p), atol=3e-7)


def test_segment_sums_match_bincount():
    segments, values = RNG.integers(0, 50, (1, 2, 3, 70, 1)), RNG.normal(size=(1, 2, 3, 70, 1))
    actual = jax.jit(sum_segments, static_argnums=2)(values, segments, 50)[0, :, 0]
    np.testing.assert_allclose(actual, np.bincount(segments.ravel(), values.ravel()), atol=1e-5)
