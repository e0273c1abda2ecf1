"""When cached cases are rebuilt, and when their files are deleted."""

import gc

import pytest
from support import file_of, save, voxels

from brats_jax.data.cache import cache_cases
from brats_jax.data.layouts.discovery import find_cases


@pytest.fixture(autouse=True)
def private_cache(phantoms, tmp_path, monkeypatch):
    """Other tests hold the lock of the suite's cache."""
    monkeypatch.setenv("BRATS_CACHE", str(tmp_path / "cache"))


def cache_directory(directory, spacing=1.0):
    cases = find_cases(directory)
    return cache_cases(cases, cases[0].release.scheme, spacing)


def test_only_changed_and_corrupt_cases_are_rebuilt(own_phantoms):
    before = cache_directory(own_phantoms)
    write_times = [case.path.stat().st_mtime_ns for case in before]
    save(path := file_of(own_phantoms, 0, "seg"), 0 * voxels(path))
    before[1].path.write_bytes(before[1].path.read_bytes()[:5000])
    after = cache_directory(own_phantoms)
    assert not after[0].labels.any()
    assert after[1].labels.any()
    assert [case.path.stat().st_mtime_ns for case in after[2:]] == write_times[2:]
    assert cache_directory(own_phantoms, 2.0)[2].labels.size < after[2].labels.size / 6


def test_outdated_files_are_deleted_only_once_no_run_uses_the_cache(own_phantoms):
    running = cache_directory(own_phantoms)
    outdated_path = running[0].path
    temporary_path = outdated_path.with_name(f".0123abcd-{outdated_path.name}")
    temporary_path.touch()
    save(path := file_of(own_phantoms, 0, "seg"), 0 * voxels(path))
    file_of(own_phantoms, 1, "t1").chmod(0o400)
    current_path = cache_directory(own_phantoms)[0].path
    assert all(case.labels.any() for case in running)
    assert temporary_path.exists()

    del running
    gc.collect()
    cache_directory(own_phantoms)
    assert list(outdated_path.parent.iterdir()) == [current_path] != [outdated_path]
