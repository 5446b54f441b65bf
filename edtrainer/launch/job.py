"""Everything that a TPU worker needs to run one command, packed as one file for `worker.sh`."""

import hashlib
import io
import os
import re
import shlex
import sys
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from edtrainer.config.base import Options
from edtrainer.config.yaml_file import dump_options
from edtrainer.io.errors import UserError
from edtrainer.launch.inputs import Inputs
from edtrainer.launch.wheel import dependency_pins, pack_wheel

ARCHIVE = "edtrainer-job.tar"
CONFIG = "launch.yaml"
_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Job:
    arguments: list[str]
    options: dict[str, Any] | None  # The content of CONFIG.
    files: dict[str, Path]
    variables: Sequence[
        str
    ]  # Only names: the values are read when the archive is written, and go only there.
    image: str | None

    @classmethod
    def gather(
        cls,
        arguments: list[str],
        options: Options | None,
        send: Sequence[str] = (),
        variables: Sequence[str] = (),
        image: str | None = None,
    ) -> Self:
        inputs, values = Inputs(), None
        if options is not None:
            values, arguments = inputs.add_options(options), [*arguments, "--config", CONFIG]
        for path in send:
            if not inputs.add(path):
                raise UserError(f"--send: there is nothing at {path}. Check the path.")
        for name in variables:
            _check_variable(name)
        if image is not None and not re.fullmatch(r"\w[\w./:@-]*", image):
            raise UserError(f"--image: {image!r} is not an image's name. Give it as `docker pull` takes it.")
        return cls(arguments, values, inputs.files, variables, image)

    @property
    def id(self) -> str:
        """Tells a second launch whether what is running is its own command."""
        return hashlib.sha256(repr((self.arguments, self.options, self.image)).encode()).hexdigest()[:16]

    def describe(self) -> str:
        megabytes = sum(file.stat().st_size for file in self.files.values()) / 1e6
        code = f"the image {self.image}" if self.image else "this installation's code"
        sent = f"{len(self.files):,} local file(s) of {megabytes:,.1f} MB"
        return f"edtrainer {shlex.join(self.arguments)}, with {code} and {sent}"

    def pack(self, folder: Path) -> None:
        """Write ARCHIVE into `folder`, readable by its owner alone."""
        texts = {
            "id": self.id,
            "arguments": shlex.join(self.arguments),
            "environment": "".join(f"{name}={os.environ[name]}\n" for name in self.variables),
        }
        files = {f"inputs/{name}": file for name, file in self.files.items()}
        files["worker.sh"] = _HERE / "worker.sh"
        if self.options is not None:
            files.pop(f"inputs/{CONFIG}", None)
            texts[f"inputs/{CONFIG}"] = dump_options(self.options)
        if self.image:
            texts["image"] = self.image
        else:
            wheel = pack_wheel(folder)
            files |= {wheel.name: wheel, "install.sh": _HERE / "install.sh"}
            texts["python"] = f"{sys.version_info.major}.{sys.version_info.minor}"
            texts["constraints.txt"] = "\n".join(dependency_pins())
        (folder / ARCHIVE).touch(0o600)
        try:
            with tarfile.open(folder / ARCHIVE, "w", dereference=True) as archive:
                for name, file in files.items():
                    archive.add(file, name)
                for name, text in texts.items():
                    member = tarfile.TarInfo(name)
                    member.size, member.mode = len(os.fsencode(text)), 0o600
                    archive.addfile(member, io.BytesIO(os.fsencode(text)))
        except OSError as error:
            raise UserError(
                f"The job could not be packed in {folder} ({error}). Check that its files can be read, "
                "and put large ones in a bucket, or set TMPDIR to a larger disk."
            ) from error


def _check_variable(name: str) -> None:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        # What was given is not repeated: it may well be a token.
        raise UserError("--env takes only a variable's name, as in --env HF_TOKEN. Export its value first.")
    if name not in os.environ:
        raise UserError(f"--env: {name} is not set here. Export it first.")
    if "\n" in os.environ[name]:
        raise UserError(f"--env: {name} holds a line break. Put such a value in a file, and use --send.")
