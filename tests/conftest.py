"""Every test sees 8 CPU devices, a private cache, and no cloud metadata server."""

import gc
import os
import signal
from importlib.metadata import version
from pathlib import Path

import pytest

os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="8",
    # Tiny models spend their time compiling, not running.
    JAX_DISABLE_MOST_OPTIMIZATIONS="1",
    TPU_SKIP_MDS_QUERY="1",
    NO_GCE_CHECK="true",
    AWS_EC2_METADATA_DISABLED="true",
    EPATH_USE_TF="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    # PyTorch's and NumPy's threads spin while another test has the other core.
    OMP_NUM_THREADS="1",
)
# Otherwise each child process would compile edtrainer's sources again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Tracing makes millions of small objects, and by default a tenth of a job goes into collecting them.
gc.set_threshold(100_000)
# Under nohup, the runs that tests hang up on would ignore it too.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
# Splitting a tiny program's code among threads only adds work.
os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1 " + os.environ.get("XLA_FLAGS", "")
if version("jaxlib").startswith("0.10."):
    # XLA's older code generator compiles three times as fast. Later versions have only the usual one.
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false " + os.environ["XLA_FLAGS"]
# Models downloaded by the reference tests stay in the user's own Hugging Face cache.
os.environ.setdefault(
    "HF_HOME", os.path.join(os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache")), "huggingface")
)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    from tests.reuse import keep_compiled_programs

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
        keep_compiled_programs(tmp_path_factory.mktemp("compiled"), patch)
        yield


@pytest.fixture(scope="module", autouse=True)
def kept_processes(request):
    """Jobs in this process share their helper processes, except in those processes' own tests."""
    from tests.reuse import KeptDescribing, kept_worker, make_room_for_programs

    make_room_for_programs()
    data_tests = Path(__file__).parent / "data"
    with pytest.MonkeyPatch.context() as patch:
        if not request.path.is_relative_to(data_tests / "loader"):
            patch.setattr("edtrainer.data.loader.client.WorkerProcess", kept_worker)
        if request.path != data_tests / "text/test_tokenizer_and_command.py":
            patch.setattr("edtrainer.data.text.tokenizer._start_describing", KeptDescribing)
        yield


@pytest.fixture(scope="module")
def one_device():
    """For a file whose jobs are not about sharding."""
    from tests.devices import jobs_on

    with jobs_on(devices=1):
        yield


@pytest.fixture
def eight_devices():
    """For a test about sharding, in such a file."""
    from tests.devices import jobs_on

    with jobs_on(devices=8):
        yield
