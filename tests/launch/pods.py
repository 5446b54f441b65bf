"""Do with a JobSet's pod template what a kubelet does, in a folder in place of a container."""

import base64
import json
import os
import subprocess

from edtrainer.cli.main import main

TRAIN = ("--", "train", "--model=owner/model", "--data=owner/rows", "--out=gs://bucket/run")


def launch(action, *arguments):
    return main(["launch", "gke", action, "job", *map(str, arguments)])


def job_of(jobset):
    return jobset["spec"]["replicatedJobs"][0]["template"]["spec"]


class Kubectl:
    """A stand-in that keeps what is created, and lists what the test puts in its folder."""

    def __init__(self, folder, programs):
        self.folder = folder
        folder.mkdir()
        programs.add(
            "kubectl",
            f"""cd '{folder}' && echo "$*" >>calls
            case "$*" in
              create*--dry-run=server*) cat ;;
              create*) if [ -e jobset ]; then tee secrets; else
                sed 's/"metadata": {{/&"uid": "u", /' | tee jobset; fi ;;
              get\\ jobsets*) if [ -e jobset ]; then cat jobset; fi ;;
              get\\ pods*|get\\ jobs*) cat "$2" 2>/dev/null || echo '{{"items": []}}' ;;
              logs*) cat logs 2>/dev/null ;;
              delete*) rm -f jobset secrets ;;
            esac""",
        )

    def __getitem__(self, name):
        return json.loads((self.folder / name).read_text())

    def __setitem__(self, name, value):
        (self.folder / name).write_text(json.dumps(value))

    def start_pod(self, home, job_index=0, completion_index=0, dns=(), **image_environment):
        """`dns` maps the addresses in the pod's variables to those of this machine."""
        spec = job_of(self["jobset"])["template"]["spec"]
        (container,) = spec["containers"]
        secrets = {each["metadata"]["name"]: each for each in self["secrets"].get("items", [self["secrets"]])}
        (home / "parts").mkdir(parents=True)
        for source in spec["volumes"][1]["projected"]["sources"]:
            for name, content in secrets[source["secret"]["name"]]["data"].items():
                (home / "parts" / name).write_bytes(base64.b64decode(content))
        fields = {"metadata.labels['jobset.sigs.k8s.io/job-index']": str(job_index)}
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "JOB_COMPLETION_INDEX": str(completion_index),
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        }
        for each in container["env"]:
            value = each["value"] if "value" in each else fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
            environment[each["name"]] = dict(dns).get(value, value)
        with (home / "log").open("w") as log:
            return subprocess.Popen(
                container["command"], cwd=home, env=image_environment | environment, stdout=log, stderr=log
            )
