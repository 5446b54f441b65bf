"""A Hugging Face tokenizer with its chat template, usable without importing transformers."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import importlib.util
import json
import os
import re
import subprocess
import sys
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from edtrainer.data.images.encoder import ImageEncoder
from edtrainer.data.images.ids import IMAGE
from edtrainer.data.records import BadRow
from edtrainer.data.text import tokenizer_files
from edtrainer.data.text.auto_tokenizer import PROCESSOR_TEMPLATE, TEKKEN_FILE
from edtrainer.data.text.byte_tokenizer import byte_description, byte_files
from edtrainer.data.text.template import BUILT_IN_TEMPLATES
from edtrainer.data.text.tokenizer_files import DEFINITION_FILE, FILES, VOCABULARY_FILES
from edtrainer.io import checksums, files
from edtrainer.io.errors import UserError
from edtrainer.io.hub import folder_at_hand, locate
from edtrainer.io.installing import install_command
from edtrainer.io.paths import default_cache_path

VERSION = 2  # Of the cached descriptions.
# A tokenizer that keeps these has a token for every byte.
_RARE_CHARACTERS = "A~é\u0f12\ua66e\U00010348\U0001f9ff"
# The programs that `describing_ahead` has started, by the path of the description that each will give.
_started: dict[str, subprocess.Popen[str]] = {}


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
    images: ImageEncoder | None = dataclasses.field(default=None, repr=False)  # If the model takes any.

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
        return self.backend.decode(self.model_ids(ids), skip_special_tokens=False)

    def model_ids(self, ids: Iterable[int]) -> list[int]:
        """Put the model's own id for an image's token in place of those that spell the image's key."""
        if self.images and (placeholder := self.images.processor.image_token_id):
            return [placeholder if token >= IMAGE else int(token) for token in ids]
        return list(map(int, ids))

    def readable(self, ids: Iterable[int]) -> str:
        """Decode for people, with a count in place of each run of an image's tokens."""
        text = self.decode(ids)
        if not self.images:
            return text
        token = self.images.processor.image_token
        return re.sub(f"({re.escape(token)}){{2,}}", lambda run: f"{token}x{len(run[0]) // len(token)}", text)

    def check_text(self, text: str) -> bool:
        """Refuse a text that would be mostly lost, and return whether any of it would."""
        if (lost := self.lost_share(text)) > 0.5:
            raise BadRow(
                f"{self.name} has no token for {lost:.0%} of its characters, so its text would be "
                "lost; --tokenizer takes another"
            )
        return lost > 0

    def lost_share(self, text: str) -> float:
        """The share of the text's characters that have no token: they are dropped, or become unknown."""
        if not (lost := self._lost(text)):
            return 0.0
        length = sum(map(len, self._added_pattern.sub(" ", text).split()))
        return sum(len(piece) * count for piece, count in lost.items()) / (length or 1)

    def lost_pieces(self, text: str) -> list[str]:
        """Return the characters or words that have no token. Control characters are no text, and no loss."""
        return [
            piece for piece in self._lost(text) if any(unicodedata.category(each) != "Cc" for each in piece)
        ]

    def _lost(self, text: str) -> Mapping[str, int]:
        if self._keeps_any_text:
            return {}
        text = self._added_pattern.sub(" ", text)  # A marker is one token, whatever it is spelt with.
        if not isinstance(self.backend.model, tokenizers.models.WordLevel):
            return {character: text.count(character) for character in set(text) if not self._keeps(character)}
        # Its words do not come apart into letters, so see which become unknown.
        encoding = self.backend.encode(text, add_special_tokens=False)
        unknown = self.backend.model.unk_token
        spans = zip(encoding.tokens, encoding.offsets, strict=True)
        return Counter(text[start:end] for token, (start, end) in spans if token == unknown)

    @functools.cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        added = (token.content for token in self.backend.get_added_tokens_decoder().values())
        return re.compile("|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "$")

    @functools.cached_property
    def _keeps_any_text(self) -> bool:
        return all(map(self._keeps, _RARE_CHARACTERS))

    def _keeps(self, piece: str) -> bool:
        return _keeps(self.backend, piece)

    @property
    def prints_date(self) -> bool:
        """Whether one of its chat templates reads the clock."""
        return any("strftime_now" in template for template in self.templates.values())

    def with_template(self, templates: dict[str, str]) -> "Tokenizer":
        saved = tokenizer_files.with_templates(self.saved_files, templates)
        return dataclasses.replace(self, templates=templates, saved_files=saved)

    def with_tokens(self, tokens: Sequence[str], special: Collection[str]) -> "Tokenizer":
        """Make each of `tokens` one token. Those that the vocabulary lacks get the next ids."""
        present = {token.content for token in self.backend.get_added_tokens_decoder().values()}
        grown = self
        if absent := [token for token in tokens if token not in present]:
            backend = tokenizers.Tokenizer.from_str(self.saved_files[DEFINITION_FILE].decode())
            backend.add_tokens(
                [tokenizers.AddedToken(t, special=t in special, normalized=False) for t in absent]
            )
            file = backend.to_str()
            definition = json.dumps(json.loads(file) | {"post_processor": None})
            saved = tokenizer_files.with_definition(self.saved_files, file)
            grown = dataclasses.replace(self, definition=definition, saved_files=saved)
        return dataclasses.replace(grown, size=max(self.size, max(grown.added_ids(tokens)) + 1))

    def added_ids(self, tokens: Sequence[str]) -> list[int]:
        ids = {token.content: number for number, token in self.backend.get_added_tokens_decoder().items()}
        return [ids[token] for token in tokens]


@functools.lru_cache(maxsize=2**16)
def _keeps(backend: tokenizers.Tokenizer, piece: str) -> bool:
    """What the tokenizer's own normalizer changes, such as the case, is not lost."""
    wanted = backend.normalizer.normalize_str(piece) if backend.normalizer else piece
    back = backend.decode(backend.encode(piece, add_special_tokens=False).ids)
    return set(wanted) - {"▁"} <= set(back) or piece.isspace()


@functools.lru_cache(maxsize=2)
def _backend(definition: str) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_str(definition)


def load_tokenizer(
    name: str, cache: Path | None = None, option: str = "tokenizer", as_transformers: bool = False
) -> Tokenizer:
    """Load the tokenizer of a Hub id or a folder, or "bytes". `option` is what an error calls it.

    `as_transformers` gives what AutoTokenizer builds, even where it takes the tokenizer for another.
    """
    if name == "bytes":
        return Tokenizer(name, saved_files=byte_files(), **byte_description())
    folder = locate(name, [*FILES, "config.json", PROCESSOR_TEMPLATE], option)
    if not has_vocabulary(folder):
        raise UserError(
            f"{option}: {name} has no tokenizer files (tokenizer.json).\n"
            "Pass --tokenizer with a Hub id or a folder that has them, or --tokenizer bytes."
        )
    content = _read_files(name, folder)
    if built_in := _as_byte_tokenizer(name, content):
        return built_in
    descriptions = _describe(name, folder, content, cache or default_cache_path())
    built = descriptions["auto"] if as_transformers else descriptions.get("own", descriptions["auto"])
    saved = tokenizer_files.as_built(content, built.pop("file"), built["class_name"], built["special_tokens"])
    return Tokenizer(name, saved_files=tokenizer_files.without_tekken(saved, built["templates"]), **built)


@contextlib.contextmanager
def describing_ahead(name: str, cache: Path) -> Iterator[None]:
    """Show a new tokenizer to transformers now, so that a `load_tokenizer` within waits less."""
    path = None
    # `load_tokenizer` reports what is wrong.
    with contextlib.suppress(UserError, OSError):
        if name != "bytes" and (folder := folder_at_hand(name)) and has_vocabulary(folder):
            content = _read_files(name, folder)
            wanted = _description_path(folder, content, cache)
            if not (os.path.exists(wanted) or wanted in _started or _as_byte_tokenizer(name, content)):
                path = wanted
                _started[path] = _start_describing(folder)
    try:
        yield
    finally:
        if path and (unused := _started.pop(path, None)):
            with unused:
                unused.kill()


def has_vocabulary(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in VOCABULARY_FILES)


def _read_files(name: str, folder: Path) -> dict[str, bytes]:
    with files.explained(name, "read this tokenizer"):
        found = sorted(path for pattern in FILES for path in folder.glob(pattern))
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def _as_byte_tokenizer(name: str, content: dict[str, bytes]) -> Tokenizer | None:
    """The built-in tokenizer, with any template, if these are its files. It needs no transformers."""
    own = byte_files()
    template = content.get("chat_template.jinja", b"")
    if content.keys() != own.keys() or content[DEFINITION_FILE] != own[DEFINITION_FILE]:
        return None
    with contextlib.suppress(ValueError, TypeError):
        configs = (
            tokenizer_files.edit_config(each, model_input_names=None, auto_map=None)
            for each in (own, content)
        )
        if len({config[tokenizer_files.CONFIG_FILE] for config in configs}) == 1:
            tokenizer = Tokenizer(name, saved_files=own, **byte_description())
            return tokenizer.with_template({"default": template.decode()})
    return None


def load_template(name: str, adds_bos: bool, cache: Path) -> dict[str, str]:
    """The templates that the option `chat_template` names."""
    if name in BUILT_IN_TEMPLATES:
        start = "{{ bos_token }}" if adds_bos else ""
        return {"default": start + BUILT_IN_TEMPLATES[name]}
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


def _description_path(folder: Path, content: dict[str, bytes], cache: Path) -> str:
    versions: list[Any] = [VERSION, importlib.metadata.version("transformers"), tokenizers.__version__]
    if TEKKEN_FILE in content:  # Its template may come from either of these.
        versions.append([each.version for each in importlib.metadata.distributions(name="mistral_common")])
        versions.append(files.read_json(folder / PROCESSOR_TEMPLATE))
    key = checksums.digest(
        versions, read_model_config(folder).get("model_type"), list(content), *content.values()
    )
    return str(cache / "tokenizers" / f"{key}.json")


def _start_describing(folder: Path) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("auto_tokenizer.py"), folder],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # NumPy's idle threads would spin on the trainer's cores.
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    )


def _describe(name: str, folder: Path, content: dict[str, bytes], cache: Path) -> dict[str, Any]:
    path = _description_path(folder, content, cache)
    if descriptions := checksums.read_record(path, dict):
        return descriptions
    with _started.pop(path, None) or _start_describing(folder) as program:
        output, errors = program.communicate()
    if program.returncode:
        cause = (errors.strip().splitlines() or [f"exit status {program.returncode}"])[-1]
        only_pieces = DEFINITION_FILE not in content and any(file.endswith(".model") for file in content)
        if only_pieces and not importlib.util.find_spec("sentencepiece"):
            raise UserError(
                f"{name}: this tokenizer has only a SentencePiece file, and no {DEFINITION_FILE}.\n"
                f"Run `{install_command('sentencepiece')}`, with which transformers converts it."
            )
        raise UserError(
            f"{name}: transformers cannot load this tokenizer ({cause}).\n"
            "Check that its files are whole, or pass another with --tokenizer."
        )
    descriptions = json.loads(output.splitlines()[-1])
    checksums.write_record(path, descriptions)
    return descriptions
