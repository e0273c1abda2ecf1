import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage, special
from support import SLICES, plan_of

from brats_jax.api import LOSSES, Learnt, UserError, Voxels, check_loss
from brats_jax.config.loading import to_json_value
from brats_jax.config.loss_settings import TermSettings
from brats_jax.config.named_losses import NAMED_LOSSES
from brats_jax.config.plugins import load_object
from brats_jax.config.schema import parse_section
from brats_jax.heads import FiveClassHead, SigmoidHead, SoftmaxHead
from brats_jax.labels import RELEASES
from brats_jax.losses.learnable import apply_uncertainty_weight
from brats_jax.losses.named import make_loss
from brats_jax.losses.terms import LOSS_FUNCTIONS, build_terms


def make_head(release, head_class=SoftmaxHead):
    return head_class("main", RELEASES[release].scheme)


def parse_terms(loss, head):
    return build_terms(
        {name: parse_section(TermSettings, term) for name, term in to_json_value(loss).items()},
        head,
    )


def compute_total(name, logits, labels, release="2021", head_class=SoftmaxHead):
    return make_loss(name, make_head(release, head_class), encoding="indices")(logits, labels)


# Four voxels, one of each class: background, oedema, non-enhancing, enhancing.
P = np.array([[7, 1, 1, 1], [2, 6, 1, 1], [1, 2, 5, 2], [1, 1, 4, 4]]) / 10
CROSS_ENTROPY = -np.log(0.7 * 0.6 * 0.5 * 0.4) / 4
# Overlap, predicted sum and true sum. Background .7, 1.1, 1; WT 2.6, 2.9, 3; TC 1.5, 1.9, 2;
# ET .4, .8, 1; oedema .6, 1, 1; non-enhancing .5, 1.1, 1.
COMBINED = 4 - 1.4 / 2.1 - 5.2 / 5.9 - 3 / 3.9 - 0.8 / 1.8
RECALLS = np.array([1 - 2.6 / 3, 1 - 1.5 / 2, 1 - 0.4])
EXPECTED_LOSSES = {
    "cross_entropy": CROSS_ENTROPY,
    "sliced_dice": 4 - 1.4 / 2.1 - 1.2 / 2 - 1 / 2.1 - 0.8 / 1.8,
    "combined_dice": COMBINED,
    "hl1": 20 * CROSS_ENTROPY + RECALLS @ [0.5, 1, 0.5],
    "hl2": COMBINED + RECALLS @ [0.1, 1.3, 0.5],
}


@pytest.mark.parametrize("shape", [(1, 1, 2, 2), (2, 2, 1, 1)], ids=["2-D", "3-D"])
@pytest.mark.parametrize("name", EXPECTED_LOSSES)
def test_the_papers_losses_by_hand(name, shape):
    actual = compute_total(name, jnp.log(P).reshape(*shape, 4), jnp.arange(4).reshape(shape))
    assert actual == pytest.approx(EXPECTED_LOSSES[name], rel=1e-5)


def test_the_papers_losses_by_hand_on_five_labels():
    # The non-enhancing probability is halved with necrosis, which leaves every region as it was.
    logits = jnp.log(P[:, [0, 1, 2, 2, 3]] * [1, 1, 0.5, 0.5, 1]).reshape(1, 1, 2, 2, 5)
    labels, entropy = jnp.array([0, 1, 3, 4]).reshape(1, 1, 2, 2), np.log(2) / 4
    expected = EXPECTED_LOSSES | {
        "cross_entropy": CROSS_ENTROPY + entropy,
        "hl1": EXPECTED_LOSSES["hl1"] + 20 * entropy,
        "sliced_dice": 5 - 1.4 / 2.1 - 1.2 / 2 - 0 - 0.5 / 1.55 - 0.8 / 1.8,
    }
    for name, value in expected.items():
        assert compute_total(name, logits, labels, "2015") == pytest.approx(value, rel=1e-5), name


@pytest.mark.parametrize("name", NAMED_LOSSES)
def test_gradients_are_finite_without_tumour(name):
    labels = np.zeros((2, 1, 4, 4), int)
    gradient = jax.jit(jax.grad(functools.partial(compute_total, name, release="2015")))
    for logits in (np.zeros((*labels.shape, 5)), 200 * np.eye(5)[labels]):
        assert np.isfinite(gradient(logits, labels)).all()


def test_an_absent_region_adds_no_recall_loss():
    voxels = Voxels(
        jnp.zeros((1, 1, 2, 2, 4)),
        jnp.zeros((1, 1, 2, 2), int),
        make_head("2021").select_channels("regions"),
    )
    assert LOSSES["recall"](voxels) == 0


RNG = np.random.default_rng(0)
LOGITS, LABELS = (
    2 * RNG.normal(size=(2, 3, 5, 6, 4)),
    RNG.choice(4, (2, 3, 5, 6), p=[0.6, 0.2, 0.15, 0.05]),
)
REGIONS = make_head("2021").select_channels("regions")


def compute_reference_losses():
    p, g = special.softmax(LOGITS, -1).reshape(-1, 4), np.eye(4)[LABELS.ravel()]
    true = (p * g).sum(1)
    tp, fp, fn = (p * g).sum(0), (p * (1 - g)).sum(0), ((1 - p) * g).sum(0)
    w, index, unified = (
        np.array([1, 2, 3, 4]) @ g.T,
        tp / (tp + 0.3 * fp + 0.7 * fn),
        tp / (tp + 0.4 * fp + 0.6 * fn),
    )
    rp, rg = p @ REGIONS.groups, g @ REGIONS.groups

    def compute_lovasz(p, g):
        order = np.argsort(-abs(g - p))
        jaccard = 1 - (g.sum() - g[order].cumsum()) / (g.sum() + (1 - g[order]).cumsum())
        return abs(g - p)[order] @ np.diff(jaccard, prepend=0)

    def compute_signed_distance(mask):
        edt = ndimage.distance_transform_edt
        return np.where(mask, 1 - edt(mask), edt(~mask))

    masks = rg.reshape(*LABELS.shape, 3) > 0
    distances = np.stack(
        [np.stack([compute_signed_distance(m[..., c]) for c in range(3)], -1) for m in masks]
    )
    damping = np.where(LABELS.ravel() == 0, 0.4 * (1 - true) ** 0.5, 0.6)
    return [
        ("cross_entropy", {"weights": (1, 2, 3, 4)}, None, np.average(-np.log(true), weights=w)),
        ("top_k", {}, None, np.sort(-np.log(true))[-18:].mean()),
        ("focal", {}, None, np.mean(-((1 - true) ** 2) * np.log(true))),
        (
            "generalised_dice",
            {},
            None,
            1 - 2 * (tp / g.sum(0) ** 2).sum() / ((p + g).sum(0) / g.sum(0) ** 2).sum(),
        ),
        ("tversky", {}, None, np.mean(1 - index)),
        ("focal_tversky", {}, None, np.mean((1 - index) ** 0.75)),
        (
            "unified_focal",
            {},
            None,
            (np.mean(-damping * np.log(true)) + np.mean((1 - unified) ** [1, 0.5, 0.5, 0.5])) / 2,
        ),
        ("lovasz", {}, None, np.mean([compute_lovasz(p[:, c], g[:, c]) for c in range(4)])),
        ("boundary", {}, REGIONS, np.mean(rp * distances.reshape(-1, 3))),
        ("binary_cross_entropy", {}, REGIONS, -np.mean(np.log(np.where(rg, rp, 1 - rp)))),
        ("dice", {"average": True}, REGIONS, np.mean(1 - 2 * (rp * rg).sum(0) / (rp + rg).sum(0))),
    ]


@pytest.mark.parametrize(("name", "options", "groups", "expected"), compute_reference_losses())
def test_losses_match_numpy_reference(name, options, groups, expected):
    actual = jax.jit(lambda x: LOSSES[name](Voxels(x, LABELS, groups), **options))(LOGITS)
    assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dice", 3.178496),
        ("tversky", 0.795765),
        ("generalised_dice", 0.941167),
        ("focal", 2.119846),
    ],
)
def test_losses_match_monai(name, expected):
    """MONAI 1.6.2 with `batch=True`. Its Dice and focal losses are means over the 4 classes."""
    assert LOSSES[name](Voxels(jnp.array(LOGITS), LABELS)) == pytest.approx(expected, rel=1e-4)


def test_nnunets_loss_on_sigmoids_matches_monai():
    actual = compute_total("dice_bce", jnp.array(LOGITS[..., :3]), LABELS, head_class=SigmoidHead)
    assert actual == pytest.approx(0.729503 + 1.005538, rel=1e-4)


@pytest.mark.parametrize("name", NAMED_LOSSES)
def test_every_named_loss_descends_towards_the_targets_of_a_sigmoid_head(name):
    target = 8.0 * (LABELS[..., None] > np.arange(3)) - 4
    loss = jax.jit(
        jax.value_and_grad(functools.partial(compute_total, name, head_class=SigmoidHead))
    )
    (correct, _), (wrong, gradient) = loss(target, LABELS), loss(LOGITS[..., :3], LABELS)
    assert correct < wrong
    assert (gradient * (target - LOGITS[..., :3])).sum() < 0


@pytest.mark.parametrize("name", LOSS_FUNCTIONS)
def test_every_built_in_loss_passes_the_check(name, capsys):
    on_regions = name in ("boundary", "binary_cross_entropy", "blob")
    check_loss(LOSSES[name], on="regions" if on_regions else "classes")
    assert "the same on 1 device and on 4" in capsys.readouterr().out


def scale_without_gradient(v, *, scale: Learnt = 1.0):
    return jax.lax.stop_gradient(scale) * v.mean(v.nll).sum()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda v: (1 - v.sum(v.p * v.g) / v.sum(v.g)).sum(), "not finite"),
        (lambda v: v.mean(v.p * v.g).sum(), "not lowest"),
        (lambda v: jnp.mean((v.p - v.g) ** 2), "number of devices"),
        (lambda v: jnp.mean((v.p - v.g) ** 2), "masked out"),
        (lambda v: v.sum_by_sample(v.nll).mean(), "masked out.*mean_over_samples"),
        (lambda v: v.mean_over_samples(v.sum_by_sample(v.nll)).sum() / v.p[0].size, "ignore label"),
        (scale_without_gradient, "finite differences"),
        (
            lambda v: v.mean(jax.lax.stop_gradient(v.p - v.g) * (v.p - v.g)).sum(),
            "finite differences",
        ),
    ],
)
def test_check_loss_detects_each_defect(loss, message):
    with pytest.raises(AssertionError, match=message):
        check_loss(loss)


CALLBACK = """
import jax
def loss(v):
    like = jax.ShapeDtypeStruct(v.g.shape, v.g.dtype)
    target = jax.jit(lambda g: jax.pure_callback(lambda x: x, like, g))(v.g)
    return v.mean((v.p - target) ** 2).sum()
"""


def test_host_callback_is_rejected_on_several_devices(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(CALLBACK)
    name = f"{tmp_path}/mine.py:loss"
    with pytest.raises(AssertionError, match="deadlock"):
        check_loss(load_object(name))
    with pytest.raises(UserError, match=r"deadlock.*one device"):
        plan_of("fen_msffn", SLICES | {"tasks.main.loss": name})
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    assert plan_of("fen_msffn", SLICES | {"tasks.main.loss": name}).phases


@pytest.mark.parametrize("loss", [0.25, -0.25])
def test_uncertainty_weight_is_stationary_at_the_inverse_loss(loss):
    value, gradients = jax.value_and_grad(apply_uncertainty_weight, (0, 1))(loss, np.log(4))
    assert (value, *gradients) == pytest.approx((4 * loss - np.log(4), 4, 0), abs=1e-6)


@pytest.mark.parametrize("name", ["cross_entropy", "focal", "top_k", "unified_focal"])
def test_a_loss_of_exclusive_classes_rejects_nested_regions(name):
    with pytest.raises(UserError, match="binary_cross_entropy"):
        LOSSES[name](Voxels(LOGITS, LABELS, REGIONS))


def test_weights_follow_their_schedule():
    (term,) = parse_terms({"dice": {"weight": (0.0, 1.0, 0.5)}}, make_head("2021"))
    assert [float(term.compute_weight(t)) for t in (0, 0.25, 0.5, 1)] == [0, 0.5, 1, 0.5]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"fn": "dise"}, "'dice'"),
        ({"fn": "focal", "gama": 1}, "'gamma'"),
        ({"fn": "dice", "on": "WC"}, "'WC'"),
    ],
)
def test_misspelt_term_is_named_in_the_error(spec, message):
    with pytest.raises(UserError, match=message):
        parse_terms({"term": spec}, make_head("2021"))


SIGMOID_HEAD = make_head("2021", SigmoidHead)


def make_perfect_logits(head, labels):
    return 60 * head.channels().g(labels) - 30


@pytest.mark.parametrize("release", ["2015", "2021", "2024-gli", "2024-men-rt"])
@pytest.mark.parametrize("head_class", [SigmoidHead, SoftmaxHead])
def test_perfect_logits_have_zero_loss_for_any_head(head_class, release):
    head = make_head(release, head_class)
    labels = np.arange(len(head.scheme.tissues)).reshape(1, 1, 1, -1)
    voxels = Voxels.from_head(head, make_perfect_logits(head, labels), labels)
    for name in ("dice", "cross_entropy"):
        assert LOSSES[name](voxels) == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("labels", [LABELS, LABELS % 3], ids=["enhancing", "no enhancing"])
def test_sigmoid_logits_without_their_head_are_rejected(labels):
    with pytest.raises(UserError, match="from_head"):
        Voxels(make_perfect_logits(SIGMOID_HEAD, labels), labels)


@pytest.mark.parametrize("value", [4, -1, 254, 0.5, np.nan])
@pytest.mark.parametrize(
    "make_voxels", [Voxels, functools.partial(Voxels.from_head, make_head("2021"))]
)
def test_invalid_label_raises_or_gives_nan_when_traced(make_voxels, value):
    labels = LABELS.astype(type(value))
    labels[0, 0, 0, 0] = value
    with pytest.raises(UserError, match=rf"from 0 to 3; got \[{value}\]"):
        make_voxels(LOGITS, labels)
    compute_loss = jax.jit(lambda labels: LOSSES["cross_entropy"](make_voxels(LOGITS, labels)))
    assert np.isnan(compute_loss(labels))
    expected = -np.take_along_axis(special.log_softmax(LOGITS, -1), LABELS[..., None], -1).mean()
    assert compute_loss(LABELS.astype(type(value))) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((LOGITS[0], LABELS[0]), "logits must be"),
        ((LOGITS[:0], LABELS[:0]), "logits must be"),
        ((np.moveaxis(LOGITS, -1, 1), LABELS), "labels must have shape"),
        ((LOGITS, LABELS[:1]), "labels must have shape"),
        ((LOGITS, LABELS[..., None]), "labels must have shape"),
        ((LOGITS, np.eye(4)[LABELS]), "labels must have shape"),
        ((LOGITS, LABELS, None, np.ones(1, bool)), "sample_mask must have shape"),
    ],
)
def test_mismatched_shapes_are_rejected(arguments, message):
    with pytest.raises(UserError, match=message):
        Voxels(*arguments)


def test_arguments_that_do_not_fit_the_head_or_loss_are_rejected():
    with pytest.raises(UserError, match="a channel for each of"):
        Voxels.from_head(SIGMOID_HEAD, LOGITS, LABELS)
    with pytest.raises(UserError, match="background_mask"):
        Voxels.from_head(make_head("2021", FiveClassHead), np.zeros((*LABELS.shape, 5)), LABELS)
    with pytest.raises(UserError, match="fraction"):
        LOSSES["top_k"](Voxels(LOGITS, LABELS), fraction=10)


def test_weighted_cross_entropy_of_sigmoids_is_bounded_without_tumour():
    voxels = Voxels.from_head(SIGMOID_HEAD, np.zeros((*LABELS.shape, 3)), 0 * LABELS)
    assert LOSSES["cross_entropy"](voxels, weights=(1, 2, 3)) == pytest.approx(3 * np.log(2))


def test_unified_focal_of_sigmoids_is_the_mean_of_two_class_losses():
    two_class_losses = [
        LOSSES["unified_focal"](Voxels(LOGITS[..., i, None] * np.array([0, 1]), i < LABELS))
        for i in range(3)
    ]
    actual = LOSSES["unified_focal"](Voxels.from_head(SIGMOID_HEAD, LOGITS[..., :3], LABELS))
    assert actual == pytest.approx(np.mean(two_class_losses), rel=1e-5)
