"""The compilation cache and each platform's process settings."""

import os
import subprocess
import sys

import pytest

from brats_jax.runtime import platform


@pytest.mark.slow
def test_truncated_compilation_cache_entry_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    code = (
        "from brats_jax.runtime import startup; startup.configure_jax();"
        "import jax; jax.numpy.sin(1.0)"
    )
    options = {"env": os.environ | {"BRATS_CACHE": str(tmp_path)}, "stderr": subprocess.STDOUT}
    subprocess.check_output([sys.executable, "-c", code], **options)
    (entry,) = tmp_path.glob("compiled/jit_sin-*")
    entry.write_bytes(entry.read_bytes()[:100])
    assert subprocess.check_output([sys.executable, "-c", code], **options) == b""
    assert entry.stat().st_size > 100


@pytest.mark.parametrize(
    ("jax_platforms", "restarts", "flag"),
    [("cpu", True, "xla_cpu"), ("cuda,cpu", False, "force_conv_nhwc"), ("tpu", False, "")],
)
def test_each_platform_gets_only_its_own_process_settings(
    jax_platforms, restarts, flag, monkeypatch
):
    monkeypatch.setenv("JAX_PLATFORMS", jax_platforms)
    assert platform.get_expected().huge_pages == restarts
    assert [flag in xla_flag for xla_flag in platform.get_expected().xla_flags] == (
        [True] if flag else []
    )
