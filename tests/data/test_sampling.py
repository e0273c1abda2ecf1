import dataclasses
import itertools

import jax
import numpy as np
import pytest
from scipy import ndimage
from support import file_of, plan_of, voxels

from brats_jax.config.data_settings import DataSettings
from brats_jax.data.cache import cache_cases
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.data.sampling import Sampler
from brats_jax.data.splits import split_by_patient
from brats_jax.labels import RELEASES
from brats_jax.runtime import platform
from brats_jax.train.input import loader
from brats_jax.train.input.pool import Pool

SCHEMA = RELEASES["2021"].scheme


def cache_phantoms(root, spacing=1.0):
    return cache_cases(find_cases(root), SCHEMA, spacing)


def test_a_cached_case_is_cropped_and_z_scored(phantoms):
    case, raw = cache_phantoms(phantoms)[0], voxels(file_of(phantoms, 0, "t1ce")).T
    raw = raw[ndimage.find_objects(raw.clip(max=1))[0]]
    brain = raw > 0
    expected = (raw - raw[brain].mean()) / raw[brain].std() * brain
    np.testing.assert_allclose(case.image[..., 2], expected, atol=3e-3)
    assert phantoms not in case.path.parents


def extract_patches(sampler, count, region):
    return sampler.extract_patches(sampler.draw_coordinates(0, "task", count, {region: 1.0}), 0)


def test_centres_come_from_their_sampling_region(phantoms):
    sampler = Sampler(cache_phantoms(phantoms), 0, DataSettings(patch=(12, 12, 12)))

    def extract_labels(region):
        patches = extract_patches(sampler, 60, region)
        assert patches["image"][:, 6, 6, 6].any(-1).all()
        return patches["labels"]

    assert set(extract_labels("core")[:, 6, 6, 6]) == {2, 3}
    assert set(extract_labels("tumour")[:, 6, 6, 6]) == {1, 2, 3}
    assert (extract_labels("brain")[:, 6, 6, 6] == 0).mean() > 0.7
    near = extract_patches(sampler, 60, "near_tumour")["labels"]
    assert near[:, 1:, 1:, 1:].any((1, 2, 3)).all()
    assert not near[:, 6, 6, 6].all()


def test_fen_trains_on_every_slice_of_a_fixed_crop(phantoms):
    case, scan = cache_phantoms(phantoms)[0], voxels(file_of(phantoms, 0, "seg"))
    plan = plan_of("fen_msffn", {"model.levels": 2, "data.patch": (1, 40, 40)})
    sampler, depth = plan.build_sampler([case]), scan.shape[2]
    coordinates = sampler.draw_coordinates(
        0, "main", 200 * depth, plan.settings.tasks["main"].sampling_weights
    )
    assert len(np.unique(coordinates.origins[:, 1:], axis=0)) == 1
    assert np.unique(coordinates.origins[:, 0], return_counts=True)[1] == pytest.approx(
        [200] * depth, abs=50
    )
    patches = sampler.extract_patches(coordinates, 0)
    empty = (~patches["image"].any((1, 2, 3, 4))).mean()
    assert empty == pytest.approx(1 - case.shape[0] / depth, abs=0.02)
    assert (patches["labels"] > 0).sum() == pytest.approx(200 * (scan > 0).sum(), rel=0.1)


def test_a_wider_context_has_the_same_centre(phantoms):
    narrow = Sampler(cache_phantoms(phantoms), 0, DataSettings(patch=(4, 8, 8)))
    a, b = (
        extract_patches(s, 3, "brain") for s in (narrow, dataclasses.replace(narrow, context=2))
    )
    np.testing.assert_array_equal(a["image"], b["image"][:, 2:6, 4:12, 4:12])


def get_last_phase(name):
    return plan_of(name, {"model.width": 2, "model.levels": 2}).phases[-1]


@pytest.mark.parametrize("pool", [0, 2])
def test_processes_load_only_their_shard_of_the_same_batch(pool, phantoms):
    phase, sampler = (
        get_last_phase("omnet"),
        Sampler(cache_phantoms(phantoms), 0, DataSettings(patch=(4, 4, 4), pool=pool)),
    )

    def load_patches(devices, local, step=5):
        batch = sampler.extract_patches(
            loader.draw_batch(sampler, phase, devices, local, step), step
        )
        seeds, images = (batch[key][batch["real"]] for key in ("seeds", "image"))
        return {(seed, image.tobytes()) for seed, image in zip(seeds, images, strict=True)}

    whole, halves = (
        load_patches(1, range(1)),
        [load_patches(8, range(4)), load_patches(8, range(4, 8))],
    )
    assert len(whole) == len(halves[0]) + len(halves[1]) == 60
    assert whole == halves[0] | halves[1]
    assert not whole & load_patches(1, range(1), step=6)


def test_every_case_spends_as_long_in_the_pool():
    sampler = Sampler(range(50), 0, DataSettings(pool=5, renew_every=3))
    pools = np.array([[sampler.get_case(slot, step) for slot in range(5)] for step in range(1500)])
    for step in range(1, 1500):
        assert set(np.flatnonzero(pools[step] != pools[step - 1])) <= {
            *sampler.get_renewed_slots(step)
        }
    # Ten rounds of 15 steps each, but for the first and last stay.
    assert abs(np.bincount(pools.ravel(), minlength=50) - 150).max() <= 12
    assert not np.array_equal(pools[15:135], pools[165:285])


@pytest.mark.parametrize("memory", [10**9, 1000], ids=["on the devices", "too large for them"])
def test_a_pool_gives_the_hosts_patches_from_any_step(memory, phantoms, monkeypatch):
    """Its patches overhang the cases, and half of the devices' rows are padding."""
    sampler = Sampler(
        cache_phantoms(phantoms), 0, DataSettings(patch=(16, 8, 24), pool=2, renew_every=2), 2
    )
    phase, steps, sent = get_last_phase("recommended"), range(4, 15), []
    expected = [
        sampler.extract_patches(loader.draw_batch(sampler, phase, 8, range(8), s), s) for s in steps
    ]
    send = Pool.send
    monkeypatch.setattr(platform, "get_current", platform.Platform)  # An accelerator's choices.
    monkeypatch.setattr(platform, "get_device_memory", lambda: memory)
    monkeypatch.setattr(
        Pool, "send", lambda *args, **kwargs: sent.append(args) or send(*args, **kwargs)
    )
    for actual, reference in zip(loader.load_batches(sampler, phase, steps), expected, strict=True):
        assert all(len(array.devices()) == 8 for array in actual.values())
        np.testing.assert_equal(jax.device_get(actual), reference)
    assert len(sent) == (2 + 5 if memory > 1000 else 0)


@pytest.mark.parametrize("patients", [5, 23])
def test_folds_partition_the_patients(patients, phantoms):
    template = find_cases(phantoms)[0]
    cases = [
        dataclasses.replace(template, id=f"{p}-{visit}", patient=str(p))
        for p, visit in itertools.product(range(patients), range(2))
    ]
    held_out = []
    for fold in range(5):
        train, validation = split_by_patient(cases, fold, 5)
        assert not {c.patient for c in train} & {c.patient for c in validation}
        assert validation == split_by_patient(cases[::-1], fold, 5)[1][::-1]
        held_out += [case.id for case in validation]
    assert sorted(held_out) == sorted(case.id for case in cases)
