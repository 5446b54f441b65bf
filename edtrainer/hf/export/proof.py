"""Read an export back, and check that it gives the weights, ids, stop tokens and logits that it should."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import numpy as np

from edtrainer.data.images.patches import ImageLayout
from edtrainer.data.text.markers import sample_chat
from edtrainer.data.text.tokenizer import Tokenizer, load_tokenizer
from edtrainer.hf.adapters.config import ADAPTER_CONFIG, AdapterConfig
from edtrainer.hf.adapters.tensors import ADAPTER_WEIGHTS
from edtrainer.hf.checkpoint_weights import host_mesh
from edtrainer.hf.config_files import GENERATION_FILE, stop_ids, trained_stops
from edtrainer.hf.source import ModelSource
from edtrainer.hf.weights.naming import Index, Naming, ReadTensor
from edtrainer.hf.weights.tensor_files import Safetensors
from edtrainer.hf.weights.weight_files import open_weights
from edtrainer.hf.weights.writing import export_reads
from edtrainer.hf.weights.written_weights import WrittenWeights
from edtrainer.io.errors import RunFailed, UserError
from edtrainer.io.hub import locate
from edtrainer.models.decoder import Decoder
from edtrainer.models.families import Architecture
from edtrainer.models.inputs import Images
from edtrainer.models.layer_by_layer import Arrays, logits_by_layer, read_layers
from edtrainer.models.settings import read_json
from edtrainer.models.tuning.tuning import Tuning

_TEXT = "It's 1984, and THE café has  12 cats.\n\nif (x_y) {\n\treturn 3.50;\n} дом, 猫, cafe\u0301 😀"
_LENGTH = 32
# Of the logits' spread. Merging an adapter changes only the order of sums; bfloat16 changes the weights.
_TOLERANCE, _ROUNDED_TOLERANCE = 2e-3, 0.2


@dataclass(frozen=True)
class Proof:
    """What the export of a model must give. `tuning` says in what form the trainer holds its arrays."""

    architecture: Architecture
    tuning: Tuning
    tokenizer: Tokenizer | None
    chat: bool = False
    cache: Path | None = None

    def trainer_arrays(self, read: ReadTensor, window_bytes: int = 0) -> Iterator[Arrays]:
        """On several hosts, each must go through these, since each takes part in the reads."""
        return read_layers(self._decoder(self.tuning), read, window_bytes)

    def trainer_logits(self, read: ReadTensor, window_bytes: int = 0) -> np.ndarray:
        arrays = self.trainer_arrays(read, window_bytes)
        return logits_by_layer(self._decoder(self.tuning), arrays, self.examples(), self._image())

    def check_model(self, folder: Path, written: WrittenWeights, expected: np.ndarray) -> str:
        """Return a line that says what was found. `expected` are the trainer's logits."""
        is_rounded = written.is_rounded
        with self._read_back(folder, written) as (read, stops):
            decoder = self._decoder(Tuning())
            found = logits_by_layer(decoder, read_layers(decoder, read), self.examples(), self._image())
        found, expected = np.nan_to_num(found), np.nan_to_num(expected)
        gaps = np.abs(found - expected)
        has_scores = bool(self.architecture.config.score)
        what, spread = ("scores", np.abs(expected).max()) if has_scores else ("logits", expected.std(-1))
        errors = np.sqrt(np.square(gaps).mean(-1)) / (spread + 1e-6)
        # The least change may send a token to another expert, which shows in the rest of its example.
        worst = np.median(errors) if is_rounded or self.architecture.config.experts else errors.max()
        if worst > (_ROUNDED_TOLERANCE if is_rounded else _TOLERANCE):
            _fail(folder, f"its {what} differ by up to {gaps.max():.3g}{' in 16 bits' if is_rounded else ''}")
        image = " and an image" if self.architecture.config.vision else ""
        return f"export read back: {what} within {gaps.max():.1g} on {errors.size} tokens{image}{stops}"

    def check_weights(self, folder: Path, written: WrittenWeights) -> str:
        """Leave out the logits, and hold only one tensor at a time."""
        with self._read_back(folder, written) as (read, stops):
            for source in export_reads(self.architecture):
                read(*source)
        return f"export read back: the same weights{stops}"

    def check_adapter(self, folder: Path, tensors: Mapping[str, np.ndarray]) -> str:
        """An adapter holds the trainer's own arrays, so they must come back bit for bit."""
        try:
            local = locate(str(folder), [ADAPTER_CONFIG, ADAPTER_WEIGHTS, GENERATION_FILE], "out")
            config = AdapterConfig(local)
            files = Safetensors([local / ADAPTER_WEIGHTS])
            stops = self._check_text(folder, local / GENERATION_FILE)
        except UserError as error:
            _fail(folder, str(error))
        lora = self.tuning.lora
        has_rows = any("token_adapter" in name for name in tensors)
        found = config.rank, config.alpha, config.dora, config.tokens
        if not lora or found != (lora.rank, lora.alpha, lora.dora, self.tuning.tokens if has_rows else ()):
            _fail(folder, f"its {ADAPTER_CONFIG} describes another adapter")
        for name, tensor in tensors.items():
            if name not in files.headers or files.read(name).tobytes() != tensor.tobytes():
                _fail(folder, f"{name} differs")
        return f"adapter read back: the same {len(tensors):,} tensors{stops}"

    def stop_probability(self, logits: np.ndarray) -> float:
        """The most that the model gives to a stop token, where the sample conversation has one."""
        assert self.tokenizer
        stops = trained_stops(self.tokenizer, self.chat)
        before = logits[0, :-1][np.isin(self.examples()[0, 1:], stops)]
        odds = np.exp(before - before.max(-1, keepdims=True))
        return float((odds[:, stops].sum(-1) / odds.sum(-1)).max(initial=0))

    @contextmanager
    def _read_back(self, folder: Path, written: WrittenWeights) -> Iterator[tuple[ReadTensor, str]]:
        """Yield a reader that checks each weight, and what was found of the ids and stop tokens."""

        def read(name: str, index: Index) -> np.ndarray:
            if not written.matches(name, index, found := weights.tensor(name, index)):
                _fail(folder, f"{Naming.published(self.architecture).find(name, index)[0].name} differs")
            return found

        try:
            source = ModelSource.open_any(str(folder), adapter=False)
            source = source.with_tower() if self.architecture.config.vision else source
            if source.architecture.config != self.architecture.config:
                _fail(folder, "its config.json describes another model")
            stops = self._check_text(folder, source.generation_file)
            weights = open_weights(str(folder), source.folder, source.architecture, may_download=False)
            yield read, stops
        except UserError as error:
            _fail(folder, str(error))

    def _check_text(self, folder: Path, generation_file: Path) -> str:
        if not (own := self.tokenizer):
            return ""
        theirs = load_tokenizer(str(folder), self.cache, "out", as_transformers=True)
        for text, their_text in zip(_texts(own), _texts(theirs, added_to=own), strict=True):
            if theirs.encode(their_text) != own.encode(text):
                _fail(folder, f"in transformers, its tokenizer gives other ids for {text!r:.200}")
        if (theirs.adds_bos, theirs.bos_id, theirs.eos_id) != (own.adds_bos, own.bos_id, own.eos_id):
            _fail(folder, "in transformers, its tokenizer starts or ends a text with another token")
        if self.architecture.config.score:
            return ", the same ids"
        stops = stop_ids(read_json(generation_file))
        for token in set(trained_stops(own, self.chat)) - set(stops):
            _fail(folder, f"its {GENERATION_FILE} does not stop at {own.decode([token])!r}")
        named = ", ".join(repr(own.decode([token])) for token in stops if token in range(own.size))
        return f", the same ids, {f'stops at {named}' if named else 'but no stop token'}"

    def examples(self) -> np.ndarray:
        """The ids of each text, and ids from all over the vocabulary."""
        config = self.architecture.config
        length = min(_LENGTH, config.max_length)
        spread = [*self.tuning.tokens[: length // 2], *np.linspace(config.vocab - 1, 0, length, dtype=int)]
        texts = (
            [self.tokenizer.encode(text) for text in _texts(self.tokenizer)[:2]]
            if self.tokenizer
            else [[], []]
        )
        rows = [[token for token in ids[-length:] if token < config.vocab] + spread for ids in [*texts, []]]
        return np.array([row[:length] for row in rows], np.int32)

    def _image(self) -> Images | None:
        """With a tower, the examples after the chat have a small image of noise, which most tokens see."""
        if not (vision := self.architecture.config.vision):
            return None
        layout = ImageLayout(1, 2, 3, vision.merge, "")
        slots = np.zeros_like(self.examples())
        slots[1:, 1 : 1 + layout.tokens] = 1 + np.arange(layout.tokens)
        pixels = np.random.default_rng(0).random((layout.tokens, vision.values_per_token), np.float32)
        return Images(slots, *(np.stack(len(slots) * [each]) for each in (layout.grid(), pixels)))  # type: ignore[arg-type]

    def _decoder(self, tuning: Tuning) -> Decoder:
        # Frozen weights are widened as they are read, so that fewer programs are compiled.
        tuning = replace(tuning, frozen_dtype=tuning.frozen_dtype and "float32")
        return Decoder(self.architecture.config, host_mesh(), tuning=tuning)


def _texts(tokenizer: Tokenizer, added_to: Tokenizer | None = None) -> list[str]:
    """A conversation in the tokenizer's own template, plain text, and the last of the added tokens."""
    added = sorted((added_to or tokenizer).backend.get_added_tokens_decoder().items())[-200:]
    return [sample_chat(tokenizer), _TEXT, "a ".join(token.content for _, token in added)]


def _fail(folder: Path, cause: str) -> NoReturn:
    raise RunFailed(
        f"{folder} was read back, and is not the model that it should be: {cause.rstrip('.')}.\n"
        "Do not serve it. Its source is untouched: check the disk, and run `edtrainer export` again."
    )
