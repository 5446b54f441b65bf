import contextlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from upath import UPath

from edtrainer.config.hosts import HostOptions
from edtrainer.io.errors import UserError
from edtrainer.runs import lock as run_lock
from edtrainer.sharding import joining, watchdog
from edtrainer.sharding.hosts import Hosts, own_rows


class Store(dict):
    def key_value_set(self, key, value, overwrite=False):
        assert overwrite or key not in self
        self[key] = value

    def key_value_dir_get(self, folder):
        return [(key, value) for key, value in list(self.items()) if key.startswith(f"{folder}/")]


def on_three_hosts(function):
    store = Store()

    def run(index):
        try:
            return function(Hosts(index, 3, store, "job"))
        except UserError as error:
            return str(error)

    with ThreadPoolExecutor(3) as threads:
        return list(threads.map(run, range(3)))


def test_the_leader_works_first_and_one_hosts_error_is_everyones():
    order = []

    def job(hosts):
        hosts.leader_first(lambda: time.sleep(0.05 * hosts.is_leader) or order.append(hosts.index))
        assert hosts.from_leader(lambda: hosts.index + 7) == 7
        with hosts.together():
            if hosts.index == 2:
                raise UserError("no such file")

    assert on_three_hosts(job) == ["host 2: no such file"] * 3
    assert order[0] == 0 and sorted(order) == [0, 1, 2]


def test_a_disagreement_is_named_on_every_host():
    messages = on_three_hosts(lambda hosts: hosts.require_same({"seed": 0, "data": hosts.index // 2}))
    assert all("Hosts 0 and 2 disagree:\n  data: 0 and 1\n" in message for message in messages)


def test_rows_of_a_host_whose_chips_are_not_neighbours_in_the_mesh():
    parts = dict(enumerate((slice(start, start + 2),) for start in (8, 0, 2, 10, 2)))
    sharding = SimpleNamespace(addressable_devices_indices_map=lambda shape: parts)
    assert own_rows(sharding, 16) == [range(4), range(8, 12)]


def test_a_host_that_beats_but_takes_no_step_is_stalled_and_a_slow_run_is_not(monkeypatch):
    ended = threading.Event()
    monkeypatch.setattr(watchdog, "_BEAT_S", 0.005)
    monkeypatch.setattr(watchdog, "LINGER_S", 0)
    monkeypatch.setattr(watchdog, "end_process", lambda *_: ended.set())
    store = Store()
    leader, other = Hosts(0, 2, store, "job"), Hosts(1, 2, store, "job")
    dogs = [watchdog.Watchdog(hosts, timeout=0.5) for hosts in (leader, other)]
    try:
        assert not ended.wait(0.8)
        leader.dispatched = 1
        assert ended.wait(30)
    finally:
        for dog in dogs:
            dog.stop()
    assert "host 1 has taken no step" in json.loads(store["job/ending/0"])[1]


SLURM = {"SLURM_STEP_NODELIST": "node[1-2]", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2"}


@pytest.mark.parametrize(
    ("environment", "count", "expected"),
    [
        ({}, None, None),
        ({"KUBERNETES_SERVICE_HOST": "x"}, None, None),
        ({"SLURM_NTASKS": "4"}, None, None),
        (SLURM, 1, None),
        (SLURM, None, {"cluster_detection_method": "slurm", "local_device_ids": []}),
        (
            SLURM | {"SLURM_NTASKS": "16"},
            None,
            {"cluster_detection_method": "slurm", "local_device_ids": None},
        ),
    ],
)
def test_only_a_real_cluster_is_looked_for(environment, count, expected):
    assert joining.find_cluster(HostOptions(count=count), environment) == expected


def test_tpu_vms_and_indexed_kubernetes_jobs_are_left_to_jax(monkeypatch):
    pod = {"KUBERNETES_SERVICE_HOST": "x", "JOB_COMPLETION_INDEX": "1"}
    monkeypatch.setattr(joining.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install kubernetes"):
        joining.find_cluster(HostOptions(), pod)
    monkeypatch.setattr(joining.cloud_tpu_init, "running_in_cloud_tpu_vm", True)
    assert joining.find_cluster(HostOptions(), {}) == {}


def test_a_live_lease_keeps_a_second_run_out_and_a_dead_one_does_not(monkeypatch):
    monkeypatch.setattr(run_lock, "RENEW_S", 0.02)
    folder = UPath("memory://leases/run")
    with run_lock.locked(folder), pytest.raises(UserError, match="another run"), run_lock.locked(folder):
        pass
    assert not (folder / run_lock.LOCK_FILE).exists()
    monkeypatch.setattr(run_lock, "LEASE_S", 0.2)
    (folder / run_lock.LOCK_FILE).write_text(json.dumps({"owner": "killed", "renewed": time.time()}))
    with contextlib.ExitStack() as stack:
        stack.enter_context(run_lock.locked(folder))
        assert "killed" not in (folder / run_lock.LOCK_FILE).read_text()
