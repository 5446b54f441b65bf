"""Find the bytes of an image that a row gives: inside it, in a file, or at an address."""

import base64
import contextlib
import dataclasses
import os
import re
import unicodedata
from typing import Any

from edtrainer.data.images.photos import BadImage, starts_as_image
from edtrainer.io import checksums, files
from edtrainer.io.errors import UserError
from edtrainer.io.paths import expand, filesystem, is_url
from edtrainer.io.redaction import redact

MAX_BYTES = 2**29
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")
_BASE64_START = re.compile(r"[A-Za-z0-9+/]{32}")
_SUFFIX = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?|avif|heic)\s*\Z", re.IGNORECASE)
_BUCKETS = ("gs://", "gcs://", "s3://")
# What a bucket says of a file that changes with its content.
_STAMPED = ("size", "md5Hash", "crc32c", "ETag")

Stamp = list[int] | None


@dataclasses.dataclass(frozen=True)
class GivenImage:
    # A path, a URL or the file's content. None for a part that only marks the place of one of the row's.
    value: str | bytes | None
    field: str = dataclasses.field(compare=False)
    index: int = dataclasses.field(default=0, compare=False)  # Which of the row's images a place asks for.


def is_inline(given: str | bytes) -> bool:
    return isinstance(given, bytes) or bool(_DATA_URL.match(given)) or _is_encoded_image(given)


def _is_encoded_image(text: str) -> bool:
    start = _BASE64_START.match(text)
    return bool(start and starts_as_image(base64.b64decode(start[0])))


def inline_bytes(given: str | bytes) -> bytes:
    if isinstance(given, bytes):
        return given
    try:
        return base64.b64decode(given[given.find(",", 0, 256) + 1 :] + "==")
    except ValueError as error:
        raise BadImage(f"its base64 is not valid ({error})") from None


def is_address(name: str) -> bool:
    return is_url(expand(name))


def is_in_bucket(location: str) -> bool:
    return location.startswith(_BUCKETS)


def locate(name: str, folder: str) -> str:
    """Return the path or URL that a name stands for. A relative one starts at the data file's `folder`.

    Failing that, it starts at the working directory, as ms-swift has it.
    """
    name = expand(name)
    if is_url(name):
        return name
    if is_url(folder) and not os.path.isabs(name):
        return f"{folder}/{name.removeprefix('./')}"
    # Windows writes backslashes, and macOS may store an accent as a character of its own.
    plain = name.replace("\\", "/")
    accented = unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain)
    spellings = dict.fromkeys([name, plain, *accented])
    paths = [os.path.abspath(os.path.join(start, each)) for start in (folder, "") for each in spellings]
    return next(filter(os.path.isfile, paths), paths[0])


def has_image_suffix(value: object) -> bool:
    return isinstance(value, str) and bool(_SUFFIX.search(value[-16:]))


def is_image(value: object, folder: str) -> bool:
    """Whether a value is a file's bytes, an image in base64, or the name of an image on this disk."""
    if not isinstance(value, str):
        return isinstance(value, bytes)
    if value.startswith("data:image") or _is_encoded_image(value):
        return is_inline(value)
    return has_image_suffix(value) and os.path.isfile(locate(value.strip(), folder))


def read(location: str) -> bytes:
    if not (is_url(location) or os.path.isfile(location)):
        raise BadImage(f"there is no file {location:.300}. A path starts at the folder of the data file")
    try:
        with files.open_binary(location) as file, files.explained(location, "read this file"):
            content = file.read(MAX_BYTES + 1)
    except UserError as error:
        raise BadImage(redact(str(error)).removesuffix(".")) from None
    if len(content) > MAX_BYTES:
        raise BadImage(f"it has over {MAX_BYTES:,} bytes, the limit")
    return content


def stamp(location: str) -> Stamp:
    """Return what any write to a file on a disk or in a bucket changes, or None if there is no such file."""
    if is_in_bucket(location):
        with contextlib.suppress(UserError), files.explained(location, "read this file"):
            filesystem(location).invalidate_cache()
            return _bucket_stamp(filesystem(location).info(location))
        return None
    try:
        status = os.stat(location)
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class Stamps:
    """As `stamp`, for many files. It lists each folder of a bucket once, and so asks for no file."""

    def __init__(self) -> None:
        self._folders: dict[str, dict[str, Stamp]] = {}

    def of(self, location: str) -> Stamp:
        if not is_in_bucket(location):
            return stamp(location)
        folder, _, name = location.rpartition("/")
        if folder not in self._folders:
            self._folders[folder] = _listed_stamps(folder)
        return self._folders[folder].get(name) or stamp(location)


def _listed_stamps(folder: str) -> dict[str, Stamp]:
    """A folder that may not be listed gives none."""
    with contextlib.suppress(UserError), files.explained(folder, "list this folder"):
        filesystem(folder).invalidate_cache()
        listed = filesystem(folder).ls(folder, detail=True)
        return {info["name"].rpartition("/")[2]: _bucket_stamp(info) for info in listed}
    return {}


def _bucket_stamp(info: dict[str, Any]) -> Stamp:
    return [int(checksums.digest([info.get(name) for name in _STAMPED]), 16)]
