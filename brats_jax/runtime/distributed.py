"""Coordination of a job's processes. Unconnected, every function acts as for one process.

JAX is imported inside functions, since `--help` and scoring files do not need it.
"""

import contextlib
import hashlib
import json
import os
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from brats_jax.errors import UserError
from brats_jax.runtime.launchers import FLAGS_HINT, Launch
from brats_jax.runtime.storage import get_url_scheme

HEARTBEAT_TIMEOUT_SECONDS = 30
START_TIMEOUT_SECONDS = 30 * 60
_BARRIER_TIMEOUT_SECONDS = 7 * 24 * 3600  # The heartbeat detects a dead process long before.
_EXIT_TIMEOUT_SECONDS = 5


def connect_processes(launch: Launch | None) -> None:
    """Joins the other processes of `launch`. Call it before anything uses a device."""
    import jax

    if launch is None:
        if jax.process_count() > get_process_count():
            raise UserError("These devices are part of a TPU pod. Add --distributed on each host.")
        return
    jax.config.update("jax_enable_preemption_service", False)  # It would intercept SIGTERM.
    try:
        jax.distributed.initialize(
            launch.coordinator,
            launch.process_count,
            launch.process_index,
            local_device_ids=launch.gpus,
            cluster_detection_method=launch.detection,
            initialization_timeout=START_TIMEOUT_SECONDS,
            heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS,
            shutdown_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS,
        )
    except ValueError as error:
        raise UserError(f"JAX found no cluster ({error}) {FLAGS_HINT}") from error
    require_same(
        "number of devices",
        jax.local_device_count(),
        "Give each as many GPUs, or on CPUs the same JAX_NUM_CPU_DEVICES.",
    )
    _disable_unshared_compilation_cache()
    _warm_up_collectives()


def _disable_unshared_compilation_cache() -> None:
    """Keeps the persistent cache only if every process reads the same one.

    Only process 0 writes to it. If it alone found a program there, it would skip the autotuning
    that XLA divides among GPU processes, and the others would wait for its results.
    """
    import jax

    options = jax.config.values
    location = options["jax_enable_compilation_cache"] and options["jax_compilation_cache_dir"]
    locations = gather_json([location or ""])
    if all(other and not get_url_scheme(other) for other in locations):
        is_shared = all(
            gather_json([len(find_sharing_processes(Path(location))) == get_process_count()])
        )
    else:
        is_shared = len(set(locations)) == 1
    if not is_shared:
        jax.config.update("jax_enable_compilation_cache", False)


def _warm_up_collectives() -> None:
    """Devices connect at their first collective, and CPUs then wait only 30 s for each other."""
    import jax
    import numpy as np

    broadcast_arrays(np.zeros(1))
    ones = np.ones(jax.local_device_count())
    jax.pmap(lambda x: jax.lax.psum(x, "all"), "all")(ones).block_until_ready()


def exit_process(status: int) -> int:
    """Returns the exit `status`. A process that fails alone exits at once, so the others notice."""
    if _is_connected():
        sys.stdout.flush()
        try:
            _get_client().wait_at_barrier("exit", 1000 * _EXIT_TIMEOUT_SECONDS)
        except RuntimeError:
            os._exit(status)
    return status


def get_process_count() -> int:
    """Returns the number of processes in the job."""
    return sys.modules["jax"].process_count() if _is_connected() else 1


def get_process_index() -> int:
    """Returns this process's rank, from 0."""
    return sys.modules["jax"].process_index() if get_process_count() > 1 else 0


def is_primary() -> bool:
    """Returns whether this is process 0, which writes the logs, checkpoints and summaries."""
    return get_process_index() == 0


def get_shard[T](items: Sequence[T]) -> Sequence[T]:
    """Returns this process's shard of `items`."""
    return items[get_process_index() :: get_process_count()]


def wait_at_barrier() -> None:
    """Blocks until every process has called it."""
    if get_process_count() > 1:
        _get_client().wait_at_barrier("barrier", 1000 * _BARRIER_TIMEOUT_SECONDS)


def broadcast_arrays[T](tree: T) -> T:
    """Returns process 0's `tree` of arrays, on every process."""
    if get_process_count() == 1:
        return tree
    from jax.experimental import multihost_utils

    wait_at_barrier()
    return multihost_utils.broadcast_one_to_all(tree)


def gather_json(items: list[Any]) -> list[Any]:
    """Returns the JSON values `items` of all processes, concatenated in rank order."""
    if get_process_count() == 1:
        return items
    _get_client().key_value_set(
        f"gather/{get_process_index():06}", json.dumps(items), allow_overwrite=True
    )
    wait_at_barrier()
    entries = sorted(_get_client().key_value_dir_get("gather"))
    wait_at_barrier()  # Before any process overwrites its entry.
    return [item for _, text in entries for item in json.loads(text)]


def broadcast_json(value: Any) -> Any:
    """Returns process 0's JSON `value`, on every process."""
    return gather_json([value if is_primary() else None])[0]


def require_same(name: str, value: object, fix: str) -> None:
    """Raises `UserError` with `name` and `fix` everywhere, unless `repr(value)` is equal on all."""
    first, *others = gather_json([hashlib.sha256(repr(value).encode()).hexdigest()])
    if ranks := [rank for rank, digest in enumerate(others, start=1) if digest != first]:
        raise UserError(f"Processes 0 and {ranks[0]} differ in their {name}. {fix}")


def find_sharing_processes(directory: Path) -> list[int]:
    """Returns the ranks whose `directory` is the same as this process's, including its own."""
    if get_process_count() == 1:
        return [0]
    # A new name, since network file systems cache the absence of a file.
    name = f".process-{uuid.uuid4().hex}"
    with contextlib.suppress(OSError):  # A complete cache may be read-only.
        directory.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    ranks = {
        rank for rank, other in enumerate(gather_json([name])) if os.path.exists(directory / other)
    }
    wait_at_barrier()
    with contextlib.suppress(OSError):
        (directory / name).unlink()
    return sorted(ranks | {get_process_index()})


def require_shared(directory: Path, fix: str) -> None:
    """Raises `UserError` with `fix` everywhere, unless all processes share `directory`."""
    if ranks := gather_json(
        [] if 0 in find_sharing_processes(directory) else [get_process_index()]
    ):
        raise UserError(
            f"Process {ranks[0]} does not see what process 0 writes in {directory}, which must be "
            f"shared and writable. {fix}"
        )


def _is_connected() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def _get_client() -> Any:
    """Returns the coordination client. Unlike a collective, it compiles nothing."""
    from jax._src.distributed import global_state  # Orbax gets it in the same way.

    return global_state.client
