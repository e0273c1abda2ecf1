"""Launchers, with simulated variables, and jobs of two local processes."""

import json
import os
import subprocess
import sys
import uuid

import pytest
from support import ROOT, finish, plan_of

from brats_jax.errors import UserError
from brats_jax.runtime import launchers
from brats_jax.runtime.launchers import Launch
from brats_jax.train.padding import describe_padding

# The last of four tasks on two nodes, as SLURM 22.05 and Open MPI 5.0 describe it.
SLURM = {"STEP_NUM_TASKS": 4, "STEP_NUM_NODES": 2, "PROCID": 3, "LOCALID": 1, "GTIDS": "2,3"}
SLURM = {f"SLURM_{name}": value for name, value in SLURM.items()}
OPEN_MPI = {"SIZE": 4, "RANK": 3, "LOCAL_SIZE": 2, "LOCAL_RANK": 1}
OPEN_MPI = {f"OMPI_COMM_WORLD_{name}": value for name, value in OPEN_MPI.items()}
OPEN_MPI |= {"PMIX_NAMESPACE": "prterun-gpu-01-9263@1", "PMIX_HOSTNAME": "gpu-02"}
ALONE_ON_A_NODE = {"SLURM_STEP_NUM_NODES": 4, "SLURM_LOCALID": 0, "SLURM_GTIDS": "3"}


@pytest.fixture
def find_launch(monkeypatch):
    def find_with(variables, *flags):
        monkeypatch.setattr(os, "environ", {k: str(v) for k, v in variables.items()})
        return launchers.detect_launch(False, *(*flags, None, None, None)[:3])

    return find_with


@pytest.mark.parametrize(
    ("variables", "visible", "gpus"),
    [
        (SLURM, "0,1", [1]),
        (SLURM, "4,5,6,7", [2, 3]),
        (SLURM, "", [1]),
        (SLURM, "1", [0]),
        (SLURM | {"SLURM_GPUS_PER_TASK": 1}, "0", [0]),
        (SLURM | {"SLURM_GPUS_PER_TASK": 2}, "0,1", [0, 1]),
        (SLURM | {"SLURM_GPUS_ON_NODE": 4}, "2,3", [0, 1]),
        (SLURM | ALONE_ON_A_NODE, "0,1,2", [0, 1, 2]),
        (SLURM | ALONE_ON_A_NODE, "", []),
        (SLURM | {"JAX_LOCAL_DEVICE_IDS": 0}, "0,1", None),
        (OPEN_MPI, "", [1]),
        (OPEN_MPI, "1", [0]),
        (OPEN_MPI | SLURM | ALONE_ON_A_NODE, "0,1", [1]),
    ],
)
@pytest.mark.parametrize("flags", [(), ("head:1234",), ("head:1234", 4, 3)])
def test_each_task_takes_its_own_gpus(variables, visible, gpus, flags, find_launch):
    found = find_launch(variables | {"CUDA_VISIBLE_DEVICES": visible}, *flags)
    assert (found.process_count, found.process_index, found.gpus) == (4, 3, gpus)


@pytest.mark.parametrize("is_cyclic", [False, True])
@pytest.mark.parametrize("is_renumbered", [False, True])  # As under ConstrainDevices.
@pytest.mark.parametrize("request_variable", ["SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_TASK"])
@pytest.mark.parametrize(
    ("task_count", "gpu_count", "socket_count"),
    [(4, 4, 2), (8, 8, 2), (8, 8, 4), (4, 8, 2), (6, 6, 2), (2, 4, 2), (4, 4, 1)],
)
def test_tasks_bound_to_the_closest_gpus_use_each_gpu_once(
    task_count, gpu_count, socket_count, request_variable, is_renumbered, is_cyclic, find_launch
):
    variables = {"SLURM_STEP_NUM_TASKS": task_count, "SLURM_STEP_NUM_NODES": 1}
    is_per_task = request_variable == "SLURM_GPUS_PER_TASK"
    variables[request_variable] = f"a100:{gpu_count // task_count}" if is_per_task else gpu_count
    used = []
    for rank in range(task_count):
        socket = rank % socket_count if is_cyclic else rank * socket_count // task_count
        closest = [gpu for gpu in range(gpu_count) if gpu * socket_count // gpu_count == socket]
        visible = ",".join(map(str, range(len(closest)) if is_renumbered else closest))
        own = {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "CUDA_VISIBLE_DEVICES": visible}
        used += [closest[index] for index in find_launch(variables | own).gpus]
    assert sorted(used) == [*range(gpu_count)]


def test_open_mpi_5_meets_on_the_host_of_mpirun(find_launch):
    first = OPEN_MPI | {"OMPI_COMM_WORLD_RANK": 0}
    address = find_launch(OPEN_MPI).coordinator
    assert address.startswith("gpu-01:")
    assert find_launch(first | {"PMIX_HOSTNAME": "gpu-01.example"}).coordinator == address
    with pytest.raises(UserError, match="--coordinator"):
        find_launch(first)
    assert find_launch(first, "gpu-02:1").coordinator == "gpu-02:1"
    assert find_launch(OPEN_MPI | {"OMPI_MCA_orte_hnp_uri": "0.0;tcp://"}).detection == "ompi"


def test_without_a_launcher_the_flags_must_say_everything(find_launch):
    assert find_launch({"SLURM_NTASKS": 8}) is None  # A batch script's own shell.
    assert find_launch({}, "head:1", 2, 0) == Launch("deactivate", "head:1", 2, 0)
    for flags in [("head:1",), ("head", 2, 0), ("head:1", 2, 2), (None, 2, 0)]:
        with pytest.raises(UserError, match="--coordinator"):
            find_launch({}, *flags)


@pytest.mark.parametrize(
    ("status", "is_requeued"), [(0, False), (2, False), (75, True), (143, True)]
)
def test_the_batch_script_requeues_only_what_was_stopped(status, is_requeued, tmp_path):
    for name, code in {"srun": status, "scontrol": 0}.items():
        (tmp_path / name).write_text(f'#!/bin/sh\nprintf "%s|" {name} "$@"\nexit {code}\n')
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    script = ROOT / "experiments/slurm.sh", "train", "--data=two words"
    result = subprocess.run(script, env=variables, capture_output=True, text=True)
    assert result.returncode == status
    _, after = result.stdout.split("|brats-jax|train|--data=two words|")
    assert after == ("scontrol|requeue|7|" if is_requeued else "")


PROCESS_SCRIPT = """
import json, sys
from pathlib import Path
import jax
from brats_jax import cli
from brats_jax.data import cache
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.errors import UserError
from brats_jax.runs import workdirs
from brats_jax.runtime import distributed, launchers

def get_error(call):
    try:
        call()
    except UserError as error:
        return str(error)

def main(_):
    launch = launchers.detect_launch(False, None, None, None)
    own = Path(f"own{launch.process_index}")
    jax.config.update("jax_compilation_cache_dir", sys.argv[2].format(own))
    distributed.connect_processes(launch)
    cases, built, build = find_cases(sys.argv[1]), [], cache._build_record
    cache._build_record = lambda case, *rest: built.append(case.id[-1]) or build(case, *rest)
    cached = cache.cache_cases(cases, cases[0].release.scheme, 1.0)
    result = {
        "caches_compilation": jax.config.jax_enable_compilation_cache,
        "built": distributed.gather_json([sorted(built)]),
        "cached": len(cached),
        "shared": get_error(workdirs.open_workdir("shared").__enter__),
        "own": get_error(workdirs.open_workdir(own).__enter__),
        "data": get_error(lambda: distributed.require_same("data", launch.process_index, "")),
    }
    (own / "result.json").write_text(json.dumps(result))
    raise UserError("Every process fails alike.")

sys.exit(cli.run_command(main))
"""


@pytest.mark.slow
@pytest.mark.parametrize("compilation_cache", ["compiled", "{}/compiled"])
def test_processes_share_the_caches_and_refuse_to_differ(compilation_cache, phantoms, tmp_path):
    def start_process(rank):
        variables = os.environ | {k: str(v) for k, v in OPEN_MPI.items()} | job
        variables |= {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_LOCAL_RANK": rank}
        arguments = sys.executable, "-c", PROCESS_SCRIPT, phantoms, compilation_cache
        return subprocess.Popen(arguments, env=variables, cwd=tmp_path, stdout=subprocess.PIPE)

    job = {"OMPI_COMM_WORLD_SIZE": "2", "PMIX_NAMESPACE": uuid.uuid4().hex}
    job |= {"BRATS_CACHE": str(tmp_path / "cache"), "JAX_NUM_CPU_DEVICES": "1"}
    for process in [start_process("0"), start_process("1")]:
        finish(process, status=2)
    for rank in range(2):
        result = json.loads((tmp_path / f"own{rank}/result.json").read_text())
        assert (result["built"], result["cached"]) == ([["0", "2", "4"], ["1", "3"]], 5)
        assert result["caches_compilation"] == (compilation_cache == "compiled")
        assert result["shared"] is None
        assert "Process 1 does not see what process 0 writes" in result["own"]
        assert "Processes 0 and 1 differ in their data" in result["data"]
    assert not list((tmp_path / "shared").iterdir())


@pytest.mark.parametrize(
    ("config", "overrides", "devices", "fraction", "fitting", "batch"),
    [
        ("recommended", {"tasks.main.batch": 4}, 8, "4 of a step's 8 rows", 4, {"main": 8}),
        (
            "recommended",
            {"tasks.main.batch": 4, "train.accumulate": 2},
            4,
            "4 of a step's 8 rows",
            2,
            {"main": 8},
        ),
        ("omnet", {}, 16, "4 of a step's 64 rows", 15, {"enhancing": 24}),
    ],
)
def test_padding_is_reported_with_a_batch_that_fits(
    config, overrides, devices, fraction, fitting, batch
):
    phases = plan_of(config, overrides).phases
    notice, better = (
        describe_padding(phases, devices),
        {f"tasks.{k}.batch": v for k, v in batch.items()},
    )
    assert fraction in notice
    assert f"This batch fits {fitting} of them." in notice
    assert all(f"--config.{key}={value}" in notice for key, value in better.items())
    assert describe_padding(phases, fitting) is None
    assert describe_padding(plan_of(config, overrides | better).phases, devices) is None
