"""The trainer's handle on its worker processes."""

import contextlib
import importlib.util
import socket
import subprocess
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil

from edtrainer.data import children
from edtrainer.io.errors import RunFailed, UserError
from edtrainer.io.installing import install_command
from edtrainer.io.terminal import warn

MAX_RESTARTS = 3  # For each worker, in one run.
FROZEN_S = 10  # How long a worker may give no heartbeat and use no CPU.
_SOCKET_BYTES = 2**22
_BYTES_PER_TOKEN = 20  # Five arrays of 32 bits.
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",
    # Keep freed buffers for the next block: the kernel's zeroing of new ones is a third of a worker's time.
    "GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=4194304:glibc.malloc.trim_threshold=33554432",
}
_frozen: weakref.WeakSet[subprocess.Popen[bytes]] = weakref.WeakSet()


def check_tensorflow_is_installed() -> None:
    if importlib.util.find_spec("tensorflow") is None:
        raise UserError(
            "The data loader needs TensorFlow, which is not installed.\n"
            f"Run `{install_command('tensorflow-cpu')}` (on ARM machines: tensorflow)."
        )


def cause_of_death(process: subprocess.Popen[bytes]) -> str:
    cause = children.cause_of_death(process)
    return f"frozen for {FROZEN_S} s, and so ended" if process in _frozen else cause


def _end_if_frozen(process: subprocess.Popen[bytes], control: socket.socket) -> None:
    """A worker that waits for its source still beats, and one that native code keeps busy uses the CPU."""
    # Seconds are counted, not read from a clock, which also runs while the whole job is suspended.
    silent_s = 0
    cpu_s = 0.0
    with contextlib.suppress(psutil.Error):
        watched = psutil.Process(process.pid)
        while silent_s < FROZEN_S:
            time.sleep(1)
            if process.poll() is not None:
                return
            earlier_cpu_s, cpu_s = cpu_s, sum(watched.cpu_times()[:2])
            silent_s = 0 if cpu_s - earlier_cpu_s > 0.015 else silent_s + 1
            with contextlib.suppress(OSError):
                control.recv(2**16, socket.MSG_DONTWAIT)
                silent_s = 0
        _frozen.add(process)
        process.kill()


class WorkerProcess:
    module = "edtrainer.data.loader.worker"

    def __init__(self, number: int) -> None:
        self.number = number
        self._restarts = 0
        self._closed = False
        self._lock = threading.Lock()
        # A child dies with the thread that started it, so all are started by one that lasts until `close`.
        self._parent_thread = ThreadPoolExecutor(1, "loader-parent")
        self._start()

    def _start(self) -> None:
        started = self._parent_thread.submit(children.spawn, self.module, _ENVIRONMENT)
        self.process, self._control = started.result()
        threading.Thread(
            target=_end_if_frozen, args=started.result(), name="loader-watch", daemon=True
        ).start()

    def connect(self, tokens_per_batch: int = _SOCKET_BYTES) -> tuple[socket.socket, subprocess.Popen[bytes]]:
        """A new channel, and the process at its other end. If that is dead, so is the channel."""
        ours, theirs = socket.socketpair()
        # Room for a few batches, so that a worker's death is noticed within a few steps.
        room = min(_SOCKET_BYTES, 4 * _BYTES_PER_TOKEN * tokens_per_batch)
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, room)
        with self._lock, theirs:
            try:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            except OSError:
                theirs.close()
            return ours, self.process

    def replace(self, dead: subprocess.Popen[bytes]) -> None:
        """Start another process, unless a different stream has already seen to it."""
        with self._lock:
            if self._closed:
                raise RunFailed("The loader is closed.")
            if dead is not self.process:
                return
            dead.kill()
            cause = cause_of_death(dead)
            if self._restarts == MAX_RESTARTS:
                raise RunFailed(
                    f"Loader worker {self.number} died {MAX_RESTARTS + 1} times (last: {cause}).\n"
                    'Check free memory, and that `python -c "import tensorflow"` works.'
                )
            self._restarts += 1
            warn(f"loader worker {self.number} died ({cause}); starting it again at the same batch")
            self._control.close()
            self._start()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self.process.kill()  # It holds nothing that needs saving.
            self.process.wait()
            self._control.close()
        self._parent_thread.shutdown()
