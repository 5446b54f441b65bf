"""What a test process keeps from one job for the next: compiled programs, loader workers and transformers."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
from jax._src import compilation_cache

from edtrainer.data import wire
from edtrainer.data.loader.processes import WorkerProcess
from edtrainer.data.text import auto_tokenizer

# A small program is compiled sooner than it is read from a file.
SMALL_PROGRAM_S = 0.1
# Each loaded program holds many memory maps, of which Linux allows a process 65,530.
_SMALL_PROGRAMS_KEPT = 256
_LARGE_PROGRAMS_KEPT = 16
_MOST_MAPS = 30_000
# The first names the test, and each process sets the second for itself.
_NOT_INHERITED = ("PYTEST_CURRENT_TEST", "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT")


def keep_compiled_programs(folder, patch):
    """The latest programs stay in memory. Large ones for one device also go to JAX's cache in `folder`.

    On several CPU devices, a program that XLA loads from a file can deadlock in its collectives.
    """
    read, write = compilation_cache.get_executable_and_time, compilation_cache.put_executable_and_time
    small, large, asked_at = {}, {}, {}

    def keep(programs, limit, key, program):
        programs[key] = program
        for oldest in list(programs)[:-limit]:
            programs.pop(oldest, None)

    def get(key, options, backend, devices, callbacks=()):
        if callbacks:  # A loaded program would call those of the function that was compiled first.
            program = read(key, options, backend, devices, callbacks)[0]
        elif program := small.pop(key, None):
            keep(small, _SMALL_PROGRAMS_KEPT, key, program)
        elif program := large.pop(key, None) or read(key, options, backend, devices)[0]:
            keep(large, _LARGE_PROGRAMS_KEPT, key, program)
        asked_at[key] = time.monotonic()
        return program, 0

    def put(key, name, program, *rest):
        # JAX hands over the time to compile only in whole seconds.
        if time.monotonic() - asked_at.get(key, 0) < SMALL_PROGRAM_S:
            keep(small, _SMALL_PROGRAMS_KEPT, key, program)
            return
        keep(large, _LARGE_PROGRAMS_KEPT, key, program)
        if len(program.local_devices()) == 1:
            write(key, name, program, *rest)

    patch.setattr(compilation_cache, "get_executable_and_time", get)
    patch.setattr(compilation_cache, "put_executable_and_time", put)
    # Not through the environment: a child process must keep only what edtrainer itself would.
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def make_room_for_programs():
    """JAX keeps every program of a function that is still alive, and XLA aborts when the maps run out."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > _MOST_MAPS:
        jax.clear_caches()


def kept_worker(number):
    """Stands for `WorkerProcess`. Importing TensorFlow again would take longer than a tiny job's steps."""
    worker = _worker(number, _variables())
    worker.inherited = os.getcwd(), [entry or os.getcwd() for entry in sys.path]
    return worker


def _variables():
    """A kept process serves only jobs from which a new one would inherit the same."""
    return frozenset(item for item in os.environ.items() if item[0] not in _NOT_INHERITED)


@functools.lru_cache(maxsize=4)
def _worker(number, variables):
    return _KeptWorker(number)


class _KeptWorker(WorkerProcess):
    module = "tests.kept.loader_worker"

    def connect(self, *arguments):
        channel, process = super().connect(*arguments)
        with contextlib.suppress(ConnectionError):  # The stream finds out for itself.
            wire.send(channel, self.inherited)
        return channel, process

    def close(self):
        pass

    def __del__(self):
        self.process.kill()


class KeptDescribing(contextlib.AbstractContextManager):
    """Stands for the process that describes a tokenizer, which would take seconds to import transformers."""

    _lock = threading.Lock()

    def __init__(self, folder):
        self._request = json.dumps(os.path.abspath(folder))

    def communicate(self):
        with self._lock:
            describer = _describer(_variables())
            print(self._request, file=describer.stdin, flush=True)
            self.returncode, output, errors = json.loads(describer.stdout.readline())
        return output, errors

    def kill(self):
        """Nothing runs before `communicate`."""

    def __exit__(self, *_):
        pass


@functools.lru_cache(maxsize=2)
def _describer(variables):
    """It ends with its input."""
    command = [sys.executable, "-P", Path(__file__).parent / "kept/describer.py", auto_tokenizer.__file__]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )
