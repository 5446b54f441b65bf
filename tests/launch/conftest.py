import huggingface_hub.constants
import pytest

from edtrainer.launch import guard, tpu_run
from edtrainer.launch import programs as calling
from tests.launch.cloud import Cloud, Programs


@pytest.fixture(autouse=True)
def programs(tmp_path_factory, monkeypatch):
    """Stand-ins come first on the PATH. No test can reach a real gcloud or kubectl."""
    programs = Programs(tmp_path_factory.mktemp("bin"))
    programs.add("gcloud", "echo 'a test called gcloud with no cloud' >&2; exit 1")
    programs.add("kubectl", "echo 'a test called kubectl with no cluster' >&2; exit 1")
    monkeypatch.setenv("PATH", str(programs.folder), prepend=":")
    # Nor does any find the logins of whoever runs it.
    monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(programs.folder / "token"))
    monkeypatch.setenv("NETRC", str(programs.folder / "netrc"))
    for name in ("HF_TOKEN", "WANDB_API_KEY", "SSH_AUTH_SOCK"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(calling, "RETRY_SECONDS", 0.02)
    return programs


@pytest.fixture
def cloud(tmp_path_factory, tmp_path, programs, monkeypatch):
    monkeypatch.setattr(tpu_run, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(tpu_run, "SETTLE_SECONDS", 5)
    monkeypatch.setattr(guard, "TICK_SECONDS", 2)
    monkeypatch.chdir(tmp_path)
    cloud = Cloud(tmp_path_factory.mktemp("cloud"), programs)
    monkeypatch.setenv("CLOUD", str(cloud.folder))
    yield cloud
    cloud.close()
