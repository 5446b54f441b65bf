"""Paths on a disk and URLs, and the file system behind a URL."""

import os
import re
from pathlib import Path
from typing import Any, cast

from edtrainer.io.errors import UserError
from edtrainer.io.installing import install_command
from edtrainer.io.redaction import HIDDEN

# A result of `to_path`, or a string. The URLs of data stay strings, so that nothing rewrites a signed query.
PathOrUrl = Path | str


def is_url(path: PathOrUrl) -> bool:
    return bool(re.match(r"[\w+.:-]+://", str(path)))


def is_local(path: PathOrUrl) -> bool:
    return not is_url(path)


def expand(path: str) -> str:
    path = path.removeprefix("file://")
    return path if is_url(path) else os.path.expanduser(path)


def to_path(name: str) -> Path:
    """A local path, or one in a bucket that has the same methods."""
    if not is_url(name := expand(name)):
        return Path(name)
    import fsspec.config
    from upath import UPath

    # Set for the process, so that Orbax's own file system sees what other hosts write, too.
    settings = filesystem(name).storage_options | {"use_listings_cache": False}
    protocol = name.partition("://")[0]
    fsspec.config.conf[protocol] = settings | fsspec.config.conf.get(protocol, {})
    return cast(Path, UPath(name.rstrip("/"), **fsspec.config.conf[protocol]))


def cache_path(cache_dir: str | None) -> Path:
    return Path(os.path.expanduser(cache_dir)) if cache_dir else default_cache_path()


def default_cache_path() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "edtrainer"


def filesystem(url: PathOrUrl) -> Any:
    """Return the fsspec file system that serves a URL."""
    import fsspec

    if not isinstance(url, str):
        return url.fs  # type: ignore[attr-defined]
    if HIDDEN in url:
        raise UserError(
            f"{url}: this URL's password or signature was not stored.\n"
            "Give the whole URL again, with the option that named it, such as --data or --eval-data."
        )
    protocol = url.partition("://")[0]
    settings = {}
    if protocol in ("gs", "gcs"):
        _stay_off_metadata_server()
        if os.environ.get("STORAGE_EMULATOR_HOST"):  # A stand-in is never shown real credentials.
            settings = {"token": "anon"}
    if protocol == "s3" and "amazon" not in (_firmware("sys_vendor") + _firmware("bios_version")).lower():
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")  # As for Google's, below.
    try:
        return fsspec.filesystem(protocol, **settings)
    except (ImportError, ValueError) as error:
        if protocol == "s3":
            raise UserError(f"{url}: S3 needs the s3 extra. Run `{install_command('s3fs')}`.") from None
        raise UserError(f"{url}: cannot open this kind of URL ({error}).") from None


def _firmware(field: str) -> str:
    file = Path("/sys/class/dmi/id", field)
    return file.read_text() if file.exists() else ""


def _stay_off_metadata_server() -> None:
    """Google's clients look for credentials at a metadata address. Let them only on Google's machines."""
    if not _firmware("product_name").startswith("Google"):
        os.environ.setdefault("NO_GCE_CHECK", "true")
    # The extension asks a second service, over gRPC, what kind of bucket this is. We need only files.
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
