"""A Hugging Face tokenizer with its chat template, usable without importing transformers."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from edtrainer.data.byte_tokenizer import byte_description, byte_files
from edtrainer.data.template import BUILT_IN_TEMPLATES
from edtrainer.io import checksums, files
from edtrainer.io.errors import UserError
from edtrainer.io.hub import locate

VERSION = 1  # Of the cached descriptions.
_VOCABULARY_FILES = ["tokenizer.json", "vocab.json", "vocab.txt", "*.model", "tekken.json"]
_FILES = [
    *_VOCABULARY_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    name: str
    size: int
    bos_id: int | None
    eos_id: int | None
    pad_id: int | None
    adds_bos: bool  # Whether it starts a plain document with BOS.
    class_name: str
    special_tokens: dict[str, Any]  # Variables for the chat template, such as `eos_token`.
    templates: dict[str, str] = dataclasses.field(repr=False)  # "default", and perhaps "tool_use".
    definition: str = dataclasses.field(repr=False)  # In the JSON of the `tokenizers` library.
    saved_files: dict[str, bytes] = dataclasses.field(repr=False)

    @property
    def backend(self) -> tokenizers.Tokenizer:
        return _backend(self.definition)

    @functools.cached_property
    def fingerprint(self) -> str:
        ids = [self.bos_id, self.eos_id, self.adds_bos]
        return checksums.digest(self.definition.encode(), ids, self.special_tokens, self.templates)

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    def check_ids(self, ids: Any, place: str) -> None:
        """`size` may leave out added tokens that the model has no rows for, and a text may still hold one."""
        if (largest := int(np.max(ids, initial=0))) >= self.size:
            raise UserError(
                f"{place}: the text, or the chat template, has the token {self.decode([largest])!r}, whose "
                f"id ({largest:,}) is beyond the model's vocab_size. Take it out."
            )

    def decode(self, ids: Iterable[int]) -> str:
        return self.backend.decode([int(token) for token in ids], skip_special_tokens=False)

    def with_template(self, templates: dict[str, str]) -> "Tokenizer":
        kept = {name: content for name, content in self.saved_files.items() if not name.endswith(".jinja")}
        for name, source in templates.items():
            path = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
            kept[path] = source.encode()
        kept = _edit_config(kept, chat_template=None)
        return dataclasses.replace(self, templates=templates, saved_files=kept)


@functools.lru_cache(maxsize=2)
def _backend(definition: str) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_str(definition)


def load_tokenizer(name: str, cache: Path | None = None, option: str = "tokenizer") -> Tokenizer:
    """Load the tokenizer of a Hub id or a folder, or "bytes". `option` is what an error calls it."""
    if name == "bytes":
        return Tokenizer(name, saved_files=byte_files(), **byte_description())
    folder = locate(name, [*_FILES, "config.json"], option)
    if not any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES):
        raise UserError(
            f"{option}: {name} has no tokenizer files (tokenizer.json).\n"
            "Pass --tokenizer with a Hub id or a folder that has them, or --tokenizer bytes."
        )
    with files.explained(name, "read this tokenizer"):
        found = sorted(path for pattern in _FILES for path in folder.glob(pattern))
        content = {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}
    if content == byte_files():
        return Tokenizer(name, saved_files=content, **byte_description())
    description = _describe(name, folder, content, cache or files.default_cache_path())
    # Beside another model's config.json, a tokenizer that names no class would be given that model's.
    if b'"tokenizer_class"' not in content.get("tokenizer_config.json", b""):
        content = _edit_config(content, tokenizer_class=description["class_name"])
    return Tokenizer(name, saved_files=content, **description)


def load_template(name: str, adds_bos: bool, cache: Path) -> dict[str, str]:
    """The templates that the option `chat_template` names."""
    if name in BUILT_IN_TEMPLATES:
        return {"default": "{{ bos_token }}" * adds_bos + BUILT_IN_TEMPLATES[name]}
    path = Path(name).expanduser()
    if path.is_file():
        try:
            return {"default": path.read_text(encoding="utf-8-sig")}
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(f"{name}: cannot read this chat template as UTF-8 text ({error}).") from None
    choices = f"Pass {', '.join(BUILT_IN_TEMPLATES)}, a Jinja file, or a chat model's Hub id or folder."
    if not path.is_dir() and (path.suffix in (".jinja", ".j2") or "/" not in name):
        raise UserError(f"chat_template: there is no file or built-in template {name:.200}. {choices}")
    templates = load_tokenizer(name, cache, "chat_template").templates
    if not templates:
        raise UserError(f"chat_template: {name} has no chat template. {choices}")
    return templates


def read_model_config(folder: Path) -> dict[str, Any]:
    """config.json, or nothing where there is none that can be read: a tokenizer needs none."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        config = json.loads((folder / "config.json").read_bytes())
        return config if isinstance(config, dict) else {}
    return {}


def _describe(name: str, folder: Path, content: dict[str, bytes], cache: Path) -> dict[str, Any]:
    versions = [VERSION, importlib.metadata.version("transformers"), tokenizers.__version__]
    key = checksums.digest(
        versions, read_model_config(folder).get("model_type"), list(content), *content.values()
    )
    path = str(cache / "tokenizers" / f"{key}.json")
    if description := files.read_json(path):
        return description
    program = Path(__file__).with_name("auto_tokenizer.py")
    done = subprocess.run(
        [sys.executable, "-P", program, folder], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode:
        cause = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
        raise UserError(
            f"{name}: transformers cannot load this tokenizer ({cause}).\n"
            "Check that its files are whole, or pass another with --tokenizer."
        )
    description = json.loads(done.stdout.splitlines()[-1])
    files.write_json(path, description)
    return description


def _edit_config(content: dict[str, bytes], **changes: str | None) -> dict[str, bytes]:
    config = json.loads(content.get("tokenizer_config.json", b"{}")) | changes
    config = {key: value for key, value in config.items() if key not in changes or value is not None}
    return content | {"tokenizer_config.json": json.dumps(config, indent=2).encode()}
