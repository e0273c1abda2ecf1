import numpy as np
import pytest
from scipy import special

from brats_jax.errors import UserError
from brats_jax.heads import HEADS, SigmoidHead, SoftmaxHead
from brats_jax.inference.fusion import choose_labels
from brats_jax.labels import RELEASES, LabelSchema

SCHEMA = RELEASES["2021"].scheme


def make_logits(class_count, scale=3):
    return np.random.default_rng(0).normal(0, scale, (1, 3, 5, 7, class_count)).astype(np.float32)


def test_merged_softmax_matches_scipy_where_probabilities_underflow():
    x, channels = make_logits(4, 100), SoftmaxHead("main", SCHEMA).select_channels("regions")
    np.testing.assert_allclose(channels.p(x), special.softmax(x, -1) @ channels.groups, atol=1e-6)
    expected = special.logsumexp(special.log_softmax(x, -1)[..., None], -2, channels.groups)
    np.testing.assert_allclose(channels.log_p(x), expected, rtol=1e-5, atol=1e-5)


def test_sigmoid_head_enforces_nested_probabilities():
    head, x = SigmoidHead("main", SCHEMA), make_logits(3)
    p = np.stack(head.tissue_probabilities(x), -1)
    regions = np.stack([p @ SCHEMA.get_membership(name) for name in head.classes], -1)
    np.testing.assert_allclose(regions, np.minimum.accumulate(special.expit(x), -1), atol=1e-6)


def test_sigmoid_head_has_channels_for_differences_of_regions():
    x, channels = (
        make_logits(3),
        SigmoidHead("main", SCHEMA).channels(["background", "oedema", "ET"]),
    )
    whole, core, enhancing = np.moveaxis(special.expit(x.astype(float)), -1, 0)
    expected = np.stack([1 - whole, whole * (1 - core), enhancing], -1)
    np.testing.assert_allclose(channels.p(x), expected, rtol=1e-4)
    np.testing.assert_allclose(channels.log_not_p(x), np.log1p(-expected), atol=1e-5)


def test_elementwise_sigmoid_channels_match_the_general_implementation():
    head, x = SigmoidHead("main", SCHEMA), make_logits(3, 100)
    elementwise, general = head.channels(), head.channels(head.classes[::-1])
    assert type(elementwise) is not type(general)
    for name in ("p", "log_p", "log_not_p"):
        actual, expected = getattr(elementwise, name)(x), getattr(general, name)(x)[..., ::-1]
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("release", ["2015", "2021", "2024-gli", "2024-ped", "2024-men-rt"])
@pytest.mark.parametrize("target", ["tissues", "five_classes", "regions"])
def test_saturated_logits_decode_to_their_labels(target, release):
    schema = RELEASES[release].scheme
    head, labels = (
        HEADS[target]("main", schema),
        np.arange(len(schema.tissues)).reshape(1, 1, 1, -1),
    )
    saturated = 20 * head.channels().g(head.targets(labels, labels == 0)) - 10
    p = np.stack(head.tissue_probabilities(saturated))[:, 0]
    np.testing.assert_array_equal(choose_labels(p, schema), labels[0])
    uncertain = np.stack(head.tissue_probabilities(make_logits(len(head.classes))))
    np.testing.assert_allclose(uncertain.sum(0), 1, atol=1e-6)
    assert uncertain.min() >= 0


def test_sigmoid_head_rejects_overlapping_regions_that_are_not_nested():
    regions = ("left", ("a", "b")), ("right", ("b", "c"))
    with pytest.raises(UserError, match="without being nested"):
        SigmoidHead("main", LabelSchema(("ct",), ("background", "a", "b", "c"), regions)).channels()
