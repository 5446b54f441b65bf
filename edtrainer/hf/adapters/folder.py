"""Fetch an adapter's files, once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from edtrainer.data.text.tokenizer import has_vocabulary
from edtrainer.data.text.tokenizer_files import VOCABULARY_FILES
from edtrainer.hf.adapters.base import ADAPTER_BASE, AdapterBase
from edtrainer.hf.adapters.config import ADAPTER_CONFIG
from edtrainer.hf.adapters.tensors import ADAPTER_WEIGHTS
from edtrainer.io.hub import locate


@dataclass(frozen=True)
class AdapterFolder:
    # Its Hub id, folder or URL.
    files: str
    # On this disk: where its configs are, and where its weights are. They differ only for a bucket.
    configs: Path
    weights: Path
    # None for another trainer's adapter.
    trained_on: AdapterBase | None

    @classmethod
    def fetch(cls, files: str, configs: Path) -> Self:
        weights = locate(files, [*VOCABULARY_FILES, ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADAPTER_BASE], "model")
        return cls(files, configs, weights, AdapterBase.read(weights))

    @property
    def has_tokenizer(self) -> bool:
        return has_vocabulary(self.weights)
