"""Read a model's safetensors files, a slice at a time."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from safetensors import SafetensorError, safe_open

from edtrainer.io.errors import UserError
from edtrainer.models.families import Architecture
from edtrainer.models.hf.loading import Index, WeightSource
from edtrainer.models.settings import read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
DTYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
# Old files store the rotary frequencies and the causal mask, which follow from the config.
_DERIVED = (".inv_freq", ".attn.bias", ".attn.masked_bias")


class Files(Protocol):
    """Tensors under Hugging Face's names."""

    @property
    def headers(self) -> Mapping[str, tuple[tuple[int, ...], Any]]:
        """Each one's shape and type."""

    def read(self, name: str, index: tuple[slice, ...] = ()) -> np.ndarray: ...


class Safetensors:
    def __init__(self, paths: Iterable[Path]) -> None:
        self.headers: dict[str, tuple[tuple[int, ...], str]] = {}
        self._paths: dict[str, Path] = {}
        for path in paths:
            self._read_header(path)

    def read(self, name: str, index: tuple[slice, ...] = ()) -> np.ndarray:
        # Opened for each read, so that the pages of a large file do not pile up in this process.
        with safe_open(self._paths[name], framework="numpy") as file:
            return file.get_slice(name)[index] if index else file.get_tensor(name)

    def _read_header(self, path: Path) -> None:
        spelt_out = {short: name for name, short in DTYPES.items()}
        try:
            with safe_open(path, framework="numpy") as file:
                for tensor in file.keys():  # noqa: SIM118 (the file is not iterable)
                    header, self._paths[tensor] = file.get_slice(tensor), path
                    dtype = spelt_out.get(header.get_dtype(), header.get_dtype())
                    self.headers[tensor] = tuple(header.get_shape()), dtype
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"{path}: not a whole safetensors file ({error}). Download or copy it again."
            ) from None


class TensorFiles(WeightSource):
    """The weights in a Hugging Face folder, or in `files`, checked against the config when opened."""

    def __init__(self, folder: Path, architecture: Architecture, files: Files | None = None) -> None:
        self.architecture, self._folder = architecture, folder
        self._files = files or Safetensors(_list_files(folder))
        # A model that was saved without its head, as GPT-2 was, has no prefix on its names.
        prefix = architecture.family.modules["embedding"].partition(".")[0] + "."
        is_bare = not any(name.startswith(prefix) for name in self._files.headers)
        self._absent_prefix = prefix * is_bare
        self.dtype = self._check()

    def tensor(self, name: str, index: Index, part: tuple[slice, ...] = ()) -> np.ndarray:
        tensor = self.architecture.tensor_name(name, index).removeprefix(self._absent_prefix)
        if self.architecture.is_transposed(name):
            return self._files.read(tensor, part[::-1]).T
        return self._files.read(tensor, part)

    def _check(self) -> str:
        """Check the tensors' names and shapes against the config, and return their dtype."""
        architecture, headers, expected = self.architecture, self._files.headers, {}
        for tensor, (name, index) in architecture.tensors().items():
            shape = architecture.weights[name].shape[len(index) :]
            expected[tensor.removeprefix(self._absent_prefix)] = (
                shape[::-1] if architecture.is_transposed(name) else shape
            )
        extra = [name for name in headers if name not in expected and not name.endswith(_DERIVED)]
        missing = [name for name in expected if name not in headers]
        if (head := architecture.tensor_name("head", ())) in extra and not missing:
            extra.remove(head)
            if not np.array_equal(self._files.read(head), self.tensor("embedding", ())):
                raise UserError(
                    f"{self._folder}: config.json sets tie_word_embeddings, but {head} differs from the "
                    "embedding. Set tie_word_embeddings to false to use both."
                )
        problems = [f"{name} is missing" for name in missing]
        problems += [f"{name} has no place in the model" for name in extra]
        for name in expected.keys() & headers.keys():
            shape, dtype = headers[name]
            if shape != expected[name]:
                problems.append(f"{name} has shape {shape}, not {expected[name]}")
            elif str(dtype) not in DTYPES:
                problems.append(f"{name} has type {dtype}, not one of {', '.join(DTYPES)}")
        if problems:
            more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
            raise UserError(
                f"{self._folder}: the weights do not match config.json: "
                f"{'; '.join(sorted(problems)[:3])}{more}.\n"
                "Use the config.json that came with these weights, or pass --init random."
            )
        dtypes = {str(headers[name][1]) for name in expected}
        return dtypes.pop() if len(dtypes) == 1 else "float32"


def _list_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if (folder / INDEX_FILE).exists():
        files = read_json(folder / INDEX_FILE).get("weight_map")
        if not isinstance(files, dict) or any(Path(str(name)).name != name for name in files.values()):
            raise UserError(f"{folder / INDEX_FILE}: weight_map must name files beside it. Fetch it again.")
        return [folder / name for name in sorted(set(files.values()))]
    if any(folder.glob("pytorch_model*.bin")):
        raise UserError(
            f"{folder}: the weights are pickles, which can run code when read. Convert them to safetensors, "
            "with transformers' save_pretrained."
        )
    raise UserError(f"{folder}: no {SINGLE_FILE} here. To train from random weights, pass --init random.")
