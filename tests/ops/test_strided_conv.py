"""Each form of the strided convolution against SciPy's correlation."""

import jax
import numpy as np
import pytest
from scipy import ndimage

from brats_jax.ops.strided_conv import strided_conv


@pytest.mark.parametrize(
    ("size", "stride"),
    [
        ((3, 3, 3), (2, 2, 2)),
        ((1, 3, 5), (1, 2, 1)),
        ((3, 1, 3), (1, 1, 1)),
        ((1, 1, 1), (2, 1, 1)),
    ],
)
def test_strided_conv_subsamples_the_correlation(size, stride, winograd):
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(1, 4, 6, 5, 2)), rng.normal(size=(*size, 2, 1))
    dense = sum(ndimage.correlate(x[0, ..., c], kernel[..., c, 0], mode="constant") for c in (0, 1))
    actual = jax.jit(strided_conv, static_argnums=2)(np.float32(x), np.float32(kernel), stride)
    expected = dense[*(slice(None, None, step) for step in stride)]
    np.testing.assert_allclose(actual[0, ..., 0], expected, atol=1e-4)


def test_the_cpu_form_has_the_values_and_gradients_of_the_native_one(monkeypatch):
    """There are more windows than one chunk holds, and a remainder."""
    rng = np.random.default_rng(0)
    x, kernel = (rng.normal(size=s).astype("f4") for s in [(2, 6, 20, 22, 2), (3, 3, 3, 2, 3)])

    def compute_results(name):
        monkeypatch.setenv("BRATS_CONVOLUTION", name)

        def convolve(x, kernel):
            return strided_conv(x, kernel, (1, 2, 2))

        gradient = jax.grad(lambda *arrays: (convolve(*arrays) ** 2).mean(), argnums=(0, 1))
        return jax.jit(lambda *arrays: (convolve(*arrays), *gradient(*arrays)))(x, kernel)

    for actual, expected in zip(*map(compute_results, ["winograd", "native"]), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
