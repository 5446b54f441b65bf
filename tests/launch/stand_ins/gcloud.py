"""A stand-in for `gcloud compute tpus`. A worker is a folder under $CLOUD, and ssh runs a shell in it.

It takes only the flags and reports only the states that Google's reference gives for these commands.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

CLOUD = Path(os.environ["CLOUD"])
CREATING = {"accelerator-type", "spot", "reserved", "network", "labels", "description"}
FLAGS = {
    "tpu-vm list": {"format"},
    "tpu-vm create": {"version", *CREATING},
    "tpu-vm delete": set(),
    "tpu-vm stop": set(),
    "tpu-vm ssh": {"worker", "command", "ssh-flag", "internal-ip"},
    "tpu-vm scp": {"worker", "scp-flag", "internal-ip"},
    "queued-resources list": {"format"},
    "queued-resources create": {"runtime-version", "node-id", "node-count", *CREATING},
    "queued-resources delete": {"force"},
    "queued-resources ssh": {"node", "worker", "command", "ssh-flag", "tunnel-through-iap"},
    "queued-resources scp": {"node", "worker", "scp-flag", "tunnel-through-iap"},
}


def fail(message):
    sys.exit(f"ERROR: (gcloud) {message}")


def add_node(state, name, settings, slices=1):
    workers = 2 if int(settings["acceleratorType"].rpartition("-")[2]) > 8 else 1
    state["slices"] = slices
    state["node"] = {
        "name": f"projects/p/locations/z/nodes/{name}",
        "state": "READY",
        **settings,
        "networkEndpoints": [{"ipAddress": "127.0.0.1"}] * workers,
    }
    for worker in range(workers * slices):
        (CLOUD / "workers" / str(worker)).mkdir(parents=True)


def remove_node(state):
    state["node"] = None
    shutil.rmtree(CLOUD / "workers", ignore_errors=True)


def manage(state, action, names, flags):
    node, queued = state["node"], state["queued"]
    settings = {"acceleratorType": flags.get("accelerator-type"), "description": flags.get("description")}
    if action == "tpu-vm list" and node and state["slices"] > 1:
        print(json.dumps([node | {"name": f"{node['name']}-{number}"} for number in range(state["slices"])]))
    elif action == "tpu-vm list":
        print(json.dumps([node] if node else []))
    elif action == "tpu-vm stop":
        node["state"] = "STOPPED"
    elif action == "queued-resources list":
        print(json.dumps([queued] if queued else []))
        # Each look finds the request a step further on.
        if queued and queued["state"]["state"] == "WAITING_FOR_RESOURCES":
            queued["state"]["state"] = "PROVISIONING"
        elif queued and queued["state"]["state"] == "SUSPENDING":
            queued["state"]["state"] = "SUSPENDED"
        elif queued and queued["state"]["state"] == "PROVISIONING":
            queued["state"]["state"] = "ACTIVE"
            spec = queued["tpu"]["nodeSpec"][0]
            slices = spec.get("multisliceParams", {}).get("nodeCount", 1)
            add_node(state, spec.get("nodeId") or queued["name"].rpartition("/")[2], spec["node"], slices)
    elif action.endswith("create") and (node or queued):
        fail("ALREADY_EXISTS")
    elif action == "tpu-vm create" and (CLOUD / "full").exists():
        (CLOUD / "full").unlink()
        fail("There is no more capacity in the zone.")
    elif action == "tpu-vm create":
        assert flags["version"]
        add_node(state, names[0], settings)
    elif action == "queued-resources create":
        assert flags["runtime-version"]
        spec = {"node": settings}
        if "node-count" in flags:
            spec["multisliceParams"] = {"nodeCount": int(flags["node-count"])}
        else:
            spec["nodeId"] = flags["node-id"]
        state["queued"] = {
            "name": f"projects/p/locations/z/queuedResources/{names[0]}",
            "state": {"state": "WAITING_FOR_RESOURCES"},
            "tpu": {"nodeSpec": [spec]},
        }
    elif action == "tpu-vm delete":
        if queued or not node:
            fail("no such node, or it belongs to a queued resource")
        remove_node(state)
    elif action == "queued-resources delete":
        if not queued or (node and "force" not in flags) or queued["state"]["state"] == "SUSPENDING":
            fail("no such queued resource, or it cannot be deleted now")
        remove_node(state)
        state["queued"] = None


def on_workers(node, action, names, flags):
    if not node or node["state"] != "READY":
        fail("this TPU is not usable")
    if (CLOUD / "firewall").exists():
        fail("[/usr/bin/ssh] exited with return code [255].")
    assert flags["worker"] == flags.get("node", "all") == "all"
    homes = sorted((CLOUD / "workers").iterdir())
    if action.endswith("scp"):
        for home in homes:
            shutil.copy(names[0], home / names[1].partition(":")[2])
        return 0
    # As over ssh, none of the caller's variables arrive.
    kept = {name: os.environ[name] for name in ("PATH", "CLOUD")}
    status = 0
    # gcloud runs a command again when its connection has dropped.
    for _ in range(2 if (CLOUD / "repeats").exists() else 1):
        shells = [
            subprocess.Popen(
                ["bash", "-c", flags["command"]],
                cwd=home,
                env=kept | {"HOME": str(home), "WORKER": home.name},
            )
            for home in homes
        ]
        status = max(abs(shell.wait()) for shell in shells)
    return status


def main(arguments):
    on_worker = "WORKER" in os.environ
    with (CLOUD / ("calls-by-workers" if on_worker else "calls")).open("a") as calls:
        calls.write(json.dumps(["gcloud", *arguments]) + "\n")
    if arguments[:2] == ["auth", "configure-docker"]:
        return 0
    if on_worker and (CLOUD / "no-rights").exists():
        fail("PERMISSION_DENIED")
    assert arguments[:2] == ["compute", "tpus"]
    action = " ".join(arguments[2:4])
    names = [word for word in arguments[4:] if not word.startswith("--")]
    flags = dict(word[2:].partition("=")[::2] for word in arguments[4:] if word.startswith("--"))
    if unknown := flags.keys() - FLAGS[action] - {"zone", "project", "quiet"}:
        fail(f"unrecognized arguments: {unknown}")
    assert flags["zone"]
    if (CLOUD / "offline").exists():
        fail("There was a problem connecting to the network.")
    with (CLOUD / "state").open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        state = json.load(file)
        manage(state, action, names, flags)
        file.seek(0)
        file.truncate()
        json.dump(state, file)
        file.flush()
    return on_workers(state["node"], action, names, flags) if action[-3:] in ("ssh", "scp") else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
