import pytest

from edtrainer.config.hosts import HostOptions
from edtrainer.io.errors import UserError
from edtrainer.sharding import joining, launchers

# As SLURM 22.05 and Open MPI 4.1 set them. tests/launch/test_real_slurm.py asks the programs themselves.
SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_GTIDS": "2,3"}
MPIRUN = {"PMI_SIZE": "4", "PMI_RANK": "3", "MPI_LOCALNRANKS": "2", "MPI_LOCALRANKID": "1"}


def find(environment, **options):
    return joining.find_cluster(HostOptions(**options), environment)


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"KUBERNETES_SERVICE_HOST": "x"},
        {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"},
        SRUN | {"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "1"},
    ],
)
def test_a_process_with_no_fellows_looks_for_none(environment):
    assert find(environment) is find(SRUN, count=1) is None


@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        ({}, [1]),
        ({"SLURM_GTIDS": "3", "CUDA_VISIBLE_DEVICES": "0,1"}, []),
        ({"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, [2, 3]),
        ({"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_ON_NODE": "2"}, [0]),
        ({"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_ON_NODE": "4"}, [0, 1]),
        ({"JAX_LOCAL_DEVICE_IDS": "5"}, None),
    ],
)
def test_a_task_takes_its_share_of_the_gpus_that_it_sees(variables, gpus):
    found = find(SRUN | variables)
    assert (found["num_processes"], found["process_id"], found["local_device_ids"]) == (4, 3, gpus)


def test_an_mpirun_that_hides_rank_0_needs_only_its_address(monkeypatch):
    monkeypatch.setattr(launchers.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="--hosts.coordinator"):
        find(MPIRUN)
    found = find(MPIRUN | SRUN | {"SLURM_PROCID": "0"}, coordinator="node1:1234")
    assert (found["coordinator_address"], found["process_id"]) == ("node1:1234", 3)
    assert found["cluster_detection_method"] == "deactivate"
    with pytest.raises(UserError, match="neither srun nor mpirun"):
        find({}, coordinator="node1:1234")


@pytest.mark.parametrize(
    ("environment", "joins"),
    [
        ({"TPU_PROCESS_ADDRESSES": "local", "TPU_WORKER_HOSTNAMES": "WARNING: not found, so set it"}, False),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, False),
        ({"TPU_SKIP_MDS_QUERY": "1"}, False),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_SKIP_MDS_QUERY": "1"}, True),
        ({"TPU_WORKER_HOSTNAMES": "localhost", "MEGASCALE_NUM_SLICES": "2"}, True),
        ({}, True),
    ],
)
def test_the_tpu_of_a_notebook_runs_alone_and_a_pod_is_left_to_jax(monkeypatch, environment, joins):
    monkeypatch.setattr(joining.cloud_tpu_init, "running_in_cloud_tpu_vm", True)
    assert find(environment) == ({} if joins else None)
