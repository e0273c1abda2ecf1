import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from brats_jax.ops import blocked, native, noise, resample, widened, winograd
from brats_jax.ops.conv import conv, up_conv
from brats_jax.ops.distance import MAX_DISTANCE, compute_distance_map
from brats_jax.ops.hypercolumn import hypercolumn_conv
from brats_jax.ops.norm import compute_group_moments, compute_moments, rescale

pytestmark = pytest.mark.usefixtures("winograd")


def sample_normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def convolve_reference(x, kernel, padding=1):
    if kernel.ndim == 5:
        return native.convolve(x, kernel, padding)
    return jax.vmap(lambda slices: native.convolve(slices, kernel, padding))(x)


def assert_same_with_gradients(function_under_test, plain, *inputs):
    def compute_with_gradients(function):
        def run(*inputs):
            y, pullback = jax.vjp(function, *inputs)
            return y, pullback(sample_normal(*y.shape))

        return jax.tree.leaves(jax.jit(run)(*inputs))

    for actual, expected in zip(
        compute_with_gradients(function_under_test), compute_with_gradients(plain), strict=True
    ):
        assert actual.shape == expected.shape
        assert np.linalg.norm(actual - expected) < 5e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("shape", "outputs", "rank", "padding"),
    [
        ((1, 16, 32, 32, 4), 32, 3, 1),  # OM-Net's first layer.
        ((3, 2, 4, 4, 256), 256, 3, 1),  # Its bridge.
        ((1, 15, 30, 30, 32), 32, 3, 0),  # Its cropped decoder, in prediction.
        ((2, 1, 1, 1, 3), 5, 3, 1),
        ((7, 5, 3, 9, 1), 2, 3, 1),
        ((1, 1, 176, 176, 16), 16, 2, 1),  # The FEN's first stage, and its last.
        ((5, 1, 11, 11, 128), 256, 2, 1),
        ((2, 3, 7, 10, 3), 4, 2, 0),
    ],
)
def test_convolution_and_its_gradients_match_xla(shape, outputs, rank, padding):
    assert_same_with_gradients(
        lambda x, w: conv(x, w, padding=padding),
        lambda x, w: convolve_reference(x, w, padding),
        sample_normal(*shape),
        sample_normal(*[3] * rank, shape[-1], outputs),
    )


@pytest.mark.parametrize("seed", range(3))
def test_any_partition_gives_the_same_convolution(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    tile, slabs = tuple(rng.choice([2, 4], 3).tolist()), int(rng.integers(2, 8))
    monkeypatch.setattr(
        winograd, "_choose_partition", lambda n, size, *_: winograd.Partition(n, size, tile, slabs)
    )
    x = sample_normal(3, *rng.integers(3, 12, 3).tolist(), 2)
    assert_same_with_gradients(conv, convolve_reference, x, sample_normal(3, 3, 3, 2, 3 + seed))


@pytest.mark.parametrize(("height", "padding"), [(23, 1), (26, 0)])
def test_strips_give_the_same_convolution(height, padding, monkeypatch):
    monkeypatch.setattr(winograd, "CHUNK_VALUES", 1)
    monkeypatch.setattr(winograd, "MIN_CHUNK_TILES", 2)
    x, kernel = sample_normal(2, 7, height, 10, 3), sample_normal(3, 3, 3, 3, 4)
    assert winograd._choose_partition(2, x.shape[1:4], 3, 4).strips > 1
    assert_same_with_gradients(
        lambda x, w: conv(x, w, padding=padding),
        lambda x, w: convolve_reference(x, w, padding),
        x,
        kernel,
    )


@pytest.mark.parametrize(
    ("shape", "outputs", "padding", "group"),
    [
        ((2, 3, 4, 8, 32), 32, 1, 2),
        ((2, 5, 8, 4), 16, 1, 4),
        ((2, 5, 6, 4), 16, 1, 2),
        ((1, 3, 4, 10, 8), 8, 0, 4),
        ((1, 2, 2, 7, 16), 16, 1, 1),
        ((1, 2, 2, 8, 16), 64, 1, 1),
    ],
)
def test_the_widened_convolution_equals_the_native_one(shape, outputs, padding, group):
    computed = assert_equals_native(widened, shape, outputs, padding)
    assert computed.outvars[0].aval.shape[-1] == group * outputs


@pytest.mark.parametrize(
    ("shape", "outputs", "padding", "block_size"),
    [
        ((2, 3, 4, 8, 32), 32, 1, 2),
        ((1, 3, 4, 6, 64), 32, 0, 2),
        ((2, 5, 8, 16), 16, 1, 4),
        ((2, 5, 12, 16), 32, 0, 4),
        ((1, 2, 2, 7, 32), 32, 1, 1),
        ((1, 2, 2, 8, 64), 64, 1, 1),
    ],
)
def test_the_blocked_convolution_equals_the_native_one(shape, outputs, padding, block_size):
    computed = assert_equals_native(blocked, shape, outputs, padding)
    assert computed.invars[0].aval.shape[-1] == block_size * shape[-1]
    assert set(computed.params["window_strides"]) == {1}


def assert_equals_native(implementation, shape, outputs, padding):
    """Compares the value and gradients, and returns the equation of XLA's convolution."""
    x, kernel = sample_normal(*shape), sample_normal(*[3] * (len(shape) - 2), shape[-1], outputs)

    def compute_results(implementation):
        y = implementation.convolve(x, kernel, padding)
        return y, *implementation.compute_gradients(x, kernel, sample_normal(*y.shape), padding)

    for actual, expected in zip(
        *jax.jit(lambda: [compute_results(implementation), compute_results(native)])(), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * abs(expected).max())
    traced = jax.make_jaxpr(lambda: implementation.convolve(x, kernel, padding))()
    (computed,) = (e for e in traced.eqns if e.primitive.name == "conv_general_dilated")
    return computed


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x, w: jax.jvp(f, (x, w), (x**2, w**2)),
        lambda f: lambda x, w: jax.jvp(jax.grad(f, 1), (x, w), (x**2, w**2)),
        lambda f: lambda x, w: jax.grad(lambda w: (jax.grad(f)(x, w) ** 2).sum())(w),
        lambda f: lambda x, w: jax.vmap(jax.grad(f, 1), (0, None))(jnp.stack([x, -2 * x]), w),
    ],
    ids=["forward mode", "Hessian-vector product", "gradient penalty", "gradients by sample"],
)
def test_convolution_transforms_like_any_function(transform):
    inputs = sample_normal(1, 2, 2, 4, 2), sample_normal(3, 3, 3, 2, 3)
    actual, expected = (
        jax.jit(transform(lambda x, w, f=f: jnp.sin(f(x, w)).sum()))(*inputs)
        for f in (conv, convolve_reference)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max())


def test_convolution_reports_invalid_shapes():
    with pytest.raises(ValueError, match=r"\(1, 4, 4, 4, 2\)"):
        conv(sample_normal(1, 4, 4, 4, 2), sample_normal(3, 3, 3, 5, 2))


def test_factored_convolution_matches_the_literal_concatenation():
    def literal(maps, kernel):
        resized = [jax.image.resize(m, (2, 1, 32, 48, m.shape[-1]), "bilinear") for m in maps]
        return convolve_reference(jnp.concatenate(resized, -1), kernel)

    maps = [
        sample_normal(2, 1, 32 // s, 48 // s, c)
        for s, c in [(1, 2), (1, 3), (2, 4), (4, 5), (16, 6)]
    ]
    assert_same_with_gradients(hypercolumn_conv, literal, maps, sample_normal(3, 3, 20, 7))


def test_up_convolution_matches_xla():
    def plain(x, kernel):
        kernel = jnp.flip(jnp.moveaxis(kernel, 0, 3), (0, 1, 2))
        return jax.lax.conv_transpose(x, kernel, (2, 2, 2), "VALID")

    assert_same_with_gradients(
        up_conv, plain, sample_normal(2, 2, 3, 4, 5), sample_normal(5, 2, 2, 2, 3)
    )


def test_pooling_and_space_to_depth():
    x = np.arange(8.0).reshape(1, 1, 2, 4, 1)
    assert resample.max_pool(x, (1, 2, 2)).ravel().tolist() == [5, 7]
    assert resample.mean_pool(x, (1, 2, 2)).ravel().tolist() == [2.5, 4.5]
    assert resample.fold(x, (1, 2, 2)).ravel().tolist() == [0, 1, 4, 5, 2, 3, 6, 7]
    assert (resample.unfold(resample.fold(x, (1, 2, 2)), (1, 2, 2)) == x).all()


def test_moments_skip_padding():
    x = sample_normal(3, 2, 4, 4, 5) + 2
    mean, variance = compute_moments(x, np.array([True, False, True]), None)
    np.testing.assert_allclose(mean, x[::2].mean((0, 1, 2, 3)), rtol=1e-5)
    np.testing.assert_allclose(variance, x[::2].var((0, 1, 2, 3)), rtol=1e-4)


@pytest.mark.parametrize("depth", [1, 9])
def test_distances_match_scipy(depth):
    mask = sample_normal(1, depth, 20, 60, 2) > 2.6
    mask[..., 30:, :] = False
    for channel, actual in enumerate(np.moveaxis(compute_distance_map(mask)[0], -1, 0)):
        expected = ndimage.distance_transform_edt(~mask[0, ..., channel])
        np.testing.assert_allclose(actual, expected.clip(max=MAX_DISTANCE), rtol=1e-6)


def test_noise_is_uniform_and_uncorrelated():
    seeds = np.arange(3, dtype=np.uint32)
    streams = np.concatenate([noise.uniform(seeds, name, (20_000,)) for name in "ab"])
    assert abs(np.histogram(streams, 10, (0, 1))[0] / streams.size - 0.1).max() < 0.005
    shifted = np.concatenate([streams, np.roll(streams, 1, 1)])
    assert abs(np.corrcoef(shifted) - np.eye(12)).max() < 0.03


@pytest.mark.parametrize("groups", [6, 2])
def test_instance_and_group_moments_match_flax(groups):
    x = sample_normal(3, 2, 4, 4, 6) + 2
    mean, variance = compute_group_moments(x, groups)
    scale = jax.lax.rsqrt(variance + 1e-6)
    expected = nn.GroupNorm(groups, use_bias=False, use_scale=False).apply({}, x)
    np.testing.assert_allclose(rescale(x, scale, -mean * scale), expected, atol=1e-4)
