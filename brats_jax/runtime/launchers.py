"""This process's rank and GPUs in a job, from the flags or from the launcher's variables."""

import dataclasses
import math
import os
import re
import zlib

from brats_jax.errors import UserError

FLAGS_HINT = "Give --coordinator=HOST:PORT, --num_processes=N and --process_id=0..N-1."
PORTS = range(61440, 65536)  # Above Linux's ephemeral range.


@dataclasses.dataclass(frozen=True)
class Launch:
    """The arguments of `jax.distributed.initialize`. JAX detects those that are None.

    Attributes:
      detection: JAX's name for the kind of cluster.
      process_count: The number of processes.
      process_index: This process's rank.
      gpus: The indices, among the visible GPUs, that this process uses. Empty means all.
    """

    detection: str | None = None
    coordinator: str | None = None
    process_count: int | None = None
    process_index: int | None = None
    gpus: list[int] | None = None


def detect_launch(
    auto_detect: bool, coordinator: str | None, process_count: int | None, process_index: int | None
) -> Launch | None:
    """Returns this process's launch, or None if it runs alone.

    The arguments are the values of --distributed, --coordinator, --num_processes and
    --process_id. They override the launcher's variables.
    """
    if coordinator and not re.fullmatch(r".+:\d{1,5}", coordinator):
        raise UserError(f"--coordinator must be HOST:PORT; got {coordinator}.")
    # Open MPI comes first: inside an allocation, SLURM's variables describe its daemons.
    launch = _detect_open_mpi(coordinator) or _detect_slurm()
    if (coordinator, process_count, process_index) == (None, None, None):
        is_pod = "," in os.getenv("TPU_WORKER_HOSTNAMES", "")
        return launch or (Launch() if auto_detect or is_pod else None)
    launch = launch or Launch()
    count = launch.process_count if process_count is None else process_count
    index = launch.process_index if process_index is None else process_index
    if not coordinator or count is None or index is None or not 0 <= index < count:
        raise UserError(f"{FLAGS_HINT} Got {coordinator}, {count} and {index}.")
    return Launch("deactivate", coordinator, count, index, launch.gpus)


def _detect_slurm() -> Launch | None:
    count = _get_integer("SLURM_STEP_NUM_TASKS")
    if count < 2:
        return None
    local_count = max(
        os.getenv("SLURM_GTIDS", "").count(",") + 1,
        math.ceil(count / (_get_integer("SLURM_STEP_NUM_NODES") or 1)),
    )
    visible_count = _count_visible_gpus()
    requested_count = local_count * _get_integer("SLURM_GPUS_PER_TASK")
    node_gpu_count = requested_count or _get_integer("SLURM_GPUS_ON_NODE")
    # A binding shows each task a part of the node's GPUs. With --gpu-bind=closest, all the tasks
    # on a socket see the same part.
    group_size = local_count
    if 0 < visible_count < node_gpu_count:
        group_size = math.ceil(local_count * visible_count / node_gpu_count)
    elif requested_count and not visible_count:
        group_size = 1
    group_index = _get_index_in_group(_get_integer("SLURM_LOCALID"), group_size, local_count)
    gpus = _select_gpus(group_index, group_size)
    return Launch("slurm", None, count, _get_integer("SLURM_PROCID"), gpus)


def _get_index_in_group(local_index: int, group_size: int, local_count: int) -> int:
    """Returns an index below `group_size` that no other task on the same socket has.

    SLURM does not export whether it distributes tasks over sockets in blocks (0 1 | 2 3) or
    cyclically (0 2 | 1 3). Shifting by one after each common period is distinct under both.
    """
    period = math.lcm(group_size, math.ceil(local_count / group_size))
    return (local_index + local_index // period) % group_size


def _detect_open_mpi(coordinator: str | None) -> Launch | None:
    count, index = _get_integer("OMPI_COMM_WORLD_SIZE"), _get_integer("OMPI_COMM_WORLD_RANK")
    if count < 2:
        return None
    local_count = _get_integer("OMPI_COMM_WORLD_LOCAL_SIZE")
    gpus = _select_gpus(_get_integer("OMPI_COMM_WORLD_LOCAL_RANK"), local_count or count)
    if "OMPI_MCA_orte_hnp_uri" in os.environ:  # JAX detects the versions before 5 by this.
        return Launch("ompi", None, count, index, gpus)
    coordinator = coordinator or _get_mpirun_address(index, is_one_node=local_count == count)
    return Launch("deactivate", coordinator, count, index, gpus)


def _get_mpirun_address(index: int, *, is_one_node: bool) -> str:
    """Open MPI 5 names a job after the host and process of its `mpirun`."""
    job = os.getenv("PMIX_NAMESPACE", "")
    port = PORTS[zlib.crc32(job.encode()) % len(PORTS)]
    if is_one_node:
        return f"localhost:{port}"
    host = match[1] if (match := re.fullmatch(r"\w+-(.+)-\d+@\d+", job)) else ""
    local_host = os.getenv("PMIX_HOSTNAME", host)
    if not host or (index == 0 and local_host.partition(".")[0] != host.partition(".")[0]):
        raise UserError(
            f"Rank 0 is not on the host of mpirun (job {job!r}), so the others cannot find it. "
            "Add --coordinator=HOST:PORT, with the host of rank 0 and any free port."
        )
    return f"{host}:{port}"


def _select_gpus(group_index: int, group_size: int) -> list[int] | None:
    """Returns an equal part of the GPUs that `group_size` processes see. JAX would take one."""
    if os.getenv("JAX_LOCAL_DEVICE_IDS"):
        return None
    visible_count = _count_visible_gpus()
    if group_size == 1 or 0 < visible_count < group_size:  # Too few to be the whole group's.
        return [*range(visible_count)]
    gpu_count = visible_count // group_size or 1
    return [*range(group_index * gpu_count, (group_index + 1) * gpu_count)]


def _count_visible_gpus() -> int:
    """Returns 0 if nothing restricts them."""
    return len([gpu for gpu in os.getenv("CUDA_VISIBLE_DEVICES", "").split(",") if gpu])


def _get_integer(variable: str) -> int:
    """Returns 0 if it is unset. A GPU count can follow a type, as in "a100:2"."""
    return int(os.getenv(variable, "").rpartition(":")[2] or 0)
