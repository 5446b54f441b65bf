"""The command that installs a package into the running environment, for messages."""

import os
import shlex
import shutil
import sys
from pathlib import Path


def install_command(*arguments: str) -> str:
    """An environment that uv made has no pip, so a plain `pip` would install into another one."""
    prefix = Path(sys.prefix)
    settings = prefix / "pyvenv.cfg"
    if not (settings.is_file() and b"\nuv = " in settings.read_bytes()):
        return shlex.join([sys.executable, "-m", "pip", "install", *arguments])
    # The install script keeps its own uv beside the environment.
    beside = shutil.which("uv", path=os.pathsep.join(map(str, [prefix / "bin", prefix.parent / "uv/bin"])))
    uv = beside if beside and not shutil.which("uv") else "uv"
    return shlex.join([uv, "pip", "install", *arguments, "--python", sys.executable])
