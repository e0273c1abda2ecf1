"""Scans that are not what a model assumes: a non-zero background, a skull, or swapped names."""

import itertools
import shutil

import numpy as np
import pytest
from scipy import ndimage
from support import LPS, SMALL, command, file_of, save, voxels

from brats_jax.data.checks.background import zero_background
from brats_jax.data.checks.contrasts import find_swaps
from brats_jax.data.checks.skull import classify_anatomy
from brats_jax.data.grids import Grid
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.data.phantoms import make_phantom
from brats_jax.data.scans import Scan, examine_scan, read_scan, zero_all_backgrounds
from brats_jax.data.volumes import preprocess_scan
from brats_jax.labels import RELEASES, SEQUENCES, LabelSchema

UNIT_SPACING = (1, 1, 1)
PHANTOM = dict(zip(SEQUENCES, make_phantom(1, SMALL)[0].T, strict=True))


def create_scan(images, schema=RELEASES["2021"].scheme):
    return examine_scan(Scan(Grid(images["t2"].T.shape, LPS), images, None), schema)


def draw_noise(image):
    return np.random.default_rng(0).standard_normal(image.shape, np.float32)


def compute_zscores(image):
    return ((image - image[image != 0].mean()) / image[image != 0].std()).astype(np.float32)


def add_skull(brain, mm=1):
    """Dark bone and bright scalp, 6 mm each."""
    brain = np.pad(brain, 14 // mm)
    depth = mm * ndimage.distance_transform_edt(~ndimage.binary_fill_holes(brain != 0))
    layers = np.select([depth == 0, depth <= 6, depth <= 12], [0, 0.2, 1.5])
    return (brain + np.median(brain[brain != 0]) * layers).astype(np.float32)


BACKGROUND_CHANGES = {
    "z-scored": compute_zscores,
    "shifted": lambda image: image - 1024,
    "scaled into 0.1 to 1": lambda image: 0.1 + 0.9 * image / image.max(),
    "filled with -1": lambda image: np.where(image == 0, -1, image),
    "filled above the tissue": lambda image: np.where(image == 0, 5000, image),
    "offset by 3e-6": lambda image: image + 3e-6,
    "rounding noise": lambda image: image + 1e-5 * draw_noise(image),
}


@pytest.mark.parametrize("affected", [SEQUENCES, ("t1",)])
@pytest.mark.parametrize("change", BACKGROUND_CHANGES)
def test_a_constant_background_gives_the_clean_input(change, affected):
    changed = PHANTOM | {name: BACKGROUND_CHANGES[change](PHANTOM[name]) for name in affected}
    clean, expected_transform = preprocess_scan(create_scan(PHANTOM), SEQUENCES, 1.0)
    image, transform = preprocess_scan(create_scan(changed), SEQUENCES, 1.0)
    assert transform.box == expected_transform.box
    np.testing.assert_allclose(image, clean, atol=0.01)


def test_a_constant_background_inside_zero_padding():
    padded = zero_background(np.pad(compute_zscores(PHANTOM["t1"]), 6))
    np.testing.assert_array_equal(padded != 0, np.pad(PHANTOM["t1"], 6) != 0)


def test_other_backgrounds_are_unchanged():
    brain, head = PHANTOM["t1"], add_skull(PHANTOM["t1"])
    for image in (brain, head, np.rint(head + 1 + draw_noise(head) / 2), brain.clip(0, 300)):
        assert zero_background(image) is image


def test_other_organs_are_unchanged():
    images = {"t2": PHANTOM["t2"] - 1024}
    scan = create_scan(
        images, LabelSchema(("t2",), ("background", "gland"), (("gland", ("gland",)),))
    )
    assert scan.images["t2"] is images["t2"]
    assert scan.anatomy is None


@pytest.mark.parametrize("name", ["CT", "CT_1", "noNorm", "rescale_to_0_1", "FET-PET"])
def test_other_modalities_beside_head_mri_are_not_examined(name):
    head = add_skull(PHANTOM["t1"])
    images = {"t2": np.pad(PHANTOM["t2"], 14) + 7, name: head - 1024}
    scan = create_scan(
        images, LabelSchema.from_brats_tissues(["oedema", "enhancing"], list(images))
    )
    assert scan.images[name] is images[name]
    assert (scan.anatomy, scan.images["t2"][0, 0, 0]) == ("brain", 0)
    np.testing.assert_allclose(zero_all_backgrounds(scan).images[name], head, atol=1e-3)


def test_heads_brains_and_crops():
    brain, head = PHANTOM["t1"], add_skull(PHANTOM["t1"])
    noisy = head + 10 * np.abs(draw_noise(head))
    defaced = noisy * (np.indices(head.shape)[:2].sum(0) > 35)
    for image in (head, noisy, defaced, compute_zscores(noisy)):
        assert classify_anatomy([image], UNIT_SPACING) == "head"
    assert classify_anatomy([np.pad(brain, 14), head], UNIT_SPACING) == "head"
    assert classify_anatomy([brain + 10 * np.abs(draw_noise(brain))], (5, 5, 5)) == "head"
    assert classify_anatomy(PHANTOM.values(), UNIT_SPACING) == "brain"
    assert classify_anatomy([brain[6:-6, 10:-10, 10:-10]], UNIT_SPACING) is None
    assert classify_anatomy([head[:20]], UNIT_SPACING) is None


def test_check_reports_heads_and_refuses_them_among_brains(own_phantoms, tmp_path, capsys):
    for name in SEQUENCES:
        head = add_skull(voxels(path := file_of(own_phantoms, 1, name)))
        save(path, head)
        save(tmp_path / f"ours/ann_{name}.nii.gz", head)
    file_of(own_phantoms, 1, "seg").unlink()
    assert command("check", f"--data={path.parent}") == 2
    assert "release 2021 is skull-stripped" in capsys.readouterr().err
    assert command("check", f"--data={tmp_path}/ours", "--release=2021") == 0
    assert "Anatomy: not skull-stripped (1)" in capsys.readouterr().out
    shutil.rmtree(path.parent)
    assert command("check", f"--data={tmp_path}", "--release=2021") == 2
    assert "ann: it is not skull-stripped, unlike 4 other cases" in capsys.readouterr().err


@pytest.mark.parametrize("pair", [("t1", "t1ce"), ("t2", "flair"), ("t2", "t1")])
def test_swapped_names_stop_a_case_unless_they_are_trusted(pair, own_phantoms, capsys):
    first, second = (file_of(own_phantoms, 1, name) for name in pair)
    content = first.read_bytes()
    second.replace(first)
    second.write_bytes(content)
    assert command("check", f"--data={own_phantoms}") == 2
    _, line = capsys.readouterr().err.splitlines()
    assert "its {} and {} look swapped".format(*pair) in line
    assert "--trust_names" in line
    (case,) = find_cases(first.parent, trust_names=True)
    image = read_scan(case, SEQUENCES, with_ground_truth=False).images[pair[0]]
    np.testing.assert_array_equal(image.T, voxels(first))


def test_real_cases_pass_and_their_swaps_are_detected(real_data):
    """The figures of docs/data.md."""
    directories = ("brats2018_8bit", "ssa2023_8bit", "as_distributed")
    cases = [case for directory in directories for case in find_cases(real_data / directory)]
    detection_counts = dict.fromkeys(itertools.combinations(SEQUENCES, 2), 0)
    for case in cases:
        scan = read_scan(case, SEQUENCES, with_ground_truth=False)
        images = scan.images
        assert scan.anatomy == "brain", case.id
        assert classify_anatomy([add_skull(images["t1ce"][::3, ::3, ::3], 3)], (3, 3, 3)) == "head"
        for a, b in detection_counts:
            swaps = find_swaps(images | {a: images[b], b: images[a]}, UNIT_SPACING, "brain")
            detection_counts[a, b] += [{swap.first, swap.second} for swap in swaps] == [{a, b}]
        for size, origin in itertools.product((24, 48, 96), (20, 50, 80)):
            box = (slice(origin, origin + size),) * 3
            crops = {name: image[box] for name, image in images.items()}
            crop = create_scan(crops)
            assert crop.anatomy != "head"
            assert all(crop.images[name] is crops[name] for name in SEQUENCES)
    assert len(cases) == 36
    min_counts = {("flair", "t1"): 31, ("flair", "t1ce"): 29, ("t1", "t1ce"): 34}
    assert all(count >= min_counts.get(pair, 36) for pair, count in detection_counts.items()), (
        detection_counts
    )
