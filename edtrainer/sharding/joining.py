"""Find a run's other hosts and join them. A plain machine asks nothing of the network."""

import atexit
import contextlib
import importlib.util
import itertools
import os
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax._src import cloud_tpu_init, distributed

from edtrainer.config.hosts import HostOptions
from edtrainer.io.errors import EdtrainerError, UserError
from edtrainer.io.installing import install_command
from edtrainer.sharding.hosts import Hosts
from edtrainer.sharding.watchdog import LINGER_S, Watchdog, end_process

_jobs = itertools.count()
_ALONE = "To run on this host alone, pass --hosts.count 1."


@contextlib.contextmanager
def joined(options: HostOptions) -> Iterator[Hosts]:
    """If the block fails on some hosts only, the processes of all of them end."""
    if not jax.distributed.is_initialized() and (arguments := find_cluster(options, os.environ)) is not None:
        _initialize(arguments, options.timeout)
    if jax.process_count() == 1:
        yield Hosts()
        return
    store = distributed.global_state.client
    if store is None:
        raise UserError(
            f"These devices span {jax.process_count()} hosts that have not joined. Start the job before any "
            "other use of JAX, and leave hosts.count unset."
        )
    hosts = Hosts(jax.process_index(), jax.process_count(), store, f"edtrainer/{next(_jobs)}")
    hosts.serves_store = distributed.global_state.process_id == 0
    watchdog = Watchdog(hosts, options.timeout)
    try:
        yield hosts
    except BaseException as error:
        if error is hosts.shared_error:
            hosts.gather()
            watchdog.stop()
            raise
        is_ours = isinstance(error, EdtrainerError)
        status = error.exit_status if isinstance(error, EdtrainerError) else 1
        # At exit JAX waits for the other hosts, and aborts when they are gone. This runs before it.
        atexit.register(lambda: time.sleep(LINGER_S * hosts.serves_store) or end_process(status))  # type: ignore[func-returns-value]
        with contextlib.suppress(RuntimeError):
            watchdog.announce(status, str(error) if is_ours else f"{type(error).__name__}: {error!s:.500}")
        raise
    hosts.gather()
    watchdog.stop()


def find_cluster(options: HostOptions, environment: Mapping[str, str]) -> dict[str, Any] | None:
    """Arguments for `jax.distributed.initialize`, or None where this host is alone."""
    if options.count == 1:
        return None
    if options.coordinator:
        is_loopback = options.coordinator.startswith(("127.", "localhost:", "[::1]"))
        return {
            "coordinator_address": options.coordinator,
            "coordinator_bind_address": options.coordinator if is_loopback else None,
            "num_processes": options.count,
            "process_id": options.index,
            "cluster_detection_method": "deactivate",
        }
    if "SLURM_STEP_NODELIST" in environment and environment.get("SLURM_NTASKS", "1") != "1":
        # JAX gives each task one GPU, which would leave the rest idle where a task has its node to itself.
        whole_nodes = environment["SLURM_NTASKS"] == environment.get("SLURM_STEP_NUM_NODES")
        return {"cluster_detection_method": "slurm", "local_device_ids": [] if whole_nodes else None}
    if cloud_tpu_init.running_in_cloud_tpu_vm and environment.get("JAX_PLATFORMS") != "cpu":
        return {}
    if {"KUBERNETES_SERVICE_HOST", "JOB_COMPLETION_INDEX"} <= environment.keys():
        if not importlib.util.find_spec("kubernetes"):
            raise UserError(
                f"To find this indexed Kubernetes job's pods, run `{install_command('kubernetes')}`; or give "
                f"--hosts.coordinator, --hosts.count and --hosts.index. {_ALONE}"
            )
        return {"cluster_detection_method": None}  # JAX's detector for Kubernetes has no name to ask for.
    return None


def _initialize(arguments: dict[str, Any], timeout: int) -> None:
    # The loop answers SIGTERM itself. JAX's service would take the signal from it.
    jax.config.update("jax_enable_preemption_service", False)
    # JAX aborts the process at its own deadlines, so they come after those that have a message.
    late = f"not all hosts joined within {timeout} s. Check that each was started, and can reach host 0."
    timer = threading.Timer(timeout, end_process, (1, late))
    timer.start()
    try:
        jax.distributed.initialize(
            **arguments, initialization_timeout=2 * timeout, heartbeat_timeout_seconds=4 * timeout
        )
    except (RuntimeError, ValueError) as error:
        # A TPU in a notebook has no cluster to find. If it has other hosts after all, `joined` says so.
        if arguments:
            raise UserError(f"The hosts could not join: {error!s:.400}\n{_ALONE}") from error
    finally:
        timer.cancel()
