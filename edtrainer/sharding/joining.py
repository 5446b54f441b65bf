"""Find a run's other hosts and join them. A plain machine asks nothing of the network."""

import atexit
import contextlib
import importlib.util
import itertools
import os
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import jax
from jax._src import cloud_tpu_init, distributed

from edtrainer.config.hosts import HostOptions
from edtrainer.io.errors import EdtrainerError, Interrupted, UserError
from edtrainer.io.installing import install_command
from edtrainer.io.terminal import say
from edtrainer.sharding.hosts import Hosts
from edtrainer.sharding.launchers import find_task, is_lone_tpu_host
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
    watchdog = Watchdog(hosts, options.timeout, options.stall_timeout)
    try:
        yield hosts
        hosts.gather()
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
    watchdog.stop()


def find_cluster(options: HostOptions, environment: Mapping[str, str]) -> dict[str, Any] | None:
    """Arguments for `jax.distributed.initialize`, or None where this host is alone."""
    if options.count == 1:
        return None
    if options.count:
        return _at(options.coordinator, options.count, options.index)
    task = find_task(environment)
    if task and task.count > 1:
        place = _at(options.coordinator, task.count, task.index)
        if not options.coordinator:
            place["cluster_detection_method"] = task.detection_method(environment)
        return place | {"local_device_ids": task.gpus(environment)}
    if options.coordinator and not task:
        raise UserError(
            "hosts.coordinator is set, but neither srun nor mpirun started this process. Give hosts.count "
            "and hosts.index too."
        )
    if cloud_tpu_init.running_in_cloud_tpu_vm and environment.get("JAX_PLATFORMS") != "cpu":
        return None if is_lone_tpu_host(environment) else {}
    if {"KUBERNETES_SERVICE_HOST", "JOB_COMPLETION_INDEX"} <= environment.keys():
        if not importlib.util.find_spec("kubernetes"):
            raise UserError(
                f"To find this indexed Kubernetes job's pods, run `{install_command('kubernetes')}`; or give "
                f"--hosts.coordinator, --hosts.count and --hosts.index. {_ALONE}"
            )
        return {"cluster_detection_method": None}  # JAX's detector for Kubernetes has no name to ask for.
    return None


def _at(coordinator: str | None, count: int, index: int | None) -> dict[str, Any]:
    is_loopback = str(coordinator).startswith(("127.", "localhost:", "[::1]"))
    return {
        "coordinator_address": coordinator,
        "coordinator_bind_address": coordinator if is_loopback else None,
        "num_processes": count,
        "process_id": index,
        "cluster_detection_method": "deactivate",
    }


def _initialize(arguments: dict[str, Any], timeout: int) -> None:
    # The loop answers SIGTERM itself. JAX's service would take the signal from it.
    jax.config.update("jax_enable_preemption_service", False)
    # JAX aborts the process at its own deadlines, so they come after those that have a message.
    deadlines: dict[str, Any] = {
        "initialization_timeout": 2 * timeout,
        "heartbeat_timeout_seconds": 4 * timeout,
    }
    # In a thread, since no signal handler runs while the main thread is inside JAX.
    thread = ThreadPoolExecutor(1, "edtrainer-joining")
    joining = thread.submit(jax.distributed.initialize, **arguments, **deadlines)
    try:
        # Finding the devices waits for all hosts too. If it fails, the caller's own attempt says why.
        if wait([joining], timeout).done and not joining.exception():
            wait([thread.submit(jax.devices)])
    except (Interrupted, KeyboardInterrupt) as error:
        # JAX aborts the hosts whose coordinator goes, so they get time to act on their own signal.
        with contextlib.suppress(Interrupted, KeyboardInterrupt):
            say(str(error) or "Interrupted while the hosts were joining.")
            time.sleep(LINGER_S)
        end_process(getattr(error, "exit_status", 1))
    if not joining.done():
        late = f"not all hosts joined within {timeout} s. Check that each was started, and can reach host 0."
        end_process(1, f"{late} {_ALONE}")
    thread.shutdown()
    try:
        joining.result()
    except (RuntimeError, ValueError) as error:
        # A TPU in a notebook has no cluster to find. If it has other hosts after all, `joined` says so.
        if arguments:
            raise UserError(f"The hosts could not join: {error!s:.400}\n{_ALONE}") from error
