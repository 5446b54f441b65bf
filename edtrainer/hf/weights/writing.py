"""Write weights as a Hugging Face model, a file at a time."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from edtrainer.hf.weights.loading import Tensors, Unread
from edtrainer.hf.weights.naming import Files, Index, Naming, ReadTensor
from edtrainer.hf.weights.remote_tensors import RemoteSafetensors
from edtrainer.hf.weights.tensor_files import INDEX_FILE, SINGLE_FILE, Safetensors, unread
from edtrainer.hf.weights.tensor_writer import METADATA, write_tensors
from edtrainer.io.errors import RunFailed
from edtrainer.io.folders import write_files
from edtrainer.io.paths import is_local
from edtrainer.io.ranges import bucket_files
from edtrainer.models.families import Architecture
from edtrainer.models.families.multimodal import TEXT_CONFIG
from edtrainer.sharding.hosts import Hosts

_CARRIED = "carried"
FILE_BYTES = 2 * 2**30
WEIGHT_FILES = (SINGLE_FILE, INDEX_FILE, "model-*-of-*.safetensors")


def write_model(
    folder: Path,
    architecture: Architecture,
    config_files: Mapping[str, bytes],
    read: ReadTensor,
    dtype: str | None = None,
    file_bytes: int = FILE_BYTES,
    carried: Tensors | None = None,
    hosts: Hosts | None = None,
    trained: Tensors | None = None,
) -> None:
    """Write the weights, and `config_files` beside them.

    The `carried` tensors keep their type, whatever `dtype` is. All `hosts` must call this, and make the
    same reads. In a bucket they take turns to write the files, and on a disk host 0 writes all.
    `trained` take the place of carried tensors, and every host reads them.
    """
    naming = Naming.published(architecture)
    bytes_by_dtype = Counter[str]()
    dtype = export_dtype(architecture, dtype)

    def as_stored(name: str) -> np.ndarray:
        # A stored bound may be infinite.
        is_fixed = architecture.weights[naming.sources[name][0][0]].fixed
        tensor = rounded(name, naming.gather(name, read), None if naming.is_exact(name) else dtype, is_fixed)
        bytes_by_dtype[tensor.dtype.name] += tensor.nbytes
        return tensor

    own = {name: Unread(naming.shape(name), partial(as_stored, name)) for name in naming.sources}
    own |= trained or {}
    rename = partial(re.sub, *architecture.family.carried_renaming)
    carried = {rename(name): tensor for name, tensor in (carried or {}).items() if name not in own}
    index = _write_tensors(folder, "model", own, carried, file_bytes, hosts or Hosts())
    if hosts and not hosts.is_leader:
        return

    rest = dict(config_files)
    settings = json.loads(rest.pop("config.json")) | {"architectures": [architecture.family.class_name]}
    # It names code that is not exported.
    settings.pop("auto_map", None)
    settings.pop("quantization_config", None)
    # transformers 5 reads `dtype`; transformers 4 and most servers read `torch_dtype`.
    settings["dtype"] = settings["torch_dtype"] = max(bytes_by_dtype, key=bytes_by_dtype.__getitem__)
    if TEXT_CONFIG in settings:
        stated = settings[TEXT_CONFIG].keys() & {"dtype", "torch_dtype"}
        settings[TEXT_CONFIG] |= dict.fromkeys(stated, settings["dtype"])
        # Where it is left out, transformers takes its class's default, whatever the language model says.
        settings["tie_word_embeddings"] = architecture.config.tied_head
        # transformers 4 goes by this one, which transformers 5 saves with any value.
        settings[TEXT_CONFIG]["tie_word_embeddings"] = architecture.config.tied_head
    if SINGLE_FILE not in index["weight_map"].values():
        rest[INDEX_FILE] = json_bytes(index)
    write_files(folder, rest | {"config.json": json_bytes(settings)})


def rounded(name: str, tensor: np.ndarray, dtype: str | None, may_be_infinite: bool = False) -> np.ndarray:
    """Return a tensor as it is written. With no `dtype` it keeps its own."""
    tensor = np.asarray(tensor, jnp.dtype(dtype) if dtype else None, order="C")
    if not (may_be_infinite or np.isfinite(tensor).all()):
        cause = "not finite, or too large for float16" if dtype == "float16" else "not finite"
        raise RunFailed(f"{name} holds values that are {cause}, so no model was written.")
    return tensor


def export_dtype(architecture: Architecture, asked: str | None) -> str | None:
    """None if tensors keep their type. A model that came quantised would grow up to eightfold in float32."""
    return asked or ("bfloat16" if architecture.quantization else None)


def export_reads(architecture: Architecture) -> list[tuple[str, Index]]:
    """List the reads that `write_model` makes, in order."""
    return [at for sources in Naming.published(architecture).sources.values() for at in sources]


def save_carried(folder: Path, carried: Tensors) -> None:
    """Keep a run's own copy of the tensors that it does not train."""
    _write_tensors(folder, _CARRIED, {}, carried, FILE_BYTES, Hosts())


def load_carried(folder: Path) -> Tensors:
    pattern = f"{_CARRIED}*.safetensors"
    files: Files
    if is_local(folder):
        files = Safetensors(sorted(folder.glob(pattern)))
    else:
        files = RemoteSafetensors(
            file for name, file in sorted(bucket_files(folder).items()) if fnmatch(name, pattern)
        )
    return unread(files, files.headers)


def _write_tensors(
    folder: Path, stem: str, own: Tensors, carried: Tensors, file_bytes: int, hosts: Hosts
) -> dict[str, Any]:
    """Write files of at most `file_bytes` each, or of one larger tensor. Host 0 gets their index.

    Every host reads each of the `own` tensors, and host 0 alone the `carried` ones.
    """
    tensors = own | carried
    groups = _in_files(tensors, file_bytes)
    weight_map, sizes = dict[str, str](), list[int]()

    def read(names: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
        for name in names:
            sizes.append((tensor := tensors[name].read()).nbytes)
            yield name, tensor

    writers = 1 if is_local(folder) else hosts.count
    # Uploads run in a thread, so that this host takes part in the reads for the others' files meanwhile.
    with ThreadPoolExecutor(1) as thread:
        uploaded = thread.submit(lambda: None)
        for number, group in enumerate(groups):
            part = f"-{number + 1:05}-of-{len(groups):05}" if len(groups) > 1 else ""
            path = folder / f"{stem}{part}.safetensors"
            weight_map |= dict.fromkeys(group, path.name)
            if hosts.index != (0 if carried.keys() & group else number % writers):
                for _ in read(name for name in group if name not in carried):
                    pass
            elif is_local(path):
                write_tensors(path, {name: tensors[name].shape for name in group}, read(group))
            else:
                uploaded.result()
                uploaded = thread.submit(_upload, path, dict(read(group)))
        uploaded.result()
    hosts.gather()
    return {"metadata": {"total_size": sum(sizes)}, "weight_map": weight_map}


def _in_files(tensors: Tensors, file_bytes: int) -> list[list[str]]:
    groups: list[list[str]] = []
    room = 0
    for name, tensor in tensors.items():
        if (size := 4 * math.prod(tensor.shape)) > room or not groups:
            groups.append([])
            room = file_bytes
        groups[-1].append(name)
        room -= size
    return groups


def _upload(path: Path, arrays: dict[str, np.ndarray]) -> None:
    path.write_bytes(safetensors.numpy.save(arrays, METADATA))  # This makes two copies of them.


def json_bytes(values: Mapping[str, Any]) -> bytes:
    return json.dumps(values, indent=2).encode() + b"\n"
