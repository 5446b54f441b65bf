"""Write weights as a Hugging Face model, a file at a time."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from edtrainer.io.errors import RunFailed
from edtrainer.io.files import write_files
from edtrainer.models.families import Architecture
from edtrainer.models.hf.loading import Index
from edtrainer.models.hf.merging import ReadTensor
from edtrainer.models.hf.tensor_files import INDEX_FILE, SINGLE_FILE

FILE_BYTES = 2 * 2**30
WEIGHT_FILES = (SINGLE_FILE, INDEX_FILE, "model-*-of-*.safetensors")


def write_model(
    folder: Path,
    architecture: Architecture,
    config_files: Mapping[str, bytes],
    read: ReadTensor,
    dtype: str | None = None,
    file_bytes: int = FILE_BYTES,
) -> None:
    """Write the weights, and `config_files` beside them. With no `dtype`, tensors keep their type."""

    def as_stored(name: str, index: Index) -> np.ndarray:
        tensor = read(name, index).T if architecture.is_transposed(name) else read(name, index)
        return np.ascontiguousarray(tensor, dtype and jnp.dtype(dtype))

    files = plan_files(architecture, file_bytes)
    bytes_by_dtype: dict[str, int] = {}
    for file_name, sources in files.items():
        tensors = {name: as_stored(*at) for name, at in sources.items()}
        for name, tensor in tensors.items():
            if not np.isfinite(tensor).all():
                raise RunFailed(f"{name} holds values that are not finite, so no model was written.")
            bytes_by_dtype[tensor.dtype.name] = bytes_by_dtype.get(tensor.dtype.name, 0) + tensor.nbytes
        (folder / file_name).write_bytes(safetensors.numpy.save(tensors, metadata={"format": "pt"}))
        del tensors

    rest = dict(config_files)
    settings = json.loads(rest.pop("config.json")) | {"architectures": [architecture.family.class_name]}
    # It names code that is not exported.
    settings.pop("auto_map", None)
    # transformers 5 reads `dtype`; transformers 4 and most servers read `torch_dtype`.
    settings["dtype"] = settings["torch_dtype"] = max(bytes_by_dtype, key=bytes_by_dtype.__getitem__)
    if len(files) > 1:
        weight_map = {name: file_name for file_name, sources in files.items() for name in sources}
        rest[INDEX_FILE] = json_bytes(
            {"metadata": {"total_size": sum(bytes_by_dtype.values())}, "weight_map": weight_map}
        )
    write_files(folder, rest | {"config.json": json_bytes(settings)})


def plan_files(
    architecture: Architecture, file_bytes: int = FILE_BYTES
) -> dict[str, dict[str, tuple[str, Index]]]:
    """For each file, its tensors and where each is read from, in the order of reading."""
    groups: list[dict[str, tuple[str, Index]]] = []
    room = 0
    for tensor, (name, index) in architecture.tensors().items():
        size = 4 * math.prod(architecture.weights[name].shape[len(index) :])
        if size > room:
            groups.append({})
            room = file_bytes
        groups[-1][tensor] = name, index
        room -= size
    if len(groups) == 1:
        return {SINGLE_FILE: groups[0]}
    return {
        f"model-{number:05}-of-{len(groups):05}.safetensors": group for number, group in enumerate(groups, 1)
    }


def json_bytes(values: Mapping[str, Any]) -> bytes:
    return json.dumps(values, indent=2).encode() + b"\n"
