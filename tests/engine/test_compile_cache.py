import os
import resource
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from edtrainer.engine.compile_cache import _CheckedCache
from edtrainer.sharding.rules import by_batch
from tests.helpers import mesh_of

SCRIPT = """
import pathlib, sys, jax
from edtrainer.engine.compile_cache import use_compile_cache
use_compile_cache(pathlib.Path(sys.argv[1]))
print(jax.config.jax_compilation_cache_dir)
"""


@pytest.mark.parametrize("devices", [1, 2])
def test_compiled_programs_are_kept_for_one_cpu_device_only(tmp_path, devices):
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    said = subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path], env=env, text=True)
    assert said.strip() == (str(tmp_path / "compiled") if devices == 1 else "None")


def test_a_damaged_entry_is_replaced_and_a_failed_write_leaves_no_file(tmp_path, capsys):
    cache = _CheckedCache(str(tmp_path), max_size=-1)
    for damage in (lambda content: b"", lambda content: content[:-1], bytes.upper):
        cache.put("step", b"a program")
        assert cache.get("step") == b"a program"
        [entry] = tmp_path.iterdir()
        entry.write_bytes(damage(entry.read_bytes()))
        assert cache.get("step") is None
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        for key in ("step", "evaluation"):
            cache.put(key, bytes(2**21))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir()) and capsys.readouterr().err.count("cannot be kept") == 1


@pytest.mark.parametrize("devices", [1, 2])
def test_the_suite_itself_writes_no_sharded_program_to_its_cache(devices, monkeypatch):
    def files():
        return set(Path(jax.config.jax_compilation_cache_dir).glob("jit_own_program*"))

    def own_program(values):
        return values.sum() * devices

    values = jax.device_put(np.arange(4.0), by_batch(mesh_of(dp=devices)))
    before = files()
    monkeypatch.setattr("tests.reuse.SMALL_PROGRAM_S", 0)
    assert jax.jit(own_program)(values) == 6 * devices
    assert len(files() - before) == (devices == 1)


def test_a_program_that_the_suite_keeps_calls_its_own_callback():
    def calling(callback):
        return jax.jit(lambda value: jax.pure_callback(callback, value, value))

    assert [calling(callback)(np.float32(3)) for callback in (np.negative, np.square)] == [-3, 9]
