"""Read safetensors files in a bucket by byte range, where there is no room or no need to download them."""

import json
import math
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from edtrainer.io.files import explained
from edtrainer.models.hf.tensor_files import DTYPES


class RemoteSafetensors:
    def __init__(self, paths: Iterable[Any]) -> None:
        self.headers: dict[str, tuple[tuple[int, ...], str]] = {}
        self._starts: dict[str, tuple[Any, int]] = {}
        spelt_out = {short: name for name, short in DTYPES.items()}
        for path in paths:
            size = int.from_bytes(_read(path, 0, 8), "little")
            for name, header in json.loads(_read(path, 8, size)).items():
                if name != "__metadata__":
                    self.headers[name] = (
                        tuple(header["shape"]),
                        spelt_out.get(header["dtype"], header["dtype"]),
                    )
                    self._starts[name] = path, 8 + size + header["data_offsets"][0]

    def read(self, name: str, index: tuple[slice, ...] = ()) -> np.ndarray:
        """Fetches the whole of the rows that `index` touches."""
        (shape, dtype), (path, start) = self.headers[name], self._starts[name]
        rows = range(shape[0] if shape else 1)[index[0] if index else slice(None)]
        row_bytes = math.prod(shape[1:]) * jnp.dtype(dtype).itemsize
        values = np.frombuffer(_read(path, start + rows.start * row_bytes, len(rows) * row_bytes), dtype)
        return values.reshape(-1, *shape[1:])[:, *index[1:]] if shape else values.reshape(())


def _read(path: Any, start: int, size: int) -> bytes:
    with explained(str(path), "read this file"):
        return path.fs.cat_file(path.path, start=start, end=start + size)
