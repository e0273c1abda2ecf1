"""`check_loss`, which tests a new loss function before it is used for training."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from brats_jax.heads import SoftmaxHead
from brats_jax.labels import IGNORE_INDEX, RELEASES
from brats_jax.losses.callbacks import CALLBACK_MESSAGE, has_host_callback
from brats_jax.losses.learnable import Options, get_learnable_options
from brats_jax.losses.terms import LossTerm
from brats_jax.losses.voxels import Voxels
from brats_jax.losses.voxelwise import Scalar

SHAPE = (4, 3, 8, 8)
_HINT = "Reduce with v.sum and v.mean, or end on v.mean_over_samples or v.mean_over_lesions."
# Each check's messages for success and for failure.
_FINITE = (
    "It and its gradient are finite, also on empty regions and at saturation.",
    "It or its gradient is not finite on an empty region, at saturation or on ignored voxels.",
)
_MINIMUM = (
    "It is lower at the ground truth than at four wrong predictions.",
    "It is not lowest at the ground truth.",
)
_DEVICES = (
    f"It is the same on 1 device and on {SHAPE[0]}.",
    f"It changes with the number of devices. {_HINT}",
)
_MASKED = (
    "It ignores patches that are masked out.",
    f"It counts patches that are masked out. {_HINT}",
)
_IGNORED = (
    "It skips voxels with the ignore label.",
    "It counts voxels with the ignore label. Reduce with the methods of v, and divide by "
    "v.sample_sizes, not by a shape.",
)
_GRADIENT = (
    "Its gradient agrees with finite differences.",
    "Its gradient disagrees with finite differences.",
)


def check_loss(
    function: Callable[..., Scalar], *, on: str | Sequence[str] = "classes", **options: Any
) -> None:
    """Tests `function(voxels, **options)` on the channels `on`, and prints what it checked.

    Raises:
      AssertionError: Lists each failed check. A loss must have no host callback, be finite on
        empty regions and at saturation, be lowest at the ground truth, be independent of the device
        count, of masked samples and of ignored voxels, and have a gradient that matches finite
        differences.
    """
    head, name = SoftmaxHead("check", RELEASES["2021"].scheme), getattr(function, "__name__", "")
    term = LossTerm(name, functools.partial(function, **options), head, on, (1.0,))
    rng, class_count = np.random.default_rng(0), len(head.classes)
    # The tumour fraction differs between samples, to expose a mean of per-device values.
    tumour_mask = rng.random(SHAPE) < np.reshape([0.1, 0.3, 0.6, 0.9], (-1, 1, 1, 1))
    labels = jnp.asarray(rng.integers(1, class_count, SHAPE) * tumour_mask)
    noise, empty = jnp.asarray(rng.normal(size=(*SHAPE, class_count))), jnp.zeros_like(labels)
    learnable = get_learnable_options(term.function)
    heading = f"The loss {name} failed these checks:"

    def make_logits(predicted_labels: Array) -> Array:
        return 60 * jax.nn.one_hot(predicted_labels, class_count)

    def compute_loss(logits: Array, labels: Array, values: Options, **masks: Any) -> Scalar:
        return term(Voxels(logits, labels, head.channels(), **masks), **values)

    if has_host_callback(term, noise.shape):
        raise AssertionError(f"{heading}\nIt {CALLBACK_MESSAGE}")

    evaluate = jax.jit(jax.value_and_grad(compute_loss, (0, 2)))
    value, gradients = evaluate(noise, labels, learnable)
    results = {}

    perfect, all_background = make_logits(labels), make_logits(empty)
    truths = empty, labels, labels.at[:, 1].set(IGNORE_INDEX)
    extremes = [evaluate(x, y, learnable) for x in (noise, all_background, perfect) for y in truths]
    results[_FINITE] = all(np.isfinite(x).all() for x in jax.tree.leaves(extremes))

    wrong = [noise, all_background, perfect / 30 + noise, make_logits((labels + 1) % class_count)]
    others = [evaluate(x, labels, learnable)[0] for x in wrong]
    # A calibration loss may penalise saturation, so the ground truth also has a moderate margin.
    minimum = min(evaluate(x, labels, learnable)[0] for x in (perfect, perfect / 15))
    results[_MINIMUM] = minimum <= min(others) + 1e-5 and minimum < max(others)

    on_device = functools.partial(compute_loss, values=learnable, axis_name="devices")
    mapped = jax.vmap(on_device, axis_name="devices")
    sharded_value = jax.jit(mapped)(noise[:, None], labels[:, None])
    results[_DEVICES] = np.allclose(sharded_value, value, 1e-4, 1e-6)

    # Padding has no foreground, but the masked samples of another task do.
    padded = jnp.concatenate([noise, -noise]), jnp.concatenate([labels, labels.at[::2].set(0)])
    sample_mask = jnp.arange(2 * len(labels)) < len(labels)
    masked_value = jax.jit(compute_loss)(*padded, learnable, sample_mask=sample_mask)
    results[_MASKED] = np.allclose(masked_value, value, 1e-4, 1e-6)

    def compute_with_ignored(slice_count: int) -> Scalar:
        widths = (0, 0), (0, slice_count), (0, 0), (0, 0)
        padded_labels = jnp.pad(labels, widths, constant_values=IGNORE_INDEX)
        return jax.jit(compute_loss)(
            jnp.pad(noise, (*widths, (0, 0)), "wrap"), padded_labels, learnable
        )

    # A filter may treat the patch's border and ignored voxels differently, but not count them.
    ignored_value = compute_with_ignored(4)
    results[_IGNORED] = np.allclose(ignored_value, value, 1e-4, 1e-6) or np.allclose(
        ignored_value, compute_with_ignored(8), 1e-4, 1e-6
    )

    results[_GRADIENT] = _has_correct_gradient(
        lambda logits, values: evaluate(logits, labels, values)[0],
        (noise, learnable),
        gradients,
        perfect / 60,
    )

    if failures := [failure for (_, failure), passed in results.items() if not passed]:
        raise AssertionError("\n".join([heading, *failures]))
    lines = ["It never calls back into Python.", *(success for success, _ in results)]
    if learnable:
        lines.append(f"The gradient includes that of {', '.join(learnable)}, at initial values.")
    # This report is the function's output in a script or notebook, where logging is not set up.
    print(
        f"{name} passed, on={on!r}, with a softmax over random patches {SHAPE}:", *lines, sep="\n  "
    )


def _has_correct_gradient(
    compute_loss: Callable[[Array, Options], Scalar],
    point: tuple[Array, Options],
    gradients: tuple[Array, Options],
    one_hot_labels: Array,
) -> bool:
    """Returns whether `gradients` at `point`, logits and options, match finite differences."""
    zero_logits, zero_options = optax.tree.zeros_like(point)

    def matches(logits: Array, options: Options = zero_options, tolerance: float = 1e-4) -> bool:
        points = (optax.tree.add_scale(point, h, (logits, options)) for h in (0.01, -0.01))
        forward, backward = (compute_loss(*arguments) for arguments in points)
        derivative = optax.tree.vdot(gradients, (logits, options))
        return np.allclose((forward - backward) / 0.02, derivative, 0.03, tolerance)

    if not matches(zero_logits, optax.tree.ones_like(zero_options)):
        return False
    if matches(jnp.sign(gradients[0])) and matches(one_hot_labels):
        return True
    # Bins and thresholds make a loss jump when all logits move, but seldom when one does.
    steepest = np.argsort(-np.abs(gradients[0]), axis=None)[:16]
    directions = jax.nn.one_hot(steepest, zero_logits.size).reshape(-1, *zero_logits.shape)
    match_count = sum(matches(direction, tolerance=0) for direction in directions)
    return bool(gradients[0].any()) and match_count >= len(steepest) / 2
