import os
import shutil
import tempfile
from pathlib import Path

# Set before JAX starts. Nearly all the suite's time is compilation, so optimise little.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
os.environ["BRATS_CONVOLUTION"] = "native"  # Except with the fixture `winograd`.
os.environ.pop("BRATS_DATA", None)
os.environ["PYTHONPATH"] = os.pathsep.join(
    [str(Path(__file__).with_name("site")), str(Path(__file__).parents[1])]
)
OWNS_CACHE = "PYTEST_XDIST_WORKER" not in os.environ
if OWNS_CACHE:
    os.environ["BRATS_CACHE"] = tempfile.mkdtemp(prefix="brats-tests-")

import filelock  # noqa: E402
import pytest  # noqa: E402
from jaxtyping import install_import_hook  # noqa: E402

ARRAY_CODE = "ops", "heads", "losses", "models", "inference", "train", "data"
install_import_hook([f"brats_jax.{package}" for package in ARRAY_CODE], "shapes.checked")

from generated_study import write_seeded_study  # noqa: E402
from report_cases import write_evaluations  # noqa: E402
from support import SMALL, TINY_OMNET, TINY_SLICES, train  # noqa: E402

from brats_jax.data.phantoms import write_phantoms  # noqa: E402
from brats_jax.runtime import startup  # noqa: E402

startup.collect_garbage_rarely()
startup.configure_jax()


def pytest_unconfigure():
    if OWNS_CACHE:
        shutil.rmtree(os.environ["BRATS_CACHE"], ignore_errors=True)


def pytest_collection_modifyitems(items):
    """Whatever needs a trained run or real scans is slow."""
    for item in items:
        if {"omnet_run", "slice_run", "real_data"} & {*item.fixturenames}:
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """With BRATS_TEST_NO_SKIPS set, a skipped test fails."""
    report = yield
    if report.skipped and os.getenv("BRATS_TEST_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"BRATS_TEST_NO_SKIPS: {report.longrepr}"
    return report


def made_once(name, make):
    """A folder that all workers share."""
    directory = Path(os.environ["BRATS_CACHE"], "fixtures", name)
    with filelock.FileLock(f"{directory}.lock"):
        if not (done := directory.with_suffix(".done")).exists():
            make(directory)
            done.touch()
    return directory


@pytest.fixture
def winograd(monkeypatch):
    """The platforms' own convolutions, which take longer to compile."""
    monkeypatch.delenv("BRATS_CONVOLUTION")


@pytest.fixture(scope="session")
def phantoms():
    return made_once("heads", lambda folder: write_phantoms(folder, 5, SMALL))


@pytest.fixture
def own_phantoms(phantoms, tmp_path):
    """A copy that a test may damage."""
    return shutil.copytree(phantoms, tmp_path / "data")


@pytest.fixture(scope="session")
def omnet_run(phantoms):
    return made_once("omnet", lambda folder: train(TINY_OMNET, phantoms, folder))


@pytest.fixture(scope="session")
def slice_run(phantoms):
    return made_once("slices", lambda folder: train(TINY_SLICES, phantoms, folder))


@pytest.fixture(scope="session")
def evaluations():
    return made_once("evaluations", write_evaluations)


@pytest.fixture(scope="session")
def seeded_study():
    return made_once("study", write_seeded_study)


@pytest.fixture(scope="session")
def real_data():
    if not os.getenv("BRATS_TEST_DATA"):
        pytest.skip("BRATS_TEST_DATA does not name the real scans")
    return Path(os.environ["BRATS_TEST_DATA"]).resolve()
