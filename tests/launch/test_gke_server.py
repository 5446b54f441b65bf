"""`launch gke` against a real API server, Job controller and kubectl, on loopback.

It needs kube-apiserver, kube-controller-manager, kubectl and etcd in $KUBERNETES_BIN, and JobSet's definition
in the file $JOBSET_CRD. The test plays JobSet's controller and the kubelet.
"""

import contextlib
import json
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest

from tests.launch.cloud import wait_for
from tests.launch.pods import TRAIN, launch

BIN = Path(os.environ.get("KUBERNETES_BIN", ""))
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("JOBSET_CRD" not in os.environ, reason="see docs/development.md"),
]
QUICKLY = ("--yes", "--detach")


def kubectl(*words, given=None, check=True):
    done = subprocess.run([BIN / "kubectl", *words], input=json.dumps(given), capture_output=True, text=True)
    assert not (check and done.returncode), done.stderr
    return done.stdout


def listed(kind):
    return json.loads(kubectl("get", kind, "-ojson"))["items"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    store, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    (folder / "tokens").write_text("token,admin,1,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": "token"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(config))
    with contextlib.ExitStack() as stack:

        def start(command):
            name, *flags = command.split()
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            process = stack.enter_context(subprocess.Popen([BIN / name, *flags], cwd=folder, stderr=log))
            stack.callback(process.kill)

        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("KUBECONFIG", str(folder / "config"))
        patch.setenv("HOME", str(folder))
        start(f"etcd --listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls={peers}")
        start(
            f"kube-apiserver --etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port} "
            "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=. "
            "--token-auth-file=tokens --service-account-key-file=key --service-account-signing-key-file=key "
            "--service-account-issuer=test"
        )
        wait_for(lambda: kubectl("get", "--raw=/readyz", check=False) == "ok", 180)
        kubectl("create", "-f", os.environ["JOBSET_CRD"])
        kubectl("wait", "--for=condition=Established", "crd", "--all")
        start(
            "kube-controller-manager --kubeconfig=config --secure-port=0 --leader-elect=false "
            "--controllers=job,garbagecollector,serviceaccount"
        )
        wait_for(lambda: listed("serviceaccounts"), 180)
        yield


@pytest.fixture(autouse=True)
def real_kubectl(server, programs, monkeypatch):
    programs.add("kubectl", f"exec '{BIN / 'kubectl'}' \"$@\"")
    # Only the checks of the cluster: the others would ask the Hub.
    monkeypatch.setattr("edtrainer.launch.preflight.check_job", lambda *_: None)
    yield
    launch("stop")


@pytest.mark.parametrize(
    "flags",
    [
        "v5e-8 --service-account=default",
        "v6e-256 --slices=4 --spot --max-hours=12",
        "tpu7x-128 --reservation=ours --image=us-docker.pkg.dev/a/b/c:tpu",
        "h100-16 --queue=ours --max-hours=12 --no-checks",
    ],
)
def test_the_server_accepts_the_job_and_stop_takes_its_secrets_too(flags):
    assert launch("run", "--accelerator-type", *flags.split(), *QUICKLY, *TRAIN) == 0
    assert len(listed("jobsets")) == len(listed("secrets")) == 1
    assert launch("stop") == 0
    assert listed("jobsets") == listed("secrets") == []


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        ("{hostNetwrok: true}", "unknown field"),
        ("{volumes: [{name: home, emptyDir: null, nfs: {path: a, server: b}}]}", "absolute path"),
    ],
)
def test_a_wrong_patch_is_refused_before_anything_is_created(tmp_path, capsys, patch, message):
    (tmp_path / "patch.yaml").write_text(f"spec: {patch}")
    assert (
        launch("run", "--accelerator-type=l4", "--pod-patch", tmp_path / "patch.yaml", *QUICKLY, *TRAIN) == 2
    )
    assert message in capsys.readouterr().err and listed("jobsets") == []


@pytest.mark.parametrize(
    ("exit_code", "is_evicted", "action"),
    [
        (2, False, "FailJobSet"),
        (124, False, "FailJobSet"),
        (75, False, "RestartJobSetAndIgnoreMaxRestarts"),
        (137, True, "RestartJobSetAndIgnoreMaxRestarts"),
        (1, False, None),
    ],
)
def test_the_job_controllers_own_message_picks_the_restart_rule(capsys, exit_code, is_evicted, action):
    assert launch("run", "--accelerator-type=l4", *QUICKLY, *TRAIN) == 0
    (jobset,) = listed("jobsets")
    job = jobset["spec"]["replicatedJobs"][0]["template"] | {"apiVersion": "batch/v1", "kind": "Job"}
    owner = {key: (jobset | jobset["metadata"])[key] for key in ("apiVersion", "kind", "name", "uid")}
    labels = {"jobset.sigs.k8s.io/jobset-name": "job"}
    job["metadata"] = {
        "name": "job-w-0",
        "labels": labels,
        "ownerReferences": [owner | {"blockOwnerDeletion": True}],
    }
    job["spec"]["template"]["metadata"] = {"labels": labels}
    kubectl("create", "-f-", given=job)

    (pod,) = wait_for(lambda: listed("pods"))
    ended = {"name": "edtrainer", "state": {"terminated": {"exitCode": exit_code}}}
    conditions = [{"type": "DisruptionTarget", "status": "True"}] * is_evicted
    status = {"status": {"phase": "Failed", "containerStatuses": [ended], "conditions": conditions}}
    kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", json.dumps(status))
    (failed,) = wait_for(
        lambda: [
            each for each in listed("jobs")[0]["status"].get("conditions", []) if each["type"] == "Failed"
        ]
    )
    matching = (
        rule["action"]
        for rule in jobset["spec"]["failurePolicy"]["rules"]
        if failed["reason"] in rule["onJobFailureReasons"]
        and any(re.search(pattern, failed["message"]) for pattern in rule["onJobFailureMessagePatterns"])
    )
    assert next(matching, None) == action

    ended = json.dumps({"status": {"terminalState": "Failed"}})
    kubectl("patch", "jobset", "job", "--subresource=status", "--type=merge", "-p", ended)
    assert launch("status") == launch("logs") == 0
    shown = capsys.readouterr().out
    assert ("by a mistake" in shown, "time limit" in shown) == (exit_code == 2, exit_code == 124)
    assert "worker 0: " in shown
