"""Settings that only the command makes, because they belong to the whole process."""

import contextlib
import gc
import os
import platform
import signal
import sys
import traceback

from edtrainer.io.errors import Interrupted
from edtrainer.io.redaction import redact
from edtrainer.io.terminal import forgiving
from edtrainer.planning.chips import GPU_MEMORY_FRACTION

_HUGE_PAGES = "glibc.malloc.hugetlb"
_COLLECTIONS_PER_FULL_ONE = 200
_USE_DEVICES = ("train", "sweep", "eval", "demo", "search", "generate", "chat", "serve", "plan")


def fill_closed_streams() -> None:
    """After `>&-`, the next file to be opened would take the stream's number, and all that is printed."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            os.set_inheritable(number, True)
            setattr(sys, name, os.fdopen(number, "w" if number else "r", errors="replace", closefd=False))


def outlive_readers(arguments: list[str]) -> None:
    """Keep a closed terminal or pipe from ending a job whose result is files, whoever prints to it."""
    sys.stderr = forgiving(sys.stderr)
    if arguments[:1] in (["train"], ["sweep"], ["demo"], ["search"], ["run"]):
        sys.stdout = forgiving(sys.stdout)


def hide_late_writes() -> None:
    """After a failed save, each of TensorStore's other writes prints that Orbax has closed its event loop."""
    usual = sys.unraisablehook

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        # Only native code calls it with no frame above.
        trace = unraisable.exc_traceback
        if not (trace and trace.tb_frame.f_code.co_name == "call_soon_threadsafe"):
            usual(unraisable)

    sys.unraisablehook = hook


def redact_tracebacks() -> None:
    """An error that nothing explains may be a library's, with a URL in it."""

    def hook(kind: object, error: BaseException, trace: object) -> None:
        sys.stderr.write(redact("".join(traceback.format_exception(error))))

    sys.excepthook = hook


def stop_cleanly(arguments: list[str]) -> None:
    """SIGTERM before a job can handle it, as during imports, must also tell a scheduler to start it again."""

    def stop(number: int, frame: object) -> None:
        name = signal.Signals(number).name
        with contextlib.suppress(OSError):
            os.write(2, f"Stopped by {name}, with nothing new to save. The same command resumes.\n".encode())
        os._exit(Interrupted.exit_status)

    if arguments[:1] in (["train"], ["sweep"], ["search"], ["data"]):
        signal.signal(signal.SIGTERM, stop)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
            signal.signal(signal.SIGHUP, stop)


def tune_process(arguments: list[str]) -> None:
    """Leaves alone the tuning that the user has set. May start the same command again in this process."""
    # Imports and tracing make millions of objects that stay, and each full collection goes through them all.
    # Young ones stay frequent, since a cycle may hold an array on a device.
    gc.set_threshold(*gc.get_threshold()[:2], _COLLECTIONS_PER_FULL_ONE)
    if arguments[:1] == ["export"]:
        # The accelerators may belong to the very run whose checkpoint is being exported.
        os.environ["JAX_PLATFORMS"] = "cpu"
    if not arguments or arguments[0] not in _USE_DEVICES:
        return
    if not {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(GPU_MEMORY_FRACTION)
    # XLA pins at most 64 GiB for offloading unless told otherwise. It takes only what is used.
    fitted = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 30
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(max(64, fitted)))
    if arguments[0] == "plan":
        # It must see the memory that `train` will have, but it runs no step.
        return
    # XLA's CPU backend maps its scratch memory afresh in each step, which huge pages make cheap. glibc
    # reads this only when a process starts.
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if _HUGE_PAGES not in tunables and platform.libc_ver()[0] == "glibc":
        os.environ["GLIBC_TUNABLES"] = f"{tunables}:{_HUGE_PAGES}=1".lstrip(":")
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
    if arguments[0] == "chat":
        # Line editing needs the real standard output.
        return
    # Native libraries, such as Gloo, print on standard output, which must hold only the result.
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
