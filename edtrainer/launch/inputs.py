"""Find the local files that a command's options name, and say where each will lie on a worker."""

import glob
import os
import re
from pathlib import Path
from typing import Any

from edtrainer.io.errors import UserError
from edtrainer.io.terminal import warn

_DATA_OPTIONS = ("data", "eval_data")
_OTHER_PATH_OPTIONS = ("model", "tokenizer", "chat_template", "trainable", "against")
# A Hub id or a built-in name, unless it ends as a file's name does.
_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|arrow|te?xt|md|gz|zst|bz2|xz|jinja|py|ya?ml)$")
_NEVER_SENT = {".git", "__pycache__"}
_OUTSIDE = {"/": "_root", "//": "_root", "..": "_up"}


class Inputs:
    """`files` maps a path in the worker's working directory to the local file that goes there."""

    def __init__(self) -> None:
        self.files: dict[str, Path] = {}

    def add_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Take in what `options` name, and return them as a worker must read them."""
        if options.get("fork"):  # The parent's folder holds all that is needed of its model.
            options = {name: value for name, value in options.items() if name != "model"}
        moved = dict(options)
        for name in (*_DATA_OPTIONS, *_OTHER_PATH_OPTIONS):
            value = options.get(name)
            if isinstance(value, str):
                moved[name] = self._add_if_local(value, name)
            elif value:
                moved[name] = [entry | {"path": self._add_if_local(entry["path"], name)} for entry in value]
        if "objective" in options:
            moved["objective"] = self._add_code(options["objective"], "objective")
        if factory := options.get("loader", {}).get("factory"):
            moved["loader"] = options["loader"] | {"factory": self._add_code(factory, "loader.factory")}
        if fork := options.get("fork"):
            run = re.sub(r"/checkpoints/\d+/*$", "", fork)  # A checkpoint needs its run's other files.
            moved["fork"] = self._add_if_local(run, "fork") + fork.removeprefix(run)
        for name in filter(options.get, ("callbacks", "scores")):
            moved[name] = [self._add_code(each, name) for each in options[name]]
        if tasks := options.get("tasks"):
            moved["tasks"] = [self._add_task(each) for each in tasks]
        return moved

    def _add_code(self, reference: str, option: str) -> str:
        file, _, name = reference.rpartition(":")
        return f"{self._add_if_local(file, option)}:{name}" if file.endswith(".py") else reference

    def _add_task(self, task: str) -> str:
        """A task's name stays, and a path must still read as one."""
        if "/" not in task and not task.endswith((".yaml", ".yml")):
            return task
        return os.path.join(".", self._add_if_local(task, "tasks"))

    def add(self, path: str) -> bool:
        """Take in a file, a folder or a glob. False if there is none."""
        path = os.path.expanduser(path)
        matches = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
        for match in matches:
            if os.path.isfile(match):
                self.files[_on_worker(match)] = Path(match)
            for folder, subfolders, names in os.walk(match, followlinks=True):
                subfolders[:] = set(subfolders) - _NEVER_SENT
                for file in filter(Path.is_file, (Path(folder, name) for name in names)):
                    self.files[_on_worker(str(file))] = file
        return bool(matches)

    def _add_if_local(self, path: str, option: str) -> str:
        path = path.removeprefix("file://")
        if "://" in path:
            return path
        if self.add(path):
            return _on_worker(os.path.expanduser(path))
        if os.path.isabs(path):
            warn(f"{option}: {path} is not on this machine, so it must be on every worker already.")
        elif not _NAME.fullmatch(path) or _FILE_ENDING.search(path):
            raise UserError(f"{option}: there is nothing at {path} to send to the workers. Check the path.")
        return path


def _on_worker(path: str) -> str:
    """A path inside the working directory keeps its name. The same at every launch, as a resume needs."""
    return os.path.join(".", *(_OUTSIDE.get(part, part) for part in Path(path).parts)).removeprefix("./")
