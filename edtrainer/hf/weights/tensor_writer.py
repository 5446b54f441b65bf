"""Write a safetensors file a tensor at a time. The library's own writer needs all of them in memory."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import TensorSpec

from edtrainer.io.files import renamed_when_whole

METADATA = {"format": "pt"}
# PyTorch maps a tensor only from a multiple of its type's size, and no type is wider than this.
_ALIGNMENT = 8


def write_tensors(
    path: Path, shapes: Mapping[str, tuple[int, ...]], tensors: Iterable[tuple[str, np.ndarray]]
) -> None:
    """A tensor's type is known only once it is read, so the header goes in last, padded with spaces."""
    longest = {name: _entry("F8_E5M2FNUZ", shape, 2**50, 0) for name, shape in shapes.items()}
    room = len(_header(longest))
    room += -room % _ALIGNMENT
    entries = {}
    with renamed_when_whole(path) as partial, partial.open("wb") as file:
        start = file.seek(8 + room)
        for name, tensor in _aligned(tensors):
            code = TensorSpec(dtype=tensor.dtype.name, shape=[0], data_ptr=0, data_len=0).dtype
            entries[name] = _entry(code, tensor.shape, file.tell() - start, tensor.nbytes)
            file.write(tensor.ravel().view(np.uint8).data)
        header = _header(entries).ljust(room)
        assert len(header) == room
        file.seek(0)
        file.write(room.to_bytes(8, "little") + header)


def _aligned(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterable[tuple[str, np.ndarray]]:
    """The format allows no gaps, so the few tensors of odd sizes go last, the widest type first."""
    odd = []
    for name, tensor in tensors:
        if tensor.nbytes % _ALIGNMENT:
            odd.append((name, tensor))
        else:
            yield name, tensor
    yield from sorted(odd, key=lambda each: -each[1].itemsize)


def _entry(code: str, shape: tuple[int, ...], offset: int, size: int) -> dict[str, Any]:
    return {"dtype": code, "shape": shape, "data_offsets": [offset, offset + size]}


def _header(entries: Mapping[str, Any]) -> bytes:
    return json.dumps({"__metadata__": METADATA, **entries}, separators=(",", ":")).encode()
