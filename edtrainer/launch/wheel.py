"""Pack the running code as a wheel, so that another machine installs this very version."""

import base64
import hashlib
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

import edtrainer
from edtrainer.io.errors import UserError
from edtrainer.io.installing import install_command

_WHEEL = "Wheel-Version: 1.0\nGenerator: edtrainer\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def pack_wheel(folder: Path) -> Path:
    """Works alike from a checkout and from an installed wheel, with no build tool and no network."""
    installed, package = _distribution(), Path(edtrainer.__file__).parent
    stem = f"edtrainer-{installed.version}"
    members = {
        f"edtrainer/{file.relative_to(package)}": file.read_bytes()
        for file in sorted(package.rglob("*"))
        if file.is_file() and "__pycache__" not in file.parts
    }
    for name in ("METADATA", "entry_points.txt"):
        members[f"{stem}.dist-info/{name}"] = (installed.read_text(name) or "").encode()
    members[f"{stem}.dist-info/WHEEL"] = _WHEEL.encode()
    record = [f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in members.items()]
    members[f"{stem}.dist-info/RECORD"] = "".join([*record, f"{stem}.dist-info/RECORD,,\n"]).encode()
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in members.items():
            wheel.writestr(name, content)
    return path


def dependency_pins() -> list[str]:
    """The versions of edtrainer's own dependencies here. Nightly and private builds are on no index."""
    pins = set()
    for requirement in map(Requirement, _distribution().requires or []):
        for installed in metadata.distributions(name=requirement.name):
            version = Version(installed.version)
            if not (version.is_devrelease or version.local):
                pins.add(f"{requirement.name}=={version}")
            break
    return sorted(pins)


def _distribution() -> metadata.Distribution:
    try:
        return metadata.distribution("edtrainer")
    except metadata.PackageNotFoundError:
        raise UserError(
            "edtrainer runs here without being installed, so its dependencies are not known. "
            f"Run `{install_command('-e', '.')}` in its checkout, or pass --image."
        ) from None


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
