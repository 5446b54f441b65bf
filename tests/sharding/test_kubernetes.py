"""JAX's own detection is the judge of what `find_cluster` asks of it."""

import importlib.machinery
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

from jax._src.clusters import ClusterEnv, K8sCluster

from edtrainer.config.hosts import HostOptions
from edtrainer.sharding.joining import find_cluster


def test_jax_finds_the_pods_of_an_indexed_job(monkeypatch):
    client = MagicMock(__spec__=importlib.machinery.ModuleSpec("kubernetes", None))
    pod = MagicMock(spec=["metadata", "spec"])
    pod.metadata.owner_references = [SimpleNamespace(controller=True, kind="Job")]
    pod.spec.subdomain = "pods"
    job = SimpleNamespace(
        metadata=SimpleNamespace(name="train", labels={}), spec=SimpleNamespace(parallelism=4)
    )
    monkeypatch.setitem(sys.modules, "kubernetes", client)
    monkeypatch.setattr(K8sCluster, "_pod", lambda: pod)
    monkeypatch.setattr(K8sCluster, "_job", lambda: job)
    environment = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "JOB_COMPLETION_INDEX": "3"}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)

    method = find_cluster(HostOptions(), environment)["cluster_detection_method"]

    address, count, index, _ = ClusterEnv.auto_detect_unset_distributed_params(*[None] * 4, method, None)
    assert (address.partition(":")[0], count, index) == ("train-0.pods", 4, 3)
