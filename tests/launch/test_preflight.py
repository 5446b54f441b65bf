"""What is found before anything is billed."""

import json
from pathlib import Path

import huggingface_hub.hf_api
import pytest

from edtrainer.io.errors import UserError
from edtrainer.launch.ssh_key import check_ssh_key
from tests.data.stand_ins import _Handler, serving
from tests.helpers import text_rows, write_config, write_rows

LLAMA_70B = Path(__file__).parents[2] / "examples/models/llama-3.1-70b"
TRAIN = ("--", "train", "--model=model", "--init=random", "--tokenizer=bytes", "--data=rows.jsonl")
REASON = "Your request to access model owner/gated is awaiting a review from the repo authors."
BUCKET = {
    "location": "EUROPE-WEST4",
    "locationType": "region",
    "softDeletePolicy": {"retentionDurationSeconds": "604800"},
}


class Hub(_Handler):
    def answer(self, path, query, body):
        assert self.headers["Authorization"] == "Bearer hf_s3cret" and path.endswith("/auth-check")
        code, status = ("GatedRepo", 403) if "gated" in path else ("RepoNotFound", 404)
        reason = REASON if "gated" in path else "Repository not found"
        self.reply(b"", status, {"X-Error-Code": code, "X-Error-Message": reason})


@pytest.fixture
def launch(cloud, programs, tmp_path, monkeypatch, capsys):
    """Runs up to the question whether to create the TPU, and returns what was said."""
    write_config(tmp_path / "model")
    write_rows(tmp_path / "rows.jsonl", text_rows(8))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN", "hf_s3cret")
    programs.add(
        "gcloud",
        f"""case "$*" in
          compute*list*) echo [] ;;
          *describe\\ gs://bucket\\ *) echo '{json.dumps(BUCKET)}' ;;
          *gs://theirs*) echo 'ERROR: HTTPError 403: no permission' >&2 && exit 1 ;;
          *describe*) echo "ERROR: (gcloud.storage.buckets.describe) $4 not found: 404." >&2 && exit 1 ;;
          *) echo 'ERROR: (gcloud.storage.ls) One or more URLs matched no objects.' >&2 && exit 1 ;;
        esac""",
    )
    for name in ("ssh", "scp", "ssh-keygen", "ssh-add"):
        programs.add(name, "exit 2")

    def launch(*options, kind="v5e-8"):
        arguments = ("--accelerator-type", kind, *TRAIN, "--out=gs://bucket/run", *options)
        assert cloud.launch("run", *arguments, checks=True) == 2
        shown = capsys.readouterr().err
        assert "s3cret" not in shown
        return shown

    return launch


def test_a_sound_job_gets_its_estimate_and_the_buckets_hidden_costs(launch):
    shown = launch("--steps=100")
    for part in ("of each chip's 15.8 GiB", "for 100 steps", "billed for 7 more days", "is in europe-west4"):
        assert part in shown
    assert "Pass --yes to agree" in shown


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out=gs://bukcet/run"], "out: there is nothing at gs://bukcet"),
        (["--eval-data=gs://bucket/held.jsonl"], "eval_data: there is nothing at gs://bucket/held.jsonl"),
        (["--data=bad.jsonl"], "bad.jsonl, line 1"),
        (["--model", LLAMA_70B], "of each chip's 15.8 GiB on v5litepod-8"),
    ],
)
def test_what_would_fail_is_refused(launch, options, message):
    Path("bad.jsonl").write_text("{not JSON\n")
    shown = launch(*options)
    assert message in shown and "Nothing was created" in shown


def test_the_hub_gives_its_own_reason(launch, monkeypatch):
    with serving(Hub) as hub:
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        assert REASON in launch("--model=owner/gated@v2")
        assert "the dataset owner/rows with your login: Repository not found" in launch(
            "--eval-data=owner/rows"
        )


def test_what_only_the_workers_can_see_is_a_warning(launch):
    shown = launch("--out=gs://theirs/run", "--model=/mnt/models/llama")
    assert "gs://theirs could not be checked" in shown and "whether the job fits could not" in shown
    assert "Pass --yes to agree" in shown


@pytest.mark.parametrize(
    ("key", "agent", "has_many_hosts", "works"),
    [
        (None, None, True, True),
        (None, "other", True, False),
        ("open", None, True, True),
        ("open", "other", False, True),
        ("open", "other", True, False),
        ("locked", None, False, False),
        ("locked", "ours", True, True),
    ],
)
def test_the_ssh_key_must_need_no_typing(programs, tmp_path, monkeypatch, key, agent, has_many_hosts, works):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ssh").mkdir()
    if key:
        (tmp_path / ".ssh/google_compute_engine").write_text(key)
    programs.add("ssh", "")
    programs.add("scp", "")
    programs.add("ssh-add", f"echo '3072 SHA256:{agent} me (RSA)'" if agent else "exit 2")
    programs.add("ssh-keygen", """[ "$1" = -lf ] && echo '3072 SHA256:ours me (RSA)' || grep -q open "$5" """)
    if works:
        check_ssh_key(has_many_hosts)
    else:
        with pytest.raises(UserError, match="ssh-add ~/.ssh/google_compute_engine"):
            check_ssh_key(has_many_hosts)
