"""The baselines and nnU-Net's loss, against MONAI, nnU-Net and SciPy. Values and gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from brats_jax.errors import UserError
from brats_jax.heads import SigmoidHead, SoftmaxHead
from brats_jax.labels import IGNORE_INDEX, RELEASES
from brats_jax.losses.named import LOSSES, make_loss
from brats_jax.losses.voxels import Voxels
from brats_jax.ops.nearest import compute_surface_distances

torch = pytest.importorskip("torch")
vars(torch.jit).setdefault("interface", lambda cls: cls)  # MONAI 1.6 needs it; torch 2.16 lacks it.
monai_losses = pytest.importorskip("monai.losses")
nnunet_losses = pytest.importorskip("nnunetv2.training.loss.compound_losses")

SIGMOID, SOFTMAX = (head("main", RELEASES["2021"].scheme) for head in (SigmoidHead, SoftmaxHead))
BOTH_HEADS = pytest.mark.parametrize("head", [SIGMOID, SOFTMAX], ids=["sigmoid", "softmax"])
SPACING = (3.1, 1.0, 1.37)  # Few voxels are equally far from two lesions.


def make_labels(shape=(3, 6, 12, 11)):
    """Returns nested lesions. The last sample has none."""
    field = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), (0, 1, 1, 1))
    labels = np.digitize(field, np.quantile(field, [0.85, 0.92, 0.96]))
    labels[-1] = 0
    return labels


LABELS = make_labels()


def make_logits(head, labels=LABELS):
    noise = np.random.default_rng(1).normal(size=(*labels.shape, len(head.classes)))
    return np.float32(2 * head.channels().g(jnp.asarray(labels)) - 1 + 1.5 * noise)


def to_torch(array):
    return torch.tensor(np.moveaxis(array, -1, 1), dtype=torch.float32)


def get_regions(labels=LABELS):
    return to_torch(labels[..., None] > np.arange(3))


def compute_region_probabilities(logits):
    if logits.shape[1] == 3:
        return logits.sigmoid()
    return torch.stack([logits.softmax(1)[:, i:].sum(1) for i in (1, 2, 3)], 1)


def assert_matches(compute_loss, compute_reference, logits, tolerance=1e-4):
    reference_logits = to_torch(logits).requires_grad_()
    expected = compute_reference(reference_logits)
    expected.backward()
    actual, gradient = jax.jit(jax.value_and_grad(compute_loss))(logits)
    assert actual == pytest.approx(expected.item(), rel=tolerance)
    error = (to_torch(gradient) - reference_logits.grad).norm() / reference_logits.grad.norm()
    assert error < 10 * tolerance


def bind_loss(name, head, labels=LABELS, on="regions", spacing=1.0, **options):
    return lambda logits: LOSSES[name](
        Voxels.from_head(head, logits, labels, on=on, spacing=spacing), **options
    )


@pytest.mark.parametrize(("head", "ignore"), [(SIGMOID, False), (SOFTMAX, False), (SOFTMAX, True)])
def test_nnunet_loss_is_that_of_nnunet_plus_one(head, ignore):
    labels = LABELS.copy()
    if ignore:
        labels[:, ::2] = IGNORE_INDEX
    dice = {"batch_dice": False, "smooth": 1e-5, "ddp": False, "do_bg": head is SIGMOID}
    if head is SIGMOID:
        reference, targets = nnunet_losses.DC_and_BCE_loss({}, dice), get_regions()
    else:
        reference = nnunet_losses.DC_and_CE_loss(
            dice,
            {},
            ignore_label=IGNORE_INDEX,
            dice_class=nnunet_losses.MemoryEfficientSoftDiceLoss,
        )
        targets = to_torch(labels[..., None])
    loss = functools.partial(make_loss("nnunet", head, encoding="indices"), labels=labels)
    assert_matches(loss, lambda x: 1 + reference(x, targets), make_logits(head))


@BOTH_HEADS
def test_ace_matches_monai(head):
    def compute_reference(logits):
        return monai_losses.HardL1ACELoss()(compute_region_probabilities(logits), get_regions())

    assert_matches(bind_loss("ace", head), compute_reference, make_logits(head))


@BOTH_HEADS
def test_hausdorff_matches_monai(head):
    def compute_reference(logits):
        loss = monai_losses.LogHausdorffDTLoss(include_background=True)
        return loss(compute_region_probabilities(logits), get_regions())

    assert_matches(bind_loss("hausdorff_dt", head, log=True), compute_reference, make_logits(head))


@pytest.mark.parametrize("rank", [2, 3])
def test_nacl_matches_monai(rank):
    labels = LABELS[:, :1] if rank == 2 else LABELS
    reference, targets = monai_losses.NACLLoss(4, rank), torch.tensor(labels).squeeze(1)
    loss = bind_loss("nacl", SOFTMAX, labels, "classes")
    assert_matches(loss, lambda x: reference(x.squeeze(2), targets), make_logits(SOFTMAX, labels))


def test_nacl_of_sigmoids_is_the_sum_of_monais_two_class_losses():
    def compute_reference(logits):
        loss, total = monai_losses.NACLLoss(2, 3), 0
        for z, mask in zip(logits.unbind(1), get_regions().long().unbind(1), strict=True):
            # The background's logit is free. Its optimum satisfies its own constraint.
            background = loss.get_constr_target(mask)[:, 0]
            total += loss(torch.stack([background, background + z], 1), mask)
        return total

    loss = bind_loss("nacl", SIGMOID, on="classes")
    assert_matches(loss, compute_reference, make_logits(SIGMOID))


def test_nacl_rejects_channels_that_are_not_the_logits():
    with pytest.raises(UserError, match="on=classes"):
        bind_loss("nacl", SIGMOID, on=("ET", "TC", "WT"))(make_logits(SIGMOID))


@BOTH_HEADS
def test_dice_semimetric_matches_monai_on_smoothed_labels(head):
    regions = get_regions()
    dilated, eroded = (s * torch.max_pool3d(s * regions, 3, 1, 1) for s in (1, -1))
    soft_labels = torch.where(dilated != eroded, 0.6 * regions + 0.2, regions)

    def compute_reference(logits):
        loss = monai_losses.DiceLoss(soft_label=True, batch=True)
        return loss(compute_region_probabilities(logits), soft_labels)

    loss = bind_loss("dice_semimetric", head, smoothing=0.4)
    assert_matches(loss, compute_reference, make_logits(head))


def test_dice_semimetric_is_zero_at_its_soft_labels():
    voxels = Voxels.from_head(SIGMOID, make_logits(SIGMOID), LABELS)
    assert LOSSES["dice_semimetric"](voxels, soft_labels=voxels.p) == 0


def compute_reference_component_dice_ce(logits):
    losses = []
    for p, g in zip(
        *(x.flatten(0, 1) for x in (compute_region_probabilities(logits), get_regions())),
        strict=True,
    ):
        lesions, _ = ndimage.label(g, np.ones((3, 3, 3)))
        nearest = ndimage.distance_transform_edt(lesions == 0, SPACING, False, True)
        cells = lesions[*nearest]
        by_cell = [
            1
            - 2 * (p * g)[cell].sum() / (p + g)[cell].sum()
            + torch.nn.functional.binary_cross_entropy(p[cell], g[cell])
            for cell in (torch.tensor(cells == number) for number in np.unique(cells))
        ]
        losses.append(torch.stack(by_cell).mean())
    return torch.stack(losses).mean()


def test_component_dice_ce_matches_scipys_voronoi_cells():
    loss = bind_loss("component_dice_ce", SOFTMAX, spacing=SPACING)
    assert_matches(loss, compute_reference_component_dice_ce, make_logits(SOFTMAX), 2e-3)


def test_block_cells_are_exact_where_their_boundary_is_between_blocks():
    labels = np.zeros((1, 1, 5, 15), int)
    labels[..., :2] = labels[..., 6:8] = 1  # The cells meet between the columns 3 and 4.

    @jax.jit
    def count_voxels(labels):
        voxels = Voxels.from_head(SIGMOID, jnp.zeros((*labels.shape, 3)), labels, on="WT")
        return voxels.sum_by_cell(jnp.ones_like(voxels.g), exact=False)[0]

    assert count_voxels(labels)[0, :3, 0].tolist() == [20, 55, 0]


@pytest.mark.parametrize(
    ("shape", "spacing"),
    [((18, 45, 50), (1.0, 1.0, 1.0)), ((7, 45, 50), SPACING), ((1, 45, 50), (5.0, 0.5, 0.5))],
)
def test_approximate_distances_are_exact_nearby_and_never_too_small(shape, spacing):
    mask = make_labels((2, *shape))[0] > 2
    mask[..., 20:] = False
    expected = sum(ndimage.distance_transform_edt(side, spacing) for side in (mask, ~mask))
    compute = jax.jit(lambda m: compute_surface_distances(m, ~m, spacing, exact=False))
    actual = np.sqrt(compute(mask[None, ..., None])[0, ..., 0])
    is_near = expected < 2.9 * min(spacing)
    np.testing.assert_allclose(actual[is_near], expected[is_near], rtol=1e-5)
    assert (actual > expected - 1e-3).all()
    assert actual.mean() < 1.03 * expected.mean()
