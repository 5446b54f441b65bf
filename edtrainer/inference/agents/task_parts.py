"""Fingerprint the task that a `reset` has set: its first observation, and the state that the tools read."""

import contextlib
import inspect
import pickle
import random
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

import numpy as np
import xxhash

OBSERVATION = "its first observation"
_MOST_BYTES = 2**20

# A fingerprint for each, by its name in a message.
Parts = dict[str, str]


class _Digest:
    """A file for a pickle. It refuses a large value, such as a data set."""

    def __init__(self) -> None:
        self.checksum = xxhash.xxh3_64()
        self._size = 0

    def write(self, data: Any) -> None:
        self._size += memoryview(data).nbytes
        if self._size > _MOST_BYTES:
            raise OverflowError
        self.checksum.update(data)


def is_generator(value: Any) -> bool:
    """Whether it is one of random numbers that can be seeded."""
    return issubclass(type(value), random.Random | np.random.RandomState | np.random.Generator)


def task_parts(observation: str, environment: Any, readers: Sequence[Any]) -> Parts:
    """Values that cannot be pickled are left out. Nothing is unpickled."""
    values = {OBSERVATION: observation} | {f"`{name}`": value for name, value in _read(environment, readers)}
    parts = {}
    for name, value in values.items():
        digest = _Digest()
        pickler = pickle.Pickler(digest)
        pickler.fast = True  # With no memo, equal values give equal bytes.
        with contextlib.suppress(Exception):
            pickler.dump(value)
            parts[name] = digest.checksum.hexdigest()
    return parts


def _read(environment: Any, readers: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Yield the attributes and globals that these methods name, or the methods that they call."""
    left = list(readers)
    seen: set[str] = set()
    while left:
        function = inspect.unwrap(left.pop())
        if not hasattr(function, "__code__"):
            continue
        for name in sorted(set(_names(function.__code__)) - seen):
            seen.add(name)
            value = inspect.getattr_static(environment, name, function.__globals__.get(name))
            value = value.fget if isinstance(value, property) else value
            if inspect.isfunction(value) and value.__module__ == function.__module__:
                left.append(value)
            elif inspect.ismemberdescriptor(value):
                yield name, getattr(environment, name, None)
            elif not (callable(value) or is_generator(value)):
                yield name, value


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
