"""Every test sees 8 CPU devices, a private cache, and no cloud metadata server."""

import os
import signal
from importlib.metadata import version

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
)
# Under nohup, the runs that tests hang up on would ignore it too.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
if version("jaxlib").startswith("0.10."):
    # XLA's older code generator compiles three times as fast. Later versions have only the usual one.
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false " + os.environ.get("XLA_FLAGS", "")
# Models downloaded by the reference tests stay in the user's own Hugging Face cache.
os.environ.setdefault(
    "HF_HOME", os.path.join(os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache")), "huggingface")
)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    # Jobs keep no compile cache on several CPU devices, but the tests compile many programs twice.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = compiled = str(tmp_path_factory.mktemp("compiled"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
    import jax

    jax.config.update("jax_compilation_cache_dir", compiled)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
