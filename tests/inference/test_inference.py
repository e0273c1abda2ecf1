"""Tiling, fusion, flips and ensembles."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from support import STORED_RUN, plan_of

from brats_jax.config.predict_settings import PredictSettings
from brats_jax.config.train_settings import AugmentSettings
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.data.phantoms import write_phantoms
from brats_jax.data.sampling import PatchCoordinates
from brats_jax.data.scans import read_scan
from brats_jax.errors import UserError
from brats_jax.inference import fusion, padded_volume, predictors, tiles
from brats_jax.inference.ensemble import Ensemble
from brats_jax.inference.predictors import list_flips, predict_flipped
from brats_jax.inference.tiles import Tiling, predict_tiles
from brats_jax.labels import RELEASES, SEQUENCES, LabelSchema, find_common_schema
from brats_jax.ops.resample import crop_centre
from brats_jax.runs import checkpoints
from brats_jax.runtime import platform
from brats_jax.train.input.warping import Volumes, extract_patch

SCHEMA = RELEASES["2021"].scheme


def choose_labels(probabilities, schema):
    """Takes `probabilities` with the tissue axis last."""
    return np.asarray(fusion.choose_labels(np.moveaxis(probabilities, -1, 0), schema))


def apply_toy_network(tiles, tile, output_size):
    """The output depends on a voxel's position in its tile, and on the tile's first voxel."""
    ramps = sum(jnp.ix_(*(jnp.linspace(0, 1 + i, n) for i, n in enumerate(output_size))))
    centre = crop_centre(crop_centre(tiles, tile), output_size).astype(jnp.float32)
    logits = (
        centre + tiles[:, :1, :1, :1] + ramps[None, ..., None] * np.arange(3).reshape(1, 1, 1, 1, 3)
    )
    return jnp.moveaxis(jax.nn.softmax(logits), -1, 1)


@pytest.mark.parametrize(
    ("tile", "output_size", "overlap", "context", "starts"),
    [
        ((16, 32, 32), (5, 20, 20), 0, 1, ([-1, 4, 9], [-7, 13], [-10, 10, 30])),
        ((8, 16, 32), (7, 14, 22), 0, 2, ([-1, 6], [-1, 13], [-2, 20])),
        ((8, 16, 64), (), 0.5, 1, ([0, 2, 5], [0, 6, 11], [-12])),
        ((1, 0, 0), (), 0, 1, (range(13), [-3], [-4])),
    ],
)
def test_tiles_match_a_plain_loop(tile, output_size, overlap, context, starts):
    image = np.random.default_rng(0).normal(size=(13, 27, 41, 3)).astype(np.float16)
    mask = np.zeros(image.shape[:3], bool)
    mask[:4, :12, 5:] = mask[12, 26, 40] = True
    volume, settings = (
        padded_volume.load_image(image),
        PredictSettings(tile=tile, output_size=output_size, overlap=overlap),
    )
    tiling = Tiling.from_settings(
        settings, mask.shape, volume.foreground.shape, (1, 16, 16), context
    )
    tile, output_size = np.array(tiling.tile), np.array(tiling.output_size)
    network = jax.jit(lambda tiles: apply_toy_network(tiles, tiling.tile, tiling.output_size))

    padded, occupied_count = np.pad(image, [(64, 64)] * 3 + [(0, 0)]), 0
    total, gaussians = (
        np.zeros((3, *padded.shape[:3])),
        [np.exp(-(np.linspace(-3, 3, n) ** 2) / 2) for n in output_size],
    )
    for origin in itertools.product(*starts):
        first = np.add(origin, 64)
        window = first - (tile - output_size) // 2 - (context - 1) * tile // 2
        (output,) = np.asarray(network(padded[None, *map(slice, window, window + context * tile)]))
        total[:, *map(slice, first, first + output_size)] += output * np.einsum(
            "d,h,w->dhw", *gaussians
        )
        occupied_count += np.pad(mask, 64)[*map(slice, first, first + output_size)].any()
    total = total[:, 64:-64, 64:-64, 64:-64]
    expected = np.where(mask, total / total.sum(0), np.eye(3, 1)[..., None, None])

    padded_mask, calls = np.zeros(volume.foreground.shape, bool), []
    padded_mask[volume.box] = mask

    def forward(tiles):
        calls.append(len(tiles))
        return {"head": network(tiles)}

    actual = predict_tiles(
        forward, volume, padded_mask, tiling, 2, Mesh(jax.devices()[:2], "tiles")
    )
    np.testing.assert_allclose(np.asarray(actual["head"])[:, *volume.box], expected, atol=1e-5)
    assert len(calls) == (occupied_count + 1) // 2
    assert occupied_count < tiling.count_tiles(mask.shape)


def test_cases_of_other_sizes_compile_nothing_and_members_load_once(tmp_path, monkeypatch, caplog):
    for i, shape in enumerate([(32, 40, 24), (37, 44, 29), (30, 36, 35), (40, 41, 27)]):
        write_phantoms(tmp_path / str(i), 1, shape)
    loads, load = [], checkpoints.load_best
    monkeypatch.setattr(checkpoints, "load_best", lambda run: loads.append(run) or load(run))
    ensemble = Ensemble([STORED_RUN] * 3, flips=True, overrides={"predict.tile": (1, 48, 40)})

    def count_compilations(case):
        scan = read_scan(find_cases(tmp_path / str(case))[0], SEQUENCES, with_ground_truth=False)
        caplog.clear()
        with jax.log_compiles():
            assert ensemble(ensemble.preprocess_scan(scan)[0]).fetch_labels().any()
        return len(re.findall("Compiling", caplog.text))

    assert count_compilations(0)
    assert [count_compilations(case) for case in (1, 2, 3)] == [0, 0, 0]
    assert len(loads) == 3


@pytest.mark.parametrize("target", ["cuda", "tpu"])
def test_prediction_and_patch_extraction_lower_for_accelerators_without_the_host(
    target, monkeypatch, winograd
):
    monkeypatch.setattr(platform, "get_current", platform.Platform)
    plan = plan_of("recommended", {"model.width": 2, "model.levels": 2, "data.patch": (8, 8, 8)})
    variables = jax.eval_shape(lambda: plan.network.init(jax.random.key(0), (8, 8, 8)))
    forward = predictors.build_forward(
        plan.network, ("main",), (8, 8, 8), Mesh(jax.devices()[:1], "tiles")
    )
    tiling, origins = (
        Tiling((8, 8, 8), (8, 8, 8), 0.5, border=(2, 2, 2)),
        np.zeros((2, 3), np.int32),
    )

    def predict(variables, raw):
        image = padded_volume._compute_zscores(raw, np.float32([[0, 9]] * 4))
        outputs = forward(
            variables, tiles._extract_tiles(tiles._pad_for_tiles(image, tiling), origins, tiling)
        )
        total = tiles._add_outputs(jnp.zeros((4, 20, 20, 20)), outputs["main"], origins, tiling)
        brain = padded_volume._find_foreground(image)
        p = tiles._normalise_total(total, brain, tiling)
        return fusion.choose_labels(fusion.fuse_heads(lambda *_: p, brain, SCHEMA), SCHEMA)

    cases = Volumes(np.zeros((2, 9, 9, 9, 4), np.float16), np.zeros((2, 9, 9, 9), np.uint8))
    draws = PatchCoordinates(0, origins[0], np.uint32(0), True, 1, origins[0])
    augmentation = AugmentSettings(rotation=30, zoom=0.2, elastic=2, paste_probability=0.5)
    cut = functools.partial(extract_patch, plan.build_sampler([]), augmentation)
    prediction_text, extraction_text = (
        jax.jit(function).trace(*inputs).lower(lowering_platforms=(target,)).as_text()
        for function, inputs in [
            (predict, (variables, np.zeros((4, 16, 16, 16), np.int16))),
            (cut, (cases, draws)),
        ]
    )
    assert "callback" not in prediction_text + extraction_text
    convolutions = re.findall(r"stablehlo\.convolution.*", prediction_text)
    assert convolutions
    assert all("xbf16>" in line for line in convolutions)


def test_fusion_follows_the_cascade():
    def create_output(default, **voxels):
        p = np.tile(np.float32(default), (1, 1, 20, 1))
        for name, value in voxels.items():
            p[0, 0, int(name[1:])] = value
        return p

    core, schema = [0, 0.1, 0.1, 0.2, 0.6], RELEASES["2015"].scheme
    heads = {
        "coarse": create_output([0.9, 0.1, 0, 0, 0], x2=[0.4, 0.3, 0.3, 0, 0]),
        "refined": create_output(
            [0.2, 0.8, 0, 0, 0], x0=[0.7, 0.3, 0, 0, 0], x3=core, x4=core, x15=core
        ),
        "enhancing": create_output([0.1, 0, 0, 0, 0.9], x4=[0.8, 0, 0, 0, 0.2]),
    }
    requested = {}

    def predict_head(name, mask):
        requested[name] = np.flatnonzero(mask).tolist()
        return np.moveaxis(heads[name], -1, 0)

    p = np.moveaxis(fusion.fuse_heads(predict_head, np.ones((1, 1, 20), bool), schema), 0, -1)
    # Rejected by the third head, voxel 4 takes the second head's best other core class.
    assert choose_labels(p, schema).ravel().tolist() == [0, 1, 1, 4, 3, 1, 1, 1] + [0] * 12
    assert (requested["refined"], requested["enhancing"]) == ([*range(8)], [3, 4])
    np.testing.assert_allclose(p.sum(-1), 1, rtol=1e-6)


def test_regions_do_not_depend_on_how_finely_a_release_labels():
    fine = RELEASES["2024-ped"].scheme
    p = np.random.default_rng(0).dirichlet([1] * 5, (4, 10, 10)).astype(np.float32)
    coarse = choose_labels(p @ SCHEMA.build_merge_matrix(fine.tissues), SCHEMA)
    np.testing.assert_array_equal(
        SCHEMA.get_label_lookup(fine.tissues)[choose_labels(p, fine)], coarse
    )


def test_members_share_a_schema_or_are_refused():
    assert find_common_schema([RELEASES[r].scheme for r in ("2015", "2024-gli")], "runs") == SCHEMA
    liver = LabelSchema(SCHEMA.sequences, ("background", "liver"), (("liver", ("liver",)),))
    with pytest.raises(UserError, match="share no regions"):
        find_common_schema([SCHEMA, liver], "runs")


def test_flip_averaging_undoes_its_flips():
    image = np.arange(6, dtype=np.float16).reshape(1, 2, 3, 1)

    def predict_volume(volume):
        """Adds 6 to the case's last column."""
        return volume.image[None, ..., 0].at[..., volume.box[2].stop - 1].add(6)

    volume = padded_volume.load_image(image)
    outputs = [predict_flipped(predict_volume, volume, axes) for axes in list_flips((1, 2))]
    averaged = volume.fetch_unpadded(sum(outputs)[0] / 4)
    np.testing.assert_array_equal(averaged - image[..., 0], [[[3, 0, 3], [3, 0, 3]]])
