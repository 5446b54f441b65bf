"""What `srun`, `mpirun` and a TPU's runtime tell a process of its place among the hosts."""

import importlib.util
import os
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from edtrainer.io.errors import UserError

# Each names the count of processes and this one's rank, and then the same within its node.
_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK"))
_MPICH = ("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID")


@dataclass(frozen=True)
class Task:
    launcher: str
    count: int
    index: int
    local_count: int
    local_index: int

    def gpus(self, environment: Mapping[str, str]) -> list[int] | None:
        """This task's share of the GPUs that it sees, or [] for all. JAX would take one, by local rank."""
        if environment.get("JAX_LOCAL_DEVICE_IDS"):
            return None
        if self.local_count == 1:
            return []
        if not (visible := environment.get("CUDA_VISIBLE_DEVICES")):
            return [self.local_index]
        # With --gpus-per-task or --gpu-bind, a task sees only some of its node's, numbered from 0.
        seen = len(visible.split(","))
        share = min(seen, max(1, int(environment.get("SLURM_GPUS_ON_NODE", seen)) // self.local_count))
        return [(self.local_index * share + offset) % seen for offset in range(share)]

    def detection_method(self, environment: Mapping[str, str]) -> str:
        """JAX's way to find the address of host 0."""
        if self.launcher == "srun":
            return "slurm"
        if "OMPI_MCA_orte_hnp_uri" in environment:
            return "ompi"
        if importlib.util.find_spec("mpi4py"):
            return "mpi4py"
        raise UserError(
            f"This mpirun started {self.count} processes, but does not tell them where rank 0 is. Pass "
            "--hosts.coordinator HOST:PORT with the first node and a free port, or install mpi4py."
        )


def find_task(environment: Mapping[str, str]) -> Task | None:
    # MPI comes first: within a SLURM job, its daemons are the tasks of a step of their own.
    for names in (_OPEN_MPI, _MPICH):
        if all(name in environment for name in names):
            return Task("mpirun", *(int(environment[name]) for name in names))
    # SLURM_NTASKS is also set in a batch script and in salloc's shell, where no other task is coming.
    if "SLURM_STEP_NUM_TASKS" not in environment or _is_in_pty_shell(environment):
        return None
    count, index, local_index = (
        int(environment[f"SLURM_{name}"]) for name in ("STEP_NUM_TASKS", "PROCID", "LOCALID")
    )
    return Task("srun", count, index, len(environment.get("SLURM_GTIDS", "").split(",")), local_index)


def _is_in_pty_shell(environment: Mapping[str, str]) -> bool:
    """Under `srun --pty bash` only the first task has a terminal, and only it runs what is typed."""
    is_the_task = environment.get("SLURM_TASK_PID") == str(os.getpid())
    return "SLURM_PTY_PORT" in environment and not is_the_task and bool(psutil.Process().terminal())


def is_lone_tpu_host(environment: Mapping[str, str]) -> bool:
    """Kaggle lists its one host as `local`, which JAX would try to resolve until its deadline."""
    if environment.get("MEGASCALE_NUM_SLICES", "1") != "1" or "TPU_PROCESS_ADDRESSES_PATH" in environment:
        return False
    hosts = environment.get("TPU_PROCESS_ADDRESSES") or environment.get("TPU_WORKER_HOSTNAMES")
    return "," not in hosts if hosts else "TPU_SKIP_MDS_QUERY" in environment
