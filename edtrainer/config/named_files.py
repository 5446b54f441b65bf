"""Types by which an option says that it may name a local file. The launchers send such files."""

import enum
import typing
from collections.abc import Iterator
from typing import Annotated, Any

from edtrainer.config.base import Options, leaf_options


class Named(enum.Enum):
    """Goes in an option's `Annotated` type. It holds for each entry of a list."""

    PATH = enum.auto()  # A file, glob, folder or checkpoint; or else a URL, a Hub id or a built-in name.
    CODE = enum.auto()  # `file.py:name` or `module:name`; or else a built-in name.
    TASK = enum.auto()  # A path only if it has a slash or a YAML ending.


PathOrName = Annotated[str, Named.PATH]
CodeOrName = Annotated[str, Named.CODE]


def file_options(options: type[Options]) -> dict[str, Named]:
    """Return the options that may name a file, by dotted name."""
    return {
        name: mark
        for name, field in leaf_options(options)
        for mark in _marks(field.annotation, *field.metadata)
    }


def _marks(*parts: Any) -> Iterator[Named]:
    for part in parts:
        yield from [part] if isinstance(part, Named) else _marks(*typing.get_args(part))
