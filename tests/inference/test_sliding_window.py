"""Sliding-window inference for any callable."""

import numpy as np
import pytest

from brats_jax.errors import UserError
from brats_jax.inference.sliding_window import predict_sliding_window


def test_a_pointwise_function_is_reproduced_for_any_tiling():
    rng = np.random.default_rng(0)
    for tile, overlap in [((4, 16, 3), 0.5), ((1, 5, 7), 0.0)]:
        image = rng.normal(size=(9, 6, 7, 2))
        actual = predict_sliding_window(
            lambda tiles: np.square(tiles).sum(-1, keepdims=True),
            image,
            tile,
            overlap=overlap,
            batch_size=4,
        )
        np.testing.assert_allclose(actual[..., 0], np.square(image).sum(-1), rtol=1e-5)


def test_overlapping_tiles_are_blended_by_hand():
    """Voxel 2 is the centre of the first tile, and two standard deviations from the second's."""
    image = np.float32([1, 0, 0, 0, 0]).reshape(1, 1, 5, 1)
    actual = predict_sliding_window(lambda t: 0 * t + t.max(), image, (1, 1, 4))
    assert actual[0, 0, 2, 0] == pytest.approx(1 / (1 + np.exp(-2)), rel=1e-3)


def test_a_function_that_changes_the_tile_size_is_refused():
    with pytest.raises(UserError, match=r"got \(1, 2, 4, 4, 1\)"):
        predict_sliding_window(lambda tiles: tiles[:, ::2], np.ones((4, 4, 4, 1)), (4, 4, 4))
