import itertools
import json
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

from brats_jax import api
from brats_jax.config import load_settings
from brats_jax.config.loading import get_shipped_directory
from brats_jax.data.phantoms import make_phantom
from brats_jax.heads import SoftmaxHead
from brats_jax.labels import RELEASES
from brats_jax.models.attention import GuidedAttention
from brats_jax.models.mode import Mode
from brats_jax.models.network import Network, build_network
from brats_jax.ops.resample import crop_centre
from brats_jax.train.phases import plan_phases

SCHEMA = RELEASES["2021"].scheme
CONFIGS = sorted(path.stem for path in get_shipped_directory().glob("*.py"))


def build_model(name, **options):
    settings = load_settings(name, {f"model.{key}": value for key, value in options.items()})
    return build_network(settings.model, settings.targets, SCHEMA, "float32").model


def trace_shapes(model, size):
    image = np.zeros((2, *(model.context * n for n in size), 4), np.float32)
    return jax.eval_shape(lambda: model.init_with_output(jax.random.key(0), image, Mode()))


def count_values(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def make_random_variables(model, size):
    """Returns random variables without compiling `init`."""
    rng = np.random.default_rng(0)

    def draw_array(path, leaf):
        if path[-1].key in ("scale", "variance"):
            return np.ones(leaf.shape, np.float32)
        scale = (2 * leaf.shape[-1] / leaf.size) ** 0.5 if leaf.ndim > 1 else 0.1
        return rng.normal(0, scale, leaf.shape).astype(np.float32)

    return jax.tree.map_with_path(draw_array, trace_shapes(model, size)[1])


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("fusionnet", 13.813e6),
        ("mcnet", 3 * 13.813e6),
        ("omnet", 13.869e6),
        ("omnet_deeper", 22.68e6),
    ],
)
def test_sizes_of_the_3d_networks(name, published):
    assert count_values(
        trace_shapes(build_model(name), (16, 32, 32))[1]["params"]
    ) == pytest.approx(published, rel=1e-3)


def test_sizes_of_the_2d_networks():
    def count_stored_values(name):
        variables = trace_shapes(api.model(name, release="2015"), (1, 176, 176))[1]
        # The papers count a bias before each batch norm, which cancels it.
        return count_values(variables) + count_values(variables["batch_stats"]) // 2

    assert count_stored_values("fen_msffn") == 1_576_005
    assert count_stored_values("unet2d") == pytest.approx(7.77e6, rel=1e-3)


@pytest.mark.parametrize("name", CONFIGS)
def test_every_preset_is_complete(name):
    configs = [load_settings(f"{name}:{preset}") for preset in ("paper", "quick", "demo")]
    assert configs[0].train.steps > configs[1].train.steps > configs[2].train.steps
    for config in configs:
        phases = plan_phases(config.tasks, config.train, build_model(name).heads)
        assert [step for phase in phases for step in phase.steps] == [*range(config.train.steps)]


@pytest.mark.parametrize("cascade", [False, True])
def test_all_fusionnet_options_combine(cascade):
    on = {"deeper": True, "dense": True, "attention": "blocks", "multiscale": True}
    sizes = []
    for n in range(len(on) + 1):
        options = dict(itertools.islice(on.items(), n))
        model = build_model("omnet", width=4, levels=3, cascade=cascade, guided=True, **options)
        logits, variables = trace_shapes(model, (8, 8, 8))
        classes = {"coarse": 5, "refined": 5, "enhancing": 2}
        assert {k: v.shape for k, v in logits.items()} == {
            k: (2, 8, 8, 8, c) for k, c in classes.items()
        }
        sizes.append(count_values(variables))
    assert sizes == sorted(set(sizes))


def test_guided_attention_by_hand():
    """One of two voxels is in the region, so each branch weights by one voxel's channels."""
    x, inside = np.float32([[1, 3], [4, 4]]).reshape(1, 1, 1, 2, 2), np.float32([1, 0])
    branches = [{"kernel": k * np.eye(2), "bias": np.full(2, b)} for k, b in [(1, 0.0), (10, 1.0)]]
    params = {f"Pointwise_{i}": branch for i, branch in enumerate(branches)}
    actual = GuidedAttention(2).apply({"params": params}, x, inside.reshape(1, 1, 1, 2, 1))
    np.testing.assert_allclose(actual.reshape(2, 2), [[1 / 4, 9 / 4], [21, 21]], rtol=1e-5)


@pytest.mark.parametrize("name", ["omnet", "fen_msffn", "recommended"])
def test_a_model_exports_for_every_platform_with_any_batch(name, winograd):
    model = build_model(name, width=2, levels=3 if name == "fen_msffn" else 2)
    image = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 4, 8, 8, 4"), np.float32)
    export = jax.export.export(jax.jit(model.apply), platforms=("cpu", "cuda", "tpu"))
    exported = export(trace_shapes(model, (4, 8, 8))[1], image, Mode())
    assert {str(logits.shape[0]) for logits in exported.out_avals} == {"batch"}


@pytest.mark.parametrize("norm", ["instance", "group"])
@pytest.mark.parametrize("name", ["omnet", "fen_msffn", "recommended"])
def test_norm_option_replaces_every_batch_norm(name, norm):
    assert list(trace_shapes(build_model(name, width=2, levels=2, norm=norm), (4, 8, 8))[1]) == [
        "params"
    ]


@pytest.mark.parametrize("options", [{}, {"deeper": True}, {"norm": "instance"}])
def test_requested_centre_equals_the_crop_of_the_full_output(options, winograd):
    model = build_model("fusionnet", width=2, levels=2, **options)
    variables = make_random_variables(model, (16, 32, 32))
    image = np.random.default_rng(1).normal(size=(1, 16, 32, 32, 4)).astype(np.float32)
    full_output = jax.jit(model.apply)(variables, image, Mode())["coarse"]
    (centre,) = jax.jit(Network(model))(variables, image, Mode(keep=(5, 20, 20)))[0]["coarse"]
    np.testing.assert_allclose(
        centre, full_output[:, 5:10, 6:26, 6:26], atol=1e-4 * abs(full_output).max()
    )


@pytest.mark.parametrize(
    ("name", "options", "size"),
    [
        ("fen_msffn", {"levels": 3, "fusing_width": 8}, (1, 16, 16)),
        ("unet2d", {"levels": 2}, (1, 16, 16)),
        ("recommended", {"levels": 2, "residual": True}, (8, 8, 8)),
        ("omnet_cga", {"levels": 2}, (4, 8, 8)),
        ("omnet_deeper_se", {"levels": 2}, (4, 8, 8)),
        ("mcnet_dense", {"levels": 3}, (4, 8, 8)),
        ("mcnet_multiscale", {"levels": 2}, (4, 8, 8)),
    ],
)
@pytest.mark.slow
def test_each_architecture_learns_a_phantom(name, options, size):
    model = build_model(name, width=4, **options)
    if name == "recommended":  # The loss below is a softmax's.
        model = model.clone(heads=(SoftmaxHead("main", SCHEMA),))
    head = "refined" if len(model.heads) > 1 else "main"
    image, labels = make_phantom(0, (32, 32, 32))
    centroid = np.argwhere(labels == 2).mean(0).round().astype(int)
    image, labels = (np.roll(a, 16 - centroid, (0, 1, 2))[None] for a in (image, labels))
    image = crop_centre(
        image / np.float32(image.max((0, 1, 2, 3))), np.multiply(size, model.context)
    )
    labels = crop_centre(labels, size)
    mode = Mode(training=True, seeds=np.zeros(1, np.uint32), rows=((head, (None, None)),))
    variables, optimizer = make_random_variables(model, size), optax.adam(0.02)

    def compute_loss(params):
        logits, _ = Network(model)(variables | {"params": params}, image, mode)
        logits = logits[head][0]
        accuracy = (logits.argmax(-1) == labels).mean()
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), accuracy

    # One flat vector, so that the optimiser compiles as one array and not as hundreds.
    flat = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(variables["params"])])
    leaves, tree = jax.tree.flatten(variables["params"])
    ends = np.cumsum([leaf.size for leaf in leaves])[:-1]
    gradient, state = jax.jit(jax.grad(compute_loss, has_aux=True)), optimizer.init(flat)
    for _ in range(60):
        parts = [
            part.reshape(x.shape) for part, x in zip(np.split(flat, ends), leaves, strict=True)
        ]
        grads, accuracy = gradient(tree.unflatten(parts))
        grads = np.concatenate([np.ravel(g) for g in jax.tree.leaves(grads)])
        updates, state = optimizer.update(grads, state)
        flat = np.asarray(flat + updates)
    assert np.bincount(labels.ravel()).max() / labels.size < 0.8
    assert accuracy > 0.93


STORED_PATHS = json.loads(Path(__file__).with_name("module_paths.json").read_text("utf-8"))


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize("stored", STORED_PATHS, ids=lambda stored: stored["config"])
def test_module_paths_match_release_0_1_0(stored, remat):
    """The paths are checkpoint keys and dropout seeds. Never regenerate the list."""
    model, paths = build_model(stored["config"], **stored["options"]), set()

    def record_path(method, args, kwargs, context):
        paths.add("/".join(context.module.path))
        return method(*args, **kwargs)

    image = np.zeros((1, 16, 16, 16, 4), np.float32)
    with nn.intercept_methods(record_path):
        jax.eval_shape(lambda: model.init(jax.random.key(0), image, Mode(remat=remat)))
    assert sorted(paths - {""}) == stored["paths"]
